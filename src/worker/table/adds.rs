//! The calls that change a table, and those that end a worker's changes.

use super::{Table, check_shape, split};
use crate::number::Number;
use crate::payload::IntoMatrix;
use crate::protocol::Verb;
use crate::worker::Call;
use crate::worker::link::{Request, TableRequest};

/// Adds. Each, an empty one too, moves the worker's clock on the table by one.
///
/// All return `InvalidInput` for a delta of the wrong shape, a row that is out of range, or an add
/// after [`finish`](Self::finish).
impl<E: Number> Table<E> {
    /// Adds `delta` to the whole table, and returns once that has taken effect.
    #[track_caller]
    pub fn add(&self, delta: impl IntoMatrix<E>) -> Call<'static, ()> {
        self.start_add(Verb::Add, None, delta)
    }

    /// Adds row i of `delta` to row `rows[i]`, and returns once that has taken effect.
    ///
    /// Rows may come in any order. The deltas of a repeated row are summed first.
    #[track_caller]
    pub fn add_rows(&self, rows: &[usize], delta: impl IntoMatrix<E>) -> Call<'static, ()> {
        self.start_add(Verb::AddRows, Some(rows), delta)
    }

    /// [`add`](Self::add) that returns once the add is on its way.
    ///
    /// It waits only while over 1,024 of this worker's adds to the table, or 64 MiB, have yet to
    /// take effect. One larger add passes alone.
    #[track_caller]
    pub fn add_async(&self, delta: impl IntoMatrix<E>) -> Call<'static, ()> {
        self.start_add(Verb::AddAsync, None, delta)
    }

    /// [`add_rows`](Self::add_rows) that returns as [`add_async`](Self::add_async) does.
    #[track_caller]
    pub fn add_rows_async(&self, rows: &[usize], delta: impl IntoMatrix<E>) -> Call<'static, ()> {
        self.start_add(Verb::AddRowsAsync, Some(rows), delta)
    }

    /// Waits until this worker's adds so far have taken effect.
    #[track_caller]
    pub fn flush(&self) -> Call<'static, ()> {
        let request = || Request::Table(self.index, TableRequest::Flush);
        self.worker.start(self.signature(Verb::Flush, None), request).done()
    }

    /// Says that this worker will add no more, as returning does. Nobody waits for it any longer,
    /// and its own `Bsp` and `Ssp` reads wait until all have finished.
    #[track_caller]
    pub fn finish(&self) -> Call<'static, ()> {
        let request = || Request::Table(self.index, TableRequest::Finish);
        self.worker.start(self.signature(Verb::Finish, None), request).done()
    }

    #[track_caller]
    fn start_add(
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
                let expected = (rows.len(), self.spec.columns);
                check_shape("the delta", shape, expected, "a row of the table for each row id")
            }),
        };
        if let Err(error) = checked {
            return self.worker.refuse(signature, error);
        }
        let request = || {
            let parts = match rows {
                None => split::whole_delta(&self.spec, delta.into_data()),
                Some(rows) => split::row_delta(&self.spec, rows, delta.into_data()),
            };
            let awaited = !matches!(verb, Verb::AddAsync | Verb::AddRowsAsync);
            Request::Table(self.index, TableRequest::Add { parts, awaited })
        };
        self.worker.start(signature, request).done()
    }
}
