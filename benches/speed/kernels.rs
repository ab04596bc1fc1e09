//! Aggregation, selection and replication on large arrays.

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};
use trainyard::Result;
use trainyard::half::f16;
use trainyard::kernels::*;
use trainyard::ndarray::{Array1, Array2, Axis};

use crate::timing::{buffer, time};

const LEN: usize = 1 << 24;
const SIDE: usize = 4096;
const SCORES: (usize, usize) = (65536, 1000);

pub fn run() -> Result<()> {
    let mut random = ChaCha8Rng::seed_from_u64(0);
    // Multiples of 2⁻²³, so that every order of summing in `f64` is exact.
    let x = Array1::from(buffer(LEN, |_| (random.next_u32() >> 8) as f32 / (1 << 23) as f32 - 1.0));

    sum("f32", &x, |x| x, f64::from)?;
    sum("f16", &x, f16::from_f32, f16::to_f64)?;
    sum("f64", &x, f64::from, |x| x)?;
    sum("i32", &x, |x| (x * 100.0) as i32, i64::from)?;
    sum("bool", &x, |x| x > 0.0, i64::from)?;

    let mut matrix = Array2::from_shape_vec((SIDE, SIDE), buffer(LEN, |i| x[i]))?;
    for axis in [0, 1] {
        let sums = || aggregate_axis(&matrix, Axis(axis), Sum);
        assert_eq!(sums()?, matrix.mapv(f64::from).sum_axis(Axis(axis)));
        time(&format!("sum_axis{axis}/f32/{SIDE}x{SIDE}"), sums)?;
    }

    assert_eq!(aggregate(&x, Max)?, x.fold(f32::MIN, |a, &b| a.max(b)));
    time(&format!("max/f32/{LEN}"), || aggregate(&x, Max))?;

    let best = || aggregate_axis(&matrix, Axis(1), ArgMax);
    assert!(matrix.outer_iter().zip(best()?).all(|(row, at)| row.iter().all(|&x| x <= row[at])));
    time(&format!("argmax_axis1/f32/{SIDE}x{SIDE}"), best)?;

    assert!((aggregate(&x, Variance)? - x.mapv(f64::from).var(1.0)).abs() < 1e-9);
    time(&format!("var/f32/{LEN}"), || aggregate(&x, Variance))?;

    let picks: Vec<u32> = (0..SCORES.0).map(|_| random.next_u32() % SCORES.1 as u32).collect();
    select("f32", &picks, |i| x[i % LEN])?;
    select("f16", &picks, |i| f16::from_f32(x[i % LEN]))?;

    let row = matrix.row(0).to_owned();
    let expected = &matrix + &row;
    add_replicated(&mut matrix, &row, Axis(0))?;
    assert_eq!(matrix, expected);
    time(&format!("add_row_vector/f32/{SIDE}x{SIDE}"), || {
        add_replicated(&mut matrix, &row, Axis(0))
    })
}

fn sum<E: Copy, T>(name: &str, x: &Array1<f32>, cell: fn(f32) -> E, widen: fn(E) -> T) -> Result<()>
where
    Sum: Aggregate<E, Output = T>,
    T: std::iter::Sum + PartialEq + std::fmt::Debug,
{
    let x = Array1::from(buffer(LEN, |i| cell(x[i])));
    assert_eq!(aggregate(&x, Sum)?, x.iter().copied().map(widen).sum());
    time(&format!("sum/{name}/{LEN}"), || aggregate(&x, Sum))
}

fn select<E: Float + PartialEq>(
    name: &str,
    picks: &[u32],
    cell: impl FnMut(usize) -> E,
) -> Result<()> {
    let scores = Array2::from_shape_vec(SCORES, buffer(SCORES.0 * SCORES.1, cell))?;
    let selected = select_per_row(&scores, picks)?;
    assert!((0..SCORES.0).all(|row| selected[row] == scores[[row, picks[row] as usize]]));
    time(&format!("select/{name}/{}x{}", SCORES.0, SCORES.1), || select_per_row(&scores, picks))
}
