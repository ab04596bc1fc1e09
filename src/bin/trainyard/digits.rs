//! The handwritten digits that are built into the program. `data/README.md` has their source.

/// Gzipped CSV without a header: 64 pixels, then the digit.
pub const FILE: &[u8] = include_bytes!("../../../data/digits.csv.gz");
pub const NAME: &str = "UCI handwritten digits (Ethem Alpaydin and Cenk Kaynak, CC BY 4.0)";
