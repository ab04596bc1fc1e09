//! The collectives that work on a buffer in place.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::call::{Call, Ticket};
use super::handle::Worker;
use crate::error::{Error, ErrorKind};
use crate::kernels::memory;
use crate::number::{Element, Number, Op};
use crate::payload::{Buffer, Data, Form, Shape, value};
use crate::protocol::{Contribution, Detail, Operation, Verb};
use crate::settings::check_rank;

/// Collectives. Each is a meeting of all workers, matched by order. Workers that disagree on its
/// kind, op, type, shape or root end the run with a [`Mismatch`](ErrorKind::Mismatch).
impl Worker {
    /// Waits until all workers have come, and all that they sent before has arrived.
    #[track_caller]
    pub fn barrier(&self) -> Call<'static, ()> {
        let signature = self.signature(Verb::Barrier, Detail::None, Form::Nothing);
        self.meet(signature, Ok(()), |()| Contribution::Nothing).done()
    }

    /// Replaces every worker's `buffer` with the element-wise reduction of all, in rank order.
    ///
    /// ```
    /// # use trainyard::{Cluster, Op};
    /// Cluster::simulated(3).run(async |w| {
    ///     let mut gradient = vec![w.rank() as f32; 2];
    ///     w.allreduce(&mut gradient, Op::Mean).await?;
    ///     assert_eq!(gradient, [1.0, 1.0]);
    ///     Ok(())
    /// })?;
    /// # trainyard::Result::<()>::Ok(())
    /// ```
    ///
    /// # Errors
    /// `InvalidInput` for `Mean` on integers, or a bit operation on floats.
    #[track_caller]
    pub fn allreduce<'a, B: Buffer + ?Sized>(&self, buffer: &'a mut B, op: Op) -> Call<'a, ()> {
        let extent = buffer.extent();
        self.start_allreduce(buffer, &extent, op).fill(buffer, extent)
    }

    /// [`allreduce`](Self::allreduce) for a buffer that must not stay borrowed, such as a bucket of
    /// gradients that travels while the next is computed.
    ///
    /// # Errors
    /// As for `allreduce`.
    #[track_caller]
    pub fn allreduce_owned<B: Buffer + 'static>(&self, mut buffer: B, op: Op) -> Call<'static, B> {
        let extent = buffer.extent();
        self.start_allreduce(&mut buffer, &extent, op).then(move |data: Data| {
            buffer.take_back(data, &extent);
            Ok(buffer)
        })
    }

    /// One collective for a model's many tensors, with the bits of one [`allreduce`](Self::allreduce)
    /// for each. Workers must agree on their number and their lengths. They are copied into one buffer,
    /// and back.
    ///
    /// ```
    /// # use trainyard::{Cluster, Op};
    /// Cluster::simulated(2).run(async |w| {
    ///     let mut layers = vec![vec![1.0f32; 3], vec![2.0; 1]];
    ///     w.allreduce_each(layers.iter_mut().map(Vec::as_mut_slice), Op::Sum).await?;
    ///     assert_eq!(layers, [vec![2.0; 3], vec![4.0]]);
    ///     Ok(())
    /// })?;
    /// # trainyard::Result::<()>::Ok(())
    /// ```
    ///
    /// # Errors
    /// As for `allreduce`.
    #[track_caller]
    pub fn allreduce_each<'a, E: Number>(
        &self,
        buffers: impl IntoIterator<Item = &'a mut [E]>,
        op: Op,
    ) -> Call<'a, ()> {
        let buffers = Vec::from_iter(buffers);
        let form = Form::Slices(E::DTYPE, buffers.iter().map(|buffer| buffer.len()).collect());
        let signature = self.signature(Verb::AllreduceEach, Detail::Op(op), form);
        let joined = |()| {
            let parts = Vec::from_iter(buffers.iter().map(|buffer| &**buffer));
            Contribution::Buffer(Data::from_vec(memory::joined(&parts)))
        };
        self.meet(signature, op.check(E::DTYPE), joined).then_fill(move |data: Data| {
            let mut rest = data.cells::<E>();
            for buffer in buffers {
                let (own, later) = rest.split_at(buffer.len());
                memory::join_into(buffer, &[own]);
                rest = later;
            }
            Ok(())
        })
    }

    #[track_caller]
    fn start_allreduce<B: Buffer + ?Sized>(
        &self,
        buffer: &mut B,
        extent: &[usize],
        op: Op,
    ) -> Ticket {
        let form = Form::Cells(B::Cell::DTYPE, Shape::from_slice(extent));
        let signature = self.signature_on(buffer, Verb::Allreduce, Detail::Op(op), form);
        self.meet(signature, op.check(B::Cell::DTYPE), |()| Contribution::Buffer(buffer.lend()))
    }

    /// [`allreduce`](Self::allreduce) of what `prepare` puts in the buffer. When a replay after a
    /// crash already has the result, `prepare` is skipped. So it should only fill the buffer, and
    /// make no calls. It may resize a `Vec`, but must keep an array's shape.
    ///
    /// # Errors
    /// As for `allreduce`.
    #[track_caller]
    pub fn allreduce_with<'a, B: Buffer + ?Sized>(
        &self,
        buffer: &'a mut B,
        op: Op,
        prepare: impl FnOnce(&mut B),
    ) -> Call<'a, ()> {
        let mut extent = buffer.extent();
        let signature =
            self.signature_on(buffer, Verb::Allreduce, Detail::Op(op), open_form(buffer));
        if op.check(B::Cell::DTYPE).is_err() {
            return self.allreduce(buffer, op);
        }
        let call = self.shared.start_preparing(self.restarts(), signature, || {
            prepare(buffer);
            extent = buffer.extent();
            let own = Contribution::Buffer(buffer.lend());
            (Operation::Collective(&self.member, own), Form::Cells(B::Cell::DTYPE, extent.clone()))
        });
        self.ticket(call).then_fill(move |data: Data| {
            if !B::RESIZES && data.len() != extent.iter().product::<usize>() {
                let why = "prepare changed the array's shape, so a replay cannot skip it; \
                           give it that shape first";
                return Err(Error::new(ErrorKind::Mismatch, why));
            }
            buffer.take_back(data, &extent);
            Ok(())
        })
    }

    /// Replaces the `root`'s buffer with what [`allreduce`](Self::allreduce) would give. The others
    /// keep theirs.
    ///
    /// # Errors
    /// As for `allreduce`, and `InvalidInput` if there is no rank `root`.
    #[track_caller]
    pub fn reduce<'a, B: Buffer + ?Sized>(
        &self,
        buffer: &'a mut B,
        op: Op,
        root: usize,
    ) -> Call<'a, ()> {
        let extent = buffer.extent();
        let form = Form::Cells(B::Cell::DTYPE, extent.clone());
        let signature = self.signature_on(buffer, Verb::Reduce, Detail::OpAndRoot(op, root), form);
        let checked = check_rank(root, self.world_size()).and(op.check(B::Cell::DTYPE));
        if self.rank() != root {
            let copy = |()| Contribution::Buffer(buffer.copy_out());
            return self.meet(signature, checked, copy).done();
        }
        self.meet(signature, checked, |()| Contribution::Buffer(buffer.lend())).fill(buffer, extent)
    }

    /// Ends the run as `Diverged`, naming the ranks and the first element, unless all workers hold
    /// the same bits in `buffer`. All NaNs count as one value.
    #[track_caller]
    pub fn ensure_same<B: Buffer + ?Sized>(&self, name: &str, buffer: &B) -> Call<'static, ()> {
        let form = Form::Cells(B::Cell::DTYPE, buffer.extent());
        let signature = self.signature(Verb::EnsureSame, Detail::Name(name.into()), form);
        self.meet(signature, Ok(()), |()| Contribution::Buffer(buffer.copy_out())).done()
    }

    /// Replaces every worker's `buffer` with that of `root`.
    ///
    /// A `Vec` takes the root's length. Any other buffer must have the root's shape.
    ///
    /// ```
    /// trainyard::Cluster::simulated(3).run(async |w| {
    ///     let mut order = if w.rank() == 0 { vec![2u32, 0, 1] } else { Vec::new() };
    ///     w.broadcast(&mut order, 0).await?;
    ///     assert_eq!(order, [2, 0, 1]);
    ///     Ok(())
    /// })?;
    /// # trainyard::Result::<()>::Ok(())
    /// ```
    ///
    /// # Errors
    /// `InvalidInput` if there is no rank `root`.
    #[track_caller]
    pub fn broadcast<'a, B: Buffer + ?Sized>(
        &self,
        buffer: &'a mut B,
        root: usize,
    ) -> Call<'a, ()> {
        let extent = buffer.extent();
        let signature =
            self.signature_on(buffer, Verb::Broadcast, Detail::Root(root), open_form(buffer));
        let checked = check_rank(root, self.world_size());
        self.meet(signature, checked, |()| Contribution::Buffer(buffer.lend())).fill(buffer, extent)
    }

    /// Replaces every worker's `value` with that of `root`, through serde.
    ///
    /// # Errors
    /// `InvalidInput` if there is no rank `root`, or the root's value does not serialise.
    #[track_caller]
    pub fn broadcast_value<'a, V: Serialize + DeserializeOwned>(
        &self,
        value: &'a mut V,
        root: usize,
    ) -> Call<'a, ()> {
        let signature =
            self.signature_on(value, Verb::BroadcastValue, Detail::Root(root), Form::value::<V>());
        let part = check_rank(root, self.world_size()).and_then(|()| {
            if self.rank() == root { value::encode(value).map(Some) } else { Ok(None) }
        });
        let own = |part: Option<Data>| part.map_or(Contribution::Nothing, Contribution::Buffer);
        self.meet(signature, part, own).then_fill(|data: Data| {
            let unreadable =
                |why| Error::new(ErrorKind::Mismatch, format!("the root's value {why}"));
            *value = value::decode(&data).map_err(unreadable)?;
            Ok(())
        })
    }
}

impl Ticket {
    /// The call whose reply goes back into the `buffer` that was lent.
    #[inline]
    fn fill<B: Buffer + ?Sized>(self, buffer: &mut B, extent: Shape) -> Call<'_, ()> {
        self.then_fill(move |data: Data| {
            buffer.take_back(data, &extent);
            Ok(())
        })
    }
}

/// The form of a buffer whose length, if it is a `Vec`, is still open.
fn open_form<B: Buffer + ?Sized>(buffer: &B) -> Form {
    if B::RESIZES {
        Form::Vector(B::Cell::DTYPE)
    } else {
        Form::Cells(B::Cell::DTYPE, buffer.extent())
    }
}
