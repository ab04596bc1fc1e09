//! Notices two ranks that reach the same lines in different orders.
//!
//! Members may come to one collective from different lines, as a rank does that is out of data. But if
//! one rank was at line A while another was at B, and later the other way round, each of two calls has
//! been combined with the other. So it is with any longer circle: A with B, B with C, and C with A.
//! Where each rank has a branch of its own, no line is shared, and the circle is one of variables.

use std::collections::VecDeque;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::diagnosis;
use crate::error::Error;
use crate::protocol::{HashBytes, Origin, Signature, World, WorldId};

/// How many different collectives with several lines are kept for a world of this size. A loop over a
/// dict makes a circle as long as the dict, but each collective that is kept costs every member's origin.
fn most_kept(world_size: usize) -> usize {
    (8192 / world_size).clamp(32, 1024)
}

/// Ranks that have been at the same lines in all of those count as one. This many are compared in pairs.
const MOST_COMPARED: usize = 64;

#[derive(Default)]
pub(crate) struct LineOrder(FxHashMap<WorldId, VecDeque<Mixed>>);

/// A collective whose members have come from several lines.
struct Mixed {
    /// In rank order.
    origins: Vec<Origin>,
    /// The call at each line, as far as it is known here.
    calls: FxHashMap<HashBytes, Signature>,
}

/// The collective must not be carried out. Under MPI, only a member that has been at all the lines of
/// the first of the two ranks can say why.
pub(crate) struct OutOfOrder(pub Option<Error>);

impl LineOrder {
    /// The members agree on a collective. `origins` is in rank order.
    pub fn note<'a>(
        &mut self,
        world: &World,
        origins: impl Iterator<Item = Origin> + Clone,
        known: impl Iterator<Item = (Origin, &'a Signature)>,
    ) -> Result<(), OutOfOrder> {
        let mut lines = origins.clone().map(|origin| origin.line);
        if lines.next().is_none_or(|first| lines.all(|line| line == first)) {
            return Ok(());
        }
        let kept = self.0.entry(world.id).or_default();
        let origins = Vec::from_iter(origins);
        // A binding may have given only some members an origin.
        if origins.len() < world.size() || kept.iter().any(|mixed| mixed.origins == origins) {
            return Ok(());
        }
        if kept.len() == most_kept(world.size()) {
            kept.pop_front();
        }
        let mut calls = FxHashMap::default();
        for (origin, call) in known {
            calls.entry(origin.line).or_insert_with(|| call.clone());
        }
        kept.push_back(Mixed { origins, calls });
        let found = find_circle(kept, |origin| origin.line)
            .or_else(|| find_circle(kept, |origin| origin.variable));
        let Some((ranks, circle)) = found else { return Ok(()) };
        let [own, theirs] = ranks.map(|rank| {
            let call = |line| kept.iter().find_map(|mixed| mixed.calls.get(&line));
            circle.iter().map(|&index| call(kept[index].origins[rank].line)).collect()
        });
        let ranks = ranks.map(|rank| world.member(rank).index());
        Err(OutOfOrder(Option::map(own, |own| diagnosis::opposite_order(ranks, own, theirs))))
    }
}

/// Two ranks, and the collectives in which their keys form a circle, of which the newest is the last.
fn find_circle(
    kept: &VecDeque<Mixed>,
    key: fn(Origin) -> HashBytes,
) -> Option<([usize; 2], Vec<usize>)> {
    let newest = kept.len() - 1;
    let histories = (0..kept[newest].origins.len())
        .map(|rank| (rank, Vec::from_iter(kept.iter().map(|mixed| key(mixed.origins[rank])))));
    let mut seen = FxHashSet::default();
    let different = histories.filter(|(_, history)| seen.insert(history.clone()));
    let compared = Vec::from_iter(different.take(MOST_COMPARED));
    for (place, (second, theirs)) in compared.iter().enumerate() {
        for (first, own) in
            compared[..place].iter().filter(|(_, own)| own[newest] != theirs[newest])
        {
            let mut unused =
                Vec::from_iter((0..newest).filter(|&index| own[index] != theirs[index]));
            if let Some(mut circle) = find_way([own, theirs], theirs[newest], &mut unused) {
                circle.push(newest);
                circle.sort_unstable();
                return Some(([*first, *second], circle));
            }
        }
    }
    None
}

/// The collectives that lead from `start` to the first rank's newest key. Each leads from the first
/// rank's key to the second's.
fn find_way(
    histories: [&[HashBytes]; 2],
    start: HashBytes,
    unused: &mut Vec<usize>,
) -> Option<Vec<usize>> {
    let [own, theirs] = histories;
    if own.last() == Some(&start) {
        return Some(Vec::new());
    }
    let steps = Vec::from_iter(unused.extract_if(.., |&mut index| own[index] == start));
    steps.into_iter().find_map(|index| {
        let mut way = find_way(histories, theirs[index], unused)?;
        way.push(index);
        Some(way)
    })
}
