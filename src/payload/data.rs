//! A run of numbers of any one type: what every envelope carries.

use std::any::Any;
use std::fmt;
use std::ops::Range;

use ndarray::{ArcArray, ArcArray1, ArrayRef, Axis, Dimension, IntoDimension};
use smallvec::SmallVec;

use crate::kernels::fold::fold;
use crate::kernels::memory;
use crate::kernels::vector::are_finite;
use crate::number::{Dtype, Number, Op, all_numbers, with_dtype, with_float};

macro_rules! data {
    ($($name:ident $type:ty),*) => {
        /// Contiguous elements. A clone shares them until either side writes.
        #[derive(Clone)]
        pub enum Data { Small(Small), $($name(ArcArray1<$type>)),* }

        impl Data {
            /// Takes the array out of `cells`, an `Option<ArcArray1<_>>` of the given type.
            #[inline]
            fn wrap(dtype: Dtype, cells: &mut dyn Any) -> Option<Data> {
                match dtype {
                    $(Dtype::$name => cells.downcast_mut::<Option<_>>()?.take().map(Data::$name)),*
                }
            }

            /// Moves the array into `cells`, if that is an `Option<ArcArray1<_>>` of its type.
            #[inline]
            fn unwrap(self, cells: &mut dyn Any) -> Option<()> {
                match self {
                    Data::Small(_) => return None,
                    $(Data::$name(own) => *cells.downcast_mut()? = Some(own)),*
                }
                Some(())
            }

            // For any one `E`, the compiler keeps a single arm of these two.
            #[inline]
            pub(crate) fn cells<E: Number>(&self) -> &[E] {
                match self {
                    Data::Small(small) if small.dtype == E::DTYPE => {
                        &bytemuck::cast_slice(&small.words)[..small.len.into()]
                    }
                    $(Data::$name(cells) if E::DTYPE == Dtype::$name => {
                        bytemuck::cast_slice(cells.as_slice().expect(CONTIGUOUS))
                    })*
                    _ => panic!("{AGREED}"),
                }
            }

            /// Copies the elements first if they are shared.
            #[inline]
            pub(crate) fn cells_mut<E: Number>(&mut self) -> &mut [E] {
                match self {
                    Data::Small(small) if small.dtype == E::DTYPE => {
                        &mut bytemuck::cast_slice_mut(&mut small.words)[..small.len.into()]
                    }
                    $(Data::$name(cells) if E::DTYPE == Dtype::$name => {
                        if !cells.is_unique() {
                            *cells = memory::joined(&[cells.as_slice().expect(CONTIGUOUS)]).into();
                        }
                        bytemuck::cast_slice_mut(cells.as_slice_mut().expect(CONTIGUOUS))
                    })*
                    _ => panic!("{AGREED}"),
                }
            }

            #[inline]
            pub(crate) fn dtype(&self) -> Dtype {
                match self { Data::Small(small) => small.dtype, $(Data::$name(_) => Dtype::$name),* }
            }

            #[inline]
            pub(crate) fn len(&self) -> usize {
                match self { Data::Small(small) => small.len.into(), $(Data::$name(cells) => cells.len()),* }
            }

            #[cfg(feature = "mpi")]
            pub(crate) fn is_shared(&self) -> bool {
                match self { Data::Small(_) => false, $(Data::$name(cells) => !cells.is_unique()),* }
            }

            /// A part, without a copy.
            pub(crate) fn slice(&self, range: Range<usize>) -> Data {
                match self {
                    Data::Small(small) => {
                        let size = small.dtype.size();
                        Data::small(small.dtype, &self.bytes()[range.start * size..range.end * size])
                    }
                    $(Data::$name(cells) => {
                        Data::$name(cells.clone().slice_axis_move(Axis(0), range.into()))
                    }),*
                }
            }
        }
    };
}
all_numbers!(data);

/// A scalar or a short row, kept in place so that a small call allocates nothing for it.
#[derive(Clone, Copy, Debug)]
pub struct Small {
    dtype: Dtype,
    len: u8,
    words: [u64; Data::SMALL / 8],
}

const AGREED: &str = "the element type was checked against the call's";
const CONTIGUOUS: &str = "data is contiguous";

impl Data {
    /// The most bytes that are kept in place.
    pub(super) const SMALL: usize = 32;

    #[inline]
    pub(super) fn small(dtype: Dtype, bytes: &[u8]) -> Data {
        let mut words = [0; Data::SMALL / 8];
        bytemuck::bytes_of_mut(&mut words)[..bytes.len()].copy_from_slice(bytes);
        Data::Small(Small { dtype, len: (bytes.len() / dtype.size()) as u8, words })
    }

    pub(crate) fn from_vec<E: Number>(cells: Vec<E>) -> Data {
        Data::wrap(E::DTYPE, &mut Some(ArcArray1::from_vec(cells))).expect(AGREED)
    }

    #[inline]
    pub(crate) fn from_slice<E: Number>(cells: &[E]) -> Data {
        if size_of_val(cells) <= Data::SMALL {
            return Data::small(E::DTYPE, bytemuck::cast_slice(cells));
        }
        Data::from_vec(memory::joined(&[cells]))
    }

    /// Zeros, or `None` if the allocator refuses.
    pub(crate) fn zeroed(dtype: Dtype, len: usize) -> Option<Data> {
        with_dtype!(dtype, E => memory::try_zeroed::<E>(len).map(Data::from_vec))
    }

    /// A copy in logical order.
    pub(crate) fn from_view<E: Number, D: Dimension>(array: &ArrayRef<E, D>) -> Data {
        match array.as_slice() {
            Some(cells) => Data::from_slice(cells),
            None => Data::from_array(array.as_standard_layout().into_owned().into_shared()),
        }
    }

    /// The array itself, or a copy if its memory is not in logical order.
    pub(crate) fn from_array<E: Number, D: Dimension>(array: ArcArray<E, D>) -> Data {
        if !array.is_standard_layout() {
            return Data::from_view(&array);
        }
        let len = array.len();
        let cells = array.into_shape_with_order(len).expect(CONTIGUOUS);
        Data::wrap(E::DTYPE, &mut Some(cells)).expect(AGREED)
    }

    /// [`fold`] for operands of one type.
    pub(crate) fn fold(operands: &mut [Data], op: Op, copies: usize) -> Option<usize> {
        with_dtype!(operands[0].dtype(), E => {
            let cells = operands.iter_mut().map(Data::cells_mut::<E>);
            fold(&mut SmallVec::<[_; 8]>::from_iter(cells), op, copies)
        })
    }

    /// The parts, of which there is at least one, one after the other.
    pub(crate) fn join(parts: &[Data]) -> Data {
        match parts {
            [only] => only.clone(),
            _ => with_dtype!(parts[0].dtype(), E => {
                let parts: Vec<&[E]> = parts.iter().map(Data::cells).collect();
                Data::from_vec(memory::joined(&parts))
            }),
        }
    }

    #[inline]
    pub(crate) fn size(&self) -> usize {
        self.len() * self.dtype().size()
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        with_dtype!(self.dtype(), E => bytemuck::cast_slice(self.cells::<E>()))
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        with_dtype!(self.dtype(), E => bytemuck::cast_slice_mut(self.cells_mut::<E>()))
    }

    /// The first element whose bits differ from those in `other`. All NaNs count as one value.
    pub(crate) fn first_difference(&self, other: &Data) -> Option<usize> {
        if self.bytes() == other.bytes() {
            return None;
        }
        with_dtype!(self.dtype(), E => {
            let differ = |(a, b): (&E, &E)| {
                bytemuck::bytes_of(a) != bytemuck::bytes_of(b) && !(is_nan(a) && is_nan(b))
            };
            self.cells().iter().zip(other.cells()).position(differ)
        })
    }

    /// Whether the elements in `range` hold no NaN and no infinity.
    #[inline]
    pub(crate) fn is_finite(&self, range: Range<usize>) -> bool {
        !self.dtype().is_float()
            || with_float!(self.dtype(), E => are_finite(&self.cells::<E>()[range]))
    }

    /// The index of each NaN and each infinity.
    #[inline]
    pub(crate) fn non_finite(&self) -> impl Iterator<Item = usize> {
        self.non_finite_in(0..self.len())
    }

    #[inline]
    pub(crate) fn non_finite_in(&self, range: Range<usize>) -> impl Iterator<Item = usize> {
        let suspects = if self.is_finite(range.clone()) { 0..0 } else { range };
        suspects.filter(|&index| !self.is_finite(index..index + 1))
    }

    pub(crate) fn is_nan(&self, index: usize) -> bool {
        with_dtype!(self.dtype(), E => is_nan(&self.cells::<E>()[index]))
    }

    pub(crate) fn cell_text(&self, index: usize) -> String {
        with_dtype!(self.dtype(), E => format!("{:?}", self.cells::<E>()[index]))
    }

    /// A copy that shares nothing.
    pub(crate) fn detached(&self) -> Data {
        with_dtype!(self.dtype(), E => Data::from_slice(self.cells::<E>()))
    }

    /// The same elements in memory of their own, which is a copy only if it has to be.
    pub(crate) fn into_unshared(self) -> Data {
        with_dtype!(self.dtype(), E => Data::from_vec(self.into_vec::<E>()))
    }

    /// The given rows, of `width` elements each, where the first row here has the number `first`.
    pub(crate) fn gather_rows(&self, width: usize, first: usize, rows: &[usize]) -> Data {
        with_dtype!(self.dtype(), E => {
            Data::from_vec(memory::gather_rows(self.cells::<E>(), width, first, rows))
        })
    }

    pub(crate) fn into_array<E: Number, D: IntoDimension>(self, shape: D) -> ArcArray<E, D::Dim> {
        let mut cells: Option<ArcArray1<E>> = None;
        match self {
            Data::Small(_) => cells = Some(self.cells().to_vec().into()),
            shared => _ = shared.unwrap(&mut cells),
        }
        let array = cells.expect(AGREED).into_shape_with_order(shape.into_dimension());
        array.expect("the shape was checked against the call's")
    }

    /// Gives back the `Vec` that the data was made from, unless it is shared or only a part.
    pub(crate) fn into_vec<E: Number>(self) -> Vec<E> {
        if let Data::Small(_) = self {
            return self.cells().to_vec();
        }
        let len = self.len();
        match self.into_array(len).try_into_owned_nocopy() {
            Ok(owned) => match owned.into_raw_vec_and_offset() {
                (cells, _) if cells.len() == len => cells,
                (cells, start) => memory::joined(&[&cells[start.unwrap_or(0)..][..len]]),
            },
            Err(shared) => memory::joined(&[shared.as_slice().expect(CONTIGUOUS)]),
        }
    }
}

fn is_nan<E: Number>(x: &E) -> bool {
    x.to_wide().partial_cmp(&x.to_wide()).is_none()
}

impl fmt::Debug for Data {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}[{}]", self.dtype(), self.len())
    }
}
