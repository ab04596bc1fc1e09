//! Parsing on one thread while another uses what was parsed, in the same order.

use std::sync::mpsc::{self, Receiver, SyncSender};
use std::{mem, panic, thread};

use trainyard::Result;

/// A batch is large enough to be worth waking a thread for, and small enough to stay in a cache.
const BATCH_BYTES: usize = 64 << 10;
const BATCH_ITEMS: usize = 4096;
const BATCHES_AHEAD: usize = 4;

/// Where a parser puts its items. Visited items return to the parser to be overwritten, so that
/// their memory is allocated only once.
pub struct Producer<T> {
    batch: Vec<T>,
    filled: usize,
    bytes: usize,
    full: SyncSender<Vec<T>>,
    spent: Receiver<Vec<T>>,
}

impl<T: Default> Producer<T> {
    /// The next item, which may still hold an earlier one.
    pub fn slot(&mut self) -> &mut T {
        if self.filled == self.batch.len() {
            self.batch.push(T::default());
        }
        &mut self.batch[self.filled]
    }

    /// Hands over the item in the slot, which has about `bytes`. False if no more are wanted.
    pub fn send(&mut self, bytes: usize) -> bool {
        self.filled += 1;
        self.bytes += bytes;
        (self.bytes < BATCH_BYTES && self.filled < BATCH_ITEMS) || self.flush()
    }

    fn flush(&mut self) -> bool {
        let mut batch = mem::replace(&mut self.batch, self.spent.try_recv().unwrap_or_default());
        batch.truncate(self.filled);
        (self.filled, self.bytes) = (0, 0);
        self.full.send(batch).is_ok()
    }
}

/// Calls `visit` with each item that `parse` sends. Of two errors, the one earlier in the file
/// wins.
pub fn run<T: Default + Send>(
    parse: impl FnOnce(&mut Producer<T>) -> Result<()>,
    mut visit: impl FnMut(&T) -> Result<()> + Send,
) -> Result<()> {
    let (full, to_visit) = mpsc::sync_channel::<Vec<T>>(BATCHES_AHEAD);
    let (give_back, spent) = mpsc::channel();
    thread::scope(|scope| {
        let visitor = thread::Builder::new().spawn_scoped(scope, move || -> Result<()> {
            for batch in to_visit {
                batch.iter().try_for_each(&mut visit)?;
                // After its last batch, the parser takes none back.
                let _ = give_back.send(batch);
            }
            Ok(())
        })?;
        let mut producer = Producer { batch: Vec::new(), filled: 0, bytes: 0, full, spent };
        let parsed = parse(&mut producer);
        producer.flush();
        drop(producer);
        visitor.join().unwrap_or_else(|panic| panic::resume_unwind(panic)).and(parsed)
    })
}

#[cfg(test)]
mod tests {
    use trainyard::Error;

    use super::*;

    /// What is visited, and the error, if parsing fails after `parsed` numbers and visiting at
    /// `bad`.
    fn count(parsed: usize, bad: usize) -> (Vec<usize>, String) {
        let parse = |numbers: &mut Producer<usize>| {
            for number in 0..parsed {
                *numbers.slot() = number;
                if !numbers.send(number % 50) {
                    break;
                }
            }
            Err(Error::other("parsing"))
        };
        let mut seen = Vec::new();
        let result = run(parse, |&number| {
            seen.push(number);
            if number == bad { Err(Error::other("visiting")) } else { Ok(()) }
        });
        (seen, result.unwrap_err().to_string())
    }

    #[test]
    fn items_arrive_once_and_in_order_up_to_the_first_error() {
        assert_eq!(count(50_000, usize::MAX), ((0..50_000).collect(), "parsing".into()));
        assert_eq!(count(50_000, 49_999), ((0..50_000).collect(), "visiting".into()));
        assert_eq!(count(usize::MAX, 9000), ((0..=9000).collect(), "visiting".into()));
    }
}
