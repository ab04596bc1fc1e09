//! The collectives that return something new: parts, shares and worlds.

use std::sync::Arc;

use super::call::Call;
use super::handle::Worker;
use crate::error::{Error, ErrorKind};
use crate::number::{Number, Op};
use crate::payload::{Bundle, Data, Form, Gathered, Payload, Shape};
use crate::protocol::{Collective, Detail, Verb};

/// Collectives that return something new: parts, shares and worlds.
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
        match part.into_packet() {
            Err(why) => self.refuse(signature, Error::invalid(why)),
            Ok(packet) => self
                .meet(signature, || Collective::Allgather(packet))
                .then(|gathered: Arc<Gathered>| gathered.unpack().map_err(unreadable)),
        }
    }

    /// Reduces the workers' vectors as [`allreduce`](Self::allreduce) does, and returns this
    /// worker's [`share`](Self::share) of the result.
    ///
    /// # Errors
    /// As for `allreduce`.
    #[track_caller]
    pub fn reduce_scatter<E: Number>(&self, whole: Vec<E>, op: Op) -> Call<'static, Vec<E>> {
        let form = Form::Cells(E::DTYPE, Shape::from_slice(&[whole.len()]));
        let signature = self.signature(Verb::ReduceScatter, Detail::Op(op), form);
        if let Err(why) = op.check(E::DTYPE) {
            return self.refuse(signature, Error::invalid(why));
        }
        self.meet(signature, || Collective::ReduceScatter(op, Data::from_vec(whole)))
            .then(|own: Data| Ok(own.into_vec()))
    }

    /// Sends `parts[r]` to rank r, and returns what each rank sent to this one. Parts may differ in
    /// length.
    ///
    /// # Errors
    /// `InvalidInput` unless there is a part for each worker, and each serialises.
    #[track_caller]
    pub fn alltoall<P: Payload>(&self, parts: Vec<P>) -> Call<'static, Vec<P>> {
        let signature = self.signature(Verb::Alltoall, Detail::None, P::packet_form());
        let packets = match (parts.len(), self.world_size()) {
            (found, workers) if found == workers => parts.into_iter().map(P::into_packet).collect(),
            (found, workers) => {
                Err(format!("expected a part for each of {workers} workers, found {found}"))
            }
        };
        match packets {
            Err(why) => self.refuse(signature, Error::invalid(why)),
            Ok(packets) => {
                self.meet(signature, || Collective::Alltoall(packets)).then(|bundle: Bundle| {
                    let mut parts = Vec::with_capacity(bundle.sizes().count());
                    for packet in bundle.into_packets() {
                        parts.push(packet.unpack().map_err(unreadable)?);
                    }
                    Ok(parts)
                })
            }
        }
    }

    /// The workers that gave the same `color`, in their present order, as a world of their own.
    ///
    /// Its collectives, messages and tables are separate from all others. It has no checkpoints.
    ///
    /// ```
    /// use trainyard::{Cluster, Op};
    ///
    /// let run = Cluster::simulated(4).run(async |w| {
    ///     let pair = w.split(w.rank() / 2).await?;
    ///     pair.allreduce_owned(w.rank(), Op::Sum).await
    /// })?;
    /// assert_eq!(run.outputs(), [1, 1, 5, 5]);
    /// # trainyard::Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn split(&self, color: usize) -> Call<'static, Worker> {
        let (signature, parent) =
            (self.signature(Verb::Split, Detail::None, Form::Nothing), self.clone());
        self.meet(signature, || Collective::Split { color, split: 0 })
            .then(|member| Ok(parent.within(member)))
    }
}

fn unreadable(why: String) -> Error {
    Error::new(ErrorKind::Mismatch, format!("a part {why}"))
}
