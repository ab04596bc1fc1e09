//! What one member brings to a collective. The call's [`Spec`](super::Spec) says what is made of it.

use std::sync::Arc;

use super::ids::TableId;
use super::rows::Clock;
use super::snapshot::Tensor;
use crate::payload::{Bundle, Data, Packet};
use crate::settings::{Scale, TableSpec};

#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum Contribution {
    #[default]
    Nothing,
    Buffer(Data),
    /// The same part for every receiver.
    Part(Packet),
    /// A part for each member, in rank order.
    Parts(Bundle),
    /// The colour of a new world. The worker's rules fill in which of its splits and groups this is, from 1.
    Choice {
        color: usize,
        split: u32,
    },
    /// Only rank 0 brings the initial value.
    Table {
        spec: Arc<TableSpec>,
        init: Option<Data>,
    },
    State(Box<TrainerState>),
    /// The worker's rules fill in its clocks, for those who rejoin in a `regroup`.
    Clocks(Vec<(TableId, Clock)>),
    /// Under MPI, data of this size that stays with the member for now.
    #[cfg_attr(not(feature = "mpi"), allow(dead_code))]
    Withheld(usize),
}

/// What a trainer gives to `checkpoint`.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct TrainerState {
    pub global: Data,
    pub local: Data,
    /// In the order of their names.
    pub tensors: Vec<Tensor>,
}

impl Contribution {
    /// The bytes that its payload counts as. A table's initial value and a checkpoint's state are none.
    #[inline]
    pub fn bytes(&self, scale: Scale) -> u64 {
        match self {
            Self::Buffer(data) => scale.of(data.size()),
            Self::Part(part) => scale.of_packet(part),
            Self::Parts(parts) => scale.of_bundle(parts),
            Self::Nothing | Self::Choice { .. } | Self::Table { .. } | Self::State(_) => 0,
            Self::Clocks(_) | Self::Withheld(_) => 0,
        }
    }

    /// The real size of its payload.
    #[inline]
    pub fn size(&self) -> usize {
        self.bytes(Scale::default()) as usize
    }

    #[inline]
    pub fn is_withheld(&self) -> bool {
        matches!(self, Self::Withheld(_))
    }

    #[inline]
    pub fn buffer(&self) -> Option<&Data> {
        if let Self::Buffer(data) = self { Some(data) } else { None }
    }

    #[inline]
    pub fn into_buffer(self) -> Option<Data> {
        if let Self::Buffer(data) = self { Some(data) } else { None }
    }

    /// The colour, and which of the member's splits and groups this is.
    pub fn choice(&self) -> (usize, u32) {
        let &Self::Choice { color, split } = self else { unreachable!("a new world is chosen") };
        (color, split)
    }

    /// Its part for each of so many `members` in rank order, or none if it holds no parts.
    pub fn into_parts(self, members: usize) -> impl Iterator<Item = Packet> {
        let (same, each) = match self {
            Self::Part(part) => (Some(std::iter::repeat_n(part, members)), None),
            Self::Parts(parts) => (None, Some(parts.into_packets())),
            Self::Nothing | Self::Buffer(_) | Self::Choice { .. } | Self::State(_) => (None, None),
            Self::Table { .. } | Self::Clocks(_) | Self::Withheld(_) => (None, None),
        };
        same.into_iter().flatten().chain(each.into_iter().flatten())
    }
}
