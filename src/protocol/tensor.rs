//! One of the named arrays that a trainer puts in a checkpoint.

use std::sync::Arc;

use crate::number::Dtype;
use crate::payload::{Form, Piece, Shape};
use crate::settings::share;

/// A worker's own tensor, or the whole that the coordinator makes of all workers'.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Tensor {
    pub name: Arc<str>,
    pub shape: Shape,
    /// Whether it is a vector of which each worker has a share. Otherwise each has all of it.
    pub is_divided: bool,
    /// The elements in order, in at least one piece, each with the number of elements before it.
    pub pieces: Vec<(usize, Piece)>,
    /// Under MPI, a checksum by which workers' tensors are compared without being moved.
    pub digest: Option<u32>,
}

impl Tensor {
    pub fn new(name: Arc<str>, shape: Shape, is_divided: bool, piece: Piece) -> Tensor {
        Tensor { name, shape, is_divided, pieces: vec![(0, piece)], digest: None }
    }

    /// The vector that has these pieces end to end.
    pub fn divided(name: Arc<str>, pieces: impl Iterator<Item = Piece>) -> Tensor {
        let mut len = 0;
        let pieces = Vec::from_iter(pieces.map(|piece| {
            len += piece.len();
            (len - piece.len(), piece)
        }));
        Tensor { name, shape: Shape::from_slice(&[len]), is_divided: true, pieces, digest: None }
    }

    /// All elements of a worker's own tensor.
    pub fn piece(&self) -> &Piece {
        &self.pieces[0].1
    }

    pub fn dtype(&self) -> Dtype {
        self.piece().dtype()
    }

    /// What all workers must agree on.
    pub fn form(&self) -> Form {
        if self.is_divided {
            Form::Vector(self.dtype())
        } else {
            Form::Cells(self.dtype(), self.shape.clone())
        }
    }

    /// What a load gives to `rank` of so many `workers`.
    pub fn for_worker(&self, rank: usize, workers: usize) -> Tensor {
        if !self.is_divided {
            return self.clone();
        }
        let own = share(self.shape[0], workers, rank);
        let first = self.pieces.partition_point(|(start, _)| *start <= own.start) - 1;
        let end = self.pieces.partition_point(|(start, _)| *start < own.end).max(first + 1);
        let overlap = |(start, piece): &(usize, Piece)| {
            piece.slice(own.start.saturating_sub(*start)..piece.len().min(own.end - start))
        };
        Tensor::divided(self.name.clone(), self.pieces[first..end].iter().map(overlap))
    }
}
