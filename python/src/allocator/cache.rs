//! Where PyTorch's caching allocator puts a block, after the rules of `CUDACachingAllocator.cpp`.
//!
//! It takes segments from the driver, cuts blocks out of them, and keeps the blocks that are freed.

use std::collections::{BTreeMap, BTreeSet};

const MIB: u64 = 1 << 20;
const LEAST_BLOCK: u64 = 512;
const LARGEST_SMALL_BLOCK: u64 = MIB;
const SMALL_SEGMENT: u64 = 2 * MIB;
const LARGE_SEGMENT: u64 = 20 * MIB;
/// A block from this size on gets a segment of its own size.
const LEAST_OWN_SEGMENT: u64 = 10 * MIB;
/// The addresses of a segment that can expand. It is a multiple of both sizes of page.
const ADDRESSES: u64 = LARGE_SEGMENT << 26;

/// Blocks are reused only on the stream that they were made on, and small ones only for small.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Pool {
    stream: i64,
    is_small: bool,
    is_expandable: bool,
}

impl Pool {
    fn page(self) -> u64 {
        if self.is_small { SMALL_SEGMENT } else { LARGE_SEGMENT }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Used,
    Free,
    /// Addresses of a segment that can expand, with no memory behind them.
    Unmapped,
}

#[derive(Clone, Copy)]
struct Piece {
    address: u64,
    size: u64,
    pool: Pool,
    state: State,
}

impl Piece {
    fn end(&self) -> u64 {
        self.address + self.size
    }
}

#[derive(Default)]
pub struct Cache {
    pub is_expandable: bool,
    /// Blocks from this size on are never split.
    pub largest_split: Option<u64>,
    pub reserved: u64,
    /// By address. Segments have gaps between them, so neighbours are of one segment.
    pieces: BTreeMap<u64, Piece>,
    /// The free pieces by pool, size and address.
    free: BTreeSet<(Pool, u64, u64)>,
    unmapped: BTreeSet<(Pool, u64)>,
    next_address: u64,
}

pub fn rounded(size: u64) -> u64 {
    size.next_multiple_of(LEAST_BLOCK)
}

impl Cache {
    /// The address and the size of a block, unless that would reserve more than the `limit`.
    pub fn take(&mut self, size: u64, stream: i64, limit: u64) -> Option<(u64, u64)> {
        let size = rounded(size);
        let is_small = size <= LARGEST_SMALL_BLOCK;
        let pool = Pool { stream, is_small, is_expandable: self.is_expandable };
        let address = match self.best_fit(pool, size) {
            Some(address) => address,
            None if pool.is_expandable => self.expand(pool, size, limit)?,
            None => self.add_segment(pool, size, limit)?,
        };
        let mut piece = self.remove(address);
        let rest = piece.size - size;
        let splits = match is_small || pool.is_expandable {
            true => rest >= LEAST_BLOCK,
            false => rest > LARGEST_SMALL_BLOCK && self.largest_split.is_none_or(|at| size < at),
        };
        if splits {
            self.insert(Piece { address: address + size, size: rest, ..piece });
            piece.size = size;
        }
        self.insert(Piece { state: State::Used, ..piece });
        Some((address, piece.size))
    }

    pub fn give_back(&mut self, address: u64) {
        let piece = self.remove(address);
        self.merge(Piece { state: State::Free, ..piece });
    }

    /// Gives the driver all that it can, except from the `kept` streams.
    pub fn release(&mut self, kept: &[i64]) {
        for (pool, _, address) in self.free.clone() {
            let piece = self.pieces[&address];
            if kept.contains(&pool.stream) {
                continue;
            }
            if pool.is_expandable {
                let start = address.next_multiple_of(pool.page());
                let end = piece.end() - piece.end() % pool.page();
                if start < end {
                    self.change(piece, start, end, State::Unmapped);
                    self.reserved -= end - start;
                }
            } else if self.before(&piece).or(self.after(&piece)).is_none() {
                self.reserved -= self.remove(address).size;
            }
        }
    }

    fn best_fit(&self, pool: Pool, size: u64) -> Option<u64> {
        let fitting = self.free.range((pool, size, 0)..=(pool, u64::MAX, u64::MAX));
        let mut fitting = fitting.map(|(.., address)| &self.pieces[address]);
        let mut best = fitting.next()?;
        if pool.is_expandable {
            // A piece that can grow is saved for a request that needs that.
            let room = |piece: &Piece| {
                let unmapped = self.after(piece).filter(|next| next.state == State::Unmapped);
                piece.size + unmapped.map_or(0, |next| next.size)
            };
            while let Some(next) = fitting.next().filter(|next| room(next) < room(best)) {
                best = next;
            }
        }
        let is_too_large = match self.largest_split {
            Some(at) if size < at => best.size >= at,
            Some(_) => best.size >= size + LARGE_SEGMENT,
            None => false,
        };
        (pool.is_expandable || !is_too_large).then_some(best.address)
    }

    fn add_segment(&mut self, pool: Pool, size: u64, limit: u64) -> Option<u64> {
        let size = match size < LEAST_OWN_SEGMENT {
            true => pool.page(),
            false => size.next_multiple_of(SMALL_SEGMENT),
        };
        self.reserve(size, limit)?;
        Some(self.add_addresses(pool, size, State::Free))
    }

    fn add_addresses(&mut self, pool: Pool, size: u64, state: State) -> u64 {
        let address = (self.next_address + 1).next_multiple_of(LARGE_SEGMENT);
        self.next_address = address + size;
        self.insert(Piece { address, size, pool, state });
        address
    }

    /// Maps pages at the lowest addresses where they give a free piece of this size.
    fn expand(&mut self, pool: Pool, size: u64, limit: u64) -> Option<u64> {
        let holes = self.unmapped.range((pool, 0)..=(pool, u64::MAX));
        let mut starts = holes.map(|(_, address)| {
            let hole = &self.pieces[address];
            self.before(hole).filter(|piece| piece.state == State::Free).unwrap_or(*hole)
        });
        let start = match starts.find(|&start| self.unused_from(start, size).1 >= size) {
            Some(start) => start,
            None if size > limit.min(ADDRESSES) => return None,
            None => {
                let address = self.add_addresses(pool, ADDRESSES, State::Unmapped);
                self.pieces[&address]
            }
        };
        let end = (start.address + size).next_multiple_of(pool.page());
        let (mut holes, _) = self.unused_from(start, size);
        holes.retain(|piece| piece.state == State::Unmapped);
        self.reserve(holes.iter().map(|hole| hole.end().min(end) - hole.address).sum(), limit)?;
        for hole in holes {
            self.change(hole, hole.address, hole.end().min(end), State::Free);
        }
        Some(start.address)
    }

    /// The pieces in a row that are not in use, until they have this size, and their bytes.
    fn unused_from(&self, start: Piece, size: u64) -> (Vec<Piece>, u64) {
        let mut pieces = Vec::new();
        let mut bytes = 0;
        let mut next = Some(start);
        while let Some(piece) = next.filter(|piece| piece.state != State::Used && bytes < size) {
            bytes += piece.size;
            pieces.push(piece);
            next = self.after(&piece);
        }
        (pieces, bytes)
    }

    fn reserve(&mut self, size: u64, limit: u64) -> Option<()> {
        self.reserved = self.reserved.checked_add(size).filter(|&total| total <= limit)?;
        Some(())
    }

    /// Gives a part of a piece another state.
    fn change(&mut self, piece: Piece, start: u64, end: u64, state: State) {
        self.remove(piece.address);
        for (address, end) in [(piece.address, start), (end, piece.end())] {
            if address < end {
                self.insert(Piece { address, size: end - address, ..piece });
            }
        }
        self.merge(Piece { address: start, size: end - start, state, ..piece });
    }

    /// Inserts a piece that is not in use, joined with its neighbours in the same state.
    fn merge(&mut self, mut piece: Piece) {
        if let Some(before) = self.before(&piece).filter(|other| other.state == piece.state) {
            piece.address = before.address;
            piece.size += self.remove(before.address).size;
        }
        if let Some(after) = self.after(&piece).filter(|other| other.state == piece.state) {
            piece.size += self.remove(after.address).size;
        }
        self.insert(piece);
    }

    fn before(&self, piece: &Piece) -> Option<Piece> {
        let (_, before) = self.pieces.range(..piece.address).next_back()?;
        (before.end() == piece.address).then_some(*before)
    }

    fn after(&self, piece: &Piece) -> Option<Piece> {
        self.pieces.get(&piece.end()).copied()
    }

    fn insert(&mut self, piece: Piece) {
        match piece.state {
            State::Free => self.free.insert((piece.pool, piece.size, piece.address)),
            State::Unmapped => self.unmapped.insert((piece.pool, piece.address)),
            State::Used => false,
        };
        self.pieces.insert(piece.address, piece);
    }

    fn remove(&mut self, address: u64) -> Piece {
        let piece = self.pieces.remove(&address).expect("a piece begins at the address");
        match piece.state {
            State::Free => self.free.remove(&(piece.pool, piece.size, address)),
            State::Unmapped => self.unmapped.remove(&(piece.pool, address)),
            State::Used => false,
        };
        piece
    }
}
