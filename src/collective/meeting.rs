//! One collective while its members arrive, and the rule of what they must agree on.

use crate::diagnosis;
use crate::error::Error;
use crate::payload::{Form, Shape};
use crate::protocol::{Detail, Join, Part, Signature, Verb, World};

/// The workers that have come, in order of arrival.
#[derive(Default)]
pub(super) struct Meeting {
    joins: Vec<Join>,
    /// The first to bring a buffer of a fixed shape to a broadcast, or the root.
    shaped: Option<usize>,
    pub is_mismatched: bool,
}

impl Meeting {
    pub fn admit(&mut self, join: Join) {
        let first = &self.joins.first().unwrap_or(&join).signature;
        self.is_mismatched |= !agree(first, &join.signature);
        if join.signature.verb == Verb::Broadcast && has_fixed_shape(&join) {
            let shaped = *self.shaped.get_or_insert(self.joins.len());
            let earlier = self.joins.get(shaped).unwrap_or(&join);
            self.is_mismatched |= shaped_form(earlier) != shaped_form(&join);
        }
        self.joins.push(join);
    }

    pub fn arrivals(&self) -> usize {
        self.joins.len()
    }

    /// The members' calls in rank order.
    pub fn into_joins(mut self) -> Vec<Join> {
        self.joins.sort_by_cached_key(|join| join.caller.rank);
        self.joins
    }

    pub fn mismatch(&self, world: &World) -> Error {
        let mut calls: Vec<_> = (0..world.size()).map(|rank| (world.member(rank), None)).collect();
        for join in &self.joins {
            let mut signature = join.signature.clone();
            if signature.verb == Verb::Broadcast && has_fixed_shape(join) {
                signature.form = shaped_form(join);
            }
            calls[join.rank].1 = Some(signature);
        }
        diagnosis::mismatch(self.joins[0].meeting.number, &calls)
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

/// A `Vec` takes the root's length, unless it is the root's.
fn has_fixed_shape(join: &Join) -> bool {
    matches!(join.signature.form, Form::Cells(..))
        || join.signature.detail == Detail::Root(join.rank)
}

fn shaped_form(join: &Join) -> Form {
    match (&join.signature.form, &join.part) {
        (Form::Vector(dtype), Part::Data(data)) => {
            Form::Cells(*dtype, Shape::from_slice(&[data.len()]))
        }
        (form, _) => form.clone(),
    }
}
