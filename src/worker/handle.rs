//! The `Worker` handle: who the worker is, its time, and how its calls start.

use std::cell::RefCell;
use std::fmt;
use std::mem;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::call::{Call, Delay, Ticket};
use super::link::{Attendance, Request};
use super::state::{State, Wait};
use crate::error::{Error, panic_message};
use crate::payload::{Data, Form};
use crate::protocol::{Detail, Part, Signature, Site, Verb, World};
use crate::settings::{nanos, share};

/// One worker's handle on the cluster, given to its trainer. Cheap to clone.
///
/// A method that returns a [`Call`] talks to other workers or to a table. With a bad argument the
/// call returns [`InvalidInput`](crate::ErrorKind::InvalidInput): nothing is sent, and the worker
/// can go on. Anything else that goes wrong, such as a mismatch or a deadlock, ends the run.
#[derive(Clone)]
pub struct Worker {
    pub(super) state: Rc<RefCell<State>>,
    pub(super) world: World,
    rank: usize,
    /// The life of the trainer that it was given to. After a crash it does nothing.
    life: u32,
}

impl Worker {
    pub(super) fn new(state: &Rc<RefCell<State>>, world: World) -> Worker {
        let (rank, life) = (world.rank_of(state.borrow().rank()), state.borrow().life());
        Worker { state: Rc::clone(state), world, rank, life }
    }

    pub(super) fn within(&self, world: World) -> Worker {
        Worker::new(&self.state, world)
    }

    /// This worker's number, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of workers.
    pub fn world_size(&self) -> usize {
        self.world.size()
    }

    /// Whether there is more than one worker.
    pub fn is_distributed(&self) -> bool {
        self.world.size() > 1
    }

    /// The machine's host name; in the simulator, `sim-` and the rank.
    pub fn processor_name(&self) -> String {
        self.state.borrow().processor_name()
    }

    /// This worker's part of `0..len`. The first `len % world_size` ranks get one more.
    pub fn share(&self, len: usize) -> Range<usize> {
        share(len, self.world.size(), self.rank)
    }

    /// The time since the run began: simulated in the simulator, wall time elsewhere.
    pub fn now(&self) -> Duration {
        Duration::from_nanos(self.state.borrow().now())
    }

    /// Logs `message` as a `tracing` event of level `INFO`, with the rank and the time. Nothing
    /// shows unless the program has set a `tracing` subscriber.
    pub fn print(&self, message: impl fmt::Display) {
        let (rank, time) = (self.state.borrow().rank(), self.now());
        if self.life == self.state.borrow().life() {
            tracing::info!(target: "trainyard", parent: None, rank, ?time, "{message}");
        }
    }

    /// Adds a point to a series, for [`Run::series`](crate::Run::series). After a crash, a step
    /// that an earlier life recorded in this series is not recorded again.
    pub fn record(&self, series: &str, step: u64, value: impl Into<f64>) {
        let value = value.into();
        self.state.borrow_mut().record(self.life, series, step, value);
    }

    /// Declares that work took `cost`. Simulated time passes; the other engines only yield.
    #[track_caller]
    pub fn spend(&self, cost: Duration) -> Delay {
        self.wait(Verb::Spend, Wait::Work(nanos(cost), None)).delay(|| ())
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
        self.wait(Verb::Compute, Wait::Work(nanos(cost), Some(Box::new(job))))
            .delay(move || result.lock().take().expect("the work ends before its delay"))
    }

    /// Waits for `time`, on every engine. Noise and slowdowns do not apply.
    #[track_caller]
    pub fn sleep(&self, time: Duration) -> Delay {
        self.wait(Verb::Sleep, Wait::Sleep(nanos(time))).delay(|| ())
    }

    #[track_caller]
    fn wait(&self, verb: Verb, wait: Wait) -> Ticket {
        let signature = self.signature(verb, Detail::None, Form::Nothing);
        let id = self.state.borrow_mut().start_delay(self.life, signature, wait);
        Ticket::new(&self.state, self.life, id)
    }

    #[track_caller]
    pub(super) fn signature(&self, verb: Verb, detail: Detail, form: Form) -> Signature {
        Signature { verb, detail, form, site: Site::caller(), world: self.world.id() }
    }

    /// Starts a collective.
    pub(super) fn meet(&self, signature: Signature, part: impl FnOnce() -> Part) -> Ticket {
        self.start(signature, || Request::Meet(self.attendance(), part()))
    }

    /// Passes on the data of the call being made, after `check_finite` has seen it in this shape.
    pub(super) fn vetted(&self, data: Data, shape: &[usize]) -> Data {
        self.state.borrow_mut().check_finite(&data, || Form::Cells(data.dtype(), shape.into()));
        data
    }

    pub(super) fn attendance(&self) -> Attendance {
        Attendance { rank: self.rank, size: self.world.size() }
    }

    /// Starts a call. `request` runs only if the call is really sent, and may run the trainer's
    /// code.
    pub(super) fn start(&self, signature: Signature, request: impl FnOnce() -> Request) -> Ticket {
        let (id, is_sent) = self.state.borrow_mut().enter(self.life, signature);
        let ticket = Ticket::new(&self.state, self.life, id);
        if is_sent {
            // A call that the trainer's code makes in between ends before this one goes on.
            let outer = mem::replace(&mut self.state.borrow_mut().being_made, id);
            let request = request();
            self.state.borrow_mut().being_made = outer;
            self.state.borrow_mut().submit(id, request);
        }
        self.state.borrow_mut().leave(self.life);
        ticket
    }

    /// A call that has a bad argument.
    pub(super) fn refuse<'a, T>(&self, signature: Signature, error: Error) -> Call<'a, T> {
        self.start_refused(signature, error).then(|_| unreachable!("the reply is the refusal"))
    }

    pub(super) fn start_refused(&self, signature: Signature, error: Error) -> Ticket {
        let id = self.state.borrow_mut().refuse(self.life, signature, error);
        self.state.borrow_mut().leave(self.life);
        Ticket::new(&self.state, self.life, id)
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker")
            .field("rank", &self.rank)
            .field("world_size", &self.world.size())
            .finish()
    }
}
