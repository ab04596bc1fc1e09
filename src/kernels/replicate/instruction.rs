//! SystemML's `rep` instruction: what it does to a blocked vector, and its text.

use std::fmt;
use std::str::FromStr;

use super::blocked::{Block, BlockedMatrix};
use crate::error::{Error, Result};
use crate::kernels::checks::require;
use crate::number::Number;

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
