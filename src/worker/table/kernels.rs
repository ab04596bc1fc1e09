//! The reads that run a kernel in the shards, so that only the answer travels.

use ndarray::{Array1, Axis};

use super::{Table, check_room, split};
use crate::error::{Error, Result};
use crate::kernels::{Aggregate, Partial, check_axis, check_indices};
use crate::number::{Float, Number};
use crate::payload::{Data, Form, value};
use crate::protocol::{Aggregation, Query, Reply, Signature, Verb};
use crate::worker::Call;
use crate::worker::call::Ticket;
use crate::worker::link::{Ask, Request, TableRequest};

/// Kernels. Each is a read that runs its namesake in [`kernels`](crate::kernels) inside the shards,
/// so that only the answer travels. The last bits of a float aggregate depend on the number of
/// shards.
impl<E: Number> Table<E> {
    /// Aggregates all cells.
    ///
    /// ```
    /// use trainyard::{Cluster, kernels::SumSquares, ndarray::array};
    ///
    /// Cluster::simulated(1).run(async |w| {
    ///     let table = w.table("w", (2, 1)).init(array![[3.0f32], [4.0]]).shards(2).open().await?;
    ///     assert_eq!(table.aggregate(SumSquares).await?.sqrt(), 5.0);
    ///     Ok(())
    /// })?;
    /// # trainyard::Result::<()>::Ok(())
    /// ```
    ///
    /// # Errors
    /// `Overflow` if an integer total does not fit the output. `InvalidInput` if the table has no
    /// cells and the [`Aggregate`] has no result for that.
    #[track_caller]
    pub fn aggregate<A: Aggregate<E>>(&self, how: A) -> Call<'static, A::Output> {
        let signature = self.kernel_signature(Verb::Aggregate, format!("{how:?}"));
        self.start_aggregate::<A>(signature, None).then(|reply| merged::<E, A>(reply)?.finish())
    }

    /// Aggregates each column (`Axis(0)`) or each row (`Axis(1)`).
    ///
    /// # Errors
    /// As for [`aggregate`](Self::aggregate). `InvalidInput` for another axis, and `Limit` if the
    /// result cannot be allocated.
    #[track_caller]
    pub fn aggregate_axis<A: Aggregate<E>>(
        &self,
        axis: Axis,
        how: A,
    ) -> Call<'static, Array1<A::Output>> {
        let signature =
            self.kernel_signature(Verb::AggregateAxis, format!("{how:?} along {axis:?}"));
        let (rows, columns) = self.shape();
        let results = if axis == Axis(0) { (1, columns) } else { (rows, 1) };
        let checked = check_axis(axis, &[rows, columns])
            .and_then(|()| check_room::<A::Output>("the result", results));
        if let Err(error) = checked {
            return self.worker.refuse(signature, error);
        }
        self.start_aggregate::<A>(signature, Some(axis)).then(move |reply| {
            if axis == Axis(0) {
                return merged::<E, A>(reply)?.finish_array();
            }
            let mut results = Vec::new();
            for partial in partials::<E, A>(reply) {
                results.extend::<Array1<_>>(partial?.finish_array()?);
            }
            Ok(results.into())
        })
    }

    /// One scalar from each row: that in column `columns[r]` of row r.
    /// [`MASKED`](crate::kernels::MASKED) gives 0, and any other index past the width NaN.
    ///
    /// # Errors
    /// `InvalidInput` unless there is one index for each row.
    #[track_caller]
    pub fn select_per_row(&self, columns: &[u32]) -> Call<'static, Array1<E>>
    where
        E: Float,
    {
        let signature = self.signature(Verb::SelectPerRow, None);
        if let Err(error) = check_indices(self.spec.rows, columns) {
            return self.worker.refuse(signature, error);
        }
        let asks = || {
            split::every_shard(&self.spec, |rows| Ask {
                answer_size: rows.len() * size_of::<E>(),
                work: rows.len() * self.spec.row_size().min(64),
                query: Query::Select(columns[rows].to_vec()),
            })
        };
        let ticket =
            self.worker.start(signature, || Request::Table(self.index, TableRequest::Read(asks())));
        ticket.then(|reply| Ok(Data::join(&reply.into_parts()).into_vec().into()))
    }

    #[track_caller]
    fn kernel_signature(&self, verb: Verb, how: String) -> Signature {
        Signature { form: Form::Value(how.into()), ..self.signature(verb, None) }
    }

    fn start_aggregate<A: Aggregate<E>>(&self, signature: Signature, axis: Option<Axis>) -> Ticket {
        let asks = || {
            split::every_shard(&self.spec, |rows| {
                let results = axis.map_or(1, |axis| [self.spec.columns, rows.len()][axis.index()]);
                Ask {
                    query: Query::Aggregate(Aggregation::new::<E, A>(axis)),
                    answer_size: results.saturating_mul(size_of::<A::Output>()),
                    work: rows.len() * self.spec.row_size(),
                }
            })
        };
        self.worker.start(signature, || Request::Table(self.index, TableRequest::Read(asks())))
    }
}

fn partials<E, A: Aggregate<E>>(reply: Reply) -> impl Iterator<Item = Result<Partial<E, A>>> {
    reply.into_parts().into_iter().map(|part| value::decode(&part).map_err(Error::other))
}

fn merged<E, A: Aggregate<E>>(reply: Reply) -> Result<Partial<E, A>> {
    let mut all = Partial::default();
    partials(reply).try_for_each(|partial| all.merge(&partial?))?;
    Ok(all)
}
