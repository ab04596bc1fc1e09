//! What a run promises: what workers know, when calls start, how a run ends, what it reports.

mod common;

use common::{assert_error, assert_refused, engines, fails, local_engines, ms, passes};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::{cell::RefCell, error::Error as _, fmt::Debug, fs, io, thread, time::Duration};
use trainyard::ndarray::{ArcArray2, Array2, Axis, array};
use trainyard::{Call, Cluster, Crash, Delay, Engine, Error, ErrorKind, Op, Recovery, Result, Run};
use trainyard::{Value, Worker};

const HOUR: Duration = Duration::from_secs(3600);

/// Traits that no declaration shows, and that a change to a private field could take away.
const _: () = {
    const fn shared<T: Debug + Send + Sync + 'static>() {}
    const fn unpin<T: Debug + Unpin>() {}
    const fn on_any<E: Engine>() {
        shared::<Cluster<E>>();
    }
    on_any::<trainyard::Mpi>();
    shared::<(Run<()>, Error, Crash, trainyard::Network, trainyard::Updater)>();
    unpin::<(Call<'_, std::marker::PhantomPinned>, Delay<std::marker::PhantomPinned>)>();
};

async fn count_workers(w: Worker) -> Result<()> {
    assert_eq!(w.allreduce_owned(1usize, Op::Sum).await?, w.world_size());
    Ok(())
}

#[test]
fn each_worker_knows_its_place() -> Result<()> {
    for cluster in engines(&[1, 3, 4]) {
        let p = cluster.world_size();
        cluster.run(async |w| {
            assert_eq!((w.world_size(), w.is_distributed()), (p, p > 1));
            assert!(!w.processor_name().is_empty());
            assert_eq!(w.allreduce_owned(1u32 << w.rank(), Op::Sum).await?, (1 << p) - 1);
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn the_first_ranks_take_the_remainder_of_an_uneven_share() -> Result<()> {
    passes(&[4], async |w| {
        assert_eq!(w.share(10), [0..3, 3..6, 6..8, 8..10][w.rank()]);
        assert_eq!(w.share(2), [0..1, 1..2, 2..2, 2..2][w.rank()]);
        assert_eq!(w.share(0), 0..0);
        assert_eq!(w.share(usize::MAX).end == usize::MAX, w.rank() == 3);
        Ok(())
    })
}

#[test]
fn outputs_come_in_rank_order_and_may_borrow() -> Result<()> {
    let text = String::from("abcdefg");
    for cluster in local_engines(&[3]) {
        let run = cluster.run(async |w| {
            w.sleep(ms(6 - 3 * w.rank() as u64)).await;
            Ok(&text[w.share(text.len())])
        })?;
        assert_eq!(run.outputs(), ["abc", "de", "fg"]);
        assert_eq!((run.output(1), run.output(3)), (Some(&"de"), None));
        assert_eq!(run.into_outputs().concat(), text);
    }
    Ok(())
}

#[test]
fn a_call_starts_when_it_is_made_not_when_it_is_polled() -> Result<()> {
    passes(&[1, 3, 4], async |w| {
        let first = w.allreduce_owned(1usize, Op::Sum);
        let second = w.allreduce_owned(10usize, Op::Sum);
        let sums = if w.rank() == 0 {
            let second = second.await?;
            (first.await?, second)
        } else {
            (first.await?, second.await?)
        };
        assert_eq!(sums, (w.world_size(), 10 * w.world_size()));
        Ok(())
    })
}

#[test]
fn a_sleep_and_a_computation_start_when_they_are_made() -> Result<()> {
    let run = Cluster::simulated(1).run(async |w| {
        let (started, start) = mpsc::channel();
        let (sleep, compute) = (w.sleep(ms(7)), w.compute(ms(2), move || started.send(())));
        start.recv_timeout(HOUR / 60).map_err(Error::other)?;
        w.sleep(ms(5)).await;
        sleep.await;
        compute.await.map_err(Error::other)
    })?;
    assert_eq!(run.elapsed(), ms(7));
    Ok(())
}

#[test]
fn a_dropped_call_still_takes_effect() -> Result<()> {
    passes(&[1, 3, 4], async |w| {
        let table = w.table::<usize>("t", (1, 1)).open().await?;
        drop(table.add(array![[1]]));
        drop(w.allreduce_owned(vec![1u8], Op::Sum));
        w.barrier().await?;
        assert_eq!(table.get().await?[[0, 0]], w.world_size());
        Ok(())
    })
}

#[test]
fn dropping_a_call_that_borrows_a_buffer_fails_the_run() {
    for calls_again in [false, true] {
        fails(&[1, 3], ErrorKind::InvalidInput, &["allreduce", "dropped", file!()], async |w| {
            drop(w.allreduce(&mut vec![1.0f32], Op::Sum));
            if calls_again {
                w.barrier().await?;
                panic!("the next call should have ended the run");
            }
            Ok(())
        });
    }
}

#[test]
fn dropping_a_refusal_unseen_fails_the_run_with_its_cause() {
    fails(&[1, 3], ErrorKind::InvalidInput, &["row 7 is out of range", file!()], async |w| {
        let table = w.table::<i32>("t", (2, 1)).open().await?;
        drop(table.add_rows_async(&[7], array![[1]]));
        Ok(())
    });
}

#[test]
fn a_worker_whose_calls_never_wait_still_yields() -> Result<()> {
    passes(&[1], async |w| {
        // Several tables, so that no window fills.
        let mut tables = Vec::new();
        for name in ["a", "b", "c"] {
            tables.push(w.table::<i32>(name, (1, 1)).open().await?);
        }
        let mut since_yield = 0;
        for table in tables.iter().cycle().take(3000) {
            let mut call = table.add_async(array![[1]]);
            since_yield += 1;
            if futures::poll!(&mut call)?.is_pending() {
                since_yield = 0;
                call.await?;
            }
            assert!(since_yield < 1024);
        }
        Ok(())
    })
}

#[test]
fn a_trainers_error_comes_back_with_its_source() {
    for cluster in local_engines(&[1, 3]) {
        let result = cluster.run(async |w| match w.rank() {
            0 => Err(Error::other(io::Error::other("no training data"))),
            _ => w.barrier().await,
        });
        let error = result.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Other);
        assert!(error.to_string().contains("no training data"), "{error}");
        assert_eq!(format!("{error:?}"), error.to_string());
        assert!(error.source().is_some_and(|source| source.is::<io::Error>()));
    }
}

#[test]
fn a_failure_cancels_the_others_and_drops_what_they_hold() {
    for cluster in local_engines(&[4]) {
        let (held, went_on) = (Arc::new(()), AtomicUsize::new(0));
        let result = cluster.run(async |w| {
            let _held = Arc::clone(&held);
            w.barrier().await?;
            match w.rank() {
                0 => return Err(io::Error::other("disk full").into()),
                1 => w.sleep(HOUR).await,
                _ => w.barrier().await?,
            }
            Ok(went_on.fetch_add(1, SeqCst))
        });
        assert_error(result, ErrorKind::Io, &["disk full"]);
        assert_eq!((went_on.into_inner(), Arc::strong_count(&held)), (0, 1));
    }
}

#[test]
fn the_first_cause_is_returned_even_if_a_trainer_swallows_it() {
    fails(&[3, 4], ErrorKind::Mismatch, &["allreduce"], async |w| {
        let _ = w.allreduce_owned(vec![0u8; w.rank()], Op::Sum).await;
        if w.rank() == 0 { Ok(()) } else { Err(Error::other("a later cause")) }
    });
    fails(&[1], ErrorKind::Mismatch, &["u8, not f32"], async |w| {
        w.send(0, 0, 1u8).await?;
        w.recv::<f32>(0, 0).await.map(drop).or(Ok(()))
    });
}

#[test]
fn a_run_leaves_no_thread_and_no_data_behind_however_it_ends() {
    thread_local!(static HELD: RefCell<Option<ArcArray2<u8>>> = const { RefCell::new(None) });
    for ending in [None, Some(ErrorKind::Other), Some(ErrorKind::Deadlock)] {
        for cluster in local_engines(&[2]) {
            let data = ArcArray2::<u8>::ones((2, 2));
            let result = cluster.run(async |w| {
                // Only the end of the thread drops this one.
                HELD.set(Some(data.clone()));
                w.table("t", (2, 2)).init(data.clone()).open().await?;
                w.send(0, 0, data.clone()).await?;
                match ending.filter(|_| w.rank() == 1) {
                    None => Ok(()),
                    Some(ErrorKind::Other) => Err(Error::other("it went wrong")),
                    Some(_) => w.allgather(data.clone()).await.map(drop),
                }
            });
            assert_eq!(result.err().map(|error| error.kind()), ending);
            assert!(data.is_unique(), "after {ending:?}");
        }
    }
}

#[test]
fn replies_are_kept_only_for_a_crash_and_only_until_the_checkpoint_unless_from_set_up() -> Result<()>
{
    let trainer = async |w: Worker| {
        let data = [(); 2].map(|()| ArcArray2::<u8>::ones((1, 1)));
        let echo = async |data: &ArcArray2<u8>| {
            w.send(0, 0, data.clone()).await?;
            w.recv::<ArcArray2<u8>>(0, 0).await.map(drop)
        };
        let kept = || data.each_ref().map(|data| !data.is_unique());
        echo(&data[0]).await?;
        w.load_checkpoint::<(), ()>().await?;
        echo(&data[1]).await?;
        let before = kept();
        w.checkpoint(&(), &()).await?;
        Ok([before, kept()])
    };
    let cluster = Cluster::simulated(1);
    assert_eq!(cluster.run(trainer)?.outputs(), [[[false; 2]; 2]]);
    let run = cluster.recovery(Recovery::Replay).random_crashes(HOUR).run(trainer)?;
    assert_eq!(run.workers()[0].restarts, 0, "it is no error to draw no crash");
    assert_eq!(run.outputs(), [[[true, true], [true, false]]]);
    Ok(())
}

#[test]
fn owned_buffers_and_payloads_travel_without_a_copy() -> Result<()> {
    for cluster in local_engines(&[2]) {
        cluster.run(async |w| {
            let (mut vector, mut matrix) = (vec![1u32; 100], Array2::<u32>::ones((10, 10)));
            let places = (vector.as_ptr(), matrix.as_ptr());
            w.allreduce(&mut vector, Op::Sum).await?;
            w.broadcast(&mut matrix, 1).await?;
            w.send(w.rank(), 0, (vector, matrix)).await?;
            let (vector, matrix): (Vec<u32>, Array2<u32>) = w.recv(w.rank(), 0).await?;
            assert_eq!((vector.as_ptr(), matrix.as_ptr()), places);
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_small_argument_that_stands_for_more_than_memory_holds_is_refused() -> Result<()> {
    passes(&[1, 3], async |w| {
        let (one, shape) = (array![[1.0]], (1 << 29, 1 << 29));
        let table = || w.table::<f64>("t", shape).init(one.broadcast(shape).unwrap());
        assert_error(table().open().await, ErrorKind::Limit, &["initial value", file!()]);
        let misfit = w.table::<f64>("t", (1, 1)).init(one.broadcast(shape).unwrap());
        assert_refused(misfit.open().await, &["initial value"]);
        let hollow = w.table::<u8>("t", (1 << 62, 0)).shards(2).open().await?;
        let sums = hollow.aggregate_axis(Axis(1), trainyard::kernels::Sum).await;
        assert_error(sums, ErrorKind::Limit, &["aggregate_axis", "cannot be allocated"]);
        w.barrier().await
    })
}

#[test]
fn a_run_works_inside_a_tokio_runtime() -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().build()?;
    runtime.block_on(async { passes(&[1, 3], count_workers) })
}

#[test]
fn runs_on_many_threads_at_once_keep_apart() -> Result<()> {
    thread::scope(|scope| {
        let start = |cluster: Cluster<trainyard::Dynamic>| {
            scope.spawn(move || (0..5).try_for_each(|_| cluster.run(count_workers).map(drop)))
        };
        let runs: Vec<_> = local_engines(&[1, 2, 3, 4, 5, 6]).into_iter().map(start).collect();
        runs.into_iter().try_for_each(|run| run.join().unwrap())
    })
}

#[test]
fn sleep_waits_on_every_engine_and_a_dropped_one_does_not() -> Result<()> {
    let trainer = async |w: Worker| {
        drop(w.sleep(HOUR));
        let start = w.now();
        w.sleep(ms(15)).await;
        assert!(w.now() >= start + ms(15));
        Ok(())
    };
    assert_eq!(Cluster::simulated(3).run(trainer)?.elapsed(), ms(15));
    // A timer that was still set would put the deadlock off by an hour.
    fails(&[1, 3], ErrorKind::Deadlock, &["recv"], async |w| {
        trainer(w.clone()).await?;
        w.recv::<u8>(0, 0).await.map(drop)
    });
    Ok(())
}

#[test]
fn declared_costs_pass_only_in_the_simulator() -> Result<()> {
    let trainer = async |w: Worker| {
        let rank = w.rank();
        w.spend(HOUR).await;
        assert_eq!(w.compute(HOUR, move || rank * rank).await, rank * rank);
        Ok(())
    };
    assert_eq!(Cluster::simulated(3).run(trainer)?.elapsed(), 2 * HOUR);
    Cluster::threads(3).run(async |w| {
        let costs = Box::pin(trainer(w.clone()));
        let winner = futures::future::select(costs, w.sleep(HOUR / 60)).await;
        let futures::future::Either::Left((end, _)) = winner else {
            panic!("the costs were waited for")
        };
        end
    })?;
    Ok(())
}

#[test]
fn a_long_computation_holds_up_no_other_worker_on_its_thread() -> Result<()> {
    let (done, wait) = mpsc::channel();
    let wait = Arc::new(std::sync::Mutex::new(wait));
    let run = Cluster::threads(2).thread_count(1).run(async |w| {
        let table = w.table::<i32>("t", (1, 1)).open().await?;
        if w.rank() == 0 {
            let wait = Arc::clone(&wait);
            return Ok(w.compute(ms(1), move || wait.lock().unwrap().recv().unwrap()).await);
        }
        table.add(array![[7]]).await?;
        done.send(table.get().await?[[0, 0]]).map_err(Error::other)?;
        Ok(0)
    })?;
    assert_eq!(run.outputs(), [7, 0]);
    Ok(())
}

#[test]
fn a_series_holds_every_workers_points_in_time_order() -> Result<()> {
    for cluster in engines(&[1, 3, 4]) {
        let run = cluster.run(async |w| {
            for step in 0..3 {
                w.sleep(ms((w.world_size() - w.rank()) as u64)).await;
                w.record("loss", step, (10 * w.rank() as u64 + step) as f32);
            }
            Ok(())
        })?;
        let points = run.series("loss")?;
        assert!(points.is_sorted_by_key(|point| point.time));
        let mut found: Vec<_> = points.iter().map(|p| (p.rank, p.step, p.value)).collect();
        found.sort_by_key(|&(rank, ..)| rank);
        let of_rank = |rank| (0..3).map(move |step| (rank, step, (10 * rank as u64 + step) as f64));
        assert_eq!(found, (0..cluster.world_size()).flat_map(of_rank).collect::<Vec<_>>());
        assert_refused(run.series("accuracy"), &["accuracy"]);
    }
    Ok(())
}

#[test]
fn statistics_count_the_payload_handed_over_and_got_back() -> Result<()> {
    for cluster in engines(&[1, 3, 4]) {
        let run = cluster.run(async |w| {
            w.allreduce(&mut [0f64; 100], Op::Sum).await?;
            let table = w.table::<f32>("t", (5, 2)).shards(2).open().await?;
            table.add(Array2::ones((5, 2))).await?;
            table.add_async(Array2::ones((5, 2))).await?;
            table.get().await.map(drop)
        })?;
        let bytes: Vec<_> =
            run.workers().iter().map(|s| (s.bytes_sent, s.bytes_received)).collect();
        assert_eq!(bytes, vec![(880, 840); cluster.world_size()]);
    }
    Ok(())
}

#[test]
fn a_value_counts_as_its_serialised_size() -> Result<()> {
    let run = Cluster::simulated(1).run(async |w| {
        w.send(0, 0, Value("abc".to_owned())).await?;
        w.recv::<Value<String>>(0, 0).await
    })?;
    // MessagePack gives a short string one byte for its type and length.
    assert_eq!((run.workers()[0].bytes_sent, run.workers()[0].bytes_received), (4, 4));
    Ok(())
}

#[test]
fn the_trainers_own_code_counts_as_computing_only_outside_the_simulator() -> Result<()> {
    let trainer = async |_| {
        thread::sleep(ms(5));
        Ok(())
    };
    assert!(Cluster::threads(1).run(trainer)?.workers()[0].computing >= ms(5));
    assert_eq!(Cluster::simulated(1).run(trainer)?.workers()[0].computing, ms(0));
    Ok(())
}

#[test]
fn prints_and_failures_are_logged_with_rank_and_time() -> Result<()> {
    // Runs log from threads of their own, so only a global subscriber is sure to hear them.
    let log = tempfile::NamedTempFile::new()?;
    tracing_subscriber::fmt().with_ansi(false).with_writer(Arc::new(log.reopen()?)).init();
    let result = Cluster::simulated(3).run(async |w| {
        w.spend(ms(250)).await;
        if w.rank() == 2 {
            w.print("epoch over");
            return Err(Error::other("out of patience"));
        }
        w.barrier().await
    });
    assert_error(result, ErrorKind::Other, &["out of patience"]);
    let log = fs::read_to_string(log)?;
    let line = log.lines().find(|line| line.contains("epoch over")).expect("the printed line");
    assert!(line.contains("rank=2") && line.contains("250"), "{line}");
    assert!(log.contains("out of patience"), "{log}");
    Ok(())
}

#[test]
fn computations_that_share_a_lock_round_a_large_kernel_do_not_hang() -> Result<()> {
    use trainyard::kernels::{Sum, aggregate};
    let cells = std::sync::Arc::new(std::sync::Mutex::new(
        trainyard::ndarray::Array1::<u64>::ones(1 << 18),
    ));
    for cluster in local_engines(&[8]) {
        cluster.run(async |w| {
            for _ in 0..3 {
                let cells = cells.clone();
                assert_eq!(
                    w.compute(ms(1), move || aggregate(&cells.lock().unwrap(), Sum)).await?,
                    1 << 18
                );
            }
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn computations_on_every_core_can_each_start_a_run_that_computes() -> Result<()> {
    let cores = thread::available_parallelism()?.get();
    let all_busy = Arc::new(std::sync::Barrier::new(cores));
    let inner = async |w: Worker| Ok(w.compute(HOUR, || 7).await);
    let run = Cluster::simulated(cores).run(async |w| {
        let all_busy = all_busy.clone();
        let nested = move || {
            all_busy.wait();
            Ok(Cluster::threads(1).run(inner)?.outputs()[0])
        };
        w.compute(HOUR, nested).await
    })?;
    assert_eq!(run.outputs(), vec![7; cores]);
    Ok(())
}
