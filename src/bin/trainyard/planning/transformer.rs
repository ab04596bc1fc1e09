//! A dense decoder, by its sizes, and the count of its parameters.

use trainyard::{Error, Result};

use crate::units::count;

pub const MAX_LAYERS: usize = 1024;
pub const MAX_HEADS: usize = 4096;
pub const MAX_HIDDEN: usize = 1 << 17;
/// For a feed-forward layer, a vocabulary, a sequence and a batch.
pub const MAX_LENGTH: usize = 1 << 24;

const GPT_HEAD_SIZE: usize = 128;
const GPT_VOCABULARY: usize = 50_304;

/// The sizes that flags give. Each takes the place of a configuration's.
#[derive(Clone, Copy, clap::Args)]
#[command(next_help_heading = "Model")]
pub struct Sizes {
    /// The number of layers
    #[arg(long, value_name = "N", value_parser = count::<MAX_LAYERS>)]
    pub layers: Option<usize>,
    /// The model's width
    #[arg(long, value_name = "N", value_parser = count::<MAX_HIDDEN>)]
    pub hidden: Option<usize>,
    /// Attention heads [default: hidden / 128]
    #[arg(long, value_name = "N", value_parser = count::<MAX_HEADS>)]
    pub heads: Option<usize>,
    /// Heads of keys and values [default: as many as --heads]
    #[arg(long, value_name = "N", value_parser = count::<MAX_HEADS>)]
    pub kv_heads: Option<usize>,
    /// The width of the feed-forward layer [default: 4 × hidden]
    #[arg(long, value_name = "N", value_parser = count::<MAX_LENGTH>)]
    pub ffn: Option<usize>,
    /// The number of words [default: 50304]
    #[arg(long, value_name = "N", value_parser = count::<MAX_LENGTH>)]
    pub vocabulary: Option<usize>,
}

/// What tells the families apart, beside their sizes.
#[derive(Default)]
pub struct Design {
    pub family: &'static str,
    /// If it is not the width over the heads.
    pub head_size: Option<usize>,
    /// The feed-forward layer has three matrices, not two.
    pub is_gated: bool,
    /// The output layer uses the embedding's matrix.
    pub is_tied: bool,
    pub learned_positions: usize,
    pub has_qkv_bias: bool,
    pub has_projection_bias: bool,
    pub has_ffn_bias: bool,
    pub has_norm_bias: bool,
    /// Attention and the feed-forward layer have a norm after them, as well as before.
    pub has_post_norms: bool,
    /// Queries and keys are normalised, with one scale for all heads.
    pub has_head_norms: bool,
    /// The length of a sliding window, and the share of the layers that have it.
    pub window: Option<(usize, f64)>,
}

pub struct Transformer {
    pub layers: usize,
    pub hidden: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub ffn: usize,
    pub vocabulary: usize,
    pub design: Design,
}

impl Design {
    pub fn gpt(learned_positions: usize) -> Self {
        let design = Self { family: "GPT", is_tied: true, learned_positions, ..Self::default() };
        design.with_biases(true)
    }

    pub fn with_biases(self, on: bool) -> Self {
        Self {
            has_qkv_bias: on,
            has_projection_bias: on,
            has_ffn_bias: on,
            has_norm_bias: on,
            ..self
        }
    }
}

impl Transformer {
    /// Sizes that are left out are a GPT's.
    pub fn new(sizes: Sizes, design: Design) -> Result<Self> {
        let (Some(layers), Some(hidden)) = (sizes.layers, sizes.hidden) else {
            return Err(Error::other("give a model's config.json, or --layers and --hidden"));
        };
        if sizes.heads.is_none() && hidden % GPT_HEAD_SIZE != 0 {
            return Err(Error::other(format!(
                "a width of {hidden} does not divide into heads of {GPT_HEAD_SIZE}; give --heads"
            )));
        }
        let heads = sizes.heads.unwrap_or(hidden / GPT_HEAD_SIZE);
        let kv_heads = sizes.kv_heads.unwrap_or(heads);
        if design.head_size.is_none() && hidden % heads != 0 {
            return Err(Error::other(format!(
                "a width of {hidden} does not divide into {heads} heads"
            )));
        } else if !heads.is_multiple_of(kv_heads) {
            return Err(Error::other(format!(
                "{heads} heads do not divide among {kv_heads} heads of keys and values"
            )));
        }
        Ok(Self {
            layers,
            hidden,
            heads,
            kv_heads,
            head_size: design.head_size.unwrap_or(hidden / heads),
            ffn: sizes.ffn.unwrap_or(4 * hidden),
            vocabulary: sizes.vocabulary.unwrap_or(GPT_VOCABULARY),
            design,
        })
    }

    pub fn parameters(&self) -> usize {
        let output = if self.design.is_tied { 0 } else { self.word_matrix() };
        self.layers * self.layer_parameters() + self.embeddings() + self.norm() + output
    }

    pub fn layer_parameters(&self) -> usize {
        let design = &self.design;
        let vectors = [
            (true, 2 * self.norm()),
            (design.has_post_norms, 2 * self.norm()),
            (design.has_head_norms, 2 * self.head_size),
            (design.has_qkv_bias, self.qkv_width()),
            (design.has_projection_bias, self.hidden),
            (design.has_ffn_bias, (self.ffn_matrices() - 1) * self.ffn + self.hidden),
        ];
        let present = vectors.into_iter().filter_map(|(is_there, size)| is_there.then_some(size));
        self.layer_matrices() + present.sum::<usize>()
    }

    /// The parameters of a layer that take part in matrix products.
    pub fn layer_matrices(&self) -> usize {
        self.hidden * (self.qkv_width() + self.query_width() + self.ffn_matrices() * self.ffn)
    }

    /// The parameters that turn words and positions into vectors.
    pub fn embeddings(&self) -> usize {
        self.word_matrix() + self.design.learned_positions * self.hidden
    }

    pub fn word_matrix(&self) -> usize {
        self.vocabulary * self.hidden
    }

    pub fn query_width(&self) -> usize {
        self.heads * self.head_size
    }

    pub fn qkv_width(&self) -> usize {
        (self.heads + 2 * self.kv_heads) * self.head_size
    }

    pub fn ffn_matrices(&self) -> usize {
        if self.design.is_gated { 3 } else { 2 }
    }

    /// The positions that a token attends to, as a mean over tokens and layers.
    pub fn attended(&self, sequence: usize) -> f64 {
        let (window, share) = self.design.window.unwrap_or((sequence, 0.0));
        let (window, sequence) = (window.min(sequence) as f64, sequence as f64);
        share * (window - window * window / (2.0 * sequence)) + (1.0 - share) * sequence / 2.0
    }

    /// The arithmetic of training on one token, as model FLOPs utilisation counts it: nothing for
    /// recomputing, and attention as if it had no causal mask.
    pub fn flops_per_token(&self, sequence: usize) -> f64 {
        let matrices = self.layers * self.layer_matrices() + self.word_matrix();
        let attention = (self.layers * self.query_width()) as f64 * 2.0 * self.attended(sequence);
        6.0 * matrices as f64 + 12.0 * attention
    }

    fn norm(&self) -> usize {
        self.hidden * if self.design.has_norm_bias { 2 } else { 1 }
    }
}
