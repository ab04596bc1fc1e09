//! When each message, collective, timer, cost and incarnation comes to its end.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::hostility::Hostility;
use super::queue::{EventQueue, JobEnd, Replies, SimEvent};
use super::random::{Random, Stream};
use super::transport::Transport;
use crate::engine::timer_queue::{TimerKey, TimerQueue};
use crate::protocol::{
    Address, Caller, Envelope, Pattern, Reply, Route, Timer, ToWorker, Traffic, WorkerId,
};
use crate::settings::{Fault, Nanos, Settings, nanos};

/// It serves all attempts of a job, so that its draws go on.
pub(super) struct Schedule {
    /// Those of the first attempt.
    settings: Arc<Settings>,
    pub queue: EventQueue,
    pub transport: Transport,
    timers: FxHashMap<Timer, TimerKey>,
    /// Crashes come only if time gets there for another reason, and then before all else.
    crashes: TimerQueue<SimEvent>,
    /// The collectives whose data is moving, by number, if a loss could abort them.
    moving: BTreeMap<u64, (Pattern, Replies)>,
    collectives: u64,
    /// By place.
    processors: Vec<Processor>,
    noise: Random,
    crash_draws: Random,
    /// Under random crashes, the mean time until one worker's next.
    mean_uptime: Option<f64>,
}

#[derive(Clone, Default)]
struct Processor {
    slowdown: f64,
    free_at: Nanos,
    /// The ends of the costs that it has yet to pay. They are kept only in a run with crashes.
    ends: VecDeque<TimerKey>,
    next_crash: Option<TimerKey>,
}

impl Schedule {
    pub fn new(settings: &Arc<Settings>) -> Schedule {
        let mut processors =
            vec![Processor { slowdown: 1.0, ..Processor::default() }; settings.workers];
        for &(rank, slowdown) in &settings.stragglers {
            processors[rank].slowdown = slowdown;
        }
        let transport = Transport::new(settings);
        // Each worker fails on its own, at its share of the whole job's rate.
        let stretch = transport.hostility.as_ref().map_or(1.0, Hostility::stretch);
        let own_uptime = |time| nanos(time) as f64 * settings.workers as f64 * stretch;
        Schedule {
            settings: settings.clone(),
            queue: EventQueue::default(),
            transport,
            timers: FxHashMap::default(),
            crashes: TimerQueue::default(),
            moving: BTreeMap::new(),
            collectives: 0,
            processors,
            noise: Random::new(settings.seed, Stream::Noise),
            crash_draws: Random::new(settings.seed, Stream::Crashes),
            mean_uptime: settings.time_between_crashes.map(own_uptime),
        }
    }

    /// Drops all that an earlier attempt had under way. Returns the time.
    pub fn begin_attempt(&mut self, places: Vec<usize>) -> Nanos {
        let now = self.queue.now;
        (self.queue, self.crashes) = (EventQueue::starting_at(now), TimerQueue::default());
        self.timers.clear();
        self.transport.begin_attempt(places, now);
        for processor in &mut self.processors {
            *processor = Processor { slowdown: processor.slowdown, ..Processor::default() };
        }
        now
    }

    pub fn take_faults(&mut self) -> Vec<Fault> {
        self.transport.hostility.take().map_or_else(Vec::new, Hostility::into_faults)
    }

    /// Moves to the time of the next event, if there is one.
    pub fn advance(&mut self) -> Option<Nanos> {
        let (before, queue) = (self.queue.now, &mut self.queue);
        let next =
            queue.later.next_time().into_iter().chain(self.transport.next_time(before)).min()?;
        queue.now = next.min(self.crashes.next_time().unwrap_or(Nanos::MAX));
        while let Some(event) = self.crashes.pop_due(queue.now) {
            queue.due.push_back(event);
        }
        self.transport.advance(before, queue);
        while let Some(event) = queue.later.pop_due(queue.now) {
            queue.due.push_back(event);
        }
        Some(queue.now)
    }

    pub fn has_later_event(&self) -> bool {
        self.queue.later.next_time().is_some() || !self.transport.is_idle()
    }

    #[inline]
    pub fn send(&mut self, from: Address, envelope: Envelope, route: Route) {
        let packed = self.queue.pack(envelope);
        self.transport.send(from, packed, route, &mut self.queue);
    }

    pub fn conclude(&mut self, traffic: Traffic, replies: Replies, between: Option<&[usize]>) {
        let members = match between {
            Some(ranks) => ranks.iter().map(|&rank| WorkerId::new(rank)).collect(),
            None => replies.iter().map(|reply| reply.0).collect(),
        };
        let end = if self.settings.regroups() {
            self.collectives += 1;
            self.moving.insert(self.collectives, (traffic.pattern, replies));
            SimEvent::Moved(self.collectives)
        } else {
            SimEvent::Conclusion(replies)
        };
        self.transport.conclude(traffic, members, end, &mut self.queue);
    }

    pub fn on_moved(&mut self, collective: u64) {
        if let Some((_, replies)) = self.moving.remove(&collective) {
            self.transport.plan(self.queue.now, SimEvent::Conclusion(replies), &mut self.queue);
        }
    }

    /// The collectives of a `lost` worker end now. One that moves data fails for all members. One that
    /// moves none, such as a checkpoint, has happened, and no longer waits to tell that worker.
    pub fn abort(&mut self, lost: WorkerId) {
        let holds =
            |_: &u64, (_, replies): &mut (_, Replies)| replies.iter().any(|reply| reply.0 == lost);
        for (number, (pattern, replies)) in Vec::from_iter(self.moving.extract_if(.., holds)) {
            self.transport.abort(number, replies.iter().map(|reply| reply.0), self.queue.now);
            for (worker, mut message) in replies {
                if let ToWorker::Reply { reply, bytes, .. } = &mut message
                    && pattern != Pattern::Meeting
                {
                    (*reply, *bytes) = (Reply::Lost(lost, None), 0);
                }
                self.send(Address::Coordinator, Envelope::Worker(worker, message), Route::Control);
            }
        }
    }

    /// A timer for this very instant fires only after all else that the instant holds.
    pub fn set_timer(&mut self, timer: Timer, at: Nanos) {
        self.timers
            .insert(timer, self.queue.later.add(at.max(self.queue.now), SimEvent::Timer(timer)));
    }

    pub fn cancel_timer(&mut self, timer: Timer) {
        if let Some(key) = self.timers.remove(&timer) {
            self.queue.later.cancel(key);
        }
    }

    /// Plans the end of an incarnation that began `at` that time: the `planned` one or a random one.
    pub fn plan_crash(
        &mut self,
        worker: WorkerId,
        incarnation: u32,
        at: Nanos,
        planned: Option<Nanos>,
    ) {
        let mut uptime =
            self.mean_uptime.map(|mean| (mean * self.crash_draws.exponential()).ceil());
        if let Some(hostility) = &mut self.transport.hostility {
            uptime = uptime.and_then(|drawn| hostility.uptime(worker, incarnation, drawn));
        }
        let random = uptime.map(|uptime| at.saturating_add(uptime as Nanos));
        let first = planned.into_iter().chain(random).min();
        let crash = SimEvent::Crash { worker, incarnation, is_planned: first == planned };
        let processor = &mut self.processors[self.transport.place(worker)];
        processor.next_crash = first.map(|time| self.crashes.add(time, crash));
    }

    /// The worker has crashed.
    pub fn halt(&mut self, worker: WorkerId) {
        let (place, now) = (self.transport.place(worker), self.queue.now);
        let processor = &mut self.processors[place];
        processor.free_at = now;
        for end in processor.ends.drain(..) {
            self.queue.later.cancel(end);
        }
        if let Some(crash) = processor.next_crash.take() {
            self.crashes.cancel(crash);
        }
        // A cut that the watchdog has acted on has had its effect, with or without traffic.
        if let Some(began) =
            self.settings.failure_timeout.and_then(|timeout| now.checked_sub(timeout))
        {
            let outages = &mut self.transport.outages;
            outages.meet(&outages.cuts_of(place, began));
        }
    }

    pub fn work(&mut self, caller: Caller, cost: Nanos, job: Option<JobEnd>) {
        let (place, now) = (self.transport.place(caller.worker), self.queue.now);
        let processor = &mut self.processors[place];
        let noise = self.noise.factor(self.settings.noise.as_ref());
        let slowed = |hostility: f64| match processor.slowdown * hostility * noise {
            1.0 => cost,
            factor => (cost as f64 * factor).round() as Nanos,
        };
        let cost = match &mut self.transport.hostility {
            Some(hostility) => hostility.cost((caller, place), slowed),
            None => slowed(1.0),
        };
        processor.free_at = processor.free_at.max(now).saturating_add(cost);
        while processor.ends.pop_front_if(|end| end.time <= now).is_some() {}
        let key = self.queue.plan(processor.free_at, SimEvent::Worked(caller, job));
        processor.ends.extend(key.filter(|_| self.settings.has_crashes()));
    }
}
