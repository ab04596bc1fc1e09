//! What a binding to another language needs of a worker, and a Rust trainer does not.

use std::sync::Arc;

use ndarray::ArcArray1;

use super::call::Call;
use super::handle::Worker;
use crate::error::{Error, Result, require};
use crate::number::{Number, Op};
use crate::payload::{Data, Form, Note, Shape};
use crate::protocol::{Contribution, Detail, Site, TimedAs, Verb};
use crate::settings::check_rank;

/// For bindings to other languages. The first five give a qualified handle, as [`named`](Self::named) does.
impl Worker {
    /// The place that diagnoses and spans give for these calls, and that
    /// [`check_call_lines`](crate::Cluster::check_call_lines) compares.
    #[must_use = "it only qualifies the calls that are made through it"]
    pub fn called_at(&self, file: &str, line: u32) -> Worker {
        let mut handle = self.clone();
        handle.site = Some(Site::from(format!("{file}:{line}")));
        handle
    }

    /// Holds these collectives to the rule against opposite orders even if they are named, with two
    /// numbers in place of their line and of the variable that they work on.
    #[must_use = "it only qualifies the calls that are made through it"]
    pub fn ordered_by(&self, line: u64, variable: u64) -> Worker {
        self.clone().labelled(|labels| labels.order_keys = Some([line, variable]))
    }

    /// These calls have the `note` in a [`Diagnosis`](crate::Diagnosis).
    #[must_use = "it only qualifies the calls that are made through it"]
    pub fn noted(&self, note: Note) -> Worker {
        self.clone().labelled(|labels| labels.note = note)
    }

    /// Whether a [`Crash`](crate::Crash) counts these calls or delays, and can strike at them. By default
    /// it counts every call and no delay.
    #[must_use = "it only qualifies the calls that are made through it"]
    pub fn crash_point(&self, is_one: bool) -> Worker {
        self.clone().labelled(|labels| labels.is_crash_point = Some(is_one))
    }

    /// In the simulator, these collectives take the time of one between the workers `members`, which
    /// are ranks of the whole job, with so many `bytes` as its [`Pattern`](crate::calibration::Pattern) counts
    /// them. If callers give different bytes, the most count. Results are not affected.
    ///
    /// # Errors
    /// `InvalidInput`, unless the members are ranks of the job in rising order, and at least one.
    pub fn timed_as(&self, members: Arc<[usize]>, bytes: u64) -> Result<Worker> {
        let workers = self.shared.rules().workers();
        let is_in_job = members.last().is_some_and(|&last| last < workers);
        require(is_in_job && members.is_sorted_by(|one, next| one < next), || {
            format!("timed_as needs ranks below {workers} in rising order, and at least one")
        })?;
        Ok(self.clone().labelled(|labels| labels.timed_as = Some(TimedAs { members, bytes })))
    }

    /// Ends the trainer as returning `error` would, but while its calls are still open, so that the
    /// diagnosis shows them. Nothing that the trainer does afterwards has any effect.
    pub fn fail(&self, error: Error) {
        self.shared.for_trainer(self.restarts(), |rules, out| rules.on_return(Err(error), out));
    }

    /// [`broadcast`](Self::broadcast) without a copy: all members share the root's `cells`.
    ///
    /// # Errors
    /// As for `broadcast`.
    #[track_caller]
    pub fn broadcast_shared<E: Number>(
        &self,
        cells: Vec<E>,
        root: usize,
    ) -> Call<'static, ArcArray1<E>> {
        let signature = self.signature(Verb::Broadcast, Detail::Root(root), Form::Vector(E::DTYPE));
        let own = |()| match self.rank() == root {
            true => Contribution::Buffer(Data::from_vec(cells)),
            false => Contribution::Nothing,
        };
        self.meet(signature, check_rank(root, self.world_size()), own).then(shared)
    }

    /// [`reduce`](Self::reduce) to a `root`, or without one [`reduce_scatter`](Self::reduce_scatter), with
    /// no copy. A member that gets nothing gets an empty array.
    ///
    /// # Errors
    /// As for those.
    #[track_caller]
    pub fn reduce_shared<E: Number>(
        &self,
        cells: Vec<E>,
        op: Op,
        root: Option<usize>,
    ) -> Call<'static, ArcArray1<E>> {
        let form = Form::Cells(E::DTYPE, Shape::from_slice(&[cells.len()]));
        let signature = match root {
            Some(root) => self.signature(Verb::Reduce, Detail::OpAndRoot(op, root), form),
            None => self.signature(Verb::ReduceScatter, Detail::Op(op), form),
        };
        let checked = check_rank(signature.root(), self.world_size()).and(op.check(E::DTYPE));
        let ticket =
            self.meet(signature, checked, |()| Contribution::Buffer(Data::from_vec(cells)));
        match root {
            Some(root) if root != self.rank() => ticket.then(|()| Ok(Vec::new().into())),
            _ => ticket.then(shared),
        }
    }
}

fn shared<E: Number>(data: Data) -> Result<ArcArray1<E>> {
    let len = data.len();
    Ok(data.into_array(len))
}
