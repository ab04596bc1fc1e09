//! Reading a Hugging Face `config.json`.

use serde_json::Value;

use super::limits::{MAX_HEADS, MAX_HIDDEN, MAX_LAYERS, MAX_LENGTH};
use super::transformer::{Design, Sizes, Transformer};
use crate::{Error, Result};

const KNOWN: &str = "plan knows the dense decoders gpt2, gpt_neox, mpt, llama, mistral, qwen, \
    qwen2, qwen3, gemma, gemma2 and gemma3_text";
const EXPERT_COUNTS: [&str; 4] =
    ["num_local_experts", "num_experts", "n_routed_experts", "ffn_config.moe_num_experts"];

impl Transformer {
    /// The model that the text of a Hugging Face `config.json` describes, with any `sizes` that are
    /// given in place of its own. `docs/plan.md` lists the families.
    ///
    /// # Errors
    /// `InvalidInput` if it is not JSON, is of another family, or lacks a size.
    pub fn from_config(json: &str, sizes: Sizes) -> Result<Self> {
        sizes.check()?;
        let config = serde_json::from_str(json.trim_start_matches('\u{feff}')).map(ModelConfig);
        let config = config.map_err(|error| Error::invalid(format!("it is not JSON: {error}")))?;
        let design = config.design()?;
        Self::new(config.sizes(sizes)?, design)
    }
}

/// A name with dots reaches into nested objects. A `null` counts as missing.
struct ModelConfig(Value);

impl ModelConfig {
    fn design(&self) -> Result<Design> {
        let Some(kind) = self.text("model_type") else {
            return Err(Error::invalid("it has no model_type, as a Hugging Face config.json has"));
        };
        if EXPERT_COUNTS.iter().any(|name| self.get(name).and_then(Value::as_f64) > Some(1.0)) {
            return Err(Error::invalid(format!("{kind:?} is a mixture of experts; {KNOWN}")));
        }
        let mut design = match kind {
            "gpt2" => Design { family: "GPT-2", ..Design::gpt(self.or("n_positions", 1024)?) },
            "gpt_neox" => {
                let design = Design { family: "GPT-NeoX", ..Design::default() }.with_biases(true);
                self.with_attention_bias(design)?
            }
            "mpt" => self.mpt()?,
            "llama" => {
                Design { has_ffn_bias: self.flag("mlp_bias", false)?, ..self.gated("Llama")? }
            }
            "mistral" => Design { window: self.window(1.0)?, ..self.gated("Mistral")? },
            "qwen" | "qwen2" => Design { has_qkv_bias: true, ..self.qwen()? },
            "qwen3" => {
                let head_size = Some(self.count("head_dim", MAX_HIDDEN)?.unwrap_or(128));
                Design { head_size, has_head_norms: true, ..self.qwen()? }
            }
            "gemma" => self.gemma()?,
            "gemma2" => Design { has_post_norms: true, window: self.window(0.5)?, ..self.gemma()? },
            "gemma3_text" => {
                let window =
                    self.window(1.0 - 1.0 / self.or("sliding_window_pattern", 6)? as f64)?;
                Design { has_post_norms: true, has_head_norms: true, window, ..self.gemma()? }
            }
            _ => return Err(Error::invalid(format!("its model_type is {kind:?}; {KNOWN}"))),
        };
        design.is_tied = self.flag("tie_word_embeddings", design.is_tied)?;
        Ok(design)
    }

    fn mpt(&self) -> Result<Design> {
        let has_positions = self.flag("learned_pos_emb", true)?
            && !self.flag("attn_config.alibi", false)?
            && !self.flag("attn_config.rope", false)?;
        let positions = if has_positions { self.or("max_seq_len", 2048)? } else { 0 };
        let is_gated = self.text("ffn_config.ffn_type") == Some("mptglu");
        let design = Design { family: "MPT", is_gated, ..Design::gpt(positions) };
        Ok(design.with_biases(!self.flag("no_bias", true)?))
    }

    /// Llama's design, from which the later families start.
    fn gated(&self, family: &'static str) -> Result<Design> {
        let head_size = self.count("head_dim", MAX_HIDDEN)?;
        self.with_attention_bias(Design { family, head_size, is_gated: true, ..Design::default() })
    }

    fn qwen(&self) -> Result<Design> {
        // The layers from `max_window_layers` on have the window, if any has.
        let layers = self.count("num_hidden_layers", MAX_LAYERS)?.unwrap_or(1) as f64;
        let without = self.get("max_window_layers").and_then(Value::as_f64).unwrap_or(layers);
        let window = match self.flag("use_sliding_window", false)? {
            true => self.window((1.0 - without / layers).clamp(0.0, 1.0))?,
            false => None,
        };
        Ok(Design { window, ..self.gated("Qwen")? })
    }

    fn gemma(&self) -> Result<Design> {
        let design = self.gated("Gemma")?;
        Ok(Design { head_size: design.head_size.or(Some(256)), is_tied: true, ..design })
    }

    fn with_attention_bias(&self, design: Design) -> Result<Design> {
        let on = self.flag("attention_bias", design.has_qkv_bias)?;
        Ok(Design { has_qkv_bias: on, has_projection_bias: on, ..design })
    }

    fn window(&self, share_of_layers: f64) -> Result<Option<(usize, f64)>> {
        Ok(self.count("sliding_window", MAX_LENGTH)?.map(|length| (length, share_of_layers)))
    }

    fn sizes(&self, given: Sizes) -> Result<Sizes> {
        let kind = self.text("model_type").unwrap_or_default();
        let [layers, hidden, heads, ffn] = match kind {
            "gpt2" => ["n_layer", "n_embd", "n_head", "n_inner"],
            "mpt" => ["n_layers", "d_model", "n_heads", "ffn_config.ffn_hidden_size"],
            _ => ["num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size"],
        };
        let needed = |size: Option<usize>, setting: &str, name: &str, most| {
            let lack =
                || Error::invalid(format!("it has no {name}; add that, or give `{setting}`"));
            size.map_or_else(|| self.count(name, most)?.ok_or_else(lack), Ok)
        };
        let hidden = needed(given.hidden, "hidden", hidden, MAX_HIDDEN)?;
        let ffn = match (given.ffn, kind) {
            (None, "gpt2") => self.or(ffn, 4 * hidden)?,
            (None, "mpt") => self.or(ffn, (self.expansion_ratio()? * hidden as f64) as usize)?,
            // The first Qwen counts the gate and the value together.
            (None, "qwen") => needed(None, "ffn", ffn, MAX_LENGTH)?.div_ceil(2),
            (size, _) => needed(size, "ffn", ffn, MAX_LENGTH)?,
        };
        let kv_heads = match self.text("attn_config.attn_type") {
            Some("multiquery_attention") => Some(1),
            Some("grouped_query_attention") => self.count("attn_config.kv_n_heads", MAX_HEADS)?,
            _ => self.count("num_key_value_heads", MAX_HEADS)?,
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

    fn expansion_ratio(&self) -> Result<f64> {
        let ratio = self.checked("expansion_ratio", "a number from 1 to 128", |value| {
            value.as_f64().filter(|ratio| (1.0..=128.0).contains(ratio))
        });
        Ok(ratio?.unwrap_or(4.0))
    }

    fn count(&self, name: &str, most: usize) -> Result<Option<usize>> {
        self.checked(name, &format!("a whole number from 1 to {most}"), |value| {
            let is_count =
                |count: &f64| count.fract() == 0.0 && (1.0..=most as f64).contains(count);
            value.as_f64().filter(is_count).map(|count| count as usize)
        })
    }

    fn or(&self, name: &str, default: usize) -> Result<usize> {
        Ok(self.count(name, MAX_LENGTH)?.unwrap_or(default))
    }

    fn flag(&self, name: &str, default: bool) -> Result<bool> {
        Ok(self.checked(name, "true or false", Value::as_bool)?.unwrap_or(default))
    }

    fn text(&self, name: &str) -> Option<&str> {
        self.get(name)?.as_str()
    }

    fn checked<T>(
        &self,
        name: &str,
        expected: &str,
        convert: impl Fn(&Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some(value) = self.get(name) else { return Ok(None) };
        let why = || format!("its {name} is {:.60}; it must be {expected}", value.to_string());
        convert(value).map(Some).ok_or_else(|| Error::invalid(why()))
    }

    fn get(&self, name: &str) -> Option<&Value> {
        name.split('.').try_fold(&self.0, Value::get).filter(|value| !value.is_null())
    }
}
