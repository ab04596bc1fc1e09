//! What holds a GPU's memory, now and at its peak. Keeping a copy at each new peak would take
//! quadratic time while a model is built.

use std::collections::BTreeMap;

use pyo3::prelude::*;

/// A curve with more points than this has its neighbours joined.
const MOST_POINTS: usize = 1024;

/// A place on a clock, and the bytes that are allocated and reserved there.
pub type Point = (f64, u64, u64);

pub struct Holder {
    pub size: u64,
    /// Python's words for what it is, and for where it was made.
    pub kind: Py<PyAny>,
    pub origin: Py<PyAny>,
}

#[derive(Default)]
pub struct Ledger {
    pub most_allocated: u64,
    pub most_reserved: u64,
    /// By their numbers, which rise.
    live: BTreeMap<u64, Holder>,
    count: u64,
    /// The number of the holder that made the peak.
    peak: u64,
    /// Those that were there at the peak.
    freed_since_peak: Vec<Holder>,
    curve: Vec<Point>,
    /// How many allocations each point of the curve stands for, less one, and the last one so far.
    stride: u64,
    in_last_point: u64,
}

impl Ledger {
    /// Gives the holder's number.
    pub fn add(&mut self, holder: Holder, point: Point) -> u64 {
        let (_, allocated, reserved) = point;
        self.count += 1;
        self.live.insert(self.count, holder);
        self.most_reserved = self.most_reserved.max(reserved);
        if allocated > self.most_allocated {
            self.most_allocated = allocated;
            self.peak = self.count;
            self.freed_since_peak.clear();
        }
        self.draw(point);
        self.count
    }

    pub fn remove(&mut self, number: u64) {
        if let Some(holder) = self.live.remove(&number).filter(|_| number <= self.peak) {
            self.freed_since_peak.push(holder);
        }
    }

    pub fn holder(&mut self, number: u64) -> Option<&mut Holder> {
        self.live.get_mut(&number)
    }

    pub fn now(&self) -> Vec<&Holder> {
        self.live.values().collect()
    }

    pub fn at_peak(&self) -> Vec<&Holder> {
        let live = self.live.range(..=self.peak).map(|(_, holder)| holder);
        live.chain(&self.freed_since_peak).collect()
    }

    /// The curve since it was last taken.
    pub fn take_curve(&mut self) -> Vec<Point> {
        self.stride = 0;
        self.in_last_point = 0;
        std::mem::take(&mut self.curve)
    }

    fn draw(&mut self, point: Point) {
        if let Some(last) = self.curve.last_mut().filter(|_| self.in_last_point < self.stride) {
            *last = higher(*last, point);
            self.in_last_point += 1;
            return;
        }
        if self.curve.len() == MOST_POINTS {
            self.curve = self.curve.chunks(2).map(|pair| higher(pair[0], pair[1])).collect();
            self.stride = 2 * self.stride + 1;
        }
        self.curve.push(point);
        self.in_last_point = 0;
    }
}

fn higher(one: Point, other: Point) -> Point {
    if other.1 > one.1 { other } else { one }
}
