//! The cases in trainyard, and what it takes of memory and of the processor.

use std::thread;
use std::time::{Duration, Instant};

use trainyard::{Cluster, Op, Result, Worker};

use crate::common::peak_memory;
use crate::timing::{buffer, slowest};
use crate::{Case, MIB, PAUSE, PAUSES, cases, clock, floats, median};

pub fn time_cases() -> Result<()> {
    let cluster = Cluster::mpi()?;
    for case in cases(cluster.world_size()) {
        let run = cluster.run(async |w| time(&w, case).await)?;
        run.output(0).inspect(|seconds| println!("{seconds}"));
    }
    Ok(())
}

async fn time(w: &Worker, case: Case) -> Result<f64> {
    match case {
        Case::Allreduce(bytes) => {
            let mut cells = floats(bytes);
            slowest(w, async || w.allreduce(&mut cells, Op::Sum).await).await
        }
        Case::AfterPause | Case::AfterWaiting => {
            let (all_pause, mut times) = (matches!(case, Case::AfterPause), Vec::new());
            for _ in 0..PAUSES {
                if all_pause || w.rank() == 1 {
                    thread::sleep(PAUSE);
                }
                let own = clock();
                let last = w.allreduce_owned(own, Op::Max).await?;
                let time = clock() - if all_pause { own } else { last };
                times.push(w.allreduce_owned(time, Op::Max).await?);
            }
            Ok(median(times))
        }
        Case::Broadcast(bytes) => {
            let mut cells = floats(bytes);
            slowest(w, async || w.broadcast(&mut cells, 0).await).await
        }
        Case::Allgather(bytes) => {
            // A part is given by value, and a clone of this one shares its memory.
            let part = trainyard::ndarray::ArcArray1::from_vec(floats(bytes));
            slowest(w, async || w.allgather(part.clone()).await.map(drop)).await
        }
        Case::Alltoall(bytes) => {
            let mut parts = Vec::from_iter((0..w.world_size()).map(|_| floats(bytes)));
            let call = async || {
                parts = w.alltoall(std::mem::take(&mut parts)).await?;
                Ok(())
            };
            slowest(w, call).await
        }
    }
}

/// Prints rank 0's peak memory over the least of another rank, after large collectives of each kind.
/// Then the largest share of a core that a process takes while all wait for rank 0 to wake.
pub fn use_of_resources() -> Result<()> {
    const IDLE: Duration = Duration::from_secs(3);
    let run = Cluster::mpi()?.run(async |w| {
        for _ in 0..5 {
            w.allreduce(&mut floats(16 * MIB), Op::Sum).await?;
            w.broadcast(&mut floats(16 * MIB), 1).await?;
            w.allgather(floats(4 * MIB)).await?;
            w.alltoall(vec![floats(4 * MIB); w.world_size()]).await?;
        }
        let peaks = w.allgather(peak_memory()?).await?;
        let (start, before) = (Instant::now(), processor_time());
        if w.rank() == 0 {
            w.sleep(IDLE).await;
        }
        w.barrier().await?;
        let share = (processor_time() - before) / start.elapsed().as_secs_f64();
        let least = peaks[1..].iter().copied().fold(f64::INFINITY, f64::min);
        Ok([peaks[0] / least, w.allreduce_owned(share, Op::Max).await?])
    })?;
    run.output(0).into_iter().flatten().for_each(|figure| println!("{figure}"));
    Ok(())
}

/// Finer than `common::processor_seconds`, which counts in steps of 10 ms.
fn processor_time() -> f64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a local.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

pub fn long_message() -> Result<()> {
    const LEN: usize = (2 << 30) + MIB;
    let byte = |index: usize| (index % 251) as u8;
    let run = Cluster::mpi()?.run(async |w| {
        let message = buffer(LEN * w.rank(), byte);
        w.barrier().await?;
        if w.rank() == 1 {
            return w.send(0, 0, message).await;
        }
        let start = w.now();
        let message: Vec<u8> = w.recv(1, 0).await?;
        println!("{}", (w.now() - start).as_secs_f64());
        assert!(message.into_iter().eq((0..LEN).map(byte)));
        Ok(())
    });
    run.map(drop)
}
