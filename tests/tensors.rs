//! What a model of many tensors needs: named arrays in checkpoints, one allreduce for them all, and
//! compound payloads.

mod common;

use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use common::{assert_error, assert_refused, engines, fails, local_engines, passes, real};
use safetensors::{Dtype, SafeTensors};
use trainyard::ErrorKind::{Diverged, Mismatch};
use trainyard::half::bf16;
use trainyard::ndarray::{Array2, ArrayD, Axis, arr0, array};
use trainyard::{Cluster, Crash, Op, Recovery, Result, Tensors, Updater, Worker};

/// More than is fetched or compared at a time, and no multiple of that.
const LONG: usize = 140_001;
static COUNT: LazyLock<Vec<u64>> = LazyLock::new(|| (0..LONG as u64).collect());

async fn load(w: &Worker) -> Result<Option<Tensors>> {
    Ok(w.load_checkpoint_tensors().await?.map(|((), (), tensors)| tensors))
}

fn vector<E: trainyard::Number>(tensors: &Tensors, name: &str) -> Result<Vec<E>> {
    Ok(tensors.get::<E>(name)?.iter().copied().collect())
}

/// Rank 0 has nothing of `long`, and the last rank most of it, so no piece is a `share`.
fn sample(w: &Worker) -> Tensors {
    let cut = |rank: usize| {
        if rank == w.world_size() { LONG } else { rank * rank.saturating_sub(1) * 500 }
    };
    let mut tensors = Tensors::new();
    tensors.insert("a.bytes", vec![1u8, 2, 3]);
    tensors.insert("b/\"é\"", array![[1i16, 2, 3], [4, 5, 6]].reversed_axes());
    tensors.insert("empty", Array2::<f32>::zeros((0, 4)));
    tensors.insert("half", vec![0u8]);
    tensors.insert("half", vec![bf16::ONE]);
    tensors.insert("scalar", arr0(f64::NAN));
    tensors.insert("weights", COUNT.clone());
    tensors.insert_share("long", COUNT[cut(w.rank())..cut(w.rank() + 1)].to_vec());
    tensors.insert_share("short", vec![9u32; usize::from(w.rank() == 0)]);
    tensors
}

fn assert_is_sample(w: &Worker, tensors: &Tensors) -> Result<()> {
    let names = ["a.bytes", "b/\"é\"", "empty", "half", "long", "scalar", "short", "weights"];
    assert_eq!(Vec::from_iter(tensors.names()), names);
    assert_eq!(tensors.get::<i16>(names[1])?, array![[1, 4], [2, 5], [3, 6]].into_dyn());
    assert_eq!(tensors.get::<f32>("empty")?.shape(), [0, 4]);
    assert_eq!(vector::<bf16>(tensors, "half")?, [bf16::ONE]);
    assert!(tensors.get::<f64>("scalar")?[[]].is_nan());
    assert!(tensors.get::<u64>("weights")?.as_slice() == Some(&COUNT));
    assert!(tensors.get::<u64>("long")?.as_slice() == Some(&COUNT[w.share(LONG)]));
    assert_eq!(vector::<u32>(tensors, "short")?, vec![9; w.share(1).len()]);
    Ok(())
}

#[test]
fn a_load_gives_the_whole_arrays_and_each_workers_share() -> Result<()> {
    passes(&[1, 2, 3, 4], async |w| {
        assert!(load(&w).await?.is_none());
        w.checkpoint_tensors(&(), &(), sample(&w)).await?;
        let loaded = load(&w).await?.unwrap();
        assert_is_sample(&w, &loaded)?;
        // What was loaded can be saved again as it is.
        w.checkpoint_tensors(&(), &(), loaded).await?;
        assert_eq!(w.load_checkpoint().await?, Some(((), ())));
        assert_is_sample(&w, &load(&w).await?.unwrap())?;
        w.checkpoint(&(), &()).await?;
        assert_eq!(load(&w).await?.unwrap().names().count(), 0);
        Ok(())
    })
}

fn file_of(dir: &Path, version: u64) -> Result<Vec<u8>> {
    Ok(fs::read(dir.join(format!("checkpoint-{version:08}.safetensors")))?)
}

/// Checks the checkpoint that there is, and writes the next, which also has a table in three shards.
async fn resave(w: Worker) -> Result<u64> {
    let table = w.table::<f32>("t", (900, 2)).shards(3).updater(Updater::momentum(1.0, 0.5));
    let table = table.open().await?;
    if let Some(tensors) = load(&w).await? {
        assert_is_sample(&w, &tensors)?;
    }
    let rows = Array2::from_shape_fn((900, 2), |(row, _)| row as f32);
    let moved = [0.0, -1.0, -2.5][w.version() as usize];
    assert_eq!(table.get().await?, moved * &rows);
    w.barrier().await?;
    if w.rank() == 0 {
        table.add(rows).await?;
    }
    w.checkpoint_tensors(&(), &(), sample(&w)).await?;
    assert_is_sample(&w, &load(&w).await?.unwrap())?;
    Ok(w.version())
}

#[test]
fn every_engine_resumes_from_another_number_of_workers_and_writes_the_same_file() -> Result<()> {
    for cluster in engines(&[1, 2, 3, 4]) {
        let (dir, reference) = (tempfile::tempdir()?, tempfile::tempdir()?);
        let simulate = |workers, dir: &Path| {
            Cluster::simulated(workers).allow_resize(true).checkpoint_dir(dir).run(resave)
        };
        simulate(5, dir.path())?;
        simulate(5, reference.path())?;
        let workers = cluster.world_size();
        let run = cluster.allow_resize(true).checkpoint_dir(dir.path()).run(resave)?;
        assert_eq!(run.outputs()[0], 2);
        // Under MPI the other processes' directories are not used.
        if run.output(0).is_some() {
            simulate(workers, reference.path())?;
            assert!(file_of(dir.path(), 2)? == file_of(reference.path(), 2)?);
            assert_eq!(simulate(7, dir.path())?.outputs(), [3; 7]);
        }
    }
    Ok(())
}

#[test]
fn the_safetensors_crate_finds_each_by_name_whole_and_aligned() -> Result<()> {
    let dir = tempfile::tempdir()?;
    Cluster::simulated(3).checkpoint_dir(dir.path()).run(resave)?;
    let bytes = file_of(dir.path(), 1)?;
    let file = SafeTensors::deserialize(&bytes).unwrap();
    for (name, tensor) in file.iter() {
        let offset = tensor.data().as_ptr().addr() - bytes.as_ptr().addr();
        assert_eq!(offset % (tensor.dtype().bitsize() / 8), 0, "{name}");
    }
    let (matrix, long) = (file.tensor("b/\"é\"").unwrap(), file.tensor("long").unwrap());
    assert_eq!((matrix.dtype(), matrix.shape()), (Dtype::I16, &[3, 2][..]));
    assert_eq!(matrix.data(), [1, 0, 4, 0, 2, 0, 5, 0, 3, 0, 6, 0]);
    assert_eq!((long.dtype(), long.shape()), (Dtype::U64, &[LONG][..]));
    assert!(long.data().iter().copied().eq((0..LONG as u64).flat_map(u64::to_le_bytes)));
    Ok(())
}

#[test]
fn workers_that_differ_are_told_the_name_and_the_first_element() {
    let words = ["checkpoint_tensors", "element [1, 100000] of tensor \"b\"", "rank 2", "7.0"];
    fails(&[3, 4], Diverged, &words, async |w| {
        let mut cells = Array2::<f32>::zeros((2, LONG));
        cells[[1, 100_000]] = if w.rank() == 2 { 7.0 } else { 0.0 };
        cells[[1, 130_000]] = if w.rank() == 1 { 8.0 } else { 0.0 };
        let mut tensors = Tensors::new();
        tensors.insert("a", vec![1u8; 5000]);
        tensors.insert("b", cells);
        w.checkpoint_tensors(&(), &(), tensors).await
    });
}

#[test]
fn workers_must_agree_on_names_types_and_shapes() {
    type Change = fn(&mut Tensors);
    let changes: [(Change, &str); 5] = [
        (|own| own.insert("a", vec![0u8]), "none of that name"),
        (|own| own.insert("z", vec![0u8]), "tensor \"z\""),
        (|own| own.insert("m", vec![0i8; 4]), "i8[4]"),
        (|own| own.insert("m", Array2::<u8>::zeros((2, 2))), "u8[2, 2]"),
        (|own| own.insert_share("m", vec![0u8; 4]), "a share of a vector of u8"),
    ];
    for (change, word) in changes {
        fails(&[2], Mismatch, &["disagree on tensor", word], async |w| {
            let mut tensors = Tensors::new();
            tensors.insert("m", vec![0u8; 4]);
            if w.rank() == 1 {
                change(&mut tensors);
            }
            w.checkpoint_tensors(&(), &(), tensors).await
        });
    }
}

#[test]
fn a_name_that_the_file_needs_or_that_is_not_there_is_refused() -> Result<()> {
    passes(&[2], async |w| {
        for name in ["manifest", "blobs", "checksum", "__metadata__", "tables/0/t/values"] {
            let mut tensors = Tensors::new();
            tensors.insert(name, vec![0u8]);
            assert_refused(tensors.get::<i8>(name), &["holds u8, not i8"]);
            assert_refused(tensors.get::<u8>("other"), &["no tensor \"other\"", name]);
            assert_refused(w.checkpoint_tensors(&(), &(), tensors).await, &[name]);
        }
        assert_eq!(w.version(), 0);
        Ok(())
    })
}

/// Gradient descent on five weights, with the velocity divided among the workers. All numbers are
/// whole, so the result is the same on any number of workers. `forgets` leaves the velocity at zero.
async fn descend(w: Worker, forgets: bool) -> Result<Vec<i64>> {
    let (mut weights, mut velocity) = (vec![1i64, 2, 3, 4, 5], vec![0; w.share(5).len()]);
    if let Some(tensors) = load(&w).await? {
        weights = vector(&tensors, "weights")?;
        velocity = if forgets { velocity } else { vector(&tensors, "velocity")? };
    }
    for _ in w.version()..3 {
        velocity.iter_mut().zip(&weights[w.share(5)]).for_each(|(v, weight)| *v += 5 * weight);
        let steps = w.allgather(velocity.clone()).await?.concat();
        weights.iter_mut().zip(steps).for_each(|(weight, step)| *weight -= step);
        let mut tensors = Tensors::new();
        tensors.insert("weights", weights.clone());
        tensors.insert_share("velocity", velocity.clone());
        w.checkpoint_tensors(&(), &(), tensors).await?;
    }
    Ok(weights)
}

#[test]
fn a_crash_anywhere_changes_nothing_unless_a_tensor_is_left_out() -> Result<()> {
    for recovery in [Recovery::Replay, Recovery::Restart] {
        let cluster = Cluster::simulated(3).recovery(recovery);
        cluster.crash_everywhere(async |w| descend(w, false).await)?;
        assert_error(cluster.crash_everywhere(async |w| descend(w, true).await), Diverged, &[]);
    }
    Ok(())
}

#[test]
fn a_job_that_restarts_without_a_worker_divides_the_shares_anew() -> Result<()> {
    for cluster in local_engines(&[3]) {
        let cluster = cluster.recovery(Recovery::Restart).allow_resize(true);
        let run = cluster
            .crash(Crash::at_call(1, 5).for_good())
            .run(async |w| descend(w, false).await)?;
        // A weight of 1 goes to -4, 11 and -29.
        assert_eq!(run.outputs(), [[-29, -58, -87, -116, -145]; 2]);
    }
    Ok(())
}

#[test]
fn a_regrouped_world_gets_its_own_shares() -> Result<()> {
    let cluster = Cluster::simulated(3).recovery(Recovery::Regroup);
    let run = cluster.crash(Crash::at_call(0, 2).for_good()).run(async |w| {
        load(&w).await?;
        let mut tensors = Tensors::new();
        tensors.insert_share("v", vec![w.rank(); 2]);
        w.checkpoint_tensors(&(), &(), tensors).await?;
        let world = w.regroup().await?;
        vector::<usize>(&load(&world).await?.unwrap(), "v")
    })?;
    assert_eq!(run.outputs(), [[0, 0, 1], [1, 2, 2]]);
    Ok(())
}

#[test]
fn writing_to_an_array_afterwards_leaves_the_checkpoint_alone() -> Result<()> {
    passes(&[2], async |w| {
        load(&w).await?;
        let mut weights = ArrayD::<f32>::ones(vec![2, 1000]).into_shared();
        let mut tensors = Tensors::new();
        tensors.insert("w", weights.clone());
        w.checkpoint_tensors(&(), &(), tensors).await?;
        w.allreduce(&mut weights, Op::Sum).await?;
        let saved = load(&w).await?.unwrap().get::<f32>("w")?;
        assert_eq!((saved.sum_axis(Axis(1))[0], weights.sum()), (1000.0, 4000.0));
        Ok(())
    })
}

#[test]
fn allreduce_each_has_the_bits_of_an_allreduce_for_each_in_one_call() -> Result<()> {
    for cluster in engines(&[1, 3, 4]) {
        let run = cluster.run(async |w| {
            let own = |len| Vec::from_iter((0..len).map(|at| real(w.rank(), len + at) as f32));
            let mut together = [3, 0, 40_000, 1].map(own);
            let mut apart = together.clone();
            w.allreduce_each(together.iter_mut().map(Vec::as_mut_slice), Op::Mean).await?;
            for buffer in &mut apart {
                w.allreduce(buffer, Op::Mean).await?;
            }
            assert_eq!(together, apart);
            w.allreduce_each::<u8>([], Op::Sum).await?;
            assert_refused(w.allreduce_each([&mut [1u8][..]], Op::Mean).await, &["Mean"]);
            Ok(())
        })?;
        assert_eq!(run.workers()[0].bytes_sent, 2 * 4 * 40_004);
    }
    Ok(())
}

#[test]
fn allreduce_each_names_the_buffer_at_fault() {
    fails(&[2], Mismatch, &["allreduce_each", "Buffer 10 is the first"], async |w| {
        let mut buffers = vec![vec![0.0f32; 2]; 12];
        buffers[10 + w.rank()].pop();
        w.allreduce_each(buffers.iter_mut().map(Vec::as_mut_slice), Op::Sum).await
    });
    let run = Cluster::simulated(1).check_finite(true).run(async |w| {
        w.allreduce_each([&mut [1.0, 2.0][..], &mut [], &mut [f32::NAN]], Op::Sum).await
    });
    assert_error(run, trainyard::ErrorKind::NotFinite, &["element 0 of buffer 2"]);
}

#[test]
fn allreduce_each_leaves_its_buffers_alone_when_a_worker_is_lost() -> Result<()> {
    let cluster = Cluster::simulated(2).recovery(Recovery::Regroup);
    let run = cluster.crash(Crash::at_call(1, 0).for_good()).run(async |w| {
        let mut buffer = [1u8, 2];
        let result = w.allreduce_each(buffer.chunks_mut(1), Op::Sum).await;
        assert_error(result, trainyard::ErrorKind::WorkerLost, &[]);
        Ok(buffer)
    })?;
    assert_eq!(run.outputs(), [[1, 2]]);
    Ok(())
}

#[test]
fn triples_and_options_are_payloads() -> Result<()> {
    type Layer = (Vec<i8>, f32, Option<Array2<u8>>);
    let layer = |rank: usize| -> Layer {
        (vec![-1; rank], rank as f32, (rank == 1).then(|| array![[1, 2]]))
    };
    for cluster in engines(&[2]) {
        let run = cluster.run(async |w| {
            assert_eq!(*w.allgather(layer(w.rank())).await?, [layer(0), layer(1)]);
            let nested = w.alltoall(vec![None, Some(None::<u8>)]).await?;
            assert_eq!(nested, [[None, Some(None)][w.rank()]; 2]);
            Ok(())
        })?;
        assert_eq!(run.workers()[1].bytes_sent, 1 + 4 + 2);
    }
    fails(&[1], Mismatch, &["(u8, u8, Option<u8>), not (u8, (u8, Option<u8>))"], async |w| {
        w.send(0, 0, (1u8, 2u8, Some(3u8))).await?;
        w.recv::<(u8, (u8, Option<u8>))>(0, 0).await.map(drop)
    });
    Ok(())
}
