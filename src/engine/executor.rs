//! The workers that share one thread, each polled when something has woken it.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use super::task::{Trainer, Unstarted, WorkerTask, new_workers};
use super::wake::{ActivityCount, ReadyQueue, Woken};
use crate::api::{SharedWorker, WorkerThread};
use crate::kernels::vector::prefetch_whole;
use crate::observe::Journal;
use crate::protocol::{Host, Membership, WorkerId, World};
use crate::settings::Settings;
use crate::worker::{Relaunch, Survivor, WorkerReport, WorkerRules};

/// With fewer workers, all their memory stays in the cache.
const PREFETCH_FROM: usize = 256;

/// A task never ends: a worker whose trainer has returned still takes receipts and messages.
pub(super) struct Executor<'a> {
    tasks: Vec<WorkerTask<'a>>,
    pub queue: Arc<ReadyQueue>,
    /// The workers being polled, kept between polls for its memory.
    woken: Woken,
}

/// The workers of one thread, before it has started them.
pub(super) struct Assignment {
    pub first_rank: usize,
    pub workers: Vec<Unstarted>,
    pub queue: Arc<ReadyQueue>,
    /// One for each worker, or none in the job's first attempt.
    pub survivors: Vec<(Survivor, Relaunch)>,
}

impl Assignment {
    pub fn new(ranks: Range<usize>, activity: &Arc<ActivityCount>) -> Assignment {
        let queue = Arc::new(ReadyQueue::new(activity));
        let workers = new_workers(ranks.len(), &queue);
        Assignment { first_rank: ranks.start, workers, queue, survivors: Vec::new() }
    }
}

impl<'a> Executor<'a> {
    pub fn new(
        Assignment { first_rank, workers, queue, survivors }: Assignment,
        settings: &Arc<Settings>,
        host: Rc<dyn Host>,
        journal: Option<&Journal>,
        trainer: Trainer<'a>,
    ) -> Self {
        let times_each_call = settings.keeps_timeline() || settings.has_crashes();
        let (stop_flag, outbox) = (host.stop_flag().clone(), Default::default());
        let thread = Rc::new(WorkerThread { host, stop_flag, outbox, times_each_call });
        let mut survivors = survivors.into_iter();
        let start = |(rank, unstarted)| {
            let id = WorkerId::new(rank);
            let worker = SharedWorker::new(id, &thread, |out| match survivors.next() {
                Some(survivor) => WorkerRules::relaunched(id, settings, survivor, out),
                None => WorkerRules::new(id, settings, journal.cloned(), out),
            });
            let member = Membership::new(World::whole(settings.workers), rank);
            WorkerTask::new(unstarted, worker, member, trainer)
        };
        let tasks = (first_rank..).zip(workers).map(start).collect();
        Executor { tasks, queue, woken: Woken::new() }
    }

    /// Polls the workers that were woken, in the order in which they were.
    pub fn poll(&mut self) {
        self.queue.take(&mut self.woken);
        for (position, &place) in self.woken.iter().enumerate() {
            if self.tasks.len() >= PREFETCH_FROM {
                let task = |ahead: usize| {
                    self.woken.get(position + ahead).map(|&place| &self.tasks[place as usize])
                };
                if let Some(next) = task(1) {
                    next.prefetch();
                }
                if let Some(after_next) = task(2) {
                    prefetch_whole(after_next);
                }
            }
            self.tasks[place as usize].poll();
        }
    }

    /// Whether no worker can be set going by anything outside the library.
    pub fn depends_on_others(&self) -> bool {
        self.tasks.iter().all(WorkerTask::depends_on_others)
    }

    pub fn may_be_woken_from_outside(&self) -> bool {
        self.tasks.iter().any(WorkerTask::may_be_woken_from_outside)
    }

    pub fn finish(self, restarts: bool) -> Vec<WorkerReport> {
        self.tasks.into_iter().map(|task| task.finish(restarts)).collect()
    }
}
