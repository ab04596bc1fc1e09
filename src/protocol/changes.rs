//! What a `refresh` brings.

use crate::payload::Data;

#[derive(Debug)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Changes {
    /// The number of rows that have travelled.
    pub moved: usize,
    pub parts: Vec<(Rows, Data)>,
}

/// Which rows some cells are of.
#[derive(Debug)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum Rows {
    /// This one, and those that follow it.
    From(usize),
    Listed(Data),
}

impl Changes {
    /// `table` has the bytes of all rows.
    pub fn write_to(&self, table: &mut [u8], row_size: usize) {
        for (rows, cells) in &self.parts {
            match rows {
                Rows::From(first) => {
                    table[first * row_size..][..cells.size()].copy_from_slice(cells.bytes())
                }
                Rows::Listed(ids) => {
                    for (id, row) in
                        ids.cells::<usize>().iter().zip(cells.bytes().chunks(row_size.max(1)))
                    {
                        table[id * row_size..][..row_size].copy_from_slice(row);
                    }
                }
            }
        }
    }
}
