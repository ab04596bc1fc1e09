//! What a finished call hands to the trainer.

use std::sync::Arc;

use smallvec::SmallVec;

use super::ids::{Filter, WorkerId};
use super::operation::PeerMessage;
use super::rows::Changes;
use super::snapshot::Saved;
use super::world::Membership;
use crate::error::Error;
use crate::payload::{Bundle, Data, Gathered};

#[derive(Clone, Debug)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum Reply {
    Done,
    Data(Data),
    Answers(Answers),
    Changes(Arc<Changes>),
    /// A table's place among those that the worker has opened.
    Table(usize),
    Gathered(Arc<Gathered>),
    Bundle(Bundle),
    World(Arc<Membership>),
    Saved(Option<Arc<Saved>>),
    /// The inbox holds a message for this receive. It stays there until the trainer takes the
    /// reply, which then becomes `Message`.
    Matched(Filter),
    /// `None` if the receive's deadline came first.
    Message(Option<Box<PeerMessage>>),
    Refused(#[cfg_attr(feature = "mpi", serde(with = "crate::error::sent"))] Error),
    /// The call needs a worker that is lost. The trainer gets back the buffer that it lent, if any.
    Lost(WorkerId, Option<Data>),
}

/// The shards' answers to a read, in the order of the shards. For an open query, their rows' ids
/// follow in the same order.
pub(crate) type Answers = SmallVec<[Data; 1]>;

/// The contents of one kind of reply, as the call that expects that kind takes them.
pub(crate) trait FromReply: Sized {
    /// Gives back a reply of any other kind.
    fn from_reply(reply: Reply) -> Result<Self, Reply>;
}

impl FromReply for () {
    fn from_reply(_: Reply) -> Result<(), Reply> {
        Ok(())
    }
}

macro_rules! from_reply {
    ($($variant:ident($type:ty),)*) => {$(
        impl FromReply for $type {
            #[inline]
            fn from_reply(reply: Reply) -> Result<Self, Reply> {
                if let Reply::$variant(contents) = reply { Ok(contents) } else { Err(reply) }
            }
        }
    )*};
}

from_reply! {
    Data(Data),
    Answers(Answers),
    Changes(Arc<Changes>),
    Table(usize),
    Gathered(Arc<Gathered>),
    Bundle(Bundle),
    World(Arc<Membership>),
    Saved(Option<Arc<Saved>>),
    Message(Option<Box<PeerMessage>>),
}
