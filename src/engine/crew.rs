//! The workers that share one thread, each polled when something has woken it.

use std::cell::RefCell;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use crate::protocol::Transport;
use crate::settings::Settings;
use crate::worker::{Mailbox, Summary, Trainer, WorkerTask};

/// What an engine's loop can do with its workers.
pub(super) trait Crew {
    /// Polls workers that were woken, in the order in which they were. Rings `waker` when some are.
    fn poll(&mut self, waker: &Waker);

    /// Whether no worker can be set going by anything outside the library.
    fn depends_on_others(&self) -> bool;
}

struct Tasks<'t, 'a, F> {
    tasks: &'t [RefCell<WorkerTask<'a>>],
    woken: FuturesUnordered<F>,
}

impl<F: Future> Crew for Tasks<'_, '_, F> {
    fn poll(&mut self, waker: &Waker) {
        let _ = self.woken.poll_next_unpin(&mut Context::from_waker(waker));
    }

    fn depends_on_others(&self) -> bool {
        self.tasks.iter().all(|task| task.borrow().depends_on_others())
    }
}

/// Starts the workers from `first_rank` on, on this thread, and stops them when `drive` returns.
pub(super) fn run(
    first_rank: usize,
    mailboxes: Vec<Mailbox>,
    settings: &Arc<Settings>,
    transport: Arc<dyn Transport>,
    trainer: Trainer<'_>,
    drive: impl FnOnce(&mut dyn Crew),
) -> Vec<Summary> {
    let start =
        |(rank, mailbox)| WorkerTask::new(rank, mailbox, settings, transport.clone(), trainer);
    let tasks: Vec<_> = (first_rank..).zip(mailboxes).map(start).map(RefCell::new).collect();
    // A task never ends: a worker that has returned still takes receipts and messages.
    let endless = tasks.iter().map(|task| {
        poll_fn(|context| {
            task.borrow_mut().poll(context);
            Poll::<()>::Pending
        })
    });
    drive(&mut Tasks { tasks: &tasks, woken: endless.collect() });
    tasks.into_iter().map(|task| task.into_inner().finish()).collect()
}
