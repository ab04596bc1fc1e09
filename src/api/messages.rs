//! Messages from one worker to another.

use std::time::Duration;

use super::call::{Call, Ticket};
use super::handle::Worker;
use crate::error::{Error, ErrorKind, Result};
use crate::payload::Payload;
use crate::protocol::{Detail, Filter, Operation, PeerMessage, Receive, Signature, Verb};
use crate::settings::{check_rank, nanos};

/// Messages. Those with one sender, receiver and tag keep their order. Receiving one as another
/// type than it was sent ends the run with a [`Mismatch`](ErrorKind::Mismatch), and those never
/// received are a warning when the run ends.
impl Worker {
    /// Sends `data`, also to this worker itself, and returns once it is on its way.
    ///
    /// It waits only while over 1,024 messages to that worker, or 64 MiB, have yet to arrive. With
    /// [`synchronous_sends`](crate::Cluster::synchronous_sends), it waits for the receive.
    ///
    /// ```
    /// let run = trainyard::Cluster::simulated(3).run(async |w| {
    ///     w.send((w.rank() + 1) % 3, 0, w.rank()).await?;
    ///     w.recv::<usize>((w.rank() + 2) % 3, 0).await
    /// })?;
    /// assert_eq!(run.outputs(), [2, 0, 1]);
    /// # trainyard::Result::<()>::Ok(())
    /// ```
    ///
    /// # Errors
    /// `InvalidInput` if there is no rank `to`, or a [`Value`](crate::Value) does not serialise.
    #[track_caller]
    pub fn send<P: Payload>(&self, to: usize, tag: u32, data: P) -> Call<'static, ()> {
        let signature = self.signature(Verb::Send, Detail::To(to, tag), P::packet_form());
        let packet = check_rank(to, self.world_size()).and_then(|()| data.into_packet());
        let (world, from) = (&self.member.world, self.rank());
        let (site, labels) = (signature.site.clone(), signature.labels.clone());
        let send = |packet| {
            let message =
                Box::new(PeerMessage { world: world.id, from, tag, packet, site, labels });
            Operation::Send { to: world.member(to), generation: world.generation, message }
        };
        self.start_if(signature, packet.map_err(Error::invalid), send).done()
    }

    /// The next message from `from` with this tag.
    ///
    /// # Errors
    /// `InvalidInput` if there is no rank `from`.
    #[track_caller]
    pub fn recv<P: Payload>(&self, from: usize, tag: u32) -> Call<'static, P> {
        let signature = self.signature(Verb::Recv, Detail::From(Some(from), tag), P::packet_form());
        self.receive(signature, Some(from), tag, None)
            .then(|message| Ok(unpack(message)?.expect(NO_DEADLINE).1))
    }

    /// The first message with this tag, and its sender.
    #[track_caller]
    pub fn recv_any<P: Payload>(&self, tag: u32) -> Call<'static, (usize, P)> {
        let signature = self.signature(Verb::RecvAny, Detail::From(None, tag), P::packet_form());
        self.receive(signature, None, tag, None)
            .then(|message| Ok(unpack(message)?.expect(NO_DEADLINE)))
    }

    /// [`recv_any`](Self::recv_any), or `None` if no message is there once [`now`](Self::now) has
    /// reached `deadline`, which is thus a time since the run began.
    #[track_caller]
    pub fn recv_any_until<P: Payload>(
        &self,
        tag: u32,
        deadline: Duration,
    ) -> Call<'static, Option<(usize, P)>> {
        let signature =
            self.signature(Verb::RecvAnyUntil, Detail::From(None, tag), P::packet_form());
        self.receive(signature, None, tag, Some(deadline)).then(unpack)
    }

    fn receive(
        &self,
        signature: Signature,
        from: Option<usize>,
        tag: u32,
        deadline: Option<Duration>,
    ) -> Ticket {
        let filter = Filter { world: signature.world, tag, from };
        let (world, deadline) = (&self.member.world, deadline.map(nanos));
        let checked = check_rank(from.unwrap_or(0), world.size()).map_err(Error::invalid);
        self.start_if(signature, checked, |()| {
            let from = from.map(|rank| world.member(rank));
            Operation::Receive(Receive { filter, from, generation: world.generation, deadline })
        })
    }
}

const NO_DEADLINE: &str = "only a deadline ends a receive without a message";

fn unpack<P: Payload>(message: Option<Box<PeerMessage>>) -> Result<Option<(usize, P)>> {
    let Some(message) = message else { return Ok(None) };
    let PeerMessage { from, tag, packet, site, .. } = *message;
    let mismatch = |why| {
        let message = format!("the message with tag {tag} that rank {from} sent at {site} {why}");
        Error::new(ErrorKind::Mismatch, message)
    };
    Ok(Some((from, packet.unpack().map_err(mismatch)?)))
}
