//! What the members of a collective must agree on. The coordinator compares it, and MPI hashes it.

use std::hash::{BuildHasher, Hash};

use foldhash::quality::FixedState;

use super::signature::{Detail, Line, Signature};
use super::verb::{Combine, Lines, Verb};
use crate::number::Dtype;
use crate::payload::{Form, Shape};

/// The part of a call that must be the same for all members.
#[derive(PartialEq, Hash)]
pub(crate) struct Agreement<'a> {
    verb: Verb,
    detail: &'a Detail,
    name: Option<&'a str>,
    /// The bits of the factor of `scaled`.
    factor: Option<u64>,
    contents: AgreedForm<'a>,
    /// Only under `check_call_lines`.
    line: Option<Line<'a>>,
}

#[derive(PartialEq, Hash)]
enum AgreedForm<'a> {
    Exactly(&'a Form),
    /// A broadcast's shape is compared apart from the rest, since a `Vec` takes any length.
    AnyShape(Dtype),
}

/// Where a call comes from. Both hashes include the `Agreement`, since calls that differ in that could
/// not be taken for each other.
#[derive(Clone, Copy, PartialEq)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Origin {
    pub line: HashBytes,
    /// The line again, if the call works on none of the trainer's variables.
    pub variable: HashBytes,
}

/// A hash, as bytes since those are quicker to serialise.
pub(crate) type HashBytes = [u8; 8];

impl Signature {
    pub fn agreement(&self, checks_lines: bool) -> Agreement<'_> {
        let contents = match (self.verb.combine(), &self.form) {
            (Some(Combine::Copy), Form::Cells(dtype, _) | Form::Vector(dtype)) => {
                AgreedForm::AnyShape(*dtype)
            }
            (_, form) => AgreedForm::Exactly(form),
        };
        Agreement {
            verb: self.verb,
            detail: &self.detail,
            name: self.name().map(|name| &**name),
            // Adding zero makes −0 into +0, which it equals.
            factor: self.factor().map(|factor| (factor + 0.0).to_bits()),
            contents,
            line: (checks_lines && self.lines() == Lines::Checked).then(|| self.site.line()),
        }
    }

    /// The shape of a broadcast, which all members that have one must agree on.
    #[inline]
    pub fn fixed_shape(&self) -> Option<&Shape> {
        match (self.verb.combine(), &self.form) {
            (Some(Combine::Copy), Form::Cells(_, shape)) => Some(shape),
            _ => None,
        }
    }

    /// A name tells a call from all others, so its line does not matter.
    pub fn lines(&self) -> Lines {
        self.verb.spec().filter(|_| self.name().is_none()).map_or(Lines::Any, |spec| spec.lines)
    }

    /// `None` unless only its origin tells it from another collective of its kind.
    pub fn origin(&self) -> Option<Origin> {
        let keys = match self.order_keys() {
            Some(keys) => keys,
            None if self.lines() == Lines::Any => return None,
            None => {
                let line = hash(&self.site.line());
                [line, self.variable.map_or(line, |place| hash(&place))]
            }
        };
        let agreed = hash(&self.agreement(false));
        let [line, variable] = keys.map(|key| (agreed ^ key).to_ne_bytes());
        Some(Origin { line, variable })
    }
}

/// All processes run the same build, so they have the same hash function.
pub(crate) fn hash(value: &impl Hash) -> u64 {
    FixedState::default().hash_one(value)
}
