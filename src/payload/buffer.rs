//! The buffers that a collective can work on in place, and the matrices that a table takes.

use std::mem;

use ndarray::{
    ArcArray, ArcArray2, Array, Array2, ArrayBase, ArrayRef, ArrayRef2, ArrayView, ArrayView2,
    ArrayViewMut, Dimension, Ix2, aview1,
};

use super::{Data, Shape};
use crate::kernels::memory;
use crate::number::Number;

/// Numbers that a collective works on in place: a scalar, a `Vec`, a slice, or an ndarray array or
/// view of any layout. This trait is sealed.
///
/// A `Vec` or an owned array in standard layout travels without a copy. The others are copied.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a buffer that a collective can work on",
    label = "not a buffer",
    note = "a buffer is a number, or a `Vec`, slice, array or ndarray of numbers",
    note = "for several slices at once use `allreduce_each`, and for a serde value `broadcast_value`"
)]
pub trait Buffer: Lend {}

/// How a [`Buffer`] goes to a collective and comes back. It cannot be named outside the crate.
pub trait Lend {
    type Cell: Number;
    /// Whether a broadcast may change the length.
    const RESIZES: bool = false;
    fn extent(&self) -> Shape;
    fn copy_out(&self) -> Data;
    /// Gives up the contents; the buffer may be empty until `take_back`.
    fn lend(&mut self) -> Data {
        self.copy_out()
    }
    fn take_back(&mut self, data: Data, extent: &[usize]);
}

// Without this attribute, the compiler's error for a type that is no buffer would ask for `Lend`.
#[diagnostic::do_not_recommend]
impl<B: Lend + ?Sized> Buffer for B {}

impl<E: Number> Lend for E {
    type Cell = E;
    fn extent(&self) -> Shape {
        Shape::new()
    }
    fn copy_out(&self) -> Data {
        Data::from_slice(&[*self])
    }
    fn take_back(&mut self, data: Data, _: &[usize]) {
        *self = data.cells()[0];
    }
}

/// The methods that all one-dimensional buffers share.
macro_rules! slice_like {
    () => {
        type Cell = E;
        fn extent(&self) -> Shape {
            Shape::from_slice(&[self.len()])
        }
        fn copy_out(&self) -> Data {
            Data::from_slice(self)
        }
    };
}

impl<E: Number> Lend for [E] {
    slice_like!();
    fn take_back(&mut self, data: Data, _: &[usize]) {
        memory::join_into(self, &[data.cells()]);
    }
}

impl<E: Number, const N: usize> Lend for [E; N] {
    slice_like!();
    fn take_back(&mut self, data: Data, _: &[usize]) {
        self.copy_from_slice(data.cells());
    }
}

impl<E: Number> Lend for Vec<E> {
    slice_like!();
    const RESIZES: bool = true;
    fn lend(&mut self) -> Data {
        // Copying a few numbers costs less than sharing their memory with another thread.
        if size_of_val(&self[..]) <= Data::SMALL {
            return self.copy_out();
        }
        Data::from_vec(mem::take(self))
    }
    fn take_back(&mut self, data: Data, _: &[usize]) {
        if data.size() <= Data::SMALL {
            return data.cells().clone_into(self);
        }
        *self = data.into_vec();
    }
}

/// The methods that all ndarray buffers share.
macro_rules! array_like {
    () => {
        type Cell = E;
        fn extent(&self) -> Shape {
            Shape::from_slice(self.shape())
        }
        fn copy_out(&self) -> Data {
            Data::from_view(self)
        }
    };
}

fn overwrite<E: Number, D: Dimension>(array: &mut ArrayRef<E, D>, data: &Data) {
    match array.as_slice_mut() {
        Some(cells) => memory::join_into(cells, &[data.cells()]),
        None => {
            let source = ArrayView::from_shape(array.raw_dim(), data.cells::<E>());
            array.assign(&source.expect("workers agreed on the shape"));
        }
    }
}

pub(super) fn dimension<D: Dimension>(extent: &[usize]) -> D {
    let mut dimension = D::zeros(extent.len());
    dimension.as_array_view_mut().assign(&aview1(extent));
    dimension
}

macro_rules! borrowed_arrays {
    ($($type:ty),*) => {$(
        impl<E: Number, D: Dimension> Lend for $type {
            array_like!();
            fn take_back(&mut self, data: Data, _: &[usize]) {
                overwrite(self, &data);
            }
        }
    )*};
}
borrowed_arrays!(ArrayRef<E, D>, ArrayViewMut<'_, E, D>);

macro_rules! owned_arrays {
    ($($type:ident $from_shared:ident),*) => {$(
        impl<E: Number, D: Dimension> Lend for $type<E, D> {
            array_like!();
            fn lend(&mut self) -> Data {
                // An array without axes cannot be left empty, and another layout is to be kept.
                if self.ndim() == 0 || !self.is_standard_layout() {
                    return self.copy_out();
                }
                let empty = Self::from_elem(D::zeros(self.ndim()), E::zeroed());
                Data::from_array(mem::replace(self, empty).into_shared())
            }
            fn take_back(&mut self, data: Data, extent: &[usize]) {
                if self.is_standard_layout() {
                    *self = data.into_array(dimension::<D>(extent)).$from_shared();
                } else {
                    overwrite(self, &data);
                }
            }
        }
    )*};
}
owned_arrays!(Array into_owned, ArcArray into_shared);

/// A matrix that can be handed to a table. This trait is sealed.
///
/// An owned or shared array in standard layout travels without a copy. References and views
/// are copied.
pub trait IntoMatrix<E>: Matrix<E> {}

/// How an [`IntoMatrix`] is sent. It cannot be named outside the crate.
pub trait Matrix<E> {
    fn matrix_shape(&self) -> (usize, usize);
    fn into_data(self) -> Data;
}

macro_rules! matrices {
    ($([$($generics:tt)*] $type:ty, |$matrix:ident| $data:expr;)*) => {$(
        impl<E: Number, $($generics)*> IntoMatrix<E> for $type {}
        impl<E: Number, $($generics)*> Matrix<E> for $type {
            fn matrix_shape(&self) -> (usize, usize) {
                self.dim()
            }
            fn into_data(self) -> Data {
                let $matrix = self;
                $data
            }
        }
    )*};
}

matrices! {
    [] Array2<E>, |matrix| {
        let is_small = matrix.len() * size_of::<E>() <= Data::SMALL;
        if is_small { Data::from_view(&matrix) } else { Data::from_array(matrix.into_shared()) }
    };
    [] ArcArray2<E>, |matrix| Data::from_array(matrix);
    [] ArrayView2<'_, E>, |matrix| Data::from_view(&matrix);
    [] &ArrayRef2<E>, |matrix| Data::from_view(matrix);
    [S: ndarray::Data<Elem = E>] &ArrayBase<S, Ix2>, |matrix| Data::from_view(matrix);
}
