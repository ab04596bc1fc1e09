//! The names of the aggregates: a type for each, and one enum of them all.

use serde::{Deserialize, Serialize};

macro_rules! aggregates {
    ($($(#[$doc:meta])* $name:ident;)*) => {
        $(
            $(#[$doc])*
            #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
            pub struct $name;
        )*

        /// An aggregate, as a value.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        pub enum Kind { $($name),* }
    };
}

aggregates! {
    /// The sum. Floats are summed in `f64`, with compensation for `f64` input. Integers are summed
    /// exactly, and `bool` counts the trues.
    Sum;
    /// The sum of the squares, with the precision of [`Sum`].
    SumSquares;
    /// The product: exact for integers, and in `f64` for floats, where only the result can
    /// overflow.
    Product;
    /// The [`Sum`] over the number of cells. It never overflows for integers.
    Mean;
    /// The sample variance, which divides by n − 1. It stays accurate when the mean is large.
    Variance;
    /// The smallest cell, or NaN if any is NaN.
    Min;
    /// The largest cell, or NaN if any is NaN.
    Max;
    /// The position of the first NaN, or else of the first smallest cell, from 0 in logical order.
    ArgMin;
    /// The position of the first NaN, or else of the first largest cell, from 0 in logical order.
    ArgMax;
    /// The number of cells that are not zero. NaN counts.
    CountNonZero;
}
