//! The model file: weights and preprocessing in safetensors. `docs/model-format.md` describes it.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde::{Deserialize, Serialize};
use trainyard::ndarray::{Array2, ArrayView2};

use crate::cli::input::Encoder;
use crate::cli::output;

/// The version that is written. Each earlier one lacks only fields that have a default.
const VERSION: u64 = 3;
/// This is the only key of the metadata, because several would be written in a random order.
const KEY: &str = "trainyard-model";
const WEIGHTS: &str = "weights";
const PREPROCESSING: &str = "preprocessing";
const MAX_BYTES: u64 = 2 << 30;
const DAMAGED: &str = "it is damaged";

#[derive(Serialize, Deserialize)]
struct Metadata {
    version: u64,
    /// This is optional, so that a later version that does without it is still recognised as later.
    crc32: Option<u32>,
}

/// Writes a model, whole or not at all. The weights have a row for each feature and then one for
/// the biases, and a column for each class.
pub fn save(path: &Path, encoder: &Encoder, weights: ArrayView2<f32>) -> Result<()> {
    let preprocessing = serde_json::to_vec(encoder)?;
    let numbers: Vec<u8> = weights.iter().flat_map(|weight| weight.to_le_bytes()).collect();
    let metadata = Metadata { version: VERSION, crc32: Some(checksum(&numbers, &preprocessing)) };
    let json = serde_json::to_string(&metadata)?;
    let tensors = [
        (WEIGHTS, TensorView::new(Dtype::F32, weights.shape().to_vec(), &numbers)?),
        (PREPROCESSING, TensorView::new(Dtype::U8, vec![preprocessing.len()], &preprocessing)?),
    ];
    let metadata = [(KEY.to_owned(), json)].into_iter().collect();
    output::replace(path, &safetensors::serialize(tensors, Some(metadata))?)
}

/// Reads a model that `save` wrote.
pub fn load(path: &Path) -> Result<(Encoder, Array2<f32>)> {
    let mut file = File::open(path)?;
    let size = file.metadata()?.len();
    ensure!(size <= MAX_BYTES, "it is larger than any model that `train --save` writes");
    // The header's length comes first, and then its JSON. A data file is refused unread.
    let mut bytes = Vec::new();
    (&mut file).take(9).read_to_end(&mut bytes)?;
    ensure!(bytes.get(8) == Some(&b'{'), "it is not a safetensors file; `train --save` writes one");
    file.take(MAX_BYTES).read_to_end(&mut bytes)?;

    let (_, header) = SafeTensors::read_metadata(&bytes).context(DAMAGED)?;
    let json = header.metadata().as_ref().and_then(|metadata| metadata.get(KEY));
    let json = json.context("it is a safetensors file, but not one that `train --save` wrote")?;
    let Metadata { version, crc32 } = serde_json::from_str(json).context(DAMAGED)?;
    ensure!(
        version <= VERSION,
        "it has format version {version}, and this program reads versions up to {VERSION}; use a newer trainyard"
    );
    decode(&bytes, crc32.filter(|_| version > 0)).context(DAMAGED)
}

fn decode(bytes: &[u8], crc32: Option<u32>) -> Result<(Encoder, Array2<f32>)> {
    let tensors = SafeTensors::deserialize(bytes)?;
    let weights = tensors.tensor(WEIGHTS)?;
    let preprocessing = tensors.tensor(PREPROCESSING)?;
    let found = checksum(weights.data(), preprocessing.data());
    ensure!(crc32 == Some(found), "its version or checksum is wrong");
    let encoder: Encoder = serde_json::from_slice(preprocessing.data())?;
    let shape = [encoder.feature_count() + 1, encoder.classes().len()];
    let fits = weights.dtype() == Dtype::F32 && weights.shape() == shape && encoder.is_valid();
    ensure!(fits, "its weights and its preprocessing do not fit together");
    let numbers = weights.data().as_chunks().0.iter().copied().map(f32::from_le_bytes);
    let weights = Array2::from_shape_vec(shape, numbers.collect())?;
    ensure!(weights.iter().all(|weight| weight.is_finite()), "some weights are not finite");
    Ok((encoder, weights))
}

fn checksum(weights: &[u8], preprocessing: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(weights);
    hasher.update(preprocessing);
    hasher.finalize()
}
