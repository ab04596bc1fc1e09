//! The `Worker` handle: who the worker is, its time, and how its calls are qualified and start.

use std::fmt;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::call::{Delay, Ticket};
use super::shared::SharedWorker;
use crate::error::{Error, Result, panic_message};
use crate::payload::Form;
use crate::protocol::{
    CallId, Contribution, Detail, Labels, Membership, NamedWorld, Operation, Signature, Site, Verb,
};
use crate::settings::{nanos, share};

/// One worker's handle on the cluster, given to its trainer. Cheap to clone.
///
/// A method that returns a [`Call`](crate::Call) talks to other workers or to a table. With a bad argument the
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
        if self.incarnation == self.shared.rules().incarnation {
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
            let panic = catch_unwind(AssertUnwindSafe(work)).err()?;
            Some(panic_message(&*panic).to_owned())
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

    /// Starts a collective, or refuses it as `InvalidInput` if `checked` says why. `part` runs only if the
    /// call is really sent.
    #[inline]
    pub(super) fn meet<T>(
        &self,
        signature: Signature,
        checked: Result<T, String>,
        part: impl FnOnce(T) -> Contribution,
    ) -> Ticket {
        let join = |arguments| Operation::Collective(&self.member, part(arguments));
        self.start_if(signature, checked.map_err(Error::invalid), join)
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

    /// `start`, unless the arguments have failed their check. Then the call is refused.
    #[inline]
    pub(super) fn start_if<'a, T>(
        &self,
        signature: Signature,
        checked: Result<T>,
        operation: impl FnOnce(T) -> Operation<'a>,
    ) -> Ticket {
        match checked {
            Ok(arguments) => self.start(signature, || operation(arguments)),
            Err(error) => self.ticket(self.shared.refuse(self.incarnation, signature, error)),
        }
    }

    #[inline]
    pub(super) fn ticket(&self, call: CallId) -> Ticket {
        Ticket::new(&self.shared, self.incarnation, call)
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut worker = f.debug_struct("Worker");
        worker.field("rank", &self.rank()).field("world_size", &self.world_size()).finish()
    }
}

/// Each of these gives a cheap handle on the same worker and world, whose calls are qualified. They
/// combine. A world that is made through such a handle starts unqualified.
impl Worker {
    /// Members of a collective must give the same name, or all give none; otherwise the run ends
    /// with a `Mismatch`. Diagnoses, spans and traces show the name, and a world that is made
    /// through this handle is known by it.
    ///
    /// ```
    /// use trainyard::{Cluster, Op};
    ///
    /// let swapped = Cluster::simulated(2).run(async |w| {
    ///     for layer in [w.rank(), 1 - w.rank()] {
    ///         w.named(&format!("layer {layer}")).allreduce(&mut [0.5; 100], Op::Mean).await?;
    ///     }
    ///     Ok(())
    /// });
    /// assert!(swapped.unwrap_err().to_string().contains(r#"rank 1  calls allreduce "layer 1""#));
    /// ```
    #[must_use = "it only qualifies the calls that are made through it"]
    pub fn named(&self, name: &str) -> Worker {
        self.clone().labelled(|labels| labels.name = Some(name.into()))
    }

    /// Payloads count as `factor` times their size, scalars too, in simulated time and in the byte
    /// statistics. This takes the place of [`payload_scale`](crate::Cluster::payload_scale) and of an
    /// earlier `scaled`, also for tables that are opened through the handle.
    ///
    /// Members of a collective must agree on it, or the run ends with a `Mismatch`. With a factor
    /// that is negative or not finite, each call is `InvalidInput`.
    ///
    /// ```
    /// use trainyard::{Cluster, Op};
    ///
    /// // This stands for 2 GB, and allocates nothing.
    /// let run = Cluster::simulated(2).run(async |w| w.scaled(2e9).allreduce(&mut 0u8, Op::Sum).await)?;
    /// assert_eq!(run.elapsed().as_millis(), 1600);
    /// # trainyard::Result::<()>::Ok(())
    /// ```
    #[must_use = "it only qualifies the calls that are made through it"]
    pub fn scaled(&self, factor: f64) -> Worker {
        self.clone().labelled(|labels| labels.scale = Some(factor))
    }

    /// The handle that a table keeps. The name and the place were those of its `open` alone.
    pub(super) fn for_table(mut self) -> Worker {
        self.site = None;
        if self.labels.is_some() { self.labelled(|labels| labels.name = None) } else { self }
    }

    pub(super) fn labelled(mut self, change: impl FnOnce(&mut Labels)) -> Worker {
        change(Arc::make_mut(self.labels.get_or_insert_default()));
        self
    }
}
