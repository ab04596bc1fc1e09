//! A run's timeline, and its trace against the Trace Event Format.

mod common;

use common::{assert_error, ms};
use serde_json::Value;
use std::collections::BTreeMap;
use std::{fs, path::Path};
use trainyard::ndarray::{Array2, array};
use trainyard::{
    Cluster, Consistency, Crash, Engine, Error, ErrorKind, Network, Noise, Op, Recovery,
};
use trainyard::{Result, Sim, SpanKind, Worker};

const ODD_NAME: &str = "a \"name\"\\\n\t\u{0}\u{1b}</script>é";

fn cluster() -> Cluster<Sim> {
    Cluster::simulated(2).network(Network::new(ms(1), f64::INFINITY)).restart_delay(ms(100))
}

/// A span as a trace viewer shows it, in nanoseconds.
type Slice = (u64, u64, String);

#[derive(Default)]
struct Track {
    slices: Vec<Slice>,
    counters: Vec<(String, u64, f64)>,
}

/// Reads a trace by the format's rules, asserting that it keeps them; returns its tracks by name.
fn read_trace(path: &Path) -> BTreeMap<String, Track> {
    let trace: Value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    let (mut names, mut tracks) = (BTreeMap::new(), BTreeMap::<u64, Track>::new());
    let (mut begun, mut complete) = (BTreeMap::new(), Vec::new());
    for event in trace["traceEvents"].as_array().unwrap() {
        let nanos = |key: &str| (event[key].as_f64().unwrap() * 1e3).round() as u64;
        let (pid, name) = (event["pid"].as_u64().unwrap(), event["name"].as_str().unwrap());
        assert!(pid > 0 && event["tid"].is_u64(), "{event}");
        let (track, name) = (tracks.entry(pid).or_default(), name.to_owned());
        let pair = || {
            (
                pid,
                event["cat"].as_str().unwrap(),
                event["id2"]["local"].as_str().unwrap(),
                name.clone(),
            )
        };
        match event["ph"].as_str().unwrap() {
            "M" if name == "process_name" => _ = names.insert(pid, event["args"]["name"].as_str()),
            "M" => assert!(["thread_name", "process_sort_index"].contains(&&*name), "{event}"),
            "C" => {
                track.counters.push((name, nanos("ts"), event["args"]["value"].as_f64().unwrap()))
            }
            "b" => assert_eq!(begun.insert(pair(), nanos("ts")), None),
            "e" => track.slices.push((begun.remove(&pair()).unwrap(), nanos("ts"), name)),
            "X" => {
                complete.push((pid, nanos("ts"), nanos("ts") + nanos("dur")));
                track.slices.push((nanos("ts"), nanos("ts") + nanos("dur"), name));
            }
            phase => panic!("unknown phase {phase}"),
        }
    }
    assert!(begun.is_empty(), "never ended: {begun:?}");
    for (a, b) in complete.iter().flat_map(|a| complete.iter().map(move |b| (a, b))) {
        assert!(
            !(a.0 == b.0 && a.1 < b.1 && b.1 < a.2 && a.2 < b.2),
            "{a:?} and {b:?} do not nest"
        );
    }
    tracks.values_mut().for_each(|track| track.slices.sort());
    tracks.into_iter().map(|(pid, track)| (names[&pid].unwrap().to_owned(), track)).collect()
}

fn slices<const N: usize>(in_ms: [(u64, u64, &str); N]) -> [Slice; N] {
    in_ms.map(|(start, end, name)| (start * 1_000_000, end * 1_000_000, name.to_owned()))
}

#[test]
fn the_timeline_has_each_cost_call_and_time_down_and_only_when_asked() -> Result<()> {
    let trainer = async |w: Worker| {
        let pending = w.barrier();
        let (first, second) = (w.spend(ms(4)), w.compute(ms(6), || ()));
        futures::join!(first, second, pending).2?;
        w.sleep(ms(5)).await;
        w.allreduce(&mut 1u8, Op::Sum).await
    };
    let cluster = cluster().recovery(Recovery::Replay).crash(Crash::at_time(1, ms(7)));
    assert_eq!(cluster.run(trainer)?.timeline(), []);
    let run = cluster.keep_timeline(true).run(trainer)?;
    assert!(run.timeline().is_sorted_by_key(|span| span.start));
    let of = |rank, kind| -> Vec<_> {
        let spans = run.timeline().iter().filter(|span| (span.rank, span.kind) == (rank, kind));
        spans.map(|span| (span.start.as_millis(), span.end.as_millis(), &*span.name)).collect()
    };
    assert_eq!(of(0, SpanKind::Computing), [(0, 4, "spend"), (4, 10, "compute")]);
    assert_eq!(of(0, SpanKind::Call), [(0, 1, "barrier"), (15, 123, "allreduce")]);
    assert_eq!(of(1, SpanKind::Down), [(7, 107, "down")]);
    let paid_twice =
        [(0, 4, "spend"), (4, 7, "compute"), (107, 111, "spend"), (111, 117, "compute")];
    assert_eq!(of(1, SpanKind::Computing), paid_twice);
    for span in run.timeline() {
        assert_eq!(span.site.starts_with(file!()), span.kind != SpanKind::Down, "{span:?}");
    }
    Ok(())
}

/// Calls overlap each other and a cost, in a split world too, under names that need escaping.
async fn busy(w: Worker) -> Result<()> {
    let pair = w.split(w.rank() / 2).await?;
    let table = w.table(ODD_NAME, (2, 9)).shards(2).consistency(Consistency::Bsp).open().await?;
    for (step, loss) in (0..).zip([0.5, f64::NAN, f64::INFINITY, -2.0]) {
        let bucket = pair.allreduce_owned(vec![1f32; 99], Op::Sum);
        w.spend(ms(1)).await;
        let (add, get) = (table.add(Array2::<f32>::ones((2, 9))), table.get());
        bucket.await?;
        add.await?;
        get.await?;
        w.compute(ms(1), || ()).await;
        w.record(ODD_NAME, step, loss);
        pair.record("step", step, step as f64);
    }
    Ok(())
}

fn trace_matches_the_run(cluster: Cluster<impl Engine>) -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, "an older and longer file ".repeat(9999))?;
    let run = cluster
        .recovery(Recovery::Replay)
        .crash(Crash::after_call(2, 6))
        .trace_to(file.path())
        .run(busy)?;
    assert_eq!(run.series_names().collect::<Vec<_>>(), [ODD_NAME, "step"]);
    let mut tracks = read_trace(file.path());
    for rank in 0..3 {
        let track = tracks.remove(&format!("worker {rank}")).unwrap();
        let spans = run.timeline().iter().filter(|span| span.rank == rank);
        let mut spans: Vec<Slice> = spans
            .map(|span| {
                (span.start.as_nanos() as u64, span.end.as_nanos() as u64, span.name.clone())
            })
            .collect();
        spans.sort();
        assert_eq!(track.slices, spans);
        assert_eq!(spans.iter().any(|span| span.2 == "down"), rank == 2);
        let mut points = Vec::new();
        for name in run.series_names() {
            let own = run.series(name)?.iter().filter(|p| p.rank == rank && p.value.is_finite());
            points.extend(own.map(|p| (name.to_owned(), p.time.as_nanos() as u64, p.value)));
        }
        assert_eq!((points.len(), track.counters), (2 + 4, points));
    }
    let shards = [0, 1].map(|shard| format!("shard {shard} of table {ODD_NAME:?}"));
    assert!(tracks.keys().eq(&shards), "{:?}", tracks.keys());
    for shard in tracks.values() {
        // Three workers add and get four times, and a replay sends nothing again.
        assert_eq!(shard.slices.len(), 3 * 2 * 4, "{:?}", shard.slices);
    }
    Ok(())
}

#[test]
fn a_trace_holds_the_whole_timeline_and_every_finite_point() -> Result<()> {
    trace_matches_the_run(Cluster::simulated(3).noise(Noise::exponential()))?;
    trace_matches_the_run(Cluster::simulated(3).network(Network::ideal()))?;
    trace_matches_the_run(Cluster::threads(3))
}

#[test]
fn a_failed_run_is_traced_up_to_its_failure() -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    for kind in [ErrorKind::Other, ErrorKind::Panic, ErrorKind::Deadlock, ErrorKind::TimeLimit] {
        let result = cluster().time_limit(ms(9)).trace_to(file.path()).run(async |w| {
            let table = w.table("t", (1, 1)).consistency(Consistency::Bsp).open().await?;
            if w.rank() == 0 {
                return table.add(array![[1u8]]).await;
            }
            w.spend(ms(if kind == ErrorKind::TimeLimit { 50 } else { 8 })).await;
            match kind {
                ErrorKind::Other => Err(Error::other("no data")),
                ErrorKind::Panic => panic!("no data"),
                _ => w.barrier().await,
            }
        });
        assert_error(result, kind, &[]);
        let tracks = read_trace(file.path());
        assert_eq!(tracks["worker 0"].slices[1..], slices([(1, 9, "add on table \"t\"")]));
        assert_eq!(tracks["worker 1"].slices[1..2], slices([(1, 9, "spend")]));
        assert_eq!(tracks["shard 0 of table \"t\""].slices, slices([(2, 9, "add from rank 0")]));
    }
    Ok(())
}

#[test]
fn a_search_traces_the_run_that_failed() -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    let cluster = cluster().trace_to(file.path());
    let end = |name| read_trace(file.path())[name].slices.iter().map(|slice| slice.1).max();
    let slow = cluster.explore(
        99,
        async |w| w.barrier().await.map(|()| w.now()),
        |run| {
            let end = run.outputs()[0];
            if end > ms(50_000) {
                Err(Error::other(format!("<{}>", end.as_nanos())))
            } else {
                Ok(())
            }
        },
    );
    assert_error(slow, ErrorKind::Other, &[&format!("<{}>", end("worker 0").unwrap())]);
    let timed = cluster.crash_everywhere(async |w| w.barrier().await.map(|()| w.now()));
    assert_error(timed, ErrorKind::Diverged, &["Crash::at_call(0, 0)"]);
    assert!(read_trace(file.path())["worker 0"].slices.contains(&slices([(0, 100, "down")])[0]));
    Ok(())
}

#[test]
fn a_path_that_cannot_be_written_fails_before_any_trainer_starts() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let trainer = async |_| -> Result<()> { panic!("the trainer started") };
    for path in [folder.path().join("missing/trace.json"), folder.path().to_owned()] {
        let (cluster, words) = (cluster().trace_to(&path), ["trace", path.to_str().unwrap()]);
        assert_error(cluster.run(trainer), ErrorKind::Io, &words);
        assert_error(cluster.explore(9, trainer, |_| Ok(())), ErrorKind::Io, &words);
        assert_error(cluster.crash_everywhere(trainer), ErrorKind::Io, &words);
        assert_error(cluster.check_determinism(trainer), ErrorKind::Io, &words);
    }
    Ok(())
}

/// `/dev/stdout` is a link to a descriptor, and `>>` and `>` open that in these two modes.
#[cfg(unix)]
#[test]
fn a_trace_to_a_descriptor_keeps_what_is_written_before_and_after() -> Result<()> {
    use std::{io::Write, os::fd::AsRawFd, path::PathBuf};

    let folder = tempfile::tempdir()?;
    let trace_to = |path: &Path| cluster().trace_to(path).run(async |w| w.barrier().await);
    let alone = folder.path().join("alone.json");
    trace_to(&alone)?;
    let trace = fs::read_to_string(&alone)?;
    for (is_appending, is_linked) in [(true, true), (true, false), (false, true), (false, false)] {
        let log = folder.path().join(format!("{is_appending}-{is_linked}.log"));
        let mut file =
            fs::File::options().create_new(true).write(true).append(is_appending).open(&log)?;
        let mut path = PathBuf::from(format!("/dev/fd/{}", file.as_raw_fd()));
        if is_linked {
            let link = log.with_extension("link");
            std::os::unix::fs::symlink(&path, &link)?;
            path = link;
        }
        file.write_all(b"before\n")?;
        trace_to(&path)?;
        file.write_all(b"after\n")?;
        assert_eq!(fs::read_to_string(&log)?, format!("before\n{trace}after\n"), "{log:?}");
    }

    let input = fs::File::open(&alone)?;
    let path = format!("/dev/fd/{}", input.as_raw_fd());
    let trainer = async |_| -> Result<()> { panic!("the trainer started") };
    assert_error(cluster().trace_to(&path).run(trainer), ErrorKind::Io, &["trace", &path]);
    assert_eq!(fs::read_to_string(&alone)?, trace);
    Ok(())
}
