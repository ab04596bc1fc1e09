//! Finds the field and the element that a byte of a serialised state belongs to. It reads the
//! MessagePack in place, since a state may be a whole model.

use std::ops::Range;

use rmp::{Marker, decode};
use serde::Deserialize;
use serde::de::IgnoredAny;

/// The characters of a string, and the levels of a path, that a message shows.
const MOST_SHOWN: usize = 40;

pub(super) struct Place {
    /// Such as `.layers[2].bias[7]`.
    pub path: String,
    /// Whether it is a key of the map at `path`.
    pub is_key: bool,
    /// Where the value begins, in this state and in all that are equal up to the byte.
    start: usize,
}

impl Place {
    pub fn of_byte(state: &[u8], byte: usize) -> Place {
        let mut place = Place { path: String::new(), is_key: false, start: 0 };
        for _ in 0..MOST_SHOWN {
            if place.is_key || place.descend(state, byte).is_none() {
                break;
            }
        }
        place
    }

    /// Moves to the item of this list or map that holds the byte, if it is one and has one.
    fn descend(&mut self, state: &[u8], byte: usize) -> Option<()> {
        let mut rest = state.get(self.start..)?;
        let (is_map, len) = container(&mut rest)?;
        let mut before = self.start..state.len() - rest.len();
        for index in 0..u64::from(len) << u8::from(is_map) {
            let item = next_item(state, before.end).filter(|item| item.start <= byte)?;
            if byte < item.end {
                self.enter(state, is_map, index, before, item.start);
                return Some(());
            }
            before = item;
        }
        None
    }

    fn enter(&mut self, state: &[u8], is_map: bool, index: u64, key: Range<usize>, start: usize) {
        (self.start, self.is_key) = (start, is_map && index.is_multiple_of(2));
        let is_field = |name: &&str| {
            name.len() <= MOST_SHOWN && name.chars().all(|c| c.is_alphanumeric() || c == '_')
        };
        self.path += &match rmp_serde::from_slice(&state[key.clone()]).ok().filter(is_field) {
            _ if self.is_key => return,
            _ if !is_map => format!("[{index}]"),
            Some(field) => format!(".{field}"),
            None => format!("[{}]", shown(&state[key]).unwrap_or_default()),
        };
    }

    pub fn value_in(&self, state: &[u8]) -> String {
        state.get(self.start..).and_then(shown).unwrap_or_else(|| "some bytes".to_owned())
    }
}

/// Reads the head of a list or a map: whether it is a map, and its length.
fn container(bytes: &mut &[u8]) -> Option<(bool, u32)> {
    match Marker::from_u8(*bytes.first()?) {
        Marker::FixMap(_) | Marker::Map16 | Marker::Map32 => {
            Some((true, decode::read_map_len(bytes).ok()?))
        }
        _ => Some((false, decode::read_array_len(bytes).ok()?)),
    }
}

fn next_item(state: &[u8], start: usize) -> Option<Range<usize>> {
    let mut rest = &state[start..];
    IgnoredAny::deserialize(&mut rmp_serde::Deserializer::new(&mut rest)).ok()?;
    Some(start..state.len() - rest.len())
}

/// The value that `bytes` begin with.
fn shown(bytes: &[u8]) -> Option<String> {
    if let Some((is_map, len)) = container(&mut &bytes[..]) {
        return Some(format!("a {} of {len}", if is_map { "map" } else { "list" }));
    }
    let text = match Marker::from_u8(*bytes.first()?) {
        Marker::F32 => format!("{:?}", decode::read_f32(&mut &bytes[..]).ok()?),
        Marker::F64 => format!("{:?}", decode::read_f64(&mut &bytes[..]).ok()?),
        _ => rmp_serde::from_slice::<serde_json::Value>(bytes).ok()?.to_string(),
    };
    let cut = text.char_indices().nth(MOST_SHOWN);
    Some(cut.map_or(text.clone(), |(end, _)| format!("{}...", &text[..end])))
}
