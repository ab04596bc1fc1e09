//! The stages between a file's bytes and its text: limits on size, and line ends.

use std::io::{self, Read};

use super::limits;
use crate::progress::Progress;

pub const TOO_LARGE: &str = "it is larger than the limit of 4 GiB";

/// Fails as soon as a stream passes `limit`, or has too long a line.
pub struct Limited<R> {
    bytes: R,
    /// This is under the limit of all files only for gzip, which may unpack only so far.
    limit: u64,
    progress: Option<Progress>,
    /// How many bytes have passed.
    total: u64,
    /// How many of them follow the last line end.
    line: usize,
}

impl<R> Limited<R> {
    pub fn new(bytes: R, limit: u64, progress: Option<Progress>) -> Self {
        Self { bytes, limit, progress, total: 0, line: 0 }
    }
}

impl<R: Read> Read for Limited<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.bytes.read(buffer).map_err(|error| match error.kind() {
            io::ErrorKind::InvalidInput | io::ErrorKind::UnexpectedEof => {
                io::Error::other(format!("its data is damaged or cut short ({error})"))
            }
            _ => error,
        })?;
        self.total += count as u64;
        if let Some(progress) = &self.progress {
            progress.reach(self.total);
        }
        let last_end = buffer[..count].iter().rev().position(|byte| matches!(byte, b'\n' | b'\r'));
        self.line = last_end.unwrap_or(self.line + count);
        if self.total > limits::BYTES {
            Err(io::Error::other(TOO_LARGE))
        } else if self.total > self.limit {
            Err(io::Error::other(
                "it unpacks to over 100 times its size, which is the limit; if that is right, unpack it first",
            ))
        } else if self.line > limits::LINE_BYTES {
            Err(io::Error::other("a line is longer than the limit of 16 MiB"))
        } else {
            Ok(count)
        }
    }
}

/// Turns every line end into `\n`, so that line numbers are right whatever system saved the file.
pub struct Newlines<R> {
    pub text: R,
    /// Whether the last byte was a carriage return, which a line feed may follow.
    pub after_return: bool,
}

impl<R: Read> Read for Newlines<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.text.read(buffer)?;
        if !self.after_return && !buffer[..count].contains(&b'\r') {
            return Ok(count);
        }
        let mut kept = 0;
        for at in 0..count {
            let byte = buffer[at];
            buffer[kept] = if byte == b'\r' { b'\n' } else { byte };
            kept += usize::from(!(self.after_return && byte == b'\n'));
            self.after_return = byte == b'\r';
        }
        // Giving no bytes would mean that the text has ended.
        if kept == 0 && count > 0 { self.read(buffer) } else { Ok(kept) }
    }
}
