//! How many times its size a payload counts as.

use crate::payload::{Bundle, Form, Packet};

#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum Scale {
    /// This is the factor of `payload_scale`. It spares scalars and values, which do not grow with the model.
    Arrays(f64),
    /// This is the factor of `Worker::scaled`, which holds for every payload.
    Always(f64),
}

impl Scale {
    pub fn factor(self) -> f64 {
        let (Scale::Arrays(factor) | Scale::Always(factor)) = self;
        factor
    }

    /// The scale of a payload that is known to be an array, or known not to be.
    #[inline]
    pub fn if_array(self, is_array: bool) -> Scale {
        if is_array || matches!(self, Scale::Always(_)) { self } else { Scale::default() }
    }

    #[inline]
    pub fn for_form(self, form: &Form) -> Scale {
        self.if_array(!form.is_scalar_or_value())
    }

    /// What so many bytes of an array count as.
    #[inline]
    pub fn of(self, size: usize) -> u64 {
        match self.factor() {
            1.0 => size as u64,
            factor => (size as f64 * factor).round() as u64,
        }
    }

    /// Each part of a tuple counts by its own form.
    pub fn of_packet(self, packet: &Packet) -> u64 {
        match packet {
            Packet::One(form, data) => self.for_form(form).of(data.size()),
            compound => self.of_packets(compound.parts()),
        }
    }

    pub fn of_packets(self, packets: &[Packet]) -> u64 {
        packets.iter().map(|packet| self.of_packet(packet)).fold(0, u64::saturating_add)
    }

    /// What each part of a bundle counts as.
    pub fn of_parts(self, bundle: &Bundle) -> impl Iterator<Item = u64> {
        bundle.measure(
            move |size, is_vector| self.if_array(is_vector).of(size),
            move |packet| self.of_packet(packet),
        )
    }

    pub fn of_bundle(self, bundle: &Bundle) -> u64 {
        self.of_parts(bundle).fold(0, u64::saturating_add)
    }
}

impl Default for Scale {
    fn default() -> Self {
        Scale::Arrays(1.0)
    }
}
