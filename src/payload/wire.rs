//! The form in which values go between processes, which have the same build and byte order.

use std::cell::RefCell;

use serde::de::{self, DeserializeOwned};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::Data;
use crate::number::Dtype;

thread_local! {
    /// The attachments of the parcel that is being made, or in reverse of the one that is being
    /// opened. Serde has no other way to pass something to one type deep within a value.
    static ATTACHED: RefCell<Vec<Data>> = const { RefCell::new(Vec::new()) };
}

/// A serialised value. The large runs of numbers in it are not copied, but attached.
#[derive(Clone)]
pub(crate) struct Parcel {
    pub bytes: Vec<u8>,
    pub attached: Vec<Data>,
}

impl Parcel {
    /// From this many bytes, a message of its own costs less than two copies.
    pub const ATTACHED_FROM: usize = 32 << 10;

    pub fn of(value: &impl Serialize) -> Parcel {
        let bytes = postcard::to_io(value, Vec::with_capacity(256));
        Parcel { bytes: bytes.expect("plain data serialises"), attached: ATTACHED.take() }
    }

    pub fn open<T: DeserializeOwned>(mut self) -> T {
        self.attached.reverse();
        ATTACHED.set(self.attached);
        postcard::from_bytes(&self.bytes).expect("all processes run the same build of trainyard")
    }
}

impl Serialize for Data {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.size() < Parcel::ATTACHED_FROM {
            return Some((self.dtype(), serde_bytes::Bytes::new(self.bytes())))
                .serialize(serializer);
        }
        ATTACHED.with_borrow_mut(|attached| attached.push(self.clone()));
        serializer.serialize_none()
    }
}

impl<'de> Deserialize<'de> for Data {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Data, D::Error> {
        let data = match Option::<(Dtype, &[u8])>::deserialize(deserializer)? {
            Some((dtype, bytes)) if bytes.len() <= Data::SMALL => Some(Data::small(dtype, bytes)),
            Some((dtype, bytes)) => Data::from_bytes(dtype, bytes),
            None => ATTACHED.with_borrow_mut(Vec::pop),
        };
        data.ok_or_else(|| de::Error::custom("the numbers are missing"))
    }
}
