//! A matrix cut into a grid of blocks, and SystemML's `rep` instruction, which repeats a vector's.

use std::fmt;
use std::str::FromStr;

use ndarray::{ArcArray2, Array2, ArrayRef2, Axis, s};

use super::apply;
use crate::error::{Error, Result, require};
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
    /// as by [`Replicate`].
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

const FIELD_SEPARATOR: char = '°';
const SUFFIX_SEPARATOR: char = '·';

/// Repeats a blocked vector, without a copy, so that each block of a blocked matrix has a block of
/// the vector to be paired with.
///
/// It reads and prints the text of SystemML's `rep` instruction, whose fields are the input's
/// number, whether to replicate columns, the length and the output's number. A field's suffix from
/// `·` on is optional and is not kept: operands print as `·MATRIX·DOUBLE`.
///
/// ```
/// use trainyard::kernels::{BlockedMatrix, Replicate};
/// use trainyard::ndarray::Array2;
///
/// let rep: Replicate = "MR°rep°0·MATRIX·DOUBLE°true°2700°1·MATRIX·DOUBLE".parse()?;
/// let vector = BlockedMatrix::new(&Array2::<f64>::ones((5, 1)), (1000, 1000))?;
/// let places: Vec<_> = rep.blocks(&vector)?.map(|block| block.index).collect();
/// assert_eq!(places, [(1, 1), (1, 2), (1, 3)]);
/// assert_eq!(rep.output_shape(vector.shape())?, (5, 2700));
/// # trainyard::Result::<()>::Ok(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Replicate {
    /// The number of the operand that holds the vector.
    pub input: usize,
    /// Whether a column vector is repeated across; otherwise a row vector is repeated downwards.
    pub columns: bool,
    /// The output's length in that direction, in cells.
    pub len: usize,
    /// The number of the operand that gets the result.
    pub output: usize,
}

impl Replicate {
    /// Repeats a column vector across `len` columns, from operand 0 to operand 1.
    pub fn columns(len: usize) -> Self {
        Replicate { input: 0, columns: true, len, output: 1 }
    }

    /// Repeats a row vector down `len` rows, from operand 0 to operand 1.
    pub fn rows(len: usize) -> Self {
        Replicate { columns: false, ..Self::columns(len) }
    }

    /// The shape of the matrix that results from repeating a vector of this shape.
    ///
    /// # Errors
    /// `InvalidInput` if that is not the shape of a column vector, or of a row vector, as needed.
    pub fn output_shape(&self, vector: (usize, usize)) -> Result<(usize, usize)> {
        let (expected, across) =
            if self.columns { ("column", vector.1) } else { ("row", vector.0) };
        require(across == 1, || {
            format!("expected a {expected} vector to replicate, found the shape {vector:?}")
        })?;
        Ok(if self.columns { (vector.0, self.len) } else { (self.len, vector.1) })
    }

    /// Each block of `vector` once for every index of the output's grid that it covers, and at
    /// least once. The blocks are made lazily, keep the shape of a vector, and share their cells.
    ///
    /// # Errors
    /// As for [`output_shape`](Self::output_shape).
    pub fn blocks<'a, E: Number>(
        &self,
        vector: &'a BlockedMatrix<E>,
    ) -> Result<impl Iterator<Item = Block<E>> + use<'a, E>> {
        self.output_shape(vector.shape())?;
        let columns = self.columns;
        let (height, width) = vector.block_shape();
        let copies = self.len.div_ceil(if columns { width } else { height }).max(1);
        Ok(vector.blocks().iter().flat_map(move |block| {
            (1..=copies).map(move |copy| Block {
                index: if columns { (block.index.0, copy) } else { (copy, block.index.1) },
                values: block.values.clone(),
            })
        }))
    }
}

impl FromStr for Replicate {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let wrong = |expected: &str, found: &str| {
            let found: String = found.chars().take(80).collect();
            Error::invalid(format!("rep instruction: expected {expected}, found {found:?}"))
        };
        let without_suffix =
            |field| str::split(field, SUFFIX_SEPARATOR).next().unwrap_or(field).trim();
        let fields: Vec<&str> = text.splitn(7, FIELD_SEPARATOR).map(without_suffix).collect();
        let [engine, opcode, input, columns, len, output] = fields[..] else {
            return Err(wrong("six fields with ° between them", text));
        };
        for (field, expected) in [(engine, "MR"), (opcode, "rep")] {
            if field != expected {
                return Err(wrong(expected, field));
            }
        }
        let number = |field: &str, what| {
            field.parse().map_err(|_| wrong(&format!("a whole number as the {what}"), field))
        };
        let is_across = columns.to_ascii_lowercase().parse();
        Ok(Replicate {
            input: number(input, "input")?,
            columns: is_across.map_err(|_| wrong("true or false", columns))?,
            len: number(len, "length")?,
            output: number(output, "output")?,
        })
    }
}

impl fmt::Display for Replicate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Replicate { input, columns, len, output } = self;
        write!(f, "MR°rep°{input}·MATRIX·DOUBLE°{columns}°{len}°{output}·MATRIX·DOUBLE")
    }
}
