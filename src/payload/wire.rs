//! The serialised form of data between processes, which have the same byte order.

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::Data;
use crate::kernels::memory;
use crate::number::Dtype;

/// MessagePack's byte strings end at 4 GiB.
const CHUNK: usize = 1 << 30;

struct Bytes<'a>(&'a [u8]);

impl Serialize for Bytes<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self.0)
    }
}

impl Serialize for Data {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (self.dtype(), self.bytes().chunks(CHUNK).map(Bytes).collect::<Vec<_>>())
            .serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Data {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Data, D::Error> {
        let (dtype, chunks) = <(Dtype, Vec<&[u8]>)>::deserialize(deserializer)?;
        let len = chunks.iter().map(|chunk| chunk.len()).sum::<usize>() / dtype.size();
        let mut data =
            Data::zeroed(dtype, len).ok_or_else(|| de::Error::custom("out of memory"))?;
        memory::join_into(data.bytes_mut(), &chunks);
        Ok(data)
    }
}
