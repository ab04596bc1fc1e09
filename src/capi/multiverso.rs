//! Multiverso's functions: tables of `float`.

use std::ffi::{c_char, c_int, c_void};
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result, bail, ensure};
use ndarray::Array2;

use super::arguments::InitArguments;
use super::caller::{self, Interface, TableInfo, TableKind};
use super::or_exit;
use super::pointers::{CSlice, unsigned};
use crate::Consistency;

/// A handle is a number that is looked up and never dereferenced, so that a stale or foreign one is an
/// error.
type TableHandler = *mut c_void;

static NEXT_HANDLE: AtomicUsize = AtomicUsize::new(1);

#[derive(Clone, Copy, PartialEq)]
enum Access {
    Get,
    Add,
    AddAsync,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MV_Init(argc: *mut c_int, argv: *mut *mut c_char) {
    or_exit("MV_Init", || {
        // SAFETY: the interface's contract covers these pointers.
        let arguments = unsafe {
            // Multiverso takes a null `argc` or `argv` for no arguments.
            let count = argc.as_ref().filter(|_| !argv.is_null());
            InitArguments::read(count.copied().unwrap_or(0), argv)
        }?;
        arguments.check_role()?;
        let consistency = arguments.consistency()?;
        let updater = arguments.updater()?;
        caller::begin(Interface::Multiverso, &arguments)?;
        caller::with_session(|session, _, _| {
            session.consistency = consistency;
            session.updater = updater;
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn MV_ShutDown() {
    or_exit("MV_ShutDown", || {
        let interfaces = caller::with_session(|session, _, _| session.interfaces.clone())?;
        ensure!(interfaces.contains(&Interface::Multiverso), "there is no MV_Init for it to end");
        caller::end(Interface::Multiverso)
    })
}

#[unsafe(no_mangle)]
extern "C" fn MV_Barrier() {
    or_exit("MV_Barrier", || caller::on_trainer(async |handles| handles.worker.barrier().await))
}

#[unsafe(no_mangle)]
extern "C" fn MV_NumWorkers() -> c_int {
    or_exit("MV_NumWorkers", caller::world_size)
}

#[unsafe(no_mangle)]
extern "C" fn MV_WorkerId() -> c_int {
    or_exit("MV_WorkerId", caller::rank)
}

#[unsafe(no_mangle)]
extern "C" fn MV_ServerId() -> c_int {
    or_exit("MV_ServerId", caller::rank)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MV_NewArrayTable(size: c_int, out: *mut TableHandler) {
    or_exit("MV_NewArrayTable", || {
        // SAFETY: the interface's contract covers these pointers.
        let out = unsafe { CSlice::new("out", out, 1) }?;
        // An array has one column, because it is rows that are spread over the shards.
        open(TableKind::Array, (unsigned("size", size)?, 1), &out)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MV_NewMatrixTable(rows: c_int, columns: c_int, out: *mut TableHandler) {
    or_exit("MV_NewMatrixTable", || {
        // SAFETY: the interface's contract covers these pointers.
        let out = unsafe { CSlice::new("out", out, 1) }?;
        open(TableKind::Matrix, (unsigned("rows", rows)?, unsigned("columns", columns)?), &out)
    })
}

/// Exports functions that differ only in the kind of table and what they do to it.
macro_rules! accessors {
    ($($kind:ident $access:ident: fn $name:ident(
        $table:ident: TableHandler, $data:ident: *mut f32, $size:ident: c_int
        $(, $ids:ident: *mut c_int, $count:ident: c_int)?
    );)*) => { $(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(
            $table: TableHandler, $data: *mut f32, $size: c_int
            $(, $ids: *mut c_int, $count: c_int)?
        ) {
            or_exit(stringify!($name), || {
                let table = find($table, TableKind::$kind)?;
                // SAFETY: the interface's contract covers these pointers.
                let rows = None$(.or(Some(unsafe { read_rows($ids, $count) }?)))?;
                // SAFETY: the interface's contract covers these pointers.
                unsafe { access(Access::$access, table, rows, $data, $size) }
            })
        }
    )* };
}

accessors! {
    Array Get: fn MV_GetArrayTable(table: TableHandler, data: *mut f32, size: c_int);
    Array Add: fn MV_AddArrayTable(table: TableHandler, data: *mut f32, size: c_int);
    Array AddAsync: fn MV_AddAsyncArrayTable(table: TableHandler, data: *mut f32, size: c_int);
    Matrix Get: fn MV_GetMatrixTableAll(table: TableHandler, data: *mut f32, size: c_int);
    Matrix Add: fn MV_AddMatrixTableAll(table: TableHandler, data: *mut f32, size: c_int);
    Matrix AddAsync: fn MV_AddAsyncMatrixTableAll(table: TableHandler, data: *mut f32, size: c_int);
    Matrix Get: fn MV_GetMatrixTableByRows(
        table: TableHandler, data: *mut f32, size: c_int, row_ids: *mut c_int, row_count: c_int
    );
    Matrix Add: fn MV_AddMatrixTableByRows(
        table: TableHandler, data: *mut f32, size: c_int, row_ids: *mut c_int, row_count: c_int
    );
    Matrix AddAsync: fn MV_AddAsyncMatrixTableByRows(
        table: TableHandler, data: *mut f32, size: c_int, row_ids: *mut c_int, row_count: c_int
    );
}

/// Tables have no names in C, so workers and checkpoints match them by the order of their creation.
fn open(kind: TableKind, shape: (usize, usize), out: &CSlice<TableHandler>) -> Result<()> {
    // Each process holds one shard.
    let (consistency, updater, shards) = caller::with_session(|session, world, _| {
        (session.consistency, session.updater.clone(), world.processes)
    })?;
    let index = caller::on_trainer(async move |handles| {
        let index = handles.tables.len();
        let table = handles.worker.table(&index.to_string(), shape).shards(shards);
        handles.tables.push(table.consistency(consistency).updater(updater).open().await?);
        Ok(index)
    })?;
    let handle = NEXT_HANDLE.fetch_add(1, Ordering::Relaxed);
    let table = TableInfo { index, shape, kind, consistency };
    caller::with_session(|session, _, _| session.tables.insert(handle, table))?;
    out.write(&[ptr::without_provenance_mut(handle)]);
    Ok(())
}

fn find(handle: TableHandler, kind: TableKind) -> Result<TableInfo> {
    match caller::with_session(|session, _, _| session.tables.get(&handle.addr()).copied())? {
        Some(table) if table.kind == kind => Ok(table),
        Some(_) if kind == TableKind::Array => bail!("the table is a matrix, not an array"),
        Some(_) => bail!("the table is an array, not a matrix"),
        None if handle.is_null() => bail!("the table is a null pointer"),
        None => bail!("{handle:p} is no table that this worker has made since Init"),
    }
}

/// # Safety
/// `ids` must be null or point to `count` values.
unsafe fn read_rows(ids: *const c_int, count: c_int) -> Result<Vec<usize>> {
    // SAFETY: the caller has promised this.
    let ids = unsafe { CSlice::new("row_ids", ids, unsigned("row_count", count)?) }?;
    ids.read()?.into_iter().map(|id| unsigned("a row id", id)).collect()
}

/// Gets or adds these rows, or the whole table.
///
/// # Safety
/// `data` must be null or valid for `size` values.
unsafe fn access(
    access: Access,
    TableInfo { index, shape, consistency, .. }: TableInfo,
    rows: Option<Vec<usize>>,
    data: *mut f32,
    size: c_int,
) -> Result<()> {
    let (height, width) = (rows.as_ref().map_or(shape.0, Vec::len), shape.1);
    let size = unsigned("size", size)?;
    let needed = height.saturating_mul(width);
    ensure!(size == needed, "size is {size}, but the call covers {needed} elements");
    // SAFETY: the caller has promised this.
    let data = unsafe { CSlice::new("data", data, size) }?;
    if access == Access::Get {
        let values = caller::on_trainer(async move |handles| match rows {
            Some(rows) => Ok(handles.tables[index].get_rows(&rows).await?.into_shared()),
            None => handles.tables[index].get().await,
        })?;
        data.write(values.as_standard_layout().as_slice().context("the rows are not contiguous")?);
        return Ok(());
    }
    let delta = Array2::from_shape_vec((height, width), data.read()?)?;
    // A blocking add to a `Bsp` table waits for every worker's add of that round. Multiverso's does
    // not, and its programs may meet at a barrier between one worker's add and another's. Nothing
    // is lost by not waiting, since this worker's next get waits for the round.
    let is_async = access == Access::AddAsync || consistency == Consistency::Bsp;
    caller::on_trainer(async move |handles| {
        let table = &handles.tables[index];
        match (rows, is_async) {
            (None, false) => table.add(delta).await,
            (None, true) => table.add_async(delta).await,
            (Some(rows), false) => table.add_rows(&rows, delta).await,
            (Some(rows), true) => table.add_rows_async(&rows, delta).await,
        }
    })
}
