//! The rows of the model that a step touches, and how to read and change only those.

use trainyard::ndarray::{ArcArray2, Array2, ArrayRef2};
use trainyard::{Result, Table};

/// A part of the model. An array that holds a part has those rows alone, in order.
pub enum Part {
    Whole,
    /// The rows rise, and none repeats.
    Rows(Vec<usize>),
}

impl Part {
    /// Where a row of the model is, in an array that holds this part.
    pub fn place(&self, row: usize) -> usize {
        match self {
            Self::Whole => row,
            Self::Rows(rows) => rows.partition_point(|&earlier| earlier < row),
        }
    }

    /// The number of rows, in a model that has `model_rows`.
    pub fn len(&self, model_rows: usize) -> usize {
        match self {
            Self::Whole => model_rows,
            Self::Rows(rows) => rows.len(),
        }
    }

    /// Adds `update`, which holds this part, to the whole `model`.
    pub fn add(&self, model: &mut ArrayRef2<f32>, update: &Array2<f32>) {
        match self {
            Self::Whole => *model += &**update,
            Self::Rows(rows) => {
                // Rows are a few numbers long, so a view of each would cost more than its sum.
                let classes = model.ncols();
                let model = model.as_slice_mut().expect("models are made in standard layout");
                let update = update.as_slice().expect("updates are made in standard layout");
                for (&row, changes) in rows.iter().zip(update.chunks_exact(classes)) {
                    for (weight, change) in model[row * classes..].iter_mut().zip(changes) {
                        *weight += change;
                    }
                }
            }
        }
    }

    /// Reads this part from a parameter server.
    pub async fn fetch(&self, model: &Table<f32>) -> Result<ArcArray2<f32>> {
        match self {
            Self::Whole => model.get().await,
            Self::Rows(rows) => Ok(model.get_rows(rows).await?.into_shared()),
        }
    }

    /// Adds `update` to the model of a parameter server. Returns once the update is on its way.
    pub async fn send(&self, model: &Table<f32>, update: Array2<f32>) -> Result<()> {
        match self {
            Self::Whole => model.add_async(update).await,
            Self::Rows(rows) => model.add_rows_async(rows, update).await,
        }
    }
}
