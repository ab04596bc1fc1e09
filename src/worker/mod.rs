//! One worker: the handles that its trainer holds, and the actor behind them.
//!
//! A handle checks a call's arguments and gives it to the [`state`], which notes it and passes it
//! to the [`link`], which posts envelopes. Replies come back the same way, and the [`task`] hands
//! them to the trainer one at a time.

mod call;
mod call_map;
mod checkpoints;
mod collectives;
mod exchanges;
mod handle;
mod link;
mod messages;
mod state;
mod table;
mod task;

pub use call::{Call, Delay};
pub use handle::Worker;
pub(crate) use state::Summary;
pub use table::{Table, TableBuilder};
pub(crate) use task::{Inlet, Mailbox, Trainer, WorkerTask, mailbox};
