//! Barriers, reductions and broadcasts, against plain loops in rank order.

mod common;

use common::{assert_refused, assert_waits, bits, fails, passes, real};
use std::{collections::BTreeMap, fmt::Debug};
use trainyard::half::{bf16, f16};
use trainyard::ndarray::{Array2, Array3, ShapeBuilder, array, s};
use trainyard::{Consistency, ErrorKind, Number, Op, Result};

/// Checks `op` over vectors of `input(rank, index)` against `fold` of each index's inputs.
fn check<E: Number + PartialEq + Debug>(
    p: usize,
    op: Op,
    lengths: &[usize],
    input: impl Fn(usize, usize) -> E,
    fold: impl Fn(&[E]) -> E,
) -> Result<()> {
    let longest = lengths.iter().copied().max().unwrap_or(0);
    let inputs: Vec<Vec<E>> = (0..p).map(|r| (0..longest).map(|i| input(r, i)).collect()).collect();
    let column = |i: usize| inputs.iter().map(|of_rank| of_rank[i]).collect::<Vec<_>>();
    let expected: Vec<E> = (0..longest).map(|i| fold(&column(i))).collect();
    passes(&[p], async |w| {
        for &len in lengths {
            let found = w.allreduce_owned(inputs[w.rank()][..len].to_vec(), op).await?;
            assert_eq!(found.len(), len);
            let wrong = found.iter().zip(&expected).enumerate().find(|(_, (a, b))| a != b);
            assert_eq!(wrong, None, "{op:?} of {len} {}", std::any::type_name::<E>());
        }
        Ok(())
    })
}

fn in_order<E: Copy>(values: &[E], step: impl Fn(E, E) -> E) -> E {
    values.iter().copied().reduce(step).unwrap()
}

/// Empty, shorter than a vector register, and just over one block of a fold.
const SHORT: [usize; 4] = [0, 1, 37, 2049];

#[test]
fn every_integer_type_wraps_under_every_op() -> Result<()> {
    macro_rules! check_types { ($($int:ty)*) => { $(
        let ops: [(Op, fn($int, $int) -> $int); 7] = [
            (Op::Sum, <$int>::wrapping_add),
            (Op::Product, <$int>::wrapping_mul),
            (Op::Max, Ord::max),
            (Op::Min, Ord::min),
            (Op::BitOr, |a, b| a | b),
            (Op::BitAnd, |a, b| a & b),
            (Op::BitXor, |a, b| a ^ b),
        ];
        for (op, step) in ops {
            for p in [1, 3, 4] {
                check(p, op, &SHORT, |r, i| bits(r, i) as $int, |x| in_order(x, step))?;
            }
        }
    )* } }
    check_types!(i8 u8 i16 u16 i32 u32 i64 u64 usize);
    Ok(())
}

#[test]
fn every_float_type_folds_in_rank_order_and_rounds_once() -> Result<()> {
    macro_rules! check_type {
        ($float:ty, $wide:ty, $narrow:expr) => {
            let ops: [(Op, fn($wide, $wide) -> $wide); 5] = [
                (Op::Sum, |a, b| a + b),
                (Op::Mean, |a, b| a + b),
                (Op::Product, |a, b| a * b),
                (Op::Max, <$wide>::max),
                (Op::Min, <$wide>::min),
            ];
            for (op, step) in ops {
                for p in [1, 3, 4] {
                    let divisor = if op == Op::Mean { p as $wide } else { 1.0 };
                    let fold = |x: &[$float]| {
                        $narrow(x.iter().map(|&x| <$wide>::from(x)).reduce(step).unwrap() / divisor)
                    };
                    check(p, op, &SHORT, |r, i| $narrow(real(r, i) as $wide), fold)?;
                }
            }
        };
    }
    check_type!(f16, f32, f16::from_f32);
    check_type!(bf16, f32, bf16::from_f32);
    check_type!(f32, f32, f32::from);
    check_type!(f64, f64, f64::from);
    Ok(())
}

#[test]
fn sums_are_exact_on_both_sides_of_every_threshold() -> Result<()> {
    // A fold's strip and block, a piece for the thread pool, and the 2 MiB from which the pool is
    // used.
    let lengths = |p: usize, element_size: usize| {
        [64, 2048, 65_536, (2 << 20) / p / element_size].map(|n| [n - 1, n, n + 1]).concat()
    };
    let sum = |x: &[f32]| in_order(x, |a, b| a + b);
    check(3, Op::Sum, &lengths(3, 4), |r, i| real(r, i) as f32, sum)?;
    // Up to 16 workers are summed in registers.
    for p in [16, 17] {
        check(p, Op::Sum, &[130, 2049], |r, i| real(r, i) as f32, sum)?;
    }
    check(4, Op::Sum, &lengths(4, 8), bits, |x| in_order(x, u64::wrapping_add))?;
    let mean = |x: &[bf16]| bf16::from_f32(x.iter().map(|x| x.to_f32()).sum::<f32>() / 4.0);
    check(4, Op::Mean, &lengths(4, 2), |r, i| bf16::from_f64(real(r, i)), mean)
}

#[test]
fn the_order_of_arrival_does_not_change_a_sum() -> Result<()> {
    passes(&[3], async |w| {
        w.sleep(common::ms(10 - 5 * w.rank() as u64)).await;
        // From the last rank to the first, the 1 would be lost.
        assert_eq!(w.allreduce_owned([1e30f32, -1e30, 1.0][w.rank()], Op::Sum).await?, 1.0);
        Ok(())
    })
}

#[test]
fn max_and_min_keep_nan_and_order_the_zeros() -> Result<()> {
    passes(&[3, 4], async |w| {
        for odd_rank in 0..w.world_size() {
            let mine = if w.rank() == odd_rank { [f32::NAN, 0.0, -0.0] } else { [1.0, -0.0, 0.0] };
            for (op, zero) in [(Op::Max, "0.0"), (Op::Min, "-0.0")] {
                let expected = format!("{:?}", ["NaN", zero, zero].repeat(23)).replace('"', "");
                macro_rules! check_types { ($($convert:expr),*) => { $(
                    let found = w.allreduce_owned(mine.map($convert).repeat(23), op).await?;
                    assert_eq!(format!("{found:?}"), expected, "{op:?}, odd rank {odd_rank}");
                )* } }
                check_types!(f32::from, f64::from, f16::from_f32, bf16::from_f32);
            }
        }
        Ok(())
    })
}

#[test]
fn every_kind_of_buffer_is_reduced_in_place() -> Result<()> {
    passes(&[1, 3, 4], async |w| {
        let p = w.world_size() as i32;
        let (mut scalar, mut fixed, mut vector) = (1, [1, 2], vec![1, 2, 3]);
        w.allreduce(&mut scalar, Op::Sum).await?;
        w.allreduce(&mut fixed, Op::Sum).await?;
        w.allreduce(&mut vector[1..], Op::Sum).await?;
        assert_eq!((scalar, fixed, vector), (p, [p, 2 * p], vec![1, 2 * p, 3 * p]));

        let mut matrix = array![[1, 2, 3], [4, 5, 6]];
        w.allreduce(&mut matrix.slice_mut(s![.., ..;2]), Op::Sum).await?;
        assert_eq!(matrix, array![[p, 2, 3 * p], [4 * p, 5, 6 * p]]);

        let mut shared = array![1, 2].into_shared();
        let other_owner = shared.clone();
        w.allreduce(&mut shared, Op::Sum).await?;
        assert_eq!((shared.to_vec(), other_owner.to_vec()), (vec![p, 2 * p], vec![1, 2]));

        let empty = w.allreduce_owned(Array3::<f32>::zeros((2, 0, 3)), Op::Mean).await?;
        assert_eq!(empty.dim(), (2, 0, 3));
        Ok(())
    })
}

#[test]
fn arrays_meet_by_logical_index_whatever_their_layout() -> Result<()> {
    let cell = |(row, column): (usize, usize)| 10 * row + column;
    let laid_out = |layout| match layout % 4 {
        0 => Array2::from_shape_fn((3, 5).f(), cell),
        1 => Array2::from_shape_fn((3, 5), cell),
        2 => Array2::from_shape_fn((3, 5), |(r, c)| cell((2 - r, c))).slice_move(s![..;-1, ..]),
        _ => {
            Array2::from_shape_fn((5, 5), |(r, c)| cell((r.max(1) - 1, c))).slice_move(s![1..4, ..])
        }
    };
    passes(&[1, 3, 4], async |w| {
        for shift in 0..4 {
            let mut mine = laid_out(w.rank() + shift);
            w.allreduce(&mut mine, Op::Sum).await?;
            assert_eq!(mine, laid_out(1) * w.world_size());
            mine = laid_out(w.rank() + shift);
            mine += w.rank();
            w.broadcast(&mut mine, 0).await?;
            assert_eq!(mine, laid_out(1));
        }
        Ok(())
    })
}

#[test]
fn broadcast_resizes_a_vec_to_the_length_of_any_root() -> Result<()> {
    passes(&[1, 3, 4], async |w| {
        for root in 0..w.world_size() {
            let mut vector = vec![w.rank(); 2 * w.rank()];
            w.broadcast(&mut vector, root).await?;
            assert_eq!(vector, vec![root; 2 * root]);
        }
        Ok(())
    })
}

#[test]
fn broadcast_value_carries_any_serde_value() -> Result<()> {
    let value_of = |rank| BTreeMap::from([(format!("rank {rank}"), (Some(rank), vec![0.1; rank]))]);
    passes(&[1, 3, 4], async |w| {
        let (mut value, root) = (value_of(w.rank()), w.world_size() - 1);
        w.broadcast_value(&mut value, root).await?;
        assert_eq!(value, value_of(root));
        Ok(())
    })
}

#[test]
fn nobody_leaves_a_barrier_before_the_last_worker_enters() -> Result<()> {
    passes(&[3, 4], async |w| {
        // The others are held in a Bsp add until rank 0 has seen its barrier wait.
        let gate = w.table::<u8>("gate", (1, 1)).consistency(Consistency::Bsp).open().await?;
        let early = (w.rank() == 0).then(|| w.barrier());
        if let Some(mut barrier) = early {
            assert_waits(&w, &mut barrier).await;
            gate.add(array![[1]]).await?;
            return barrier.await;
        }
        gate.add(array![[1]]).await?;
        w.barrier().await
    })
}

#[test]
fn a_refused_collective_sends_nothing_and_leaves_the_buffer() -> Result<()> {
    passes(&[1, 3, 4], async |w| {
        let (mut floats, mut integers, mut text) = (vec![1.5f32], array![1usize], "a".to_owned());
        if w.rank() == 0 {
            for op in [Op::BitOr, Op::BitAnd, Op::BitXor] {
                assert_refused(w.allreduce(&mut floats, op).await, &[&format!("{op:?}"), "f32"]);
            }
            assert_refused(w.allreduce(&mut integers, Op::Mean).await, &["Mean", "usize", file!()]);
            assert_refused(w.allreduce_owned(f16::ONE, Op::BitOr).await, &["BitOr", "f16"]);
            assert_refused(w.broadcast(&mut floats, w.world_size()).await, &["broadcast"]);
            assert_refused(w.broadcast_value(&mut text, 77).await, &["broadcast_value", "77"]);
        }
        assert_eq!((floats, text.as_str()), (vec![1.5], "a"));
        w.allreduce(&mut integers, Op::Sum).await?;
        assert_eq!(integers, array![w.world_size()]);
        Ok(())
    })
}

#[test]
fn allreduce_by_folds_in_rank_order_and_gives_every_member_the_result() -> Result<()> {
    passes(&[1, 2, 3, 4], async |w| {
        let nested = w.allreduce_by(w.rank().to_string(), |a, b| format!("({a} {b})")).await?;
        let closings: String = (1..w.world_size()).map(|rank| format!(" {rank})")).collect();
        assert_eq!(nested, format!("{}0{closings}", "(".repeat(w.world_size() - 1)));

        let half = w.split(w.rank() % 2).await?;
        let large = BTreeMap::from([(w.rank(), vec![w.rank() as u32; 100_000])]);
        let merged = half.allreduce_by(large, |a, b| a.into_iter().chain(b).collect()).await?;
        let members = (w.rank() % 2..w.world_size()).step_by(2);
        assert!(merged == members.map(|rank| (rank, vec![rank as u32; 100_000])).collect());

        assert_refused(w.allreduce_by(Some(None::<u8>), |a, _| a).await, &["allreduce_by"]);
        Ok(())
    })
}

#[test]
fn allreduce_by_agrees_only_with_itself_on_the_same_type() {
    fails(&[2], ErrorKind::Mismatch, &["allreduce_by", "u8", "u16"], async |w| match w.rank() {
        0 => w.allreduce_by(1u8, u8::max).await.map(drop),
        _ => w.allreduce_by(1u16, u16::max).await.map(drop),
    });
    fails(&[2], ErrorKind::Mismatch, &["allreduce_by", "allgather"], async |w| match w.rank() {
        0 => w.allreduce_by(1u8, u8::max).await.map(drop),
        _ => w.allgather(trainyard::Value(1u8)).await.map(drop),
    });
}
