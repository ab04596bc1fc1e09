//! What has ended must leave nothing behind.

use std::time::Duration;
use std::{panic, thread};

use trainyard::{Cluster, Consistency, Engine, Error, ErrorKind, Op, Result};

use crate::common::{self, Bounds, KIB, MIB};
use crate::trainer::train;

/// A short run that ends in the given kind of failure, with calls in flight, or else in success.
fn run_to(cluster: &Cluster<impl Engine>, ending: Option<ErrorKind>) {
    let result = cluster.run(async |worker| {
        train(&worker, Some(Consistency::Bsp), 2).await?;
        let mut values = vec![1.0_f32; 1024];
        if worker.rank() == 1 {
            match ending {
                Some(ErrorKind::Panic) => panic!("a planned panic"),
                Some(ErrorKind::Mismatch) => values.push(1.0),
                Some(ErrorKind::Deadlock) => return Ok(()),
                Some(_) => return Err(Error::other("a planned error")),
                None => {}
            }
        }
        worker.allreduce(&mut values, Op::Sum).await
    });
    assert_eq!(result.err().map(|error| error.kind()), ending);
}

pub fn runs(bounds: &mut Bounds, engine: &str, cluster: &Cluster<impl Engine>) -> Result<()> {
    let usage_after = |runs: usize| -> Result<[f64; 4]> {
        for run in 0..runs {
            let ending = match run % 100 {
                // Rarer than the others, since on threads a deadlock may take a second to find.
                0 => Some(ErrorKind::Deadlock),
                n => [
                    None,
                    Some(ErrorKind::Other),
                    None,
                    Some(ErrorKind::Panic),
                    Some(ErrorKind::Mismatch),
                ][n % 5],
            };
            run_to(cluster, ending);
        }
        // The kernel counts a thread for a moment after it has been joined.
        thread::sleep(Duration::from_millis(100));
        Ok([
            common::threads()?,
            common::open_files()?,
            common::heap_in_use()?,
            common::resident_memory()?,
        ])
    };

    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        if panic.payload_as_str() != Some("a planned panic") {
            report(panic);
        }
    }));
    // The first runs start the shared thread pools and the allocator's arenas, which stay.
    let before = usage_after(200)?;
    let after = usage_after(2000)?;

    let limits = [
        ("threads", 1.0, 0.0, ""),
        ("open files", 1.0, 0.0, ""),
        ("heap", KIB, 32.0, "KiB"),
        ("resident memory", MIB, 4.0, "MiB"),
    ];
    for (i, (name, scale, bound, unit)) in limits.into_iter().enumerate() {
        let what = format!("{engine}: {name} gained in 2,000 runs, 3 in 5 of them failing");
        bounds.at_most(&what, (after[i] - before[i]) / scale, bound, unit);
    }
    Ok(())
}

/// The heap is read inside the run, since the end of a run frees everything anyway.
pub fn split_worlds(
    bounds: &mut Bounds,
    engine: &str,
    cluster: &Cluster<impl Engine>,
) -> Result<()> {
    let run = cluster.run(async |worker| {
        let heap_after = async |splits: usize| {
            for _ in 0..splits {
                worker.split(0).await?.barrier().await?;
            }
            worker.barrier().await?;
            let heap = common::heap_in_use();
            // No worker may return, and free what it holds, before all have read the heap.
            worker.barrier().await?;
            heap
        };
        // The first splits grow queues and maps to their working size.
        let before = heap_after(1000).await?;
        Ok(heap_after(1_000_000).await? - before)
    })?;
    let what = format!("{engine}: heap gained by a million split worlds, each used and dropped");
    bounds.at_most(&what, run.outputs()[0] / KIB, 64.0, "KiB");
    Ok(())
}
