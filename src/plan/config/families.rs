//! The design of each family of models, with the defaults that transformers gives it.

use super::fields::Fields;
use crate::Result;
use crate::plan::design::{Design, Experts, Latent};
use crate::plan::limits::{MAX_EXPERTS, MAX_HIDDEN, MAX_LAYERS, MAX_LENGTH};

pub struct Family {
    pub model_type: &'static str,
    /// The default of `num_key_value_heads`, if that is not the number of heads.
    pub kv_heads: Option<usize>,
    /// It is given the number of layers.
    pub design: fn(&Fields, usize) -> Result<Design>,
}

const fn family(
    model_type: &'static str,
    kv_heads: Option<usize>,
    design: fn(&Fields, usize) -> Result<Design>,
) -> Family {
    Family { model_type, kv_heads, design }
}

pub const FAMILIES: [Family; 15] = [
    family("gpt2", None, gpt2),
    family("gpt_neox", None, gpt_neox),
    family("mpt", None, mpt),
    family("llama", None, llama),
    family("mistral", Some(8), mistral),
    family("qwen", None, qwen2),
    family("qwen2", Some(32), qwen2),
    family("qwen3", Some(32), qwen3),
    family("gemma", Some(16), gemma),
    family("gemma2", Some(4), gemma2),
    family("gemma3_text", Some(4), gemma3),
    family("mixtral", Some(8), mixtral),
    family("qwen3_moe", Some(4), qwen3_moe),
    family("gpt_oss", Some(8), gpt_oss),
    family("deepseek_v3", None, deepseek_v3),
];

const USUAL_WINDOW: Option<usize> = Some(4096);

fn gpt2(fields: &Fields, _: usize) -> Result<Design> {
    Ok(Design { family: "GPT-2", ..Design::gpt(fields.or("n_positions", 1024)?) })
}

fn gpt_neox(fields: &Fields, _: usize) -> Result<Design> {
    let design = Design { family: "GPT-NeoX", ..Design::default() }.with_biases(true);
    with_attention_bias(fields, design, true)
}

fn mpt(fields: &Fields, _: usize) -> Result<Design> {
    let has_positions = fields.flag("learned_pos_emb", true)?
        && !fields.flag("attn_config.alibi", false)?
        && !fields.flag("attn_config.rope", false)?;
    let positions = if has_positions { fields.or("max_seq_len", 2048)? } else { 0 };
    let is_gated = fields.text("ffn_config.ffn_type") == Some("mptglu");
    let design = Design { family: "MPT", is_gated, ..Design::gpt(positions) };
    Ok(design.with_biases(!fields.flag("no_bias", true)?))
}

fn llama(fields: &Fields, _: usize) -> Result<Design> {
    let has_ffn_bias = fields.flag("mlp_bias", false)?;
    with_attention_bias(fields, Design { has_ffn_bias, ..gated(fields, "Llama", None)? }, false)
}

fn mistral(fields: &Fields, layers: usize) -> Result<Design> {
    let window = window(fields, USUAL_WINDOW, layers, |_| true)?;
    Ok(Design { window, ..gated(fields, "Mistral", None)? })
}

fn qwen2(fields: &Fields, layers: usize) -> Result<Design> {
    let first = fields.whole("max_window_layers", 0, MAX_LENGTH)?.unwrap_or(28);
    let window = match fields.flag("use_sliding_window", false)? {
        true => window(fields, USUAL_WINDOW, layers, |layer| layer >= first)?,
        false => None,
    };
    Ok(Design { window, has_qkv_bias: true, ..gated(fields, "Qwen", None)? })
}

fn qwen3(fields: &Fields, layers: usize) -> Result<Design> {
    let design = qwen2(fields, layers)?;
    let head_size = design.head_size.or(Some(128));
    with_attention_bias(fields, Design { head_size, has_head_norms: true, ..design }, false)
}

fn gemma(fields: &Fields, _: usize) -> Result<Design> {
    let design = Design { is_tied: true, ..gated(fields, "Gemma", Some(256))? };
    with_attention_bias(fields, design, false)
}

fn gemma2(fields: &Fields, layers: usize) -> Result<Design> {
    let window = window(fields, USUAL_WINDOW, layers, |layer| layer % 2 == 0)?;
    Ok(Design { has_post_norms: true, window, ..gemma(fields, layers)? })
}

fn gemma3(fields: &Fields, layers: usize) -> Result<Design> {
    let period = fields.or("sliding_window_pattern", 6)?;
    let window = window(fields, USUAL_WINDOW, layers, |layer| !(layer + 1).is_multiple_of(period))?;
    Ok(Design { has_post_norms: true, has_head_norms: true, window, ..gemma(fields, layers)? })
}

fn mixtral(fields: &Fields, layers: usize) -> Result<Design> {
    let experts = Some(experts(fields, [8, 2], vec![true; layers])?);
    let window = fields.count("sliding_window", MAX_LENGTH)?.map(|length| (length, 1.0));
    Ok(Design { experts, window, ..gated(fields, "Mixtral", None)? })
}

fn qwen3_moe(fields: &Fields, layers: usize) -> Result<Design> {
    let period = fields.or("decoder_sparse_step", 1)?;
    let dense =
        fields.list("mlp_only_layers", "layers", |layer| layer.as_u64())?.unwrap_or_default();
    let is_sparse =
        |layer: usize| (layer + 1).is_multiple_of(period) && !dense.contains(&(layer as u64));
    let experts = Experts {
        ffn: Some(fields.or("moe_intermediate_size", 768)?),
        ..experts(fields, [128, 8], (0..layers).map(is_sparse).collect())?
    };
    let length = fields.optional("sliding_window", MAX_LENGTH, USUAL_WINDOW)?;
    let has_window = fields.flag("use_sliding_window", false)?;
    let design = Design {
        experts: Some(experts),
        window: length.filter(|_| has_window).map(|length| (length, 1.0)),
        has_head_norms: true,
        ..gated(fields, "Qwen", None)?
    };
    with_attention_bias(fields, design, false)
}

fn gpt_oss(fields: &Fields, layers: usize) -> Result<Design> {
    let design = Design {
        experts: Some(experts(fields, [128, 4], vec![true; layers])?),
        window: window(fields, Some(128), layers, |layer| layer % 2 == 0)?,
        has_ffn_bias: true,
        has_sinks: true,
        ..gated(fields, "gpt-oss", Some(64))?
    };
    with_attention_bias(fields, design, true)
}

fn deepseek_v3(fields: &Fields, layers: usize) -> Result<Design> {
    let dense = fields.whole("first_k_dense_replace", 0, MAX_LAYERS)?.unwrap_or(3);
    let experts = Experts {
        ffn: Some(fields.or("moe_intermediate_size", 2048)?),
        shared: fields.whole("n_shared_experts", 0, MAX_EXPERTS)?.unwrap_or(1),
        ..experts(fields, [256, 8], (0..layers).map(|layer| layer >= dense).collect())?
    };
    let size = |name, default| fields.count(name, MAX_HIDDEN).map(|size| size.unwrap_or(default));
    let latent = Latent {
        query_rank: fields.optional("q_lora_rank", MAX_HIDDEN, Some(1536))?,
        kv_rank: size("kv_lora_rank", 512)?,
        rotated_size: size("qk_rope_head_dim", 64)?,
        value_size: size("v_head_dim", 128)?,
    };
    let design = Design {
        family: "DeepSeek",
        head_size: Some(size("qk_nope_head_dim", 128)? + latent.rotated_size),
        is_gated: true,
        experts: Some(experts),
        latent: Some(latent),
        ..Design::default()
    };
    with_attention_bias(fields, design, false)
}

/// Llama's design, from which the later families start.
fn gated(fields: &Fields, family: &'static str, head_size: Option<usize>) -> Result<Design> {
    let head_size = fields.optional("head_dim", MAX_HIDDEN, head_size)?;
    Ok(Design { family, head_size, is_gated: true, ..Design::default() })
}

fn with_attention_bias(fields: &Fields, design: Design, default: bool) -> Result<Design> {
    let on = fields.flag("attention_bias", default)?;
    Ok(Design { has_qkv_bias: on, has_projection_bias: on, ..design })
}

/// `is_sliding` says which layers have the window, unless the file lists them.
fn window(
    fields: &Fields,
    default: Option<usize>,
    layers: usize,
    is_sliding: impl Fn(usize) -> bool,
) -> Result<Option<(usize, f64)>> {
    let listed = fields.list("layer_types", "full_attention and sliding_attention", |kind| {
        [("full_attention", false), ("sliding_attention", true)]
            .into_iter()
            .find_map(|(name, is_sliding)| (kind == name).then_some(is_sliding))
    })?;
    let kinds = listed.filter(|kinds| !kinds.is_empty());
    let kinds = kinds.unwrap_or_else(|| (0..layers).map(is_sliding).collect());
    let share = kinds.iter().filter(|&&is_sliding| is_sliding).count() as f64 / kinds.len() as f64;
    Ok(fields.optional("sliding_window", MAX_LENGTH, default)?.map(|length| (length, share)))
}

/// The defaults are those of all experts, and of those that a token goes to.
fn experts(fields: &Fields, [count, active]: [usize; 2], is_sparse: Vec<bool>) -> Result<Experts> {
    let mut given = None;
    for name in super::EXPERT_COUNTS {
        given = given.or(fields.count(name, MAX_EXPERTS)?);
    }
    let count = given.unwrap_or(count);
    let active = fields.count("num_experts_per_tok", count)?.unwrap_or(active.min(count));
    Ok(Experts { count, active, shared: 0, ffn: None, is_sparse })
}
