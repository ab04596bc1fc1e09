//! Skip-gram word vectors in Multiverso's style: a worker pulls the rows for its next block of text
//! while it trains on this one, and adds its changes without waiting.
//!
//! Learns from generated text, or from a text file. A second file holds analogies to answer.

mod common;

use std::collections::HashMap;
use std::time::Duration;

use clap::Parser;
use common::data::read_text;
use common::words::{Corpus, Embedding};
use common::{Launch, generator};
use rand::distr::weighted::WeightedIndex;
use rand::seq::IndexedRandom;
use rand::{Rng, RngExt};
use trainyard::ndarray::{ArcArray2, Array2, aview1, s};
use trainyard::{Error, Result, Worker};

const WINDOW: usize = 5;
const NEGATIVES: usize = 5;
const EPOCHS: usize = 5;
const LEARNING_RATE: f32 = 0.025;
/// Words that make up much more of the text than this are thinned out.
const COMMON: f64 = 1e-3;
/// Words in a block. Longer blocks need fewer calls, but train on staler rows.
const BLOCK: usize = 64;
/// What the simulator charges for training on one word.
const COST_PER_WORD: Duration = Duration::from_micros(1);

/// Returns a vector of `DIM` numbers for each word.
async fn trainer<const DIM: usize>(w: Worker, corpus: &Corpus) -> Result<ArcArray2<f32>> {
    // Row i is the vector of word i. Row `words + i` scores how well a vector predicts word i.
    let words = corpus.words.len();
    let mut random = generator(0, w.rank() as u64);
    let start = Array2::from_shape_fn((2 * words, DIM), |(row, _)| {
        if row < words { random.random_range(-1.0..1.0) / DIM as f32 } else { 0.0 }
    });
    let table = w.table("vectors", start.dim()).init(start).open().await?;

    let weights = corpus.counts.iter().map(|&count| libm::pow(count as f64, 0.75));
    let noise = WeightedIndex::new(weights).map_err(Error::other)?;
    let mine = &corpus.tokens[w.share(corpus.tokens.len())];
    for epoch in 0..EPOCHS {
        let text = thin_out(mine, corpus, &mut random);
        // A call starts when it is made, so taking a block from here sets its rows on their way.
        let mut blocks = text.chunks(BLOCK).map(|text| {
            let block = Block::new(text, words, &noise, &mut random);
            (table.get_rows(&block.rows), block)
        });
        let (mut next, mut done) = (blocks.next(), 0);
        while let Some((pending, block)) = next {
            next = blocks.next();
            let before = pending.await?;

            let progress = (epoch as f32 + done as f32 / text.len() as f32) / EPOCHS as f32;
            let mut after = before.clone();
            let rows = after.as_slice_mut().expect("pulled rows are contiguous").as_chunks_mut().0;
            block.train::<DIM>(rows, LEARNING_RATE * (1.0 - progress));
            w.spend(COST_PER_WORD * block.positions.len() as u32).await;
            done += block.positions.len();

            // Sending the change, not the result, keeps what others have added in the meantime.
            table.add_rows_async(&block.rows, after - before).await?;
        }
    }
    // A barrier also waits until every worker's adds have arrived.
    w.barrier().await?;
    Ok(table.get().await?.slice_move(s![..words, ..]))
}

fn thin_out(text: &[usize], corpus: &Corpus, random: &mut impl Rng) -> Vec<usize> {
    let keep = |&word: &usize| {
        let rarity = COMMON * corpus.tokens.len() as f64 / corpus.counts[word] as f64;
        random.random::<f64>() < rarity.sqrt() + rarity
    };
    text.iter().copied().filter(keep).collect()
}

/// A stretch of text with its random choices made, so that the rows it needs are known beforehand.
struct Block {
    /// The table's rows, each once.
    rows: Vec<usize>,
    positions: Vec<Position>,
}

/// One word of the text. Rows are given by their place in `Block::rows`.
struct Position {
    vector: usize,
    /// The rows that score this word, and then some words drawn at random.
    targets: [usize; 1 + NEGATIVES],
    /// The words up to this far away learn to predict this one.
    reach: usize,
}

impl Block {
    fn new(
        text: &[usize],
        words: usize,
        noise: &WeightedIndex<f64>,
        random: &mut impl Rng,
    ) -> Self {
        let (mut rows, mut places) = (Vec::new(), HashMap::with_capacity(8 * BLOCK));
        let mut place = |row| {
            *places.entry(row).or_insert_with(|| {
                rows.push(row);
                rows.len() - 1
            })
        };
        let position = |&word: &usize| Position {
            vector: place(word),
            targets: std::array::from_fn(|i| {
                place(words + if i == 0 { word } else { random.sample(noise) })
            }),
            reach: random.random_range(1..=WINDOW),
        };
        let positions = text.iter().map(position).collect();
        Block { rows, positions }
    }

    /// Steps of logistic regression: a neighbour should score the word high and random ones low.
    fn train<const DIM: usize>(&self, rows: &mut [[f32; DIM]], rate: f32) {
        for (at, Position { targets, reach, .. }) in self.positions.iter().enumerate() {
            let window = at.saturating_sub(*reach)..self.positions.len().min(at + reach + 1);
            for neighbour in window.filter(|&other| other != at) {
                let row = self.positions[neighbour].vector;
                let vector = rows[row];
                // All the scores come first, so that the processor can work on them side by side.
                let scores =
                    targets.map(|target| 1.0 / (1.0 + (-dot(&vector, &rows[target])).exp()));
                let mut moved = vector;
                for (i, (&target, score)) in targets.iter().zip(scores).enumerate() {
                    if i == 0 || target != targets[0] {
                        let step = rate * (f32::from(i == 0) - score);
                        for (moved, (weight, x)) in
                            moved.iter_mut().zip(rows[target].iter_mut().zip(&vector))
                        {
                            *moved += step * *weight;
                            *weight += step * x;
                        }
                    }
                }
                rows[row] = moved;
            }
        }
    }
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    aview1(a).dot(&aview1(b))
}

const TOPICS: [&str; 4] = [
    "cat dog horse sheep goat",
    "red green blue yellow purple",
    "oak ash elm birch willow",
    "flute harp drum violin trumpet",
];

/// Passages that each draw their words from one topic, so a word's neighbours are known.
fn planted_text(passages: usize) -> String {
    let mut random = generator(1, 0);
    let mut text = Vec::new();
    for topic in TOPICS.iter().cycle().take(passages) {
        let words: Vec<_> = topic.split(' ').collect();
        text.extend((0..100).filter_map(|_| words.choose(&mut random).copied()));
    }
    text.join(" ")
}

fn main() -> Result<()> {
    let launch = Launch::parse();
    let (text, questions) = match &launch.files[..] {
        [] => (planted_text(80), String::new()),
        [text] => (read_text(text)?, String::new()),
        [text, questions] => (read_text(text)?, read_text(questions)?),
        _ => return Err(Error::other("expected at most two files: a text, and analogies")),
    };
    let corpus = Corpus::new(&text)?;
    let run = launch.cluster(2)?.run(async |w| trainer::<64>(w, &corpus).await)?;
    let Some(vectors) = run.output(0) else { return Ok(()) };

    let (tokens, words) = (corpus.tokens.len(), corpus.words.len());
    println!("{tokens} words, {words} different: {}", launch.describe(&run));
    let embedding = Embedding::new(&corpus, vectors.view());
    // The commonest words say little, and the rarest are barely learnt.
    for word in (words / 50..words).step_by(words.div_ceil(200)).take(8) {
        println!("{:>12} is near {}", corpus.words[word], embedding.neighbours(word, 4).join(", "));
    }
    for (section, (right, asked)) in embedding.analogies(&questions)? {
        println!("{section}: {right} of {asked} ({:.1}%)", 100.0 * right as f64 / asked as f64);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use trainyard::Network;
    use trainyard::ndarray::array;

    use super::*;

    #[test]
    fn planted_neighbours_are_found_under_hostile_schedules() -> Result<()> {
        let corpus = Corpus::new(&planted_text(24))?;
        let train = async |w| trainer::<8>(w, &corpus).await;
        common::simulated(3).explore(8, train, |run| {
            let embedding = Embedding::new(&corpus, run.output(0).unwrap().view());
            for (id, word) in corpus.words.iter().enumerate() {
                let found = embedding.neighbours(id, 4);
                let together = |topic: &&str| found.iter().all(|other| topic.contains(other));
                let topic = TOPICS.into_iter().find(together);
                assert!(topic.is_some_and(|topic| topic.contains(word)), "{word}: {found:?}");
            }
            Ok(())
        })?;
        Ok(())
    }

    #[test]
    fn pulling_ahead_hides_the_network() -> Result<()> {
        let corpus = Corpus::new(&planted_text(40))?;
        // A round trip takes half as long as training on a block.
        let network = Network::new(COST_PER_WORD * BLOCK as u32 / 4, 1e12);
        let cluster = common::simulated(1).network(network);
        let run = cluster.run(async |w| trainer::<8>(w, &corpus).await)?;
        let worker = &run.workers()[0];
        assert!(worker.waiting < worker.computing / 5, "{worker:?}");
        Ok(())
    }

    #[test]
    fn an_analogy_counts_only_if_all_its_words_are_known() -> Result<()> {
        let corpus = Corpus::new(&"boy girl king queen road ".repeat(5))?;
        let vectors =
            array![[1., 1., 0.], [-1., 1., 0.], [1., 0., 1.], [-1., 0., 1.], [0., -1., 0.]];
        let questions = ": family\nBoy Girl King Queen\nboy girl king road\nboy girl he she\n";
        assert_eq!(Embedding::new(&corpus, vectors.view()).analogies(questions)?["family"], (1, 2));
        Ok(())
    }
}
