//! The parts of an `alltoall`. A run has one for each pair of workers, so small ones are packed.

use super::data::Data;
use super::form::{Form, Shape};
use super::packet::Packet;
use crate::number::Dtype;

/// The header of a part that is the next one in `unpacked`.
const UNPACKED: u8 = u8::MAX;

/// Payloads of one type, in order.
#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Bundle {
    /// For each part a header, which is its size in bytes, and then those bytes.
    packed: Vec<u8>,
    /// The element type of the packed parts, and whether they are `Vec`s or scalars.
    packed_type: Option<(Dtype, bool)>,
    unpacked: Vec<Packet>,
}

impl Bundle {
    pub fn push(&mut self, packet: Packet) {
        let (data, is_vector) = match &packet {
            Packet::One(Form::Vector(_), data) if data.size() <= Data::SMALL => (data, true),
            Packet::One(Form::Cells(_, shape), data) if shape.is_empty() => (data, false),
            _ => {
                self.packed.push(UNPACKED);
                return self.unpacked.push(packet);
            }
        };
        self.packed_type = Some((data.dtype(), is_vector));
        self.packed.push(data.size() as u8);
        self.packed.extend_from_slice(data.bytes());
    }

    /// Measures each part without unpacking it. `of_packed` gets the size, and whether it is a `Vec`.
    pub fn measure<T>(
        &self,
        of_packed: impl Fn(usize, bool) -> T,
        of_packet: impl Fn(&Packet) -> T,
    ) -> impl Iterator<Item = T> {
        let mut at = 0;
        let mut unpacked = self.unpacked.iter();
        std::iter::from_fn(move || match next_part(&self.packed, &mut at)? {
            Some(bytes) => Some(of_packed(bytes.len(), self.packed_type?.1)),
            None => unpacked.next().map(&of_packet),
        })
    }

    pub fn into_packets(self) -> impl Iterator<Item = Packet> {
        let (mut at, mut unpacked) = (0, self.unpacked.into_iter());
        std::iter::from_fn(move || {
            let Some(bytes) = next_part(&self.packed, &mut at)? else { return unpacked.next() };
            let (dtype, is_vector) = self.packed_type?;
            let form =
                if is_vector { Form::Vector(dtype) } else { Form::Cells(dtype, Shape::new()) };
            Some(Packet::One(form, Data::small(dtype, bytes)))
        })
    }
}

/// Moves `at` past a part, if one is left, and gives its bytes if it is packed.
fn next_part<'a>(packed: &'a [u8], at: &mut usize) -> Option<Option<&'a [u8]>> {
    let header = *packed.get(*at)?;
    let bytes = (header != UNPACKED).then(|| &packed[*at + 1..][..header.into()]);
    *at += 1 + bytes.map_or(0, <[u8]>::len);
    Some(bytes)
}

impl FromIterator<Packet> for Bundle {
    fn from_iter<I: IntoIterator<Item = Packet>>(packets: I) -> Bundle {
        let mut bundle = Bundle::default();
        for packet in packets {
            bundle.push(packet);
        }
        bundle
    }
}
