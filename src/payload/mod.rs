//! The user's buffers, matrices and payloads, and the plain data that they travel as.

mod buffer;
mod bundle;
mod checked;
mod data;
mod form;
mod packet;
mod piece;
pub(crate) mod value;
#[cfg(feature = "mpi")]
mod wire;

pub(crate) use buffer::Lend;
pub use buffer::{Buffer, IntoMatrix};
pub(crate) use bundle::Bundle;
pub(crate) use data::Data;
pub(crate) use form::{Form, Shape};
pub(crate) use packet::{Gathered, Pack, Packet};
pub use packet::{Note, Payload, Value};
pub(crate) use piece::{Piece, Source};
#[cfg(feature = "mpi")]
pub(crate) use wire::Parcel;
