//! The user's buffers, matrices and payloads, and the plain data that they travel as.

mod buffer;
mod bundle;
mod checked;
mod data;
mod form;
mod matrix;
mod note;
mod packet;
mod piece;
pub(crate) mod value;
#[cfg(feature = "mpi")]
mod wire;

pub use buffer::Buffer;
pub(crate) use buffer::Lend;
pub(crate) use bundle::Bundle;
pub(crate) use data::Data;
pub(crate) use form::{Form, Shape};
pub use matrix::IntoMatrix;
pub use note::Note;
pub(crate) use packet::{Gathered, Packet};
pub use packet::{Payload, Value};
pub(crate) use piece::{Piece, Source};
#[cfg(feature = "mpi")]
pub(crate) use wire::Parcel;
