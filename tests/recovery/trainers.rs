//! Whole trainers end in the same bits, wherever they crash.

use crate::common::{assert_error, local_engines, ms, real};
use crate::{Tally, restarts};
use std::{cell::Cell, time::Duration};
use trainyard::ErrorKind::InvalidInput;
use trainyard::kernels::Sum;
use trainyard::ndarray::{Array2, Axis, array};
use trainyard::{Cluster, Consistency, Crash, Op, Recovery, Result, Updater, Value, Worker};

/// Rabit's recovery test: every result is checked against its closed form, in every life.
async fn rabit(w: Worker, with_local: bool, prepared: &Tally) -> Result<(Vec<f32>, u64)> {
    const N: usize = 10_000;
    let (rank, p) = (w.rank(), w.world_size());
    let own = |version: u64| with_local.then(|| vec![(rank as u64 * version) as f32; 100 + rank]);
    let loaded = w.load_checkpoint::<Vec<f32>, Option<Vec<f32>>>().await?;
    let (mut model, local) = loaded.unwrap_or((vec![0.0; N], own(0)));
    assert_eq!(local, own(w.version()));
    for round in w.version() as usize..3 {
        let cell = |rank: usize, i: usize| (i % 101 * (rank + 1) % (11 + round)) as f32;
        let mine = |model: &[f32]| (0..N).map(|i| cell(rank, i) + model[i]).collect::<Vec<_>>();
        let column = |i| (0..p).map(move |rank| cell(rank, i));
        let maxima: Vec<f32> = (0..101).map(|i| column(i).fold(0.0, f32::max)).collect();
        let sums: Vec<f32> = (0..101).map(|i| column(i).sum()).collect();

        let mut data = vec![0.0; N];
        let prepare = |data: &mut Vec<f32>| {
            prepared.count(&w);
            *data = mine(&model);
        };
        w.allreduce_with(&mut data, Op::Max, prepare).await?;
        assert!((0..N).all(|i| data[i] == maxima[i % 101] + model[i]));
        for root in [0, 3, 6, 9] {
            let mut bytes = vec![(root + round) as u8; if rank == root { N } else { 0 }];
            w.broadcast(&mut bytes, root).await?;
            assert!(bytes == [(root + round) as u8; N]);
        }
        let mut data = mine(&model);
        w.allreduce(&mut data, Op::Sum).await?;
        assert!((0..N).all(|i| data[i] == sums[i % 101] + p as f32 * model[i]));
        model = data;
        w.checkpoint(&model, &own(round as u64 + 1)).await?;
    }
    Ok((model, w.version()))
}

fn rabit_survives(crashes: &[(usize, u64, u64, u32)], expected: [u32; 10]) -> Result<()> {
    for with_local in [false, true] {
        for cluster in local_engines(&[10]) {
            let crashes = crashes.iter().map(|&(r, v, c, life)| Crash::at_version(r, v, c, life));
            let prepared = Tally::default();
            let run = crate::common::with_crashes(cluster, crashes)
                .run(async |w| rabit(w, with_local, &prepared).await)?;
            assert_eq!(restarts(&run), expected);
            assert_eq!(prepared.of(10), [3; 10], "a replay skips `prepare`");
            assert!(run.outputs().iter().all(|(m, v)| *v == 3 && *m == run.outputs()[0].0));
        }
    }
    Ok(())
}

#[test]
fn rabits_scenario_survives_its_six_crashes() -> Result<()> {
    let crashes =
        [(0, 0, 1, 0), (1, 1, 1, 0), (4, 1, 1, 0), (9, 1, 1, 0), (1, 1, 1, 1), (8, 1, 2, 0)];
    rabit_survives(&crashes, [1, 2, 0, 0, 1, 0, 0, 0, 1, 1])
}

#[test]
fn rabits_scenario_survives_all_ten_crashing_at_once() -> Result<()> {
    rabit_survives(&(0..10).map(|rank| (rank, 1, 1, 0)).collect::<Vec<_>>(), [1; 10])
}

/// Two rounds with every kind of call. Returns the bits of all it saw, and counts its calls.
async fn every_call(w: Worker, calls: &Cell<u64>) -> Result<Vec<u64>> {
    macro_rules! call {
        ($call:expr) => {{
            calls.set(calls.get() + 1);
            $call.await?
        }};
    }
    let (rank, p) = (w.rank(), w.world_size());
    let (next, previous) = ((rank + 1) % p, (rank + p - 1) % p);
    let mut scale = real(rank, 0);
    call!(w.broadcast(&mut scale, 1));
    let half = call!(w.split(rank % 2));
    let builder = w.table("weights", (3, 2)).init(Array2::from_elem((3, 2), scale)).shards(2);
    let t = call!(builder.consistency(Consistency::Bsp).updater(Updater::adam(0.1)).open());
    call!(w.send(next, 9, scale));
    let (start, mut seen) = call!(w.load_checkpoint()).unwrap_or((0usize, vec![scale]));
    for round in start..2 {
        let x = real(rank, round) + seen.iter().sum::<f64>().sin();
        let (mut a, mut b, mut c, mut d) = ([x, scale], vec![0.0], vec![x; rank], (x, rank));
        call!(w.barrier());
        call!(w.allreduce(&mut a, Op::Sum));
        call!(w.allreduce_with(&mut b, Op::Max, |b| b[0] = x));
        call!(w.broadcast(&mut c, 2));
        call!(w.broadcast_value(&mut d, 1));
        call!(w.ensure_same("a", &a));
        seen.extend([&a[..], &b, &c, &[d.0]].concat());
        seen.extend(call!(half.allreduce_owned(array![x, 1.0], Op::Mean)));
        seen.extend(call!(w.allgather(Value(x))).iter().map(|part| part.0));
        seen.extend(call!(w.reduce_scatter(vec![x; 4], Op::Sum)));
        seen.extend(call!(w.alltoall(vec![x; p])));
        for tag in 0..3 {
            call!(w.send(next, tag, x + f64::from(tag)));
        }
        seen.push(call!(w.recv(previous, 0)));
        seen.push(call!(w.recv_any(1)).1);
        seen.extend(call!(w.recv_any_until::<f64>(2, Duration::MAX)).map(|(_, x)| x));
        assert_eq!(call!(w.recv_any_until::<f64>(3, Duration::ZERO)), None);
        // This one is on its way across the checkpoint.
        seen.push(call!(w.recv(previous, 9)));
        call!(w.send(next, 9, x));

        w.spend(ms(1)).await;
        let delta = w.compute(ms(1), move || Array2::from_elem((3, 2), x)).await;
        call!(t.add(&delta));
        call!(t.add_rows(&[2, 2], array![[x, 1.0], [2.0, x]]));
        call!(t.with_learning_rate(0.5).add_async(delta));
        call!(t.add_rows_async(&[0], array![[x, -x]]));
        call!(t.add_replicated(array![x, 3.0], Axis(0)));
        call!(t.flush());
        let mut copy = Array2::zeros((3, 2));
        call!(t.get_into(&mut copy));
        assert_eq!(call!(t.get()), copy);
        assert_eq!(call!(t.peek()), copy);
        seen.extend(copy);
        seen.extend(call!(t.get_rows(&[2, 0])));
        seen.push(call!(t.aggregate(Sum)));
        seen.extend(call!(t.aggregate_axis(Axis(0), Sum)));
        seen.extend(call!(t.select_per_row(&[1, 0, 1])));
        let opening = half.table(&format!("late {round}"), (1, 1)).consistency(Consistency::Bsp);
        let late = call!(opening.open());
        call!(late.add_async(array![[x]]));
        seen.extend(call!(late.get()));
        call!(w.checkpoint(&(round + 1), &seen));
    }
    seen.push(call!(w.recv(previous, 9)));
    call!(t.finish());
    seen.extend(call!(t.get()));
    Ok(seen.into_iter().map(f64::to_bits).collect())
}

#[test]
fn a_crash_at_any_call_of_any_kind_changes_no_bit() -> Result<()> {
    let trainer = async |w: Worker| every_call(w, &Cell::new(0)).await;
    let reference = Cluster::simulated(3).run(trainer)?;
    let counting = async |w: Worker| {
        let calls = Cell::new(0);
        every_call(w, &calls).await.map(|_| calls.get())
    };
    let calls = Cluster::simulated(3).run(counting)?.outputs()[0];
    // Each rank takes each crash in turn, while the other two take the neighbouring ones.
    let crash = |rank: usize, point: u64| match (point / 2, point % 2) {
        (call, _) if call == calls => Crash::at_return(rank),
        (call, 0) => Crash::at_call(rank, call),
        (call, _) => Crash::after_call(rank, call),
    };
    let points = 2 * calls + 1;
    for point in 0..points {
        for cluster in local_engines(&[3]) {
            let crashes = (0..3).map(|rank| crash(rank, (point + rank as u64) % points));
            let run = crate::common::with_crashes(cluster, crashes).run(trainer)?;
            assert_eq!(restarts(&run), [1; 3]);
            assert_eq!(run.outputs(), reference.outputs());
            assert_eq!(run.table::<f64>("weights")?, reference.table::<f64>("weights")?);
        }
    }
    let past_the_end = Cluster::simulated(3)
        .recovery(Recovery::Replay)
        .crash(Crash::at_call(0, calls))
        .run(trainer);
    assert_error(past_the_end, InvalidInput, &["never fired"]);
    Ok(())
}

#[test]
fn random_crashes_change_no_bit_and_follow_the_seed() -> Result<()> {
    let trainer = async |w: Worker| every_call(w, &Cell::new(0)).await;
    let reference = Cluster::simulated(3).run(trainer)?;
    let cluster =
        Cluster::simulated(3).recovery(Recovery::Replay).random_crashes(ms(2)).restart_delay(ms(1));
    for seed in 0..8 {
        let [run, again] = [(); 2].map(|()| cluster.clone().seed(seed).run(trainer));
        let (run, again) = (run?, again?);
        assert_eq!(run.outputs(), reference.outputs());
        assert_eq!((run.elapsed(), run.workers()), (again.elapsed(), again.workers()));
    }
    Ok(())
}

#[test]
fn a_reducer_of_the_users_own_survives_a_crash_anywhere_under_each_recovery() -> Result<()> {
    let join = |a: String, b: String| a + &b;
    let resumes = async |w: Worker| {
        let mut text = w.load_checkpoint::<String, ()>().await?.unwrap_or_default().0;
        for round in w.version()..2 {
            text += &w.allreduce_by(format!("{round}{} ", w.rank()), join).await?;
            w.checkpoint(&text, &()).await?;
        }
        assert_eq!(text, "00 01 02 10 11 12 ");
        Ok(())
    };
    for recovery in [Recovery::Restart, Recovery::Replay] {
        Cluster::simulated(3).recovery(recovery).crash_everywhere(resumes)?;
        Cluster::threads(3).recovery(recovery).crash(Crash::after_call(1, 3)).run(resumes)?;
    }
    for cluster in local_engines(&[3]) {
        let cluster = cluster.recovery(Recovery::Regroup).crash(Crash::at_call(1, 1).for_good());
        let run = cluster.run(async |w| {
            loop {
                let world = w.regroup().await?;
                let ids = world.allreduce_by(w.id().to_string(), join).await;
                if let Some(ids) = crate::unless_lost(ids)? {
                    return Ok(ids);
                }
            }
        })?;
        assert_eq!(run.outputs(), ["02", "02"]);
    }
    Ok(())
}
