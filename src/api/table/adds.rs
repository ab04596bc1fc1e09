//! The calls that change a table, and those that end a worker's changes.

use ndarray::{Array1, Axis};

use super::handle::{Table, check_shape};
use crate::api::call::Call;
use crate::error::Result;
use crate::kernels::check_replicated;
use crate::number::Number;
use crate::payload::{Data, IntoMatrix};
use crate::protocol::{Delta, Operation, RowIds, Signature, Verb, Wait};

/// Adds. Each, an empty one too, moves the worker's clock on the table by one.
/// The table's [`Updater`](crate::Updater) decides what an add does to the values, and its
/// [`Consistency`](crate::Consistency) when.
impl<E: Number> Table<E> {
    /// Adds `delta` to the whole table, and returns once that has taken effect.
    ///
    /// # Errors
    /// `InvalidInput` if `delta` does not have the table's shape, after [`finish`](Self::finish),
    /// or for an unfit [rate](Self::with_learning_rate).
    #[track_caller]
    pub fn add(&self, delta: impl IntoMatrix<E>) -> Call<'static, ()> {
        self.start_add(Verb::Add, None, delta)
    }

    /// Adds row i of `delta` to row `rows[i]`, and returns once that has taken effect.
    ///
    /// Rows may come in any order. The deltas of a repeated row are summed first.
    ///
    /// # Errors
    /// As for [`add`](Self::add), where `delta` must have a row of the table's width for each of
    /// `rows`. `InvalidInput` if a row is out of range.
    #[track_caller]
    pub fn add_rows(&self, rows: &[usize], delta: impl IntoMatrix<E>) -> Call<'static, ()> {
        self.start_add(Verb::AddRows, Some(rows), delta)
    }

    /// [`add`](Self::add) that returns once the add is on its way.
    ///
    /// It waits only while over 1,024 of this worker's adds to the table, or 64 MiB, have yet to
    /// take effect. One larger add passes alone.
    ///
    /// # Errors
    /// As for `add`.
    #[track_caller]
    pub fn add_async(&self, delta: impl IntoMatrix<E>) -> Call<'static, ()> {
        self.start_add(Verb::AddAsync, None, delta)
    }

    /// [`add_rows`](Self::add_rows) that returns as [`add_async`](Self::add_async) does.
    ///
    /// # Errors
    /// As for `add_rows`.
    #[track_caller]
    pub fn add_rows_async(&self, rows: &[usize], delta: impl IntoMatrix<E>) -> Call<'static, ()> {
        self.start_add(Verb::AddRowsAsync, Some(rows), delta)
    }

    /// Adds `vector` to every row (`Axis(0)`) or every column (`Axis(1)`), as [`add`](Self::add)
    /// would the matrix that it stands for. Only the vector travels.
    ///
    /// # Errors
    /// As for `add`. `InvalidInput` for another axis, or a vector that is not as long as those rows
    /// or columns.
    #[track_caller]
    pub fn add_replicated(&self, vector: Array1<E>, along: Axis) -> Call<'static, ()> {
        let shape = if along == Axis(0) { (1, vector.len()) } else { (vector.len(), 1) };
        let checked = check_replicated(self.shape(), vector.len(), along);
        self.send_add(self.signature(Verb::AddReplicated, Some(shape)), checked, || {
            let vector = Data::from_array(vector.into_shared());
            if along == Axis(0) { Delta::EveryRow(vector) } else { Delta::EveryColumn(vector) }
        })
    }

    /// The same table, with this rate in place of the updater's for adds through the new handle.
    ///
    /// The adds of one `Bsp` round must all have the same rate, or the run ends with a `Mismatch`.
    /// An add is `InvalidInput` if the rate is negative or not finite, or the updater is `add`.
    #[must_use]
    pub fn with_learning_rate(&self, learning_rate: f64) -> Self {
        Table { rate: Some(learning_rate), ..self.clone() }
    }

    /// Waits until this worker's adds so far have taken effect.
    #[track_caller]
    pub fn flush(&self) -> Call<'static, ()> {
        let signature = self.signature(Verb::Flush, None);
        self.worker.start(signature, || Operation::Flush { table: self.index }).done()
    }

    /// Says that this worker will add no more, as returning does. Nobody waits for it any longer,
    /// and its own `Bsp` and `Ssp` reads wait until all have finished.
    #[track_caller]
    pub fn finish(&self) -> Call<'static, ()> {
        let signature = self.signature(Verb::Finish, None);
        self.worker.start(signature, || Operation::Finish { table: self.index }).done()
    }

    #[track_caller]
    pub(super) fn start_add(
        &self,
        verb: Verb,
        rows: Option<&[usize]>,
        delta: impl IntoMatrix<E>,
    ) -> Call<'static, ()> {
        let shape = delta.matrix_shape();
        let signature = self.signature(verb, Some(shape));
        let checked = match rows {
            None => check_shape("the delta", shape, self.shape(), "the table's"),
            Some(rows) => self.check_rows(rows).and_then(|()| {
                let why = match self.spec.has_keys {
                    true => "a row for each key",
                    false => "a row of the table for each row id",
                };
                check_shape("the delta", shape, (rows.len(), self.spec.columns), why)
            }),
        };
        self.send_add(signature, checked, || match rows {
            None => Delta::Whole(delta.into_data()),
            Some(rows) => Delta::Rows(RowIds::from_slice(rows), delta.into_data()),
        })
    }

    fn send_add(
        &self,
        signature: Signature,
        checked: Result<()>,
        delta: impl FnOnce() -> Delta,
    ) -> Call<'static, ()> {
        let rate = checked.and_then(|()| self.spec.updater.rate_or(self.rate));
        let wait = match signature.verb {
            Verb::AddAsync | Verb::AddRowsAsync => Wait::UntilSent,
            _ => Wait::UntilApplied,
        };
        let add = |rate| Operation::Add { table: self.index, delta: delta(), rate, wait };
        self.worker.start_if(signature, rate, add).done()
    }
}
