//! Every aggregate of dense, sparse and merged input, against exact arithmetic on plain lists.

mod common;

use common::{assert_error, assert_refused, bits, real};
use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};
use trainyard::half::{bf16, f16};
use trainyard::kernels::{
    Aggregate, ArgMax, ArgMin, CountNonZero, Csr, Max, Mean, Min, Partial, Product, Sum,
    SumSquares, Variance, aggregate, aggregate_axis,
};
use trainyard::ndarray::{Array1, Array2, ArrayD, ArrayViewD, Axis, Ix2, IxDyn, Slice, array};
use trainyard::{ErrorKind, Result};

use Value::{Int, Real};

/// A cell or a result of any type.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
enum Value {
    Int(i128),
    Real(f64),
}

/// Finite float cells are multiples of 1 / `SCALE`, so the reference can add them as integers.
const SCALE: f64 = 1024.0;

impl Value {
    fn real(self) -> f64 {
        match self {
            Int(x) => x as f64,
            Real(x) => x,
        }
    }
    fn scaled(self) -> i128 {
        match self {
            Int(x) => x,
            Real(x) => (x * SCALE) as i128,
        }
    }
}

/// The right answer. It is `None` for a float product that may overflow in one order and not in
/// another.
fn reference(
    kind: &str,
    cells: &[Value],
    totals: Option<(i128, i128)>,
) -> Option<Result<Value, ErrorKind>> {
    let (n, scale) = (cells.len(), if totals.is_some() { 1.0 } else { SCALE });
    let reals = || cells.iter().map(|x| x.real());
    let scaled = || cells.iter().map(|x| x.scaled());
    let is_finite = || reals().all(f64::is_finite);
    let total = |exact: i128, scale: f64| match totals {
        Some((least, most)) if exact < least || exact > most => Err(ErrorKind::Overflow),
        Some(_) => Ok(Int(exact)),
        None => Ok(Real(exact as f64 / scale)),
    };
    let place = || {
        let beats = |x, best| if kind.ends_with("Min") { x < best } else { x > best };
        let extreme =
            || (0..n).reduce(|best, i| if beats(cells[i], cells[best]) { i } else { best });
        reals().position(f64::is_nan).or_else(extreme).ok_or(ErrorKind::InvalidInput)
    };
    Some(match kind {
        "Sum" | "Mean" if !is_finite() => Ok(Real(reals().sum())),
        "SumSquares" if !is_finite() => Ok(Real(reals().map(|x| x * x).sum())),
        "Sum" => total(scaled().sum(), scale),
        "SumSquares" => {
            total(scaled().fold(0, |sum, x| x.saturating_mul(x).saturating_add(sum)), scale * scale)
        }
        "Mean" => Ok(Real(scaled().sum::<i128>() as f64 / scale / n as f64)),
        "Product" if totals.is_some() => total(scaled().fold(1, i128::saturating_mul), 1.0),
        "Product" => {
            let exponents: f64 =
                reals().filter(|x| x.is_normal()).map(|x| x.abs().log2().abs()).sum();
            return (exponents < 1000.0).then(|| Ok(Real(reals().product())));
        }
        "Variance" if n < 2 || !is_finite() => Ok(Real(f64::NAN)),
        "Variance" => {
            let sum: i128 = scaled().sum();
            let deviations = scaled().map(|x| (x * n as i128 - sum) as f64 / scale / n as f64);
            Ok(Real(deviations.map(|d| d * d).sum::<f64>() / (n - 1) as f64))
        }
        "Min" | "Max" if n == 0 && totals.is_none() => Ok(Real(f64::NAN)),
        "Min" | "Max" => place().map(|i| cells[i]),
        "ArgMin" | "ArgMax" => place().map(|i| Int(i as i128)),
        "CountNonZero" => Ok(Int(reals().filter(|&x| x != 0.0).count() as i128)),
        _ => unreachable!("{kind} has no reference"),
    })
}

#[derive(Clone, Copy)]
enum Input<'a, E> {
    Dense(&'a ArrayViewD<'a, E>),
    Sparse(&'a Csr<'a, E>),
    /// Consecutive parts, whose partial results are serialised and then merged.
    Parts(&'a [ArrayViewD<'a, E>]),
}

fn run<E, A>(input: Input<E>, axis: Option<Axis>) -> Result<Vec<Value>>
where
    A: Aggregate<E, Output: Sample> + Default,
{
    let how = A::default();
    let results = match (input, axis) {
        (Input::Dense(x), None) => vec![aggregate(x, how)?],
        (Input::Dense(x), Some(axis)) => {
            let results = aggregate_axis(x, axis, how)?;
            assert_eq!(results.shape(), [&x.shape()[..axis.0], &x.shape()[axis.0 + 1..]].concat());
            results.into_iter().collect()
        }
        (Input::Sparse(x), None) => vec![x.aggregate(how)?],
        (Input::Sparse(x), Some(axis)) => x.aggregate_axis(axis, how)?.to_vec(),
        (Input::Parts(parts), _) => {
            let mut all = Partial::<E, A>::default();
            for x in parts {
                let part = axis
                    .map_or_else(|| Ok(Partial::of(x, how)), |axis| Partial::along(x, axis, how))?;
                all.merge(
                    &rmp_serde::from_slice(&rmp_serde::to_vec_named(&part).unwrap()).unwrap(),
                )?;
            }
            all.finish_array::<IxDyn>()?.into_iter().collect()
        }
    };
    Ok(results.into_iter().map(Sample::value).collect())
}

type Kernel<E> = fn(Input<E>, Option<Axis>) -> Result<Vec<Value>>;

trait Sample: Copy + 'static {
    /// The range of an integer total; `None` for floats.
    const TOTALS: Option<(i128, i128)>;
    /// The largest integer, or for floats a number far above their spacing.
    const LARGE: i128;
    const KERNELS: [(&str, Kernel<Self>); 10];
    /// Integers wrap, and floats round.
    fn new(x: Value) -> Self;
    fn value(self) -> Value;
}

macro_rules! samples {
    ($($type:ty: $totals:expr, $large:expr, $new:expr, $value:expr;)*) => {$(
        impl Sample for $type {
            const TOTALS: Option<(i128, i128)> = $totals;
            const LARGE: i128 = $large;
            const KERNELS: [(&str, Kernel<Self>); 10] =
                samples!(@ Sum SumSquares Product Mean Variance Min Max ArgMin ArgMax CountNonZero);
            fn new(x: Value) -> Self { $new(x) }
            fn value(self) -> Value { $value(self) }
        }
    )*};
    (@ $($how:ident)*) => { [$((stringify!($how), run::<Self, $how>)),*] };
    ($totals:ident for $($type:ty)*) => {
        samples! { $($type: $totals, <$type>::MAX as i128, |x: Value| x.scaled() as $type, |x| Int(x as i128);)* }
    };
}
const SIGNED: Option<(i128, i128)> = Some((i64::MIN as i128, i64::MAX as i128));
const UNSIGNED: Option<(i128, i128)> = Some((0, u64::MAX as i128));
samples!(SIGNED for i8 u8 i16 u16 i32 u32 i64);
samples!(UNSIGNED for u64 usize);
samples! {
    bool: SIGNED, 1, |x: Value| x.scaled() & 1 == 1, |x| Int(i128::from(x));
    f16: None, 1 << 10, |x: Value| f16::from_f64(x.real()), |x| Real(f64::from(x));
    bf16: None, 1 << 7, |x: Value| bf16::from_f64(x.real()), |x| Real(f64::from(x));
    f32: None, 1 << 23, |x: Value| x.real() as f32, |x| Real(f64::from(x));
    f64: None, 1 << 40, Value::real, Real;
}

macro_rules! for_every_type {
    ($check:ident $arguments:tt) => {
        for_every_type!($check $arguments, bool i8 u8 i16 u16 i32 u32 i64 u64 usize f16 bf16 f32 f64)
    };
    ($check:ident $arguments:tt, $($type:ty)*) => {{ $($check::<$type> $arguments;)* }};
}

#[derive(Clone, Copy, Debug)]
enum Cells {
    Ties,
    Wide,
    LargeMean,
    MostlyOnes,
    Special,
}
const CELLS: &[Cells] =
    &[Cells::Ties, Cells::Wide, Cells::LargeMean, Cells::MostlyOnes, Cells::Special];

fn cells<E: Sample>(shape: &[usize], kind: Cells, seed: usize) -> ArrayD<E> {
    let len: usize = shape.iter().product();
    let cell = |index| {
        let x = bits(seed, index);
        let (small, is_rare) = (i128::from(x % 7) - 3, (x >> 8) % (len as u64) < 3);
        let pick = (x >> 40) as usize % 4;
        E::new(match (kind, E::TOTALS) {
            (Cells::Wide, Some(_)) => Int(x.into()),
            (Cells::Wide, None) => Real((x as i64 >> 40) as f64 / SCALE),
            (Cells::LargeMean, _) => Int(E::LARGE - 3 + small),
            (Cells::MostlyOnes, _) => Int(if is_rare { small + 2 } else { 1 }),
            (Cells::Special, None) if is_rare => {
                Real([f64::NAN, f64::INFINITY, f64::NEG_INFINITY, -0.0][pick])
            }
            (Cells::Special, Some(_)) if is_rare => Int(E::LARGE + pick as i128 % 2),
            _ => Int(small),
        })
    };
    ArrayD::from_shape_vec(shape, (0..len).map(cell).collect()).unwrap()
}

#[derive(Clone, Copy, Debug)]
enum Layout {
    Standard,
    Fortran,
    Permuted,
    Reversed,
    Stepped,
    Broadcast,
}
const LAYOUTS: &[Layout] = &[
    Layout::Standard,
    Layout::Fortran,
    Layout::Permuted,
    Layout::Reversed,
    Layout::Stepped,
    Layout::Broadcast,
];

/// Holds every aggregate of `input`, over all cells or along `axis`, to the reference on `x`.
fn compare<E: Sample>(input: Input<E>, x: &ArrayViewD<E>, axis: Option<Axis>) {
    let lanes: Vec<Vec<Value>> = match axis {
        None => vec![x.iter().map(|x| x.value()).collect()],
        Some(axis) => {
            x.lanes(axis).into_iter().map(|lane| lane.iter().map(|x| x.value()).collect()).collect()
        }
    };
    let about = format!(
        "{} {:?}, strides {:?}, along {axis:?}",
        std::any::type_name::<E>(),
        x.shape(),
        x.strides()
    );
    for (kind, kernel) in E::KERNELS {
        let expected = lanes.iter().map(|lane| reference(kind, lane, E::TOTALS).transpose());
        match (kernel(input, axis), expected.collect::<Result<Vec<_>, _>>()) {
            (Ok(found), Ok(expected)) => {
                assert_eq!(found.len(), expected.len(), "{kind} of {about}");
                for (lane, (found, expected)) in found.into_iter().zip(expected).enumerate() {
                    let is_right = expected.is_none_or(|expected| agrees(kind, found, expected));
                    assert!(
                        is_right,
                        "{kind} of {about}, lane {lane}: {found:?} is not {expected:?}"
                    );
                }
            }
            (found, expected) => {
                assert_eq!(found.err().map(|e| e.kind()), expected.err(), "{kind} of {about}")
            }
        }
    }
}

fn agrees(kind: &str, found: Value, expected: Value) -> bool {
    let tolerance = match kind {
        "Variance" => 1e-10,
        "SumSquares" | "Product" => 1e-13,
        "Mean" => f64::EPSILON,
        _ => 0.0,
    };
    match (found, expected) {
        (Real(x), Real(y)) if y.is_finite() => (x - y).abs() <= tolerance * y.abs(),
        (Real(x), Real(y)) if y.is_nan() => x.is_nan(),
        _ => found == expected,
    }
}

fn axes(count: usize) -> impl Iterator<Item = Option<Axis>> {
    (0..count).map(|axis| Some(Axis(axis))).chain([None])
}

fn check_dense<E: Sample>(shape: &[usize], layout: Layout, kind: Cells, seed: usize) {
    let (mut stored, mut order) = (shape.to_vec(), Vec::from_iter(0..shape.len()));
    match layout {
        Layout::Fortran => order.reverse(),
        Layout::Permuted if shape.len() > 1 => order.swap(0, 1),
        Layout::Stepped => {
            for len in &mut stored {
                *len *= 2;
            }
        }
        Layout::Broadcast if !shape.is_empty() => stored[seed % shape.len()] = 1,
        _ => {}
    }
    // Each of these orders is its own inverse.
    let stored: Vec<usize> = order.iter().map(|&axis| stored[axis]).collect();
    let mut owner = cells::<E>(&stored, kind, seed).permuted_axes(order);
    match layout {
        Layout::Reversed if !shape.is_empty() => owner.invert_axis(Axis(seed % shape.len())),
        Layout::Stepped => owner.slice_each_axis_inplace(|_| Slice::new(0, None, 2)),
        _ => {}
    }
    let x = owner.broadcast(shape).unwrap();
    for axis in axes(x.ndim()) {
        compare(Input::Dense(&x), &x, axis);
    }
}

/// About `quarters` in four cells are stored, zeros among them.
fn check_sparse<E: Sample>(
    (height, width): (usize, usize),
    quarters: u64,
    kind: Cells,
    seed: usize,
) {
    let mut x = cells::<E>(&[height, width], kind, seed);
    let (mut starts, mut columns, mut values) = (vec![0usize], Vec::new(), Vec::new());
    for row in 0..height {
        for column in 0..width {
            if bits(seed + 1, row * width + column) % 4 < quarters {
                columns.push(column as i32);
                values.push(x[[row, column]]);
            } else {
                x[[row, column]] = E::new(Int(0));
            }
        }
        starts.push(values.len());
    }
    let sparse = Csr::new((height, width), &starts, &columns, &values).unwrap();
    for axis in axes(2) {
        compare(Input::Sparse(&sparse), &x.view(), axis);
    }
}

fn check_merged<E: Sample>(heights: &[usize], width: usize, kind: Cells, seed: usize) {
    let x = cells::<E>(&[heights.iter().sum(), width], kind, seed);
    let (mut rest, mut parts) = (x.view(), Vec::new());
    for &height in heights {
        let (part, below) = rest.split_at(Axis(0), height);
        parts.push(part);
        rest = below;
    }
    for axis in axes(1) {
        compare(Input::Parts(&parts), &x.view(), axis);
    }
}

fn shapes() -> impl Strategy<Value = Vec<usize>> {
    let long = || select(&[31, 32, 33, 65][..]);
    prop_oneof![
        vec(0..4usize, 0..5),
        vec(2..4usize, 3..5),
        (long(), 1..4usize).prop_map(|(rows, columns)| vec![rows, columns]),
        (1..4usize, long()).prop_map(|(rows, columns)| vec![rows, columns]),
    ]
}

fn config(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        failure_persistence: None,
        rng_seed: RngSeed::Fixed(1),
        ..Default::default()
    }
}

proptest! {
    #![proptest_config(config(96))]

    #[test]
    fn dense_aggregates_are_right_for_any_type_shape_and_layout(
        shape in shapes(), layout in select(LAYOUTS), kind in select(CELLS), seed in 0..1000usize,
    ) {
        for_every_type!(check_dense(&shape, layout, kind, seed));
    }

    #[test]
    fn a_sparse_matrix_aggregates_as_the_dense_one_with_zeros(
        shape in (0..6usize, 0..8usize), quarters in 0..=4u64, kind in select(CELLS), seed in 0..1000usize,
    ) {
        for_every_type!(check_sparse(shape, quarters, kind, seed));
    }

    #[test]
    fn partial_results_that_were_serialised_merge_into_that_of_the_whole(
        heights in vec(0..4usize, 1..5), width in 0..4usize, kind in select(CELLS), seed in 0..1000usize,
    ) {
        for_every_type!(check_merged(&heights, width, kind, seed));
    }
}

#[test]
fn arrays_of_no_cells_or_one_have_their_defined_results() {
    for shape in [&[][..], &[1], &[0], &[0, 0], &[0, 3], &[3, 0], &[2, 0, 3]] {
        for_every_type!(check_dense(shape, Layout::Standard, Cells::Wide, 0));
    }
}

#[test]
fn results_are_right_on_both_sides_of_a_run() {
    check_dense::<f32>(&[32_767], Layout::Standard, Cells::Wide, 1);
    check_dense::<u16>(&[32_768], Layout::Standard, Cells::LargeMean, 2);
    check_dense::<f16>(&[32_769], Layout::Reversed, Cells::Special, 3);
    check_dense::<f64>(&[32_769], Layout::Stepped, Cells::LargeMean, 4);
    check_dense::<i16>(&[65_537], Layout::Standard, Cells::Wide, 5);
}

#[test]
fn results_are_right_where_runs_are_read_four_at_a_time() {
    for len in [256, 257, 1023, 1024, 1027] {
        check_dense::<f32>(&[len], Layout::Standard, Cells::Special, len);
    }
    check_dense::<i64>(&[9, 37], Layout::Standard, Cells::LargeMean, 1);
    check_dense::<f32>(&[4 * 32_768 + 9], Layout::Standard, Cells::Wide, 2);
}

#[test]
fn a_row_has_the_same_sum_whichever_rows_are_summed_with_it() -> Result<()> {
    let x =
        Array2::from_shape_fn((11, 301), |(r, i)| (real(r, i) * 3f64.powi(i as i32 % 30)) as f32);
    let together = aggregate_axis(&x, Axis(1), Sum)?;
    for (row, sum) in x.axis_chunks_iter(Axis(0), 1).zip(together) {
        assert_eq!(aggregate_axis(&row, Axis(1), Sum)?, array![sum]);
    }
    Ok(())
}

#[test]
fn results_are_right_on_both_sides_of_a_band_of_rows_and_a_tile_of_columns() {
    check_dense::<i8>(&[255, 128], Layout::Standard, Cells::Wide, 1);
    check_dense::<f32>(&[256, 128], Layout::Standard, Cells::Special, 2);
    check_dense::<f32>(&[128, 257], Layout::Fortran, Cells::LargeMean, 3);
    check_dense::<i32>(&[2, 257, 128], Layout::Standard, Cells::MostlyOnes, 4);
    for width in [4095, 4096, 4097] {
        check_dense::<bf16>(&[3, width], Layout::Standard, Cells::Wide, width);
    }
    check_sparse::<f32>((257, 40), 1, Cells::Wide, 5);
}

#[test]
fn results_are_right_for_inputs_that_go_to_the_thread_pool() {
    check_dense::<f64>(&[513, 512], Layout::Standard, Cells::Wide, 1);
}

#[test]
fn the_first_extreme_or_nan_wins_across_runs_and_threads() -> Result<()> {
    let mut x = Array1::<f64>::zeros(270_000);
    for place in [269_999, 65_536, 32_768, 32_767, 33] {
        x[place] = 1.0;
        assert_eq!(aggregate(&x, ArgMax)?, place);
    }
    (x[100_000], x[200_000]) = (f64::NAN, f64::NAN);
    assert_eq!((aggregate(&x, ArgMin)?, aggregate(&x, ArgMax)?), (100_000, 100_000));
    x.invert_axis(Axis(0));
    assert_eq!(aggregate(&x, ArgMin)?, 69_999);
    Ok(())
}

#[test]
fn float_sums_keep_the_digits_that_plain_addition_loses() -> Result<()> {
    assert_eq!(aggregate(&array![1.0f64, 1e100, 1.0, -1e100], Sum)?, 2.0);
    assert_eq!(aggregate(&array![f32::MAX, f32::MAX], Sum)?, 2.0 * f64::from(f32::MAX));
    assert_eq!(aggregate(&array![f64::MAX, f64::MAX], Sum)?, f64::INFINITY);
    let mut x = Array2::<f64>::ones((300, 128));
    x.row_mut(0).fill(1e17);
    x.row_mut(299).fill(-1e17);
    assert_eq!(aggregate(&x, Sum)?, 298.0 * 128.0);
    assert_eq!(aggregate_axis(&x, Axis(0), Sum)?, Array1::from_elem(128, 298.0));
    Ok(())
}

#[test]
fn only_an_integer_total_that_does_not_fit_at_the_end_overflows() -> Result<()> {
    assert_eq!(aggregate(&array![i64::MAX, i64::MAX, -i64::MAX], Sum)?, i64::MAX);
    assert_eq!(aggregate(&array![u64::MAX, u64::MAX, u64::MAX, 0], Product)?, 0);
    assert_eq!(aggregate(&array![i64::MIN, -1, -1], Product)?, i64::MIN);
    assert_error(
        aggregate(&array![i64::MIN, -1], Product),
        ErrorKind::Overflow,
        &["Product", "i64"],
    );
    assert_error(aggregate(&array![u64::MAX, 1], Sum), ErrorKind::Overflow, &["Sum", "u64"]);
    Ok(())
}

#[test]
fn a_missing_axis_or_an_undefined_result_is_refused() {
    assert_refused(aggregate_axis(&array![[1u8, 2]], Axis(2), Sum), &["axis 2", "[1, 2]"]);
    assert_refused(aggregate(&Array1::<i32>::zeros(0), Min), &["Min", "at least one cell"]);
}

#[test]
fn a_malformed_sparse_matrix_is_refused_with_what_was_expected_and_found() -> Result<()> {
    let cases: [(&[i32], &[i64], [&str; 2]); 10] = [
        (&[], &[0, 1], ["2 rows", "found 0"]),
        (&[0, 2], &[0, 1], ["2 rows", "found 2"]),
        (&[0, 1, 2], &[0], ["2 values", "found 1"]),
        (&[1, 1, 2], &[0, 1], ["from 0 to 2", "found 1 to 2"]),
        (&[0, 1, 1], &[0, 1], ["from 0 to 2", "found 0 to 1"]),
        (&[0, 3, 2], &[0, 1], ["rising row starts", "0 and 3"]),
        (&[0, -1, 2], &[0, 1], ["rising row starts", "0 and -1"]),
        (&[0, 1, 2], &[0, 3], ["below 3 in row 1", "found 3"]),
        (&[0, 1, 2], &[-1, 0], ["row 0", "found -1"]),
        (&[0, 2, 2], &[1, 1], ["rising columns", "found 1"]),
    ];
    for (starts, columns, words) in cases {
        assert_refused(Csr::new((2, 3), starts, columns, &[1u8, 2]), &words);
    }
    assert_refused(Csr::new((2, usize::MAX), &[0u16, 0, 1], &[0u16], &[1u8]), &["overflows"]);
    let vast = Csr::new((1, usize::MAX), &[0u16, 1], &[7u16], &[1u8])?;
    assert_eq!(vast.aggregate(ArgMax)?, 7);
    assert_refused(vast.aggregate_axis(Axis(2), Sum), &["axis 2"]);
    assert_error(vast.aggregate_axis(Axis(0), Sum), ErrorKind::Limit, &[]);
    Ok(())
}

#[test]
fn a_partial_result_takes_only_its_own_shape_type_and_aggregate() -> Result<()> {
    let x = array![[1.0f32, 2.0, 3.0], [4.0, 5.0, 6.0]];
    let mut columns = Partial::along(&x, Axis(0), Sum)?;
    assert_refused(columns.merge(&Partial::along(&x, Axis(1), Sum)?), &["[3]", "[2]"]);
    assert_refused(columns.merge(&Partial::of(&x, Sum)), &["[3]", "[]"]);
    assert_refused(columns.finish(), &["0 axes", "[3]"]);
    assert_refused(columns.finish_array::<Ix2>(), &["2 axes", "[3]"]);
    columns.merge(&Partial::default())?;
    columns.merge(&Partial::along_sparse(
        &Csr::new((1, 3), &[0u32, 1], &[2u32], &[1.0])?,
        Axis(0),
        Sum,
    )?)?;
    assert_eq!((columns.count(), columns.finish_array()?), (3, array![5.0, 7.0, 10.0]));

    let bytes = rmp_serde::to_vec_named(&columns).unwrap();
    let error = rmp_serde::from_slice::<Partial<f32, Mean>>(&bytes).unwrap_err();
    assert_eq!(error.to_string(), "expected the Mean of f32, found the Sum of f32");
    let error = rmp_serde::from_slice::<Partial<f64, Sum>>(&bytes).unwrap_err();
    assert_eq!(error.to_string(), "expected the Sum of f64, found the Sum of f32");
    Ok(())
}

#[test]
fn a_product_overflows_only_if_its_result_does() -> Result<()> {
    let alternating =
        |a: f64, len| trainyard::ndarray::Array1::from_shape_fn(len, |i| [a, 1.0 / a][i % 2]);
    assert_eq!(aggregate(&alternating(2.0, 40_000), Product)?, 1.0);
    assert_eq!(aggregate(&alternating(2f64.powi(1023), 257), Product)?, 2f64.powi(1023));
    assert_eq!(
        aggregate(&trainyard::ndarray::array![5e-324, 2f64.powi(1000), 3.0], Product)?,
        3.0 * 2f64.powi(-74)
    );
    assert_eq!(
        aggregate(&trainyard::ndarray::array![-1e300, 1e300f64], Product)?,
        f64::NEG_INFINITY
    );
    Ok(())
}
