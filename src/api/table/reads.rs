//! The calls that fetch a table's values.

use std::sync::Arc;

use ndarray::{ArcArray2, Array2};

use super::handle::{Table, check_room, check_shape};
use crate::api::call::{Call, Ticket};
use crate::error::Result;
use crate::kernels::memory;
use crate::number::Number;
use crate::payload::{Data, Lend};
use crate::protocol::{Answers, Changes, Operation, Query, RowIds, Signature, Verb};

/// Reads. Under `Bsp` and `Ssp` they wait for the other workers' clocks.
impl<E: Number> Table<E> {
    /// A snapshot of the whole table. With one shard it shares the table's memory until either
    /// changes; drop it before the next add to spare the table a copy.
    #[track_caller]
    pub fn get(&self) -> Call<'static, ArcArray2<E>> {
        let signature = self.signature(Verb::Get, Some(self.shape()));
        self.as_snapshot(self.read(signature, Ok(()), || Query::Whole))
    }

    /// For monitoring: the values as they are now.
    ///
    /// It waits for nobody, takes no simulated time and overtakes this worker's own adds, so its
    /// result may differ from run to run.
    #[track_caller]
    pub fn peek(&self) -> Call<'static, ArcArray2<E>> {
        let signature = self.signature(Verb::Peek, Some(self.shape()));
        self.as_snapshot(self.worker.start(signature, || Operation::Peek { table: self.index }))
    }

    /// Copies the whole table into `out`, so that a loop need not allocate each time.
    ///
    /// # Errors
    /// `InvalidInput` if `out` does not have the table's shape.
    #[track_caller]
    pub fn get_into<'a>(&self, out: &'a mut Array2<E>) -> Call<'a, ()> {
        let signature = self.signature(Verb::GetInto, Some(out.dim()));
        let checked = check_shape("the array", out.dim(), self.shape(), "the table's");
        self.read(signature, checked, || Query::Whole).then_fill(|parts: Answers| {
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
        self.read_rows(Verb::GetRows, rows)
    }

    /// Multiverso's sparse get. It leaves `copy` equal to what [`get`](Self::get) would give, and moves
    /// only the rows that adds have named since this worker's last `refresh` of the table: all of them
    /// the first time. It returns how many moved. Leave `copy` alone in between.
    ///
    /// In a replay it gives the same `copy` and count as before. After any other restart, and after
    /// a load that restores the table, all rows move. A table that nobody refreshes pays nothing for it.
    ///
    /// ```
    /// use trainyard::{Cluster, ndarray::{Array2, array}};
    ///
    /// Cluster::simulated(1).run(async |w| {
    ///     let (table, mut copy) = (w.table("t", (1000, 1)).open().await?, Array2::zeros((1000, 1)));
    ///     assert_eq!(table.refresh(&mut copy).await?, 1000);
    ///     table.add_rows(&[7], array![[5u8]]).await?;
    ///     assert_eq!((table.refresh(&mut copy).await?, copy[[7, 0]]), (1, 5));
    ///     Ok(())
    /// })?;
    /// # trainyard::Result::<()>::Ok(())
    /// ```
    ///
    /// # Errors
    /// `InvalidInput` if `copy` does not have the table's shape.
    #[track_caller]
    pub fn refresh<'a>(&self, copy: &'a mut Array2<E>) -> Call<'a, usize> {
        let signature = self.signature(Verb::Refresh, Some(copy.dim()));
        let checked = check_shape("the copy", copy.dim(), self.shape(), "the table's");
        let row_size = self.spec.row_size();
        let read = self.read(signature, checked, || Query::Changed { has_earlier: false });
        read.then_fill(move |changes: Arc<Changes>| {
            if !copy.is_standard_layout() {
                *copy = copy.as_standard_layout().into_owned();
            }
            let cells = copy.as_slice_mut().expect("it is in standard layout");
            changes.write_to(bytemuck::cast_slice_mut(cells), row_size);
            Ok(changes.moved)
        })
    }

    #[track_caller]
    pub(super) fn read_rows(&self, verb: Verb, rows: &[usize]) -> Call<'static, Array2<E>> {
        let shape = (rows.len(), self.spec.columns);
        let signature = self.signature(verb, Some(shape));
        let checked = self.check_rows(rows).and_then(|()| check_room::<E>("the result", shape));
        // The worker has joined the shards' answers into one.
        let read = self.read(signature, checked, || Query::Rows(RowIds::from_slice(rows)));
        read.then(move |mut all: Answers| {
            Ok(Array2::from_shape_vec(shape, all.remove(0).into_vec())?)
        })
    }

    fn as_snapshot(&self, read: Ticket) -> Call<'static, ArcArray2<E>> {
        let shape = self.shape();
        read.then(move |answers: Answers| Ok(Data::join(&answers).into_array(shape)))
    }

    pub(super) fn read(
        &self,
        call: Signature,
        checked: Result<()>,
        query: impl FnOnce() -> Query,
    ) -> Ticket {
        self.worker
            .start_if(call, checked, |()| Operation::Read { table: self.index, query: query() })
    }
}
