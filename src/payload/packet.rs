//! What a message can carry, and the plain data that it travels as.

use std::any::Any;
use std::fmt;
use std::sync::{Arc, OnceLock};

use ndarray::{ArcArray, Array, Dimension};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::buffer::dimension;
use super::{Data, Form, Shape, value};
use crate::number::Number;

/// What a message can carry: a number, a `Vec` or an owned or shared array of numbers, a [`Value`],
/// a pair or a triple of payloads, or an `Option` of one. Arrays keep their shape. This trait is sealed.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a payload that trainyard can send",
    label = "not a payload",
    note = "a payload is a number, a `Vec`, `Array` or `ArcArray` of numbers, a pair or a triple of payloads, or an `Option` of one",
    note = "it is given by value, so use `.clone()` or `.to_vec()` on a reference",
    note = "wrap any other serde value in `trainyard::Value`"
)]
pub trait Payload: Send + Sync + 'static + Pack {}

/// Any serde value as a [`Payload`]. Its size is its serialised size.
///
/// Values travel as MessagePack. One that would not come back whole is refused when it is given: a
/// string or a collection of 2³² bytes or items, over 1,024 levels of nesting, or a `Some(None)`.
#[derive(Clone, Debug, PartialEq)]
pub struct Value<V>(pub V);

/// How a [`Payload`] travels. It cannot be named outside the crate.
pub trait Pack: Sized {
    fn packet_form() -> Form;
    fn into_packet(self) -> Result<Packet, String>;
    /// The packet [`fits`](Packet::fits) this type's form.
    fn from_packet(packet: Packet) -> Result<Self, String>;
}

#[derive(Clone, Debug)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub enum Packet {
    One(Form, Data),
    Pair(Box<[Packet; 2]>),
    Triple(Box<[Packet; 3]>),
    Option(Option<Box<Packet>>),
    Note(#[cfg_attr(feature = "mpi", serde(skip))] Note),
}

impl Packet {
    /// The packets directly within it.
    pub(crate) fn parts(&self) -> &[Packet] {
        match self {
            Packet::One(..) | Packet::Option(None) | Packet::Note(_) => &[],
            Packet::Pair(parts) => &parts[..],
            Packet::Triple(parts) => &parts[..],
            Packet::Option(Some(inner)) => std::slice::from_ref(inner),
        }
    }

    pub(crate) fn size(&self) -> usize {
        match self {
            Packet::One(_, data) => data.size(),
            compound => compound.parts().iter().map(Packet::size).sum(),
        }
    }

    pub(crate) fn form(&self) -> Form {
        match self {
            Packet::One(form, _) => form.clone(),
            Packet::Option(inner) => {
                Form::Option(Box::new(inner.as_deref().map_or(Form::Nothing, Packet::form)))
            }
            Packet::Note(_) => Note::packet_form(),
            tuple => Form::Tuple(tuple.parts().iter().map(Packet::form).collect()),
        }
    }

    fn fits(&self, expected: &Form) -> bool {
        match (self, expected) {
            (Packet::Pair(_) | Packet::Triple(_), Form::Tuple(forms)) => {
                let parts = self.parts();
                parts.len() == forms.len()
                    && parts.iter().zip(forms).all(|(part, form)| part.fits(form))
            }
            (Packet::Option(inner), Form::Option(form)) => {
                inner.iter().all(|inner| inner.fits(form))
            }
            (Packet::One(Form::Cells(dtype, shape), _), Form::Array(wanted, axes)) => {
                dtype == wanted && axes.is_none_or(|axes| axes == shape.len())
            }
            // A value from a checkpoint has no type name, since those change between builds.
            (Packet::One(Form::Value(name), _), Form::Value(_)) if name.is_empty() => true,
            (Packet::One(form, _), _) => form == expected,
            (Packet::Note(_), _) => *expected == Note::packet_form(),
            _ => false,
        }
    }

    /// The error goes on from "the message".
    pub(crate) fn unpack<P: Payload>(self) -> Result<P, String> {
        let expected = P::packet_form();
        if !self.fits(&expected) {
            return Err(format!("is {}, not {expected}", self.form()));
        }
        P::from_packet(self)
    }

    fn into_one(self) -> (Shape, Data) {
        match self {
            Packet::One(Form::Cells(_, shape), data) => (shape, data),
            Packet::One(_, data) => (Shape::new(), data),
            _ => unreachable!("the packet fits the type"),
        }
    }
}

/// The result of an `allgather`. The first worker to take it unpacks it for all in the process.
#[derive(Debug)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Gathered {
    pub parts: Vec<Packet>,
    #[cfg_attr(feature = "mpi", serde(skip))]
    unpacked: OnceLock<Box<dyn Any + Send + Sync>>,
}

impl Gathered {
    pub fn new(parts: Vec<Packet>) -> Gathered {
        Gathered { parts, unpacked: OnceLock::new() }
    }

    /// It copies no more than the list, and that only if it is shared.
    pub fn into_parts(self: Arc<Self>) -> Vec<Packet> {
        Arc::try_unwrap(self).map_or_else(|shared| shared.parts.clone(), |own| own.parts)
    }

    pub fn unpack<P: Payload>(mut self: Arc<Self>) -> Result<Arc<[P]>, String> {
        // A worker that shares the parts with no other needs no copy of them.
        if let Some(own) = Arc::get_mut(&mut self).filter(|own| own.unpacked.get().is_none()) {
            return own.parts.drain(..).map(Packet::unpack).collect();
        }
        let unpack =
            || self.parts.iter().cloned().map(Packet::unpack).collect::<Result<Arc<[P]>, String>>();
        let shared = self.unpacked.get_or_init(|| Box::new(unpack()));
        // One worker may ask for `Array`s and another for `ArcArray`s.
        shared.downcast_ref().cloned().unwrap_or_else(unpack)
    }
}

// Otherwise the compiler's error for any type that is no payload would ask for a `Number`.
#[diagnostic::do_not_recommend]
impl<E: Number> Payload for E {}
impl<E: Number> Pack for E {
    fn packet_form() -> Form {
        Form::Cells(E::DTYPE, Shape::new())
    }
    fn into_packet(self) -> Result<Packet, String> {
        Ok(Packet::One(Self::packet_form(), Data::from_slice(&[self])))
    }
    fn from_packet(packet: Packet) -> Result<Self, String> {
        Ok(packet.into_one().1.cells()[0])
    }
}

#[diagnostic::do_not_recommend]
impl<E: Number> Payload for Vec<E> {}
impl<E: Number> Pack for Vec<E> {
    fn packet_form() -> Form {
        Form::Vector(E::DTYPE)
    }
    fn into_packet(self) -> Result<Packet, String> {
        Ok(Packet::One(Self::packet_form(), Data::from_vec(self)))
    }
    fn from_packet(packet: Packet) -> Result<Self, String> {
        Ok(packet.into_one().1.into_vec())
    }
}

macro_rules! arrays {
    ($($type:ident $from_shared:ident),*) => {$(
        #[diagnostic::do_not_recommend]
        impl<E: Number, D: Dimension + 'static> Payload for $type<E, D> {}
        impl<E: Number, D: Dimension + 'static> Pack for $type<E, D> {
            fn packet_form() -> Form {
                Form::Array(E::DTYPE, D::NDIM)
            }
            fn into_packet(self) -> Result<Packet, String> {
                let form = Form::Cells(E::DTYPE, Shape::from_slice(self.shape()));
                Ok(Packet::One(form, Data::from_array(self.into_shared())))
            }
            fn from_packet(packet: Packet) -> Result<Self, String> {
                let (shape, data) = packet.into_one();
                Ok(data.into_array(dimension::<D>(&shape)).$from_shared())
            }
        }
    )*};
}
arrays!(Array into_owned, ArcArray into_shared);

impl<A: Payload, B: Payload> Payload for (A, B) {}
impl<A: Payload, B: Payload> Pack for (A, B) {
    fn packet_form() -> Form {
        Form::Tuple(Box::new([A::packet_form(), B::packet_form()]))
    }
    fn into_packet(self) -> Result<Packet, String> {
        Ok(Packet::Pair(Box::new([self.0.into_packet()?, self.1.into_packet()?])))
    }
    fn from_packet(packet: Packet) -> Result<Self, String> {
        let Packet::Pair(pair) = packet else { unreachable!("the packet fits the type") };
        let [a, b] = *pair;
        Ok((A::from_packet(a)?, B::from_packet(b)?))
    }
}

impl<A: Payload, B: Payload, C: Payload> Payload for (A, B, C) {}
impl<A: Payload, B: Payload, C: Payload> Pack for (A, B, C) {
    fn packet_form() -> Form {
        Form::Tuple(Box::new([A::packet_form(), B::packet_form(), C::packet_form()]))
    }
    fn into_packet(self) -> Result<Packet, String> {
        let (a, b, c) = self;
        Ok(Packet::Triple(Box::new([a.into_packet()?, b.into_packet()?, c.into_packet()?])))
    }
    fn from_packet(packet: Packet) -> Result<Self, String> {
        let Packet::Triple(parts) = packet else { unreachable!("the packet fits the type") };
        let [a, b, c] = *parts;
        Ok((A::from_packet(a)?, B::from_packet(b)?, C::from_packet(c)?))
    }
}

impl<P: Payload> Payload for Option<P> {}
impl<P: Payload> Pack for Option<P> {
    fn packet_form() -> Form {
        Form::Option(Box::new(P::packet_form()))
    }
    fn into_packet(self) -> Result<Packet, String> {
        Ok(Packet::Option(self.map(P::into_packet).transpose()?.map(Box::new)))
    }
    fn from_packet(packet: Packet) -> Result<Self, String> {
        let Packet::Option(inner) = packet else { unreachable!("the packet fits the type") };
        inner.map(|inner| P::from_packet(*inner)).transpose()
    }
}

impl<V: Serialize + DeserializeOwned + Send + Sync + 'static> Payload for Value<V> {}
impl<V: Serialize + DeserializeOwned> Pack for Value<V> {
    fn packet_form() -> Form {
        Form::value::<V>()
    }
    fn into_packet(self) -> Result<Packet, String> {
        Ok(Packet::One(Self::packet_form(), value::encode(&self.0)?))
    }
    fn from_packet(packet: Packet) -> Result<Self, String> {
        value::decode(&packet.into_one().1).map(Value)
    }
}

impl Payload for Note {}
impl Pack for Note {
    /// A checkpoint stores it as a `None`, which fits this form.
    fn packet_form() -> Form {
        Form::Option(Box::new(Form::value::<Note>()))
    }
    fn into_packet(self) -> Result<Packet, String> {
        Ok(Packet::Note(self))
    }
    fn from_packet(packet: Packet) -> Result<Self, String> {
        Ok(if let Packet::Note(note) = packet { note } else { Note::default() })
    }
}

/// A value of a binding's own, such as a call's stack in its language. The library carries it and never
/// looks at it.
///
/// [`Worker::noted`](crate::Worker::noted) attaches one to a call, and a [`Diagnosis`](crate::Diagnosis)
/// gives it back. It is also a [`Payload`](crate::Payload) of no size, so it can travel in a pair with the data that it
/// describes. It stays in this process: under MPI, and through a checkpoint on disk, it arrives empty.
#[derive(Clone, Default)]
pub struct Note(Option<Arc<dyn Any + Send + Sync>>);

impl Note {
    /// A note that holds `value`. The default holds nothing.
    pub fn new(value: impl Any + Send + Sync) -> Note {
        Note(Some(Arc::new(value)))
    }

    /// The value, if there is one of this type.
    pub fn get<T: Any>(&self) -> Option<&T> {
        self.0.as_deref()?.downcast_ref()
    }
}

impl fmt::Debug for Note {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Note")
    }
}
