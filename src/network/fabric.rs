//! The transfers that are under way on a network of nodes or sites. Times are in nanoseconds.
//!
//! A transfer first waits, loading nothing. Then it is a flow that shares its links with others. A
//! message whose flow has ended is still held back until the earlier ones from the same sender to
//! the same receiver have arrived.

use std::collections::{BTreeSet, VecDeque};

use rustc_hash::FxHashMap;

use super::flows::{FlowId, Flows};
use super::topology::{Cost, Topology};
use super::usage::{LinkUsage, UsageLog};

/// `T` is what a transfer delivers. Time must not move past [`next_time`](Self::next_time).
pub(crate) struct Fabric<T> {
    flows: Flows,
    transfers: FxHashMap<FlowId, Underway<T>>,
    /// When each waiting transfer becomes a flow.
    starts: BTreeSet<(u64, FlowId)>,
    /// The messages from one endpoint to another that have not arrived, oldest first.
    queues: FxHashMap<(usize, usize), VecDeque<FlowId>>,
    log: Option<UsageLog>,
}

struct Underway<T> {
    /// A message's sender and receiver; `None` for a collective.
    pair: Option<(usize, usize)>,
    stage: FlowStage,
    delivery: T,
}

#[derive(Clone, Copy, PartialEq)]
enum FlowStage {
    /// It holds the pace that it is to flow at.
    Waiting(f64),
    Flowing,
    Ended,
}

impl<T> Fabric<T> {
    pub fn new(logs_usage: bool) -> Self {
        Fabric {
            flows: Flows::default(),
            transfers: FxHashMap::default(),
            starts: BTreeSet::new(),
            queues: FxHashMap::default(),
            log: logs_usage.then(UsageLog::new),
        }
    }

    /// Starts a transfer, and gives its delivery back if it arrives in this very instant. After
    /// its wait it flows at `pace` times its rate; at 0 it stands still, even if it has no work.
    pub fn begin(&mut self, now: u64, cost: Cost, pace: f64, delivery: T) -> Option<T> {
        // Rounding the whole, and not each part, gives a lone transfer the formula's time.
        let whole = (cost.wait + cost.work).round() as u64;
        let work = cost.work.round() as u64;
        let pair = cost.pair;
        if whole == 0 && pace > 0.0 && pair.is_none_or(|pair| !self.queues.contains_key(&pair)) {
            return Some(delivery);
        }
        let id = self.flows.add(work, if work > 0 { cost.loads } else { Vec::new() });
        self.starts.insert((now.saturating_add(whole.saturating_sub(work)), id));
        self.transfers.insert(id, Underway { pair, stage: FlowStage::Waiting(pace), delivery });
        if let Some(pair) = pair {
            self.queues.entry(pair).or_default().push_back(id);
        }
        None
    }

    /// Gives every transfer the pace, from 0 to 1, that `pace_of` has for its delivery.
    pub fn set_paces(&mut self, now: u64, mut pace_of: impl FnMut(&T) -> f64) {
        let mut transfers = Vec::from_iter(&mut self.transfers);
        transfers.sort_unstable_by_key(|transfer| transfer.0);
        for (&id, transfer) in transfers {
            match &mut transfer.stage {
                FlowStage::Waiting(pace) => *pace = pace_of(&transfer.delivery),
                FlowStage::Flowing => self.flows.set_pace(now, id, pace_of(&transfer.delivery)),
                FlowStage::Ended => {}
            }
        }
    }

    /// Drops the collectives whose delivery is one of these.
    pub fn cancel(&mut self, now: u64, is_one: impl Fn(&T) -> bool) {
        let mut cancelled =
            Vec::from_iter(self.transfers.extract_if(|_, transfer| is_one(&transfer.delivery)));
        cancelled.sort_unstable_by_key(|transfer| transfer.0);
        for (id, _) in cancelled {
            self.starts.retain(|start| start.1 != id);
            self.flows.remove(now, id);
        }
    }

    /// Drops all transfers.
    pub fn clear(&mut self, now: u64) {
        *self = Fabric { log: self.log.take(), ..Fabric::new(false) };
        self.next_time(now);
    }

    pub fn is_idle(&self) -> bool {
        self.transfers.is_empty()
    }

    /// When a flow next starts or ends. `now` is the time of the last change.
    pub fn next_time(&mut self, now: u64) -> Option<u64> {
        let end = self.flows.next_end(now);
        if let Some(log) = &mut self.log {
            log.note(now, self.flows.carried());
        }
        end.into_iter().chain(self.starts.first().map(|start| start.0)).min()
    }

    /// Ends and starts the flows that are due now, and hands over what arrives.
    pub fn advance(&mut self, now: u64, mut arrive: impl FnMut(T)) {
        while self.next_time(now).is_some_and(|time| time <= now) {
            for id in self.flows.take_ended(now) {
                self.end(id, &mut arrive);
            }
            while let Some(&(_, id)) = self.starts.first().filter(|start| start.0 <= now) {
                self.starts.pop_first();
                if let FlowStage::Waiting(pace) = self.enter(id, FlowStage::Flowing) {
                    self.flows.set_pace(now, id, pace);
                }
            }
        }
    }

    /// Gives the stage that the transfer leaves.
    fn enter(&mut self, id: FlowId, stage: FlowStage) -> FlowStage {
        let transfer = self.transfers.get_mut(&id).expect("every flow is a transfer");
        std::mem::replace(&mut transfer.stage, stage)
    }

    fn end(&mut self, id: FlowId, arrive: &mut impl FnMut(T)) {
        self.enter(id, FlowStage::Ended);
        let Some(pair) = self.transfers[&id].pair else {
            return arrive(self.transfers.remove(&id).expect("it was found above").delivery);
        };
        let queue = self.queues.get_mut(&pair).expect("a message is in its pair's queue");
        while let Some(id) = queue.pop_front_if(|id| self.transfers[id].stage == FlowStage::Ended) {
            arrive(self.transfers.remove(&id).expect("it was found above").delivery);
        }
        if queue.is_empty() {
            self.queues.remove(&pair);
        }
    }

    /// The usage is empty unless it was logged.
    pub fn usage(&self, topology: &Topology) -> Vec<LinkUsage> {
        self.log.as_ref().map_or_else(Vec::new, |log| log.usage(topology.levels()))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::network::{AllreduceAlgorithm, Link, Network};

    /// The arrivals from `now` up to `until`, with their times.
    fn run(fabric: &mut Fabric<char>, mut now: u64, until: u64) -> Vec<(char, u64)> {
        let mut arrivals = Vec::new();
        while let Some(next) = fabric.next_time(now).filter(|&next| next <= until) {
            now = next;
            fabric.advance(now, |name| arrivals.push((name, now)));
        }
        arrivals
    }

    #[test]
    fn a_paused_transfer_frees_its_links_and_holds_back_only_its_own_pair() {
        // Between the two nodes, a byte takes a nanosecond after a wait of 10.
        let link = |rate| Link::new(Duration::from_nanos(10), rate);
        let network = Network::nodes(2, link(f64::INFINITY), link(1e9));
        let mut topology = Topology::new(&network, 4, AllreduceAlgorithm::Best);
        let mut fabric = Fabric::new(false);
        fabric.begin(0, topology.message(0, 2, 1000), 1.0, 'a');
        fabric.begin(0, topology.message(1, 3, 1000), 1.0, 'b');
        assert_eq!(run(&mut fabric, 0, 210), []);
        fabric.begin(210, topology.message(0, 2, 0), 1.0, 'c');
        fabric.begin(210, topology.message(2, 0, 0), 1.0, 'd');
        fabric.set_paces(210, |name| if "ad".contains(*name) { 0.0 } else { 1.0 });
        assert_eq!(run(&mut fabric, 210, u64::MAX), [('b', 210 + 900)]);
        fabric.set_paces(5000, |_| 0.5);
        let end = 5000 + 2 * 900;
        assert_eq!(run(&mut fabric, 5000, u64::MAX), [('d', 5000), ('a', end), ('c', end)]);
        assert!(fabric.is_idle());
    }
}
