//! The `Table` handle, and the checks of arguments that its calls share.

use std::fmt;
use std::hint::black_box;
use std::marker::PhantomData;
use std::sync::Arc;

use crate::api::handle::Worker;
use crate::error::{Error, ErrorKind, Result};
use crate::payload::Form;
use crate::protocol::{Detail, Signature, Verb};
use crate::settings::TableSpec;

/// One worker's handle on a matrix that all workers share, from [`Worker::table`]. Cheap to clone.
///
/// A worker's requests to a table arrive in the order in which it made them, so it always reads
/// its own adds. What it sees of others' adds depends on the [`Consistency`](crate::Consistency).
///
/// ```
/// use trainyard::{Cluster, Consistency, ndarray::array};
///
/// Cluster::simulated(4).run(async |w| {
///     let table = w.table::<f32>("w", (3, 2)).consistency(Consistency::Bsp).open().await?;
///     table.add_rows(&[2], array![[1.0, 0.5]]).await?;
///     assert_eq!(table.get_rows(&[2, 0]).await?, array![[4.0, 2.0], [0.0, 0.0]]);
///     Ok(())
/// })?;
/// # trainyard::Result::<()>::Ok(())
/// ```
#[derive(Clone)]
pub struct Table<E> {
    pub(super) worker: Worker,
    /// Its place among the tables that the worker has opened.
    pub(super) index: usize,
    pub(super) spec: Arc<TableSpec>,
    /// A copy of its own. Every call clones it, and the spec's would move between the cores.
    pub(super) name: Arc<str>,
    /// In place of the updater's.
    pub(super) rate: Option<f64>,
    pub(super) element: PhantomData<E>,
}

impl<E> Table<E> {
    /// The numbers of rows and of columns.
    pub fn shape(&self) -> (usize, usize) {
        self.spec.shape()
    }

    /// The signature of a call that carries or asks for a matrix of this shape, if any.
    #[track_caller]
    pub(super) fn signature(&self, verb: Verb, shape: Option<(usize, usize)>) -> Signature {
        let form = shape.map_or(Form::Nothing, |shape| Form::matrix(self.spec.dtype, shape));
        self.worker.signature(verb, Detail::Table(self.name.clone()), form)
    }

    pub(super) fn check_rows(&self, rows: &[usize]) -> Result<()> {
        let is_out_of_range = |&&row: &&usize| !self.spec.has_keys && row >= self.spec.rows;
        let Some(row) = rows.iter().find(is_out_of_range) else { return Ok(()) };
        let rows = crate::diagnosis::count(self.spec.rows, "row");
        Err(Error::invalid(format!("row {row} is out of range; the table has {rows}")))
    }
}

/// `because` says where the expected shape comes from.
pub(super) fn check_shape(
    what: &str,
    found: (usize, usize),
    expected: (usize, usize),
    because: &str,
) -> Result<()> {
    if found == expected {
        return Ok(());
    }
    let [found, expected] = [found, expected].map(<[usize; 2]>::from);
    Err(Error::invalid(format!("{what} has shape {found:?}; expected {expected:?}, {because}")))
}

/// A small argument can stand for more cells than memory holds: a broadcast view, or repeated row
/// ids. Allocating those would abort the process, so the allocator is asked first.
pub(super) fn check_room<T>(what: &str, (rows, columns): (usize, usize)) -> Result<()> {
    const SURELY_FITS: usize = 1 << 30;
    let bytes = rows.saturating_mul(columns).saturating_mul(size_of::<T>());
    let is_granted = || {
        let mut room = Vec::<u8>::new();
        let granted = room.try_reserve_exact(bytes);
        // An allocation that is never used could be optimised away.
        black_box(&room);
        granted.is_ok()
    };
    if bytes <= SURELY_FITS || is_granted() {
        return Ok(());
    }
    let why = format!("{what}, of shape [{rows}, {columns}], cannot be allocated");
    Err(Error::new(ErrorKind::Limit, why))
}

impl<E> fmt::Debug for Table<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Table({:?}, {})", self.spec.name, self.spec)
    }
}
