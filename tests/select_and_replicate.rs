//! Selecting a scalar from each row, and replicating a vector, against cell-by-cell loops.

mod common;

use common::{assert_refused, bits};
use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use trainyard::Result;
use trainyard::half::{bf16, f16};
use trainyard::kernels::{
    BlockedMatrix, Float, MASKED, Region, Replicate, add_replicated, select_in_region,
    select_in_tile, select_per_row, subtract_one_in_region, subtract_one_in_tile,
    subtract_one_per_row,
};
use trainyard::ndarray::{Array1, Array2, ArrayView2, Axis, ShapeBuilder, array, s};

fn counting(shape: (usize, usize)) -> Array2<f64> {
    Array2::from_shape_fn(shape, |(row, column)| (row * shape.1 + column) as f64)
}

/// The same matrix in standard, Fortran, reversed and stepped layout.
fn layouts<E: Copy + Default>(x: &Array2<E>) -> [Array2<E>; 4] {
    let blank = |factor| Array2::default((x.nrows() * factor, x.ncols() * factor));
    let (reversed, stepped) =
        (blank(1).slice_move(s![..;-1, ..;-1]), blank(2).slice_move(s![..;2, ..;2]));
    let mut all = [blank(1), Array2::default(x.dim().f()), reversed, stepped];
    for copy in &mut all {
        copy.assign(x);
    }
    all
}

/// The column groups of `x`, each row-major, one after the other.
fn grouped<E: Copy>(mut x: ArrayView2<E>, widths: &[usize]) -> Vec<E> {
    let mut data = Vec::new();
    for &width in widths {
        let (group, rest) = x.split_at(Axis(1), width);
        data.extend(group);
        x = rest;
    }
    data
}

/// Compares as text, under which NaN equals NaN.
#[track_caller]
fn assert_same<E: Copy + Into<f64>>(found: Array1<E>, expected: &[f64]) {
    assert_eq!(format!("{:?}", found.mapv(Into::into).to_vec()), format!("{expected:?}"));
}

#[test]
fn an_index_past_the_width_selects_nan_and_a_masked_one_zero() -> Result<()> {
    let x = counting((3, 3)) + 1.0;
    assert_same(select_per_row(&x.mapv(|x| x as f32), &[0, 2, 2500])?, &[1.0, 6.0, f64::NAN]);
    assert_same(select_per_row(&x.mapv(f16::from_f64), &[0, MASKED, 1])?, &[1.0, 0.0, 8.0]);
    Ok(())
}

#[test]
fn selection_finds_the_cells_of_uneven_column_groups() -> Result<()> {
    let widths = [200, 300, 10, 90, 300, 100];
    let data = grouped(counting((3, 1000)).view(), &widths);
    let selected = select_in_region(&data, &Region::new(3, 0, &widths), 1000, &[200, 500, 100])?;
    assert_eq!(selected, array![200.0, 1500.0, 2100.0]);
    Ok(())
}

/// Selects and subtracts in a tile of these groups, with `first` columns before it and `after`
/// behind.
fn check_tile<E>(
    new: fn(f64) -> E,
    first: usize,
    groups: &[usize],
    after: usize,
    columns: &[u32],
) -> Result<()>
where
    E: Float + Into<f64> + Default + PartialEq,
{
    let own = first..first + groups.iter().sum::<usize>();
    let (width, region) = (own.end + after, Region::new(columns.len(), first, groups));
    let mut whole = counting((columns.len(), width)) + 2.0;
    for (cell, x) in whole.iter_mut().step_by(5).zip([f64::INFINITY, f64::NEG_INFINITY]) {
        *cell = x;
    }
    let pick = |(row, &column): (usize, &u32)| match column as usize {
        at if own.contains(&at) => whole[[row, at]],
        at if at < width || column == MASKED => 0.0,
        _ => f64::NAN,
    };
    let selected: Vec<f64> = columns.iter().enumerate().map(pick).collect();
    let is_refused = selected.iter().any(|x| x.is_nan());
    let tile = whole.slice(s![.., own]).mapv(new);
    let lowered = Array2::from_shape_fn(tile.dim(), |(row, column)| {
        let is_hit = !is_refused && columns[row] as usize == first + column;
        new(whole[[row, first + column]] - f64::from(is_hit))
    });
    for mut x in layouts(&tile) {
        assert_same(select_in_tile(&x, first, width, columns)?, &selected);
        let outcome = if first + after == 0 {
            assert_same(select_per_row(&x, columns)?, &selected);
            subtract_one_per_row(&mut x, columns)
        } else {
            subtract_one_in_tile(&mut x, first, width, columns)
        };
        assert_eq!((outcome.is_err(), &x), (is_refused, &lowered));
    }
    let mut data = grouped(tile.view(), groups);
    assert_same(select_in_region(&data, &region, width, columns)?, &selected);
    assert_eq!(subtract_one_in_region(&mut data, &region, width, columns).is_err(), is_refused);
    assert_eq!(data, grouped(lowered.view(), groups));
    Ok(())
}

fn check_add<E>(shape: (usize, usize), new: fn(u64) -> E, plus: fn(E, E) -> E) -> Result<()>
where
    E: trainyard::Number + Default + PartialEq,
{
    let x = counting(shape).mapv(|index| new(bits(0, index as usize)));
    for (axis, len) in [(0, shape.1), (1, shape.0)] {
        let vector = Array1::from_shape_fn(len, |index| new(bits(1, index))).slice_move(s![..;-1]);
        let expected = Array2::from_shape_fn(shape, |(r, c)| plus(x[[r, c]], vector[[c, r][axis]]));
        for mut x in layouts(&x) {
            add_replicated(&mut x, &vector, Axis(axis))?;
            assert_eq!(x, expected, "along axis {axis}");
        }
    }
    Ok(())
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 128, failure_persistence: None, rng_seed: RngSeed::Fixed(1), ..Default::default()
    })]

    #[test]
    fn matrices_tiles_and_regions_select_and_subtract_at_the_indexed_cells(
        first in 0..3usize, groups in vec(0..5usize, 0..5), after in 0..2usize,
        columns in vec(prop_oneof![6 => 0..4u32, 2 => 0..20u32, 1 => Just(MASKED)], 0..6),
    ) {
        check_tile(f16::from_f64, first, &groups, after, &columns)?;
        check_tile(bf16::from_f64, first, &groups, after, &columns)?;
        check_tile(|x| x as f32, first, &groups, after, &columns)?;
        check_tile(|x| x, first, &groups, after, &columns)?;
    }

    #[test]
    fn a_vector_is_added_to_every_row_or_column_in_any_layout(shape in (0..5usize, 0..40usize)) {
        check_add(shape, |x| x as i8, i8::wrapping_add)?;
        check_add(shape, |x| x, u64::wrapping_add)?;
        check_add(shape, |x| f16::from_f32(f32::from(x as i16) / 7.0), |a, b| a + b)?;
        check_add(shape, |x| x as f32 / 7.0, |a, b| a + b)?;
    }

    #[test]
    fn a_blocked_vector_meets_every_cell_of_a_blocked_matrix(
        shape in (0..8usize, 0..8usize), block in (1..5usize, 1..5usize), is_column: bool,
    ) {
        let vector = counting(if is_column { (shape.0, 1) } else { (1, shape.1) }) + 2.0;
        let mut x = BlockedMatrix::new(&counting(shape), block)?;
        prop_assert_eq!(x.blocks().len(), shape.0.div_ceil(block.0) * shape.1.div_ceil(block.1));
        x.apply_vector(&BlockedMatrix::new(&vector, block)?, |x, v| x / v)?;
        prop_assert_eq!(x.to_array(), counting(shape) / vector);
    }
}

#[test]
fn inputs_that_go_to_the_thread_pool_keep_their_rows_apart() -> Result<()> {
    let columns: Vec<u32> = (0..33_000).map(|row| bits(0, row) as u32 % 8).collect();
    let mut x = counting((33_000, 8));
    let expected = Array1::from_shape_fn(33_000, |row| (row * 8) as f64 + f64::from(columns[row]));
    assert_eq!(select_per_row(&x, &columns)?, expected);
    add_replicated(&mut x, &expected, Axis(1))?;
    assert_eq!(x, counting(x.dim()) + expected.insert_axis(Axis(1)));
    Ok(())
}

#[test]
fn long_rows_that_are_added_to_four_at_a_time_each_get_the_vector_once() -> Result<()> {
    for shape in [(1, 600), (4, 64), (9, 130), (11, 257)] {
        let (mut x, vector) = (counting(shape), Array1::from_shape_fn(shape.1, |i| 0.5 * i as f64));
        add_replicated(&mut x, &vector, Axis(0))?;
        assert_eq!(x, counting(shape) + vector);
    }
    Ok(())
}

#[test]
fn indices_tiles_and_regions_that_do_not_fit_are_refused() {
    let (mut x, region) = (counting((2, 3)), Region::new(2, 1, &[2, 1]));
    assert_refused(select_per_row(&x, &[0]), &["2 rows", "found 1"]);
    assert_refused(subtract_one_per_row(&mut x, &[0; 3]), &["2 rows", "found 3"]);
    assert_refused(subtract_one_per_row(&mut x, &[0, 3]), &["below 3", "row 1", "found 3"]);
    assert_refused(select_in_tile(&x, 2, 4, &[0, 0]), &["width of 4", "from column 2"]);
    assert_refused(subtract_one_in_tile(&mut x, usize::MAX, 4, &[0, 0]), &["width of 4"]);
    assert_eq!(x, counting((2, 3)));
    assert_refused(select_in_region(&[0.0; 5], &region, 4, &[0, 0]), &["2 rows of 3", "5 cells"]);
    assert_refused(select_in_region(&[0.0; 6], &region, 3, &[0, 0]), &["width of 3"]);
    assert_refused(subtract_one_in_region(&mut [0.0; 6], &region, 4, &[0]), &["2 rows", "found 1"]);
    let vast = Region::new(2, 0, &[usize::MAX, 4]);
    assert_refused(select_in_region(&[0.0; 6], &vast, 3, &[0, 0]), &["6 cells"]);
}

#[test]
fn replicated_blocks_share_their_cells_and_come_at_least_once_and_lazily() -> Result<()> {
    let column = BlockedMatrix::new(&counting((1500, 1)), (1000, 1000))?;
    let blocks: Vec<_> = Replicate::columns(2700).blocks(&column)?.collect();
    let places: Vec<_> = blocks.iter().map(|block| block.index).collect();
    assert_eq!(places, [(1, 1), (1, 2), (1, 3), (2, 1), (2, 2), (2, 3)]);
    for block in blocks {
        let source = &column.blocks()[block.index.0 - 1].values;
        assert_eq!((block.values.as_ptr(), block.values.dim()), (source.as_ptr(), source.dim()));
    }
    assert_eq!(Replicate::columns(2700).output_shape(column.shape())?, (1500, 2700));

    let row = BlockedMatrix::new(&counting((1, 3)), (10, 4))?;
    for (len, copies) in [(0, 1), (10, 1), (11, 2), (usize::MAX, 5)] {
        let places: Vec<_> =
            Replicate::rows(len).blocks(&row)?.take(5).map(|block| block.index).collect();
        assert_eq!(places, Vec::from_iter((1..=copies).map(|copy| (copy, 1))));
        assert_eq!(Replicate::rows(len).output_shape(row.shape())?, (len, 3));
    }
    Ok(())
}

#[test]
fn the_instruction_is_read_with_or_without_suffixes_and_printed_with_them() -> Result<()> {
    let text = "MR°rep°0·MATRIX·DOUBLE°true°2700°1·MATRIX·DOUBLE";
    assert_eq!(text.parse::<Replicate>()?, Replicate::columns(2700));
    assert_eq!(Replicate::columns(2700).to_string(), text);
    let rep: Replicate = "MR°rep°4°FaLsE·SCALAR·BOOLEAN°12·SCALAR°7".parse()?;
    assert_eq!((rep.input, rep.columns, rep.len, rep.output), (4, false, 12, 7));
    assert_eq!(rep.to_string(), "MR°rep°4·MATRIX·DOUBLE°false°12°7·MATRIX·DOUBLE");
    Ok(())
}

#[test]
fn a_malformed_instruction_is_refused_with_the_field_at_fault() {
    for (text, words) in [
        ("", ["six fields", "\"\""]),
        ("MR°rep°0°true°5", ["six fields", "°5"]),
        ("MR°rep°0°true°5°1°2", ["six fields", "°2"]),
        ("CP°rep°0°true°5°1", ["MR", "\"CP\""]),
        ("MR°sum°0°true°5°1", ["rep", "\"sum\""]),
        ("MR°rep°x°true°5°1", ["input", "\"x\""]),
        ("MR°rep°0°yes°5°1", ["true or false", "\"yes\""]),
        ("MR°rep°0°true°-5°1", ["length", "\"-5\""]),
        ("MR°rep°0°true°99999999999999999999°1", ["length", "999"]),
        ("MR°rep°0°true°5°·MATRIX", ["output", "\"\""]),
    ] {
        assert_refused(text.parse::<Replicate>(), &words);
    }
}

#[test]
fn a_vector_that_does_not_fit_is_refused_and_changes_nothing() -> Result<()> {
    let mut x = counting((2, 3));
    assert_refused(add_replicated(&mut x, &Array1::ones(2), Axis(0)), &["of 3", "row", "of 2"]);
    assert_refused(add_replicated(&mut x, &Array1::ones(3), Axis(1)), &["of 2", "column", "of 3"]);
    assert_refused(add_replicated(&mut x, &Array1::ones(2), Axis(2)), &["axis 2"]);
    assert_refused(BlockedMatrix::new(&x, (0, 2)), &["[0, 2]"]);
    assert_refused(BlockedMatrix::new(&x, (2, 0)), &["[2, 0]"]);
    let mut blocked = BlockedMatrix::new(&x, (2, 2))?;
    assert_refused(Replicate::columns(4).output_shape((1, 3)), &["column vector", "(1, 3)"]);
    assert_refused(Replicate::rows(4).blocks(&blocked).map(drop), &["row vector", "(2, 3)"]);
    for (shape, block, found) in
        [((3, 1), (2, 2), "found (3, 1)"), ((2, 1), (1, 2), "blocks of (1, 2)")]
    {
        let vector = BlockedMatrix::new(&Array2::ones(shape), block)?;
        assert_refused(blocked.apply_vector(&vector, |x, v| x + v), &["(2, 1) or (1, 3)", found]);
    }
    assert_eq!(blocked.to_array(), counting((2, 3)));
    Ok(())
}
