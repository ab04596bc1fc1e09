//! The collectives that work on a buffer in place.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::link::Request;
use super::{Call, Worker};
use crate::error::{Error, ErrorKind};
use crate::number::{Element, Op};
use crate::payload::{Buffer, Form, value};
use crate::protocol::{Detail, Part, Signature, Verb};
use crate::settings::check_rank;

/// Collectives. Each is a meeting of all workers, matched by order. Workers that disagree on its
/// kind, op, type, shape or root end the run with a [`Mismatch`](ErrorKind::Mismatch).
impl Worker {
    /// Waits until all workers have come, and all that they sent before has arrived.
    #[track_caller]
    pub fn barrier(&self) -> Call<'static, ()> {
        let signature = Signature::new(Verb::Barrier, Detail::None, Form::Nothing);
        self.start(signature, || Request::Meet(Part::Nothing)).done()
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
        let form = Form::Cells(B::Cell::DTYPE, extent.clone());
        let signature = Signature::new(Verb::Allreduce, Detail::Op(op), form);
        if let Err(why) = op.check(B::Cell::DTYPE) {
            return self.refuse(signature, Error::invalid(why));
        }
        self.start(signature, || Request::Meet(Part::Data(buffer.lend()))).then_fill(move |reply| {
            buffer.take_back(reply.into_data(), &extent);
            Ok(())
        })
    }

    /// [`allreduce`](Self::allreduce) for a buffer that must not stay borrowed, such as a bucket of
    /// gradients that travels while the next is computed.
    ///
    /// # Errors
    /// As for `allreduce`.
    #[track_caller]
    pub fn allreduce_owned<B: Buffer + 'static>(&self, mut buffer: B, op: Op) -> Call<'static, B> {
        let extent = buffer.extent();
        let form = Form::Cells(B::Cell::DTYPE, extent.clone());
        let signature = Signature::new(Verb::Allreduce, Detail::Op(op), form);
        if let Err(why) = op.check(B::Cell::DTYPE) {
            return self.refuse(signature, Error::invalid(why));
        }
        self.start(signature, || Request::Meet(Part::Data(buffer.lend()))).then(move |reply| {
            buffer.take_back(reply.into_data(), &extent);
            Ok(buffer)
        })
    }

    /// Replaces every worker's `buffer` with that of `root`.
    ///
    /// A `Vec` takes the root's length. Any other buffer must have the root's shape.
    ///
    /// # Errors
    /// `InvalidInput` if there is no rank `root`.
    #[track_caller]
    pub fn broadcast<'a, B: Buffer + ?Sized>(
        &self,
        buffer: &'a mut B,
        root: usize,
    ) -> Call<'a, ()> {
        let (dtype, extent) = (B::Cell::DTYPE, buffer.extent());
        let form =
            if B::RESIZES { Form::Vector(dtype) } else { Form::Cells(dtype, extent.clone()) };
        let signature = Signature::new(Verb::Broadcast, Detail::Root(root), form);
        if let Err(why) = check_rank(root, self.world_size()) {
            return self.refuse(signature, Error::invalid(why));
        }
        self.start(signature, || Request::Meet(Part::Data(buffer.lend()))).then_fill(move |reply| {
            buffer.take_back(reply.into_data(), &extent);
            Ok(())
        })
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
            Signature::new(Verb::BroadcastValue, Detail::Root(root), Form::value::<V>());
        let part = check_rank(root, self.world_size()).and_then(|()| {
            if self.rank() == root {
                value::encode(value).map(Part::Data)
            } else {
                Ok(Part::Nothing)
            }
        });
        match part {
            Err(why) => self.refuse(signature, Error::invalid(why)),
            Ok(part) => self.start(signature, || Request::Meet(part)).then_fill(|reply| {
                let unreadable =
                    |why| Error::new(ErrorKind::Mismatch, format!("the root's value {why}"));
                *value = value::decode(&reply.into_data()).map_err(unreadable)?;
                Ok(())
            }),
        }
    }
}
