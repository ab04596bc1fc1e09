//! Reading a Hugging Face `config.json`.

mod families;
mod fields;

use serde_json::Value;

use self::families::{FAMILIES, Family};
use self::fields::Fields;
use super::limits::{MAX_HEADS, MAX_HIDDEN, MAX_LAYERS, MAX_LENGTH};
use super::transformer::{Sizes, Transformer};
use crate::error::require;
use crate::{Error, Result};

const EXPERT_COUNTS: [&str; 4] =
    ["num_local_experts", "num_experts", "n_routed_experts", "ffn_config.moe_num_experts"];

impl Transformer {
    /// The model that the text of a Hugging Face `config.json` describes, with any `sizes` that are
    /// given in place of its own. `docs/plan.md` lists the families.
    ///
    /// # Errors
    /// `InvalidInput` if it is not JSON, is of another family, is quantised, or lacks a size.
    pub fn from_config(json: &str, sizes: Sizes) -> Result<Self> {
        sizes.check()?;
        let fields = serde_json::from_str(json.trim_start_matches('\u{feff}')).map(Fields);
        let fields = fields.map_err(|error| Error::invalid(format!("it is not JSON: {error}")))?;
        let family = family_of(&fields)?;
        for name in ["quantization_config", "quantization", "compression_config"] {
            require(fields.get(name).is_none(), || {
                format!(
                    "it has a {name}, and plan does not model quantised weights; to plan the \
                     training of all its weights in bf16 or fp8, remove that entry"
                )
            })?;
        }
        let sizes = sizes_of(&fields, family, sizes)?;
        let mut design = (family.design)(&fields, sizes.layers.unwrap_or(1))?;
        design.is_tied = fields.flag("tie_word_embeddings", design.is_tied)?;
        let has_experts = |name: &&str| fields.get(name).and_then(Value::as_f64) > Some(1.0);
        require(design.experts.is_some() || !EXPERT_COUNTS.iter().any(has_experts), || {
            format!(
                "it is a mixture of experts, which plan does not know {:?} to be",
                family.model_type
            )
        })?;
        Self::new(sizes, design)
    }
}

fn family_of(fields: &Fields) -> Result<&'static Family> {
    let Some(kind) = fields.text("model_type") else {
        return Err(Error::invalid("it has no model_type, as a Hugging Face config.json has"));
    };
    FAMILIES.iter().find(|family| family.model_type == kind).ok_or_else(|| {
        let known = FAMILIES.map(|family| family.model_type).join(", ");
        Error::invalid(format!("its model_type is {kind:?}; plan knows {known}"))
    })
}

fn sizes_of(fields: &Fields, family: &Family, given: Sizes) -> Result<Sizes> {
    let kind = family.model_type;
    let [layers, hidden, heads, ffn] = match kind {
        "gpt2" => ["n_layer", "n_embd", "n_head", "n_inner"],
        "mpt" => ["n_layers", "d_model", "n_heads", "ffn_config.ffn_hidden_size"],
        _ => ["num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size"],
    };
    let needed = |size: Option<usize>, setting: &str, name: &str, most| {
        let lack = || Error::invalid(format!("it has no {name}; add that, or give `{setting}`"));
        size.map_or_else(|| fields.count(name, most)?.ok_or_else(lack), Ok)
    };
    let hidden = needed(given.hidden, "hidden", hidden, MAX_HIDDEN)?;
    let ffn = match (given.ffn, kind) {
        (None, "gpt2") => fields.or(ffn, 4 * hidden)?,
        (None, "mpt") => fields.or(ffn, (expansion_ratio(fields)? * hidden as f64) as usize)?,
        // The first Qwen counts the gate and the value together.
        (None, "qwen") => needed(None, "ffn", ffn, MAX_LENGTH)?.div_ceil(2),
        (size, _) => needed(size, "ffn", ffn, MAX_LENGTH)?,
    };
    let kv_heads = match (kind, fields.text("attn_config.attn_type")) {
        ("mpt", Some("multiquery_attention")) => Some(1),
        ("mpt", Some("grouped_query_attention")) => {
            fields.count("attn_config.kv_n_heads", MAX_HEADS)?
        }
        ("gpt2" | "gpt_neox" | "mpt" | "deepseek_v3", _) => None,
        _ => fields.optional("num_key_value_heads", MAX_HEADS, family.kv_heads)?,
    };
    Ok(Sizes {
        layers: Some(needed(given.layers, "layers", layers, MAX_LAYERS)?),
        hidden: Some(hidden),
        heads: Some(needed(given.heads, "heads", heads, MAX_HEADS)?),
        kv_heads: given.kv_heads.or(kv_heads),
        ffn: Some(ffn),
        vocabulary: Some(needed(given.vocabulary, "vocabulary", "vocab_size", MAX_LENGTH)?),
    })
}

fn expansion_ratio(fields: &Fields) -> Result<f64> {
    let ratio = fields.checked("expansion_ratio", "a number from 1 to 128", |value| {
        value.as_f64().filter(|ratio| (1.0..=128.0).contains(ratio))
    });
    Ok(ratio?.unwrap_or(4.0))
}
