//! A request to aggregate a shard's rows.

use ndarray::{ArrayView2, Axis};

use crate::kernels::{Aggregate, Partial};
use crate::number::Number;
use crate::payload::{Data, value};

/// It points at its kernel, so a program holds only the aggregates that it uses, of the 130 there are.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Aggregation {
    axis: Option<Axis>,
    kernel: Kernel,
}

type Kernel = fn(&Data, (usize, usize), Option<Axis>) -> Data;

impl Aggregation {
    pub fn new<E: Number, A: Aggregate<E>>(axis: Option<Axis>) -> Aggregation {
        Aggregation { axis, kernel: kernel::<E, A> }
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
