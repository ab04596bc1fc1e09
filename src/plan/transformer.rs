//! A decoder, by its sizes.

use std::fmt;

use super::design::{Design, Experts};
use super::limits::{MAX_HEADS, MAX_HIDDEN, MAX_LAYERS, MAX_LENGTH, MAX_PARAMETERS, within};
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

/// A decoder, dense or with experts. It displays as a line that gives its sizes.
#[derive(Clone, Debug)]
pub struct Transformer {
    pub(super) layers: usize,
    pub(super) hidden: usize,
    pub(super) heads: usize,
    pub(super) kv_heads: usize,
    pub(super) head_size: usize,
    pub(super) ffn: usize,
    pub(super) vocabulary: usize,
    /// The number of layers that have experts.
    pub(super) sparse_layers: usize,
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
        let is_sparse = design.experts.iter().flat_map(|experts| &experts.is_sparse);
        let sparse_layers = is_sparse.filter(|&&is_sparse| is_sparse).count();
        let model = Self {
            layers,
            hidden,
            heads,
            kv_heads,
            head_size,
            ffn,
            vocabulary,
            sparse_layers,
            design,
        };
        let experts = model.design.experts.as_ref().map_or(0, |all| all.count + all.shared);
        let widths = [sparse_layers, experts, hidden, model.expert_ffn()].map(|size| size as f64);
        require(3.0 * widths.iter().product::<f64>() <= MAX_PARAMETERS, || {
            format!("its experts have more than the limit of {MAX_PARAMETERS:e} parameters")
        })?;
        Ok(model)
    }

    /// The number of routed experts in a layer, if it is a mixture of experts.
    pub fn experts(&self) -> Option<usize> {
        self.design.experts.as_ref().map(|experts| experts.count)
    }

    /// The embeddings and the output layer can each be a chunk of a pipeline too.
    pub(super) fn most_chunks(&self) -> usize {
        self.layers + 2
    }
}

impl fmt::Display for Transformer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { layers, hidden, heads, kv_heads, ffn, vocabulary, .. } = self;
        write!(f, "{layers} layers of width {hidden}, ")?;
        write!(f, "{heads} heads ({kv_heads} of keys and values), ")?;
        if self.sparse_layers < *layers {
            write!(f, "feed-forward {ffn}, ")?;
        }
        if let Some(Experts { count, active, shared, .. }) = &self.design.experts {
            write!(f, "{active} of {count} experts of width {}", self.expert_ffn())?;
            write!(
                f,
                "{}, ",
                if *shared > 0 { format!(" and {shared} shared") } else { String::new() }
            )?;
        }
        write!(f, "{vocabulary} words")
    }
}
