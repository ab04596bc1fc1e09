//! Rabit's functions: collectives and checkpoints.

use std::ffi::{c_char, c_int, c_long, c_longlong, c_uchar, c_uint, c_ulong, c_ulonglong, c_void};
use std::io::{self, Write};

use serde_bytes::{ByteBuf, Bytes};

use super::arguments::Arguments;
use super::boundary::{Callback, Region, guard, text, unsigned};
use super::{Result, session};
use crate::{Number, Op};

/// Early versions of Rabit return nothing here and later ones `bool`; true suits callers of both.
#[unsafe(no_mangle)]
unsafe extern "C" fn RabitInit(argc: c_int, argv: *mut *mut c_char) -> bool {
    guard("RabitInit", || {
        // SAFETY: the interface's contract.
        let arguments = unsafe { Arguments::read(argc, argv) }?;
        session::begin("RabitInit", arguments.checkpoint_dir()?).map(|()| true)
    })
}

#[unsafe(no_mangle)]
extern "C" fn RabitFinalize() -> bool {
    guard("RabitFinalize", || session::end("RabitInit").map(|()| true))
}

#[unsafe(no_mangle)]
extern "C" fn RabitGetRank() -> c_int {
    guard("RabitGetRank", session::rank)
}

#[unsafe(no_mangle)]
extern "C" fn RabitGetWorldSize() -> c_int {
    guard("RabitGetWorldSize", session::world_size)
}

#[unsafe(no_mangle)]
extern "C" fn RabitIsDistributed() -> c_int {
    c_int::from(guard("RabitIsDistributed", session::world_size) > 1)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn RabitTrackerPrint(message: *const c_char) {
    guard("RabitTrackerPrint", || {
        session::with(|_| Ok(()))?;
        // SAFETY: the interface's contract.
        let mut line = unsafe { text("message", message) }?;
        if !line.ends_with(b"\n") {
            line.push(b'\n');
        }
        // A closed log is no reason to end the training.
        let _ = io::stderr().write_all(&line);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn RabitGetProcessorName(
    name: *mut c_char,
    length: *mut c_ulong,
    capacity: c_ulong,
) {
    guard("RabitGetProcessorName", || {
        let room = unsigned("capacity", capacity)?.checked_sub(1);
        let room = room.ok_or("capacity is 0, which leaves no room for the final NUL")?;
        let mut bytes =
            session::ask(async |served| Ok(served.worker.processor_name()))?.into_bytes();
        bytes.truncate(room);
        // SAFETY: the interface's contract.
        unsafe { Region::new("length", length, 1) }?.write(&[bytes.len() as c_ulong]);
        bytes.push(0);
        // SAFETY: the interface's contract; there are at most `capacity` bytes.
        unsafe { Region::new("name", name.cast::<u8>(), bytes.len()) }?.write(&bytes);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn RabitBroadcast(data: *mut c_void, size: c_ulong, root: c_int) {
    guard("RabitBroadcast", || {
        // SAFETY: the interface's contract.
        let data = unsafe { Region::new("data", data.cast::<u8>(), unsigned("size", size)?) }?;
        let is_root = session::rank()? == root;
        let root = unsigned("root", root)?;
        let mut bytes = if is_root { data.read()? } else { data.filled(0)? };
        let bytes = session::ask(async move |served| {
            // As a slice, so that sizes that differ are a mismatch and nothing is resized.
            served.worker.broadcast(bytes.as_mut_slice(), root).await?;
            Ok(bytes)
        })?;
        if !is_root {
            data.write(&bytes);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn RabitAllreduce(
    data: *mut c_void,
    count: usize,
    element_type: c_int,
    op: c_int,
    prepare: Callback,
    argument: *mut c_void,
) {
    guard("RabitAllreduce", || {
        session::with(|_| Ok(()))?;
        let op = match op {
            0 => Op::Max,
            1 => Op::Min,
            2 => Op::Sum,
            3 => Op::BitOr,
            _ => {
                let known = "0 (max), 1 (min), 2 (sum) or 3 (bitwise or)";
                return Err(format!("op is {op}; it must be {known}").into());
            }
        };
        let reduce = match element_type {
            0 => allreduce::<c_char>,
            1 => allreduce::<c_uchar>,
            2 => allreduce::<c_int>,
            3 => allreduce::<c_uint>,
            4 => allreduce::<c_long>,
            5 => allreduce::<c_ulong>,
            6 => allreduce::<f32>,
            7 => allreduce::<f64>,
            8 => allreduce::<c_longlong>,
            9 => allreduce::<c_ulonglong>,
            _ => return Err(format!("type is {element_type}; it must be 0 to 9").into()),
        };
        // SAFETY: the interface's contract.
        unsafe { reduce(data, count, op, prepare, argument) }
    })
}

/// # Safety
/// `data` must be null or valid for `count` values, and `prepare` must accept `argument`.
unsafe fn allreduce<E: Number>(
    data: *mut c_void,
    count: usize,
    op: Op,
    prepare: Callback,
    argument: *mut c_void,
) -> Result {
    // SAFETY: the caller's promise.
    let data = unsafe { Region::new("data", data.cast::<E>(), count) }?;
    // C workers are never replayed, so it always runs, and on the caller's own thread.
    if let Some(prepare) = prepare {
        // SAFETY: the caller's promise.
        unsafe { prepare(argument) };
    }
    let own = data.read()?;
    data.write(&session::ask(async move |served| served.worker.allreduce_owned(own, op).await)?);
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn RabitLoadCheckPoint(
    global: *mut *mut c_char,
    global_size: *mut c_ulong,
    local: *mut *mut c_char,
    local_size: *mut c_ulong,
) -> c_int {
    guard("RabitLoadCheckPoint", || {
        // SAFETY: the interface's contract.
        let outputs = |name: &str, start, size| unsafe {
            Result::Ok((
                Region::new(name, start, 1)?,
                Region::new(&format!("{name}_size"), size, 1)?,
            ))
        };
        let mut wanted = vec![outputs("global", global, global_size)?];
        if !local.is_null() {
            wanted.push(outputs("local", local, local_size)?);
        }
        let (state, version) = session::ask(async |served| {
            let state: Option<(ByteBuf, ByteBuf)> = served.worker.load_checkpoint().await?;
            Ok((state, served.worker.version()))
        })?;
        let Some((global, local)) = state else { return Ok(0) };
        session::with(|session| {
            session.loaded = [global.into_vec(), local.into_vec()];
            for (bytes, (start, size)) in session.loaded.iter_mut().zip(wanted) {
                size.write(&[bytes.len().try_into()?]);
                // As in Rabit, the bytes can be read as a C string.
                bytes.push(0);
                start.write(&[bytes.as_mut_ptr().cast()]);
            }
            Ok(version.try_into()?)
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn RabitCheckPoint(
    global: *const c_char,
    global_size: c_ulong,
    local: *const c_char,
    local_size: c_ulong,
) {
    guard("RabitCheckPoint", || {
        // SAFETY: the interface's contract.
        let region = |name, start: *const c_char, size| unsafe {
            Region::new(name, start.cast::<u8>(), unsigned(name, size)?)
        };
        let global = region("global", global, global_size)?;
        let local = region("local", local, local_size)?.read()?;
        let mut global = if session::rank()? == 0 { global.read()? } else { Vec::new() };
        session::ask(async move |served| {
            // Equal models need not serialise alike, so rank 0's bytes stand for all.
            served.worker.broadcast(&mut global, 0).await?;
            served.worker.checkpoint(&Bytes::new(&global), &Bytes::new(&local)).await
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn RabitVersionNumber() -> c_int {
    guard("RabitVersionNumber", || {
        Ok(session::ask(async |served| Ok(served.worker.version()))?.try_into()?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn RabitLinkTag() -> c_int {
    0
}
