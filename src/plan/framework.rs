//! What a framework adds to the figures of a GPU: how well it fuses and overlaps, and what it keeps.
//!
//! `cargo bench --bench plan_fit` fits the constants. `docs/plan.md` says which, and on what.

use super::limits::within;
use crate::{Error, Result};

/// The constants of a training framework.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Framework {
    /// Its name, as `--framework` takes it.
    pub name: &'static str,
    /// How often a forward pass reads or writes each byte of its activations, outside products.
    pub activation_passes: f64,
    /// The same for the logits.
    pub loss_passes: f64,
    /// The same for the copies of tokens that are routed to experts, with the sorting of them.
    pub routing_passes: f64,
    /// How many times faster its flash attention is than the kernels of 2023.
    pub attention_speed: f64,
    /// How many times faster a layer's dense products are in fp8, with their casts.
    pub fp8_speed: f64,
    /// The share of tensor and expert traffic that moves behind computing.
    pub hidden_share: f64,
    /// The least seconds in which the host launches a layer, forward and backward.
    pub launch_seconds: f64,
    /// The share of a layer's dense work that selective recomputing does again.
    pub selective_redone: f64,
    /// The share of a layer's activations, other than scores, that selective recomputing keeps.
    pub selective_kept: f64,
    /// The bytes of a gradient, with any wider copy in which it is summed.
    pub gradient_bytes: f64,
    /// Its activations, as a multiple of those that fused kernels would keep.
    pub activation_factor: f64,
    /// The bytes of a logit, at the height of the loss.
    pub logit_bytes: f64,
    /// Whether a stage of a pipeline gathers sharded weights once a step, and keeps them.
    pub keeps_stage_whole: bool,
}

impl Framework {
    /// This gives the times when no framework is named. It is fitted to all publishers alike.
    pub const TYPICAL: Self = Self {
        name: "typical",
        activation_passes: 5.71,
        loss_passes: 2.11,
        routing_passes: 19.7,
        attention_speed: 1.3,
        fp8_speed: 2.0,
        hidden_share: 0.45,
        launch_seconds: 4.7e-3,
        selective_redone: 0.0,
        selective_kept: 1.0,
        gradient_bytes: 4.0,
        activation_factor: 1.0,
        logit_bytes: 6.0,
        keeps_stage_whole: false,
    };
    /// Megatron-LM and NeMo, with Transformer Engine.
    pub const MEGATRON: Self = Self {
        name: "megatron",
        activation_passes: 3.39,
        loss_passes: 3.0,
        // Transformer Engine reaches 0.44 of an H100's peak.
        attention_speed: 2.44,
        fp8_speed: 1.85,
        hidden_share: 0.66,
        launch_seconds: 0.0,
        ..Self::TYPICAL
    };
    /// torchtitan, mostly compiled.
    pub const TORCHTITAN: Self = Self {
        name: "torchtitan",
        activation_passes: 4.7,
        loss_passes: 3.0,
        attention_speed: 1.04,
        hidden_share: 0.02,
        launch_seconds: 0.0,
        selective_redone: 0.79,
        selective_kept: 0.31,
        activation_factor: EAGER_ACTIVATIONS,
        logit_bytes: 13.3,
        keeps_stage_whole: true,
        ..Self::TYPICAL
    };
    /// Hugging Face's nanotron.
    pub const NANOTRON: Self = Self {
        name: "nanotron",
        activation_passes: 7.52,
        loss_passes: 1.0,
        attention_speed: FLASH_ATTENTION_2,
        hidden_share: 0.0,
        launch_seconds: 4.6e-3,
        // It keeps each gradient in bf16, and its sum in fp32.
        gradient_bytes: 6.0,
        activation_factor: 2.14,
        logit_bytes: 5.7,
        ..Self::TYPICAL
    };
    /// MosaicML's llm-foundry, as it was in 2023.
    pub const LLM_FOUNDRY: Self = Self {
        name: "llm-foundry",
        activation_passes: 3.93,
        loss_passes: 5.5,
        attention_speed: 1.0,
        hidden_share: 0.0,
        launch_seconds: 0.0,
        gradient_bytes: 2.0,
        ..Self::TYPICAL
    };
    /// The models and the Trainer of Hugging Face's transformers. The constants are from a dry run.
    pub const TRANSFORMERS: Self = Self {
        name: "transformers",
        activation_passes: 6.5,
        loss_passes: 6.5,
        attention_speed: FLASH_ATTENTION_2,
        hidden_share: 0.0,
        launch_seconds: Self::NANOTRON.launch_seconds,
        activation_factor: EAGER_ACTIVATIONS,
        logit_bytes: 12.4,
        ..Self::TYPICAL
    };
    /// This lists those that can be named.
    pub const ALL: &[Self] =
        &[Self::MEGATRON, Self::TORCHTITAN, Self::NANOTRON, Self::LLM_FOUNDRY, Self::TRANSFORMERS];

    /// Finds one of [`ALL`](Self::ALL), whatever the case of its name.
    ///
    /// # Errors
    /// `InvalidInput`, which lists the names.
    pub fn named(name: &str) -> Result<Self> {
        let plain = name.to_lowercase().replace('_', "-");
        Self::ALL.iter().copied().find(|known| known.name == plain).ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|known| known.name).collect();
            Error::invalid(format!(
                "`framework` is {name:?}; it must be one of {}",
                names.join(", ")
            ))
        })
    }

    pub(super) fn check(&self) -> Result<()> {
        within("activation_passes", self.activation_passes, 0.0..=1e3)?;
        within("loss_passes", self.loss_passes, 0.0..=1e3)?;
        within("routing_passes", self.routing_passes, 0.0..=1e3)?;
        within("attention_speed", self.attention_speed, 0.01..=100.0)?;
        within("fp8_speed", self.fp8_speed, 0.01..=2.0)?;
        within("hidden_share", self.hidden_share, 0.0..=0.99)?;
        within("launch_seconds", self.launch_seconds, 0.0..=1.0)?;
        within("selective_redone", self.selective_redone, 0.0..=1.0)?;
        within("selective_kept", self.selective_kept, 0.0..=1.0)?;
        within("gradient_bytes", self.gradient_bytes, 0.0..=1e3)?;
        within("activation_factor", self.activation_factor, 0.0..=1e3)?;
        within("logit_bytes", self.logit_bytes, 0.0..=1e3)
    }
}

/// FlashAttention-2 reaches about a third of an H100's peak, and 0.56 of an A100's.
const FLASH_ATTENTION_2: f64 = 1.8;
/// An eager Llama also keeps its norms' inputs in fp32, and the gate after its activation.
const EAGER_ACTIVATIONS: f64 = 1.5;
