//! The type and shape of what a call carries, which workers must agree on.

use std::borrow::Cow;
use std::fmt;

use smallvec::SmallVec;

use crate::number::Dtype;

pub(crate) type Shape = SmallVec<[usize; 2]>;

/// The lengths of slices that a message shows.
const MOST_LENGTHS: usize = 8;

/// What a call carries, without the contents.
#[derive(Debug, PartialEq, Hash)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub enum Form {
    Nothing,
    /// Numbers in a fixed shape; a scalar has no axes.
    Cells(Dtype, Shape),
    /// A `Vec` of any length.
    Vector(Dtype),
    /// An array of any shape, with this many axes if its type says so.
    Array(Dtype, Option<usize>),
    /// Several slices, of these lengths.
    Slices(Dtype, Shape),
    Tuple(Box<[Form]>),
    /// It holds `Nothing` for a `None` that has been sent, whose type is not known.
    Option(Box<Form>),
    /// A serde value, by the name of its type.
    Value(Cow<'static, str>),
}

/// Every collective clones its form, and the derived clone would copy a shape one axis at a time.
impl Clone for Form {
    #[inline]
    fn clone(&self) -> Form {
        match self {
            Form::Nothing => Form::Nothing,
            Form::Cells(dtype, shape) => Form::Cells(*dtype, Shape::from_slice(shape)),
            Form::Vector(dtype) => Form::Vector(*dtype),
            Form::Array(dtype, axes) => Form::Array(*dtype, *axes),
            Form::Slices(dtype, lengths) => Form::Slices(*dtype, lengths.clone()),
            Form::Tuple(parts) => Form::Tuple(parts.clone()),
            Form::Option(inner) => Form::Option(inner.clone()),
            Form::Value(name) => Form::Value(name.clone()),
        }
    }
}

impl Form {
    pub(crate) fn matrix(dtype: Dtype, (rows, columns): (usize, usize)) -> Form {
        Form::Cells(dtype, Shape::from_buf([rows, columns]))
    }

    #[inline]
    pub(crate) fn is_scalar_or_value(&self) -> bool {
        match self {
            Form::Cells(_, shape) => shape.is_empty(),
            other => matches!(other, Form::Value(_)),
        }
    }

    /// The type of a buffer's numbers. A serde value has none, and travels as bytes.
    #[cfg(feature = "mpi")]
    pub(crate) fn dtype(&self) -> Option<Dtype> {
        use Form::{Array, Cells, Slices, Vector};
        let (Cells(dtype, _) | Vector(dtype) | Array(dtype, _) | Slices(dtype, _)) = self else {
            return None;
        };
        Some(*dtype)
    }

    pub(crate) fn value<V>() -> Form {
        Form::Value(std::any::type_name::<V>().into())
    }
}

impl fmt::Display for Form {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Form::Nothing => Ok(()),
            Form::Cells(dtype, shape) if shape.is_empty() => write!(f, "{dtype}"),
            Form::Cells(dtype, shape) => write!(f, "{dtype}{shape:?}"),
            Form::Vector(dtype) => write!(f, "Vec<{dtype}>"),
            Form::Array(dtype, Some(axes)) => write!(f, "Array{axes}<{dtype}>"),
            Form::Array(dtype, None) => write!(f, "ArrayD<{dtype}>"),
            Form::Slices(dtype, lengths) if lengths.len() > MOST_LENGTHS => {
                let (shown, rest) = lengths.split_at(MOST_LENGTHS);
                write!(f, "{dtype} of lengths {shown:?} and {} more", rest.len())
            }
            Form::Slices(dtype, lengths) => write!(f, "{dtype} of lengths {lengths:?}"),
            Form::Tuple(parts) => {
                write!(f, "({})", Vec::from_iter(parts.iter().map(Form::to_string)).join(", "))
            }
            Form::Option(inner) if **inner == Form::Nothing => f.write_str("None"),
            Form::Option(inner) => write!(f, "Option<{inner}>"),
            Form::Value(name) if name.is_empty() => f.write_str("a Value"),
            Form::Value(name) => f.write_str(&without_paths(name)),
        }
    }
}

/// `Vec<String>` for `alloc::vec::Vec<alloc::string::String>`.
fn without_paths(name: &str) -> String {
    let parts = name.split_inclusive(|c: char| !c.is_alphanumeric() && c != '_' && c != ':');
    parts.map(|part| part.rsplit("::").next().unwrap_or(part)).collect()
}
