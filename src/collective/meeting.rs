//! One collective while its members arrive, and the rule of what they must agree on.

use smallvec::SmallVec;

use crate::diagnosis;
use crate::error::Error;
use crate::payload::{Form, Shape};
use crate::protocol::{Caller, Detail, Join, NO_CALL, Part, Signature, Verb, World};

pub(super) struct Meeting {
    /// In rank order. A member that has not come has no call.
    callers: Vec<Caller>,
    parts: Vec<Part>,
    arrivals: usize,
    /// The first call to come, then those that are not just the same, with their ranks.
    calls: SmallVec<[(usize, Signature); 1]>,
    /// The shape of a broadcast, once the root or a buffer of a fixed shape has come.
    shape: Option<Form>,
    pub is_mismatched: bool,
}

impl Meeting {
    pub fn new(world: &World) -> Meeting {
        let callers =
            (0..world.size()).map(|rank| Caller { rank: world.member(rank), call: NO_CALL });
        Meeting {
            callers: callers.collect(),
            parts: (0..world.size()).map(|_| Part::Nothing).collect(),
            arrivals: 0,
            calls: SmallVec::new(),
            shape: None,
            is_mismatched: false,
        }
    }

    pub fn admit(&mut self, Join { rank, caller, mut signature, part, .. }: Join) {
        if signature.verb == Verb::Broadcast {
            // A `Vec` takes the root's length, unless it is the root's.
            if let (Form::Vector(dtype), Part::Data(data)) = (&signature.form, &part)
                && signature.detail == Detail::Root(rank)
            {
                signature.form = Form::Cells(*dtype, Shape::from_slice(&[data.len()]));
            }
            if let Form::Cells(..) = signature.form {
                self.is_mismatched |=
                    *self.shape.get_or_insert_with(|| signature.form.clone()) != signature.form;
            }
        }
        let first = self.calls.first().map(|(_, first)| first);
        if first != Some(&signature) {
            self.is_mismatched |= first.is_some_and(|first| !agree(first, &signature));
            self.calls.push((rank, signature));
        }
        (self.callers[rank], self.parts[rank]) = (caller, part);
        self.arrivals += 1;
    }

    pub fn is_full(&self) -> bool {
        self.arrivals == self.callers.len()
    }

    /// The call of the lowest rank, and all members with what they brought.
    pub fn into_agreed(mut self) -> (Signature, Vec<Caller>, Vec<Part>) {
        let lowest = self.calls.iter().position(|(rank, _)| *rank == 0).unwrap_or(0);
        (self.calls.swap_remove(lowest).1, self.callers, self.parts)
    }

    pub fn mismatch(&self, number: u64) -> Error {
        let usual =
            |caller: &Caller| (caller.rank, (caller.call != NO_CALL).then_some(&self.calls[0].1));
        let mut calls: Vec<_> = self.callers.iter().map(usual).collect();
        self.calls.iter().for_each(|(rank, call)| calls[*rank].1 = Some(call));
        diagnosis::mismatch(number, &calls)
    }
}

/// Where the call is made does not matter, and the shapes of a broadcast have their own rule.
fn agree(a: &Signature, b: &Signature) -> bool {
    let same_form = match (&a.form, &b.form) {
        (Form::Cells(x, _) | Form::Vector(x), Form::Cells(y, _) | Form::Vector(y))
            if a.verb == Verb::Broadcast =>
        {
            x == y
        }
        (a, b) => a == b,
    };
    a.verb == b.verb && a.detail == b.detail && same_form
}
