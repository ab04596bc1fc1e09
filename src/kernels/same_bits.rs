//! Shows that no kernel's result depends on the number of threads or on vector dispatch.

use half::{bf16, f16};
use ndarray::{Array1, Array2, ArrayView2, Axis, s};
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};

use super::*;
use crate::number::{Number, Op, Real};

/// Runs `kernels` without vector dispatch, then with it on 1, 2 and 7 threads.
fn assert_same_everywhere(kernels: impl Fn() -> Vec<String> + Sync) {
    let on = |threads, use_baseline| {
        let pool = rayon_core::ThreadPoolBuilder::new().num_threads(threads);
        let pool = pool.start_handler(move |_| vector::USE_BASELINE.set(use_baseline));
        pool.build().unwrap().install(&kernels)
    };
    let baseline = on(1, true);
    for threads in [1, 2, 7] {
        let differing = baseline.iter().zip(on(threads, false)).position(|(a, b)| *a != b);
        assert_eq!(differing, None, "on {threads} threads");
    }
}

/// Large enough for the thread pool, with magnitudes so mixed that the order of a sum shows.
fn matrix<E: Float>(seed: u64) -> Array2<E> {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let rows = parallel::PARALLEL_BYTES / size_of::<E>() / 1000 + 3;
    Array2::from_shape_simple_fn((rows, 1001), || {
        let bits = random.next_u64();
        E::from_wide(Real::from_f64((bits as i64 as f64) * 2f64.powi((bits % 40) as i32 - 92)))
    })
}

fn digest<E: Number>(cells: &[E]) -> String {
    use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
    BuildHasherDefault::<DefaultHasher>::new()
        .hash_one(bytemuck::cast_slice::<E, u8>(cells))
        .to_string()
}

/// `Debug` prints enough digits to tell any two floats apart.
fn along_every_axis<E, A: Aggregate<E>>(x: ArrayView2<'_, E>, how: A) -> String {
    let along = |axis| aggregate_axis(&x, Axis(axis), how).unwrap().to_vec();
    format!("{:?} {:?} {:?}", aggregate(&x, how), along(0), along(1))
}

#[test]
fn aggregates() {
    let doubles = matrix::<f64>(1);
    let singles = matrix::<f32>(2);
    let near_one = doubles.mapv(|x| 1.0 + x * 1e-5);
    assert_same_everywhere(|| {
        let x = doubles.view();
        vec![
            along_every_axis(singles.view(), Sum),
            along_every_axis(x, Sum),
            along_every_axis(x.t(), SumSquares),
            along_every_axis(x, Mean),
            along_every_axis(x, Variance),
            along_every_axis(x.slice(s![..;-1, 1..]), Variance),
            along_every_axis(near_one.view(), Product),
            along_every_axis(x, Min) + &along_every_axis(x, Max),
            along_every_axis(x, ArgMin) + &along_every_axis(x, ArgMax),
            along_every_axis(x, CountNonZero),
        ]
    });
}

#[test]
fn folds_selections_and_replication() {
    let halves = matrix::<f16>(3);
    let bfloats = matrix::<bf16>(4);
    let picks: Vec<u32> = (0..100_000).map(|row| row * 7 % 11).collect();
    assert_same_everywhere(|| {
        let mut parts =
            [0, 1, 2].map(|start| halves.as_slice().unwrap()[start..][..400_000].to_vec());
        fold::fold(&mut Vec::from_iter(parts.iter_mut().map(Vec::as_mut_slice)), Op::Mean, 1);
        let tall = ArrayView2::from_shape((picks.len(), 10), halves.as_slice().unwrap()).unwrap();
        let mut sums = bfloats.clone();
        add_replicated(&mut sums, &bfloats.row(1), Axis(0)).unwrap();
        let selected: Array1<f16> = select_per_row(&tall, &picks).unwrap();
        vec![digest(&parts[0]), digest(&selected.to_vec()), digest(sums.as_slice().unwrap())]
    });
}

#[test]
fn optimiser_steps() {
    let gradient = matrix::<f32>(5).row(0).to_vec();
    assert_same_everywhere(|| {
        let [mut weights, mut first, mut second] =
            [0.5f32, 0.0, 0.0].map(|x| vec![x; gradient.len()]);
        update::sgd(&mut weights, &gradient, 0.01);
        update::momentum(&mut weights, &mut first, &gradient, 0.01, 0.9);
        update::adagrad(&mut weights, &mut second, &gradient, 0.01);
        update::adam(&mut weights, [&mut first, &mut second], &gradient, 0.01, 3);
        vec![digest(&weights)]
    });
}
