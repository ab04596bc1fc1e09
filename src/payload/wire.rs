//! The form in which values go between processes, which have the same build and byte order.

use std::cell::RefCell;

use serde::de::{self, DeserializeOwned};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::Data;
use crate::kernels::memory;
use crate::number::Dtype;

thread_local! {
    /// The attachments of the parcel that is being made or opened. Opening takes them from the back.
    /// Serde has no other way to pass something to one type deep within a value.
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
    const ATTACHED_FROM: usize = 32 << 10;
    /// So that the list of attachments is short. Any further runs are copied.
    pub const MOST_ATTACHED: usize = 1024;

    pub fn of(value: &impl Serialize) -> Parcel {
        let bytes = postcard::to_extend(value, Vec::with_capacity(256));
        Parcel { bytes: bytes.expect("plain data serialises"), attached: ATTACHED.take() }
    }

    pub fn open<T: DeserializeOwned>(self) -> T {
        Parcel::read(&self.bytes, self.attached)
    }

    /// Opens a parcel whose bytes lie elsewhere.
    pub fn read<T: DeserializeOwned>(bytes: &[u8], mut attached: Vec<Data>) -> T {
        attached.reverse();
        ATTACHED.set(attached);
        postcard::from_bytes(bytes).expect("all processes run the same build of trainyard")
    }
}

impl Serialize for Data {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let is_full = || ATTACHED.with_borrow(Vec::len) == Parcel::MOST_ATTACHED;
        if self.size() < Parcel::ATTACHED_FROM || is_full() {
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
            Some((dtype, bytes)) => {
                Data::zeroed(dtype, bytes.len() / dtype.size()).map(|mut data| {
                    memory::join_into(data.bytes_mut(), &[bytes]);
                    data
                })
            }
            None => ATTACHED.with_borrow_mut(Vec::pop),
        };
        data.ok_or_else(|| de::Error::custom("the numbers are missing"))
    }
}
