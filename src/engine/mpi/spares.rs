//! Reuses the memory of what has been sent for what arrives next.
//!
//! The system zeroes new memory page by page, which takes about as long as the transfer. An alltoall or
//! a pipeline's stage sends and receives buffers of one size again and again, and so needs none.

use crate::kernels::memory;
use crate::number::{Dtype, Number};
use crate::payload::Data;

const MOST_BYTES: usize = 64 << 20;

#[derive(Default)]
pub(super) struct Spares {
    /// The type and the length of what arrived last. Every spare has them.
    kind: Option<(Dtype, usize)>,
    spares: Vec<Data>,
}

impl Spares {
    pub fn offer(&mut self, data: Data) {
        let has_room = (self.spares.len() + 1) * data.size() <= MOST_BYTES;
        if self.kind == Some((data.dtype(), data.len())) && has_room && !data.is_shared() {
            self.spares.push(data);
        }
    }

    /// A `Vec` with a capacity of at least `len`, and any contents.
    pub fn room_for<E: Number>(&mut self, len: usize) -> Vec<E> {
        if self.kind.replace((E::DTYPE, len)) != self.kind {
            self.spares.clear();
        }
        self.spares.pop().map_or_else(|| memory::with_capacity(len), Data::into_vec)
    }
}
