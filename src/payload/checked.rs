//! A serializer that refuses what MessagePack would write wrongly or could not read back.
//!
//! `rmp_serde` cuts lengths to 32 bits, believes the length that a sequence declares, writes
//! `Some(x)` as plain `x`, and limits nesting only when it reads.

use serde::ser::{self, Error as _, Serialize, Serializer};

/// The most levels of structs, enum variants, sequences and maps inside each other.
pub(super) const MOST_LEVELS: usize = 1024;

/// What is still allowed at one place in a value.
#[derive(Clone, Copy)]
pub(super) struct Allowed {
    pub levels: usize,
    /// The most bytes in a string, and the most items in a sequence or a map.
    pub len: usize,
    /// Whether this place may be written as nil. Directly inside a `Some` it may not.
    pub nil: bool,
}

impl Allowed {
    pub const AT_TOP: Allowed = Allowed { levels: MOST_LEVELS, len: u32::MAX as usize, nil: true };

    fn inside<E: ser::Error>(self) -> Result<Allowed, E> {
        let too_deep = || E::custom(format!("it is nested over {MOST_LEVELS} levels deep"));
        Ok(Allowed { levels: self.levels.checked_sub(1).ok_or_else(too_deep)?, nil: true, ..self })
    }

    fn check_len<E: ser::Error>(self, what: &str, len: usize, unit: &str) -> Result<(), E> {
        let most = self.len;
        let why = || format!("it holds {what} of {len} {unit}, and the limit is {most}; split it");
        if len <= most { Ok(()) } else { Err(E::custom(why())) }
    }

    fn check_nil<E: ser::Error>(self) -> Result<(), E> {
        let why =
            "it holds a Some of None or of a unit, which would come back as None; use an enum";
        if self.nil { Ok(()) } else { Err(E::custom(why)) }
    }
}

/// A value, or a serializer, that is held to what is allowed.
pub(super) struct Checked<T>(pub T, pub Allowed);

impl<T: Serialize + ?Sized> Serialize for Checked<&T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(Checked(serializer, self.1))
    }
}

/// The items of a sequence, a map or a struct, which are counted.
pub(super) struct Items<S> {
    inner: S,
    allowed: Allowed,
    declared: Option<usize>,
    count: usize,
}

impl<S> Items<S> {
    fn start<E: ser::Error>(
        allowed: Allowed,
        declared: Option<usize>,
        start: impl FnOnce() -> Result<S, E>,
    ) -> Result<Self, E> {
        allowed.check_len("a collection", declared.unwrap_or(0), "items")?;
        Ok(Items { allowed: allowed.inside()?, inner: start()?, declared, count: 0 })
    }
}

macro_rules! unchecked {
    ($($method:ident($($argument:ident: $type:ty),*);)*) => {$(
        fn $method(self, $($argument: $type),*) -> Result<S::Ok, S::Error> {
            self.0.$method($($argument),*)
        }
    )*};
}

macro_rules! fixed_length {
    ($($method:ident($($argument:ident: $type:ty),*) -> $items:ident;)*) => {$(
        type $items = Items<S::$items>;

        fn $method(self, $($argument: $type,)* len: usize) -> Result<Self::$items, S::Error> {
            Items::start(self.1, Some(len), || self.0.$method($($argument,)* len))
        }
    )*};
}

type Name = &'static str;

impl<S: Serializer> Serializer for Checked<S> {
    type Ok = S::Ok;
    type Error = S::Error;
    type SerializeSeq = Items<S::SerializeSeq>;
    type SerializeMap = Items<S::SerializeMap>;

    unchecked! {
        serialize_bool(x: bool); serialize_char(x: char); serialize_f32(x: f32); serialize_f64(x: f64);
        serialize_i8(x: i8); serialize_i16(x: i16); serialize_i32(x: i32); serialize_i64(x: i64);
        serialize_u8(x: u8); serialize_u16(x: u16); serialize_u32(x: u32); serialize_u64(x: u64);
        serialize_i128(x: i128); serialize_u128(x: u128);
        serialize_unit_struct(name: Name);
        serialize_unit_variant(name: Name, index: u32, variant: Name);
    }

    fixed_length! {
        serialize_tuple() -> SerializeTuple;
        serialize_tuple_struct(name: Name) -> SerializeTupleStruct;
        serialize_tuple_variant(name: Name, index: u32, variant: Name) -> SerializeTupleVariant;
        serialize_struct(name: Name) -> SerializeStruct;
        serialize_struct_variant(name: Name, index: u32, variant: Name) -> SerializeStructVariant;
    }

    fn serialize_seq(self, len: Option<usize>) -> Result<Self::SerializeSeq, S::Error> {
        Items::start(self.1, len, || self.0.serialize_seq(len))
    }

    fn serialize_map(self, len: Option<usize>) -> Result<Self::SerializeMap, S::Error> {
        Items::start(self.1, len, || self.0.serialize_map(len))
    }

    fn serialize_str(self, text: &str) -> Result<S::Ok, S::Error> {
        self.1.check_len("a string", text.len(), "bytes")?;
        self.0.serialize_str(text)
    }

    fn serialize_bytes(self, bytes: &[u8]) -> Result<S::Ok, S::Error> {
        self.1.check_len("a byte string", bytes.len(), "bytes")?;
        self.0.serialize_bytes(bytes)
    }

    fn serialize_none(self) -> Result<S::Ok, S::Error> {
        self.1.check_nil()?;
        self.0.serialize_none()
    }

    fn serialize_unit(self) -> Result<S::Ok, S::Error> {
        self.1.check_nil()?;
        self.0.serialize_unit()
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<S::Ok, S::Error> {
        self.0.serialize_some(&Checked(value, Allowed { nil: false, ..self.1 }))
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(
        self,
        name: Name,
        value: &T,
    ) -> Result<S::Ok, S::Error> {
        self.0.serialize_newtype_struct(name, &Checked(value, self.1))
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        name: Name,
        index: u32,
        variant: Name,
        value: &T,
    ) -> Result<S::Ok, S::Error> {
        self.0.serialize_newtype_variant(name, index, variant, &Checked(value, self.1.inside()?))
    }

    fn is_human_readable(&self) -> bool {
        self.0.is_human_readable()
    }
}

/// Each method is given with the number of items that a call of it adds.
macro_rules! items {
    ($($trait:ident { $($method:ident($($key:ident)?) $count:literal)* })*) => {$(
        impl<S: ser::$trait> ser::$trait for Items<S> {
            type Ok = S::Ok;
            type Error = S::Error;

            $(fn $method<T: Serialize + ?Sized>(
                &mut self,
                $($key: Name,)?
                value: &T,
            ) -> Result<(), S::Error> {
                self.count += $count;
                self.inner.$method($($key,)? &Checked(value, self.allowed))
            })*

            fn end(self) -> Result<S::Ok, S::Error> {
                let count = self.count;
                self.allowed.check_len("a collection", count, "items")?;
                match self.declared.filter(|&declared| declared != count) {
                    None => self.inner.end(),
                    Some(declared) => Err(S::Error::custom(format!(
                        "it holds a collection that declares {declared} items and gives {count}"
                    ))),
                }
            }
        }
    )*};
}

items! {
    SerializeSeq { serialize_element() 1 }
    SerializeTuple { serialize_element() 1 }
    SerializeTupleStruct { serialize_field() 1 }
    SerializeTupleVariant { serialize_field() 1 }
    SerializeMap { serialize_key() 1 serialize_value() 0 }
    SerializeStruct { serialize_field(key) 1 }
    SerializeStructVariant { serialize_field(key) 1 }
}
