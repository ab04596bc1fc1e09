//! The one encoding of users' serde values.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Data;

/// MessagePack with named fields, which survives a struct's fields being reordered.
pub(crate) fn encode(value: &impl Serialize) -> Result<Data, String> {
    let bytes = rmp_serde::to_vec_named(value);
    bytes.map(Data::from_vec).map_err(|error| format!("the value cannot be serialised: {error}"))
}

/// Without the names, for the library's own values that are not stored.
pub(crate) fn encode_compactly(value: &impl Serialize) -> Data {
    Data::from_vec(rmp_serde::to_vec(value).expect("plain data serialises"))
}

pub(crate) fn decode<V: DeserializeOwned>(data: &Data) -> Result<V, String> {
    rmp_serde::from_slice(data.bytes())
        .map_err(|error| format!("cannot be read as {}: {error}", std::any::type_name::<V>()))
}
