//! Checkpoints on disk: resuming, refusing, damaged files and killed processes.

mod common;

use std::alloc::{GlobalAlloc, Layout, System};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;
use std::{env, fs, thread};

use common::{assert_error, assert_refused, bits, real};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tempfile::{TempDir, tempdir};
use trainyard::Consistency::{Async, Bsp, Ssp};
use trainyard::half::{bf16, f16};
use trainyard::ndarray::{Array1, Array2, Array3, Axis, array};
use trainyard::{
    Cluster, Consistency, Crash, ErrorKind, Noise, Number, Op, Result, Run, Sim, Table, Updater,
    Value, Worker,
};

fn name(version: u64) -> String {
    format!("checkpoint-{version:08}.safetensors")
}

fn files(dir: impl AsRef<Path>) -> Result<Vec<String>> {
    let entries = fs::read_dir(dir)?.map(|entry| Ok(entry?.file_name().display().to_string()));
    let mut names = entries.collect::<Result<Vec<_>>>()?;
    names.sort();
    Ok(names)
}

fn sim(workers: usize, dir: &TempDir) -> Cluster<Sim> {
    Cluster::simulated(workers).checkpoint_dir(dir.path())
}

#[track_caller]
fn assert_unusable<T: std::fmt::Debug>(result: Result<T>, path: impl AsRef<Path>, why: &str) {
    assert_error(result, ErrorKind::Checkpoint, &[&path.as_ref().display().to_string(), why]);
}

// ---- Resuming

const SHAPE: (usize, usize) = (5, 2);
/// How many adds ranks 0 and 1 are ahead of rank 2: one of each kind.
const LEAD: usize = 5;

/// A `Bsp` table that always has unfinished rounds.
struct Uneven<E: Number> {
    table: Table<E>,
    rank: usize,
    has_rate: bool,
    convert: fn(f64) -> E,
}

impl<E: Number + Into<f64>> Uneven<E> {
    async fn open(
        w: &Worker,
        (name, updater): (&str, Updater),
        shards: usize,
        convert: fn(f64) -> E,
    ) -> Result<Self> {
        let builder = w.table(name, SHAPE).init(Array2::from_elem(SHAPE, convert(1.0)));
        let table = builder.consistency(Bsp).updater(updater).shards(shards).open().await?;
        let uneven = Uneven { table, rank: w.rank(), has_rate: name != "add", convert };
        for clock in 0..uneven.lead() {
            uneven.add(clock);
        }
        Ok(uneven)
    }

    fn lead(&self) -> usize {
        if self.rank == 2 { 0 } else { LEAD }
    }

    fn add(&self, clock: usize) {
        let cell = |at| (self.convert)(real(self.rank, clock * 100 + at));
        let matrix = |rows| Array2::from_shape_fn((rows, SHAPE.1), |(r, c)| cell(r * SHAPE.1 + c));
        // Steps so small that half precision would lose them without its master weights.
        let rate = 2e-4 * (1 + clock % 3) as f64;
        let table = &self.table;
        let table = if self.has_rate { table.with_learning_rate(rate) } else { table.clone() };
        let replicated = |len, axis| table.add_replicated(Array1::from_shape_fn(len, cell), axis);
        // Each add is dropped, since it takes effect only when rank 2 has caught up.
        drop(match (clock + self.rank) % 5 {
            0 => table.add(matrix(SHAPE.0)),
            1 => table.add_rows(&[4, 0, 4, 2, 4], matrix(5)),
            2 => replicated(SHAPE.1, Axis(0)),
            3 => replicated(SHAPE.0, Axis(1)),
            _ => table.add_rows(&[], matrix(0)),
        });
    }

    async fn read(&self, seen: &mut Vec<String>) -> Result<()> {
        seen.push(format!("{:?}", self.table.get().await?.mapv(Into::<f64>::into).as_slice()));
        Ok(())
    }

    async fn step(&self, round: usize, seen: &mut Vec<String>) -> Result<()> {
        self.add(self.lead() + round);
        if self.lead() == 0 { self.read(seen).await } else { Ok(()) }
    }

    async fn end(&self, seen: &mut Vec<String>) -> Result<()> {
        self.table.finish().await?;
        self.read(seen).await
    }
}

/// Sends a payload of every kind to the next worker, all with one tag.
async fn send_batch(w: &Worker, batch: usize) -> Result<()> {
    let (to, x) = ((w.rank() + 1) % w.world_size(), real(w.rank(), batch));
    w.send(to, 9, x).await?;
    w.send(to, 9, vec![batch as u16; batch % 3]).await?;
    w.send(to, 9, Array3::from_shape_fn((2, 1, 3), |at| x as f32 + at.2 as f32).reversed_axes())
        .await?;
    w.send(to, 9, Value((format!("batch {batch}"), Some(x)))).await?;
    w.send(to, 9, (batch, (vec![f16::from_f64(x)], Value(batch.is_multiple_of(2))))).await
}

async fn receive_batch(w: &Worker) -> Result<String> {
    let from = (w.rank() + w.world_size() - 1) % w.world_size();
    let batch = (
        w.recv_any::<f64>(9).await?,
        w.recv::<Vec<u16>>(from, 9).await?,
        w.recv::<Array3<f32>>(from, 9).await?.to_string(),
        w.recv::<Value<(String, Option<f64>)>>(from, 9).await?,
        w.recv::<(usize, (Vec<f16>, Value<bool>))>(from, 9).await?,
    );
    Ok(format!("{batch:?}"))
}

/// A trainer of three workers that leaves something of every kind in each checkpoint, and returns
/// all that it has seen. `reached` hears the version after the load and after each checkpoint.
async fn everything(
    w: Worker,
    rounds: usize,
    shards: usize,
    reached: impl Fn(u64),
) -> Result<Vec<String>> {
    let group = w.split(w.rank() % 2).await?;
    let mut singles = Vec::new();
    for updater in [
        ("add", Updater::add()),
        ("sgd", Updater::sgd(0.1)),
        ("momentum", Updater::momentum(0.1, 0.9)),
        ("adagrad", Updater::adagrad(0.1)),
        ("adam", Updater::adam(0.1)),
    ] {
        singles.push(Uneven::open(&w, updater, shards, |x| x as f32).await?);
    }
    let half = Uneven::open(&w, ("f16", Updater::adam(0.1)), shards, f16::from_f64).await?;
    let brain = Uneven::open(&w, ("bf16", Updater::sgd(0.1)), shards, bf16::from_f64).await?;
    let own = group.table::<f64>("add", SHAPE).consistency(Bsp).shards(shards).open().await?;
    let early = w.table::<i32>("early", SHAPE).consistency(Bsp).shards(shards).open().await?;
    let stale = w.table::<u8>("stale", SHAPE).consistency(Ssp(1)).shards(shards).open().await?;
    let empty = w.table::<f32>("empty", (3, 0)).consistency(Bsp).updater(Updater::adam(0.1));
    let empty = empty.shards(shards).open().await?;
    let late = || w.table::<i64>("late/\"é\"", SHAPE).shards(shards).open();
    // A resumed run does all this again, and none of it may count twice.
    stale.add_async(Array2::ones(SHAPE)).await?;
    if group.rank() == 1 {
        own.add_async(Array2::ones(SHAPE)).await?;
    }
    for world in [&w, &group] {
        send_batch(world, 100).await?;
        send_batch(world, 101).await?;
    }

    let (mut total, mut seen) = w.load_checkpoint().await?.unwrap_or((0.0, Vec::new()));
    reached(w.version());
    for round in w.version() as usize..rounds {
        for single in &singles {
            single.step(round, &mut seen).await?;
        }
        half.step(round, &mut seen).await?;
        brain.step(round, &mut seen).await?;
        own.add_async(Array2::from_elem(SHAPE, real(w.rank(), round))).await?;
        stale.add_async(Array2::ones(SHAPE)).await?;
        stale.get().await?;
        for _ in 0..=w.rank() {
            empty.add_async(Array2::zeros((3, 0))).await?;
        }
        if round % 3 == 0 {
            late().await?.add_async(Array2::from_elem(SHAPE, 1 + round as i64)).await?;
        }
        for world in [&w, &group] {
            send_batch(world, round).await?;
            seen.push(receive_batch(world).await?);
        }
        let mut part = total / 7.0 + real(w.rank(), round);
        w.allreduce(&mut part, Op::Sum).await?;
        total += part;
        if w.rank() != 1 {
            early.add_async(Array2::ones(SHAPE)).await?;
            if round > 0 {
                seen.push(early.get().await?.to_string());
            }
        } else if round == 0 {
            drop(early.finish());
        }
        w.checkpoint(&total, &seen).await?;
        reached(w.version());
    }

    for single in &singles {
        single.end(&mut seen).await?;
    }
    half.end(&mut seen).await?;
    brain.end(&mut seen).await?;
    own.finish().await?;
    let tables = (own.get().await?, stale.get().await?, late().await?.get().await?);
    seen.push(format!("{total} {} {} {}", tables.0, tables.1, tables.2));
    for world in [&w, &group, &w, &group] {
        seen.push(receive_batch(world).await?);
    }
    assert_eq!(w.recv_any_until::<f64>(9, w.now()).await?, None, "a message is left over");
    Ok(seen)
}

fn uninterrupted(rounds: usize) -> Result<Vec<Vec<String>>> {
    Ok(Cluster::simulated(3).run(async |w| everything(w, rounds, 1, drop).await)?.into_outputs())
}

#[test]
fn a_run_resumed_after_every_round_on_other_engines_and_shards_ends_in_the_same_bits() -> Result<()>
{
    let dir = tempdir()?;
    for (done, shards) in [2, 1, 3, 9, 4, 1, 5, 2].into_iter().enumerate() {
        let resumed = |version| assert!(version >= done as u64, "it started at {version}");
        let trainer = async |w| everything(w, done + 1, shards, resumed).await;
        let run = match done % 3 {
            1 => Cluster::threads(3).checkpoint_dir(dir.path()).run(trainer)?,
            _ => sim(3, &dir).noise(Noise::exponential()).seed(done as u64).run(trainer)?,
        };
        assert_eq!(run.outputs(), uninterrupted(done + 1)?, "resumed from {done}");
    }
    assert_eq!(files(&dir)?, [name(7), name(8), "lock".into()]);
    Ok(())
}

#[test]
fn a_worker_that_crashes_in_a_resumed_run_comes_back_to_the_same_bits() -> Result<()> {
    let expected = uninterrupted(4)?;
    for crash in [
        Crash::at_call(1, 20),
        Crash::at_version(0, 2, 0, 0),
        Crash::at_version(2, 3, 1, 0),
        Crash::at_return(1),
    ] {
        let dir = tempdir()?;
        sim(3, &dir).run(async |w| everything(w, 2, 2, drop).await)?;
        let run = sim(3, &dir).crash(crash).run(async |w| everything(w, 4, 3, drop).await)?;
        assert_eq!(run.outputs(), expected);
    }
    Ok(())
}

#[test]
fn a_worker_that_had_finished_with_a_table_still_may_not_add() -> Result<()> {
    for consistency in [Async, Bsp, Ssp(2)] {
        let dir = tempdir()?;
        let trainer = async |w: Worker| {
            let table = w.table::<i8>("t", (1, 1)).consistency(consistency).open().await?;
            if w.load_checkpoint::<(), ()>().await?.is_some() {
                assert_refused(table.add(array![[1]]).await, &["finish"]);
            } else {
                table.finish().await?;
            }
            w.checkpoint(&(), &()).await.map(|()| w.version())
        };
        sim(2, &dir).run(trainer)?;
        assert_eq!(sim(2, &dir).run(trainer)?.outputs(), [2, 2]);
    }
    Ok(())
}

#[test]
fn a_process_killed_at_random_moments_resumes_and_ends_in_the_same_bits() -> Result<()> {
    const THIS_TEST: &str = "a_process_killed_at_random_moments_resumes_and_ends_in_the_same_bits";
    const DIR: &str = "TRAINYARD_TEST_CHILD_DIR";
    if let Some(dir) = env::var_os(DIR) {
        let shards = 1 + std::process::id() as usize % 3;
        let trainer = async |w: Worker| {
            let speaks = w.rank() == 0;
            let reached = |version| {
                if speaks {
                    println!("\nreached {version}");
                }
            };
            everything(w, 1000, shards, reached).await
        };
        return Cluster::threads(3).checkpoint_dir(dir).run(trainer).map(drop);
    }
    let dir = tempdir()?;
    let mut newest = 0;
    for life in 0..16 {
        let mut child = Command::new(env::current_exe()?)
            .args(["--exact", THIS_TEST, "--nocapture"])
            .env(DIR, dir.path())
            .stdout(Stdio::piped())
            .spawn()?;
        let lines = BufReader::new(child.stdout.take().expect("it is piped")).lines();
        let mut versions = lines
            .map_while(Result::ok)
            .filter_map(|line| line.strip_prefix("reached ")?.parse::<u64>().ok());
        let (loaded, start) = (versions.next(), Instant::now());
        let saved = versions.next();
        // Anywhere in the next round, however fast this machine is.
        thread::sleep(start.elapsed().mul_f64((bits(0, life) % 1200) as f64 / 1000.0));
        child.kill()?;
        child.wait()?;
        assert_eq!((loaded, saved), (Some(newest), Some(newest + 1)), "in life {life}");
        let promised = versions.last().unwrap_or(newest + 1);
        let on_disk = (promised..=promised + 1).rfind(|&v| dir.path().join(name(v)).exists());
        newest = on_disk.expect("a checkpoint that has returned is on disk");
    }
    let rounds = newest as usize + 2;
    let run = sim(3, &dir).run(async |w| everything(w, rounds, 2, drop).await)?;
    assert_eq!(run.outputs(), uninterrupted(rounds)?);
    Ok(())
}

// ---- Refusing

/// Counts to `rounds` in a table. Returns the version that it resumed from, and the count.
async fn count(w: Worker, rounds: u64) -> Result<(u64, f32)> {
    let table = w.table::<f32>("count", (2, 3)).open().await?;
    let (start, ()) = w.load_checkpoint().await?.unwrap_or((0, ()));
    for round in start..rounds {
        table.add(Array2::from_elem((2, 3), 0.5)).await?;
        w.checkpoint(&(round + 1), &()).await?;
    }
    Ok((start, table.get().await?[[1, 2]]))
}

fn count_to(rounds: u64, dir: &TempDir) -> Result<(u64, f32)> {
    Ok(sim(2, dir).run(async |w| count(w, rounds).await)?.outputs()[0])
}

/// A directory with checkpoints 2 and 3 of `count`, and their paths.
fn counted() -> Result<(TempDir, PathBuf, PathBuf)> {
    let dir = tempdir()?;
    assert_eq!(count_to(3, &dir)?, (0, 3.0));
    let [previous, newest] = [2, 3].map(|version| dir.path().join(name(version)));
    Ok((dir, previous, newest))
}

/// The place just past the first `key`.
fn after(bytes: &[u8], key: &[u8]) -> usize {
    bytes.windows(key.len()).position(|window| window == key).expect("it is there") + key.len()
}

fn mend_checksum(bytes: &mut [u8]) {
    if let Some((body, checksum)) = bytes.split_last_chunk_mut() {
        *checksum = crc32fast::hash(body).to_le_bytes();
    }
}

#[test]
fn another_worker_count_or_split_is_refused() -> Result<()> {
    let (dir, _, newest) = counted()?;
    let three = sim(3, &dir).run(async |w| count(w, 4).await);
    assert_unusable(three, &newest, "by 2 workers, and this run has 3");
    let split = |color: fn(usize) -> usize, dir| {
        sim(2, dir).run(async |w| w.split(color(w.rank())).await.map(|_| count(w, 4))?.await)
    };
    assert_unusable(split(|_| 0, &dir), &newest, "split");
    assert_eq!(count_to(3, &dir)?, (3, 3.0));

    let dir = tempdir()?;
    split(|_| 0, &dir)?;
    assert_unusable(split(|rank| rank, &dir), dir.path().join(name(4)), "split");
    assert_unusable(count_to(4, &dir), dir.path().join(name(4)), "split");
    Ok(())
}

#[test]
fn a_table_of_another_shape_type_consistency_or_updater_is_refused_whenever_it_opens() -> Result<()>
{
    fn reopen<E: Number>(
        (dir, is_late): (&TempDir, bool),
        shape: (usize, usize),
        consistency: Consistency,
        updater: Updater,
    ) -> Result<Run<()>> {
        sim(2, dir).run(async |w| {
            if is_late {
                w.load_checkpoint::<u64, ()>().await?;
            }
            let table = w.table::<E>("count", shape).consistency(consistency);
            table.updater(updater.clone()).open().await?;
            w.load_checkpoint::<u64, ()>().await.map(drop)
        })
    }
    let (dir, _, newest) = counted()?;
    for how in [(&dir, false), (&dir, true)] {
        reopen::<f32>(how, (2, 3), Async, Updater::add())?;
        for (result, why) in [
            (reopen::<f32>(how, (3, 2), Async, Updater::add()), "[3, 2]"),
            (reopen::<i32>(how, (2, 3), Async, Updater::add()), "i32"),
            (reopen::<f32>(how, (2, 3), Bsp, Updater::add()), "Bsp"),
            (reopen::<f32>(how, (2, 3), Async, Updater::sgd(1.0)), "sgd"),
        ] {
            assert_error(result, ErrorKind::Checkpoint, &[&name(3), "\"count\"", why]);
        }
    }
    assert!(newest.exists());
    Ok(())
}

#[test]
fn state_of_another_type_is_refused() -> Result<()> {
    let (dir, ..) = counted()?;
    let global = sim(2, &dir).run(async |w| w.load_checkpoint::<Vec<f32>, ()>().await);
    assert_error(global, ErrorKind::Checkpoint, &["global", "checkpoint 3", "Vec<f32>"]);
    let local = sim(2, &dir).run(async |w| w.load_checkpoint::<u64, String>().await);
    assert_error(local, ErrorKind::Checkpoint, &["local", "checkpoint 3", "String"]);
    Ok(())
}

#[test]
fn a_damaged_newest_file_falls_back_with_a_warning_and_is_then_replaced() -> Result<()> {
    // Runs log from threads of their own, so only a global subscriber is sure to hear them.
    let log = tempfile::NamedTempFile::new()?;
    tracing_subscriber::fmt().with_ansi(false).with_writer(Arc::new(log.reopen()?)).init();
    let (dir, previous, newest) = counted()?;
    let whole = fs::read(&newest)?;
    fs::write(&newest, &whole[..whole.len() - 1])?;
    assert_eq!(count_to(3, &dir)?, (2, 3.0));
    assert_eq!(fs::read(&newest)?, whole);
    let log = fs::read_to_string(log)?;
    let [previous, newest] = [previous, newest].map(|path| path.display().to_string());
    let line = log.lines().find(|line| line.contains(&newest)).expect("a line on the damage");
    assert!(["WARN", "checksum", &previous].iter().all(|word| line.contains(word)), "{line}");
    Ok(())
}

#[test]
fn with_no_whole_file_left_the_run_fails_and_the_files_stay() -> Result<()> {
    let (dir, previous, newest) = counted()?;
    let (older, whole) = (fs::read(&previous)?, fs::read(&newest)?);
    fs::write(&previous, "")?;
    let header = br#"{"x":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}"#;
    let foreign = [&(header.len() as u64).to_le_bytes()[..], header, &[7]].concat();
    for (bytes, why) in [
        (&whole[..whole.len() / 2], "cut short"),
        (&foreign, "not a trainyard checkpoint"),
        (&older, "holds checkpoint 2"),
    ] {
        fs::write(&newest, bytes)?;
        let words = ["no whole checkpoint", &name(2), &name(3), why];
        assert_error(count_to(4, &dir), ErrorKind::Checkpoint, &words);
        assert_eq!(fs::read(&newest)?, bytes);
    }
    Ok(())
}

#[test]
fn a_newer_format_is_refused_and_not_passed_over() -> Result<()> {
    let (dir, _, newest) = counted()?;
    let mut bytes = fs::read(&newest)?;
    let key = br#""trainyard_checkpoint":""#;
    let at = after(&bytes, key);
    bytes[at] = b'2';
    fs::write(&newest, &bytes)?;
    assert_eq!(count_to(2, &dir)?, (2, 2.0), "with the old checksum it is only damage");
    mend_checksum(&mut bytes);
    fs::write(&newest, &bytes)?;
    assert_unusable(count_to(4, &dir), &newest, "newer format 2");
    assert_eq!(fs::read(&newest)?, bytes);
    Ok(())
}

#[test]
fn a_directory_serves_one_run_at_a_time_and_is_free_after_a_failure() -> Result<()> {
    let (dir, ..) = counted()?;
    let outer = sim(1, &dir).run(async |_| {
        thread::scope(|scope| scope.spawn(|| count_to(4, &dir)).join().expect("no panic"))
    });
    assert_unusable(outer, &dir, "in use");
    assert_eq!(count_to(4, &dir)?, (3, 4.0));
    Ok(())
}

#[test]
fn a_directory_is_made_and_what_else_is_in_it_is_left_alone() -> Result<()> {
    let parent = tempdir()?;
    let dir = parent.path().join("not/yet");
    let cluster = Cluster::threads(2).checkpoint_dir(&dir);
    cluster.run(async |w| count(w, 1).await)?;
    for other in ["checkpoint-1.safetensors", "checkpoint.tmp", "notes"] {
        fs::write(dir.join(other), "something else")?;
    }
    assert_eq!(cluster.run(async |w| count(w, 4).await)?.outputs(), [(1, 4.0); 2]);
    assert_eq!(files(dir)?, [&name(3), &name(4), "checkpoint-1.safetensors", "lock", "notes"]);
    Ok(())
}

/// Permissions would not stop root, so these put something in the way.
#[test]
fn a_directory_that_cannot_be_written_is_an_error_and_the_last_checkpoint_is_unharmed() -> Result<()>
{
    let (dir, _, newest) = counted()?;
    let under_a_file = newest.join("dir");
    let run = Cluster::simulated(2).checkpoint_dir(&under_a_file).run(async |w| count(w, 1).await);
    assert_unusable(run, under_a_file, "cannot be made");
    let unfinished = dir.path().join("checkpoint.tmp");
    fs::create_dir(&unfinished)?;
    assert_unusable(count_to(4, &dir), &unfinished, "cannot be written");
    fs::remove_dir(unfinished)?;
    assert_eq!(count_to(4, &dir)?, (3, 4.0));
    Ok(())
}

#[cfg(target_os = "linux")]
#[test]
fn a_full_disk_is_an_error_and_the_last_checkpoints_are_unharmed() -> Result<()> {
    let (dir, previous, newest) = counted()?;
    let before = (fs::read(&previous)?, fs::read(&newest)?);
    let unfinished = dir.path().join("checkpoint.tmp");
    std::os::unix::fs::symlink("/dev/full", &unfinished)?;
    assert_unusable(count_to(4, &dir), unfinished, "No space left");
    assert_eq!(files(&dir)?, [name(2), name(3), "lock".into()]);
    assert_eq!((fs::read(&previous)?, fs::read(&newest)?), before);
    assert_eq!(count_to(4, &dir)?, (3, 4.0));
    Ok(())
}

// ---- Format 1

const FIXTURE: &[u8] = include_bytes!("fixtures/checkpoint-v1/checkpoint-00000001.safetensors");

/// In an empty directory this writes the fixture. From there it returns what shows the stored state.
async fn sample(w: Worker) -> Result<Vec<String>> {
    let alone = w.split(w.rank()).await?;
    let counts = alone.table::<i64>("counts", (1, 1)).open().await?;
    let rounds = w.table::<f32>("rounds", (2, 2)).consistency(Bsp).updater(Updater::sgd(1.0));
    let rounds = rounds.shards(2).open().await?;
    let momentum = w.table::<f64>("momentum", (1, 1)).updater(Updater::momentum(1.0, 0.5));
    let momentum = momentum.consistency(Ssp(1)).open().await?;
    let adagrad = w.table::<f32>("adagrad", (1, 1)).updater(Updater::adagrad(5.0)).open().await?;
    let adam = w.table::<f16>("adam", (1, 2)).updater(Updater::adam(0.25)).open().await?;

    let Some(state) = w.load_checkpoint::<String, usize>().await? else {
        counts.add(array![[7 + w.rank() as i64]]).await?;
        if w.rank() == 0 {
            drop(rounds.with_learning_rate(0.5).add(array![[1.0, 2.0], [3.0, 4.0]]));
            drop(rounds.add_rows(&[1], array![[10.0, 20.0]]));
            drop(rounds.add_replicated(array![100.0, 200.0], Axis(0)));
            drop(rounds.add_replicated(array![1000.0, 2000.0], Axis(1)));
            drop(rounds.add_rows(&[], Array2::zeros((0, 2))));
            momentum.add(array![[4.0]]).await?;
            adagrad.add(array![[3.0]]).await?;
            adam.add(array![[f16::ONE, f16::NEG_ONE]]).await?;
            alone.send(0, 3, 9u8).await?;
            w.send(1, 1, array![[1i16, -2]]).await?;
            w.send(1, 2, (vec![0.5f32], Value("text".to_owned()))).await?;
        } else {
            momentum.finish().await?;
        }
        w.checkpoint(&"global", &(40 + w.rank())).await?;
        return Ok(Vec::new());
    };
    let mut seen = vec![format!("{} {state:?}", w.version()), counts.get().await?.to_string()];
    if w.rank() == 0 {
        momentum.add(array![[0.0]]).await?;
        adagrad.add(array![[4.0]]).await?;
        adam.add(array![[f16::ZERO, f16::ZERO]]).await?;
        seen.push(format!("{} {}", momentum.get().await?, adagrad.get().await?));
        seen.push(format!("{:.4}", adam.get().await?.mapv(f32::from)));
        seen.push(alone.recv::<u8>(0, 3).await?.to_string());
    } else {
        rounds.with_learning_rate(0.5).add_rows_async(&[0], array![[1.0, 1.0]]).await?;
        seen.push(format!("{:?}", w.recv::<(Vec<f32>, Value<String>)>(0, 2).await?));
        seen.push(w.recv::<Array2<i16>>(0, 1).await?.to_string());
    }
    w.checkpoint(&"global", &0).await?;
    rounds.finish().await?;
    seen.push(rounds.get().await?.to_string());
    Ok(seen)
}

fn resume_sample(file: &[u8]) -> Result<Run<Vec<String>>> {
    let dir = tempdir()?;
    fs::write(dir.path().join(name(1)), file)?;
    sim(2, &dir).run(sample)
}

#[test]
fn a_checkpoint_of_format_1_resumes() -> Result<()> {
    let run = resume_sample(FIXTURE)?;
    let rounds = "[[-1101, -1201.5],\n [-2111.5, -2222]]";
    // Adam's second step is 0.25 · (0.09 / 0.19) / √(0.000999 / 0.001999) = 0.1675.
    let first =
        [r#"1 ("global", 40)"#, "[[7]]", "[[-6]] [[-9]]", "[[-0.4175, 0.4175]]", "9", rounds];
    let second = [r#"1 ("global", 41)"#, "[[8]]", r#"([0.5], Value("text"))"#, "[[1, -2]]", rounds];
    assert_eq!(run.outputs(), [&first[..], &second[..]]);
    Ok(())
}

#[test]
fn what_is_written_is_still_format_1() -> Result<()> {
    let dir = tempdir()?;
    sim(2, &dir).run(sample)?;
    let written = fs::read(dir.path().join(name(1)))?;
    assert!(written == FIXTURE, "the bytes have changed; if the format has, it needs a new number");
    Ok(())
}

// ---- Damage

/// Notes the largest request. Memory that is asked for and never touched shows nowhere else.
struct Watched;

static LARGEST_ALLOCATION: AtomicUsize = AtomicUsize::new(0);

#[global_allocator]
static ALLOCATOR: Watched = Watched;

// SAFETY: every request goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Watched {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LARGEST_ALLOCATION.fetch_max(layout.size(), Ordering::Relaxed);
        // SAFETY: the caller's promises are those that `System` needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: `alloc` got this pointer from `System`.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[derive(Clone, Debug)]
enum Damage {
    Cut,
    Flip(u8),
    Insert(Vec<u8>),
    Overwrite(Vec<u8>),
}

/// A place in the fixture, and what happens there.
fn damage() -> impl Strategy<Value = (usize, Damage)> {
    let noise = prop_oneof![
        prop::collection::vec(any::<u8>(), 1..9),
        (0..8u8).prop_map(|small| vec![small]),
        Just(vec![0xff; 16]),
        // MessagePack's longest array, and a length of a terabyte.
        Just(vec![0xdd, 0xff, 0xff, 0xff, 0xff]),
        Just(vec![0xcf, 0, 0, 1, 0, 0, 0, 0, 0]),
    ];
    let damage = prop_oneof![
        1 => Just(Damage::Cut),
        3 => (0..8u8).prop_map(Damage::Flip),
        1 => noise.clone().prop_map(Damage::Insert),
        3 => noise.prop_map(Damage::Overwrite),
    ];
    (0..FIXTURE.len(), damage)
}

fn damaged((at, damage): (usize, Damage)) -> Vec<u8> {
    let mut bytes = FIXTURE.to_vec();
    match damage {
        Damage::Cut => bytes.truncate(at),
        Damage::Flip(bit) => bytes[at] ^= 1 << bit,
        Damage::Insert(new) => drop(bytes.splice(at..at, new)),
        Damage::Overwrite(new) => bytes[at..].iter_mut().zip(new).for_each(|(old, new)| *old = new),
    }
    bytes
}

#[test]
fn counts_that_no_run_could_have_left_are_refused_whatever_the_checksum() {
    // The first unfinished add is of round 1 and rank 0. Adam's count follows its second moment.
    let (round, rank) = (after(FIXTURE, b"\xa5round"), after(FIXTURE, b"\xa4rank"));
    let steps = after(FIXTURE, &[0.001f32.to_le_bytes(); 2].concat());
    for (at, new, why) in [
        (round, &[0][..], "unfinished round"),
        (round, &[2], "unfinished round"),
        (rank, &[1], "unfinished round"),
        (rank, &[2], "unfinished round"),
        (steps, &[0xff; 8], "step count"),
    ] {
        let mut file = damaged((at, Damage::Overwrite(new.to_vec())));
        mend_checksum(&mut file);
        assert_unusable(resume_sample(&file), name(1), why);
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_damaged_file_is_never_read(damage in damage()) {
        let file = damaged(damage);
        if file != FIXTURE {
            assert_error(resume_sample(&file), ErrorKind::Checkpoint, &[&name(1), "damaged"]);
        }
    }

    /// Such a file may be another valid checkpoint, on which the trainer may fail in its own ways.
    #[test]
    fn a_damaged_file_with_a_mended_checksum_causes_no_panic_or_huge_allocation(
        damages in prop::array::uniform4(damage()),
    ) {
        for mut file in damages.map(damaged) {
            mend_checksum(&mut file);
            match resume_sample(&file) {
                Ok(run) => prop_assert!(!run.outputs()[0].is_empty(), "it started afresh"),
                Err(error) => prop_assert!(error.kind() != ErrorKind::Panic, "{error}"),
            }
            prop_assert!(LARGEST_ALLOCATION.load(Ordering::Relaxed) < 64 << 20);
        }
    }
}

#[test]
fn a_read_or_a_send_that_overlaps_the_load_is_a_mismatch() -> Result<()> {
    for sends in [false, true] {
        let folder = tempfile::tempdir()?;
        let run = Cluster::simulated(2).checkpoint_dir(folder.path()).run(async |w| {
            let table = w.table::<f32>("t", (1, 1)).open().await?;
            let load = w.load_checkpoint::<(), ()>();
            if sends {
                w.send(0, 0, 1u8).await?
            } else {
                drop(table.get().await?)
            }
            load.await
        });
        common::assert_error(run, ErrorKind::Mismatch, &["overlaps load_checkpoint"]);
    }
    Ok(())
}

#[test]
fn a_last_checkpoint_that_is_dropped_is_still_written() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let cluster = Cluster::threads(3).checkpoint_dir(folder.path());
    let trainer = async |w: Worker| {
        let found = w.load_checkpoint::<u8, ()>().await?;
        drop(w.checkpoint(&7u8, &()));
        Ok(found)
    };
    assert_eq!(cluster.run(trainer)?.outputs(), [None; 3]);
    assert_eq!(cluster.run(trainer)?.outputs(), [Some((7, ())); 3]);
    Ok(())
}
