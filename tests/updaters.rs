//! The updaters against PyTorch 2.13.
//!
//! Each list of expected values is what `torch.optim`'s `SGD`, `SGD(momentum=0.9)`, `Adagrad` and
//! `Adam` give in `float64`, in that order. Each row is a parameter of its own, whose `grad` is
//! `None` in a step that leaves it out.

mod common;

use common::{assert_error, assert_refused, below, engines, fails, passes};
use trainyard::half::{bf16, f16};
use trainyard::kernels::Float;
use trainyard::ndarray::{Array2, ArrayRef2, Axis, arr2, array};
use trainyard::{Consistency, ErrorKind, Result, Table, Updater, Worker};

/// These and the gradients are exact in every float type.
const START: [[f64; 2]; 2] = [[0.5, -1.25], [2.0, 0.125]];
/// 2⁻¹⁴, small enough for the optimisers' ε to show.
const TINY: f64 = 1.0 / 16384.0;
const GRADIENTS: [[[f64; 2]; 2]; 4] = [
    [[1.0, -0.5], [0.25, 0.0]],
    [[-2.0, 0.75], [0.25, TINY]],
    [[0.5, 0.5], [-3.0, 0.0]],
    [[1.5, -4.0], [0.0, TINY]],
];
/// After all four steps at a rate of 0.1.
const TRAINED: [[f64; 4]; 4] = [
    [0.4, -0.925, 2.25, 0.1249877929688],
    [0.4531, -0.9763, 2.416275, 0.124977355957],
    [0.4128486743348, -1.1848757492225, 1.9286020285703, -0.045710432359],
    [0.4277907813684, -1.1759863114662, 1.8989654294994, -0.0812985705313],
];

fn updaters(rate: f64) -> [Updater; 4] {
    [Updater::sgd(rate), Updater::momentum(rate, 0.9), Updater::adagrad(rate), Updater::adam(rate)]
}

/// A table of this worker's own at [`START`], which the others open and leave alone.
async fn private(w: &Worker, updater: &Updater, shards: usize) -> Result<Table<f64>> {
    let mut tables = Vec::new();
    for rank in 0..w.world_size() {
        let builder =
            w.table(&format!("{updater} in {shards} for {rank}"), (2, 2)).init(arr2(&START));
        tables.push(builder.updater(updater.clone()).shards(shards).open().await?);
    }
    Ok(tables.swap_remove(w.rank()))
}

#[track_caller]
fn assert_close(found: &ArrayRef2<f64>, expected: &[f64], tolerance: f64, updater: &Updater) {
    assert_eq!(found.len(), expected.len());
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert!(
            (found - expected).abs() <= tolerance,
            "{updater}, cell {index}: {found} is not {expected}"
        );
    }
}

/// Repeats the two by two problem over `shape`, which has an even number of rows and columns.
async fn train<E: Float + Into<f64>>(
    w: &Worker,
    new: fn(f64) -> E,
    shape: (usize, usize),
    tolerance: f64,
) -> Result<()> {
    let tiled = |x: [[f64; 2]; 2]| Array2::from_shape_fn(shape, |(r, c)| new(x[r % 2][c % 2]));
    for (updater, [a, b, c, d]) in updaters(0.1).into_iter().zip(TRAINED) {
        let builder = w.table(&format!("{updater} of {}", std::any::type_name::<E>()), shape);
        let table = builder.init(tiled(START)).updater(updater.clone()).open().await?;
        if w.rank() == 0 {
            for gradient in GRADIENTS {
                table.add(tiled(gradient)).await?;
            }
            let expected: Vec<f64> = tiled([[a, b], [c, d]]).into_iter().map(Into::into).collect();
            assert_close(&table.get().await?.mapv(Into::into), &expected, tolerance, &updater);
        }
    }
    Ok(())
}

#[test]
fn every_updater_follows_pytorch_in_every_float_type() -> Result<()> {
    passes(&[1, 2], async |w| {
        train(&w, |x| x, (4, 70), 1e-12).await?;
        train(&w, |x| x as f32, (4, 70), 1e-6).await?;
        // Only the master weights' last rounding shows.
        train(&w, f16::from_f64, (4, 70), 0.0).await?;
        train(&w, bf16::from_f64, (4, 70), 0.0).await
    })
}

#[test]
fn a_table_that_goes_to_the_thread_pool_follows_pytorch_too() -> Result<()> {
    passes(&[1], async |w| train(&w, |x| x, (6, 44_002), 1e-12).await)
}

#[test]
fn steps_too_small_for_half_precision_add_up_in_the_master_weights() -> Result<()> {
    passes(&[1], async |w| {
        // From 1, after 200 gradients of 1.
        for (updater, expected) in updaters(1e-4).into_iter().zip([0.98, 0.809, 0.997314074, 0.98])
        {
            let builder = w.table(&updater.to_string(), (1, 1)).init(array![[f16::ONE]]);
            let table = builder.updater(updater.clone()).open().await?;
            for _ in 0..200 {
                table.add_async(array![[f16::ONE]]).await?;
            }
            assert_eq!(table.get().await?[[0, 0]], f16::from_f64(expected), "{updater}");
        }
        let table = w.table("add", (1, 1)).init(array![[f16::ONE]]).open().await?;
        for _ in 0..20 {
            table.add_async(array![[f16::from_f64(1e-4)]]).await?;
        }
        assert_eq!(table.get().await?[[0, 0]], f16::ONE, "add rounds at each update");
        Ok(())
    })
}

#[test]
fn only_named_rows_take_a_step_and_a_repeated_row_takes_one() -> Result<()> {
    let expected = [
        [0.55, -1.325, 1.975, 0.1249877929688],
        [0.559, -1.307, 1.9525, 0.1249822998047],
        [0.4676209300833, -1.2817121544471, 1.90000000004, -0.045710432359],
        [0.4502794196738, -1.222514051837, 1.8329941823777, -0.0749672373678],
    ];
    passes(&[1, 2], async |w| {
        for (updater, expected) in updaters(0.1).iter().zip(expected) {
            for shards in [1, 2, 3] {
                let table = private(&w, updater, shards).await?;
                let [first, second, third, fourth] = GRADIENTS.map(|gradient| arr2(&gradient));
                table.add_rows(&[0], first.select(Axis(0), &[0])).await?;
                table.add(second).await?;
                table.add_rows(&[], Array2::zeros((0, 2))).await?;
                table
                    .add_rows(&[0, 0], third.select(Axis(0), &[0, 0]) * array![[3.0], [-2.0]])
                    .await?;
                table.add_rows_async(&[1], fourth.select(Axis(0), &[1])).await?;
                assert_close(&table.get().await?, &expected, 1e-12, updater);
            }
        }
        Ok(())
    })
}

#[test]
fn a_bsp_round_is_one_step_on_the_sum_of_its_gradients() -> Result<()> {
    passes(&[1, 2, 4], async |w| {
        for (updater, expected) in updaters(0.1).into_iter().zip(TRAINED) {
            let builder = w.table(&updater.to_string(), (2, 2)).init(arr2(&START)).shards(2);
            let table =
                builder.consistency(Consistency::Bsp).updater(updater.clone()).open().await?;
            for gradient in GRADIENTS {
                let share = arr2(&gradient) / w.world_size() as f64;
                match w.rank() % 2 {
                    0 => table.add_async(share).await?,
                    _ => table.add_rows_async(&[1, 0], share.select(Axis(0), &[1, 0])).await?,
                }
            }
            assert_close(&table.get().await?, &expected, 1e-12, &updater);
        }
        Ok(())
    })
}

#[test]
fn a_replicated_vector_is_a_gradient_like_the_matrix_that_it_stands_for() -> Result<()> {
    passes(&[1, 2], async |w| {
        for updater in &updaters(0.1) {
            let (replicated, plain) =
                (private(&w, updater, 2).await?, private(&w, updater, 1).await?);
            replicated.add_replicated(array![1.0, -2.0], Axis(0)).await?;
            replicated.add_replicated(array![0.5, 3.0], Axis(1)).await?;
            plain.add(array![[1.0, -2.0], [1.0, -2.0]]).await?;
            plain.add(array![[0.5, 0.5], [3.0, 3.0]]).await?;
            assert_eq!(replicated.get().await?, plain.get().await?, "{updater}");
        }
        Ok(())
    })
}

#[test]
fn a_rate_holds_for_its_own_handle_and_shares_the_tables_state() -> Result<()> {
    let expected = [
        [0.17, -0.995, 1.85, 0.1249926757813],
        [0.08882, -0.96386, 1.873805, 0.1249916870117],
        [0.0784882679963, -0.8138377484796, 1.4292893221013, 0.0108580446],
        [0.032112629811, -0.7654646431507, 1.4089126408617, 0.0357242616126],
    ];
    passes(&[1, 2], async |w| {
        for (updater, expected) in updaters(0.1).iter().zip(expected) {
            let table = private(&w, updater, 2).await?;
            let [fast, still, slow] = [0.5, 0.0, 0.02].map(|rate| table.with_learning_rate(rate));
            for (handle, gradient) in [&fast, &table, &still, &slow].into_iter().zip(GRADIENTS) {
                handle.add_async(arr2(&gradient)).await?;
            }
            assert_close(&table.get().await?, &expected, 1e-12, updater);
        }
        Ok(())
    })
}

#[test]
fn different_rates_in_one_bsp_round_are_a_mismatch() {
    for cluster in engines(&[3]) {
        let site = below!(5);
        let outcome = cluster.run(async |w| {
            let builder = w.table::<f64>("w", (2, 1)).consistency(Consistency::Bsp);
            let table = builder.updater(Updater::sgd(0.1)).open().await?;
            for rate in [0.2, if w.rank() == 2 { 0.5 } else { 0.1 }] {
                table.with_learning_rate(rate).add(Array2::ones((2, 1))).await?;
            }
            Ok(())
        });
        let expected = format!(
            "workers disagree on the learning rate in round 2 of table \"w\"
  ranks 0-1  add with rate 0.1 at {site}
  rank 2     adds with rate 0.5 at {site}
The adds of a Bsp round are one step: work out the rate from the step number alone."
        );
        assert_eq!(assert_error(outcome, ErrorKind::Mismatch, &[]), expected);
    }
}

#[test]
fn workers_that_open_a_table_with_different_updaters_are_a_mismatch() {
    fails(&[2], ErrorKind::Mismatch, &["adam(0.1)", "adam(0.2)"], async |w| {
        let updater = Updater::adam([0.1, 0.2][w.rank()]);
        w.table::<f64>("w", (1, 1)).updater(updater).open().await.map(drop)
    });
}

#[test]
fn an_updater_or_a_rate_that_makes_no_sense_is_refused_and_changes_nothing() -> Result<()> {
    passes(&[1, 2], async |w| {
        for updater in updaters(0.1) {
            assert_refused(
                w.table::<i32>("t", (1, 1)).updater(updater).open().await,
                &["floats", "i32"],
            );
        }
        let table = private(&w, &Updater::adam(0.1), 1).await?;
        for bad in [-0.5, f64::NAN, f64::INFINITY] {
            let (open, found) =
                (|updater| w.table::<f64>("t", (1, 1)).updater(updater).open(), bad.to_string());
            for updater in updaters(bad) {
                assert_refused(open(updater).await, &["learning rate", &found]);
            }
            assert_refused(open(Updater::momentum(0.1, bad)).await, &["momentum", &found]);
            assert_refused(
                table.with_learning_rate(bad).add(arr2(&START)).await,
                &["learning rate", &found],
            );
        }
        assert_eq!(table.get().await?, arr2(&START));
        let plain = private(&w, &Updater::add(), 1).await?;
        assert_refused(
            plain.with_learning_rate(0.1).add(arr2(&START)).await,
            &["takes no learning rate"],
        );
        assert_eq!(plain.get().await?, arr2(&START));
        Ok(())
    })
}

/// From `torch.optim.AdamW(lr=0.1, weight_decay=0.3)` of PyTorch 2.16, on all rows and with the second
/// left out of the first and third steps.
#[test]
fn adamw_matches_pytorch_on_the_rows_that_an_add_names() -> Result<()> {
    let first = [0.376596142464, -1.0384387900228];
    let updater = Updater::adamw(0.1, 0.3);
    passes(&[1, 2], async |w| {
        for (shards, second) in
            [(1, [1.682561678798, -0.0895149689691]), (2, [1.7177941822577, -0.0793552288073])]
        {
            let table = private(&w, &updater, shards).await?;
            for (step, gradient) in GRADIENTS.iter().enumerate() {
                match shards == 2 && step % 2 == 0 {
                    true => table.add_rows(&[0], arr2(&gradient[..1])).await?,
                    false => table.add(arr2(gradient)).await?,
                }
            }
            assert_close(&table.get().await?, &[first, second].concat(), 1e-12, &updater);
        }
        Ok(())
    })
}

/// Algorithm 1 of McMahan and others (2013), as it is printed, is given the gradients.
#[test]
fn ftrl_matches_the_paper_and_keeps_small_weights_at_zero() -> Result<()> {
    let (alpha, beta, l1, l2) = (0.5, 1.0, 0.8, 0.1);
    let weight = |z: f64, n: f64| match z.abs() <= l1 {
        true => 0.0,
        false => -((beta + n.sqrt()) / alpha + l2).recip() * (z - z.signum() * l1),
    };
    let updater = Updater::ftrl(alpha, beta, l1, l2);
    passes(&[1], async |w| {
        let table = w.key_table::<f64>("ftrl", 20).updater(updater.clone()).open().await?;
        let (mut z, mut n, mut zeros) = ([0.0; 20], [0.0; 20], 0);
        for step in 0..50 {
            let gradient = Array2::from_shape_fn((1, 20), |(_, i)| common::real(step, i) / 3.0);
            for (i, g) in gradient.iter().enumerate() {
                let sigma = (f64::sqrt(n[i] + g * g) - f64::sqrt(n[i])) / alpha;
                z[i] += g - sigma * weight(z[i], n[i]);
                n[i] += g * g;
            }
            table.add(&[9], gradient).await?;
            let (found, expected) =
                (table.get(&[9]).await?, Vec::from_iter((0..20).map(|i| weight(z[i], n[i]))));
            assert_close(&found, &expected, 1e-12, &updater);
            zeros += found.iter().filter(|&&weight| weight == 0.0).count();
        }
        assert!((20..500).contains(&zeros), "{zeros}");
        assert_refused(
            table.with_learning_rate(0.0).add(&[], Array2::zeros((0, 20))).await,
            &["alpha is 0"],
        );
        for (unfit, why) in [
            (Updater::ftrl(0.0, 1.0, 0.0, 0.0), "alpha"),
            (Updater::ftrl(1.0, 1.0, -1.0, 0.0), "l1"),
            (Updater::adamw(1.0, f64::NAN), "decay"),
        ] {
            assert_refused(w.table::<f32>("unfit", (1, 1)).updater(unfit).open().await, &[why]);
        }
        Ok(())
    })
}
