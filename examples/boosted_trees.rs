//! Gradient-boosted trees as XGBoost grows them: one allreduce of histograms for each level.
//!
//! Tells two classes apart, in generated loans or in CSV files of numbers, text and gaps.

mod common;

use clap::Parser;
use common::data::{Csv, Examples};
use common::mixed::{Column, Mixed};
use common::{Launch, generator};
use rand::RngExt;
use serde::{Deserialize, Serialize};
use trainyard::ndarray::{Array2, Array3, ArrayView1, ArrayView2, Axis, s};
use trainyard::{Op, Result, Worker};

const DEPTH: usize = 6;
const LEARNING_RATE: f64 = 0.3;
const L2_PENALTY: f64 = 1.0;
const MIN_CHILD_HESSIAN: f64 = 1.0;
const MAX_BINS: usize = 256;
/// Bins are chosen from at most this many rows.
const SAMPLE: usize = 50_000;
/// Gradients are whole multiples of 1 / `UNIT`. Integers add up the same in any order, so the trees
/// do not depend on how the rows are shared out.
const UNIT: f64 = (1 << 24) as f64;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Question {
    Below { limit: f32, if_missing: bool },
    Is { category: f32 },
}

impl Question {
    fn holds(self, value: f32) -> bool {
        match self {
            Question::Below { limit, if_missing } => value < limit || value.is_nan() && if_missing,
            Question::Is { category } => value == category,
        }
    }
}

/// A tree is a list of these, root first. The "no" child comes just after the "yes" child.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum Node {
    Split { column: usize, question: Question, yes: usize },
    Leaf(f64),
}

fn predict(tree: &[Node], row: ArrayView1<f32>) -> f64 {
    let mut at = 0;
    loop {
        match tree[at] {
            Node::Leaf(value) => return value,
            Node::Split { column, question, yes } => {
                at = yes + usize::from(!question.holds(row[column]));
            }
        }
    }
}

async fn trainer(w: Worker, data: &Mixed, rounds: u64) -> Result<Vec<Vec<Node>>> {
    // Calls before `load_checkpoint` are set-up: a restarted worker gets the same replies again,
    // so the bins need no place in a checkpoint.
    let shard = Shard::new(&w, data).await?;
    let labels = &data.train.labels[w.share(data.train.len())];

    // The trees are everyone's. The log-odds that they give this worker's rows are its own.
    let fresh = (Vec::new(), vec![0.0; labels.len()]);
    let (mut trees, mut margins) = w.load_checkpoint().await?.unwrap_or(fresh);
    for _ in w.version()..rounds {
        let derivatives = margins.iter().zip(labels).map(|(&margin, &label)| {
            let p = probability(margin);
            [p - f64::from(label), p * (1.0 - p)].map(|x| (x * UNIT) as i64)
        });
        trees.push(grow(&w, &shard, &derivatives.collect::<Vec<_>>(), &mut margins).await?);
        w.checkpoint(&trees, &margins).await?;
    }
    Ok(trees)
}

/// Grows one tree from each row's gradient and hessian, and adds its leaves to `margins`.
async fn grow(
    w: &Worker,
    shard: &Shard<'_>,
    derivatives: &[[i64; 2]],
    margins: &mut [f64],
) -> Result<Vec<Node>> {
    let mut tree = Vec::new();
    // For each node of the present level, this worker's rows in it.
    let mut level: Vec<Vec<usize>> = vec![(0..margins.len()).collect()];
    for depth in 0..=DEPTH {
        // The last level is all leaves, which need only the totals in bin 0.
        let bins = if depth < DEPTH { shard.bin_count } else { 1 };
        let mut histograms = Array3::zeros((level.len(), bins, 2));
        let fill = |histograms: &mut Array3<i64>| {
            for (mut histogram, rows) in histograms.outer_iter_mut().zip(&level) {
                let cells = histogram.as_slice_mut().expect("a new array is contiguous");
                shard.fill(cells.as_chunks_mut().0, rows, derivatives);
            }
        };
        w.allreduce_with(&mut histograms, Op::Sum, fill).await?;

        // All workers hold the same histograms, so they choose the same splits without a word.
        let (first_child, mut next) = (tree.len() + level.len(), Vec::new());
        for (histogram, rows) in histograms.outer_iter().zip(level) {
            let histogram = histogram.to_slice().expect("a new array is contiguous").as_chunks().0;
            if depth < DEPTH
                && let Some((column, question)) = shard.best_split(histogram)
            {
                tree.push(Node::Split { column, question, yes: first_child + next.len() });
                let values = shard.values.column(column);
                let (yes, no) = rows.iter().partition(|&&row| question.holds(values[row]));
                next.extend([yes, no]);
            } else {
                let [gradient, hessian] = real(histogram[0]);
                let value = -LEARNING_RATE * gradient / (hessian + L2_PENALTY);
                tree.push(Node::Leaf(value));
                rows.iter().for_each(|&row| margins[row] += value);
            }
        }
        level = next;
    }
    Ok(tree)
}

/// One column's part of a histogram: a bin for each category or each range of numbers.
struct Bins {
    first: usize,
    /// The least value of each bin.
    starts: Vec<f32>,
    is_text: bool,
}

/// One worker's rows, with the bins that all workers agreed on.
struct Shard<'a> {
    values: ArrayView2<'a, f32>,
    columns: Vec<Bins>,
    /// Each row's bins. Bin 0 is for the node's totals, and a gap is in no other.
    rows: Vec<Vec<u32>>,
    bin_count: usize,
}

impl<'a> Shard<'a> {
    async fn new(w: &Worker, data: &'a Mixed) -> Result<Self> {
        let (all, share) = (&data.train.features, w.share(data.train.len()));
        // Sampling by a row's place in the whole makes the bins the same for any number of workers.
        let step = all.nrows().div_ceil(SAMPLE);
        let sampled: Vec<_> = share.clone().filter(|row| row % step == 0).collect();
        let samples = w.allgather(all.select(Axis(0), &sampled)).await?;

        let values = all.slice(s![share, ..]);
        let (mut columns, mut bin_count) = (Vec::new(), 1);
        let mut rows = vec![vec![0]; values.nrows()];
        for (index, Column { categories, .. }) in data.columns.iter().enumerate() {
            let starts = match categories.len() {
                0 => quantiles(&samples, index),
                count => (0..count).map(|category| category as f32).collect(),
            };
            for (bins, &value) in rows.iter_mut().zip(values.column(index)) {
                if !value.is_nan() {
                    let bin = starts.partition_point(|&start| start <= value) - 1;
                    bins.push((bin_count + bin) as u32);
                }
            }
            let first = bin_count;
            bin_count += starts.len();
            columns.push(Bins { first, starts, is_text: !categories.is_empty() });
        }
        Ok(Shard { values, columns, rows, bin_count })
    }

    fn fill(&self, histogram: &mut [[i64; 2]], rows: &[usize], derivatives: &[[i64; 2]]) {
        for &row in rows {
            for &bin in &self.rows[row] {
                let Some(cell) = histogram.get_mut(bin as usize) else { break };
                *cell = plus(*cell, derivatives[row]);
            }
        }
    }

    /// The question that lowers a node's loss most, if any does.
    fn best_split(&self, histogram: &[[i64; 2]]) -> Option<(usize, Question)> {
        let total = histogram[0];
        let score = |[gradient, hessian]: [f64; 2]| gradient * gradient / (hessian + L2_PENALTY);
        let (mut best, mut best_score) = (None, score(real(total)) + 1e-6);
        let mut consider = |column, question, yes| {
            let (yes, no) = (real(yes), real(minus(total, yes)));
            if yes[1].min(no[1]) >= MIN_CHILD_HESSIAN && score(yes) + score(no) > best_score {
                (best, best_score) = (Some((column, question)), score(yes) + score(no));
            }
        };
        for (column, Bins { first, starts, is_text }) in self.columns.iter().enumerate() {
            let cells = &histogram[*first..][..starts.len()];
            let missing = cells.iter().copied().fold(total, minus);
            let mut below = [0, 0];
            for (&start, &cell) in starts.iter().zip(cells) {
                if *is_text {
                    consider(column, Question::Is { category: start }, cell);
                } else {
                    for (if_missing, yes) in [(false, below), (true, plus(below, missing))] {
                        consider(column, Question::Below { limit: start, if_missing }, yes);
                    }
                    below = plus(below, cell);
                }
            }
        }
        best
    }
}

/// Where a column's bins start: at each value if there are few, or else at equal shares of rows.
fn quantiles(samples: &[Array2<f32>], column: usize) -> Vec<f32> {
    let values = samples.iter().flat_map(|sample| sample.column(column)).copied();
    let mut sorted: Vec<_> = values.filter(|value| !value.is_nan()).collect();
    sorted.sort_unstable_by(f32::total_cmp);
    let few = sorted.chunk_by(f32::eq).count() <= MAX_BINS;
    let step = if few { 1 } else { sorted.len().div_ceil(MAX_BINS) };
    let mut starts: Vec<_> = sorted.into_iter().step_by(step).collect();
    starts.dedup();
    // The first bin also takes what is below the least value of the sample.
    [f32::MIN].into_iter().chain(starts.into_iter().skip(1)).collect()
}

fn plus(a: [i64; 2], b: [i64; 2]) -> [i64; 2] {
    [a[0] + b[0], a[1] + b[1]]
}

fn minus(a: [i64; 2], b: [i64; 2]) -> [i64; 2] {
    [a[0] - b[0], a[1] - b[1]]
}

fn real([gradient, hessian]: [i64; 2]) -> [f64; 2] {
    [gradient as f64 / UNIT, hessian as f64 / UNIT]
}

fn probability(margin: f64) -> f64 {
    1.0 / (1.0 + libm::exp(-margin))
}

/// Accuracy and mean log-loss.
fn evaluate(trees: &[Vec<Node>], test: &Examples) -> (f64, f64) {
    let (mut right, mut loss) = (0.0, 0.0);
    for (row, &label) in test.features.outer_iter().zip(&test.labels) {
        let margin: f64 = trees.iter().map(|tree| predict(tree, row)).sum();
        right += f64::from((margin > 0.0) == (label == 1));
        loss -= probability(if label == 1 { margin } else { -margin }).ln();
    }
    (right / test.len() as f64, loss / test.len() as f64)
}

/// Loans that are repaid if the debt is under a share of the income, which depends on the home.
fn loans(count: usize) -> Result<Mixed> {
    let mut random = generator(0, 0);
    let mut text = String::from("income,debt,home,repaid\n");
    for _ in 0..count {
        let (income, debt) = (random.random_range(20..100), random.random_range(0..60));
        let (home, percent) =
            [("owned", 80), ("rented", 30), ("NA", 50)][random.random_range(0..3)];
        text += &format!("{income},{debt},{home},{}\n", 100 * debt < percent * income);
    }
    Mixed::new(&Csv::parse("loans", text.as_bytes())?, None)
}

fn main() -> Result<()> {
    let launch = Launch::parse();
    let data = if launch.files.is_empty() { loans(5000)? } else { Mixed::load(&launch.files)? };
    let run = launch.cluster(4)?.run(async |w| trainer(w, &data, 50).await)?;
    let Some(trees) = run.output(0) else { return Ok(()) };

    println!("{} trees from {} rows: {}", trees.len(), data.train.len(), launch.describe(&run));
    if let Node::Split { column, .. } = trees[0][0] {
        println!("the first question is about {}", data.columns[column].name);
    }
    for count in [1, 5, 20, trees.len()] {
        let (accuracy, loss) = evaluate(&trees[..count], &data.test);
        println!("after tree {count:2}: test accuracy {accuracy:.4}, log-loss {loss:.4}");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use trainyard::{Cluster, Crash, Engine};

    use super::*;

    fn train(cluster: Cluster<impl Engine>, data: &Mixed, rounds: u64) -> Result<Vec<Vec<Node>>> {
        Ok(cluster.run(async |w| trainer(w, data, rounds).await)?.into_outputs().remove(0))
    }

    #[test]
    fn the_trees_learn_the_rule_behind_the_loans() -> Result<()> {
        let data = loans(1500)?;
        let (accuracy, _) = evaluate(&train(common::simulated(2), &data, 10)?, &data.test);
        assert!(accuracy > 0.94, "{accuracy}");
        Ok(())
    }

    #[test]
    fn gaps_go_with_their_class_and_leaves_take_a_newton_step() -> Result<()> {
        let text = "1,yes\nNA,yes\n2,no\n2,no\n1,yes\n".repeat(4);
        let data = Mixed::new(&Csv::parse("rows", text.as_bytes())?, None)?;
        let question = Question::Below { limit: 2.0, if_missing: true };
        // Eight rows a side, each with gradient ∓1/2 and hessian 1/4.
        let step = LEARNING_RATE * 4.0 / (2.0 + L2_PENALTY);
        let root = Node::Split { column: 0, question, yes: 1 };
        let expected = [[root, Node::Leaf(step), Node::Leaf(-step)]];
        assert_eq!(train(common::simulated(3), &data, 1)?, expected);
        Ok(())
    }

    #[test]
    fn one_worker_and_seven_grow_the_same_trees() -> Result<()> {
        let data = loans(500)?;
        assert_eq!(train(common::simulated(1), &data, 4)?, train(Cluster::threads(7), &data, 4)?);
        Ok(())
    }

    #[test]
    fn a_worker_without_rows_changes_nothing() -> Result<()> {
        let data = loans(40)?;
        let alone = train(common::simulated(1), &data, 2)?;
        assert!(alone[1].len() > 1, "{alone:?}");
        assert_eq!(train(common::simulated(data.train.len() + 1), &data, 2)?, alone);
        Ok(())
    }

    #[test]
    fn crashes_in_set_up_and_in_the_middle_of_a_tree_change_nothing() -> Result<()> {
        let data = loans(500)?;
        let crashing = common::simulated(3)
            .recovery(trainyard::Recovery::Replay)
            .crash(Crash::after_call(0, 0))
            .crash(Crash::at_version(1, 2, 3, 0))
            .crash(Crash::at_version(1, 2, 5, 1))
            .crash(Crash::at_return(2));
        assert_eq!(train(crashing, &data, 4)?, train(common::simulated(3), &data, 4)?);
        Ok(())
    }
}
