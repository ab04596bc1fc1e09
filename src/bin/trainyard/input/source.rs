//! A data file as lines of text that can be read more than once, within the limits on size.

use std::fs::File;
use std::io::{BufRead, BufReader, ErrorKind, Read, Seek};
use std::path::Path;

use encoding_rs::UTF_8;
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;
use trainyard::{Error, Result};

use super::args::Dialect;
use super::limits;
use super::notes::refuse;
use super::streams::{Limited, Newlines, TOO_LARGE};
use crate::progress::Progress;

const BUFFER: usize = 64 << 10;
const NOT_TEXT: &str = "this is not UTF-8 text; save it so, or name its encoding, as in --encoding windows-1252 or --encoding utf-16le. If it is a workbook, an archive or another binary format, give its rows as CSV, gzipped or not";

/// A line's number, from 1, and its text without the line end.
pub type NumberedLine = (u64, String);

/// A file, and how it is to be read.
#[derive(Default)]
pub struct Source {
    pub name: String,
    pub(super) dialect: Dialect,
    /// Whether the rows are read for `predict`. Then labels are not read, and every row is kept,
    /// even an empty one, because users match predictions to rows by position.
    pub(super) is_predicted: bool,
    file: Option<File>,
    /// Without a file, this is the built-in data or what came through a pipe, which cannot be
    /// rewound.
    bytes: Vec<u8>,
}

impl Source {
    pub fn built_in(name: &str, bytes: &[u8]) -> Self {
        Self { name: name.to_owned(), bytes: bytes.to_vec(), ..Self::default() }
    }

    pub fn open(path: &Path, dialect: &Dialect) -> Result<Self> {
        let name = path.display().to_string();
        let mut source = Self { name, dialect: dialect.clone(), ..Self::default() };
        match source.attach(path) {
            Ok(()) => Ok(source),
            Err(error) => refuse!("cannot read {}: {error}", source.name),
        }
    }

    fn attach(&mut self, path: &Path) -> Result<()> {
        let file = File::open(path)?;
        let metadata = file.metadata()?;
        if metadata.len() > limits::BYTES {
            refuse!("{TOO_LARGE}");
        } else if metadata.is_file() {
            self.file = Some(file);
        } else {
            Limited::new(file, limits::BYTES, None).read_to_end(&mut self.bytes)?;
        }
        Ok(())
    }

    /// Does `work`, and puts the file's name before its error.
    pub fn naming_errors<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        work().map_err(|error| Error::other(format!("{}: {error}", self.name)))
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
        let progress = Progress::new(format!("reading {}", self.name), size);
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
            Err(_) => Some(Err(Error::other(format!("line {line}: {NOT_TEXT}")))),
        }))
    }

    /// Enough lines to tell how the file is written.
    pub fn head(&self) -> Result<Vec<NumberedLine>> {
        let mut head = Vec::new();
        let mut bytes = 0;
        let mut filled = 0;
        for numbered in self.lines()?.take(100_000) {
            let (line, text) = numbered?;
            if text.contains('\0') {
                refuse!("line {line} has a NUL byte, so {NOT_TEXT}");
            }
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
