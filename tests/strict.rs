//! Names, scales and places of calls, and the checks that have to be turned on.

mod common;

use common::{assert_error, assert_refused, assert_waits, below, engines, fails, ms};
use std::collections::{BTreeMap, HashMap};
use trainyard::ErrorKind::*;
use trainyard::half::f16;
use trainyard::ndarray::{Array2, array};
use trainyard::{
    Cluster, Consistency, Network, Op, Recovery, Result, Updater, Worker, WorkerStats,
};

#[test]
fn members_must_agree_on_the_name_and_the_scale() {
    fails(
        &[2],
        Mismatch,
        &["allreduce \"loss\" (Sum", "calls allreduce (Sum", "same name"],
        async |w| {
            let w = if w.rank() == 0 { w.named("loss") } else { w };
            w.allreduce(&mut 1u8, Op::Sum).await
        },
    );
    fails(&[2], Mismatch, &["scaled by 1)", "scaled by 2)"], async |w| {
        w.scaled(1.0 + w.rank() as f64).allreduce(&mut 1u8, Op::Sum).await
    });
}

#[test]
fn a_diagnosis_gives_a_world_by_its_name_and_members() {
    let words =
        ["barrier #0 in the world \"row\" of ranks 0-1", "barrier #0 in the world of ranks 0, 2"];
    fails(&[4], Deadlock, &words, async |w| {
        let (row, column) =
            (w.named("row").split(w.rank() / 2).await?, w.split(w.rank() % 2).await?);
        match w.rank() {
            1 => row.barrier().await,
            2 => column.barrier().await,
            _ => Ok(()),
        }
    });
}

#[test]
fn spans_have_the_name_and_the_place_and_new_worlds_and_tables_have_neither() -> Result<()> {
    let run = Cluster::simulated(1).keep_timeline(true).run(async |w| {
        let w = w.called_at("train.py", 7).named("a");
        w.spend(ms(1)).await;
        w.split(0).await?.barrier().await?;
        w.table::<u8>("t", (1, 1)).open().await?.flush().await
    })?;
    let spans = run.timeline().iter().map(|span| (&span.name[..], span.site == "train.py:7"));
    let expected = [
        ("spend \"a\"", true),
        ("split \"a\"", true),
        ("barrier", false),
        ("open \"a\" on table \"t\"", true),
        ("flush on table \"t\"", false),
    ];
    assert_eq!(Vec::from_iter(spans), expected);
    Ok(())
}

#[test]
fn a_scaled_byte_counts_as_a_real_payload_of_that_size() -> Result<()> {
    let cluster = Cluster::simulated(4).network(Network::new(ms(1), 1e6));
    let trainer = async |w: Worker, len: usize| {
        w.allreduce(&mut vec![0u8; len], Op::Sum).await?;
        w.allgather(w.reduce_scatter(vec![0u8; 4 * len], Op::Sum).await?).await?;
        w.alltoall(vec![vec![0u8; len]; 4]).await?;
        w.send((w.rank() + 1) % 4, 0, vec![0u8; len]).await?;
        w.recv::<Vec<u8>>((w.rank() + 3) % 4, 0).await?;
        let table = w.table::<u8>("t", (2, len)).shards(2).open().await?;
        table.add(Array2::zeros((2, len))).await?;
        table.get().await.map(drop)
    };
    let real = cluster.run(async |w| trainer(w, 500).await)?;
    let scaled = cluster.payload_scale(9.0).run(async |w| trainer(w.scaled(500.0), 1).await)?;
    assert_eq!((scaled.elapsed(), scaled.workers()), (real.elapsed(), real.workers()));
    Ok(())
}

#[test]
fn a_factor_that_makes_no_sense_is_refused() -> Result<()> {
    common::passes(&[1], async |w| {
        for factor in [-1.0, f64::NAN, f64::INFINITY] {
            let mut buffer = vec![5u8];
            assert_refused(w.scaled(factor).allreduce(&mut buffer, Op::Sum).await, &["scaled"]);
            assert_eq!(buffer, [5]);
        }
        Ok(())
    })
}

/// Rank 0 reduces at these lines of `file`, and the others at those.
async fn reduce_at(w: Worker, file: &str, lines: [[u32; 2]; 2]) -> Result<()> {
    for line in lines[w.rank().min(1)] {
        w.called_at(file, line).allreduce(&mut 1u8, Op::Sum).await?;
    }
    Ok(())
}

#[test]
fn check_call_lines_forbids_two_lines_for_one_unnamed_reduction() -> Result<()> {
    for cluster in engines(&[3]) {
        let cluster = cluster.check_call_lines(true);
        let swapped = cluster.run(async |w| reduce_at(w, "a.rs", [[1, 2], [2, 1]]).await);
        assert_error(swapped, Mismatch, &["at a.rs:1", "at a.rs:2", "check_call_lines"]);
        cluster.run(async |w| {
            reduce_at(w.named("one"), "a.rs", [[1, 2], [2, 1]]).await?;
            w.called_at("a.rs", w.rank() as u32).broadcast(&mut 1u8, 0).await?;
            w.allreduce(&mut 1u8, Op::Sum).await
        })?;
    }
    Ok(())
}

#[test]
fn a_synchronous_send_ends_when_a_receive_holds_its_message() -> Result<()> {
    for cluster in engines(&[2]) {
        let cluster = cluster.synchronous_sends(true);
        cluster.run(async |w| {
            let other = 1 - w.rank();
            let mut send = w.send(other, 0, 1u8);
            assert_waits(&w, &mut send).await;
            w.barrier().await?;
            let receive = w.recv::<u8>(other, 0);
            send.await.and(receive.await)?;
            // More than a window of messages that wait do not hold up a later one.
            let waiting = Vec::from_iter((0..1100).map(|_| w.send(other, 1, 1u8)));
            let last = w.send(other, 2, 1u8);
            w.recv::<u8>(other, 2).await.and(last.await)?;
            for send in waiting {
                w.recv::<u8>(other, 1).await.and(send.await)?;
            }
            Ok(())
        })?;
        let cycle = cluster.run(async |w| {
            w.send(1 - w.rank(), 0, 1u8).await?;
            w.recv::<u8>(1 - w.rank(), 0).await
        });
        assert_error(
            cycle,
            Deadlock,
            &["send (to rank 1, tag 0", "send (to rank 0", "Start the receive"],
        );
    }
    let ring = async |w: Worker| {
        let receive = w.recv::<usize>((w.rank() + 2) % 3, 0);
        w.send((w.rank() + 1) % 3, 0, w.rank()).await.and(receive.await)
    };
    let cluster = Cluster::simulated(3).synchronous_sends(true);
    cluster.recovery(Recovery::Replay).crash_everywhere(ring).map(drop)
}

#[test]
fn check_finite_names_the_reduction_that_overflows() {
    for cluster in engines(&[2]) {
        let cluster = cluster.check_finite(true);
        for (name, len) in common::REDUCTIONS {
            let run = cluster.run(async |w| {
                let mut cells = vec![f16::ZERO; len];
                cells[0] = f16::MAX;
                common::sum_by(&w, name, cells).await
            });
            assert_error(
                run,
                NotFinite,
                &[&format!(": {name} (Sum"), "element 0", "overflowed f16"],
            );
        }
    }
}

#[test]
fn check_finite_names_the_add_that_overflows_a_table_or_its_updater() {
    let cases = [
        (Consistency::Bsp, Updater::add(), "adds of ranks 0-1", "make element [2, 1] inf"),
        (Consistency::Async, Updater::add(), "add of rank", "makes element [2, 1] inf"),
        (
            Consistency::Async,
            Updater::adagrad(0.1),
            "add of rank",
            "updater's state of element [2, 1]",
        ),
    ];
    for (consistency, updater, who, what) in cases {
        for cluster in engines(&[2]) {
            let site = below!(4);
            let run = cluster.check_finite(true).run(async |w| {
                let table = w.table("t", (3, 2)).shards(2).consistency(consistency);
                let table = table.updater(updater.clone()).open().await?;
                table.add_rows(&[2], array![[1.0, f32::MAX]]).await
            });
            assert_error(run, NotFinite, &[who, what, &site]);
        }
    }
}

#[test]
fn the_statistics_give_the_most_that_lay_unreceived() -> Result<()> {
    for cluster in engines(&[2]) {
        let run = cluster.run(async |w| {
            for messages in [2, 5, 3] {
                for _ in (0..messages).filter(|_| w.rank() == 0) {
                    w.send(1, 0, vec![0u8; 100]).await?;
                }
                w.barrier().await?;
                for _ in (0..messages).filter(|_| w.rank() == 1) {
                    w.recv::<Vec<u8>>(0, 0).await?;
                }
                w.barrier().await?;
            }
            Ok(())
        })?;
        assert!(run.workers().iter().map(|stats| stats.peak_unreceived_bytes).eq([0, 500]));
    }
    let earlier = r#"{"computing": {"secs": 1, "nanos": 0}, "waiting": {"secs": 0, "nanos": 0},
                      "bytes_sent": 3, "bytes_received": 4, "restarts": 5}"#;
    let named: WorkerStats = serde_json::from_str(earlier).unwrap();
    let listed: WorkerStats = serde_json::from_str("[[1, 0], [0, 0], 3, 4, 5]").unwrap();
    assert_eq!((named.restarts, named.peak_unreceived_bytes, &named), (5, 0, &listed));
    Ok(())
}

#[test]
fn a_global_state_that_differs_is_shown_by_field_and_element() {
    #[derive(serde::Serialize)]
    struct State {
        step: u64,
        layers: BTreeMap<&'static str, Vec<f32>>,
    }
    let differs = |words: &[&str], layer: fn(usize) -> Vec<f32>| {
        fails(&[3], Diverged, words, async |w| {
            let layers = BTreeMap::from([("a", vec![0.5; 20]), ("out.bias", layer(w.rank()))]);
            w.checkpoint(&State { step: 7, layers }, &()).await
        });
    };
    let place = "first at global.layers[\"out.bias\"][1]\n  ranks 0-1  have 0.0\n  rank 2     has 1.0\nThe replicas";
    differs(&[place], |rank| vec![3.0, (rank / 2) as f32, rank as f32]);
    differs(&["[\"out.bias\"]\n", "rank 2  has a list of 2"], |rank| vec![0.0; rank]);
    fails(
        &[3],
        Diverged,
        &["first at a key of global\n", "\nA HashMap or", "BTreeSet.\nThe replicas"],
        async |w| {
            w.checkpoint(&HashMap::<u64, u8>::from_iter((0..5000).map(|key| (key, 0))), &()).await
        },
    );
}
