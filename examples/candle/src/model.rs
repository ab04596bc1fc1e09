//! A small transformer that predicts the next character. It knows nothing of trainyard.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use candle_core::{D, DType, Device, Module, Tensor, Var};
use candle_nn::{Embedding, Linear, VarBuilder, VarMap, embedding, linear_no_bias, ops};
use clap::builder::RangedU64ValueParser;
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};

#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Size {
    /// Numbers that stand for a character
    #[arg(long, default_value_t = 64, value_parser = up_to(4096))]
    pub width: usize,
    /// Blocks of attention and feed-forward layers
    #[arg(long, default_value_t = 2, value_parser = up_to(64))]
    pub layers: usize,
    /// Attention heads, which must divide the width
    #[arg(long, default_value_t = 4, value_parser = up_to(64))]
    pub heads: usize,
    /// Characters in a window
    #[arg(long, default_value_t = 32, value_parser = up_to(4096))]
    pub context: usize,
}

pub fn up_to(most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=most)
}

pub struct Model {
    pub vars: BTreeMap<String, Var>,
    characters: Embedding,
    positions: Tensor,
    blocks: Vec<Block>,
    norm: Tensor,
    output: Linear,
    /// Added to the attention scores, it hides the characters that come later.
    mask: Tensor,
}

struct Block {
    heads: usize,
    norms: [Tensor; 2],
    /// Those for queries, keys and values, and the one that mixes the heads.
    attention: [Linear; 4],
    up: Linear,
    down: Linear,
}

impl Model {
    /// Its weights are arbitrary until it is given [`first_weights`](Self::first_weights).
    pub fn new(Size { width, layers, heads, context }: Size, alphabet: usize) -> Result<Model> {
        ensure!(width % heads == 0, "--heads {heads} does not divide --width {width}");
        let map = VarMap::new();
        let root = VarBuilder::from_varmap(&map, DType::F32, &Device::Cpu);
        let block = |index| {
            let own = root.pp(format!("block.{index}"));
            let square = |name| linear_no_bias(width, width, own.pp(name));
            Ok(Block {
                heads,
                norms: [own.get(width, "attention_norm")?, own.get(width, "forward_norm")?],
                attention: [square("query")?, square("key")?, square("value")?, square("mix")?],
                up: linear_no_bias(width, 4 * width, own.pp("up"))?,
                down: linear_no_bias(4 * width, width, own.pp("down"))?,
            })
        };
        let is_later = |cell| cell % context > cell / context;
        let mask = (0..context * context).map(|cell| if is_later(cell) { -1e9f32 } else { 0.0 });
        Ok(Model {
            characters: embedding(alphabet, width, root.pp("characters"))?,
            positions: root.get((context, width), "positions")?,
            blocks: (0..layers).map(block).collect::<Result<_>>()?,
            norm: root.get(width, "output_norm")?,
            output: linear_no_bias(width, alphabet, root.pp("output"))?,
            mask: Tensor::from_vec(mask.collect(), (context, context), &Device::Cpu)?,
            // This comes last, when the lines above have made every variable.
            vars: map.data().lock().unwrap().clone().into_iter().collect(),
        })
    }

    /// Flat weights to start from. Candle's own generator cannot be seeded on the processor, so with
    /// its values each worker, and each restart, would have another model.
    pub fn first_weights(&self, seed: u64) -> Vec<f32> {
        let (mut random, mut weights) = (ChaCha8Rng::seed_from_u64(seed), Vec::new());
        for var in self.vars.values() {
            match *var.dims() {
                [rows, inputs] => {
                    let bound = (inputs as f32).sqrt().recip();
                    weights.extend((0..rows * inputs).map(|_| random.random_range(-bound..bound)));
                }
                _ => weights.extend(vec![1.0; var.elem_count()]),
            }
        }
        weights
    }

    /// The mean cross-entropy of the predictions, in nats per character.
    pub fn loss(&self, [inputs, targets]: &[Tensor; 2]) -> Result<Tensor> {
        let x = self.characters.forward(inputs)?.broadcast_add(&self.positions)?;
        let mut x = x.flatten_to(1)?;
        for block in &self.blocks {
            x = (&x + block.attend(&norm(&x, &block.norms[0])?, &self.mask)?)?;
            let hidden = block.up.forward(&norm(&x, &block.norms[1])?)?.relu()?;
            x = (&x + block.down.forward(&hidden)?)?;
        }
        let scores = self.output.forward(&norm(&x, &self.norm)?)?;
        Ok(candle_nn::loss::cross_entropy(&scores, &targets.flatten_all()?)?)
    }
}

/// Candle's fused `rms_norm`, like its `softmax_last_dim`, has no backward pass.
fn norm(x: &Tensor, gain: &Tensor) -> Result<Tensor> {
    Ok(ops::rms_norm_slow(x, gain, 1e-5)?)
}

impl Block {
    /// `x` has a row for each character of each window.
    fn attend(&self, x: &Tensor, mask: &Tensor) -> Result<Tensor> {
        let ((rows, width), context) = (x.dims2()?, mask.dim(0)?);
        let shape = (rows / context, context, self.heads, width / self.heads);
        let by_head =
            |layer: &Linear| layer.forward(x)?.reshape(shape)?.transpose(1, 2)?.contiguous();
        let [query, key, value, mix] = &self.attention;
        let scores = (by_head(query)? / (shape.3 as f64).sqrt())?.matmul(&by_head(key)?.t()?)?;
        let heads =
            ops::softmax(&scores.broadcast_add(mask)?, D::Minus1)?.matmul(&by_head(value)?)?;
        Ok(mix.forward(&heads.transpose(1, 2)?.reshape((rows, width))?)?)
    }
}
