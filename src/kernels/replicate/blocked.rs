//! A matrix cut into a grid of blocks.

use ndarray::{ArcArray2, Array2, ArrayRef2, Axis, s};

use super::dense::apply;
use crate::error::Result;
use crate::kernels::checks::require;
use crate::number::Number;

/// A block and its place in a grid of blocks.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Block<E> {
    /// The row and the column in the grid, from 1 as in SystemML.
    pub index: (usize, usize),
    /// The cells. A clone shares them.
    pub values: ArcArray2<E>,
}

/// A matrix as a grid of blocks of one shape; those at the lower and right edges may be smaller.
/// A blocked vector is one with a single row or column.
///
/// ```
/// use trainyard::kernels::BlockedMatrix;
/// use trainyard::ndarray::array;
///
/// let mut x = BlockedMatrix::new(&array![[2.0, 4.0, 6.0], [3.0, 6.0, 9.0]], (2, 2))?;
/// let divisors = BlockedMatrix::new(&array![[2.0], [3.0]], (2, 2))?;
/// x.apply_vector(&divisors, |x, v| x / v)?;
/// assert_eq!(x.to_array(), array![[1.0, 2.0, 3.0], [1.0, 2.0, 3.0]]);
/// # trainyard::Result::<()>::Ok(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct BlockedMatrix<E> {
    shape: (usize, usize),
    block_shape: (usize, usize),
    blocks: Vec<Block<E>>,
}

impl<E: Number> BlockedMatrix<E> {
    /// Copies `x` into blocks of `block_shape`.
    ///
    /// # Errors
    /// `InvalidInput` if a block would have no rows or no columns.
    pub fn new(x: &ArrayRef2<E>, block_shape: (usize, usize)) -> Result<Self> {
        let (height, width) = block_shape;
        require(height > 0 && width > 0, || {
            format!("expected blocks of at least one cell, found [{height}, {width}]")
        })?;
        let mut blocks = Vec::new();
        let bands = x.axis_chunks_iter(Axis(0), height).take_while(|_| !x.is_empty());
        for (band, row) in bands.zip(1..) {
            for (block, column) in band.axis_chunks_iter(Axis(1), width).zip(1..) {
                blocks.push(Block { index: (row, column), values: block.to_shared() });
            }
        }
        Ok(BlockedMatrix { shape: x.dim(), block_shape, blocks })
    }

    /// Rows and columns of the whole.
    pub fn shape(&self) -> (usize, usize) {
        self.shape
    }

    /// Rows and columns of a full block.
    pub fn block_shape(&self) -> (usize, usize) {
        self.block_shape
    }

    /// The blocks, row by row.
    pub fn blocks(&self) -> &[Block<E>] {
        &self.blocks
    }

    /// The whole as one array.
    pub fn to_array(&self) -> Array2<E> {
        let mut whole = Array2::from_elem(self.shape, E::zeroed());
        for Block { index, values } in &self.blocks {
            let top = (index.0 - 1) * self.block_shape.0;
            let left = (index.1 - 1) * self.block_shape.1;
            let place = s![top..top + values.nrows(), left..left + values.ncols()];
            whole.slice_mut(place).assign(values);
        }
        whole
    }

    /// Sets each cell to `op` of itself and the element of `vector` in its row, for a column
    /// vector, or in its column, for a row vector. The vector's blocks are paired with the matrix's
    /// as by [`Replicate`](super::Replicate).
    ///
    /// # Errors
    /// `InvalidInput` unless `vector` is a column or a row of this matrix's shape and block shape.
    pub fn apply_vector(&mut self, vector: &Self, op: impl Fn(E, E) -> E + Sync) -> Result<()> {
        let (rows, columns) = self.shape;
        let is_column = vector.shape == (rows, 1);
        let fits = is_column || vector.shape == (1, columns);
        require(fits && vector.block_shape == self.block_shape, || {
            format!(
                "expected a vector of ({rows}, 1) or (1, {columns}) in blocks of {:?}, found {:?} in blocks of {:?}",
                self.block_shape, vector.shape, vector.block_shape
            )
        })?;
        for Block { index, values } in &mut self.blocks {
            let (place, along) = if is_column { (index.0, Axis(1)) } else { (index.1, Axis(0)) };
            let part = vector.blocks[place - 1].values.index_axis(along, 0);
            apply(values.view_mut(), &part, along, &op);
        }
        Ok(())
    }
}
