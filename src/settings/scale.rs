//! How many times its size a payload counts as.

#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum Scale {
    /// That of `payload_scale`, which leaves small payloads as they are.
    IfLarge(f64),
    /// That of `Worker::scaled`.
    Always(f64),
}

impl Scale {
    /// A payload up to this size is taken for a loss or a counter, which does not grow with the model.
    pub const SMALL: usize = 64;

    pub fn factor(self) -> f64 {
        let (Scale::IfLarge(factor) | Scale::Always(factor)) = self;
        factor
    }

    #[inline]
    pub fn of(self, size: usize) -> u64 {
        self.of_part(size, size)
    }

    /// The total of payloads that each count on their own.
    pub fn of_each(self, sizes: impl Iterator<Item = usize>) -> u64 {
        sizes.map(|size| self.of(size)).fold(0, u64::saturating_add)
    }

    /// What `part` of a payload that is split up counts as.
    #[inline]
    pub fn of_part(self, part: usize, whole: usize) -> u64 {
        match self {
            Scale::IfLarge(factor) if whole <= Self::SMALL || factor == 1.0 => part as u64,
            _ => (part as f64 * self.factor()).round() as u64,
        }
    }
}

impl Default for Scale {
    fn default() -> Self {
        Scale::IfLarge(1.0)
    }
}
