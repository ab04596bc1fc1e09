//! The model file: weights and preprocessing in safetensors. `docs/data-files.md` describes it.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde::{Deserialize, Serialize};
use trainyard::ndarray::{Array2, ArrayView2};
use trainyard::{Error, Result};

use crate::input::Encoder;
use crate::output;

/// The version that is written. Each earlier one lacks only fields that have a default.
const VERSION: u64 = 3;
/// This is the only key of the metadata, because several would be written in a random order.
const KEY: &str = "trainyard-model";
const WEIGHTS: &str = "weights";
const PREPROCESSING: &str = "preprocessing";
const MAX_BYTES: u64 = 2 << 30;

#[derive(Serialize, Deserialize)]
struct Metadata {
    version: u64,
    /// This is optional, so that a later version that does without it is still recognised as later.
    crc32: Option<u32>,
}

/// A trained classifier.
pub struct Model {
    pub encoder: Encoder,
    /// A row for each feature, then the biases; a column for each class.
    pub weights: Array2<f32>,
}

/// Writes a model, whole or not at all.
pub fn save(path: &Path, encoder: &Encoder, weights: ArrayView2<f32>) -> Result<()> {
    let preprocessing = serde_json::to_vec(encoder).map_err(Error::other)?;
    let numbers: Vec<u8> = weights.iter().flat_map(|weight| weight.to_le_bytes()).collect();
    let metadata = Metadata { version: VERSION, crc32: Some(checksum(&numbers, &preprocessing)) };
    let json = serde_json::to_string(&metadata).map_err(Error::other)?;
    let view = |dtype, shape, bytes| TensorView::new(dtype, shape, bytes).map_err(Error::other);
    let tensors = [
        (WEIGHTS, view(Dtype::F32, weights.shape().to_vec(), &numbers)?),
        (PREPROCESSING, view(Dtype::U8, vec![preprocessing.len()], &preprocessing)?),
    ];
    let metadata = [(KEY.to_owned(), json)].into_iter().collect();
    output::replace(path, &safetensors::serialize(tensors, Some(metadata)).map_err(Error::other)?)
}

/// Reads a model that `save` wrote.
pub fn load(path: &Path) -> Result<Model> {
    read(path)
        .and_then(|bytes| decode(&bytes))
        .map_err(|cause| Error::other(format!("cannot read the model {}: {cause}", path.display())))
}

fn read(path: &Path) -> Result<Vec<u8>> {
    let mut file = File::open(path)?;
    let mut bytes = Vec::new();
    if file.metadata()?.len() > MAX_BYTES {
        return Err(Error::other("it is larger than any model that `train --save` writes"));
    }
    // The header's length comes first, and then its JSON. A data file is refused unread.
    (&mut file).take(9).read_to_end(&mut bytes)?;
    if bytes.get(8) != Some(&b'{') {
        return Err(Error::other("it is not a safetensors file; `train --save` writes one"));
    }
    file.take(MAX_BYTES).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn decode(bytes: &[u8]) -> Result<Model> {
    let (_, header) = SafeTensors::read_metadata(bytes).map_err(damaged)?;
    let json = header.metadata().as_ref().and_then(|metadata| metadata.get(KEY));
    let json = json.ok_or_else(|| {
        Error::other("it is a safetensors file, but not one that `train --save` wrote")
    })?;
    let Metadata { version, crc32 } = serde_json::from_str(json).map_err(damaged)?;
    if version > VERSION {
        return Err(Error::other(format!(
            "it has format version {version}, and this program reads versions up to {VERSION}; use a newer trainyard"
        )));
    }
    let tensors = SafeTensors::deserialize(bytes).map_err(damaged)?;
    let weights = tensors.tensor(WEIGHTS).map_err(damaged)?;
    let preprocessing = tensors.tensor(PREPROCESSING).map_err(damaged)?;
    if version == 0 || crc32 != Some(checksum(weights.data(), preprocessing.data())) {
        return Err(damaged("its version or checksum is wrong"));
    }
    let encoder: Encoder = serde_json::from_slice(preprocessing.data()).map_err(damaged)?;
    let shape = [encoder.feature_count() + 1, encoder.classes().len()];
    if weights.dtype() != Dtype::F32 || weights.shape() != shape || !encoder.is_valid() {
        return Err(damaged("its weights and its preprocessing do not fit together"));
    }
    let numbers = weights.data().as_chunks().0.iter().copied().map(f32::from_le_bytes);
    let weights = Array2::from_shape_vec(shape, numbers.collect())?;
    if !weights.iter().all(|weight| weight.is_finite()) {
        return Err(damaged("some weights are not finite"));
    }
    Ok(Model { encoder, weights })
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    Error::other(format!("it is damaged ({cause})"))
}

fn checksum(weights: &[u8], preprocessing: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(weights);
    hasher.update(preprocessing);
    hasher.finalize()
}
