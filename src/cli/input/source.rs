//! A data file as lines of text that can be read more than once, within the limits on size.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Seek};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use encoding_rs::UTF_8;
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;

use super::args::Dialect;
use super::limits;
use crate::cli::progress::ProgressLine;

const BUFFER: usize = 64 << 10;
const TOO_LARGE: &str = "it is larger than the limit of 4 GiB";
const NOT_TEXT: &str = "this is not UTF-8 text; save it so, or name its encoding, as in --encoding windows-1252 or --encoding utf-16le. If it is a workbook, an archive or another binary format, give its rows as CSV, gzipped or not";

/// A line's number, from 1, and its text without the line end.
pub type NumberedLine = (u64, String);

/// A file, and how it is to be read.
#[derive(Default)]
pub struct InputFile {
    pub name: String,
    pub(super) dialect: Dialect,
    /// Whether the rows are read for `predict`. Then labels are not read, and every row is kept,
    /// even an empty one, because users match predictions to rows by position.
    pub is_predicted: bool,
    file: Option<File>,
    /// Without a file, this is the built-in data or what came through a pipe, which cannot be
    /// rewound.
    bytes: Vec<u8>,
}

impl InputFile {
    pub fn built_in(name: &str, bytes: &[u8]) -> Self {
        Self { name: name.to_owned(), bytes: bytes.to_vec(), ..Self::default() }
    }

    pub fn open(path: &Path, dialect: &Dialect) -> Result<Self> {
        let name = path.display().to_string();
        let mut source = Self { name, dialect: dialect.clone(), ..Self::default() };
        source.attach(path).with_context(|| format!("cannot read {}", source.name))?;
        Ok(source)
    }

    fn attach(&mut self, path: &Path) -> Result<()> {
        let file = File::open(path)?;
        let metadata = file.metadata()?;
        ensure!(metadata.len() <= limits::BYTES, TOO_LARGE);
        if metadata.is_file() {
            self.file = Some(file);
        } else {
            Limited::new(file, limits::BYTES, None).read_to_end(&mut self.bytes)?;
        }
        Ok(())
    }

    /// The whole text, unpacked and decoded. Its lines end in `\n` alone.
    pub fn text(&self) -> Result<impl BufRead + '_> {
        let (stored, size): (Box<dyn Read>, _) = match self.file.as_ref() {
            Some(mut file) => {
                file.rewind()?;
                (Box::new(file), file.metadata()?.len())
            }
            None => (Box::new(&self.bytes[..]), self.bytes.len() as u64),
        };
        let progress = ProgressLine::new(format!("reading {}", self.name), size);
        let stored = Limited::new(stored, limits::BYTES, Some(progress));
        let mut bytes: Box<dyn BufRead> = Box::new(BufReader::with_capacity(BUFFER, stored));
        if bytes.fill_buf()?.starts_with(&[0x1f, 0x8b]) {
            let limit = limits::FREELY_UNPACKED.max(limits::PACKING * size);
            bytes = Box::new(BufReader::new(Limited::new(MultiGzDecoder::new(bytes), limit, None)));
        }
        // UTF-8 is checked and not decoded, so that a wrong byte is an error.
        let encoding = self.dialect.encoding.filter(|&encoding| encoding != UTF_8);
        let text = DecodeReaderBytesBuilder::new()
            .encoding(encoding)
            .bom_override(true)
            .utf8_passthru(encoding.is_none())
            .strip_bom(true)
            .build(bytes);
        Ok(BufReader::with_capacity(BUFFER, Newlines { text, after_return: false }))
    }

    /// The lines that follow those that `--skip` leaves out.
    pub fn lines(&self) -> Result<impl Iterator<Item = Result<NumberedLine>>> {
        let skip = self.dialect.skip.unwrap_or(0);
        Ok((1..).zip(self.text()?.lines()).filter_map(move |(line, text)| match text {
            Err(error) if error.kind() != ErrorKind::InvalidData => Some(Err(error.into())),
            _ if line <= skip => None,
            Ok(text) => Some(Ok((line, text))),
            Err(_) => Some(Err(anyhow!("line {line}: {NOT_TEXT}"))),
        }))
    }

    /// Enough lines to tell how the file is written.
    pub fn head(&self) -> Result<Vec<NumberedLine>> {
        let mut head = Vec::new();
        let mut bytes = 0;
        let mut filled = 0;
        for numbered in self.lines()?.take(100_000) {
            let (line, text) = numbered?;
            ensure!(!text.contains('\0'), "line {line} has a NUL byte, so {NOT_TEXT}");
            bytes += text.len() + 1;
            filled += usize::from(!text.trim().is_empty() && !text.starts_with('#'));
            head.push((line, text));
            if bytes >= if filled < 30 { limits::LINE_BYTES } else { 2 * BUFFER } {
                break;
            }
        }
        Ok(head)
    }
}

/// Fails as soon as a stream passes `limit`, or has too long a line.
struct Limited<R> {
    bytes: R,
    /// This is under the limit of all files only for gzip, which may unpack only so far.
    limit: u64,
    progress: Option<ProgressLine>,
    /// How many bytes have passed.
    total: u64,
    /// How many of them follow the last line end.
    line: usize,
}

impl<R> Limited<R> {
    fn new(bytes: R, limit: u64, progress: Option<ProgressLine>) -> Self {
        Self { bytes, limit, progress, total: 0, line: 0 }
    }
}

impl<R: Read> Read for Limited<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.bytes.read(buffer).map_err(|error| match error.kind() {
            ErrorKind::InvalidInput | ErrorKind::UnexpectedEof => {
                let cause = "its data is damaged or cut short, or other bytes follow it";
                io::Error::other(format!("{cause} ({error})"))
            }
            _ => error,
        })?;
        self.total += count as u64;
        if let Some(progress) = &self.progress {
            progress.reach(self.total);
        }
        let last_end = buffer[..count].iter().rev().position(|byte| matches!(byte, b'\n' | b'\r'));
        self.line = last_end.unwrap_or(self.line + count);
        let excess = if self.total > limits::BYTES {
            TOO_LARGE
        } else if self.total > self.limit {
            "it unpacks to over 100 times its size, which is the limit; if that is right, unpack it first"
        } else if self.line > limits::LINE_BYTES {
            "a line is longer than the limit of 16 MiB"
        } else {
            return Ok(count);
        };
        Err(io::Error::other(excess))
    }
}

/// Turns every line end into `\n`, so that line numbers are right whatever system saved the file.
struct Newlines<R> {
    text: R,
    /// Whether the last byte was a carriage return, which a line feed may follow.
    after_return: bool,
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
