//! The memory of one simulated GPU. `_rank/gpu/allocator.py` decides what happens when it runs out.

mod cache;
mod ledger;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;

use self::cache::{Cache, rounded};
use self::ledger::{Holder, Ledger, Point};

/// One of the statistics of `torch.cuda.memory_stats`.
#[derive(Clone, Copy, Default, IntoPyObject)]
struct Statistic {
    current: u64,
    peak: u64,
    allocated: u64,
    freed: u64,
}

impl Statistic {
    fn set(&mut self, value: u64) {
        self.allocated = self.allocated.saturating_add(value.saturating_sub(self.current));
        self.freed = self.freed.saturating_add(self.current.saturating_sub(value));
        self.current = value;
        self.peak = self.peak.max(value);
    }

    fn add(&mut self, change: u64) {
        self.set(self.current + change);
    }

    fn subtract(&mut self, change: u64) {
        self.set(self.current - change);
    }
}

#[derive(Clone, Copy, Default, IntoPyObject)]
struct Statistics {
    allocation: Statistic,
    allocated_bytes: Statistic,
    requested_bytes: Statistic,
    /// It also has the blocks that are freed, and that another stream still uses.
    active_bytes: Statistic,
    reserved_bytes: Statistic,
}

impl Statistics {
    fn each(&mut self) -> [&mut Statistic; 5] {
        let Self { allocation, allocated_bytes, requested_bytes, active_bytes, reserved_bytes } =
            self;
        [allocation, allocated_bytes, requested_bytes, active_bytes, reserved_bytes]
    }
}

#[derive(Default)]
struct Books {
    cache: Cache,
    ledger: Ledger,
    statistics: Statistics,
    most_allocated: u64,
    most_reserved: u64,
}

/// Nothing makes a Python object while it holds the lock, as a collection could then drop a block.
#[derive(Clone, Default)]
struct Shared(Arc<Mutex<Books>>);

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Books> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[pyclass(frozen)]
pub struct CachingAllocator(Shared);

#[pymethods]
impl CachingAllocator {
    #[new]
    fn new() -> Self {
        CachingAllocator(Shared::default())
    }

    fn limit(&self, allocated: u64, reserved: u64) {
        let mut books = self.0.lock();
        books.most_allocated = allocated;
        books.most_reserved = reserved;
    }

    fn configure(&self, is_expandable: bool, largest_split: Option<u64>) {
        let cache = &mut self.0.lock().cache;
        cache.is_expandable = is_expandable;
        cache.largest_split = largest_split;
    }

    fn take(
        &self,
        requested: u64,
        stream: i64,
        kind: Py<PyAny>,
        origin: Py<PyAny>,
        clock: f64,
    ) -> Option<Block> {
        let Books { cache, ledger, statistics, most_allocated, most_reserved } =
            &mut *self.0.lock();
        let room = most_allocated.saturating_sub(statistics.allocated_bytes.current);
        if requested > room || rounded(requested) > room {
            return None;
        }
        let (address, size) = cache.take(requested, stream, *most_reserved)?;
        statistics.allocation.add(1);
        statistics.allocated_bytes.add(size);
        statistics.requested_bytes.add(requested);
        statistics.active_bytes.add(size);
        statistics.reserved_bytes.set(cache.reserved);
        let point = (clock, statistics.allocated_bytes.current, cache.reserved);
        let number = ledger.add(Holder { size, kind, origin }, point);
        Some(Block { books: self.0.clone(), address, size, requested, number, stream })
    }

    fn release(&self, kept: Vec<i64>) {
        let Books { cache, statistics, .. } = &mut *self.0.lock();
        cache.release(&kept);
        statistics.reserved_bytes.set(cache.reserved);
    }

    fn statistics(&self) -> Statistics {
        self.0.lock().statistics
    }

    fn reset_peaks(&self) {
        for statistic in self.0.lock().statistics.each() {
            statistic.peak = statistic.current;
        }
    }

    fn reset_totals(&self) {
        for statistic in self.0.lock().statistics.each() {
            statistic.allocated = 0;
            statistic.freed = 0;
        }
    }

    fn peaks(&self) -> (u64, u64) {
        let ledger = &self.0.lock().ledger;
        (ledger.most_allocated, ledger.most_reserved)
    }

    fn holders(&self, py: Python<'_>, at_peak: bool) -> Vec<(u64, Py<PyAny>, Py<PyAny>)> {
        let ledger = &self.0.lock().ledger;
        let holders = if at_peak { ledger.at_peak() } else { ledger.now() };
        let copy =
            |holder: &Holder| (holder.size, holder.kind.clone_ref(py), holder.origin.clone_ref(py));
        holders.into_iter().map(copy).collect()
    }

    fn take_curve(&self) -> Vec<Point> {
        self.0.lock().ledger.take_curve()
    }
}

/// It goes back to the cache when it is dropped.
#[pyclass(frozen)]
pub struct Block {
    books: Shared,
    address: u64,
    size: u64,
    requested: u64,
    number: u64,
    #[pyo3(get)]
    stream: i64,
}

#[pymethods]
impl Block {
    fn label(&self, kind: Py<PyAny>) {
        if let Some(holder) = self.books.lock().ledger.holder(self.number) {
            holder.kind = kind;
        }
    }

    fn retire(&self) {
        let Books { ledger, statistics, .. } = &mut *self.books.lock();
        if ledger.holder(self.number).is_some() {
            ledger.remove(self.number);
            statistics.allocation.subtract(1);
            statistics.allocated_bytes.subtract(self.size);
        }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.retire();
        let Books { cache, statistics, .. } = &mut *self.books.lock();
        cache.give_back(self.address);
        statistics.active_bytes.subtract(self.size);
        statistics.requested_bytes.subtract(self.requested);
    }
}
