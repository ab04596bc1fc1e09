//! Makes a checkpoint's tensors from those that each worker brings.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::diagnosis;
use crate::error::{Error, ErrorKind, Result};
use crate::kernels::parallel;
use crate::payload::Piece;
use crate::protocol::{Signature, Tensor};

/// The bytes of one worker's tensor that stay in the cache while the others' are compared with them.
const COMPARED_BYTES: usize = 128 << 10;

/// Each member's rank in the whole run, and its tensors in the order of their names.
pub(super) struct MembersTensors(pub Vec<(usize, Vec<Tensor>)>);

impl MembersTensors {
    /// Fails unless all have the same names, and for each the same type and shape.
    pub fn check_forms(&self, call: &Signature) -> Result<()> {
        let first = &self.0[0].1;
        let odd_names = self.0.iter().filter_map(|(_, own)| {
            let pairs = first.iter().zip(own);
            let same = pairs.take_while(|(a, b)| a.name == b.name && a.form() == b.form()).count();
            first.get(same).into_iter().chain(own.get(same)).map(|tensor| &tensor.name).min()
        });
        let Some(name) = odd_names.min() else { return Ok(()) };
        let forms = self.0.iter().map(|(rank, own)| {
            (*rank, own.iter().find(|tensor| tensor.name == *name).map(Tensor::form))
        });
        Err(diagnosis::tensors_mismatch(call, name, forms.collect()))
    }

    /// If workers differ in a tensor that should be the same on all: what words that failure.
    pub fn divergence(&self, call: &Signature) -> Option<Box<dyn FnOnce() -> Error + Send>> {
        let mut whole = self.0[0].1.iter().enumerate().filter(|(_, tensor)| !tensor.is_divided);
        let (index, _) = whole.find(|(index, _)| self.differ_in(*index))?;
        let copies = Vec::from_iter(self.0.iter().map(|(rank, own)| (*rank, own[index].clone())));
        let call = call.clone();
        Some(Box::new(move || {
            word_divergence(&call, &copies).unwrap_or_else(|cause| {
                let why = format!("{call}: workers differ in tensor {:?}", copies[0].1.name);
                Error::new(ErrorKind::Diverged, why).caused_by(cause)
            })
        }))
    }

    fn differ_in(&self, index: usize) -> bool {
        let mut copies = self.0.iter().map(|(_, own)| &own[index]);
        let first = &self.0[0].1[index];
        if first.digest.is_some() {
            return copies.any(|copy| copy.digest != first.digest);
        }
        let first = first.piece().data().bytes();
        let others = copies.map(|copy| copy.piece().data().bytes());
        let others = Vec::from_iter(others.filter(|other| other.as_ptr() != first.as_ptr()));
        let differ = AtomicBool::new(false);
        let chunks = first.chunks(COMPARED_BYTES).enumerate();
        parallel::for_each(first.len() * others.len(), chunks, |(number, chunk)| {
            if !others.iter().all(|other| other[number * COMPARED_BYTES..].starts_with(chunk)) {
                differ.store(true, Ordering::Relaxed);
            }
        });
        differ.into_inner()
    }

    /// The first member's copy of what is the same on all, and the shares end to end.
    pub fn combine(&self) -> Arc<[Tensor]> {
        let whole = |(index, first): (usize, &Tensor)| {
            let shares = self.0.iter().map(|(_, own)| own[index].piece().clone());
            let name = first.name.clone();
            if first.is_divided { Tensor::divided(name, shares) } else { first.clone() }
        };
        self.0[0].1.iter().enumerate().map(whole).collect()
    }
}

fn word_divergence(call: &Signature, copies: &[(usize, Tensor)]) -> std::io::Result<Error> {
    let first = &copies[0].1;
    let mut index = first.piece().len();
    for (_, copy) in
        copies.iter().filter(|(_, copy)| copy.digest.is_none() || copy.digest != first.digest)
    {
        let before = |tensor: &Tensor| tensor.piece().slice(0..index);
        index = Piece::first_difference(&before(first), &before(copy))?.unwrap_or(index);
    }
    let value = |(rank, copy): &(usize, Tensor)| {
        Ok((*rank, copy.piece().slice(index..index + 1).fetch()?.cell_text(0)))
    };
    let values = copies.iter().map(value).collect::<std::io::Result<_>>()?;
    Ok(diagnosis::tensors_differ(call, first, index, values))
}
