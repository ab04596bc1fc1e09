//! The named arrays that a trainer saves and loads.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use ndarray::{ArcArray, Dimension, IxDyn};

use crate::checkpoint;
use crate::diagnosis;
use crate::error::{Error, Result};
use crate::number::Number;
use crate::payload::{Data, Form, Piece, Shape};
use crate::protocol::{SavedTensors, Tensor};

/// Named arrays, for [`checkpoint_tensors`](crate::Worker::checkpoint_tensors).
///
/// On disk each is one whole tensor of that name, which any reader of safetensors opens. The file
/// needs some names for itself: `manifest`, `blobs`, `checksum`, `__metadata__` and all that begin
/// with `tables/`. Inserting a name again replaces its array.
///
/// ```
/// # use trainyard::{Tensors, ndarray::array};
/// let mut tensors = Tensors::new();
/// tensors.insert("weights", array![[1.0f32, 2.0], [3.0, 4.0]]);
/// assert_eq!(tensors.get::<f32>("weights")?[[1, 0]], 3.0);
/// # trainyard::Result::<()>::Ok(())
/// ```
#[derive(Clone, Default)]
pub struct Tensors(BTreeMap<Arc<str>, Tensor>);

impl Tensors {
    /// No tensors.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an array that is the same on every worker, and is stored once. Workers whose bits differ
    /// end the run as `Diverged` at the checkpoint.
    ///
    /// It takes a `Vec`, an `Array` or an `ArcArray`, and copies none in standard layout. So a
    /// trainer that keeps its weights in an `ArcArray` can give a clone of that.
    pub fn insert<E: Number, D: Dimension>(
        &mut self,
        name: &str,
        array: impl Into<ArcArray<E, D>>,
    ) {
        let array = array.into();
        let shape = Shape::from_slice(array.shape());
        self.add(Tensor::new(name.into(), shape, false, Data::from_array(array).into()));
    }

    /// Adds this worker's piece of a vector. The pieces may have any lengths, and are stored end to
    /// end in rank order. A load gives each worker its [`share`](crate::Worker::share) of the whole,
    /// on any number of workers.
    pub fn insert_share<E: Number>(&mut self, name: &str, piece: Vec<E>) {
        self.add(Tensor::divided(name.into(), [Data::from_vec(piece).into()].into_iter()));
    }

    fn add(&mut self, tensor: Tensor) {
        self.0.insert(tensor.name.clone(), tensor);
    }

    /// The array of this name, or this worker's share of it, without a copy.
    ///
    /// # Errors
    /// `InvalidInput` for an unknown name or another element type.
    pub fn get<E: Number>(&self, name: &str) -> Result<ArcArray<E, IxDyn>> {
        let Some(tensor) = self.0.get(name) else {
            let known = match self.0.len() {
                0 => "there are none at all".to_owned(),
                _ => format!("there is {}", diagnosis::names(self.0.keys())),
            };
            return Err(Error::invalid(format!("there is no tensor {name:?}; {known}")));
        };
        if tensor.dtype() != E::DTYPE {
            let why = format!("tensor {name:?} holds {}, not {}", tensor.dtype(), E::DTYPE);
            return Err(Error::invalid(why));
        }
        Ok(tensor.piece().data().clone().into_array(IxDyn(&tensor.shape)))
    }

    /// The names, in sorted order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(|name| &**name)
    }

    /// The tensors in the order of their names. The error says why a checkpoint cannot take them.
    pub(super) fn into_list(self) -> Result<Vec<Tensor>, String> {
        if let Some(name) = self.names().find(|name| checkpoint::is_reserved(name)) {
            return Err(format!(
                "the checkpoint's file needs the name {name:?} for itself; call the tensor otherwise"
            ));
        }
        Ok(self.0.into_values().collect())
    }

    /// What a load gives to `rank` of so many `workers`.
    pub(super) fn loaded(saved: &SavedTensors, rank: usize, workers: usize) -> Tensors {
        let own = match saved {
            SavedTensors::Whole(all) => {
                all.iter().map(|tensor| tensor.for_worker(rank, workers)).collect()
            }
            SavedTensors::Own(own) => own.clone(),
        };
        let in_one_piece = |Tensor { name, shape, is_divided, pieces, .. }| {
            let piece = Piece::join(pieces.iter().map(|(_, piece)| piece));
            (name.clone(), Tensor::new(name, shape, is_divided, piece))
        };
        Tensors(own.into_iter().map(in_one_piece).collect())
    }
}

impl fmt::Debug for Tensors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let form = |tensor: &Tensor| Form::Cells(tensor.dtype(), tensor.shape.clone()).to_string();
        f.debug_map().entries(self.0.iter().map(|(name, tensor)| (name, form(tensor)))).finish()
    }
}
