//! The counts of a model: its parameters, its arithmetic, and the widths of its activations.

use std::ops::Range;

use super::Transformer;
use super::design::{Experts, Latent};

/// Routed experts are spread over GPUs in another way than all else.
#[derive(Clone, Copy, Default)]
pub struct Parameters {
    pub common: usize,
    pub routed: usize,
}

impl Transformer {
    /// The number of its parameters, with all experts.
    pub fn parameters(&self) -> usize {
        let all = self.all_parameters();
        all.common + all.routed
    }

    pub(super) fn all_parameters(&self) -> Parameters {
        let output = if self.design.is_tied { 0 } else { self.word_matrix() };
        let mut all = self.layer_parameters(self.layers, self.sparse_layers);
        all.common += self.embeddings() + self.norm() + output;
        all
    }

    /// Those of so many `layers`, of which `sparse` have experts.
    pub(super) fn layer_parameters(&self, layers: usize, sparse: usize) -> Parameters {
        let each = self.attention_matrices() + self.layer_vectors();
        let mut common = layers * each + (layers - sparse) * self.feed_forward(self.ffn);
        let mut routed = 0;
        if let Some(Experts { count, shared, .. }) = self.design.experts {
            let router = count * (self.hidden + usize::from(self.design.has_ffn_bias));
            let expert = self.feed_forward(self.expert_ffn());
            common += sparse * router + sparse * shared * expert;
            routed = sparse * count * expert;
        }
        Parameters { common, routed }
    }

    pub(super) fn largest_layer(&self) -> Parameters {
        self.layer_parameters(1, self.sparse_layers.min(1))
    }

    /// The number of these layers that have experts.
    pub(super) fn sparse_among(&self, layers: Range<usize>) -> usize {
        let Some(experts) = &self.design.experts else { return 0 };
        experts.is_sparse[layers].iter().filter(|&&is_sparse| is_sparse).count()
    }

    /// The parameters that turn words and positions into vectors.
    pub(super) fn embeddings(&self) -> usize {
        self.word_matrix() + self.design.learned_positions * self.hidden
    }

    pub(super) fn word_matrix(&self) -> usize {
        self.vocabulary * self.hidden
    }

    /// The weights by which a mean layer multiplies every token, outside its routed experts.
    pub(super) fn common_matrices(&self) -> f64 {
        let router = self.per_layer(|experts| experts.count);
        let inner = self.ffn_matrices() as f64 * self.common_ffn() + router;
        self.attention_matrices() as f64 + self.hidden as f64 * inner
    }

    /// The weights by which a mean layer's routed experts multiply a token.
    pub(super) fn routed_matrices(&self) -> f64 {
        self.routed_width() * (self.ffn_matrices() * self.expert_ffn()) as f64
    }

    /// The numbers that a mean layer sends to its experts for a token.
    pub(super) fn routed_width(&self) -> f64 {
        self.hidden as f64 * self.per_layer(|experts| experts.active)
    }

    /// The numbers that a mean layer keeps for a token, inside attention and the feed-forward layer.
    pub(super) fn inner_width(&self) -> f64 {
        let ranks = self.design.latent.map_or(0, |it| it.query_rank.unwrap_or(0) + it.kv_rank);
        let attention = self.attention_width() + self.kv_width() + 2 * ranks;
        let routed = self.per_layer(|experts| experts.active * self.expert_ffn());
        attention as f64 + self.ffn_matrices() as f64 * (self.common_ffn() + routed)
    }

    /// The width of a token's queries, and of what attention gives for it.
    pub(super) fn attention_width(&self) -> usize {
        self.heads * (self.head_size + self.value_size())
    }

    /// The width of a token's keys and values.
    pub(super) fn kv_width(&self) -> usize {
        self.kv_heads * (self.head_size + self.value_size())
    }

    pub(super) fn expert_ffn(&self) -> usize {
        self.design.experts.as_ref().and_then(|experts| experts.ffn).unwrap_or(self.ffn)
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
        let attention = self.attention_width() as f64 * 2.0 * self.attended(sequence);
        let layer = self.common_matrices() + self.routed_matrices() + attention;
        6.0 * (self.layers as f64 * layer + self.word_matrix() as f64)
    }

    /// The mean over all layers of a figure that only those with experts have.
    fn per_layer(&self, figure: impl Fn(&Experts) -> usize) -> f64 {
        let figure = self.design.experts.as_ref().map_or(0, figure);
        figure as f64 * self.sparse_layers as f64 / self.layers as f64
    }

    /// The mean width of the feed-forward layers that every token passes.
    fn common_ffn(&self) -> f64 {
        let dense = ((self.layers - self.sparse_layers) * self.ffn) as f64 / self.layers as f64;
        dense + self.per_layer(|experts| experts.shared * self.expert_ffn())
    }

    fn feed_forward(&self, width: usize) -> usize {
        let biases = (self.ffn_matrices() - 1) * width + self.hidden;
        self.ffn_matrices() * self.hidden * width + usize::from(self.design.has_ffn_bias) * biases
    }

    fn attention_matrices(&self) -> usize {
        let output = self.heads * self.value_size() * self.hidden;
        let queries = self.heads * self.head_size;
        let Some(Latent { query_rank, kv_rank, rotated_size, .. }) = self.design.latent else {
            return self.hidden * (queries + self.kv_width()) + output;
        };
        let queries =
            query_rank.map_or(self.hidden * queries, |rank| rank * (self.hidden + queries));
        let widening = kv_rank * (self.kv_width() - self.kv_heads * rotated_size);
        queries + self.hidden * (kv_rank + rotated_size) + widening + output
    }

    /// A layer's norms, and attention's biases.
    fn layer_vectors(&self) -> usize {
        let design = &self.design;
        let (ranks, biased) = match design.latent {
            Some(Latent { query_rank, kv_rank, rotated_size, .. }) => {
                let ranks = query_rank.unwrap_or(0) + kv_rank;
                (ranks, ranks + rotated_size)
            }
            None => (0, self.heads * self.head_size + self.kv_width()),
        };
        let vectors = [
            (true, 2 * self.norm() + ranks),
            (design.has_post_norms, 2 * self.norm()),
            (design.has_head_norms, 2 * self.head_size),
            (design.has_qkv_bias, biased),
            (design.has_projection_bias, self.hidden),
            (design.has_sinks, self.heads),
        ];
        vectors.into_iter().filter_map(|(is_there, size)| is_there.then_some(size)).sum()
    }

    fn value_size(&self) -> usize {
        self.design.latent.map_or(self.head_size, |latent| latent.value_size)
    }

    fn ffn_matrices(&self) -> usize {
        if self.design.is_gated { 3 } else { 2 }
    }

    fn norm(&self) -> usize {
        self.hidden * if self.design.has_norm_bias { 2 } else { 1 }
    }
}
