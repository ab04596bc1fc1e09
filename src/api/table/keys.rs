//! Tables of keys. Both handles wrap a matrix table's, whose rules they share.

use std::fmt;

use ndarray::Array2;

use super::builder::TableBuilder;
use super::handle::Table;
use crate::api::call::Call;
use crate::api::handle::Worker;
use crate::number::Number;
use crate::payload::IntoMatrix;
use crate::protocol::{Answers, Query, TableValues, Verb};
use crate::settings::{Consistency, TableSpec, Updater};

impl Worker {
    /// Begins to describe the [`KeyTable`] with this name, whose rows have `width` cells.
    pub fn key_table<E: Number>(&self, name: &str, width: usize) -> KeyTableBuilder<E> {
        let mut builder = self.table(name, (0, width));
        builder.has_keys = true;
        KeyTableBuilder(builder)
    }
}

/// The settings of a key table that is about to be opened, from [`Worker::key_table`].
#[must_use = "the table exists only once it is opened"]
pub struct KeyTableBuilder<E>(TableBuilder<E>);

impl<E: Number> KeyTableBuilder<E> {
    /// A row starts uniform within ±`bound`, as a function of the seed and its key alone. For floats
    /// only. Default: zeros.
    pub fn init_uniform(self, bound: f64, seed: u64) -> Self {
        KeyTableBuilder(self.0.init_uniform(bound, seed))
    }

    /// As [`TableBuilder::consistency`].
    pub fn consistency(self, consistency: Consistency) -> Self {
        KeyTableBuilder(self.0.consistency(consistency))
    }

    /// As [`TableBuilder::updater`].
    pub fn updater(self, updater: Updater) -> Self {
        KeyTableBuilder(self.0.updater(updater))
    }

    /// The number of actors over which a fixed hash spreads the keys. It changes no result. Default: 1.
    pub fn shards(self, shards: usize) -> Self {
        KeyTableBuilder(self.0.shards(shards))
    }

    /// As [`TableBuilder::open`]. Tables of both kinds share their names.
    #[track_caller]
    pub fn open(self) -> Call<'static, KeyTable<E>> {
        self.0.open().map_value(KeyTable)
    }
}

/// One worker's handle on Multiverso's key-value table: a row for any `u64`, made by its first add.
/// Cheap to clone. Consistency, updaters, clocks, recovery and the bits are those of a [`Table`].
///
/// ```
/// use trainyard::{Cluster, ndarray::array};
///
/// Cluster::simulated(2).run(async |w| {
///     let clicks = w.key_table::<u32>("clicks", 1).shards(4).open().await?;
///     clicks.add(&[u64::MAX, w.rank() as u64], array![[1], [10]]).await?;
///     w.barrier().await?;
///     assert_eq!(clicks.get(&[u64::MAX, 99]).await?, array![[2], [0]]);
///     assert_eq!(clicks.entries().await?, (vec![0, 1, u64::MAX], array![[10], [10], [2]]));
///     Ok(())
/// })?;
/// # trainyard::Result::<()>::Ok(())
/// ```
#[derive(Clone)]
pub struct KeyTable<E>(Table<E>);

impl<E: Number> KeyTable<E> {
    /// The rows of these keys, which may repeat and come in any order. A key that nobody has added to
    /// reads as its starting row, and is not stored.
    ///
    /// # Errors
    /// `Limit` if the result cannot be allocated.
    #[track_caller]
    pub fn get(&self, keys: &[u64]) -> Call<'static, Array2<E>> {
        self.0.read_rows(Verb::Get, as_rows(keys))
    }

    /// A read of every stored key, in rising order, and its row.
    #[track_caller]
    pub fn entries(&self) -> Call<'static, (Vec<u64>, Array2<E>)> {
        let spec = TableSpec::clone(&self.0.spec);
        let read = self.0.read(self.0.signature(Verb::Entries, None), Ok(()), || Query::Entries);
        read.then(|answers: Answers| {
            // The shards' cells come first, and then their keys.
            let width = spec.columns;
            let mut cells = answers.into_vec();
            let keys = cells.split_off(cells.len() / 2);
            let (keys, cells) = TableValues { spec, cells, keys }.sorted();
            let rows = Array2::from_shape_vec((keys.len(), width), cells.into_vec())?;
            Ok((keys, rows))
        })
    }

    /// Adds row i of `delta` to the row of `keys[i]`, as [`Table::add_rows`] does.
    ///
    /// # Errors
    /// `InvalidInput` unless `delta` has a row of the table's width for each key, after
    /// [`finish`](Self::finish), or for an unfit rate.
    #[track_caller]
    pub fn add(&self, keys: &[u64], delta: impl IntoMatrix<E>) -> Call<'static, ()> {
        self.0.start_add(Verb::Add, Some(as_rows(keys)), delta)
    }

    /// [`add`](Self::add) that returns as [`Table::add_async`] does.
    ///
    /// # Errors
    /// As for `add`.
    #[track_caller]
    pub fn add_async(&self, keys: &[u64], delta: impl IntoMatrix<E>) -> Call<'static, ()> {
        self.0.start_add(Verb::AddAsync, Some(as_rows(keys)), delta)
    }

    /// As [`Table::with_learning_rate`].
    #[must_use]
    pub fn with_learning_rate(&self, learning_rate: f64) -> Self {
        KeyTable(self.0.with_learning_rate(learning_rate))
    }

    /// As [`Table::flush`].
    #[track_caller]
    pub fn flush(&self) -> Call<'static, ()> {
        self.0.flush()
    }

    /// As [`Table::finish`].
    #[track_caller]
    pub fn finish(&self) -> Call<'static, ()> {
        self.0.finish()
    }
}

/// The cast cannot fail, since a key table opens only where `usize` has 64 bits.
fn as_rows(keys: &[u64]) -> &[usize] {
    bytemuck::cast_slice(keys)
}

impl<E> fmt::Debug for KeyTableBuilder<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Key{:?}", self.0)
    }
}

impl<E> fmt::Debug for KeyTable<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Key{:?}", self.0)
    }
}
