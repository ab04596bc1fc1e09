//! A table's contents as its shards give them up.

use crate::payload::Data;
use crate::settings::TableSpec;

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
