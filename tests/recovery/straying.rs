//! What a trainer that cannot be replayed is told.

use crate::common::{assert_error, local_engines, ms, without_lines};
use crate::{Tally, rounds};
use std::fmt::Debug;
use trainyard::ErrorKind::{self, Checkpoint, Mismatch};
use trainyard::{Crash, Op, Recovery, Result, Worker};

const SHAPE: &str = "Shape the trainer as set-up (with any split), then load_checkpoint, then a \
                     loop whose rounds end in checkpoint.";

/// Crashes rank 1 of two at its return, and gives the error of the run, the same on each engine.
/// The trainer is told whether it is in its second life.
#[track_caller]
fn replay_fails<T: Send + Debug>(
    kind: ErrorKind,
    words: &[&str],
    trainer: impl AsyncFn(Worker, bool) -> Result<T> + Sync,
) -> String {
    let mut messages = Vec::new();
    for cluster in local_engines(&[2]) {
        let lives = Tally::default();
        let cluster = cluster.recovery(Recovery::Replay).crash(Crash::at_return(1));
        let run = cluster.run(async |w| trainer(w.clone(), lives.count(&w) > 0).await);
        messages.push(assert_error(run, kind, words));
    }
    assert_eq!(messages[0], messages[1]);
    without_lines(&messages[0], file!())
}

#[test]
fn a_replay_that_differs_in_anything_but_data_is_a_mismatch() {
    let names = ["barrier", "allreduce", "i64", "[3]", "Max", "rank 1", "tag 8", "\"b\""];
    for (case, name) in names.into_iter().enumerate() {
        replay_fails(Mismatch, &["rank 1", name], async |w, again| {
            let differs = |this: usize| again && this == case;
            let a = w.table::<u8>("a", (1, 1)).open().await?;
            let b = w.table::<u8>("b", (1, 1)).open().await?;
            let op = if differs(4) { Op::Max } else { Op::Sum };
            async fn reduce<E: trainyard::Number>(w: &Worker, x: Vec<E>, op: Op) -> Result<()> {
                w.allreduce_owned(x, op).await.map(drop)
            }
            match () {
                () if differs(0) => w.barrier().await?,
                () if differs(1) => drop(w.allreduce_owned(vec![0u64; 2], op).await?),
                () if differs(2) => reduce(&w, vec![0i64; 2], op).await?,
                () => reduce(&w, vec![0u64; 2 + usize::from(differs(3))], op).await?,
            }
            w.send(differs(5).into(), 7 + u32::from(differs(6)), 0u8).await?;
            if differs(7) { b } else { a }.get().await
        });
    }
}

#[test]
fn a_round_that_goes_on_after_its_checkpoint_is_shown_the_right_shape() {
    let message = replay_fails(Mismatch, &[], async |w, _| {
        for round in rounds(&w, 2).await? {
            w.checkpoint(&(round + 1), &()).await?;
            w.allreduce(&mut 1.0f32, Op::Sum).await?;
        }
        w.barrier().await
    });
    let expected = format!(
        "\
rank 1: the restarted trainer does not repeat its calls
  before the crash  it called allreduce (Sum, f32) at HERE
  after the restart it calls barrier at HERE
{SHAPE}
Everything that decides which calls come next must be in the checkpoint or follow from `version`.
Rank 1 made barrier at HERE right after it resumed from a checkpoint. A trainer that talks to others \
only after a load cannot be replayed, since they have not restarted. If this one does, test it with \
Recovery::Restart, which restarts all, as a cluster does."
    );
    assert_eq!(message, expected);
}

#[test]
fn a_replay_that_returns_early_or_skips_a_cost_or_part_of_set_up_is_a_mismatch() {
    replay_fails(Mismatch, &["rank 1", "it called barrier", "it returns"], async |w, again| {
        if again { Ok(()) } else { w.barrier().await }
    });
    replay_fails(
        Mismatch,
        &["rank 1", "it saw the end of spend", "it waits in barrier"],
        async |w, again| {
            if !again {
                w.spend(ms(1)).await;
            }
            w.barrier().await
        },
    );
    replay_fails(Mismatch, &["rank 1", "barrier", "load_checkpoint"], async |w, again| {
        if !again {
            w.barrier().await?;
        }
        rounds(&w, 0).await
    });
}

#[test]
fn a_split_after_the_load_cannot_be_replayed_once_a_checkpoint_has_passed() {
    replay_fails(Mismatch, &["split", "set-up", "load_checkpoint"], async |w, _| {
        let left = rounds(&w, 1).await?;
        let group = w.split(0).await?;
        for round in left {
            w.checkpoint(&(round + 1), &()).await?;
        }
        group.barrier().await
    });
}

#[test]
fn a_checkpoint_that_no_life_would_load_is_a_mismatch() {
    let message = replay_fails(Mismatch, &[], async |w, _| match w.rank() {
        0 => w.recv(1, 0).await.map(|_: u8| ()),
        _ => w.checkpoint(&1, &()).await,
    });
    let cause = "rank 1: checkpoint at HERE comes before the first load_checkpoint, so a restart \
                 could not use it";
    assert_eq!(message, format!("{cause}\n{SHAPE}"));
}

#[test]
fn state_loaded_as_another_type_is_a_checkpoint_error() {
    replay_fails(Checkpoint, &["load_checkpoint", "u64"], async |w, _| {
        rounds(&w, 0).await?;
        w.checkpoint(&"text", &()).await
    });
}
