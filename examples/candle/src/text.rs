//! A text as numbered characters, cut into windows.

use std::collections::BTreeSet;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use candle_core::{Device, Tensor};
use trainyard::Sampler;

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

pub struct Text {
    /// Every character that occurs, in order. A token is a place in this.
    pub alphabet: Vec<char>,
    tokens: Vec<u32>,
}

impl Text {
    /// Reads a file, which may be compressed with gzip.
    pub fn read(path: &Path) -> Result<Text> {
        let read = || {
            let mut bytes = std::fs::read(path)?;
            if bytes.starts_with(&GZIP_MAGIC) {
                let packed = std::mem::take(&mut bytes);
                flate2::read::MultiGzDecoder::new(&packed[..]).read_to_end(&mut bytes)?;
            }
            decode(bytes)
        };
        Ok(Text::new(&read().with_context(|| format!("{} cannot be read", path.display()))?))
    }

    /// A byte-order mark and the kind of line ends make no difference.
    pub fn new(text: &str) -> Text {
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
        let mut seen = BTreeSet::new();
        seen.extend(text.chars());
        let alphabet = Vec::from_iter(seen);
        let token = |character| alphabet.partition_point(|&other| other < character) as u32;
        Text { tokens: text.chars().map(token).collect(), alphabet }
    }

    /// Draws windows of `context` characters. Those that would make a short batch are left out.
    pub fn sampler(&self, context: usize, batch: usize, seed: u64) -> Result<Sampler> {
        let (len, windows) = (self.tokens.len(), self.tokens.len().saturating_sub(1) / context);
        ensure!(
            windows >= batch,
            "the text has {len} characters, too few for a batch of {batch} windows of {context}"
        );
        Ok(Sampler::new(windows / batch * batch, batch, seed)?)
    }

    /// The tokens of these windows, and the token that follows each.
    pub fn batch(&self, windows: &[usize], context: usize) -> Result<[Tensor; 2]> {
        let [inputs, targets] = [0, 1].map(|shift| {
            let window = |window: &usize| &self.tokens[window * context + shift..][..context];
            let tokens = windows.iter().flat_map(window).copied().collect();
            Tensor::from_vec(tokens, (windows.len(), context), &Device::Cpu)
        });
        Ok([inputs?, targets?])
    }
}

/// UTF-8, or UTF-16 with a byte-order mark.
fn decode(bytes: Vec<u8>) -> Result<String> {
    let unit = match bytes[..] {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        _ => {
            let text = String::from_utf8(bytes).context("it is not UTF-8; save it as that")?;
            ensure!(!text.contains('\0'), "it has zero bytes, so it is not UTF-8 text");
            return Ok(text);
        }
    };
    let (pairs, []) = bytes.as_chunks() else { bail!("it ends within a UTF-16 character") };
    Ok(String::from_utf16(&Vec::from_iter(pairs.iter().map(|&pair| unit(pair))))?)
}
