//! Rabit's functions: collectives and checkpoints.
//!
//! Before `RabitInit` and after `RabitFinalize`, Rabit acts as rank 0 of 1, and programs such as
//! XGBoost rely on that to run undistributed. So the queries here always answer.

use std::ffi::{c_char, c_int, c_long, c_longlong, c_uchar, c_uint, c_ulong, c_ulonglong, c_void};
use std::io::{self, Write};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_bytes::{ByteBuf, Bytes};

use super::arguments::InitArguments;
use super::caller::{self, InitSession, Interface, NO_SESSION};
use super::or_exit;
use super::pointers::{CSlice, Callback, c_string, unsigned};
use crate::exit::report;
use crate::kernels::memory::try_filled;
use crate::{Number, Op, Value};

/// A checkpoint stores the length of a byte string in 32 bits.
const MOST_STATE_BYTES: usize = u32::MAX as usize;

/// The generic `function` for the type with Rabit's number.
macro_rules! for_type {
    ($number:expr, $function:ident) => {
        match $number {
            0 => $function::<c_char>,
            1 => $function::<c_uchar>,
            2 => $function::<c_int>,
            3 => $function::<c_uint>,
            4 => $function::<c_long>,
            5 => $function::<c_ulong>,
            6 => $function::<f32>,
            7 => $function::<f64>,
            8 => $function::<c_longlong>,
            9 => $function::<c_ulonglong>,
            other => bail!("type is {other}; it must be 0 to 9"),
        }
    };
}

/// Early versions of Rabit return nothing here and later ones `bool`; true suits callers of both.
#[unsafe(no_mangle)]
unsafe extern "C" fn RabitInit(argc: c_int, argv: *mut *mut c_char) -> bool {
    or_exit("RabitInit", || {
        // SAFETY: the interface's contract covers these pointers.
        let arguments = unsafe { InitArguments::read(argc, argv) }?;
        caller::begin(Interface::Rabit, &arguments)?;
        if let Some(mock) = arguments.lossy_value("mock").filter(|_| RabitGetRank() == 0) {
            report(format_args!(
                "warning: mock={mock} is ignored, so no worker will fail. To test recovery from C, \
                 give trainyard_checkpoint_dir=PATH, kill a process and start the job again."
            ));
        }
        Ok(true)
    })
}

/// As in Rabit, it does nothing if there is no `RabitInit` to undo.
#[unsafe(no_mangle)]
extern "C" fn RabitFinalize() -> bool {
    or_exit("RabitFinalize", || caller::end(Interface::Rabit).map(|()| true))
}

#[unsafe(no_mangle)]
extern "C" fn RabitGetRank() -> c_int {
    caller::rank().unwrap_or(0)
}

#[unsafe(no_mangle)]
extern "C" fn RabitGetWorldSize() -> c_int {
    caller::world_size().unwrap_or(1)
}

#[unsafe(no_mangle)]
extern "C" fn RabitGetRingPrevRank() -> c_int {
    (RabitGetRank() - 1).rem_euclid(RabitGetWorldSize())
}

#[unsafe(no_mangle)]
extern "C" fn RabitIsDistributed() -> c_int {
    c_int::from(RabitGetWorldSize() > 1)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn RabitTrackerPrint(message: *const c_char) {
    or_exit("RabitTrackerPrint", || {
        // SAFETY: the interface's contract covers these pointers.
        let mut line = unsafe { c_string("message", message) }?;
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
    or_exit("RabitGetProcessorName", || {
        let room = unsigned("capacity", capacity)?.checked_sub(1);
        let room = room.context("capacity is 0, which leaves no room for the final NUL")?;
        let mut bytes = hostname::get()?.into_encoded_bytes();
        bytes.truncate(room);
        // SAFETY: the interface's contract covers these pointers.
        unsafe { CSlice::new("length", length, 1) }?.write(&[c_ulong::try_from(bytes.len())?]);
        bytes.push(0);
        // SAFETY: the interface's contract covers `name`, and there are at most `capacity` bytes.
        unsafe { CSlice::new("name", name.cast::<u8>(), bytes.len()) }?.write(&bytes);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn RabitBroadcast(data: *mut c_void, size: c_ulong, root: c_int) {
    or_exit("RabitBroadcast", || {
        let size = unsigned("size", size)?;
        // SAFETY: the interface's contract covers these pointers.
        let data = unsafe { CSlice::new("data", data.cast::<u8>(), size) }?;
        let is_root = RabitGetRank() == root;
        if is_alone_without_session()? {
            ensure!(is_root, "root is {root}, but there is only rank 0");
            return Ok(());
        }
        let root = unsigned("root", root)?;
        let mut bytes = if is_root { data.read()? } else { try_filled(size, 0)? };
        let bytes = caller::on_trainer(async move |handles| {
            // It goes as a slice, so that sizes that differ are a mismatch and nothing is resized.
            handles.worker.broadcast(bytes.as_mut_slice(), root).await?;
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
    or_exit("RabitAllreduce", || {
        let op = match op {
            0 => Op::Max,
            1 => Op::Min,
            2 => Op::Sum,
            3 => Op::BitOr,
            _ => bail!("op is {op}; it must be 0 (max), 1 (min), 2 (sum) or 3 (bitwise or)"),
        };
        let reduce = for_type!(element_type, allreduce);
        // SAFETY: the interface's contract covers these pointers.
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
) -> Result<()> {
    // SAFETY: the caller has promised this.
    let data = unsafe { CSlice::new("data", data.cast::<E>(), count) }?;
    let is_alone = is_alone_without_session()?;
    // Rabit skips `prepare` when it replays a call after a crash. C workers are never replayed.
    if let Some(prepare) = prepare {
        // SAFETY: the caller has promised this.
        unsafe { prepare(argument) };
    }
    if is_alone {
        return Ok(());
    }
    let own = data.read()?;
    data.write(&caller::on_trainer(async move |handles| {
        handles.worker.allreduce_owned(own, op).await
    })?);
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn RabitAllgather(
    buffer: *mut c_void,
    total: usize,
    begin: usize,
    own: usize,
    previous: usize,
    element_type: c_int,
) {
    or_exit("RabitAllgather", || {
        let gather = for_type!(element_type, allgather);
        // SAFETY: the interface's contract covers these pointers.
        unsafe { gather(buffer, Slice { total, begin, own, previous }) }
    })
}

/// # Safety
/// `buffer` must be null or valid for `slice.total` values.
unsafe fn allgather<E: Number>(buffer: *mut c_void, slice: Slice) -> Result<()> {
    // SAFETY: the caller has promised this.
    unsafe { CSlice::new("buffer", buffer.cast::<E>(), slice.total) }?;
    let Slice { total, begin, own, .. } = slice;
    let fits = begin.checked_add(own).is_some_and(|end| end <= total);
    ensure!(fits, "{own} elements from {begin} do not fit a total of {total}");
    // SAFETY: only slices that are checked to lie within the buffer are given.
    let part = |slice: &Slice| unsafe {
        CSlice::new("buffer", buffer.cast::<E>().wrapping_add(slice.begin), slice.own)
    };
    if is_alone_without_session()? {
        return Ok(());
    }
    let own = (Value(slice), part(&slice)?.read()?);
    let all = caller::on_trainer(async move |handles| handles.worker.allgather(own).await)?;
    check_together(&Vec::from_iter(all.iter().map(|(slice, _)| slice.0)))?;
    for (Value(slice), cells) in all.iter() {
        part(slice)?.write(cells);
    }
    Ok(())
}

/// One rank's part of the buffer of a `RabitAllgather`, in elements.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Slice {
    total: usize,
    begin: usize,
    own: usize,
    previous: usize,
}

/// `all` is in rank order, and each lies within its buffer.
fn check_together(all: &[Slice]) -> Result<()> {
    let first = all[0].total;
    for (rank, &Slice { total, previous, .. }) in all.iter().enumerate() {
        ensure!(total == first, "total is {first} on rank 0 and {total} on rank {rank}");
        let before = (rank + all.len() - 1) % all.len();
        let own = all[before].own;
        // A lone rank has no previous one.
        if before != rank && previous != own {
            bail!("previous is {previous} on rank {rank}, but rank {before} holds {own} elements");
        }
    }
    let mut held = Vec::from_iter((0..all.len()).filter(|&rank| all[rank].own > 0));
    held.sort_by_key(|&rank| all[rank].begin);
    for &[left, right] in held.array_windows() {
        let end = all[left].begin + all[left].own;
        ensure!(end <= all[right].begin, "the slices of ranks {left} and {right} overlap");
    }
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn RabitLoadCheckPoint(
    global: *mut *mut c_char,
    global_size: *mut c_ulong,
    local: *mut *mut c_char,
    local_size: *mut c_ulong,
) -> c_int {
    or_exit("RabitLoadCheckPoint", || {
        // SAFETY: the interface's contract covers these pointers.
        let outputs = |name: &str, start, size| unsafe {
            let start = CSlice::new(name, start, 1)?;
            anyhow::Ok((start, CSlice::new(&format!("{name}_size"), size, 1)?))
        };
        let mut wanted = vec![outputs("global", global, global_size)?];
        if !local.is_null() {
            wanted.push(outputs("local", local, local_size)?);
        }
        let (state, version) = caller::on_trainer(async |handles| {
            let state: Option<(ByteBuf, ByteBuf)> = handles.worker.load_checkpoint().await?;
            Ok((state, handles.worker.version()))
        })?;
        let Some((global, local)) = state else { return Ok(0) };
        caller::with_session(|session, _, _| {
            session.loaded_state = [global.into_vec(), local.into_vec()];
            for (bytes, (start, size)) in session.loaded_state.iter_mut().zip(wanted) {
                size.write(&[bytes.len().try_into()?]);
                // As in Rabit, the bytes can be read as a C string.
                bytes.try_reserve_exact(1)?;
                bytes.push(0);
                start.write(&[bytes.as_mut_ptr().cast()]);
            }
            Ok(version.try_into()?)
        })?
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn RabitCheckPoint(
    global: *const c_char,
    global_size: c_ulong,
    local: *const c_char,
    local_size: c_ulong,
) {
    or_exit("RabitCheckPoint", || {
        let state = |name, start: *const c_char, size| match unsigned(name, size)? {
            // SAFETY: the interface's contract covers these pointers.
            size @ ..=MOST_STATE_BYTES => unsafe { CSlice::new(name, start.cast::<u8>(), size) },
            size => bail!(
                "the {name} state has {size} bytes, but a checkpoint takes at most \
                 {MOST_STATE_BYTES} each of global and local state"
            ),
        };
        let global = state("global", global, global_size)?;
        let local = state("local", local, local_size)?.read()?;
        caller::with_session(InitSession::note_checkpoint)?;
        let mut global = if caller::rank()? == 0 { global.read()? } else { Vec::new() };
        caller::on_trainer(async move |handles| {
            // Equal models need not serialise alike, so rank 0's bytes stand for all.
            handles.worker.broadcast(&mut global, 0).await?;
            handles.worker.checkpoint(&Bytes::new(&global), &Bytes::new(&local)).await
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn RabitVersionNumber() -> c_int {
    or_exit("RabitVersionNumber", || {
        if !has_session() {
            return Ok(0);
        }
        Ok(caller::on_trainer(async |handles| Ok(handles.worker.version()))?.try_into()?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn RabitLinkTag() -> c_int {
    0
}

fn has_session() -> bool {
    caller::rank().is_ok()
}

/// Whether a collective should leave the data as it is, as Rabit's do outside `RabitInit`. In a job
/// with other workers that would be a wrong result, so there it is an error.
fn is_alone_without_session() -> Result<bool> {
    match has_session() {
        true => Ok(false),
        false if caller::is_only_worker() => Ok(true),
        false => bail!("{NO_SESSION}, in a job with several workers"),
    }
}
