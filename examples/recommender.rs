//! A recommender: biased matrix factorisation, in key tables.
//!
//! Users and items are known by the hashes of their names, so nobody numbers them first, and no worker
//! holds the model. Each worker fetches the rows of its next batch while it works on the present one.

mod common;

use std::time::Duration;

use clap::Parser;
use common::data::{Csv, number};
use common::{Launch, generator};
use rand::RngExt;
use trainyard::ndarray::{Array2, Axis, s};
use trainyard::{Call, Consistency, Error, KeyTable, Op, Result, Sampler, Updater, Worker};

const FACTORS: usize = 16;
const BATCH: usize = 256;
const PENALTY: f32 = 0.1;
const RATING_TIME: Duration = Duration::from_micros(1);

/// Predicts ratings, from a CSV file of user, item and rating or from made-up ones. Every fifth is
/// held out for testing.
#[derive(Parser)]
struct Args {
    #[command(flatten)]
    launch: Launch,
    /// Passes over the training ratings
    #[arg(long, default_value_t = 30)]
    epochs: u64,
    /// The rate of gradient descent, for each rating
    #[arg(long, default_value_t = 0.005)]
    rate: f64,
}

#[derive(Clone, Copy)]
struct Rating {
    /// The user's and the item's.
    keys: [u64; 2],
    value: f32,
}

/// FNV-1a, which unlike the standard library's hashes is the same in every process and release.
fn key(kind: &str, name: &str) -> u64 {
    let bytes = kind.bytes().chain(name.trim().bytes());
    bytes.fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    })
}

fn rating(user: &str, item: &str, value: f32) -> Rating {
    Rating { keys: [key("user:", user), key("item:", item)], value }
}

/// The training ratings and the test ratings.
fn held_out(all: Vec<Rating>) -> [Vec<Rating>; 2] {
    let part = |is_test| {
        all.iter()
            .enumerate()
            .filter(|(index, _)| (index % 5 == 4) == is_test)
            .map(|one| *one.1)
            .collect()
    };
    [part(false), part(true)]
}

fn read(csv: &Csv) -> Result<Vec<Rating>> {
    if csv.rows[0].len() < 3 || csv.rows.len() < 5 {
        return Err(Error::other("the file must have at least five rows of user, item and rating"));
    }
    let row = |(index, row): (usize, &csv::StringRecord)| {
        let value = number(&row[2]).filter(|value| value.is_finite());
        Ok(rating(&row[0], &row[1], value.ok_or_else(|| csv.unexpected(index, 2, "a rating"))?))
    };
    csv.rows.iter().enumerate().map(row).collect()
}

/// Each of 60 users and 40 items is of one of two kinds, and users like their own kind by two points.
/// No bias can tell that, so only the factors learn it.
fn made_up(count: usize) -> Vec<Rating> {
    let mut random = generator(0, 0);
    let draw = |_| {
        let (user, item) = (random.random_range(0..60), random.random_range(0..40));
        let value = if user % 2 == item % 2 { 4.0 } else { 2.0 } + random.random_range(-0.3..0.3);
        rating(&user.to_string(), &item.to_string(), value)
    };
    (0..count).map(draw).collect()
}

struct Model {
    factors: KeyTable<f32>,
    biases: KeyTable<f32>,
    mean: f32,
}

/// Some ratings, and the reads of their rows, which are under way.
struct Fetching {
    ratings: Vec<Rating>,
    keys: Vec<u64>,
    reads: [Call<'static, Array2<f32>>; 2],
}

impl Model {
    fn fetch(&self, ratings: Vec<Rating>) -> Fetching {
        let keys = Vec::from_iter(ratings.iter().flat_map(|rating| rating.keys));
        Fetching { reads: [self.factors.get(&keys), self.biases.get(&keys)], ratings, keys }
    }

    /// Rows 2i and 2i + 1 are those of the user and the item of rating i.
    fn predict(&self, factors: &Array2<f32>, biases: &Array2<f32>, i: usize) -> f32 {
        self.mean
            + biases[[2 * i, 0]]
            + biases[[2 * i + 1, 0]]
            + factors.row(2 * i).dot(&factors.row(2 * i + 1))
    }

    async fn learn(
        &self,
        Fetching { ratings, keys, reads: [factors, biases] }: Fetching,
    ) -> Result<()> {
        let (factors, biases) = (factors.await?, biases.await?);
        let (mut of_factors, mut of_biases) = (PENALTY * &factors, PENALTY * &biases);
        for (i, rating) in ratings.iter().enumerate() {
            let error = self.predict(&factors, &biases, i) - rating.value;
            let pair = s![2 * i..2 * i + 2, ..];
            let mut swapped = factors.slice(pair);
            swapped.invert_axis(Axis(0));
            of_factors.slice_mut(pair).scaled_add(error, &swapped);
            of_biases.slice_mut(pair).mapv_inplace(|gradient| gradient + error);
        }
        self.factors.add_async(&keys, of_factors).await?;
        self.biases.add_async(&keys, of_biases).await
    }
}

/// Returns the root of the mean squared error on the test ratings.
async fn train(w: Worker, [known, test]: &[Vec<Rating>; 2], epochs: u64, rate: f64) -> Result<f64> {
    let table = |name, width| {
        w.key_table(name, width)
            .shards(w.world_size())
            .consistency(Consistency::Ssp(4))
            .updater(Updater::sgd(rate))
    };
    let factors = table("factors", FACTORS).init_uniform(0.17, 0).open().await?;
    let values = || known.iter().map(|rating| rating.value);
    let mean = (values().map(f64::from).sum::<f64>() / known.len() as f64) as f32;
    let model = Model { factors, biases: table("biases", 1).open().await?, mean };

    let sampler = Sampler::new(known.len(), BATCH, 0)?;
    let fetch =
        |step| model.fetch(sampler.rows(&w, step).into_iter().map(|row| known[row]).collect());
    let mut present = fetch(0);
    for step in 0..epochs * sampler.steps_per_epoch() {
        let next = fetch(step + 1);
        w.spend(RATING_TIME * present.ratings.len() as u32).await;
        model.learn(std::mem::replace(&mut present, next)).await?;
    }
    // Past the barrier, every worker's adds have arrived.
    w.barrier().await?;

    let Fetching { ratings, reads: [factors, biases], .. } =
        model.fetch(test[w.share(test.len())].to_vec());
    let (factors, biases) = (factors.await?, biases.await?);
    let (least, most) = (values().fold(f32::MAX, f32::min), values().fold(f32::MIN, f32::max));
    let error = |(i, rating): (usize, &Rating)| {
        model.predict(&factors, &biases, i).clamp(least, most) - rating.value
    };
    let squares: f64 =
        ratings.iter().enumerate().map(error).map(|error| f64::from(error * error)).sum();
    Ok((w.allreduce_owned(squares, Op::Sum).await? / test.len() as f64).sqrt())
}

fn main() -> Result<()> {
    let Args { launch, epochs, rate } = Args::parse();
    let ratings = held_out(match &launch.files[..] {
        [] => made_up(20_000),
        [file] => read(&Csv::read(file)?)?,
        _ => return Err(Error::other("give one file of ratings, or none")),
    });
    let run = launch
        .cluster(4)?
        .check_finite(true)
        .run(async |w| train(w, &ratings, epochs, rate).await)?;
    if let Some(error) = run.output(0) {
        println!(
            "test RMSE {error:.4}, on {} ratings\n{}",
            ratings[1].len(),
            launch.describe(&run)
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use trainyard::Network;

    use super::*;

    #[test]
    fn it_learns_tastes_that_no_bias_can_tell_whoever_is_late() -> Result<()> {
        let ratings = held_out(made_up(2500));
        let untrained = common::simulated(3).run(async |w| train(w, &ratings, 0, 0.04).await)?;
        assert!(untrained.outputs()[0] > 1.0);
        let trainer = async |w| train(w, &ratings, 10, 0.04).await;
        common::simulated(3).explore(3, trainer, |run| {
            // The noise alone gives 0.17.
            assert!(run.outputs()[0] < 0.3, "{:?}", run.outputs());
            Ok(())
        })?;
        Ok(())
    }

    #[test]
    fn fetching_ahead_hides_the_round_trip() -> Result<()> {
        let (ratings, latency) = (held_out(made_up(5 * BATCH)), RATING_TIME * 100);
        let time = |epochs| {
            let cluster = common::simulated(1).network(Network::new(latency, f64::INFINITY));
            cluster.run(async |w| train(w, &ratings, epochs, 0.01).await).map(|run| run.elapsed())
        };
        assert_eq!(time(2)? - time(1)?, RATING_TIME * 4 * BATCH as u32);
        Ok(())
    }

    #[test]
    fn a_file_has_names_of_any_kind_and_a_bad_rating_gets_its_place() -> Result<()> {
        let parse = |last| {
            read(&Csv::parse(
                "r.csv",
                format!("user,item,rating\n{}ann,7,{last}\n", "7, tea,4\n".repeat(4)).as_bytes(),
            )?)
        };
        let ratings = parse("2.5")?;
        assert_eq!((ratings[0].keys[1], ratings[4].value), (key("item:", "tea"), 2.5));
        assert_ne!(ratings[0].keys[0], ratings[4].keys[1]);
        assert!(parse("good").is_err_and(|error| error.to_string().contains("line 6, column 3")));
        Ok(())
    }
}
