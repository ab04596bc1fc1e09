//! Parsing on one thread while another uses what was parsed, in the same order.

use std::sync::mpsc;
use std::{panic, thread};

use anyhow::Result;

/// A batch is large enough to be worth waking a thread for, and small enough to stay in a cache.
const BATCH_BYTES: usize = 64 << 10;
const BATCHES_AHEAD: usize = 4;

/// This is about how many bytes an item has, or None at the end.
type Parsed = Result<Option<usize>>;

/// Calls `visit` with each item that `parse` makes. Of two errors, the one earlier in the file wins.
///
/// `parse` overwrites an item that has been visited, so that memory is allocated only once.
pub fn run<T: Default + Send>(
    mut parse: impl FnMut(&mut T) -> Parsed,
    mut visit: impl FnMut(&T) -> Result<()> + Send,
) -> Result<()> {
    let (full, to_visit) = mpsc::sync_channel::<Vec<T>>(BATCHES_AHEAD);
    let (give_back, spent) = mpsc::channel();
    thread::scope(|scope| {
        let visitor = thread::Builder::new().spawn_scoped(scope, move || -> Result<()> {
            for batch in to_visit {
                for item in &batch {
                    visit(item)?;
                }
                // After its last batch, the parser takes none back.
                let _ = give_back.send(batch);
            }
            Ok(())
        })?;
        let parsed = loop {
            let mut batch = spent.try_recv().unwrap_or_default();
            let has_more = fill(&mut batch, &mut parse);
            if full.send(batch).is_err() || !matches!(has_more, Ok(true)) {
                break has_more.map(drop);
            }
        };
        drop(full);
        visitor.join().unwrap_or_else(|panic| panic::resume_unwind(panic)).and(parsed)
    })
}

/// Replaces the items of `batch` by newly parsed ones, and returns whether there may be more.
fn fill<T: Default>(batch: &mut Vec<T>, parse: &mut impl FnMut(&mut T) -> Parsed) -> Result<bool> {
    let mut spent = batch.split_off(0);
    let mut bytes = 0;
    while bytes < BATCH_BYTES {
        let mut item = spent.pop().unwrap_or_default();
        let Some(size) = parse(&mut item)? else { return Ok(false) };
        bytes += size + size_of::<T>();
        batch.push(item);
    }
    Ok(true)
}

#[cfg(test)]
mod tests {
    use anyhow::{Context, anyhow};

    use super::*;

    /// What is visited, and the error, if parsing fails after `parsed` numbers and visiting at
    /// `bad`.
    fn count(parsed: usize, bad: usize) -> (Vec<usize>, String) {
        let mut numbers = 0..parsed;
        let parse = |number: &mut usize| {
            *number = numbers.next().context("parsing")?;
            Ok(Some(*number % 50))
        };
        let mut seen = Vec::new();
        let result = run(parse, |&number| {
            seen.push(number);
            if number == bad { Err(anyhow!("visiting")) } else { Ok(()) }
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
