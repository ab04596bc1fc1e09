//! The one encoding of users' serde values.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::checked::{Allowed, Checked, MOST_LEVELS};
use super::data::Data;

/// MessagePack with named fields, which survives a struct's fields being reordered.
pub(crate) fn encode(value: &impl Serialize) -> Result<Data, String> {
    encode_within(value, Allowed::AT_TOP)
}

fn encode_within(value: &impl Serialize, allowed: Allowed) -> Result<Data, String> {
    let bytes = rmp_serde::to_vec_named(&Checked(value, allowed));
    bytes.map(Data::from_vec).map_err(|error| format!("the value cannot be serialised: {error}"))
}

/// Without the names, for the library's own values that are not stored.
pub(crate) fn encode_compactly(value: &impl Serialize) -> Data {
    let bytes = rmp_serde::to_vec(&Checked(value, Allowed::AT_TOP));
    Data::from_vec(bytes.unwrap_or_else(|error| panic!("a result cannot be sent: {error}")))
}

pub(crate) fn decode<V: DeserializeOwned>(data: &Data) -> Result<V, String> {
    let unreadable = |why| format!("cannot be read as {}: {why}", std::any::type_name::<V>());
    let mut reader = rmp_serde::Deserializer::from_read_ref(data.bytes());
    // A variant is a map round its fields, so one level of the value can be two of the format.
    reader.set_max_depth(2 * MOST_LEVELS + 2);
    let value = V::deserialize(&mut reader).map_err(|error| unreadable(error.to_string()))?;
    // Only at the end of the bytes is there no marker to read.
    match <()>::deserialize(&mut reader) {
        Err(rmp_serde::decode::Error::InvalidMarkerRead(_)) => Ok(value),
        _ => Err(unreadable("bytes are left over after it".to_owned())),
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::ffi::CString;

    use super::*;

    #[test]
    fn every_length_is_held_to_the_limit() {
        fn refusal(value: impl Serialize) -> Option<String> {
            encode_within(&Some([value]), Allowed { len: 3, ..Allowed::AT_TOP }).err()
        }
        struct UnknownLength(usize);
        impl Serialize for UnknownLength {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_seq((0..self.0).filter(|_| true))
            }
        }
        for len in [3, 4] {
            let refusals = [
                refusal("x".repeat(len)),
                refusal(CString::new("x".repeat(len)).unwrap()),
                refusal(vec![0; len]),
                refusal(BTreeMap::from_iter((0..len).zip(0..))),
                refusal(UnknownLength(len)),
            ];
            for refusal in refusals {
                assert_eq!(refusal.is_some_and(|why| why.contains("limit is 3")), len == 4);
            }
        }
    }

    /// This is how a length that was cut to 32 bits shows.
    #[test]
    fn bytes_after_the_value_are_an_error() {
        let data = Data::join(&[encode(&"whole").unwrap(), Data::from_vec(vec![0u8; 7])]);
        assert!(decode::<String>(&data).unwrap_err().contains("bytes are left over"));
    }
}
