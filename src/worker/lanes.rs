//! The order in which a worker's requests leave it.
//!
//! Requests to one table, or messages to one worker, go down a *lane* in order, and the lane's window
//! bounds the writes that have left and not yet taken effect. A *fence*, which is a barrier or a
//! checkpoint, is held back until the worker's earlier writes have arrived.

use std::collections::VecDeque;

use rustc_hash::FxHashSet;
use smallvec::SmallVec;

use super::call_table::{Progress, Write};
use super::calls::Context;
use crate::protocol::{CallId, Effect, Outbox, Receipt, Reply, Wait, WorkerId};

const WINDOW_ITEMS: usize = 1024;
const WINDOW_BYTES: usize = 64 << 20;

#[derive(Default)]
pub(super) struct Lanes {
    lanes: SmallVec<[Lane; 1]>,
    pub fences: Fences,
}

#[derive(Default)]
struct Lane {
    /// A write that does not fit the window, and all that came after it.
    waiting: VecDeque<(LaneItem, Vec<Effect>)>,
    window_items: usize,
    window_bytes: usize,
}

#[derive(Clone, Copy, Default)]
struct LaneItem {
    /// The room that it takes in the window, if it takes any.
    size: Option<usize>,
    /// The call that ends as soon as it has left.
    ends: Option<CallId>,
}

impl Lane {
    /// A write that is larger than the window passes alone.
    fn has_room(&self, request: LaneItem) -> bool {
        request.size.is_none_or(|size| {
            self.window_items == 0
                || (self.window_items < WINDOW_ITEMS && self.window_bytes + size <= WINDOW_BYTES)
        })
    }

    fn on_leaving(&mut self, request: LaneItem, cx: &mut Context<'_>) {
        if let Some(size) = request.size {
            self.window_items += 1;
            self.window_bytes += size;
        }
        if let Some(call) = request.ends {
            cx.reply(call, Reply::Done);
        }
    }

    /// The request's envelopes are in the outbox from `first` on. They stay there if they may leave.
    #[inline]
    fn pass(&mut self, request: LaneItem, first: usize, cx: &mut Context<'_>) {
        if self.waiting.is_empty() && self.has_room(request) {
            self.on_leaving(request, cx);
        } else {
            self.waiting.push_back((request, cx.out.drain(first..).collect()));
        }
    }

    fn free(&mut self, size: usize, cx: &mut Context<'_>) {
        self.window_items -= 1;
        self.window_bytes -= size;
        while self.waiting.front().is_some_and(|(next, _)| self.has_room(*next)) {
            let (request, envelopes) = self.waiting.pop_front().expect("there is a front");
            cx.out.extend(envelopes);
            self.on_leaving(request, cx);
        }
    }
}

impl Lanes {
    pub fn add_lane(&mut self) -> usize {
        self.lanes.push(Lane::default());
        self.lanes.len() - 1
    }

    /// Sends, in their turn, the envelopes that `fill` lists. Each is answered with receipts.
    #[inline]
    pub fn write(
        &mut self,
        call: CallId,
        write: Write,
        cx: &mut Context<'_>,
        fill: impl FnOnce(&mut Outbox),
    ) {
        let first = cx.out.len();
        fill(cx.out);
        let targets = (cx.out.len() - first) as u32;
        if targets == 0 {
            return cx.reply(call, Reply::Done);
        }
        let epoch = self.fences.on_write();
        let write = Write { epoch, unarrived: targets, unapplied: targets, ..write };
        cx.expect(call, Progress::Write(write));
        let ends = (write.wait == Wait::UntilSent).then_some(call);
        self.lanes[write.lane].pass(LaneItem { size: write.size, ends }, first, cx);
    }

    /// Sends, in their turn, the envelopes that `fill` lists. They take no room in the window.
    #[inline]
    pub fn send(&mut self, lane: usize, cx: &mut Context<'_>, fill: impl FnOnce(&mut Outbox)) {
        let first = cx.out.len();
        fill(cx.out);
        self.lanes[lane].pass(LaneItem::default(), first, cx);
    }

    pub fn on_receipt(&mut self, call: CallId, receipt: Receipt, cx: &mut Context<'_>) {
        let Some(Progress::Write(write)) = cx.calls.table.progress(call) else {
            return cx.assert_forgotten(call);
        };
        write.unarrived -= u32::from(receipt != Receipt::Applied);
        write.unapplied -= u32::from(receipt != Receipt::Arrived);
        let Write { lane, size, epoch, wait, unarrived, unapplied, .. } = *write;
        debug_assert!(unarrived <= unapplied, "a write arrives before it takes effect");
        if unapplied == 0 {
            cx.calls.table.complete(call);
            if wait == Wait::UntilApplied {
                cx.reply(call, Reply::Done);
            }
            if let Some(size) = size {
                self.lanes[lane].free(size, cx);
            }
        }
        if unarrived == 0 && receipt != Receipt::Applied {
            self.fences.on_arrival(epoch, cx.out);
        }
    }

    /// The writes that wait for room in the lane, each with its call if that ends on leaving.
    pub fn waiting(&self, lane: usize) -> impl Iterator<Item = Option<CallId>> {
        let requests = self.lanes[lane].waiting.iter().map(|(request, _)| request);
        requests.filter(|request| request.size.is_some()).map(|request| request.ends)
    }

    /// Gives up all writes in the lane to a `lost` worker. The calls that have no reply yet fail.
    pub fn abandon(&mut self, lane: usize, lost: WorkerId, cx: &mut Context<'_>) {
        let unsent = FxHashSet::from_iter(self.waiting(lane).flatten());
        self.lanes[lane] = Lane::default();
        let writes = cx.calls.table.select(|progress| match progress {
            Progress::Write(write) if write.lane == lane => Some(*write),
            _ => None,
        });
        for (call, Write { wait, unarrived, epoch, .. }) in writes {
            cx.calls.table.complete(call);
            if wait == Wait::UntilApplied || unsent.contains(&call) {
                cx.reply(call, Reply::Lost(lost, None));
            }
            if unarrived > 0 {
                self.fences.on_arrival(epoch, cx.out);
            }
        }
    }

    /// Nothing that has not left ever will, and no receipt is expected.
    pub fn clear(&mut self) {
        self.lanes.fill_with(Lane::default);
        self.fences = Fences::default();
    }

    /// Whether every write in the lane has taken effect.
    pub fn is_idle(&self, lane: usize) -> bool {
        self.lanes[lane].window_items == 0
    }

    pub fn is_blocked(&self, lane: usize) -> bool {
        !self.lanes[lane].waiting.is_empty()
    }
}

#[derive(Default)]
pub(super) struct Fences {
    held: VecDeque<Fence>,
    /// How many fences were held and have left.
    released: u64,
    /// The writes made since the last held fence that have not arrived.
    unarrived: usize,
}

struct Fence {
    /// The writes made between the previous held fence and this one that have not arrived.
    unarrived: usize,
    /// The fence, and the other collectives that were made after it and must not overtake it.
    joins: Vec<Effect>,
}

impl Fences {
    /// Counts a new write. Returns its epoch, for `on_arrival`.
    pub fn on_write(&mut self) -> u64 {
        self.unarrived += 1;
        self.released + self.held.len() as u64
    }

    pub fn on_arrival(&mut self, epoch: u64, out: &mut Outbox) {
        match self.held.get_mut((epoch - self.released) as usize) {
            Some(fence) => fence.unarrived -= 1,
            None => self.unarrived -= 1,
        }
        while let Some(fence) = self.held.pop_front_if(|fence| fence.unarrived == 0) {
            self.released += 1;
            out.extend(fence.joins);
        }
    }

    /// Sends `join` to the coordinator, now or when its turn has come.
    #[inline]
    pub fn send(&mut self, join: Effect, is_fence: bool, out: &mut Outbox) {
        if self.unarrived > 0 && is_fence {
            let unarrived = std::mem::take(&mut self.unarrived);
            self.held.push_back(Fence { unarrived, joins: vec![join] });
        } else if let Some(last) = self.held.back_mut() {
            last.joins.push(join);
        } else {
            out.push(join);
        }
    }

    pub fn have_all_arrived(&self) -> bool {
        self.unarrived == 0 && self.held.is_empty()
    }
}
