//! The reads that run a kernel in the shards, so that only the answer travels.

use ndarray::{Array1, Axis};

use super::handle::{Table, check_room};
use crate::api::call::Call;
use crate::error::{Error, Result};
use crate::kernels::{Aggregate, Partial, check_axis, check_indices};
use crate::number::{Float, Number};
use crate::payload::{Data, Form, value};
use crate::protocol::{Aggregation, Answers, Query, Signature, Verb};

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
        let query = || Query::Aggregate(Aggregation::new::<E, A>(None));
        self.read(signature, Ok(()), query).then(|answers| merged::<E, A>(answers)?.finish())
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
        let query = || Query::Aggregate(Aggregation::new::<E, A>(Some(axis)));
        self.read(signature, checked, query).then(move |answers| {
            if axis == Axis(0) {
                return merged::<E, A>(answers)?.finish_array();
            }
            let mut results = Vec::new();
            for partial in partials::<E, A>(answers) {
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
        let checked = check_indices(self.spec.rows, columns);
        self.read(signature, checked, || Query::Select(columns.to_vec()))
            .then(|answers: Answers| Ok(Data::join(&answers).into_vec().into()))
    }

    #[track_caller]
    fn kernel_signature(&self, verb: Verb, how: String) -> Signature {
        Signature { form: Form::Value(how.into()), ..self.signature(verb, None) }
    }
}

fn partials<E, A: Aggregate<E>>(answers: Answers) -> impl Iterator<Item = Result<Partial<E, A>>> {
    answers.into_iter().map(|part| value::decode(&part).map_err(Error::other))
}

fn merged<E, A: Aggregate<E>>(answers: Answers) -> Result<Partial<E, A>> {
    let mut all = Partial::default();
    for partial in partials(answers) {
        all.merge(&partial?)?;
    }
    Ok(all)
}
