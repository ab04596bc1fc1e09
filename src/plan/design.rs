//! What tells the families of models apart, beside their sizes.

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
    /// Each head has a learned score that takes attention away from all tokens.
    pub has_sinks: bool,
    pub experts: Option<Experts>,
    pub latent: Option<Latent>,
}

/// Feed-forward layers of which a router picks a few for each token.
#[derive(Clone, Debug)]
pub struct Experts {
    pub count: usize,
    /// Those that a token is routed to.
    pub active: usize,
    /// Further ones, which every token passes.
    pub shared: usize,
    /// The width of one, if that is not the width of the model's feed-forward layer.
    pub ffn: Option<usize>,
    /// This says for each layer whether it has experts.
    pub is_sparse: Vec<bool>,
}

/// Attention that makes its queries, keys and values from narrow vectors, as DeepSeek's does.
#[derive(Clone, Copy, Debug)]
pub struct Latent {
    /// Without one, queries are made in one product.
    pub query_rank: Option<usize>,
    pub kv_rank: usize,
    /// The part of a key that has the position, and that all heads share.
    pub rotated_size: usize,
    pub value_size: usize,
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
