//! The MPI engine beside MPI's own allreduce, and a message of over 2 GiB. It starts `mpirun` on
//! itself.

#[allow(dead_code, reason = "it is shared with another benchmark")]
#[path = "speed/timing.rs"]
mod timing;

use std::env;
use std::process::Command;
use std::time::Instant;

use futures::executor::block_on;
use mpi::traits::*;
use trainyard::{Cluster, Error, Op, Result};

const FLOATS: usize = (64 << 20) / size_of::<f32>();
const LONG_MESSAGE: usize = (2 << 30) + (1 << 20);

fn main() -> Result<()> {
    match env::args().nth(1).as_deref() {
        Some("trainyard") => ours(),
        Some("mpi") => theirs(),
        Some("long") => long_message(),
        _ if env::args().any(|argument| argument == "--bench") => compare(),
        _ => Ok(()),
    }
}

fn compare() -> Result<()> {
    let [ours, theirs, long] = ["trainyard", "mpi", "long"].map(|part| -> Result<f64> {
        let mut mpirun = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.ci/mpirun"));
        let output = mpirun.arg("2").arg(env::current_exe()?).arg(part).output()?;
        let seconds = String::from_utf8_lossy(&output.stdout)
            .trim()
            .parse()
            .ok()
            .filter(|_| output.status.success());
        seconds.ok_or_else(|| Error::other(String::from_utf8_lossy(&output.stderr).into_owned()))
    });
    let (ours, theirs) = (ours?, theirs?);
    println!(
        "64 MiB allreduce, 2 processes: trainyard {:.1} ms, MPI {:.1} ms",
        ours * 1e3,
        theirs * 1e3
    );
    println!("one message of {LONG_MESSAGE} bytes: {:.1} s", long?);
    if ours > 2.0 * theirs { Err(Error::other("that is over twice MPI's time")) } else { Ok(()) }
}

fn ours() -> Result<()> {
    let run = Cluster::mpi()?.run(async |w| {
        let mut cells = timing::buffer(FLOATS, |_| w.rank() as f32 + 1.0);
        w.allreduce(&mut cells, Op::Sum).await?;
        assert!(cells.iter().all(|&cell| cell == 3.0));
        cells.fill(0.0);
        timing::slowest(&w, async || w.allreduce(&mut cells, Op::Sum).await).await
    })?;
    run.output(0).inspect(|seconds| println!("{seconds}"));
    Ok(())
}

fn theirs() -> Result<()> {
    let universe = mpi::initialize().expect("nothing else has initialised MPI");
    let (world, mut cells) = (universe.world(), timing::buffer(FLOATS, |_| 0.0f32));
    let seconds = block_on(timing::median(async |calls| {
        world.barrier();
        let start = Instant::now();
        for _ in 0..calls {
            // Open MPI's `MPI_IN_PLACE`, for which rsmpi has no safe call.
            let in_place = std::ptr::without_provenance(1);
            let (float, sum) =
                (f32::equivalent_datatype(), mpi::collective::SystemOperation::sum());
            // SAFETY: `cells` holds `FLOATS` floats, and nothing else uses it meanwhile.
            unsafe {
                mpi::ffi::MPI_Allreduce(
                    in_place,
                    cells.as_mut_ptr().cast(),
                    FLOATS as i32,
                    float.as_raw(),
                    sum.as_raw(),
                    world.as_raw(),
                )
            };
        }
        let (own, mut slowest) = (start.elapsed().as_secs_f64(), 0.0);
        world.all_reduce_into(&own, &mut slowest, mpi::collective::SystemOperation::max());
        Ok(slowest)
    }))?;
    if world.rank() == 0 {
        println!("{seconds}");
    }
    Ok(())
}

fn long_message() -> Result<()> {
    let byte = |index: usize| (index % 251) as u8;
    let run = Cluster::mpi()?.run(async |w| {
        let message = timing::buffer(LONG_MESSAGE * w.rank(), byte);
        w.barrier().await?;
        if w.rank() == 1 {
            return w.send(0, 0, message).await;
        }
        let start = w.now();
        let message: Vec<u8> = w.recv(1, 0).await?;
        println!("{}", (w.now() - start).as_secs_f64());
        assert!(message.into_iter().eq((0..LONG_MESSAGE).map(byte)));
        Ok(())
    });
    run.map(drop)
}
