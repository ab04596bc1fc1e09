//! A data file as a stream of text that can be read more than once, within the limits on size.

use std::borrow::Cow;
use std::cell::Cell;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::path::Path;
use std::rc::Rc;

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;
use trainyard::{Error, Result};

use super::limits;
use super::notes::refuse;
use crate::progress::Progress;

pub const BUFFER: usize = 64 << 10;
pub const NOT_TEXT: &str = "this is not UTF-8 text; save the file as CSV in UTF-8";

/// How files begin that people often have their data in, and that would be mistaken for broken
/// text.
const UNREAD: [(&[u8], &str); 5] = [
    (b"PK\x03\x04", "a zip archive or a workbook"),
    (b"BZh91AY", "packed with bzip2"),
    (b"\xfd7zXZ", "packed with xz"),
    (b"\x28\xb5\x2f\xfd", "packed with Zstandard"),
    (b"PAR1\x15", "a Parquet file"),
];

pub struct Source {
    pub name: String,
    content: Content,
}

enum Content {
    File(File),
    /// The built-in data, or what came through a pipe, which cannot be rewound.
    Memory(Cow<'static, [u8]>),
}

impl Source {
    pub fn built_in(name: &str, bytes: &'static [u8]) -> Self {
        Self { name: name.to_owned(), content: Content::Memory(bytes.into()) }
    }

    pub fn open(path: &Path) -> Result<Self> {
        let name = path.display().to_string();
        let content = File::open(path).and_then(|file| {
            let metadata = file.metadata()?;
            if metadata.len() > limits::BYTES {
                return Err(too_large());
            } else if metadata.is_file() {
                return Ok(Content::File(file));
            }
            let mut bytes = Vec::new();
            Limited::new(file, None).read_to_end(&mut bytes)?;
            Ok(Content::Memory(bytes.into()))
        });
        match content {
            Ok(content) => Ok(Self { name, content }),
            Err(error) => Err(Error::other(format!("cannot read {name}: {error}"))),
        }
    }

    /// Does `work`, and puts the file's name before its error.
    pub fn blame<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        work().map_err(|error| Error::other(format!("{}: {error}", self.name)))
    }

    /// The text after the first `skip` lines. Every line of it ends in `\n` alone.
    pub fn text(&self, skip: u64) -> Result<impl BufRead + '_> {
        let (stored, size): (Box<dyn Read>, _) = match &self.content {
            Content::File(file) => {
                let mut file = file;
                file.rewind()?;
                (Box::new(file), file.metadata()?.len())
            }
            Content::Memory(bytes) => (Box::new(&bytes[..]), bytes.len() as u64),
        };
        let progress = Some(Progress::new(format!("reading {}", self.name), size));
        let stored = Limited { progress, ..Limited::new(stored, None) };
        let packed = Rc::clone(&stored.total);
        let mut stored = BufReader::with_capacity(BUFFER, stored);
        let start = stored.fill_buf()?;
        if let Some((_, kind)) = UNREAD.iter().find(|(mark, _)| start.starts_with(mark)) {
            return Err(Error::other(format!(
                "it is {kind}; give its rows as CSV, gzipped or not"
            )));
        }
        let bytes: Box<dyn Read> = if start.starts_with(&[0x1f, 0x8b]) {
            Box::new(Limited::new(MultiGzDecoder::new(stored), Some(packed)))
        } else {
            Box::new(stored)
        };
        let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes);
        let mut text = BufReader::with_capacity(BUFFER, Newlines { text, last: b'\n' });
        for _ in 0..skip {
            if text.skip_until(b'\n')? == 0 {
                break;
            }
        }
        Ok(text)
    }

    /// Calls `visit` with each line after the first `skip` and its number, until it returns false.
    pub fn lines(&self, skip: u64, mut visit: impl FnMut(u64, &str) -> Result<bool>) -> Result<()> {
        let (mut text, mut bytes, mut line) = (self.text(skip)?, Vec::new(), skip);
        while text.read_until(b'\n', &mut bytes)? > 0 {
            line += 1;
            if !visit(line, str::from_utf8(&bytes).or_else(|_| refuse(line, NOT_TEXT))?)? {
                break;
            }
            bytes.clear();
        }
        Ok(())
    }

    /// Enough whole lines to tell how the file is written.
    pub fn head(&self, skip: u64) -> Result<String> {
        let (mut head, mut filled) = (String::new(), 0);
        self.lines(skip, |line, text| {
            if text.contains('\0') {
                return refuse(line, format!("it has a NUL byte, so {NOT_TEXT}"));
            }
            head += text;
            filled += usize::from(!text.trim().is_empty() && !text.starts_with('#'));
            let enough = if filled < 30 { limits::LINE_BYTES } else { 2 * BUFFER };
            Ok(head.len() < enough && line - skip < 100_000)
        })?;
        Ok(head)
    }
}

/// Quicker than `contains` where the answer is mostly no: without an early exit, the loop is
/// vectorised.
pub fn has_byte(bytes: &[u8], wanted: u8) -> bool {
    bytes.iter().fold(false, |found, &byte| found | (byte == wanted))
}

fn too_large() -> io::Error {
    io::Error::other(format!("it is larger than the limit of {} GiB", limits::BYTES >> 30))
}

/// Fails as soon as a stream passes a limit.
struct Limited<R> {
    bytes: R,
    total: Rc<Cell<u64>>,
    line: usize,
    /// If `bytes` unpacks gzip, how much it has taken in.
    packed: Option<Rc<Cell<u64>>>,
    progress: Option<Progress>,
}

impl<R> Limited<R> {
    fn new(bytes: R, packed: Option<Rc<Cell<u64>>>) -> Self {
        Self { bytes, total: Rc::default(), line: 0, packed, progress: None }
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
struct Newlines<R> {
    text: R,
    last: u8,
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
