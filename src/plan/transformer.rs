//! A dense decoder, by its sizes, and the count of its parameters.

use std::fmt;

use super::limits::{MAX_HEADS, MAX_HIDDEN, MAX_LAYERS, MAX_LENGTH, within};
use crate::error::require;
use crate::{Error, Result};

const GPT_HEAD_SIZE: usize = 128;
const GPT_VOCABULARY: usize = 50_304;

/// The sizes of a model. One that is `None` is the configuration's, or else a GPT's usual one.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sizes {
    /// The number of layers.
    pub layers: Option<usize>,
    /// The model's width.
    pub hidden: Option<usize>,
    /// The number of attention heads. A GPT's are 128 wide.
    pub heads: Option<usize>,
    /// The number of heads of keys and values. A GPT has as many as `heads`.
    pub kv_heads: Option<usize>,
    /// The width of the feed-forward layer. A GPT's is 4 × `hidden`.
    pub ffn: Option<usize>,
    /// The number of words. A GPT has 50,304.
    pub vocabulary: Option<usize>,
}

/// What tells the families apart, beside their sizes.
#[derive(Clone, Debug, Default)]
pub struct Design {
    pub family: &'static str,
    /// The width of a head, if that is not the model's width over the heads.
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

/// A dense decoder. It displays as a line that gives its sizes.
#[derive(Clone, Debug)]
pub struct Transformer {
    pub(super) layers: usize,
    pub(super) hidden: usize,
    pub(super) heads: usize,
    pub(super) kv_heads: usize,
    head_size: usize,
    pub(super) ffn: usize,
    pub(super) vocabulary: usize,
    pub(super) design: Design,
}

impl Sizes {
    pub(super) fn check(&self) -> Result<()> {
        within("layers", self.layers, 1..=MAX_LAYERS)?;
        within("hidden", self.hidden, 1..=MAX_HIDDEN)?;
        within("heads", self.heads, 1..=MAX_HEADS)?;
        within("kv_heads", self.kv_heads, 1..=MAX_HEADS)?;
        within("ffn", self.ffn, 1..=MAX_LENGTH)?;
        within("vocabulary", self.vocabulary, 1..=MAX_LENGTH)
    }
}

impl Design {
    pub(super) fn gpt(learned_positions: usize) -> Self {
        let design = Self { family: "GPT", is_tied: true, learned_positions, ..Self::default() };
        design.with_biases(true)
    }

    pub(super) fn with_biases(self, on: bool) -> Self {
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
    /// A GPT, with biases, tied embeddings and so many learned `positions`.
    ///
    /// # Errors
    /// `InvalidInput` if `sizes` lacks `layers` or `hidden`, or if they do not suit each other.
    pub fn gpt(sizes: Sizes, positions: usize) -> Result<Self> {
        within("sequence", positions, 0..=MAX_LENGTH)?;
        Self::new(sizes, Design::gpt(positions))
    }

    /// The name of its family, such as `Llama`.
    pub fn family(&self) -> &str {
        self.design.family
    }

    /// Sizes that are left out are a GPT's.
    pub(super) fn new(sizes: Sizes, design: Design) -> Result<Self> {
        sizes.check()?;
        let (Some(layers), Some(hidden)) = (sizes.layers, sizes.hidden) else {
            return Err(Error::invalid("give a model's config.json, or `layers` and `hidden`"));
        };
        require(sizes.heads.is_some() || hidden.is_multiple_of(GPT_HEAD_SIZE), || {
            format!(
                "a width of {hidden} does not divide into heads of {GPT_HEAD_SIZE}; give `heads`"
            )
        })?;
        let heads = sizes.heads.unwrap_or(hidden / GPT_HEAD_SIZE);
        let kv_heads = sizes.kv_heads.unwrap_or(heads);
        require(design.head_size.is_some() || hidden.is_multiple_of(heads), || {
            format!("a width of {hidden} does not divide into {heads} heads")
        })?;
        require(heads.is_multiple_of(kv_heads), || {
            format!("{heads} heads do not divide among {kv_heads} heads of keys and values")
        })?;
        let head_size = design.head_size.unwrap_or(hidden / heads);
        let ffn = sizes.ffn.unwrap_or(4 * hidden);
        let vocabulary = sizes.vocabulary.unwrap_or(GPT_VOCABULARY);
        Ok(Self { layers, hidden, heads, kv_heads, head_size, ffn, vocabulary, design })
    }

    /// The number of its parameters.
    pub fn parameters(&self) -> usize {
        let output = if self.design.is_tied { 0 } else { self.word_matrix() };
        self.layers * self.layer_parameters() + self.embeddings() + self.norm() + output
    }

    pub(super) fn layer_parameters(&self) -> usize {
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
    pub(super) fn layer_matrices(&self) -> usize {
        self.hidden * (self.qkv_width() + self.query_width() + self.ffn_matrices() * self.ffn)
    }

    /// The parameters that turn words and positions into vectors.
    pub(super) fn embeddings(&self) -> usize {
        self.word_matrix() + self.design.learned_positions * self.hidden
    }

    pub(super) fn word_matrix(&self) -> usize {
        self.vocabulary * self.hidden
    }

    pub(super) fn query_width(&self) -> usize {
        self.heads * self.head_size
    }

    pub(super) fn qkv_width(&self) -> usize {
        (self.heads + 2 * self.kv_heads) * self.head_size
    }

    pub(super) fn ffn_matrices(&self) -> usize {
        if self.design.is_gated { 3 } else { 2 }
    }

    /// The positions that a token attends to, as a mean over tokens and layers.
    pub(super) fn attended(&self, sequence: usize) -> f64 {
        let (window, share) = self.design.window.unwrap_or((sequence, 0.0));
        let window = window.min(sequence) as f64;
        let sequence = sequence as f64;
        share * (window - window * window / (2.0 * sequence)) + (1.0 - share) * sequence / 2.0
    }

    /// The arithmetic of training on one token, as model FLOPs utilisation counts it: nothing for
    /// recomputing, and attention as if it had no causal mask.
    pub(super) fn flops_per_token(&self, sequence: usize) -> f64 {
        let matrices = self.layers * self.layer_matrices() + self.word_matrix();
        let attention = (self.layers * self.query_width()) as f64 * 2.0 * self.attended(sequence);
        6.0 * matrices as f64 + 12.0 * attention
    }

    fn norm(&self) -> usize {
        self.hidden * if self.design.has_norm_bias { 2 } else { 1 }
    }
}

impl fmt::Display for Transformer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { layers, hidden, heads, kv_heads, ffn, vocabulary, .. } = self;
        write!(f, "{layers} layers of width {hidden}, ")?;
        write!(f, "{heads} heads ({kv_heads} of keys and values), ")?;
        write!(f, "feed-forward {ffn}, {vocabulary} words")
    }
}
