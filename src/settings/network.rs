//! How large a payload counts as on the simulated network.

/// How many times its size a payload counts as.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Scale(pub f64);

impl Scale {
    /// A payload up to this size is a loss or a counter, which does not grow with the model.
    const SMALL: usize = 64;

    pub fn of(self, size: usize) -> u64 {
        self.of_part(size, size)
    }

    /// The total of payloads that each count on their own.
    pub fn of_each(self, sizes: impl Iterator<Item = usize>) -> u64 {
        sizes.map(|size| self.of(size)).fold(0, u64::saturating_add)
    }

    /// What `part` of a payload that is split up counts as.
    pub fn of_part(self, part: usize, whole: usize) -> u64 {
        if whole <= Self::SMALL || self.0 == 1.0 {
            part as u64
        } else {
            (part as f64 * self.0).round() as u64
        }
    }
}

impl Default for Scale {
    fn default() -> Self {
        Scale(1.0)
    }
}
