//! The handles that a trainer holds. Each method checks its arguments, describes the call in a
//! `Signature`, and gives the worker's rules an `Operation`.

mod bindings;
mod call;
mod checkpoints;
mod collectives;
mod exchanges;
mod handle;
mod messages;
mod shared;
mod table;
mod tensors;
mod worlds;

pub use call::{Call, Delay};
pub use handle::Worker;
pub(crate) use shared::{SharedWorker, WorkerThread};
pub use table::{KeyTable, KeyTableBuilder, Table, TableBuilder};
pub use tensors::Tensors;
