//! A worker's clock on a table.

/// The clock of a worker that has finished with a table.
pub(crate) const FINISHED: u64 = u64::MAX;

/// Where one worker stands with one table.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Clock {
    pub adds: u64,
    pub is_finished: bool,
}

impl Clock {
    pub fn reading(self) -> u64 {
        if self.is_finished { FINISHED } else { self.adds }
    }
}
