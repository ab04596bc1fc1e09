//! A matrix cut into a grid of blocks.

use ndarray::{ArcArray2, Array2, ArrayRef2, Axis, s};

use crate::error::{Error, Result};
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
    pub(super) blocks: Vec<Block<E>>,
}

impl<E: Number> BlockedMatrix<E> {
    /// Copies `x` into blocks of `block_shape`.
    ///
    /// # Errors
    /// `InvalidInput` if a block would have no rows or no columns.
    pub fn new(x: &ArrayRef2<E>, block_shape: (usize, usize)) -> Result<Self> {
        let (height, width) = block_shape;
        if height == 0 || width == 0 {
            return Err(Error::invalid(format!(
                "expected blocks of at least one cell, found [{height}, {width}]"
            )));
        }
        let mut blocks = Vec::new();
        for (band, row) in
            x.axis_chunks_iter(Axis(0), height).zip(1..).take_while(|_| !x.is_empty())
        {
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
            let (top, left) =
                ((index.0 - 1) * self.block_shape.0, (index.1 - 1) * self.block_shape.1);
            whole
                .slice_mut(s![top..top + values.nrows(), left..left + values.ncols()])
                .assign(values);
        }
        whole
    }
}
