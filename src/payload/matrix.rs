//! The matrices that a table takes as an initial value or an add.

use ndarray::{ArcArray2, Array2, ArrayBase, ArrayRef2, ArrayView2, Ix2};

use super::Data;
use crate::number::Number;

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
