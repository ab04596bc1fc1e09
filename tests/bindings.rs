//! What a binding to another language builds on: failures as data, notes, and searches on any subject.

mod common;

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use common::{assert_error, assert_refused, below, engines, ms};
use trainyard::binding::{Fingerprint, Note, Purpose, Search, Subject};
use trainyard::ndarray::array;
use trainyard::{CallInfo, Cluster, Crash, Difference, Error, ErrorKind, Op, Recovery};
use trainyard::{Link, Network};
use trainyard::{Result, Run, Worker};

#[test]
fn a_deadlock_gives_each_ranks_calls_and_lines_as_data() {
    for cluster in engines(&[3]) {
        let site = below!(5);
        let run = cluster.run(async |w| {
            w.barrier().await?;
            w.send(1, 9, 1u8).await?;
            match w.rank() {
                0 => w.named("loss").allreduce(&mut 1u8, Op::Sum).await,
                1 => w.recv::<u8>(2, 4).await.map(drop),
                _ => Ok(()),
            }
        });
        let error = run.unwrap_err();
        let [first, second, third] = &error.diagnosis().unwrap().ranks[..] else { panic!() };
        let [call] = &first.awaited[..] else { panic!("{first:?}") };
        assert_eq!(
            (call.method(), call.name(), call.number()),
            ("allreduce", Some("loss"), Some(1))
        );
        assert_eq!(format!("{}:{}", call.place().0, call.place().1.unwrap()), site);
        assert!(error.to_string().contains(&call.to_string()));
        assert_eq!(second.awaited[0].method(), "recv");
        assert_eq!(second.unreceived.as_ref().unwrap().1.method(), "send");
        assert_eq!((first.has_returned, third.has_returned, third.collectives), (false, true, 1));
    }
}

#[test]
fn a_mismatch_gives_each_members_call_in_every_process() {
    for cluster in engines(&[3]) {
        let run = cluster.run(async |w| match w.rank() {
            0 => w.barrier().await,
            1 => w.allgather(1u8).await.map(drop),
            _ => Ok(()),
        });
        let error = run.unwrap_err();
        let disputed = error.diagnosis().unwrap().disputed.iter();
        let methods = disputed.map(|(rank, call)| (*rank, call.as_ref().map(CallInfo::method)));
        assert_eq!(
            Vec::from_iter(methods),
            [(0, Some("barrier")), (1, Some("allgather")), (2, None)]
        );
    }
}

#[test]
fn notes_come_back_in_a_diagnosis_and_travel_at_no_cost() -> Result<()> {
    let run = Cluster::simulated(2).run(async |w| {
        let note = Note::new(w.rank());
        let parts = w.noted(note.clone()).allgather((vec![1u8; 5], note)).await?;
        Ok(Vec::from_iter(parts.iter().map(|(_, note)| note.get::<usize>().copied())))
    })?;
    assert_eq!(
        (&run.outputs()[0][..], run.workers()[0].bytes_received),
        (&[Some(0), Some(1)][..], 10)
    );

    let failed = Cluster::simulated(2).run(async |w| {
        w.sleep(ms(3 * w.rank() as u64)).await;
        if w.rank() == 1 {
            return Err(Error::other("its own"));
        }
        w.noted(Note::new("mine")).barrier().await
    });
    let error = failed.unwrap_err();
    let diagnosis = error.diagnosis().unwrap();
    assert_eq!((diagnosis.ranks[0].awaited[0].note(), diagnosis.time), (Some(&"mine"), ms(3)));
    Ok(())
}

#[test]
fn a_note_comes_out_of_a_checkpoint_on_disk_empty() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let cluster = Cluster::simulated(1).checkpoint_dir(folder.path());
    let trainer = async |w: Worker| {
        if w.load_checkpoint::<(), ()>().await?.is_none() {
            w.send(0, 0, (7u8, Note::new(1))).await?;
            w.checkpoint(&(), &()).await?;
        }
        let (number, note) = w.recv::<(u8, Note)>(0, 0).await?;
        Ok((number, note.get::<i32>().copied()))
    };
    assert_eq!(cluster.run(trainer)?.outputs(), [(7, Some(1))]);
    assert_eq!(cluster.run(trainer)?.outputs(), [(7, None)]);
    Ok(())
}

#[test]
fn max_restarts_counts_the_trainers_own_errors_and_no_crash() -> Result<()> {
    let trainer = async |w: Worker| {
        w.barrier().await?;
        if w.rank() == 1 && w.restarts() < 3 {
            Err(Error::other("flaky"))
        } else {
            Ok(w.restarts())
        }
    };
    let cluster = Cluster::simulated(2).restart_delay(Duration::from_secs(10));
    let run = cluster.clone().max_restarts(3).run(trainer)?;
    assert_eq!((run.outputs(), run.elapsed().as_secs()), (&[3, 3][..], 30));
    assert_error(cluster.clone().max_restarts(2).run(trainer), ErrorKind::Other, &["flaky"]);
    cluster.clone().max_restarts(2).crash(Crash::at_call(0, 0)).run(trainer)?;
    let fatal = async |w: Worker| match w.restarts() {
        0 => Err(Error::other("wrong size").with_kind(ErrorKind::Mismatch)),
        _ => Ok(()),
    };
    assert_error(cluster.clone().max_restarts(2).run(fatal), ErrorKind::Mismatch, &["wrong size"]);
    assert_refused(cluster.max_restarts(1).recovery(Recovery::Replay).run(trainer), &["Restart"]);
    Ok(())
}

/// Counts steps in a "file" that each run has to itself, and that outlasts a restart.
#[derive(Default)]
struct Steps {
    purposes: Mutex<Vec<Purpose>>,
    counts_before_the_step: bool,
}

impl Subject for &Steps {
    type Output = u64;
    /// The file, and what an unseeded generator gives.
    type Job = (AtomicU64, u8);

    fn begin(&self, purpose: Purpose) -> Result<Self::Job> {
        self.purposes.lock().unwrap().push(purpose);
        Ok((AtomicU64::new(0), u8::from(purpose == Purpose::Twin)))
    }

    async fn train(&self, (file, drawn): &Self::Job, w: Worker) -> Result<u64> {
        let ignored = w.noted(Note::new(())).allreduce_owned(*drawn, Op::Max);
        if self.counts_before_the_step {
            file.fetch_add(1, Relaxed);
        }
        ignored.await?;
        w.named("step").allreduce(&mut 1u8, Op::Sum).await?;
        Ok(file.load(Relaxed))
    }

    fn end(&self, _: Self::Job, run: Result<Run<u64>>) -> Result<Run<u64>> {
        run.map_err(|error| Error::other("in the binding's words").with_kind(error.kind()))
    }

    fn difference(&self, [a, b]: [&u64; 2]) -> Result<Option<Difference>> {
        let values = [a, b].map(u64::to_string);
        Ok((a != b).then(|| Difference { place: ", at steps".into(), values }))
    }

    fn fingerprint(&self, rank: usize, call: &CallInfo, digest: u64) -> Option<Fingerprint> {
        let is_left_out = call.note::<()>().is_some() && !self.counts_before_the_step;
        (!is_left_out).then_some(Fingerprint { stream: rank as u64, digest })
    }
}

#[test]
fn a_subject_gets_every_search_with_a_new_job_for_each_run() -> Result<()> {
    let (cluster, right) = (Cluster::simulated(2).parallel_runs(1), Steps::default());
    let search = Search::new(&cluster, &right);
    assert_eq!(search.run()?.outputs(), [0, 0]);
    search.check_determinism()?;
    assert_eq!(search.explore(2, |_| Ok(()))?.runs, 2);
    use Purpose::*;
    assert_eq!(*right.purposes.lock().unwrap(), [First, First, Twin, First, Later]);
    assert_eq!(search.crash_everywhere()?.runs, 10);
    let hurried = cluster.clone().time_limit(Duration::ZERO);
    assert_error(Search::new(&hurried, &right).run(), ErrorKind::TimeLimit, &["binding's words"]);

    let wrong = Steps { counts_before_the_step: true, ..Steps::default() };
    let search = Search::new(&cluster, &wrong);
    let error = search.crash_everywhere().unwrap_err();
    let diagnosis = error.diagnosis().unwrap();
    let (crash, call) = diagnosis.crash.as_ref().unwrap();
    assert_eq!((crash.rank(), crash.call()), (0, Some((0, false))));
    assert!(call.as_ref().unwrap().note::<()>().is_some());
    let Difference { place, values } = diagnosis.difference.as_ref().unwrap();
    assert_eq!((&place[..], &values[0][..]), ("the output of rank 0, at steps", "2"));
    let error = search.check_determinism().unwrap_err();
    assert!(error.to_string().contains("in data"), "{error}");
    assert_eq!(error.diagnosis().unwrap().disputed.len(), 2);
    Ok(())
}

#[test]
fn shrinking_keeps_within_its_budget() {
    let runs = AtomicU64::new(0);
    let racy = async |w: Worker| {
        runs.fetch_add(u64::from(w.rank() == 0), Relaxed);
        let count = w.table::<u32>("count", (1, 1)).open().await?;
        count.add(array![[1]]).await?;
        Ok(count.get().await?[[0, 0]])
    };
    let runs_with = |budget| {
        let cluster = Cluster::simulated(4).parallel_runs(1).shrink_budget(budget);
        let check =
            |run: &Run<u32>| (run.outputs() == [4; 4]).then_some(()).ok_or(Error::other("short"));
        let message = cluster.explore(100, racy, check).unwrap_err().to_string();
        (runs.swap(0, Relaxed), message.contains("has used its budget"))
    };
    let (unshrunk, _) = runs_with(0);
    assert_eq!(runs_with(2), (unshrunk + 3 + 2, true));
}

#[test]
fn crash_everywhere_does_not_pass_a_trainer_whose_later_runs_skip_the_work() {
    let is_done = AtomicU64::new(0);
    let found = Cluster::simulated(1).parallel_runs(1).crash_everywhere(async |w| {
        if is_done.swap(1, Relaxed) == 0 {
            w.barrier().await?;
        }
        Ok(())
    });
    assert_error(found, ErrorKind::Diverged, &["the number of calls of rank 0"]);
}

#[test]
fn shared_collectives_give_the_usual_results_in_the_memory_that_was_given() -> Result<()> {
    for cluster in engines(&[3]) {
        cluster.run(async |w| {
            let own = || vec![w.rank() as u32 + 1; 100];
            assert_eq!(w.broadcast_shared(own(), 2).await?.to_vec(), [3; 100]);
            let large = w.broadcast_shared(vec![w.rank() as f32; 100_000], 1).await?;
            assert!(large.len() == 100_000 && large.iter().all(|&cell| cell == 1.0));
            let at_root = w.reduce_shared(own(), Op::Sum, Some(1)).await?;
            assert_eq!(at_root.to_vec(), vec![6; if w.rank() == 1 { 100 } else { 0 }]);
            let share = w.reduce_shared(own(), Op::Max, None).await?;
            assert_eq!(share.to_vec(), vec![3; w.share(100).len()]);
            assert_refused(w.reduce_shared(own(), Op::Sum, Some(3)).await, &["rank 3"]);
            Ok(())
        })?;
    }
    let run = Cluster::simulated(2).run(async |w| {
        let cells = vec![1u8; 100];
        let given = cells.as_ptr().addr();
        Ok((given, w.broadcast_shared(cells, 0).await?.as_ptr().addr()))
    })?;
    let [(given, first), (_, second)] = *run.outputs() else { panic!() };
    assert_eq!([first, second], [given; 2]);
    Ok(())
}

#[test]
fn named_calls_from_one_line_are_in_opposite_order_by_their_keys() {
    // Each rank has the keys of a line and of a variable for each of its two calls.
    let run = |keys: [[(u64, u64); 2]; 2]| {
        Cluster::simulated(2).run(async move |w| {
            for (line, variable) in keys[w.rank()] {
                w.named("sum").ordered_by(line, variable).allreduce_owned(1, Op::Sum).await?;
            }
            Ok(())
        })
    };
    let swapped_lines = [[(1, 0), (2, 0)], [(2, 0), (1, 0)]];
    let swapped_variables = [[(1, 7), (2, 8)], [(3, 8), (4, 7)]];
    for keys in [swapped_lines, swapped_variables] {
        let error = run(keys).unwrap_err();
        assert!(error.to_string().contains("opposite order"), "{error}");
        assert_eq!(error.diagnosis().unwrap().disputed.len(), 4);
    }
    assert!(run([[(1, 7), (2, 8)], [(3, 7), (4, 8)]]).is_ok());
}

#[test]
fn a_binding_chooses_its_crash_points() -> Result<()> {
    let trainer = async |w: Worker| {
        w.crash_point(false).barrier().await?;
        w.sleep(ms(1)).await;
        w.crash_point(true).spend(ms(2)).await;
        Ok(w.now())
    };
    let cluster = Cluster::simulated(1).restart_delay(Duration::ZERO);
    assert_eq!(cluster.clone().crash(Crash::at_call(0, 0)).run(trainer)?.outputs(), [ms(4)]);
    let error = cluster.crash(Crash::at_call(0, 1)).run(trainer).unwrap_err();
    assert_eq!(error.diagnosis().unwrap().unfired, Some((Crash::at_call(0, 1), 1)));
    Ok(())
}

#[test]
fn a_trainer_that_fails_keeps_its_open_calls_in_the_diagnosis() {
    let run = Cluster::simulated(2).run(async |w| {
        let mut open = w.recv::<u8>(1 - w.rank(), 0);
        common::assert_waits(&w, &mut open).await;
        w.fail(Error::other("its own"));
        Ok(())
    });
    let error = run.unwrap_err();
    assert_eq!(error.diagnosis().unwrap().ranks[0].awaited[0].method(), "recv");
    assert!(error.to_string().contains("its own"));
}

/// The seconds of an allreduce of 80 MB in each of the 4 groups that cross 3 nodes with one port.
fn crossing_groups(running: Option<&[usize]>) -> Result<f64> {
    let link = |rate| Link::new(Duration::from_micros(2), rate);
    let mut cluster = Cluster::simulated(12).network(Network::nodes(4, link(400e9), link(10e9)));
    if let Some(running) = running {
        cluster = cluster.twins_of(running.iter().copied());
    }
    let run = cluster.run(async |w| {
        let members = Vec::from_iter((w.rank() % 4..12).step_by(4));
        let Some(running) = running else {
            return w.group(&members).await?.scaled(80e6).allreduce(&mut 0u8, Op::Sum).await;
        };
        if running.contains(&w.rank()) {
            let present = Vec::from_iter(members.iter().copied().filter(|r| running.contains(r)));
            let group = w.group(&present).await?.timed_as(members.into(), 80_000_000)?;
            group.allreduce(&mut 0u8, Op::Sum).await?;
        }
        Ok(())
    })?;
    Ok(run.elapsed().as_secs_f64())
}

#[test]
fn a_few_workers_with_twins_take_the_time_of_all() -> Result<()> {
    let all = crossing_groups(None)?;
    // Each of the four groups sends 4/3 of its bytes through the port.
    assert!((all / (4.0 * 4.0 / 3.0 * 80e6 / 10e9) - 1.0).abs() < 0.01, "{all}");
    for running in [&[0][..], &[0, 1, 11], &[0, 4], &[0, 1, 2, 3]] {
        let few = crossing_groups(Some(running))?;
        assert!((few / all - 1.0).abs() < 0.01, "{running:?}: {few} for {all}");
    }
    Ok(())
}

#[test]
fn timed_as_takes_the_most_bytes_that_a_member_gives() -> Result<()> {
    let run = Cluster::simulated(2).run(async |w| {
        let bytes = [1, 2_000_000_000][w.rank()];
        let mut one = 1u8;
        w.timed_as([0, 1].into(), bytes)?.allreduce(&mut one, Op::Sum).await?;
        Ok(one)
    })?;
    assert_eq!((run.outputs(), run.elapsed().as_millis()), (&[2, 2][..], 1600));
    Ok(())
}

#[test]
fn timed_as_refuses_members_that_are_not_of_the_job() {
    for members in [&[][..], &[0, 2], &[1, 0], &[1, 1]] {
        let run = Cluster::simulated(2).run(async |w| w.timed_as(members.into(), 1).map(drop));
        assert_eq!(run.unwrap_err().kind(), ErrorKind::InvalidInput, "{members:?}");
    }
}
