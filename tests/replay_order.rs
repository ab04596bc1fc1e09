//! Seeded trainers whose overlapped calls race, crashed at any time.
//!
//! Their results depend on timing, so no run without crashes can serve as the reference. Instead,
//! each life of a worker must see what its earlier lives saw, in the same order, and whatever the
//! workers believe they gave must add up to what was really received.

mod common;

use common::{bits, local_engines, ms};
use futures::future::{Either, FutureExt, join, join_all, select, select_all};
use futures::stream::{FuturesUnordered, StreamExt};
use serde::{Deserialize, Serialize};
use std::cell::{Cell, RefCell};
use std::{collections::BTreeMap, sync::Mutex, time::Duration};
use trainyard::ndarray::array;
use trainyard::{
    Cluster, Consistency, Crash, Network, Noise, Op, Recovery, Result, Run, Table, Worker,
};

const ROUNDS: u64 = 3;
const CHAINS: usize = 3;
const STEPS: usize = 3;

/// For each rank and round, the most that any life has seen of it.
type Histories = Mutex<BTreeMap<(usize, u64), Vec<(&'static str, u64)>>>;

/// A worker's local state. `digest` depends on all that it saw and on the order, and is what it
/// hands to calls: a replay that strays books other values than those that were sent.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
struct Ledger {
    digest: u64,
    given: u64,
    got: u64,
}

/// One life's pass through one round, shared by its chains.
struct Round<'a> {
    histories: &'a Histories,
    key: (usize, u64),
    position: Cell<usize>,
    ledger: RefCell<Ledger>,
    shared: &'a Table<u64>,
}

impl Round<'_> {
    fn saw(&self, what: &'static str, value: u64) {
        let position = self.position.replace(self.position.get() + 1);
        let mut histories = self.histories.lock().unwrap();
        let history = histories.entry(self.key).or_default();
        if position == history.len() {
            history.push((what, value));
        }
        let earlier = history[position];
        drop(histories);
        assert_eq!((what, value), earlier, "event {position} of (rank, round) {:?}", self.key);
        let digest = &mut self.ledger.borrow_mut().digest;
        *digest = bits(what.len(), (*digest ^ value) as u32 as usize);
    }

    /// A number below `bound` that depends on all that the worker has seen.
    fn draw(&self, bound: u64) -> u64 {
        let digest = &mut self.ledger.borrow_mut().digest;
        *digest = bits(1, *digest as u32 as usize);
        *digest % bound
    }

    /// Coarse, so that many events fall on the same instant.
    fn moment(&self) -> Duration {
        Duration::from_micros(100 * self.draw(4))
    }

    fn give(&self, receivers: usize) -> u64 {
        let value = self.draw(1 << 32);
        self.ledger.borrow_mut().given += value * receivers as u64;
        value
    }

    fn got(&self, what: &'static str, value: u64) {
        self.ledger.borrow_mut().got += value;
        self.saw(what, value);
    }

    async fn reduce(&self, w: &Worker) -> Result<()> {
        let mut sum = self.give(w.world_size());
        w.allreduce(&mut sum, Op::Sum).await?;
        self.got("allreduce", sum);
        Ok(())
    }

    /// Sends to the next rank, late, and returns the rank to receive from.
    async fn pass_on(&self, w: &Worker) -> Result<usize> {
        w.spend(self.moment()).await;
        w.send((w.rank() + 1) % w.world_size(), 0, self.give(1)).await?;
        self.saw("sent", 0);
        Ok((w.rank() + w.world_size() - 1) % w.world_size())
    }

    async fn receive_with_retries(&self, w: &Worker) -> Result<()> {
        let from = self.pass_on(w).await?;
        loop {
            match select(w.recv(from, 0), w.sleep(self.moment() * 2)).await {
                Either::Left((value, _)) => return value.map(|value| self.got("recv", value)),
                Either::Right(_) => self.saw("timeout", 0),
            }
        }
    }

    async fn poll_between_sleeps(&self, w: &Worker) -> Result<()> {
        let mut message = w.recv(self.pass_on(w).await?, 0);
        loop {
            if let Some(value) = (&mut message).now_or_never() {
                return value.map(|value| self.got("polled", value));
            }
            w.sleep(self.moment() * 2).await;
            self.saw("slept", 0);
        }
    }

    async fn gossip(&self, w: &Worker, tag: u32, deadlines: bool) -> Result<()> {
        let p = w.world_size();
        let talk = join_all((0..p).map(async |to| {
            w.sleep(self.moment()).await;
            w.send(to, tag, self.give(1)).await
        }));
        let listen = join_all((0..p).map(async |_| {
            let mut heard = None;
            if deadlines {
                heard = w.recv_any_until(tag, w.now() + self.moment()).await?;
                self.saw("in time", heard.is_some().into());
            }
            let (from, value) = match heard {
                Some(heard) => heard,
                None => w.recv_any(tag).await?,
            };
            self.saw("sender", from as u64);
            self.got("gossip", value);
            Ok(())
        }));
        let (talk, listen) = join(talk, listen).await;
        talk.into_iter().chain(listen).collect()
    }

    /// Jobs that start only when the stream first polls them, and whose ends push further jobs.
    async fn growing_stream(&self, w: &Worker) -> Result<()> {
        let job = async |id: u64| -> Result<(u64, u64)> {
            match self.draw(5) {
                0 => w.sleep(self.moment()).await,
                1 => w.spend(self.moment()).await,
                2 => self.shared.add(array![[self.give(1)], [0]]).await?,
                3 => self.shared.add_rows_async(&[1], array![[self.give(1)]]).await?,
                _ => return Ok((id, self.shared.get().await?.sum())),
            }
            Ok((id, 0))
        };
        let mut jobs: FuturesUnordered<_> = (0..3).map(&job).collect();
        let mut spare = 3..8;
        while let Some((id, value)) = jobs.next().await.transpose()? {
            self.saw("job", id ^ value);
            jobs.extend(spare.by_ref().take(self.draw(3) as usize).map(&job));
        }
        Ok(())
    }

    /// Takes the first two of five, and drops the losers.
    async fn podium(&self, w: &Worker) -> Result<()> {
        let value = self.draw(99);
        let mut runners = vec![
            w.sleep(self.moment()).map(|()| Ok(0)).boxed_local(),
            w.spend(self.moment()).map(|()| Ok(0)).boxed_local(),
            w.compute(self.moment(), move || Ok(value)).boxed_local(),
            self.shared.get_rows(&[1]).map(|rows| Ok(rows?.sum())).boxed_local(),
            self.shared.add(array![[0], [self.give(1)]]).map(|r| r.map(|()| 0)).boxed_local(),
        ];
        runners.rotate_left(self.draw(5) as usize);
        for _ in 0..2 {
            let (value, place, rest) = select_all(runners).await;
            self.saw("podium", value? ^ place as u64);
            runners = rest;
        }
        Ok(())
    }

    /// Replies that wait unseen, are taken in reverse, or are never taken.
    async fn out_of_order(&self, w: &Worker) -> Result<()> {
        let first = w.allgather(self.give(w.world_size()));
        drop(w.barrier());
        let (unseen, second) = (self.shared.get(), self.shared.peek());
        w.sleep(self.moment()).await;
        self.saw("peek", second.await?.sum());
        self.got("allgather", first.await?.iter().sum());
        drop(unseen);
        Ok(())
    }

    /// So many calls without a wait that the worker yields, at another call in a replay.
    async fn burst(&self, w: &Worker) -> Result<()> {
        let sends = (0..600).map(|_| w.send(w.rank(), 99, 0u8).now_or_never());
        let held: usize = sends.enumerate().filter(|(_, end)| end.is_none()).map(|(i, _)| i).sum();
        // That a call was not ready binds a replay only once something has followed it.
        w.sleep(Duration::ZERO).await;
        self.saw("held", held as u64);
        Ok(())
    }

    /// Collectives match by order, so each chain has a world of its own, whose members all take
    /// the same steps.
    async fn chain(&self, w: &Worker, table: &Table<u64>, plan: usize) -> Result<()> {
        for step in 0..STEPS {
            match bits(plan, step) % 8 {
                _ if bits(plan, step).is_multiple_of(499) => self.burst(w).await?,
                0 => self.receive_with_retries(w).await?,
                1 => self.poll_between_sleeps(w).await?,
                kind @ (2 | 3) => self.gossip(w, 1 + step as u32, kind == 2).await?,
                4 => self.growing_stream(w).await?,
                5 => self.podium(w).await?,
                6 => self.out_of_order(w).await?,
                _ => {
                    table.add_async(array![[self.draw(99)]]).await?;
                    self.saw("lockstep", table.get().await?.sum());
                }
            }
        }
        self.reduce(w).await
    }
}

async fn trainer(w: Worker, seed: u64, histories: &Histories) -> Result<Ledger> {
    let mut chains = Vec::new();
    for chain in 0..CHAINS {
        let world = w.split(w.rank() % (1 + chain % 2)).await?;
        let table = world.table("lockstep", (1, 1)).consistency(Consistency::Bsp).open().await?;
        chains.push((world, table));
    }
    let shared = w.table("shared", (2, 1)).shards(2).open().await?;
    let fresh = Ledger { digest: bits(seed as usize, w.rank()), ..Ledger::default() };
    let (start, mut ledger) = w.load_checkpoint().await?.unwrap_or((0, fresh));
    for number in start..ROUNDS {
        let (key, position) = ((w.rank(), number), Cell::new(0));
        let round = Round { histories, key, position, ledger: ledger.into(), shared: &shared };
        let plan = (seed * ROUNDS + number) as usize * CHAINS;
        let chains = chains.iter().zip(plan..).map(|((w, t), plan)| round.chain(w, t, plan));
        let ends = match seed % 2 {
            0 => join_all(chains).await,
            _ => chains.collect::<FuturesUnordered<_>>().collect().await,
        };
        ends.into_iter().collect::<Result<()>>()?;
        let seen = histories.lock().unwrap()[&key].len();
        assert_eq!(round.position.get(), seen, "an earlier life saw more of {key:?}");
        ledger = round.ledger.into_inner();
        w.checkpoint(&(number + 1), &ledger).await?;
    }
    Ok(ledger)
}

/// Checks that nothing was lost, doubled or changed, and returns the number of restarts.
fn audit(run: &Run<Ledger>) -> Result<u32> {
    let given: u64 = run.outputs().iter().map(|ledger| ledger.given).sum();
    let got: u64 = run.outputs().iter().map(|ledger| ledger.got).sum();
    assert_eq!(given, got + run.table::<u64>("shared")?.sum());
    Ok(run.workers().iter().map(|worker| worker.restarts).sum())
}

/// Networks without delay make ties; jitter and noisy costs break them.
fn simulated(seed: u64) -> Cluster<trainyard::Sim> {
    println!("seed {seed}");
    let cluster = Cluster::simulated(2 + seed as usize % 3).seed(seed);
    let cluster = cluster.restart_delay(ms(bits(7, seed as usize) % 3) / 4);
    let network = Network::new(ms(1) / 10, f64::INFINITY);
    match bits(8, seed as usize) % 4 {
        0 => cluster.network(Network::ideal()),
        1 => cluster.network(network),
        2 => cluster.network(network.jitter(Noise::exponential())),
        _ => cluster.network(network).noise(Noise::exponential()),
    }
}

/// Five crashes that are sure to fire. Rank 0 dies three times in one round, so that it often
/// dies during a replay; rank 1 dies at a call of the first round or so, and again in the last.
fn planned(seed: u64) -> [Crash; 5] {
    let draw = |index: u64, bound| bits(seed as usize, 100 + index as usize) % bound;
    let again = |life: u64| Crash::at_version(0, draw(0, ROUNDS), draw(1 + life, 4), life as u32);
    let at_call = if draw(4, 2) == 0 { Crash::at_call } else { Crash::after_call };
    [again(0), again(1), again(2), at_call(1, draw(5, 25)), Crash::at_version(1, ROUNDS - 1, 3, 1)]
}

#[test]
fn races_end_as_they_did_under_crashes_at_random_times() -> Result<()> {
    let mut restarts = 0;
    for seed in 0..200 {
        let histories = Histories::default();
        let cluster = simulated(seed).recovery(Recovery::Replay).random_crashes(ms(2 + seed % 2));
        restarts += audit(&cluster.run(async |w| trainer(w, seed, &histories).await)?)?;
    }
    assert!(restarts > 400, "{restarts} restarts are too few to show much");
    Ok(())
}

#[test]
fn races_end_as_they_did_under_crashes_inside_a_poll_and_during_replay() -> Result<()> {
    for seed in 1000..1100 {
        let histories = Histories::default();
        let cluster = planned(seed)
            .into_iter()
            .fold(simulated(seed).recovery(Recovery::Replay), Cluster::crash);
        assert_eq!(audit(&cluster.run(async |w| trainer(w, seed, &histories).await)?)?, 5);
    }
    Ok(())
}

#[test]
fn races_end_as_they_did_on_every_local_engine() -> Result<()> {
    for seed in 2000..2012 {
        println!("seed {seed}");
        for cluster in local_engines(&[3]) {
            let histories = Histories::default();
            let cluster = common::with_crashes(cluster, planned(seed));
            assert_eq!(audit(&cluster.run(async |w| trainer(w, seed, &histories).await)?)?, 5);
        }
    }
    Ok(())
}
