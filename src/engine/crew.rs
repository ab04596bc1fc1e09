//! The workers that share one thread, each polled when something has woken it.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Wake, Waker};

use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::protocol::Transport;
use crate::settings::Settings;
use crate::worker::{Mailbox, Summary, Trainer, WorkerTask};

/// A task never ends: a worker that has returned still takes receipts and messages.
pub(super) struct Crew<'a> {
    tasks: Vec<(Arc<Member>, WorkerTask<'a>)>,
    roll: Arc<Roll>,
    /// The list of the last turn, kept for its memory.
    turn: Woken,
}

/// Places in the crew, in the order in which they were woken.
type Woken = SmallVec<[u32; 8]>;

/// On a cache line of its own, so that waking a worker from another thread moves only that.
#[repr(align(64))]
struct Roll {
    woken: Mutex<Woken>,
    engine: Waker,
}

/// A task's waker.
struct Member {
    place: u32,
    is_woken: AtomicBool,
    roll: Arc<Roll>,
}

impl Wake for Member {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.is_woken.swap(true, Ordering::AcqRel) {
            let mut woken = self.roll.woken.lock();
            woken.push(self.place);
            if woken.len() == 1 {
                drop(woken);
                self.roll.engine.wake_by_ref();
            }
        }
    }
}

impl<'a> Crew<'a> {
    /// Starts the workers from `first_rank` on. `engine` is woken whenever there is one to poll.
    pub fn new(
        first_rank: usize,
        mailboxes: Vec<Mailbox>,
        settings: &Arc<Settings>,
        transport: &Arc<dyn Transport>,
        trainer: Trainer<'a>,
        engine: Waker,
    ) -> Self {
        let roll = Arc::new(Roll { woken: Mutex::default(), engine });
        let start = |(place, mailbox)| {
            let member = Arc::new(Member { place, is_woken: false.into(), roll: roll.clone() });
            member.wake_by_ref();
            let (rank, waker) = (first_rank + place as usize, Waker::from(member.clone()));
            (member, WorkerTask::new(rank, mailbox, settings, transport.clone(), trainer, waker))
        };
        Crew { tasks: (0..).zip(mailboxes).map(start).collect(), roll, turn: Woken::new() }
    }

    /// Polls the workers that were woken, in the order in which they were. Says whether any was.
    pub fn poll(&mut self) -> bool {
        self.turn.clear();
        mem::swap(&mut self.turn, &mut self.roll.woken.lock());
        let mut places = self.turn.iter().map(|&place| place as usize).peekable();
        places.peek().inspect(|&&first| self.tasks[first].1.warm());
        while let Some(place) = places.next() {
            places.peek().inspect(|&&next| self.tasks[next].1.warm());
            let (member, task) = &mut self.tasks[place];
            member.is_woken.swap(false, Ordering::AcqRel);
            task.poll();
        }
        !self.turn.is_empty()
    }

    /// Whether no worker can be set going by anything outside the library.
    pub fn depends_on_others(&self) -> bool {
        self.tasks.iter().all(|(_, task)| task.depends_on_others())
    }

    pub fn may_be_woken_from_outside(&self) -> bool {
        self.tasks.iter().any(|(_, task)| task.may_be_woken_from_outside())
    }

    pub fn finish(self) -> Vec<Summary> {
        self.tasks.into_iter().map(|(_, task)| task.finish()).collect()
    }
}
