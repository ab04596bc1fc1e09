//! What a call's handle adds to its signature: a name, a scale, the world in words, and a note.

use std::fmt;
use std::sync::Arc;

use super::world::World;
use crate::payload::Note;

const MOST_RANGES: usize = 4;

#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Labels {
    pub name: Option<Arc<str>>,
    pub scale: Option<f64>,
    pub is_crash_point: Option<bool>,
    /// `None` for the world that the trainer was given.
    pub world: Option<NamedWorld>,
    #[cfg_attr(feature = "mpi", serde(skip))]
    pub note: Note,
}

/// Notes are not compared.
impl PartialEq for Labels {
    fn eq(&self, other: &Labels) -> bool {
        (&self.name, self.scale, &self.world) == (&other.name, other.scale, &other.world)
    }
}

#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct NamedWorld {
    pub name: Option<Arc<str>>,
    pub world: World,
}

impl fmt::Display for NamedWorld {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut members = Vec::from_iter(self.world.members().map(|member| member.index()));
        members.sort_unstable();
        match &self.name {
            Some(name) => write!(f, "the world {name:?} of {}", ranks(&members)),
            None => write!(f, "the world of {}", ranks(&members)),
        }
    }
}

/// `rank 3`, `ranks 0-2, 5` or `ranks 0, 2, 4, 6 and 46 more`, of ranks in rising order.
pub(crate) fn ranks(ranks: &[usize]) -> String {
    let ranges: Vec<_> = ranks.chunk_by(|a, b| a + 1 == *b).take(MOST_RANGES).collect();
    let spelled = ranges.iter().map(|range| match range {
        [first, .., last] => format!("{first}-{last}"),
        _ => range[0].to_string(),
    });
    let noun = if ranks.len() == 1 { "rank" } else { "ranks" };
    let list = spelled.collect::<Vec<_>>().join(", ");
    match ranks.len() - ranges.iter().map(|range| range.len()).sum::<usize>() {
        0 => format!("{noun} {list}"),
        more => format!("{noun} {list} and {more} more"),
    }
}

#[cfg(test)]
mod tests {
    use super::ranks;

    #[test]
    fn ranks_are_grouped_and_cut() {
        assert_eq!(ranks(&[3]), "rank 3");
        assert_eq!(ranks(&[0, 1, 2, 5]), "ranks 0-2, 5");
        let even: Vec<_> = (0..100).step_by(2).collect();
        assert_eq!(ranks(&even), "ranks 0, 2, 4, 6 and 46 more");
    }
}
