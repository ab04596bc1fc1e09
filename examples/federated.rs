//! Federated averaging: rank 0 sends its model to a sample of 1,000 clients, and averages the
//! changes that come back before a deadline.
//!
//! Each client holds a few examples, mostly of two classes, from the built-in digits or a CSV file.

mod common;

use std::time::Duration;

use clap::Parser;
use common::data::{Dataset, Examples};
use common::network::{Layer, accuracy, backpropagate};
use common::{Engine, Launch, generator};
use rand::RngExt;
use rand::seq::{IndexedRandom, index};
use trainyard::ndarray::{ArcArray2, Array2};
use trainyard::{Cluster, Error, Noise, Recovery, Result, Sim, Worker};

const CLIENTS: usize = 1000;
const CLIENTS_PER_ROUND: usize = 30;
const EXAMPLES_PER_CLIENT: usize = 20;
const ROUNDS: u64 = 25;
const LOCAL_STEPS: usize = 3;
const LEARNING_RATE: f32 = 1.0;
/// How long a client takes on average, and how long the server waits for it.
const TRAINING_TIME: Duration = Duration::from_secs(4);
const DEADLINE: Duration = Duration::from_secs(6);

const SERVER: usize = 0;
const TAG: u32 = 0;
/// A round's number with a model, or with a client's change to it. A shared array lets the server
/// send one model to many clients without a copy.
type Message = (u64, ArcArray2<f32>);
/// The round that ends the run.
const LAST: u64 = u64::MAX;

/// The server returns the weights of a softmax classifier.
async fn trainer(w: Worker, data: &Dataset) -> Result<Option<ArcArray2<f32>>> {
    if !w.is_distributed() {
        return Err(Error::other("expected at least two workers: the server and a client"));
    }
    // Nothing here deals with crashes: a restarted worker is replayed from the top.
    match w.rank() {
        SERVER => server(&w, data).await.map(Some),
        _ => client(&w, data).await.map(|()| None),
    }
}

async fn server(w: &Worker, data: &Dataset) -> Result<ArcArray2<f32>> {
    let clients = w.world_size() - 1;
    let mut random = generator(0, SERVER as u64);
    let mut model = ArcArray2::zeros((data.feature_count() + 1, data.classes));
    for round in 0..ROUNDS {
        let asked = clients.min(CLIENTS_PER_ROUND);
        for client in index::sample(&mut random, clients, asked) {
            w.send(1 + client, TAG, (round, model.clone())).await?;
        }

        let deadline = w.now() + DEADLINE;
        let (mut total, mut answers) = (Array2::zeros(model.dim()), 0);
        while answers < asked
            && let Some((_, (made_in, change))) = w.recv_any_until::<Message>(TAG, deadline).await?
        {
            // An answer to an earlier round changes a model that is gone.
            if made_in == round {
                total += &change;
                answers += 1;
            }
        }
        model.scaled_add(1.0 / answers.max(1) as f32, &total);
        w.record("in time", round, answers as f64 / asked as f64);
        w.record("accuracy", round, accuracy(&network(&model), &data.test)?);
    }

    // A client's messages keep their order, so none of its late answers comes after its goodbye.
    for client in 1..=clients {
        w.send(client, TAG, (LAST, model.clone())).await?;
    }
    for client in 1..=clients {
        while w.recv::<Message>(client, TAG).await?.0 != LAST {}
    }
    Ok(model)
}

async fn client(w: &Worker, data: &Dataset) -> Result<()> {
    let mine = skewed_sample(&data.train, w.rank());
    loop {
        let (round, model): Message = w.recv(SERVER, TAG).await?;
        if round == LAST {
            return w.send(SERVER, TAG, (LAST, ArcArray2::<f32>::zeros((0, 0)))).await;
        }
        let mut local = network(&model);
        for _ in 0..LOCAL_STEPS {
            let (_, gradients) = backpropagate(&local, mine.clone(), mine.len())?;
            local[0].weights.scaled_add(-LEARNING_RATE, &gradients[0]);
        }
        w.spend(TRAINING_TIME).await;
        w.send(SERVER, TAG, (round, (&local[0].weights - &model).into_shared())).await?;
    }
}

/// A client's private examples. About nine in ten are of its two favourite classes.
fn skewed_sample(all: &Examples, client: usize) -> Examples {
    let mut random = generator(0, client as u64);
    let favourites = [(); 2].map(|()| all.labels.choose(&mut random));
    let mut rows = Vec::new();
    while rows.len() < EXAMPLES_PER_CLIENT {
        let row = random.random_range(0..all.len());
        if favourites.contains(&all.labels.get(row)) || random.random_bool(0.025) {
            rows.push(row);
        }
    }
    all.select(&rows)
}

/// The model is a network of one layer.
fn network(weights: &ArcArray2<f32>) -> [Layer; 1] {
    [Layer { weights: weights.to_owned(), relu: false }]
}

/// Devices whose speed varies widely. Each crashes about once in 1,000 s, and is down for 10.
fn unreliable(workers: usize) -> Cluster<Sim> {
    Cluster::simulated(workers)
        .check_finite(true)
        .noise(Noise::log_normal(0.8))
        .recovery(Recovery::Replay)
        .random_crashes(Duration::from_secs(1000) / workers.max(1) as u32)
        .restart_delay(Duration::from_secs(10))
}

fn main() -> Result<()> {
    let launch = Launch::parse();
    let data = Dataset::load(&launch.files)?.scaled();
    let train = async |w| trainer(w, &data).await;
    let run = match launch.engine {
        Engine::Sim => unreliable(launch.workers.unwrap_or(1 + CLIENTS)).run(train)?,
        // The server must not wait for a late client to take its message.
        _ => launch.cluster(1 + CLIENTS)?.synchronous_sends(false).run(train)?,
    };
    if run.output(SERVER).is_none() {
        return Ok(());
    }

    println!("round  in time  test accuracy");
    for (in_time, accuracy) in run.series("in time")?.iter().zip(run.series("accuracy")?).step_by(3)
    {
        println!("{:5}  {:6.0}%  {:13.4}", 1 + in_time.step, 100.0 * in_time.value, accuracy.value);
    }
    let crashes: u32 = run.workers().iter().map(|worker| worker.restarts).sum();
    println!("{}, {crashes} crashes", launch.describe(&run));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thousand_clients_learn_though_some_are_late_and_some_crash() -> Result<()> {
        let data = Dataset::load(&[])?.scaled();
        let run = unreliable(1 + CLIENTS).run(async |w| trainer(w, &data).await)?;
        let late = run.series("in time")?.iter().filter(|point| point.value < 1.0).count();
        let crashed = run.workers().iter().filter(|worker| worker.restarts > 0).count();
        assert!(late > 20 && crashed > 50, "{late} rounds with late clients, {crashed} crashed");
        let model = run.output(SERVER).unwrap().as_ref().unwrap();
        let accuracy = accuracy(&network(model), &data.test)?;
        assert!(accuracy > 0.85, "{accuracy}");
        Ok(())
    }

    #[test]
    fn the_same_seed_gives_the_same_run_and_another_seed_does_not() -> Result<()> {
        let data = Dataset::load(&[])?.scaled();
        let train = async |w| trainer(w, &data).await;
        let cluster =
            unreliable(5).recovery(Recovery::Replay).random_crashes(Duration::from_secs(30));
        cluster.check_determinism(train)?;
        assert_ne!(cluster.run(train)?.outputs(), cluster.seed(1).run(train)?.outputs());
        Ok(())
    }

    #[test]
    fn a_client_that_is_always_late_leaves_the_model_untouched() -> Result<()> {
        let data = Dataset::load(&[])?.scaled();
        let run = Cluster::simulated(2).straggler(1, 2.0).run(async |w| trainer(w, &data).await)?;
        assert_eq!(run.output(SERVER), Some(&Some(ArcArray2::zeros((65, 10)))));
        Ok(())
    }
}
