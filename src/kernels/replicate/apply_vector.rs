//! The element-wise operation of a blocked matrix with a blocked vector.

use ndarray::Axis;

use super::blocked::{Block, BlockedMatrix};
use super::dense::apply;
use super::instruction::Replicate;
use crate::error::{Error, Result};
use crate::number::Number;

impl<E: Number> BlockedMatrix<E> {
    /// Sets each cell to `op` of itself and the element of `vector` in its row, for a column
    /// vector, or in its column, for a row vector. [`Replicate`] pairs the vector's blocks
    /// with the matrix's.
    ///
    /// # Errors
    /// `InvalidInput` unless `vector` is a column or a row of this matrix's shape and block shape.
    pub fn apply_vector(&mut self, vector: &Self, op: impl Fn(E, E) -> E + Sync) -> Result<()> {
        let (rows, columns) = self.shape();
        let (replicate, along) = match vector.shape() {
            shape if shape == (rows, 1) && vector.block_shape() == self.block_shape() => {
                (Replicate::columns(columns), Axis(1))
            }
            shape if shape == (1, columns) && vector.block_shape() == self.block_shape() => {
                (Replicate::rows(rows), Axis(0))
            }
            shape => {
                return Err(Error::invalid(format!(
                    "expected a vector of ({rows}, 1) or (1, {columns}) in blocks of {:?}, found {shape:?} in blocks of {:?}",
                    self.block_shape(),
                    vector.block_shape()
                )));
            }
        };
        let blocks_per_row = columns.div_ceil(self.block_shape().1);
        for Block { index, values } in replicate.blocks(vector)?.take(self.blocks.len()) {
            let block = &mut self.blocks[(index.0 - 1) * blocks_per_row + index.1 - 1];
            apply(block.values.view_mut(), &values.index_axis(along, 0), along, &op);
        }
        Ok(())
    }
}
