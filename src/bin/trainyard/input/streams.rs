//! The stages between a file's bytes and its text: limits on size, gzip and line ends.

use std::cell::Cell;
use std::io::{self, BufRead, Read};
use std::rc::Rc;

use flate2::bufread::GzDecoder;

use super::limits;
use crate::progress::Progress;

/// Quicker than `contains` where the answer is mostly no: without an early exit, the loop is
/// vectorised.
fn has_byte(bytes: &[u8], wanted: u8) -> bool {
    bytes.iter().fold(false, |found, &byte| found | (byte == wanted))
}

pub fn too_large() -> io::Error {
    io::Error::other(format!("it is larger than the limit of {} GiB", limits::BYTES >> 30))
}

/// Fails as soon as a stream passes a limit.
pub struct Limited<R> {
    bytes: R,
    /// How many bytes have passed.
    pub total: Rc<Cell<u64>>,
    /// How many of them follow the last line end.
    line: usize,
    /// If `bytes` unpacks gzip, how much it has taken in.
    packed: Option<Rc<Cell<u64>>>,
    progress: Option<Progress>,
}

impl<R> Limited<R> {
    pub fn new(bytes: R, packed: Option<Rc<Cell<u64>>>, progress: Option<Progress>) -> Self {
        Self { bytes, total: Rc::default(), line: 0, packed, progress }
    }
}

impl<R: Read> Read for Limited<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.bytes.read(buffer).map_err(|error| match error.kind() {
            io::ErrorKind::InvalidInput | io::ErrorKind::UnexpectedEof if self.packed.is_some() => {
                io::Error::other(format!("its gzip data is damaged or cut short ({error})"))
            }
            _ => error,
        })?;
        let total = self.total.get() + count as u64;
        self.total.set(total);
        self.progress.iter().for_each(|progress| progress.reach(total));
        let last_end = buffer[..count].iter().rev().position(|byte| matches!(byte, b'\n' | b'\r'));
        self.line = last_end.unwrap_or(self.line + count);
        let inflated = |packed: &Rc<Cell<u64>>| total > limits::PACKING * packed.get();
        if total > limits::BYTES {
            Err(too_large())
        } else if self.line > limits::LINE_BYTES {
            let limit = limits::LINE_BYTES >> 20;
            Err(io::Error::other(format!("a line is longer than the limit of {limit} MiB")))
        } else if total > limits::FREELY_UNPACKED && self.packed.as_ref().is_some_and(inflated) {
            Err(io::Error::other(format!(
                "it unpacks to over {} times its size, which is the limit; if that is right, unpack it first",
                limits::PACKING
            )))
        } else {
            Ok(count)
        }
    }
}

/// Ends every line with `\n`, so that line numbers are right whatever system saved the file.
pub struct Newlines<R> {
    text: R,
    last: u8,
}

impl<R> Newlines<R> {
    pub fn new(text: R) -> Self {
        Self { text, last: b'\n' }
    }
}

impl<R: Read> Read for Newlines<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let count = self.text.read(buffer)?;
            if count == 0 {
                let unfinished = !matches!(self.last, b'\n' | b'\r') && !buffer.is_empty();
                if unfinished {
                    (buffer[0], self.last) = (b'\n', b'\n');
                }
                return Ok(unfinished.into());
            } else if self.last != b'\r' && !has_byte(&buffer[..count], b'\r') {
                self.last = buffer[count - 1];
                return Ok(count);
            }
            let mut kept = 0;
            for at in 0..count {
                let byte = buffer[at];
                buffer[kept] = if byte == b'\r' { b'\n' } else { byte };
                kept += usize::from((self.last, byte) != (b'\r', b'\n'));
                self.last = byte;
            }
            if kept > 0 {
                return Ok(kept);
            }
        }
    }
}

/// Unpacks gzip members one after another. Unlike `MultiGzDecoder`, and like the `gzip` program, it
/// accepts the zeros with which tape and block devices pad a file.
pub struct Gunzip<R>(Option<GzDecoder<R>>);

impl<R: BufRead> Gunzip<R> {
    pub fn new(packed: R) -> Self {
        Self(Some(GzDecoder::new(packed)))
    }
}

impl<R: BufRead> Read for Gunzip<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(member) = &mut self.0 {
            let count = member.read(buffer)?;
            if count > 0 || buffer.is_empty() {
                return Ok(count);
            }
            let rest = member.get_mut();
            match rest.fill_buf()? {
                [] => self.0 = None,
                [0, ..] => rest.consume(1),
                _ => self.0 = self.0.take().map(|member| GzDecoder::new(member.into_inner())),
            }
        }
        Ok(0)
    }
}
