//! A call in a few bytes, by which the members of a meeting tell whether they agree. The rule is that
//! of `coordinator/meeting.rs`, and it is the coordinator that words a mismatch.

use std::hash::{DefaultHasher, Hasher};
use std::io;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::diagnosis;
use crate::payload::Form;
use crate::protocol::{Collective, Join, Signature, Site, Verb, World};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Digest {
    /// What all members must have alike.
    call: [u8; 8],
    /// A broadcast's shape, unless this member takes the root's.
    shape: Option<[u8; 8]>,
    /// The line of a call that nothing else tells from another.
    line: Option<[u8; 8]>,
}

impl Digest {
    pub fn of(Join { signature, collective, .. }: &Join, checks_lines: bool) -> Digest {
        let (form, shape) = match (signature.verb, &signature.form) {
            (Verb::Broadcast, Form::Cells(dtype, shape)) => {
                (&Form::Vector(*dtype), Some(hash(shape)))
            }
            (_, form) => (form, None),
        };
        let line = signature.is_known_by_line().then(|| hash(&file_and_line(&signature.site)));
        let contents = match collective {
            Collective::EnsureSame(data) => Some(serde_bytes::Bytes::new(data.bytes())),
            _ => None,
        };
        let Signature { verb, detail, .. } = signature;
        let (labels, checked) =
            ((signature.name(), signature.factor()), checks_lines.then_some(line));
        Digest { call: hash(&(verb, detail, form, labels, checked, contents)), shape, line }
    }

    pub fn all_agree(digests: impl Iterator<Item = Digest> + Clone) -> bool {
        are_alike(digests.clone().map(|digest| digest.call))
            && are_alike(digests.filter_map(|digest| digest.shape))
    }
}

/// Equal for two sites that are on one line, without the cost of putting them into words.
fn file_and_line(site: &Site) -> (&str, Option<u32>) {
    match site {
        Site::Rust(place) => (place.file(), Some(place.line())),
        Site::Described(words) => {
            let split = words
                .rsplit_once(':')
                .and_then(|(file, line)| Some((file, Some(line.parse().ok()?))));
            split.unwrap_or((words, None))
        }
    }
}

fn are_alike(mut hashes: impl Iterator<Item = [u8; 8]>) -> bool {
    hashes.next().is_none_or(|first| hashes.all(|other| other == first))
}

fn hash(value: &impl Serialize) -> [u8; 8] {
    let hashing = postcard::to_io(value, Hashing(DefaultHasher::new()));
    hashing.expect("plain data serialises").0.finish().to_ne_bytes()
}

/// All processes run the same build, so they have the same hash function.
struct Hashing(DefaultHasher);

impl io::Write for Hashing {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Notices two ranks that reach two lines in opposite order, as `coordinator/line_order.rs` does. The
/// lower of the two has been at both lines, so it is the one that can word the warning.
#[derive(Default)]
pub(super) struct LineOrder {
    /// This member's call, by the other rank, this one's line and the other's.
    seen: FxHashMap<(usize, [u8; 8], [u8; 8]), Signature>,
    has_warned: bool,
}

impl LineOrder {
    /// `digests` is in rank order, and `own` is this member's rank and call. Returns a warning.
    pub fn note(
        &mut self,
        world: &World,
        digests: impl Iterator<Item = Digest> + Clone,
        (rank, call): (usize, &Signature),
    ) -> Option<String> {
        let lines = world.members().zip(digests).filter_map(|(id, own)| Some((id, own.line?)));
        let (lowest, own) = lines.clone().min().filter(|first| first.0 == world.member(rank))?;
        let (other, theirs) = lines.filter(|(_, line)| *line != own).min()?;
        self.seen.insert((other.index(), own, theirs), call.clone());
        let earlier = self.seen.get(&(other.index(), theirs, own))?;
        let is_first = !std::mem::replace(&mut self.has_warned, true);
        is_first
            .then(|| diagnosis::opposite_order([lowest.index(), other.index()], [earlier, call]))
    }
}
