//! The handwritten digits that are built into the program. `data/README.md` has their source.

use flate2::read::GzDecoder;
use trainyard::ndarray::Array2;
use trainyard::{Error, Result};

use crate::data::{Dataset, Examples};

const FILE: &[u8] = include_bytes!("../../../data/digits.csv.gz");
const NAME: &str = "UCI handwritten digits (Ethem Alpaydin and Cenk Kaynak, CC BY 4.0)";
const PIXELS: usize = 64;

/// The digits, split and standardised.
pub fn load() -> Result<Dataset> {
    let mut reader = csv::ReaderBuilder::new().has_headers(false).from_reader(GzDecoder::new(FILE));
    let (mut pixels, mut labels) = (Vec::new(), Vec::new());
    for row in reader.deserialize::<Vec<u8>>() {
        let mut row = row.map_err(Error::other)?;
        labels.extend(row.pop().map(usize::from));
        pixels.extend(row.into_iter().map(f32::from));
    }
    let images = Array2::from_shape_vec((labels.len(), PIXELS), pixels)?;
    Ok(Dataset::split(NAME, &Examples::new(images, labels)).standardised())
}
