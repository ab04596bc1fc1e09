//! What workers and shards say of a table's rows, beside adds and reads: clocks, changes and final values.

use crate::payload::Data;
use crate::settings::TableSpec;

/// The clock of a worker that has finished with a table.
pub(crate) const FINISHED: u64 = u64::MAX;

/// Where one worker stands with one table.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Clock {
    pub adds: u64,
    pub is_finished: bool,
}

impl Clock {
    pub fn reading(self) -> u64 {
        if self.is_finished { FINISHED } else { self.adds }
    }
}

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
                    let new_rows = cells.bytes().chunks(row_size.max(1));
                    for (id, row) in ids.cells::<usize>().iter().zip(new_rows) {
                        table[id * row_size..][..row_size].copy_from_slice(row);
                    }
                }
            }
        }
    }
}

#[derive(Debug)]
pub(crate) struct TableValues {
    pub spec: TableSpec,
    /// Shard by shard: its cells, and in a key table the keys of their rows.
    pub cells: Vec<Data>,
    pub keys: Vec<Data>,
}

impl TableValues {
    /// The keys in rising order, and all cells, which in a key table are in that order too.
    pub fn sorted(&self) -> (Vec<u64>, Data) {
        let cells = Data::join(&self.cells);
        if !self.spec.has_keys {
            return (Vec::new(), cells);
        }
        let keys = self.keys.iter().flat_map(|keys| keys.cells::<u64>()).copied();
        let mut entries = Vec::from_iter(keys.zip(0usize..));
        entries.sort_unstable();
        let (keys, rows): (_, Vec<_>) = entries.into_iter().unzip();
        (keys, cells.gather_rows(self.spec.columns, 0, &rows))
    }
}
