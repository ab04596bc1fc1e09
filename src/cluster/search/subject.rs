//! What a search runs, restarts and compares: a Rust trainer, or a binding's processes.

use std::fmt::Debug;

use crate::api::Worker;
use crate::cluster::Run;
use crate::diagnosis::{CallInfo, Difference};
use crate::error::{Error, Result};

/// A program that a [`Search`](super::Search) can run many times.
pub trait Subject: Sync {
    /// What a worker returns.
    type Output: Send;
    /// What the workers of one run share, such as a folder. It lasts over the run's restarts.
    type Job: Sync;

    /// Prepares a run.
    ///
    /// # Errors
    /// An error ends the search.
    fn begin(&self, purpose: Purpose) -> Result<Self::Job>;

    /// The trainer. A crash drops the future, and [`Worker::restarts`] tells a later start from the first.
    fn train(&self, job: &Self::Job, worker: Worker) -> impl Future<Output = Result<Self::Output>>;

    /// The run is over. This is the place to put a failure into the binding's own words, as the `source`
    /// of an error of the same [kind](Error::with_kind).
    ///
    /// # Errors
    /// An error counts as the run's.
    fn end(&self, _: Self::Job, run: Result<Run<Self::Output>>) -> Result<Run<Self::Output>> {
        run
    }

    /// Where two outputs of one rank differ, if they do. The place goes on from `the output of rank 2`.
    ///
    /// # Errors
    /// If they cannot be compared.
    fn difference(&self, outputs: [&Self::Output; 2]) -> Result<Option<Difference>>;

    /// How `check_determinism` compares a call whose data has the hash `digest`. The calls of one *stream*
    /// must come in the same order. By default all are in one stream, and `None` leaves a call out.
    fn fingerprint(&self, _rank: usize, _call: &CallInfo, digest: u64) -> Option<Fingerprint> {
        Some(Fingerprint { stream: 0, digest })
    }
}

/// What [`Subject::fingerprint`] makes of a call.
#[derive(Clone, Copy, Debug)]
pub struct Fingerprint {
    /// Calls of different streams may come in any order.
    pub stream: u64,
    /// A hash of the data that must be the same in both runs.
    pub digest: u64,
}

/// Why a run is made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Purpose {
    /// It is a plain run, or a search's first.
    First,
    /// It is the second run of `check_determinism`. What the program does not seed should differ in it.
    Twin,
    /// It is any other run of a search, whose logs are of interest only if the search blames it.
    Later,
}

/// A trainer in Rust.
pub(super) struct TrainerFunction<F, T> {
    pub trainer: F,
    pub difference: fn([&T; 2]) -> Result<Option<Difference>>,
}

impl<T: Send, F: AsyncFn(Worker) -> Result<T> + Sync> Subject for TrainerFunction<F, T> {
    type Output = T;
    type Job = ();

    fn begin(&self, _: Purpose) -> Result<()> {
        Ok(())
    }

    fn train(&self, (): &(), worker: Worker) -> impl Future<Output = Result<T>> {
        (self.trainer)(worker)
    }

    fn difference(&self, outputs: [&T; 2]) -> Result<Option<Difference>> {
        (self.difference)(outputs)
    }
}

/// An output that holds a NaN does not even equal itself, so only its text can show a difference.
pub(super) fn by_equality<T: PartialEq + Debug>(outputs: [&T; 2]) -> Result<Option<Difference>> {
    let [expected, found] = outputs;
    if expected == found {
        return Ok(None);
    }
    // With `#`, ndarray prints the middle of a long array too.
    let words = |output: &T| Vec::from_iter(format!("{output:#?}").split_whitespace()).join(" ");
    let values = outputs.map(words);
    if values[0] != values[1] || !values[0].contains("NaN") || T::eq(expected, expected) {
        return Ok(Some(Difference { place: String::new(), values }));
    }
    if values[0].split([' ', ',']).any(|word| matches!(word, ".." | "...")) {
        return Err(Error::invalid(
            "cannot be compared: it holds a NaN, so it equals nothing, and its Debug text leaves a \
             part out. Return the bits, or a type that prints in full.",
        ));
    }
    Ok(None)
}
