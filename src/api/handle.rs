//! The `Worker` handle: who the worker is, its time, and how its calls start.

use std::fmt;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::call::{Call, Delay, Ticket};
use super::shared::SharedWorker;
use crate::error::{Error, panic_message};
use crate::payload::Form;
use crate::protocol::{
    CallId, Contribution, Detail, Labels, Membership, NamedWorld, Operation, Signature, Site, Verb,
};
use crate::settings::{nanos, share};

/// One worker's handle on the cluster, given to its trainer. Cheap to clone.
///
/// A method that returns a [`Call`] talks to other workers or to a table. With a bad argument the
/// call returns [`InvalidInput`](crate::ErrorKind::InvalidInput): nothing is sent, and the worker
/// can go on. It can also go on after `WorkerLost`, `Overflow`, and a `Limit` that refuses the call.
/// Anything else that goes wrong, such as a mismatch or a deadlock, ends the run.
#[derive(Clone)]
pub struct Worker {
    pub(super) shared: Rc<SharedWorker>,
    pub(super) member: Arc<Membership>,
    /// The incarnation of the trainer that it was given to. After a crash it does nothing.
    incarnation: u32,
    pub(super) labels: Option<Arc<Labels>>,
    /// In place of the line of each call.
    pub(super) site: Option<Site>,
}

impl Worker {
    pub(crate) fn new(
        shared: &Rc<SharedWorker>,
        member: Arc<Membership>,
        incarnation: u32,
    ) -> Worker {
        Worker { shared: Rc::clone(shared), member, incarnation, labels: None, site: None }
    }

    /// The same worker in the world that a call through this handle has made.
    pub(super) fn within(self, member: Arc<Membership>) -> Worker {
        let name = self.labels.and_then(|labels| labels.name.clone());
        let world = Some(NamedWorld { name, world: member.world.clone() });
        let labels = Some(Arc::new(Labels { world, ..Labels::default() }));
        Worker { member, labels, site: None, ..self }
    }

    /// This worker's number, from 0.
    pub fn rank(&self) -> usize {
        self.member.rank
    }

    /// This worker's rank in the whole run, in any world.
    pub fn id(&self) -> usize {
        self.shared.id.index()
    }

    /// The number of workers.
    pub fn world_size(&self) -> usize {
        self.member.world.size()
    }

    /// Whether there is more than one worker.
    pub fn is_distributed(&self) -> bool {
        self.member.world.size() > 1
    }

    /// How often this worker has been started again. When the whole job restarts, that is the same for all.
    pub fn restarts(&self) -> u32 {
        self.incarnation
    }

    /// The machine's host name; in the simulator, `sim-` and the rank.
    pub fn processor_name(&self) -> String {
        self.shared.thread.host.processor_name(self.shared.id)
    }

    /// This worker's part of `0..len`. The first `len % world_size` ranks get one more.
    pub fn share(&self, len: usize) -> Range<usize> {
        share(len, self.member.world.size(), self.member.rank)
    }

    /// The time since the run began: simulated in the simulator, wall time elsewhere.
    pub fn now(&self) -> Duration {
        Duration::from_nanos(self.shared.now())
    }

    /// Logs `message` as a `tracing` event of level `INFO`, with the rank and the time. Nothing
    /// shows unless the program has set a `tracing` subscriber.
    pub fn print(&self, message: impl fmt::Display) {
        let (rank, time) = (self.shared.id.index(), self.now());
        if self.incarnation == self.shared.rules().incarnation() {
            tracing::info!(target: "trainyard", parent: None, rank, ?time, "{message}");
        }
    }

    /// Adds a point to a series, for [`Run::series`](crate::Run::series). After a crash, a step
    /// that an earlier life recorded in this series is not recorded again; a job that restarts
    /// forgets what came after its checkpoint.
    pub fn record(&self, series: &str, step: u64, value: impl Into<f64>) {
        let value = value.into();
        self.shared.record(self.incarnation, series, step, value);
    }

    /// Declares that work took `cost`. Simulated time passes; the other engines only yield.
    #[track_caller]
    pub fn spend(&self, cost: Duration) -> Delay {
        self.start_delay(Verb::Spend, Operation::Work { cost: nanos(cost), job: None }).delay(|| ())
    }

    /// [`spend`](Self::spend), with the work itself run on a thread pool.
    ///
    /// `work` cannot borrow: share data through an `Arc`, or do the work inline and `spend`.
    /// A panic in it ends the run, and a replay after a crash runs it again.
    /// All runs share the pool, which has a thread per core, so `work` must not wait for another
    /// worker's `compute`. It may start a run of its own.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// let run = trainyard::Cluster::simulated(2).run(async |w| {
    ///     let rows = w.share(10);
    ///     Ok(w.compute(Duration::from_secs(60), move || rows.sum::<usize>()).await)
    /// })?;
    /// assert_eq!((run.outputs(), run.elapsed().as_secs()), (&[10, 35][..], 60));
    /// # trainyard::Result::<()>::Ok(())
    /// ```
    #[track_caller]
    pub fn compute<R: Send + 'static>(
        &self,
        cost: Duration,
        work: impl FnOnce() -> R + Send + 'static,
    ) -> Delay<R> {
        let result = Arc::new(Mutex::new(None));
        let place = Arc::clone(&result);
        let job = move || {
            // If the trainer has dropped the `Delay`, the result is dropped here, and may panic
            // too.
            let work = move || drop(place.lock().replace(work()));
            catch_unwind(AssertUnwindSafe(work))
                .err()
                .map(|panic| panic_message(&*panic).to_owned())
        };
        let work = Operation::Work { cost: nanos(cost), job: Some(Box::new(job)) };
        let finish = move || result.lock().take().expect("the work ends before its delay");
        self.start_delay(Verb::Compute, work).delay(finish)
    }

    /// Waits for `time`, on every engine. Noise and slowdowns do not apply.
    #[track_caller]
    pub fn sleep(&self, time: Duration) -> Delay {
        self.start_delay(Verb::Sleep, Operation::Sleep(nanos(time))).delay(|| ())
    }

    #[track_caller]
    fn start_delay(&self, verb: Verb, delay: Operation<'_>) -> Ticket {
        self.start(self.signature(verb, Detail::None, Form::Nothing), || delay)
    }

    #[track_caller]
    #[inline]
    pub(super) fn signature(&self, verb: Verb, detail: Detail, form: Form) -> Signature {
        let site = self.site.clone().unwrap_or(Site::caller());
        let (world, labels) = (self.member.world.id, self.labels.clone());
        Signature { verb, detail, form, site, world, variable: None, labels }
    }

    /// The signature of a call that works on `buffer` in place.
    #[track_caller]
    #[inline]
    pub(super) fn signature_on<B: ?Sized>(
        &self,
        buffer: &B,
        verb: Verb,
        detail: Detail,
        form: Form,
    ) -> Signature {
        let variable = self.shared.place_in_trainer(std::ptr::from_ref(buffer).addr());
        Signature { variable, ..self.signature(verb, detail, form) }
    }

    /// Starts a collective. `part` runs only if the call is really sent.
    #[inline]
    pub(super) fn meet(&self, signature: Signature, part: impl FnOnce() -> Contribution) -> Ticket {
        self.start(signature, || Operation::Collective(&self.member, part()))
    }

    /// Starts a call or a delay. `operation` runs only if it is really carried out, as a replayed
    /// call is not. It runs within the worker's rules, and so must not run the trainer's code.
    #[inline]
    pub(super) fn start<'a>(
        &self,
        signature: Signature,
        operation: impl FnOnce() -> Operation<'a>,
    ) -> Ticket {
        let mut operation = Some(operation);
        let mut once = || operation.take().expect("a call is carried out once")();
        self.ticket(self.shared.start(self.incarnation, signature, &mut once))
    }

    /// A call that has a bad argument.
    pub(super) fn refuse<'a, T>(&self, signature: Signature, error: Error) -> Call<'a, T> {
        self.start_refused(signature, error).refused()
    }

    pub(super) fn start_refused(&self, signature: Signature, error: Error) -> Ticket {
        self.ticket(self.shared.refuse(self.incarnation, signature, error))
    }

    #[inline]
    pub(super) fn ticket(&self, call: CallId) -> Ticket {
        Ticket::new(&self.shared, self.incarnation, call)
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker")
            .field("rank", &self.member.rank)
            .field("world_size", &self.member.world.size())
            .finish()
    }
}
