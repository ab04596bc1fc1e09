//! The calls that fetch a table's values.

use ndarray::{ArcArray2, Array2};

use super::handle::{Table, check_room, check_shape};
use crate::api::call::{Call, Ticket};
use crate::kernels::memory;
use crate::number::Number;
use crate::payload::{Data, Lend};
use crate::protocol::{Answers, Operation, Query, RowIds, Signature, Verb};

/// Reads. Under `Bsp` and `Ssp` they wait for the other workers' clocks.
impl<E: Number> Table<E> {
    /// A snapshot of the whole table. With one shard it shares the table's memory until either
    /// changes; drop it before the next add to spare the table a copy.
    #[track_caller]
    pub fn get(&self) -> Call<'static, ArcArray2<E>> {
        self.as_snapshot(self.read_whole(Verb::Get))
    }

    /// For monitoring: the values as they are now.
    ///
    /// It waits for nobody, takes no simulated time and overtakes this worker's own adds, so its
    /// result may differ from run to run.
    #[track_caller]
    pub fn peek(&self) -> Call<'static, ArcArray2<E>> {
        let signature = self.signature(Verb::Peek, Some(self.shape()));
        self.as_snapshot(self.worker.start(signature, |_| Operation::Peek { table: self.index }))
    }

    /// Copies the whole table into `out`, so that a loop need not allocate each time.
    ///
    /// # Errors
    /// `InvalidInput` if `out` does not have the table's shape.
    #[track_caller]
    pub fn get_into<'a>(&self, out: &'a mut Array2<E>) -> Call<'a, ()> {
        if let Err(error) = check_shape("the array", out.dim(), self.shape(), "the table's") {
            return self.worker.refuse(self.signature(Verb::GetInto, Some(out.dim())), error);
        }
        self.read_whole(Verb::GetInto).then_fill(|parts: Answers| {
            match out.as_slice_mut() {
                Some(out) => {
                    memory::join_into(out, &parts.iter().map(Data::cells).collect::<Vec<_>>())
                }
                None => out.view_mut().take_back(Data::join(&parts), &[]),
            }
            Ok(())
        })
    }

    /// The given rows, which may repeat and come in any order, as an array in standard layout.
    ///
    /// # Errors
    /// `InvalidInput` if a row is out of range. `Limit` if the result cannot be allocated.
    #[track_caller]
    pub fn get_rows(&self, rows: &[usize]) -> Call<'static, Array2<E>> {
        let shape = (rows.len(), self.spec.columns);
        let signature = self.signature(Verb::GetRows, Some(shape));
        let checked = self.check_rows(rows).and_then(|()| check_room::<E>("the result", shape));
        if let Err(error) = checked {
            return self.worker.refuse(signature, error);
        }
        // The worker has joined the shards' answers into one.
        self.start_read(signature, || Query::Rows(RowIds::from_slice(rows))).then(
            move |mut answers: Answers| {
                Ok(Array2::from_shape_vec(shape, answers.remove(0).into_vec())?)
            },
        )
    }

    fn as_snapshot(&self, read: Ticket) -> Call<'static, ArcArray2<E>> {
        let shape = self.shape();
        read.then(move |answers: Answers| Ok(Data::join(&answers).into_array(shape)))
    }

    #[track_caller]
    fn read_whole(&self, verb: Verb) -> Ticket {
        self.start_read(self.signature(verb, Some(self.shape())), || Query::Whole)
    }

    pub(super) fn start_read(&self, signature: Signature, query: impl FnOnce() -> Query) -> Ticket {
        self.worker.start(signature, |_| Operation::Read { table: self.index, query: query() })
    }
}
