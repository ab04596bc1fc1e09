//! The calls that fetch a table's values.

use ndarray::{ArcArray2, Array2};

use super::split::{self, Groups};
use super::{Table, check_room, check_shape};
use crate::kernels::memory;
use crate::number::Number;
use crate::payload::{Data, Lend};
use crate::protocol::{Query, Verb};
use crate::worker::Call;
use crate::worker::call::Ticket;
use crate::worker::link::{Ask, Parts, Request, TableRequest};

/// Reads. Under `Bsp` and `Ssp` they wait for the other workers' clocks.
impl<E: Number> Table<E> {
    /// A snapshot of the whole table. With one shard it shares the table's memory until either
    /// changes; drop it before the next add to spare the table a copy.
    #[track_caller]
    pub fn get(&self) -> Call<'static, ArcArray2<E>> {
        self.snapshot(Verb::Get, TableRequest::Read)
    }

    /// For monitoring: the values as they are now.
    ///
    /// It waits for nobody, takes no simulated time and overtakes this worker's own adds, so its
    /// result may differ from run to run.
    #[track_caller]
    pub fn peek(&self) -> Call<'static, ArcArray2<E>> {
        self.snapshot(Verb::Peek, TableRequest::Peek)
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
        self.read_whole(Verb::GetInto, TableRequest::Read).then_fill(|reply| {
            let parts = reply.into_parts();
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
        let groups = Groups::new(&self.spec, rows);
        let asks = || split::row_asks(&self.spec, rows, &groups, self.worker.rank());
        let ticket =
            self.worker.start(signature, || Request::Table(self.index, TableRequest::Read(asks())));
        ticket.then(move |reply| {
            let cells = groups.restore_order::<E>(reply.into_parts(), shape);
            Ok(Array2::from_shape_vec(shape, cells)?)
        })
    }

    #[track_caller]
    fn snapshot(
        &self,
        verb: Verb,
        how: fn(Parts<Ask>) -> TableRequest,
    ) -> Call<'static, ArcArray2<E>> {
        let shape = self.shape();
        self.read_whole(verb, how)
            .then(move |reply| Ok(Data::join(&reply.into_parts()).into_array(shape)))
    }

    #[track_caller]
    fn read_whole(&self, verb: Verb, how: fn(Parts<Ask>) -> TableRequest) -> Ticket {
        let asks = || {
            split::every_shard(&self.spec, |rows| Ask {
                query: Query::Whole,
                answer_size: rows.len() * self.spec.row_size(),
                // The shard only shares its values.
                work: 0,
            })
        };
        let signature = self.signature(verb, Some(self.shape()));
        self.worker.start(signature, || Request::Table(self.index, how(asks())))
    }
}
