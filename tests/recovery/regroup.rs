//! `Recovery::Regroup`: the others go on, and a restarted worker rejoins.

use crate::common::{assert_error, bits, local_engines, ms};
use crate::{Tally, restarts, secs, unless_lost};
use std::collections::BTreeMap;
use std::sync::Mutex;
use trainyard::ErrorKind::{InvalidInput, WorkerLost};
use trainyard::ndarray::array;
use trainyard::{
    Cluster, Consistency, Crash, Link, Network, Noise, Op, Outage, Recovery, Result, Sim, Worker,
};

pub fn cluster(workers: usize) -> Cluster<Sim> {
    Cluster::simulated(workers).recovery(Recovery::Regroup).network(Network::new(secs(0), 1e3))
}

#[test]
fn a_loss_fails_the_collectives_of_its_worlds_and_leaves_buffers_intact() -> Result<()> {
    for cluster in local_engines(&[4]) {
        let cluster = cluster.recovery(Recovery::Regroup).crash(Crash::at_call(3, 1).for_good());
        let run = cluster.run(async |w| {
            let Some(pair) = unless_lost(w.split(w.rank() / 2).await)? else {
                panic!("all had come")
            };
            let (mut vector, mut matrix) = (vec![w.rank(); 100], array![[1.5], [2.5]]);
            assert_error(
                w.allreduce(&mut vector, Op::Sum).await,
                WorkerLost,
                &["rank 3 is lost", file!()],
            );
            assert_error(w.broadcast(&mut vector, 0).await, WorkerLost, &[]);
            assert_error(w.reduce(&mut matrix, Op::Sum, 1).await, WorkerLost, &[]);
            assert_eq!((vector, matrix), (vec![w.rank(); 100], array![[1.5], [2.5]]));
            assert_error(w.table::<u8>("t", (1, 1)).open().await, WorkerLost, &[]);
            assert_error(w.send(3, 0, 0u8).await, WorkerLost, &[]);
            assert_error(w.recv::<u8>(3, 0).await, WorkerLost, &[]);
            assert_eq!(w.load_checkpoint::<u8, ()>().await?, None);
            assert_error(w.checkpoint(&0, &()).await, WorkerLost, &[]);
            assert_eq!(unless_lost(pair.barrier().await)?.is_some(), w.rank() < 2);
            w.group(&[0, 1, 2]).await?.barrier().await?;
            let world = pair.regroup().await?;
            world.checkpoint(&0, &()).await?;
            Ok(world.allgather(world.id()).await?.to_vec())
        })?;
        assert_eq!((run.outputs(), run.output(3)), (&vec![vec![0, 1, 2]; 3][..], None));
    }
    Ok(())
}

#[test]
fn messages_that_had_left_arrive_and_other_receives_fail_when_the_crash_is_noticed() -> Result<()> {
    let cluster = cluster(2).failure_timeout(secs(2)).crash(Crash::after_call(1, 0).for_good());
    let run = cluster.run(async |w| {
        if w.rank() == 1 {
            w.send(0, 0, vec![7u8; 5000]).await?;
        }
        let [first, second, other] = [0, 0, 1].map(|tag| w.recv::<Vec<u8>>(1, tag));
        assert_eq!((unless_lost(other.await)?, w.now()), (None, secs(2)));
        assert_eq!((first.await?.len(), w.now()), (5000, secs(5)));
        unless_lost(second.await)
    })?;
    assert_eq!((run.outputs(), run.elapsed()), (&[None][..], secs(5)));
    Ok(())
}

#[test]
fn a_crash_or_a_cut_in_the_middle_of_a_long_collective_ends_it_when_it_is_noticed() -> Result<()> {
    let link = Link::new(secs(0), 1e3);
    for network in [Network::new(secs(0), 1e3), Network::nodes(1, link.clone(), link)] {
        let watched = cluster(3).network(network).failure_timeout(secs(2)).restart_delay(secs(900));
        let cut = Outage::cut_off([2], secs(5)..secs(1000));
        for cluster in [watched.clone().crash(Crash::at_time(2, secs(5))), watched.outage(cut)] {
            let run = cluster.synchronous_sends(true).run(async |w| {
                let (mut buffer, send) = (vec![1u8; 60_000], w.send(2, 0, 0u8));
                assert_eq!(unless_lost(w.allreduce(&mut buffer, Op::Sum).await)?, None);
                assert_eq!((unless_lost(send.await)?, w.now(), buffer[0]), (None, secs(7), 1));
                w.regroup().await?.allreduce(&mut [0u8; 1000], Op::Sum).await
            })?;
            assert_eq!(run.elapsed(), secs(8));
        }
    }
    Ok(())
}

#[test]
fn a_restarted_worker_is_outside_until_it_rejoins_with_the_newest_checkpoint() -> Result<()> {
    let run =
        cluster(3).restart_delay(secs(26)).crash(Crash::at_time(1, secs(15))).run(async |w| {
            let loaded = w.load_checkpoint::<u64, (usize, u64)>().await?;
            if w.now() > secs(0) {
                assert_eq!((loaded, w.now()), (Some((3, (1, 1))), secs(41)));
                assert_error(w.barrier().await, WorkerLost, &["this worker has crashed"]);
                assert_error(w.recv_any::<u8>(0).await, WorkerLost, &[]);
                w.sleep(secs(5)).await;
            }
            let mut sizes = Vec::new();
            loop {
                let world = w.regroup().await?;
                if w.version() == 6 {
                    return Ok(sizes);
                }
                w.spend(secs(10)).await;
                let next = w.version() + 1;
                if unless_lost(world.checkpoint(&next, &(w.id(), next)).await)?.is_some() {
                    sizes.push(world.world_size());
                }
            }
        })?;
    assert_eq!(run.outputs(), [vec![3, 2, 2, 2, 3, 3], vec![3, 3], vec![3, 2, 2, 2, 3, 3]]);
    assert_eq!(restarts(&run), [0, 1, 0]);
    Ok(())
}

#[test]
fn the_run_ends_with_the_newest_world_and_fails_if_that_is_lost_whole() -> Result<()> {
    let lives = Tally::default();
    let trainer = async |w: Worker, lives: &Tally| {
        if lives.count(&w) > 0 {
            w.regroup().await?;
        }
        w.spend(secs(10)).await;
        Ok(w.id())
    };
    let one_lost = cluster(3).crash(Crash::at_time(0, secs(1)));
    let run = one_lost.run(async |w| trainer(w, &lives).await)?;
    assert_eq!(
        (run.outputs(), run.output(0), run.output(2), run.elapsed()),
        (&[1, 2][..], None, Some(&2), secs(10))
    );
    let all_lost = (0..3).fold(cluster(3), |cluster, rank| {
        cluster.crash(Crash::at_time(rank, secs(1 + 2 * rank as u64)))
    });
    let lives = Tally::default();
    let run = all_lost.run(async |w| trainer(w, &lives).await);
    assert_error(run, WorkerLost, &["by 5 s, every worker"]);
    Ok(())
}

/// Whether each collective happened, by the number of its world and its place in that.
type Outcomes = Mutex<BTreeMap<(u64, u8), bool>>;

const STEPS: u64 = 4;

/// Sums the numbers below 12 at each step, beside a table, a ring of messages and checkpoints.
async fn elastic(w: Worker, outcomes: Option<&Outcomes>) -> Result<u64> {
    w.load_checkpoint::<u64, ()>().await?;
    // A restarted worker learns all three from the others.
    let (mut worlds, mut step, mut total) = (None, 0, 0);
    let note = |world: Option<u64>, place: u8, has_happened: bool| {
        if let Some((world, outcomes)) = world.zip(outcomes) {
            let before = outcomes.lock().unwrap().insert((world, place), has_happened);
            assert_ne!(before, Some(!has_happened), "collective {place} of world {world}");
        }
        has_happened
    };
    loop {
        let world = w.regroup().await?;
        worlds = worlds.map(|count| count + 1);
        let states = unless_lost(world.allgather(vec![step, total, worlds.unwrap_or(0)]).await)?;
        note(worlds, 0, states.is_some());
        let Some(state) = states.and_then(|states| states.iter().max().cloned()) else { continue };
        // If nobody knows the count, it starts anew, above all that was noted.
        let unused = || 1000 + world.now().as_nanos() as u64;
        (step, total, worlds) =
            (state[0], state[1], Some(if state[2] > 0 { state[2] } else { unused() }));
        if step == STEPS {
            return Ok(total);
        }
        let table = world.table::<u64>("t", (2, 1)).shards(2).consistency(Consistency::Bsp).open();
        let Some(table) = unless_lost(table.await)? else { continue };
        w.spend(ms(1)).await;
        let (rank, size) = (world.rank(), world.world_size());
        let from_left = world.recv::<u8>((rank + size - 1) % size, 0);
        unless_lost(world.send((rank + 1) % size, 0, 0u8).await)?;
        unless_lost(from_left.await)?;
        table.add_async(array![[1], [1]]).await?;
        let mut sum = vec![world.share(12).sum::<usize>() as u64; 200];
        if note(worlds, 1, unless_lost(world.allreduce(&mut sum, Op::Sum).await)?.is_some()) {
            (step, total) = (step + 1, total + sum[0]);
            table.get().await?;
            note(worlds, 2, unless_lost(world.checkpoint(&step, &()).await)?.is_some());
        }
    }
}

fn troubled(seed: u64) -> Cluster<Sim> {
    let draw = |index, below: u64| bits(seed as usize, index) % below;
    let micros = |index, below| std::time::Duration::from_micros(draw(index, below));
    let link = Link::new(micros(0, 100), 1e6);
    let network = if seed.is_multiple_of(2) {
        Network::new(micros(0, 100), 1e6)
    } else {
        Network::nodes(2, link.clone(), link)
    };
    let mut cluster = cluster(4).seed(seed).network(network).noise(Noise::exponential());
    cluster = cluster
        .random_crashes(ms(12))
        .restart_delay(micros(1, 3000))
        .synchronous_sends(draw(2, 2) == 0);
    if draw(3, 4) > 0 {
        cluster = cluster.failure_timeout(micros(4, 3000));
    }
    (0..draw(5, 3) as usize).fold(cluster, |cluster, outage| {
        let (start, length) = (micros(10 + outage, 12_000), ms(1) + micros(20 + outage, 8000));
        let workers = [30, 40].map(|index| draw(index + outage, 4) as usize);
        cluster.outage(Outage::cut_off(workers, start..start + length))
    })
}

#[test]
fn survivors_never_disagree_and_the_run_finishes_under_random_crashes_and_outages() {
    survives_trouble(200);
}

#[test]
#[ignore = "it takes half a minute; CI runs it"]
fn nor_do_they_with_ten_times_the_seeds() {
    survives_trouble(2000);
}

fn survives_trouble(seeds: usize) {
    let (mut finished, mut rejoined) = (0, 0);
    for seed in (0..).take(seeds) {
        let outcomes = Outcomes::default();
        match troubled(seed).time_limit(secs(10)).run(async |w| elastic(w, Some(&outcomes)).await) {
            Ok(run) => {
                assert!(run.outputs().iter().all(|&total| total == STEPS * 66), "seed {seed}");
                finished += 1;
                rejoined += (0..4)
                    .filter(|&id| run.workers()[id].restarts > 0 && run.output(id).is_some())
                    .count();
            }
            Err(error) => {
                let excuses = [(WorkerLost, "every worker"), (InvalidInput, "no traffic met")];
                let is_excused =
                    |(kind, words)| error.kind() == kind && error.to_string().contains(words);
                assert!(excuses.into_iter().any(is_excused), "seed {seed}: {error}");
            }
        }
    }
    println!("{finished} finished, and {rejoined} workers rejoined");
    assert!(finished > seeds * 3 / 4 && rejoined > seeds / 2);
}

#[test]
fn an_elastic_trainer_passes_the_searches_and_runs_on_threads() -> Result<()> {
    let trainer = async |w| elastic(w, None).await;
    let quick = cluster(3).network(Network::new(ms(1), 1e6)).restart_delay(ms(1));
    quick.crash_everywhere(trainer)?;
    let twice = quick.crash(Crash::after_call(0, 7)).crash(Crash::at_call(2, 14));
    twice.explore(200, trainer, |run| {
        assert!(run.outputs().iter().all(|&total| total == STEPS * 66));
        Ok(())
    })?;
    for call in 0..30 {
        let threads =
            Cluster::threads(3).recovery(Recovery::Regroup).crash(Crash::after_call(1, call));
        assert!(threads.run(trainer)?.outputs().iter().all(|&total| total == STEPS * 66));
    }
    Ok(())
}
