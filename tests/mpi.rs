//! What is particular to the MPI engine. Each test starts `mpirun` on itself.

mod common;

use std::ffi::{c_int, c_void};
use std::path::Path;
use std::process::{Command, Output};
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::Relaxed};
use std::{env, fs};

use common::{assert_error, is_under_mpirun, ms, real};
use futures::future::{try_join3, try_join5};
use mpi::collective::SystemOperation;
use mpi::traits::*;
use mpi::{Threading, ffi};
use trainyard::half::f16;
use trainyard::ndarray::Array2;
use trainyard::{
    Cluster, Consistency, Crash, Error, ErrorKind, Op, Result, Updater, Worker, WorkerStats,
};

const FOLDER: &str = "TRAINYARD_TEST_FOLDER";

/// Runs the present test in three processes, which are told of `folder`.
fn mpirun(folder: &Path) -> Output {
    mpirun_through(3, &[], folder)
}

/// The same, where `mpirun` starts the command `wrapper`, and that starts the test.
fn mpirun_through(processes: usize, wrapper: &[&str], folder: &Path) -> Output {
    let test = std::thread::current().name().expect("the harness names its threads").to_owned();
    let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.ci/mpirun"));
    command.arg(processes.to_string()).args(wrapper).arg(env::current_exe().unwrap());
    command.args(["--exact", &test, "--nocapture"]);
    command.env(FOLDER, folder).output().expect("mpirun starts")
}

#[track_caller]
fn assert_passed(processes: usize, output: &Output) {
    let text = String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into_owned();
    assert!(output.status.success() && text.matches("1 passed").count() == processes, "{text}");
}

fn in_processes(counts: &[usize], body: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    if is_under_mpirun() {
        return body(Path::new(&env::var_os(FOLDER).unwrap()));
    }
    for &count in counts {
        assert_passed(count, &mpirun_through(count, &[], tempfile::tempdir()?.path()));
    }
    Ok(())
}

fn in_three_processes(body: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    in_processes(&[3], body)
}

#[test]
fn each_process_has_its_own_output_and_everyones_records() -> Result<()> {
    in_three_processes(|folder| {
        let cluster = Cluster::mpi()?.trace_to(folder.join("trace.json"));
        let run = cluster.run(async |w| {
            w.table::<f32>("t", (4, 1)).shards(4).open().await?.add(Array2::ones((4, 1))).await?;
            w.record("rank", 0, w.rank() as f64);
            Ok(w.rank())
        })?;
        let own = cluster.rank();
        assert_eq!(run.outputs(), [own]);
        assert!((0..4).all(|rank| run.output(rank).is_some() == (rank == own)));
        assert_eq!(run.series("rank")?.iter().map(|point| point.value).sum::<f64>(), 3.0);
        assert!(run.workers().iter().map(|worker| worker.bytes_sent).eq([16; 3]));
        assert_eq!(run.timeline().len(), 3 * 2);
        assert_error(run.table::<f32>("t"), ErrorKind::InvalidInput, &["under MPI"]);
        if own == 0 {
            let trace = fs::read_to_string(folder.join("trace.json"))?;
            assert!(trace.contains("worker 2") && trace.contains("shard 2 of table"));
        }
        Ok(())
    })
}

#[test]
fn what_one_process_cannot_do_fails_the_run_in_all() -> Result<()> {
    in_three_processes(|_| {
        let (cluster, idle) = (Cluster::mpi()?, async |w: Worker| w.barrier().await);
        let nowhere = "/dev/null/below";
        assert_error(
            cluster.clone().crash(Crash::at_return(1)).run(idle),
            ErrorKind::InvalidInput,
            &["MPI"],
        );
        assert_error(
            cluster.clone().checkpoint_dir(nowhere).run(idle),
            ErrorKind::Checkpoint,
            &[nowhere],
        );
        assert_error(cluster.clone().trace_to(nowhere).run(idle), ErrorKind::Io, &[nowhere]);
        assert_error(
            cluster.run(async |_| cluster.run(idle).map(drop)),
            ErrorKind::InvalidInput,
            &["one at a time"],
        );
        cluster.run(idle).map(drop)
    })
}

#[test]
fn only_rank_0_touches_the_checkpoint_directory() -> Result<()> {
    in_three_processes(|folder| {
        let cluster = Cluster::mpi()?;
        let own = folder.join(cluster.rank().to_string());
        for version in 1..=2 {
            let run = cluster.clone().checkpoint_dir(&own).run(async |w| {
                w.load_checkpoint::<(), ()>().await?;
                w.checkpoint(&(), &()).await.map(|()| w.version())
            })?;
            assert_eq!((run.outputs(), own.exists()), (&[version][..], cluster.rank() == 0));
        }
        Ok(())
    })
}

/// Every kind of collective at once, in worlds that share members, with buffers of about `len` elements.
/// The parts differ in length, so that in one collective some are carried with the digests and some not.
async fn collectives(w: &Worker, len: usize) -> Result<impl PartialEq + use<>> {
    let (rank, size) = (w.rank(), w.world_size());
    let cells = |len| (0..len).map(|index| real(rank, index)).collect::<Vec<f64>>();
    let parts = |w: &Worker| {
        Vec::from_iter((0..w.world_size()).map(|to| cells(len * ((rank + to) % 3) / 4)))
    };
    let (low, high) = (w.split(rank / 2).await?, w.split(rank.div_ceil(3)).await?);
    let backwards = w.group(&Vec::from_iter((0..size).rev())).await?;
    let halves: Vec<_> = cells(4 * len + 1).into_iter().map(f16::from_f64).collect();
    let singles: Vec<_> = cells(len).into_iter().map(|x| x as f32).collect();
    let (mut at_root, mut resized, mut filled) =
        (cells(len + 2), cells(rank * len / 2), cells(len));
    let mut value = "x".repeat(rank * len);
    let reductions = try_join5(
        w.allreduce_owned(halves, Op::Mean),
        low.reduce_scatter(cells(len + 3), Op::Sum),
        high.allreduce_owned(singles, Op::Product),
        backwards.scaled(3.0).allreduce_owned(cells(len), Op::Sum),
        w.reduce(&mut at_root, Op::Sum, size - 1),
    );
    let broadcasts = try_join3(
        w.broadcast(&mut resized, size - 1),
        backwards.broadcast(&mut filled[..], 1),
        w.broadcast_value(&mut value, 1),
    );
    let deals = try_join5(
        backwards.allgather((rank as u8, cells(len * (rank % 3) / 2))),
        w.alltoall(parts(w)),
        high.alltoall(parts(&high)),
        w.gather(cells(len * (rank % 2)), 1),
        w.scatter(if rank == 1 { parts(w) } else { Vec::new() }, 1),
    );
    let (reductions, _, deals) = try_join3(reductions, broadcasts, deals).await?;
    w.ensure_same("broadcast", &filled).await?;
    Ok((reductions, deals, at_root, resized, filled, value))
}

#[test]
fn collectives_of_every_size_give_the_simulators_bits_and_statistics() -> Result<()> {
    in_processes(&[2, 3, 8], |_| {
        let cluster = Cluster::mpi()?;
        for len in [0, 1, 900, 5_000, 150_001] {
            let trainer = async |w: Worker| collectives(&w, len).await;
            let real = cluster.run(trainer)?;
            let simulated = Cluster::simulated(cluster.world_size()).run(trainer)?;
            assert!(real.output(cluster.rank()) == simulated.output(cluster.rank()), "{len}");
            let bytes = |workers: &[WorkerStats]| {
                Vec::from_iter(workers.iter().map(|own| (own.bytes_sent, own.bytes_received)))
            };
            assert_eq!(bytes(real.workers()), bytes(simulated.workers()), "{len}");
        }
        Ok(())
    })
}

#[test]
fn calls_that_have_waited_long_or_were_dropped_are_still_checked() -> Result<()> {
    in_three_processes(|_| {
        let cluster = Cluster::mpi()?;
        for (is_dropped, odd_value) in [(false, 0u8), (false, 1), (true, 0), (true, 1)] {
            let run = cluster.run(async |w| {
                w.sleep(ms(if w.rank() == 2 { 300 } else { 0 })).await;
                let call = w.ensure_same("x", &(if w.rank() == 1 { odd_value } else { 0 }));
                if is_dropped { Ok(()) } else { call.await }
            });
            match odd_value {
                0 => drop(run?),
                _ => drop(assert_error(run, ErrorKind::Diverged, &["rank 1", "ranks 0, 2"])),
            }
        }
        let dropped = cluster.run(async |w| {
            drop(w.allreduce_owned(vec![0u8; 1 + w.rank() / 2], Op::Sum));
            Ok(())
        });
        assert_error(dropped, ErrorKind::Mismatch, &["u8[1]", "u8[2]"]);
        Ok(())
    })
}

#[test]
fn a_failure_amid_exchanges_leaves_nothing_for_the_next_run() -> Result<()> {
    in_three_processes(|_| {
        for round in 0..30 {
            let failed = Cluster::mpi()?.run(async |w| {
                let pending: Vec<_> =
                    (0..4).map(|_| w.allreduce_owned(vec![1.0f32; 50_000], Op::Sum)).collect();
                let mut buffer = vec![0u8; 3 << 20];
                let (_spread, _dealt) =
                    (w.broadcast(&mut buffer, 1), w.alltoall(vec![vec![0u8; 100_000]; 3]));
                w.send((w.rank() + 1) % 3, 0, vec![0u8; 100_000]).await?;
                w.sleep(ms(round as u64 % 4)).await;
                if w.rank() == round % 3 {
                    return Err(Error::other(format!("round {round}")));
                }
                futures::future::try_join_all(pending).await?;
                w.barrier().await
            });
            assert_error(
                failed,
                ErrorKind::Other,
                &[&format!("rank {}: round {round}", round % 3)],
            );
            let sums = Cluster::mpi()?
                .run(async |w| w.allreduce_owned(vec![2.0f32; 50_000], Op::Sum).await)?;
            assert!(sums.outputs() == [vec![6.0; 50_000]]);
        }
        Ok(())
    })
}

#[test]
fn a_process_whose_worker_never_waits_still_serves_the_others() -> Result<()> {
    in_three_processes(|_| {
        let run = Cluster::mpi()?.run(async |w| {
            let table = w.table::<f32>("in process 0", (1, 1)).open().await?;
            if w.rank() > 0 {
                table.add(Array2::ones((1, 1))).await?;
            }
            while table.get().await?[(0, 0)] < 2.0 {}
            Ok(table.get().await?[(0, 0)])
        })?;
        assert_eq!(run.outputs(), [2.0]);
        Ok(())
    })
}

#[test]
fn of_several_calls_that_differ_the_first_is_blamed() -> Result<()> {
    in_three_processes(|_| {
        let run = Cluster::mpi()?.run(async |w| {
            let count = if w.rank() == 2 { 0 } else { 20 };
            let call = |index| w.allreduce_owned(vec![0u8; index + w.rank()], Op::Sum);
            futures::future::try_join_all((0..count).map(call)).await
        });
        assert_error(
            run,
            ErrorKind::Mismatch,
            &["collective #0\n", "rank 2  has not got there yet"],
        );
        Ok(())
    })
}

#[test]
fn a_run_that_another_process_will_never_start_is_an_error() -> Result<()> {
    in_three_processes(|_| {
        let cluster = Cluster::mpi()?;
        if cluster.rank() != 1 {
            assert_error(
                cluster.run(async |w| w.barrier().await),
                ErrorKind::Other,
                &["2 MPI ranks of 3"],
            );
        }
        Ok(())
    })
}

/// Returns the version that it started from, and the weights.
async fn train(w: Worker, dies_at: Option<u64>) -> Result<(u64, Vec<f32>)> {
    let table = w.table("w", (5, 2)).consistency(Consistency::Bsp).updater(Updater::adam(0.1));
    let table = table.shards(4).open().await?;
    w.load_checkpoint::<(), ()>().await?;
    let start = w.version();
    for round in start..6 {
        let gradient = table.get().await?.mapv(|x: f32| x + real(w.rank(), round as usize) as f32);
        table.add_async(gradient).await?;
        if w.rank() == 1 && dies_at == Some(round) {
            // SAFETY: it takes no pointer, and ends only this process.
            unsafe { libc::raise(libc::SIGKILL) };
        }
        w.checkpoint(&(), &()).await?;
    }
    Ok((start, table.get().await?.into_iter().collect()))
}

#[test]
fn a_job_resumes_from_disk_after_a_process_is_killed() -> Result<()> {
    if !is_under_mpirun() {
        let folder = tempfile::tempdir()?;
        assert!(!mpirun(folder.path()).status.success());
        fs::write(folder.path().join("second"), "")?;
        assert_passed(3, &mpirun(folder.path()));
        return Ok(());
    }
    in_three_processes(|folder| {
        let dies_at = (!folder.join("second").exists()).then_some(4);
        let run = Cluster::mpi()?.checkpoint_dir(folder).run(async |w| train(w, dies_at).await)?;
        let (_, weights) =
            Cluster::simulated(3).run(async |w| train(w, None).await)?.into_outputs().remove(0);
        assert_eq!(run.outputs(), [(4, weights)]);
        Ok(())
    })
}

#[test]
fn a_launcher_that_mpi_cannot_join_is_refused() -> Result<()> {
    const SIGN: &str = "TRAINYARD_TEST_SIGN";
    if let Ok(sign) = env::var(SIGN) {
        assert_error(Cluster::mpi(), ErrorKind::InvalidInput, &[&sign, "train alone"]);
        return Ok(());
    }
    // Without `mpirun`'s own variables, each process starts MPI by itself, as under a stranger.
    let path = format!("PATH={}", env::var("PATH").unwrap());
    for sign in ["PMI_SIZE=3", "SLURM_STEP_NUM_TASKS=3", "DMLC_TRACKER_URI=127.0.0.1"] {
        let wrapper = ["env", "-i", &path, sign, &format!("{SIGN}={sign}")];
        assert_passed(3, &mpirun_through(3, &wrapper, tempfile::tempdir()?.path()));
    }
    Ok(())
}

/// Makes a run, and checks that it has all three processes.
fn sum_the_ranks() -> Result<()> {
    let run =
        Cluster::mpi()?.run(async |w| w.allreduce_owned(vec![w.rank() as u32], Op::Sum).await)?;
    assert_eq!(run.outputs(), [[3]]);
    Ok(())
}

#[test]
fn a_program_may_initialise_use_and_finalise_mpi_itself() -> Result<()> {
    in_three_processes(|_| {
        let (universe, _) = mpi::initialize_with_threading(Threading::Serialized).unwrap();
        for _ in 0..2 {
            sum_the_ranks()?;
            let mut processes = 0;
            universe.world().all_reduce_into(&1, &mut processes, SystemOperation::sum());
            assert_eq!(processes, 3);
        }
        let cluster = Cluster::mpi()?;
        drop(universe);
        assert_error(Cluster::mpi(), ErrorKind::InvalidInput, &["finalised"]);
        assert_error(cluster.run(async |_| Ok(())), ErrorKind::InvalidInput, &["finalised"]);
        Ok(())
    })
}

#[test]
fn mpi_that_the_program_initialised_for_one_thread_is_refused() -> Result<()> {
    in_three_processes(|_| {
        let _universe = mpi::initialize_with_threading(Threading::Single).unwrap();
        assert_error(Cluster::mpi(), ErrorKind::InvalidInput, &["MPI_THREAD_SERIALIZED"]);
        Ok(())
    })
}

#[test]
fn the_child_of_a_fork_can_exit_but_cannot_run() -> Result<()> {
    in_three_processes(|_| {
        let cluster = Cluster::mpi()?;
        sum_the_ranks()?;
        // SAFETY: the process's other threads are idle, so they hold no lock that the child needs.
        let child = unsafe { libc::fork() };
        if child == 0 {
            // SAFETY: it takes no pointer. The signal turns a hang into a failure.
            unsafe { libc::alarm(60) };
            let refusal = cluster.run(async |_| Ok(())).err();
            let is_refused = refusal.is_some_and(|error| error.to_string().contains("fork"));
            std::process::exit(if is_refused { 0 } else { 1 });
        }
        let mut status = -1;
        // SAFETY: the pointer is to a local.
        unsafe { libc::waitpid(child, &mut status, 0) };
        assert_eq!(status, 0);
        sum_the_ranks()
    })
}

#[test]
fn a_checkpoint_without_a_directory_is_an_error_unless_it_is_allowed() -> Result<()> {
    in_processes(&[1, 3], |_| {
        let trainer = async |w: Worker| w.checkpoint(&1, &()).await;
        let words = ["store nothing", "checkpoint_dir", "allow_unstored_checkpoints"];
        assert_error(Cluster::mpi()?.run(trainer), ErrorKind::Checkpoint, &words);
        Cluster::mpi()?.allow_unstored_checkpoints(true).run(trainer).map(drop)
    })
}

#[test]
fn a_renamed_table_fails_the_run_in_every_process() -> Result<()> {
    in_three_processes(|folder| {
        let run = |name, rounds| {
            Cluster::mpi()?.checkpoint_dir(folder).run(async |w| {
                w.table::<f32>(name, (1, 1)).open().await?;
                w.load_checkpoint::<(), ()>().await?;
                while w.version() < rounds {
                    w.checkpoint(&(), &()).await?;
                }
                Ok(())
            })
        };
        run("w", 1)?;
        for rounds in [1, 2] {
            assert_error(run("weights", rounds), ErrorKind::Checkpoint, &["renamed"]);
        }
        Ok(())
    })
}

/// Whether receives from a given rank offer too little room, which makes them fail.
static TRUNCATES: AtomicBool = AtomicBool::new(false);
/// If it is above 0, it stands for `MPI_TAG_UB`.
static LARGEST_TAG: AtomicI32 = AtomicI32::new(0);

/// This and the next take the place of MPI's own, which the standard's profiling interface allows.
#[unsafe(no_mangle)]
unsafe extern "C" fn MPI_Irecv(
    start: *mut c_void,
    len: c_int,
    kind: ffi::MPI_Datatype,
    from: c_int,
    tag: c_int,
    communicator: ffi::MPI_Comm,
    request: *mut ffi::MPI_Request,
) -> c_int {
    let len = if TRUNCATES.load(Relaxed) && from >= 0 { len / 2 } else { len };
    // SAFETY: the caller's promises hold for fewer bytes too.
    unsafe { ffi::PMPI_Irecv(start, len, kind, from, tag, communicator, request) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPI_Comm_get_attr(
    communicator: ffi::MPI_Comm,
    key: c_int,
    value: *mut c_void,
    is_set: *mut c_int,
) -> c_int {
    // SAFETY: the arguments are the caller's, and this attribute is a pointer to an `int`.
    unsafe {
        let code = ffi::PMPI_Comm_get_attr(communicator, key, value, is_set);
        if key == ffi::MPI_TAG_UB as c_int && LARGEST_TAG.load(Relaxed) > 0 {
            value.cast::<*const c_int>().write(LARGEST_TAG.as_ptr());
        }
        code
    }
}

#[test]
fn a_receive_that_fails_ends_the_job_even_if_the_program_has_asked_for_error_codes() -> Result<()> {
    if !is_under_mpirun() {
        let output = mpirun(tempfile::tempdir()?.path());
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && errors.contains("has failed on rank"), "{output:?}");
        assert!(errors.to_lowercase().contains("truncated"), "{errors}");
        return Ok(());
    }
    extern "C" fn ignore(_: *mut ffi::MPI_Comm, _: *mut c_int) {}
    let _universe = mpi::initialize_with_threading(Threading::Serialized).unwrap();
    let mut handler = std::mem::MaybeUninit::uninit();
    // SAFETY: a handler that returns is what `MPI_ERRORS_RETURN` is. It reads no argument, and Rust
    // cannot define a function with a variable number of them.
    unsafe {
        let ignore =
            std::mem::transmute::<extern "C" fn(_, _), unsafe extern "C" fn(_, _, ...)>(ignore);
        ffi::MPI_Comm_create_errhandler(Some(ignore), handler.as_mut_ptr());
        ffi::MPI_Comm_set_errhandler(ffi::RSMPI_COMM_WORLD, handler.assume_init());
    }
    TRUNCATES.store(true, Relaxed);
    let trainer = async |w: Worker| w.allreduce_owned(vec![1u8; 100_000], Op::Sum).await;
    Cluster::mpi()?.run(trainer).map(drop)
}

#[test]
fn more_unfinished_calls_than_mpi_has_tags_are_a_limit() -> Result<()> {
    in_three_processes(|_| {
        LARGEST_TAG.store(7, Relaxed);
        let at_once = |calls| {
            Cluster::mpi()?.run(async |w| {
                let call = |_| w.allreduce_owned(vec![1u8; 100_000], Op::Sum);
                futures::future::try_join_all((0..calls).map(call)).await.map(drop)
            })
        };
        assert_error(at_once(9), ErrorKind::Limit, &["MPI_TAG_UB"]);
        at_once(8).map(drop)
    })
}
