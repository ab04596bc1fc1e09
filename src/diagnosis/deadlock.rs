//! The wording of a run in which no worker can go on, or that has run out of time.

use std::sync::Arc;

use super::data::{CallInfo, RankStatus};
use super::words::{Listing, count, time};
use crate::error::{Error, ErrorKind};
use crate::protocol::{Detail, Signature, Site, Verb, WorldId, ranks};
use crate::settings::Nanos;

/// Where a worker stood when the run stopped.
#[derive(Debug)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) struct Status {
    pub activity: Activity,
    /// Its clock on each table that keeps clocks.
    pub clocks: Vec<(WorldId, Arc<str>, u64)>,
    /// The collectives that it has joined, in all worlds.
    pub collectives: u64,
    /// The number of messages that it has not received, and the sender and the `send` of the oldest.
    pub unreceived: Option<(usize, usize, Signature)>,
}

impl Status {
    pub fn public(&self) -> RankStatus {
        let unreceived = self.unreceived.as_ref();
        let awaited = self.awaited().iter().map(|(call, waits_for)| numbered(call, *waits_for));
        RankStatus {
            has_returned: matches!(self.activity, Activity::Returned | Activity::Draining(_)),
            awaited: awaited.collect(),
            collectives: self.collectives,
            unreceived: unreceived.map(|(_, from, send)| (*from, CallInfo::new(send, None))),
        }
    }

    fn awaited(&self) -> &[(Signature, WaitsFor)] {
        if let Activity::Waiting(calls) = &self.activity { calls } else { &[] }
    }
}

fn numbered(call: &Signature, waits_for: WaitsFor) -> CallInfo {
    match waits_for {
        WaitsFor::Meeting(number) if !matches!(call.verb, Verb::Group | Verb::Regroup) => {
            CallInfo::new(call, Some(number))
        }
        _ => CallInfo::new(call, None),
    }
}

#[derive(Debug)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum Activity {
    Waiting(Vec<(Signature, WaitsFor)>),
    /// It has crashed, and is not yet restarted.
    Down,
    /// It awaits a future that is not ours, after the call given.
    Outside(Option<(Verb, Site)>),
    /// It has returned, but adds to this table still wait for room in the window.
    Draining(Arc<str>),
    Returned,
}

/// What a call waits for, beyond what its signature says.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum WaitsFor {
    Other,
    /// The collective with this number.
    Meeting(u64),
    /// Every worker's clock to reach this.
    Clock(u64),
}

/// `statuses` is in rank order.
pub(crate) fn deadlock(at: Nanos, statuses: &[&Status]) -> Error {
    let fix = fix(statuses).map(|fix| format!("\n{fix}")).unwrap_or_default();
    let what = format!("deadlock at {}: no worker can go on", time(at));
    Error::new(ErrorKind::Deadlock, what + &whereabouts(statuses) + &fix)
}

pub(crate) fn time_limit(limit: Nanos, statuses: &[&Status]) -> Error {
    let what = match limit {
        Nanos::MAX => "simulated time has run out, after 584 years".to_owned(),
        _ => format!("the simulated time limit of {} is passed", time(limit)),
    };
    Error::new(ErrorKind::TimeLimit, what + &whereabouts(statuses))
}

fn whereabouts(statuses: &[&Status]) -> String {
    let mut listing = Listing::default();
    for (rank, status) in statuses.iter().enumerate() {
        let (verb, text) = match &status.activity {
            Activity::Waiting(calls) => {
                for (call, waits_for) in calls {
                    let text = numbered(call, *waits_for).to_string();
                    listing.add(rank, ["waits in", "wait in"], &call.brief(), text);
                }
                continue;
            }
            Activity::Outside(last) => {
                let after =
                    last.as_ref().map(|(verb, site)| format!(", after {} at {site}", verb.name()));
                let text = format!("something outside trainyard{}", after.unwrap_or_default());
                (["waits for", "wait for"], text)
            }
            Activity::Draining(table) => {
                (["has", "have"], format!("returned, with adds to table {table:?} still to send"))
            }
            Activity::Down => (["is", "are"], "down".to_owned()),
            Activity::Returned => continue,
        };
        listing.add(rank, verb, &text, text.clone());
    }
    for (rank, status) in statuses.iter().enumerate() {
        if let Activity::Returned = status.activity {
            let text = format!("returned, after {}", count(status.collectives, "collective"));
            listing.add(rank, ["has", "have"], "returned", text);
        }
    }
    listing.render()
}

fn fix(statuses: &[&Status]) -> Option<String> {
    if statuses.iter().any(|status| matches!(status.activity, Activity::Outside(_))) {
        let fix = "Real timers, sockets and threads are not simulated. The simulator gives a \
                    channel that a thread of the trainer's own feeds one second, so a run that \
                    needs more may pass or fail by chance. Use `sleep` to wait, and do outside \
                    work in `compute`.";
        return Some(fix.to_owned());
    }
    let waits = || statuses.iter().flat_map(|status| status.awaited());
    let on_clock = waits().filter_map(|(call, waits_for)| match (&call.detail, waits_for) {
        (Detail::Table(table), WaitsFor::Clock(needed)) => {
            Some((call.world.of_tables(), table, *needed))
        }
        _ => None,
    });
    if let Some((world, table, needed)) = on_clock.max_by_key(|wait| wait.2) {
        return behind(statuses, world, table, needed);
    }
    if waits().any(|(call, _)| call.verb == Verb::Send) {
        let fix = "With synchronous_sends, a send ends only when a receive has taken its message. \
                    Start the receive before you await the send, or have one side receive first.";
        return Some(fix.to_owned());
    }
    if waits().any(|(call, _)| call.verb == Verb::Group) {
        let fix = "Each rank in a group's list must call it, with the list in the same order.";
        return Some(fix.to_owned());
    }
    if waits().any(|(call, _)| call.verb.receives()) {
        let fix = "Every receive needs a send to its rank with the same tag, made before the \
                    sender waits itself.";
        let found = unreceived(statuses).map(|found| format!(" Here {found}."));
        return Some(fix.to_owned() + &found.unwrap_or_default());
    }
    waits().any(|(_, waits_for)| matches!(waits_for, WaitsFor::Meeting(_))).then(|| {
        "Every worker must make the same collectives in the same order: look for an early return, \
         or a branch or a loop count that depends on the rank."
            .to_owned()
    })
}

/// Names the workers with the lowest clock on `table`.
fn behind(statuses: &[&Status], world: WorldId, table: &str, needed: u64) -> Option<String> {
    let clock = |status: &&Status| {
        status.clocks.iter().find(|own| own.0 == world && &*own.1 == table).map(|own| own.2)
    };
    let lowest = statuses.iter().filter_map(clock).min().filter(|&lowest| lowest < needed)?;
    let slowest: Vec<_> =
        (0..statuses.len()).filter(|&rank| clock(&statuses[rank]) == Some(lowest)).collect();
    Some(format!(
        "Table {table:?} waits for {}, which made {} to it. A worker that is out of batches \
         must keep step with empty adds, or call `finish`.",
        ranks(&slowest),
        count(lowest, "add"),
    ))
}

/// Tells of the messages that have arrived and were not received, if there are any.
pub(crate) fn unreceived(statuses: &[&Status]) -> Option<String> {
    let inboxes = statuses.iter().map(|status| status.unreceived.as_ref()).enumerate();
    let inboxes = inboxes.filter_map(|(rank, inbox)| Some((rank, inbox?)));
    let (rank, (_, from, send)) = inboxes.clone().next()?;
    let Detail::To(_, tag) = send.detail else { unreachable!("a send has a tag") };
    let total: usize = inboxes.map(|(_, (count, ..))| count).sum();
    let which = if total == 1 { "was never received:" } else { "were never received, among them" };
    let oldest =
        format!("one to rank {rank} from rank {from} with tag {tag}, sent at {}", send.site);
    Some(format!("{} {which} {oldest}", count(total, "message")))
}
