//! The collectives that return something new: parts and shares.

use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::call::Call;
use super::handle::Worker;
use crate::error::{Error, ErrorKind, Result};
use crate::number::{Number, Op};
use crate::payload::{Bundle, Data, Form, Gathered, Pack, Packet, Payload, Value};
use crate::protocol::{Contribution, Detail, Verb};
use crate::settings::check_rank;

/// Collectives that return something new: parts and shares.
impl Worker {
    /// Every worker's `part`, in rank order. Parts may differ in length.
    ///
    /// ```
    /// trainyard::Cluster::simulated(3).run(async |w| {
    ///     let parts = w.allgather(vec![7u8; w.rank()]).await?;
    ///     assert_eq!(*parts, [vec![], vec![7], vec![7, 7]]);
    ///     Ok(())
    /// })?;
    /// # trainyard::Result::<()>::Ok(())
    /// ```
    ///
    /// # Errors
    /// `InvalidInput` if a [`Value`](crate::Value) does not serialise.
    #[track_caller]
    pub fn allgather<P: Payload>(&self, part: P) -> Call<'static, Arc<[P]>> {
        let signature = self.signature(Verb::Allgather, Detail::None, P::packet_form());
        let ticket = self.meet(signature, part.into_packet(), Contribution::Part);
        ticket.then(|all: Arc<Gathered>| all.unpack().map_err(unreadable))
    }

    /// Reduces the workers' serde values with a function of your own, in rank order:
    /// `combine(combine(v0, v1), v2)` and so on.
    ///
    /// Every worker gets all values and folds them itself, so this costs as much as an
    /// [`allgather`](Self::allgather), and `combine` must do the same on all workers.
    ///
    /// ```
    /// trainyard::Cluster::simulated(3).run(async |w| {
    ///     let own = ([0.5, 0.1, 0.3][w.rank()], format!("model {}", w.rank()));
    ///     let best = w.allreduce_by(own, |a, b| if b.0 < a.0 { b } else { a }).await?;
    ///     assert_eq!(best.1, "model 1");
    ///     Ok(())
    /// })?;
    /// # trainyard::Result::<()>::Ok(())
    /// ```
    ///
    /// # Errors
    /// `InvalidInput` if the value does not serialise.
    #[track_caller]
    pub fn allreduce_by<'a, T: Serialize + DeserializeOwned>(
        &self,
        value: T,
        combine: impl Fn(T, T) -> T + 'a,
    ) -> Call<'a, T> {
        let signature = self.signature(Verb::AllreduceBy, Detail::None, Form::value::<T>());
        let ticket = self.meet(signature, Value(value).into_packet(), Contribution::Part);
        ticket.then(move |all: Arc<Gathered>| {
            let read = |part: &Packet| Value::from_packet(part.clone()).map_err(unreadable);
            let mut values = all.parts.iter().map(|part| read(part).map(|Value(value)| value));
            let first = values.next().expect("a world has a member")?;
            values.try_fold(first, |folded, value| Ok(combine(folded, value?)))
        })
    }

    /// Reduces the workers' vectors as [`allreduce`](Self::allreduce) does, and returns this
    /// worker's [`share`](Self::share) of the result.
    ///
    /// # Errors
    /// As for `allreduce`.
    #[track_caller]
    pub fn reduce_scatter<E: Number>(&self, whole: Vec<E>, op: Op) -> Call<'static, Vec<E>> {
        self.reduce_shared(whole, op, None).map_value(|own| Data::from_array(own).into_vec())
    }

    /// Sends `parts[r]` to rank r, and returns what each rank sent to this one. Parts may differ in
    /// length.
    ///
    /// # Errors
    /// `InvalidInput` unless there is a part for each worker, and each serialises.
    #[track_caller]
    pub fn alltoall<P: Payload>(&self, parts: Vec<P>) -> Call<'static, Vec<P>> {
        let signature = self.signature(Verb::Alltoall, Detail::None, P::packet_form());
        let ticket = self.meet(signature, self.pack(parts), Contribution::Parts);
        ticket.then(|own: Bundle| unpack(own.into_packets()))
    }

    /// Every worker's `part` in rank order at the `root`, and nothing elsewhere. Parts may differ in
    /// length.
    ///
    /// # Errors
    /// `InvalidInput` if there is no rank `root`, or a [`Value`](crate::Value) does not serialise.
    #[track_caller]
    pub fn gather<P: Payload>(&self, part: P, root: usize) -> Call<'static, Vec<P>> {
        let signature = self.signature(Verb::Gather, Detail::Root(root), P::packet_form());
        let part = check_rank(root, self.world_size()).and_then(|()| part.into_packet());
        let ticket = self.meet(signature, part, Contribution::Part);
        ticket.then(|all: Arc<Gathered>| unpack(all.into_parts().into_iter()))
    }

    /// This worker's part of the `root`'s. The root gives one for each worker, and the others none.
    ///
    /// ```
    /// let run = trainyard::Cluster::simulated(3).run(async |w| {
    ///     let parts = if w.rank() == 0 { vec![5, 6, 7] } else { Vec::new() };
    ///     let own = w.scatter(parts, 0).await?;
    ///     w.gather(10 * own, 2).await
    /// })?;
    /// assert_eq!(run.outputs(), [vec![], vec![], vec![50, 60, 70]]);
    /// # trainyard::Result::<()>::Ok(())
    /// ```
    ///
    /// # Errors
    /// `InvalidInput` for any other number of parts, and as for `gather`.
    #[track_caller]
    pub fn scatter<P: Payload>(&self, parts: Vec<P>, root: usize) -> Call<'static, P> {
        let signature = self.signature(Verb::Scatter, Detail::Root(root), P::packet_form());
        let bundle = check_rank(root, self.world_size()).and_then(|()| match parts.len() {
            _ if self.rank() == root => self.pack(parts),
            0 => Ok(Bundle::default()),
            found => Err(format!("only the root, rank {root}, gives parts; found {found}")),
        });
        let ticket = self.meet(signature, bundle, Contribution::Parts);
        ticket.then(|own: Bundle| Ok(unpack(own.into_packets())?.remove(0)))
    }

    /// `parts` must have one for each worker.
    fn pack<P: Payload>(&self, parts: Vec<P>) -> Result<Bundle, String> {
        match (parts.len(), self.world_size()) {
            (found, workers) if found == workers => parts.into_iter().map(P::into_packet).collect(),
            (found, workers) => {
                Err(format!("expected a part for each of {workers} workers, found {found}"))
            }
        }
    }
}

fn unpack<P: Payload>(parts: impl Iterator<Item = Packet>) -> Result<Vec<P>> {
    parts.map(|part| part.unpack().map_err(unreadable)).collect()
}

fn unreadable(why: String) -> Error {
    Error::new(ErrorKind::Mismatch, format!("a part {why}"))
}
