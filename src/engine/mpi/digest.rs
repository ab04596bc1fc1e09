//! A call in a few bytes, by which the members of a meeting tell whether they agree.

use serde::{Deserialize, Serialize};

use crate::payload::Data;
use crate::protocol::{Combine, HashBytes, Join, Origin, hash};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Digest {
    /// The call's `Agreement`, and the buffer of an `ensure_same`.
    call: HashBytes,
    fixed_shape: Option<HashBytes>,
    pub origin: Option<Origin>,
}

impl Digest {
    pub fn of(Join { signature, contribution, .. }: &Join, checks_lines: bool) -> Digest {
        let compared =
            contribution.buffer().filter(|_| signature.verb.combine() == Some(Combine::Compare));
        Digest {
            call: hash(&(signature.agreement(checks_lines), compared.map(Data::bytes)))
                .to_ne_bytes(),
            fixed_shape: signature.fixed_shape().map(|shape| hash(shape).to_ne_bytes()),
            origin: signature.origin(),
        }
    }

    pub fn all_agree(digests: impl Iterator<Item = Digest> + Clone) -> bool {
        are_alike(digests.clone().map(|digest| digest.call))
            && are_alike(digests.filter_map(|digest| digest.fixed_shape))
    }
}

fn are_alike(mut hashes: impl Iterator<Item = HashBytes>) -> bool {
    hashes.next().is_none_or(|first| hashes.all(|other| other == first))
}
