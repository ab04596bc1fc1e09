//! The rows of the model that a step touches, and how to read and change only those.

use trainyard::ndarray::{ArcArray2, Array2, ArrayRef2, Axis, CowArray, Ix2};
use trainyard::{Result, Table};

/// A part of the model. An array that holds a part has those rows alone, in order.
pub enum Part {
    Whole,
    /// In rising order, without repeats.
    Rows(Vec<usize>),
}

impl Part {
    pub fn of(mut rows: Vec<usize>) -> Self {
        rows.sort_unstable();
        rows.dedup();
        Self::Rows(rows)
    }

    /// Where a row of the model is, in an array that holds this part.
    pub fn place(&self, row: usize) -> usize {
        match self {
            Self::Whole => row,
            Self::Rows(rows) => rows.partition_point(|&earlier| earlier < row),
        }
    }

    pub fn read<'a>(&self, model: &'a ArrayRef2<f32>) -> CowArray<'a, f32, Ix2> {
        match self {
            Self::Whole => model.view().into(),
            Self::Rows(rows) => {
                let cell = |(place, class): (usize, usize)| model[[rows[place], class]];
                Array2::from_shape_fn((rows.len(), model.ncols()), cell).into()
            }
        }
    }

    pub fn add(&self, model: &mut Array2<f32>, update: &Array2<f32>) {
        match self {
            Self::Whole => *model += update,
            Self::Rows(rows) => {
                for (&row, change) in rows.iter().zip(update.axis_iter(Axis(0))) {
                    model.row_mut(row).zip_mut_with(&change, |weight, change| *weight += change);
                }
            }
        }
    }

    /// [`read`](Self::read), from a parameter server.
    pub async fn fetch(&self, model: &Table<f32>) -> Result<ArcArray2<f32>> {
        match self {
            Self::Whole => model.get().await,
            Self::Rows(rows) => Ok(model.get_rows(rows).await?.into_shared()),
        }
    }

    /// [`add`](Self::add), to a parameter server. Returns once the update is on its way.
    pub async fn send(&self, model: &Table<f32>, update: Array2<f32>) -> Result<()> {
        match self {
            Self::Whole => model.add_async(update).await,
            Self::Rows(rows) => model.add_rows_async(rows, update).await,
        }
    }
}
