//! A text as numbered words, and the questions that word vectors are judged by.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use trainyard::ndarray::{Array1, Array2, ArrayView2};
use trainyard::{Error, Result};

const MIN_COUNT: usize = 5;

/// The runs of the letters a to z in a text, in lower case, without the rare ones.
pub struct Corpus {
    /// The commonest first.
    pub words: Vec<String>,
    pub counts: Vec<usize>,
    /// The text, as positions in `words`.
    pub tokens: Vec<usize>,
    ids: HashMap<String, usize>,
}

impl Corpus {
    pub fn new(text: &str) -> Result<Self> {
        let text = text.to_lowercase();
        let tokens = text.split(|c: char| !c.is_ascii_lowercase()).filter(|word| !word.is_empty());
        let mut counts = BTreeMap::new();
        tokens.clone().for_each(|word| *counts.entry(word).or_insert(0) += 1);
        let mut common: Vec<_> = counts.into_iter().filter(|&(_, n)| n >= MIN_COUNT).collect();
        if common.is_empty() {
            return Err(Error::other(format!("no word occurs {MIN_COUNT} times in the text")));
        }
        common.sort_by_key(|&(_, count)| Reverse(count));
        let (words, counts): (Vec<_>, _) =
            common.into_iter().map(|(word, count)| (word.to_owned(), count)).unzip();
        let ids: HashMap<_, _> = words.iter().cloned().zip(0..).collect();
        let tokens = tokens.filter_map(|word| ids.get(word).copied()).collect();
        Ok(Corpus { words, counts, tokens, ids })
    }
}

/// A vector of length 1 for each word of a corpus.
pub struct Embedding<'a> {
    corpus: &'a Corpus,
    vectors: Array2<f32>,
}

impl<'a> Embedding<'a> {
    pub fn new(corpus: &'a Corpus, vectors: ArrayView2<f32>) -> Self {
        let mut vectors = vectors.to_owned();
        for mut vector in vectors.rows_mut() {
            vector /= vector.dot(&vector).sqrt();
        }
        Embedding { corpus, vectors }
    }

    /// The `count` words nearest to this one, the nearest first.
    pub fn neighbours(&self, word: usize, count: usize) -> Vec<&'a str> {
        let similarity = self.vectors.dot(&self.vectors.row(word));
        let mut others: Vec<_> = (0..similarity.len()).filter(|&other| other != word).collect();
        others.sort_by(|&a, &b| similarity[b].total_cmp(&similarity[a]));
        others.iter().take(count).map(|&other| self.corpus.words[other].as_str()).collect()
    }

    /// Right answers and answerable questions in each section of a file in word2vec's format: a
    /// line `: section`, then lines such as `boy girl king queen`.
    pub fn analogies<'q>(&self, questions: &'q str) -> Result<BTreeMap<&'q str, (u32, u32)>> {
        let (mut scores, mut section) = (BTreeMap::new(), "analogies");
        for (number, line) in (1..).zip(questions.lines()) {
            let id = |word: &str| self.corpus.ids.get(&word.to_lowercase()).copied();
            match line.split_whitespace().collect::<Vec<_>>()[..] {
                [] => {}
                [":", name] => section = name,
                [a, b, c, d] => {
                    if let [Some(a), Some(b), Some(c), Some(d)] = [a, b, c, d].map(id) {
                        let (right, asked) = scores.entry(section).or_insert((0, 0));
                        *right += u32::from(self.complete([a, b, c]) == Some(d));
                        *asked += 1;
                    }
                }
                _ => {
                    let why = format!("expected \": section\" or four words, found {line:?}");
                    return Err(Error::other(format!("analogies, line {number}: {why}")));
                }
            }
        }
        Ok(scores)
    }

    /// The word nearest to b − a + c, other than those three.
    fn complete(&self, given: [usize; 3]) -> Option<usize> {
        let [a, b, c] = given.map(|word| self.vectors.row(word));
        let similarity: Array1<f32> = self.vectors.dot(&(&b - &a + c));
        let others = (0..similarity.len()).filter(|word| !given.contains(word));
        others.max_by(|&x, &y| similarity[x].total_cmp(&similarity[y]))
    }
}
