//! The collectives that make new worlds.

use std::sync::Arc;

use super::call::{Call, Ticket};
use super::handle::Worker;
use crate::error::Error;
use crate::payload::Form;
use crate::protocol::{Contribution, Detail, Membership, Operation, Verb};
use crate::settings::check_rank;

/// Collectives that make new worlds.
impl Worker {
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
        let signature = self.signature(Verb::Split, Detail::None, Form::Nothing);
        self.enter(self.meet(signature, Ok(()), |()| Contribution::Choice { color, split: 0 }))
    }

    /// A world of these ranks of this one, in the order given. Only they call it, and it waits for
    /// all of them. The same list may be used again, for another world.
    ///
    /// ```
    /// let run = trainyard::Cluster::simulated(3).run(async |w| match w.rank() {
    ///     1 => Ok(None),
    ///     _ => Ok(Some(w.group(&[2, 0]).await?.rank())),
    /// })?;
    /// assert_eq!(run.outputs(), [Some(1), None, Some(0)]);
    /// # trainyard::Result::<()>::Ok(())
    /// ```
    ///
    /// # Errors
    /// `InvalidInput` if the list repeats a rank, has one that is not there, or leaves out the caller.
    #[track_caller]
    pub fn group(&self, members: &[usize]) -> Call<'static, Worker> {
        let detail = Detail::Members(Arc::new(members.to_vec()));
        let signature = self.signature(Verb::Group, detail, Form::Nothing);
        let place = self.place_among(members).map_err(Error::invalid);
        let member = place.map(|rank| Membership::new(self.member.world.part(members), rank));
        let join =
            |member| Operation::Collective(member, Contribution::Choice { color: 0, split: 0 });
        self.enter(self.start_if(signature, member.as_deref().map_err(Error::clone), join))
    }

    /// A meeting of the whole run, whichever world this handle is in, that gives a world of those
    /// who are there, ranked by [`id`](Self::id).
    ///
    /// It waits for the living members of the last regrouped world, at first everybody, that have not
    /// finished, and admits any restarted worker that is waiting here. Restarted workers never form a
    /// world alone. It levels [`version`](Self::version), and never returns `WorkerLost`. The new
    /// world shares the first world's tables, and may checkpoint. Without crashes it gives everybody,
    /// on any engine.
    ///
    /// ```
    /// use trainyard::{Cluster, Crash, ErrorKind, Op, Recovery};
    ///
    /// let cluster = Cluster::simulated(4).recovery(Recovery::Regroup);
    /// let run = cluster.crash(Crash::at_call(2, 1).for_good()).run(async |w| {
    ///     loop {
    ///         let world = w.regroup().await?;
    ///         match world.allreduce_owned(w.id(), Op::Sum).await {
    ///             Err(error) if error.kind() == ErrorKind::WorkerLost => continue,
    ///             sum => return sum,
    ///         }
    ///     }
    /// })?;
    /// assert_eq!((run.outputs(), run.output(2)), (&[4, 4, 4][..], None));
    /// # trainyard::Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn regroup(&self) -> Call<'static, Worker> {
        let signature = self.signature(Verb::Regroup, Detail::None, Form::Nothing);
        self.enter(self.meet(signature, Ok(()), |()| Contribution::Clocks(Vec::new())))
    }

    fn place_among(&self, members: &[usize]) -> Result<usize, String> {
        for &rank in members {
            check_rank(rank, self.world_size())?;
        }
        let mut sorted = members.to_vec();
        sorted.sort_unstable();
        if let Some(pair) = sorted.windows(2).find(|pair| pair[0] == pair[1]) {
            return Err(format!("the list has rank {} twice", pair[0]));
        }
        let place = members.iter().position(|&rank| rank == self.rank());
        place.ok_or_else(|| format!("the list leaves out the caller, rank {}", self.rank()))
    }

    fn enter(&self, ticket: Ticket) -> Call<'static, Worker> {
        let parent = self.clone();
        ticket.then(|member| Ok(parent.within(member)))
    }
}
