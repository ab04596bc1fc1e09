//! Shares links between the transfers that cross them at once. Times are in nanoseconds.
//!
//! A flow has so much work, and while it runs it puts a load on each of its links. It runs at
//! 1/max(1, the greatest total load on any of its links).
//!
//! Planning every neighbour anew whenever a flow starts or ends would take quadratic time. So each
//! link has a *band* that its load is known to lie in, and the bands tell which of a flow's links
//! can be its busiest. Flows for which those are the same links form a *cohort*. They all run at
//! one speed, so the cohort has one clock of work done, and a new speed changes only that clock.
//! Flows are sorted into cohorts again when a load leaves its band, for which it has to double or
//! to halve.
//!
//! When everybody sends to everybody, each flow is a cohort of its own. So a link with many cohorts
//! tells them of a new load only once that has drifted far enough, which bounds the mean number of
//! cohorts that a start or an end touches.

use std::collections::BTreeSet;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use slab::Slab;
use smallvec::SmallVec;

/// The number of levels for which the traffic is added up.
pub(super) const LEVELS: usize = 3;

/// The load of a full link. Loads are whole numbers, so that a sum does not depend on its order.
const FULL: u64 = 1 << 36;

/// A link with up to this many cohorts is shared exactly. On one with more, the load that they go
/// by may be off by one part in this many.
const PRECISION: u64 = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct LinkId(pub(super) u32);

/// Ids rise in the order in which the flows were added.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct FlowId(u64);

type CohortId = usize;

#[derive(Clone, Copy, Debug)]
pub(crate) struct LinkLoad {
    pub(super) link: LinkId,
    /// The level whose traffic this counts towards, if any.
    pub(super) level: Option<u8>,
    /// The share of the link that the flow takes at full speed, from 0 to 1.
    pub(super) share: f64,
}

/// Time must not move past [`next_end`](Self::next_end), which is to be asked after every change.
#[derive(Default)]
pub(crate) struct Flows {
    added: u64,
    flows: FxHashMap<FlowId, Flow>,
    /// The links that carry a flow.
    links: FxHashMap<LinkId, SharedLink>,
    cohorts: Slab<Cohort>,
    cohort_of: FxHashMap<Arc<[LinkId]>, CohortId>,
    /// When the first flow of each cohort ends.
    ends: BTreeSet<(u64, CohortId)>,
    /// What has changed since the ends were planned.
    changed_links: Vec<LinkId>,
    unsorted_flows: Vec<FlowId>,
    changed_cohorts: Vec<CohortId>,
    /// The sum of the cohorts' `carried`.
    carried: [u64; LEVELS],
}

struct Flow {
    loads: Vec<LinkLoad>,
    /// The factor on its speed and on its loads. At 0 it is on no link and in no cohort.
    pace: f64,
    /// The work that it had left when it was last outside a cohort.
    work: f64,
    /// Its cohort, and the reading of that cohort's clock at which it ends.
    seat: Option<(CohortId, f64)>,
}

#[derive(Default)]
struct SharedLink {
    load: u64,
    /// The load that its cohorts go by, which the band holds.
    told: u64,
    /// The band is `low..=high`.
    low: u64,
    high: u64,
    running: usize,
    /// Its running flows. Those that have ended or stand still are cleared out only now and then,
    /// and one that has gone on again meanwhile is here twice.
    flows: SmallVec<[FlowId; 2]>,
    cohorts: BTreeSet<CohortId>,
    has_changed: bool,
}

#[derive(Default)]
struct Cohort {
    /// The links that can be its flows' busiest.
    links: Arc<[LinkId]>,
    /// The work that a flow would have done from the cohort's making until the time `since`.
    clock: f64,
    since: u64,
    /// The greatest load that its links have told it, or a full one if that is more.
    load: u64,
    /// Its flows are ordered by the bits of the clock's reading at their ends, which sort as the readings do.
    flows: BTreeSet<(u64, FlowId)>,
    end: Option<u64>,
    /// Its flows' loads on each level at full speed, and at the speed that they have.
    loads: [u64; LEVELS],
    carried: [u64; LEVELS],
    has_changed: bool,
}

impl Flow {
    fn weight(&self, load: &LinkLoad) -> u64 {
        (load.share * self.pace * FULL as f64) as u64
    }

    fn level_weights(&self) -> impl Iterator<Item = (usize, u64)> {
        self.loads.iter().filter_map(|load| Some((usize::from(load.level?), self.weight(load))))
    }
}

impl Cohort {
    fn slowdown(&self) -> f64 {
        self.load as f64 / FULL as f64
    }

    fn wind(&mut self, now: u64) {
        if now > self.since {
            self.clock += (now - self.since) as f64 / self.slowdown();
            self.since = now;
        }
    }

    /// When the clock reads `reading`.
    fn time_of(&self, reading: u64) -> u64 {
        let left = (f64::from_bits(reading) - self.clock) * self.slowdown();
        self.since.saturating_add(left.round() as u64)
    }
}

/// Lists a link or a cohort among those that have `changed`, unless it is there already.
fn note_change<Id>(is_listed: &mut bool, id: Id, changed: &mut Vec<Id>) {
    if !std::mem::replace(is_listed, true) {
        changed.push(id);
    }
}

impl Flows {
    /// Adds a flow that stands still until it is given a pace. `loads` has each link at most once.
    pub fn add(&mut self, work: u64, loads: Vec<LinkLoad>) -> FlowId {
        self.added += 1;
        let flow = Flow { loads, pace: 0.0, work: work as f64, seat: None };
        self.flows.insert(FlowId(self.added), flow);
        FlowId(self.added)
    }

    /// From now on the flow moves at `pace` times its rate, from 0 to 1, and loads its links that
    /// much less.
    pub fn set_pace(&mut self, now: u64, id: FlowId, pace: f64) {
        self.unseat(now, id);
        let flow = self.flows.get_mut(&id).expect("the flow has not ended");
        let old = std::mem::replace(&mut flow.pace, pace);
        for load in &flow.loads {
            let link = self.links.entry(load.link).or_default();
            link.load -= (load.share * old * FULL as f64) as u64;
            link.load += flow.weight(load);
            link.running = link.running + usize::from(pace > 0.0) - usize::from(old > 0.0);
            if old == 0.0 && pace > 0.0 {
                link.flows.push(id);
            }
            note_change(&mut link.has_changed, load.link, &mut self.changed_links);
        }
        if pace > 0.0 {
            self.unsorted_flows.push(id);
        }
    }

    /// When the next flow ends, if nothing changes until then.
    pub fn next_end(&mut self, now: u64) -> Option<u64> {
        self.replan(now);
        self.ends.first().map(|end| end.0)
    }

    /// Removes the flows that end now, and gives them in the order in which they were added.
    pub fn take_ended(&mut self, now: u64) -> Vec<FlowId> {
        let mut ended = Vec::new();
        for (_, cohort) in self.ends.iter().take_while(|end| end.0 <= now) {
            let cohort = &self.cohorts[*cohort];
            let due = cohort.flows.iter().take_while(|flow| cohort.time_of(flow.0) <= now);
            ended.extend(due.map(|flow| flow.1));
        }
        ended.sort_unstable();
        for &id in &ended {
            self.remove(now, id);
        }
        ended
    }

    pub fn remove(&mut self, now: u64, id: FlowId) {
        self.set_pace(now, id, 0.0);
        self.flows.remove(&id);
    }

    /// How many links' worth of traffic each level carries, as of the last `next_end`.
    pub fn carried(&self) -> [f64; LEVELS] {
        self.carried.map(|load| load as f64 / FULL as f64)
    }

    fn replan(&mut self, now: u64) {
        let mut changed_links = std::mem::take(&mut self.changed_links);
        for id in &changed_links {
            let link = self.links.get_mut(id).expect("links are dropped only below");
            link.has_changed = false;
            if link.flows.len() > 2 * link.running + 1 {
                link.flows.retain(|id| self.flows.get(id).is_some_and(|flow| flow.pace > 0.0));
                link.flows.sort_unstable();
                link.flows.dedup();
            }
            let is_near = link.load.abs_diff(link.told) <= link.told / PRECISION;
            if is_near && link.cohorts.len() as u64 > PRECISION {
                continue;
            }
            let old = std::mem::replace(&mut link.told, link.load);
            if link.high == 0 || !(link.low..=link.high).contains(&link.load) {
                // A link that is not overloaded slows nobody, so its band ends at a full load.
                link.low = if link.load > 2 * FULL { link.load / 2 } else { 0 };
                link.high = if link.load > FULL { link.load.saturating_mul(2) } else { FULL };
                self.unsorted_flows.extend(&link.flows);
            }
            for id in &link.cohorts {
                let cohort = &mut self.cohorts[*id];
                let is_busiest = link.told > cohort.load || old == cohort.load;
                if is_busiest {
                    note_change(&mut cohort.has_changed, *id, &mut self.changed_cohorts);
                }
            }
        }
        let mut unsorted = std::mem::take(&mut self.unsorted_flows);
        unsorted.sort_unstable();
        unsorted.dedup();
        for flow in unsorted {
            self.seat(now, flow);
        }
        while let Some(cohort) = self.changed_cohorts.pop() {
            self.plan_end(now, cohort);
        }
        for id in changed_links.drain(..) {
            if self.links[&id].running == 0 {
                self.links.remove(&id);
            }
        }
        self.changed_links = changed_links;
    }

    /// Puts a running flow into the cohort that the bands now give it.
    fn seat(&mut self, now: u64, id: FlowId) {
        let Some(flow) = self.flows.get(&id).filter(|flow| flow.pace > 0.0) else { return };
        let links = || flow.loads.iter().map(|load| (load.link, &self.links[&load.link]));
        let floor = links().map(|link| link.1.low).fold(FULL, u64::max);
        let busiest: SmallVec<[_; 8]> =
            links().filter(|link| link.1.high > floor).map(|link| link.0).collect();
        let known = self.cohort_of.get(&busiest[..]).copied();
        if known.is_some() && known == flow.seat.map(|seat| seat.0) {
            return;
        }
        self.unseat(now, id);
        let cohort_id = known.unwrap_or_else(|| self.make_cohort(now, busiest[..].into()));
        let flow = self.flows.get_mut(&id).expect("it was found above");
        let cohort = &mut self.cohorts[cohort_id];
        cohort.wind(now);
        let reading = cohort.clock + flow.work / flow.pace;
        flow.seat = Some((cohort_id, reading));
        cohort.flows.insert((reading.to_bits(), id));
        for (level, weight) in flow.level_weights() {
            cohort.loads[level] += weight;
        }
        note_change(&mut cohort.has_changed, cohort_id, &mut self.changed_cohorts);
    }

    fn make_cohort(&mut self, now: u64, links: Arc<[LinkId]>) -> CohortId {
        let id = self.cohorts.vacant_key();
        for link in links.iter() {
            self.links.get_mut(link).expect("a flow is on it").cohorts.insert(id);
        }
        self.cohort_of.insert(links.clone(), id);
        self.cohorts.insert(Cohort { links, since: now, load: FULL, ..Cohort::default() })
    }

    /// Takes a flow out of its cohort, if it is in one, and notes the work that it has left.
    fn unseat(&mut self, now: u64, id: FlowId) {
        let flow = self.flows.get_mut(&id).expect("the flow has not ended");
        let Some((cohort_id, reading)) = flow.seat.take() else { return };
        let cohort = &mut self.cohorts[cohort_id];
        cohort.wind(now);
        flow.work = (reading - cohort.clock).max(0.0) * flow.pace;
        cohort.flows.remove(&(reading.to_bits(), id));
        for (level, weight) in flow.level_weights() {
            cohort.loads[level] -= weight;
        }
        note_change(&mut cohort.has_changed, cohort_id, &mut self.changed_cohorts);
    }

    /// Gives a cohort its new speed and end, or drops it if it has no flows.
    fn plan_end(&mut self, now: u64, id: CohortId) {
        let cohort = &mut self.cohorts[id];
        cohort.has_changed = false;
        cohort.wind(now);
        cohort.load = cohort.links.iter().map(|link| self.links[link].told).fold(FULL, u64::max);
        for level in 0..LEVELS {
            self.carried[level] -= cohort.carried[level];
            cohort.carried[level] = (cohort.loads[level] as f64 / cohort.slowdown()) as u64;
            self.carried[level] += cohort.carried[level];
        }
        let end = cohort.flows.first().map(|first| cohort.time_of(first.0));
        let old_end = std::mem::replace(&mut cohort.end, end);
        if old_end != end {
            if let Some(old) = old_end {
                self.ends.remove(&(old, id));
            }
            self.ends.extend(end.map(|end| (end, id)));
        }
        if end.is_none() {
            for link in cohort.links.iter() {
                self.links.get_mut(link).expect("links outlive cohorts").cohorts.remove(&id);
            }
            self.cohort_of.remove(&cohort.links);
            self.cohorts.remove(id);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use rand::{RngExt, SeedableRng};

    use super::*;

    struct Planned {
        work: u64,
        loads: Vec<(u32, f64)>,
        /// Times, in rising order, and the pace from then on. The last pace is above 0.
        paces: Vec<(u64, f64)>,
    }

    fn changes(jobs: &[Planned]) -> std::collections::VecDeque<(u64, usize, f64)> {
        let of = |(index, job): (usize, &Planned)| {
            job.paces.iter().map(|&(time, pace)| (time, index, pace)).collect::<Vec<_>>()
        };
        let mut changes: Vec<_> = jobs.iter().enumerate().flat_map(of).collect();
        changes.sort_by_key(|change| change.0);
        changes.into()
    }

    fn solve(jobs: &[Planned]) -> Vec<u64> {
        let mut flows = Flows::default();
        for job in jobs {
            let load = |&(link, share)| LinkLoad { link: LinkId(link), level: Some(0), share };
            flows.add(job.work, job.loads.iter().map(load).collect());
        }
        let mut changes = changes(jobs);
        let mut ends = vec![0; jobs.len()];
        let mut now = 0;
        while let Some(next) =
            flows.next_end(now).into_iter().chain(changes.front().map(|change| change.0)).min()
        {
            now = next;
            for id in flows.take_ended(now) {
                ends[id.0 as usize - 1] = now;
            }
            while let Some((_, job, pace)) = changes.pop_front_if(|change| change.0 == now) {
                if ends[job] == 0 {
                    flows.set_pace(now, FlowId(job as u64 + 1), pace);
                }
            }
        }
        assert!(flows.flows.is_empty() && flows.links.is_empty() && flows.cohorts.is_empty());
        assert_eq!(flows.carried(), [0.0; LEVELS]);
        ends
    }

    /// Works out every speed from nothing at every event.
    fn solve_naively(jobs: &[Planned]) -> Vec<f64> {
        let mut left: Vec<_> = jobs.iter().map(|job| job.work as f64).collect();
        let mut paces = vec![0.0; jobs.len()];
        let mut ends = vec![0.0; jobs.len()];
        let mut changes = changes(jobs);
        let mut now = 0.0;
        while ends.contains(&0.0) {
            let running: Vec<_> = (0..jobs.len()).filter(|&job| ends[job] == 0.0).collect();
            let mut totals = [0.0; 32];
            for &job in &running {
                for load in &jobs[job].loads {
                    totals[load.0 as usize] += load.1 * paces[job];
                }
            }
            let speed = |job: usize| {
                let totals = jobs[job].loads.iter().map(|load| totals[load.0 as usize]);
                paces[job] / totals.fold(1.0, f64::max)
            };
            let change = changes.front().map_or(f64::INFINITY, |change| change.0 as f64 - now);
            let step = running.iter().map(|&job| left[job] / speed(job)).fold(change, f64::min);
            now += step;
            for job in running {
                left[job] -= step * speed(job);
                if left[job] < 1e-3 {
                    ends[job] = now;
                }
            }
            if step == change {
                let (_, job, pace) = changes.pop_front().unwrap();
                paces[job] = pace;
            }
        }
        ends
    }

    #[test]
    fn equal_flows_on_one_link_end_together() {
        let job =
            |own| Planned { work: 1000, loads: vec![(0, 1.0), (own, 0.5)], paces: vec![(5, 1.0)] };
        assert_eq!(solve(&Vec::from_iter((1..=8).map(job))), [8005; 8]);
    }

    #[test]
    fn a_flow_that_stands_still_holds_up_nobody() {
        let job = |paces| Planned { work: 1000, loads: vec![(0, 1.0)], paces };
        let jobs = [job(vec![(0, 1.0), (200, 0.0), (5000, 0.5)]), job(vec![(0, 1.0)])];
        assert_eq!(solve(&jobs), [5000 + 2 * 900, 200 + 900]);
    }

    #[test]
    fn random_flows_end_when_a_naive_solver_says() {
        compare_with_naive(0..300, 1..PRECISION + 1, 1e-6);
    }

    #[test]
    fn so_do_crowds_of_flows_to_within_the_precision() {
        compare_with_naive(0..6, 300..600, 1.0 / PRECISION as f64);
    }

    fn compare_with_naive(seeds: Range<u64>, counts: Range<u64>, tolerance: f64) {
        for seed in seeds {
            let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(seed);
            let count = random.random_range(counts.clone());
            let links = random.random_range(1..32);
            let job = |_| {
                // Low links are drawn more often, so that the loads differ widely.
                let link =
                    |_| random.random_range(0..links) * random.random_range(0..=links) / links;
                let used: BTreeSet<u32> = (0..3).map(link).collect();
                let loads =
                    used.iter().map(|&link| (link, random.random_range(0.01..=1.0))).collect();
                let start = random.random_range(0..2_000_000_000);
                let mut paces = vec![(start, 1.0)];
                if random.random_bool(0.3) {
                    paces.extend([(start + 200_000_000, 0.0), (start + 900_000_000, 0.25)]);
                }
                Planned { work: random.random_range(1_000_000..1_000_000_000), loads, paces }
            };
            let jobs: Vec<_> = (0..count).map(job).collect();
            for (end, expected) in solve(&jobs).into_iter().zip(solve_naively(&jobs)) {
                assert!(
                    (end as f64 / expected - 1.0).abs() < tolerance,
                    "seed {seed}: {end}, {expected}"
                );
            }
        }
    }
}
