//! A request to aggregate a shard's rows.

use ndarray::{ArrayView2, Axis};

use crate::kernels::{Aggregate, Partial};
use crate::number::Number;
use crate::payload::{Data, value};

/// It holds a pointer to its kernel and not a name, so that a program is linked only with the
/// aggregates that it uses, of the 130 there are.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "mpi", serde(from = "sent::Named", into = "sent::Named"))]
pub(crate) struct Aggregation {
    #[cfg(feature = "mpi")]
    name: (crate::kernels::Kind, crate::number::Dtype),
    pub axis: Option<Axis>,
    /// The bytes of one result.
    output_size: u8,
    kernel: Kernel,
}

type Kernel = fn(&Data, (usize, usize), Option<Axis>) -> Data;

impl Aggregation {
    pub fn new<E: Number, A: Aggregate<E>>(axis: Option<Axis>) -> Aggregation {
        Aggregation {
            #[cfg(feature = "mpi")]
            name: (A::KIND, E::DTYPE),
            axis,
            output_size: size_of::<A::Output>() as u8,
            kernel: kernel::<E, A>,
        }
    }

    /// The payload of the results for a matrix of this shape.
    pub fn answer_size(&self, (rows, columns): (usize, usize)) -> usize {
        let results = self.axis.map_or(1, |axis| [columns, rows][axis.index()]);
        results.saturating_mul(self.output_size.into())
    }

    /// The encoded [`Partial`] of a matrix of this shape.
    pub fn run(&self, values: &Data, shape: (usize, usize)) -> Data {
        (self.kernel)(values, shape, self.axis)
    }
}

fn kernel<E: Number, A: Aggregate<E>>(
    values: &Data,
    shape: (usize, usize),
    axis: Option<Axis>,
) -> Data {
    let values =
        ArrayView2::from_shape(shape, values.cells::<E>()).expect("it is the shard's shape");
    let partial = match axis {
        None => Partial::of(&values, A::default()),
        Some(axis) => {
            Partial::along(&values, axis, A::default()).unwrap_or_else(|error| panic!("{error}"))
        }
    };
    value::encode_compactly(&partial)
}

/// Another process gets the aggregate's name, so a build with MPI holds all the kernels.
#[cfg(feature = "mpi")]
mod sent {
    use ndarray::Axis;

    use super::Aggregation;
    use crate::kernels::{self, Kind};
    use crate::number::{Dtype, with_dtype};

    #[derive(serde::Serialize, serde::Deserialize)]
    pub(super) struct Named(Kind, Dtype, Option<usize>);

    impl From<Aggregation> for Named {
        fn from(Aggregation { name, axis, .. }: Aggregation) -> Named {
            Named(name.0, name.1, axis.map(Axis::index))
        }
    }

    impl From<Named> for Aggregation {
        fn from(Named(kind, dtype, axis): Named) -> Aggregation {
            macro_rules! by_kind {
                ($($name:ident)*) => {
                    match kind {
                        $(Kind::$name => with_dtype!(dtype, E => Aggregation::new::<E, kernels::$name>(axis.map(Axis)))),*
                    }
                };
            }
            by_kind!(Sum SumSquares Product Mean Variance Min Max ArgMin ArgMax CountNonZero)
        }
    }
}
