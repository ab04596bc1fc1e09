//! Aggregates in one step, and the unfinished [`Partial`] that each of them makes and then finishes.

use std::borrow::Cow;
use std::fmt;

use ndarray::{Array, Array1, ArrayRef, Axis, Dimension, RemoveAxis};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::reducer::Kind;
use super::sparse::Csr;
use super::traits::Aggregate;
use crate::error::{Result, require};
use crate::kernels::checks::check_axis;
use crate::kernels::memory::try_filled;

/// Aggregates all cells of `x`.
///
/// # Errors
/// `Overflow` if an integer total does not fit the output. `InvalidInput` if there are no cells and
/// the [`Aggregate`] has no result for that.
pub fn aggregate<E, D: Dimension, A: Aggregate<E>>(
    x: &ArrayRef<E, D>,
    how: A,
) -> Result<A::Output> {
    Partial::of(x, how).finish()
}

/// Aggregates along `axis`, which is removed: `Axis(0)` of a matrix gives a result for each column.
///
/// # Errors
/// As for [`aggregate`], and `InvalidInput` if `x` has no such axis. `Limit` if the result cannot
/// be allocated.
pub fn aggregate_axis<E, D: RemoveAxis, A: Aggregate<E>>(
    x: &ArrayRef<E, D>,
    axis: Axis,
    how: A,
) -> Result<Array<A::Output, D::Smaller>> {
    Partial::along(x, axis, how)?.finish_array()
}

impl<E> Csr<'_, E> {
    /// As [`aggregate`] of the dense matrix.
    ///
    /// # Errors
    /// Those of the dense function.
    pub fn aggregate<A: Aggregate<E>>(&self, how: A) -> Result<A::Output> {
        Partial::of_sparse(self, how)?.finish()
    }

    /// As [`aggregate_axis`] of the dense matrix.
    ///
    /// # Errors
    /// Those of the dense function.
    pub fn aggregate_axis<A: Aggregate<E>>(&self, axis: Axis, how: A) -> Result<Array1<A::Output>> {
        Partial::along_sparse(self, axis, how)?.finish_array()
    }
}

/// The aggregate `A` of some cells of type `E`, in a form that merges with that of further cells.
///
/// It is a serde value, so workers can exchange it. That form is not a stored format: to keep a
/// result across releases of this library, finish it first.
///
/// ```
/// use trainyard::kernels::{Partial, Variance};
/// use trainyard::ndarray::array;
///
/// let mut all = Partial::of(&array![1.0f32, 2.0], Variance);
/// all.merge(&Partial::of(&array![3.0], Variance))?;
/// assert_eq!(all.finish()?, 1.0);
/// # trainyard::Result::<()>::Ok(())
/// ```
pub struct Partial<E, A: Aggregate<E>> {
    shape: Vec<usize>,
    count: u64,
    /// There is a state for each element of the result, in logical order, unless the count is 0.
    states: Vec<A::State>,
}

impl<E, A: Aggregate<E>> Partial<E, A> {
    /// The partial result of all cells of `x`.
    pub fn of<D: Dimension>(x: &ArrayRef<E, D>, _how: A) -> Self {
        let states = if x.is_empty() { Vec::new() } else { vec![A::of_all(x.view().into_dyn())] };
        Partial { shape: Vec::new(), count: x.len() as u64, states }
    }

    /// The partial result of each lane of `x` along `axis`.
    ///
    /// # Errors
    /// `InvalidInput` if `x` has no such axis. `Limit` if the result cannot be allocated.
    pub fn along<D: Dimension>(x: &ArrayRef<E, D>, axis: Axis, _how: A) -> Result<Self> {
        Self::of_lanes(x.shape(), axis, || A::of_lanes(x.view().into_dyn(), axis))
    }

    /// The partial result of all cells of a sparse matrix.
    ///
    /// # Errors
    /// `Limit` if memory for the work cannot be allocated.
    pub fn of_sparse(x: &Csr<'_, E>, _how: A) -> Result<Self> {
        let (height, width) = x.shape();
        Self::of_lanes(&[height * width], Axis(0), || A::of_sparse(x, None))
    }

    /// The partial result of each lane of a sparse matrix along `axis`.
    ///
    /// # Errors
    /// As for [`along`](Self::along).
    pub fn along_sparse(x: &Csr<'_, E>, axis: Axis, _how: A) -> Result<Self> {
        let (height, width) = x.shape();
        Self::of_lanes(&[height, width], axis, || A::of_sparse(x, Some(axis)))
    }

    fn of_lanes(
        input: &[usize],
        axis: Axis,
        states: impl FnOnce() -> Result<Vec<A::State>>,
    ) -> Result<Self> {
        check_axis(axis, input)?;
        let states = if input.contains(&0) { Vec::new() } else { states()? };
        let mut shape = input.to_vec();
        let count = shape.remove(axis.index()) as u64;
        Ok(Partial { shape, count, states })
    }

    /// The number of cells behind each element of the result.
    pub fn count(&self) -> u64 {
        self.count
    }

    /// Takes in `later`, whose cells count as coming after this one's. If either has no cells, the
    /// result is the other.
    ///
    /// # Errors
    /// `InvalidInput` if the two results have different shapes.
    pub fn merge(&mut self, later: &Self) -> Result<()> {
        // If both are empty, keep a shape that has axes: `Partial::default()` has none.
        if self.count == 0 && (later.count > 0 || self.shape.is_empty()) {
            *self = later.clone();
            return Ok(());
        }
        if later.count == 0 {
            return Ok(());
        }
        let [own, found] = [&self.shape, &later.shape];
        require(own == found, || {
            format!("cannot merge: expected a result of shape {own:?}, found {found:?}")
        })?;
        for (state, &other) in self.states.iter_mut().zip(&later.states) {
            *state = A::appended((*state, self.count), (other, later.count));
        }
        self.count = self.count.saturating_add(later.count);
        Ok(())
    }

    /// The result over all cells.
    ///
    /// # Errors
    /// As for [`aggregate`], and `InvalidInput` if the result has axes.
    pub fn finish(&self) -> Result<A::Output> {
        self.check_axes(0)?;
        A::finished(self.states.first().copied(), self.count)
    }

    /// The result along an axis.
    ///
    /// # Errors
    /// As for [`aggregate`], and `InvalidInput` if `D` has another number of
    /// axes.
    pub fn finish_array<D: Dimension>(&self) -> Result<Array<A::Output, D>> {
        self.check_axes(D::NDIM.unwrap_or(self.shape.len()))?;
        let finished = |&state| A::finished(Some(state), self.count);
        let results = match self.shape.iter().product() {
            len if len > 0 && self.count == 0 => try_filled(len, A::finished(None, 0)?)?,
            _ => self.states.iter().map(finished).collect::<Result<_>>()?,
        };
        Ok(Array::from_shape_vec(&self.shape[..], results)?.into_dimensionality()?)
    }

    fn check_axes(&self, expected: usize) -> Result<()> {
        let shape = &self.shape;
        require(shape.len() == expected, || {
            format!("expected a result with {expected} axes, found one of shape {shape:?}")
        })
    }
}

/// The partial result of no cells.
impl<E, A: Aggregate<E>> Default for Partial<E, A> {
    fn default() -> Self {
        Partial { shape: Vec::new(), count: 0, states: Vec::new() }
    }
}

impl<E, A: Aggregate<E>> Clone for Partial<E, A> {
    fn clone(&self) -> Self {
        Partial { shape: self.shape.clone(), states: self.states.clone(), count: self.count }
    }
}

impl<E, A: Aggregate<E>> fmt::Debug for Partial<E, A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Partial { count, shape, .. } = self;
        write!(f, "Partial({:?} of {count} {} cells, shape {shape:?})", A::KIND, A::CELL)
    }
}

/// The serialised form. It names the aggregate and the cell type, so that a wrong one is refused.
#[derive(Serialize, Deserialize)]
struct Serialized<'a, S: Clone> {
    kind: Kind,
    cell: Cow<'a, str>,
    shape: Cow<'a, [usize]>,
    count: u64,
    states: Cow<'a, [S]>,
}

impl<E, A: Aggregate<E>> Serialize for Partial<E, A> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let shape = Cow::from(&self.shape);
        let states = Cow::from(&self.states);
        Serialized { kind: A::KIND, cell: A::CELL.into(), shape, count: self.count, states }
            .serialize(serializer)
    }
}

impl<'de, E, A: Aggregate<E>> Deserialize<'de> for Partial<E, A> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Serialized { kind, cell, shape, count, states } =
            Serialized::deserialize(deserializer)?;
        if kind != A::KIND || cell != A::CELL {
            let message =
                format!("expected the {:?} of {}, found the {kind:?} of {cell}", A::KIND, A::CELL);
            return Err(de::Error::custom(message));
        }
        let results = shape.iter().try_fold(1usize, |results, &len| results.checked_mul(len));
        if results.map(|results| if count == 0 { 0 } else { results }) != Some(states.len()) {
            let message = format!("{} states do not fit the shape {shape:?}", states.len());
            return Err(de::Error::custom(message));
        }
        Ok(Partial { shape: shape.into_owned(), count, states: states.into_owned() })
    }
}
