//! Notices two ranks that reach two lines in opposite order.

use rustc_hash::FxHashSet;

use super::meeting::Meeting;
use crate::diagnosis;
use crate::protocol::{Effect, Outbox};

#[derive(Default)]
pub(super) struct LineOrder {
    /// Two ranks, and the different lines from which they have come to one meeting.
    seen: FxHashSet<([usize; 2], [String; 2])>,
    has_warned: bool,
}

impl LineOrder {
    /// All have come to `meeting`. One rank's own branch is no fault; the same lines swapped are.
    #[inline]
    pub fn note(&mut self, meeting: &Meeting, out: &mut Outbox) {
        if !self.has_warned
            && let Some([(a, own), (b, other)]) = meeting.two_lines()
        {
            let (first, second) = (own.site.to_string(), other.site.to_string());
            self.seen.insert(([a, b], [first.clone(), second.clone()]));
            if self.seen.contains(&([a, b], [second, first])) {
                self.has_warned = true;
                out.push(Effect::Warn(diagnosis::opposite_order([a, b], [other, own])));
            }
        }
    }
}
