//! A data file as a stream of text that can be read more than once, within the limits on size.

use std::borrow::Cow;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek};
use std::path::Path;
use std::rc::Rc;

use encoding_rs::{Encoding, UTF_8};
use encoding_rs_io::DecodeReaderBytesBuilder;
use trainyard::{Error, Result};

use super::args::Dialect;
use super::limits;
use super::notes::refuse;
use super::streams::{Gunzip, Limited, Newlines, too_large};
use crate::progress::Progress;

const BUFFER: usize = 64 << 10;
const NOT_UTF8: &str = "this is not UTF-8 text; save the file in UTF-8, or name its encoding, as in --encoding windows-1252";

/// The first bytes of formats that people often keep data in, and that this program does not read.
/// Without this list, they would be refused as text in a wrong encoding.
const BINARY_FORMATS: [(&[u8], &str); 5] = [
    (b"PK\x03\x04", "a zip archive or a workbook"),
    (b"BZh91AY", "packed with bzip2"),
    (b"\xfd7zXZ", "packed with xz"),
    (b"\x28\xb5\x2f\xfd", "packed with Zstandard"),
    (b"PAR1\x15", "a Parquet file"),
];

pub struct Source {
    pub name: String,
    content: Content,
    /// None for UTF-8, which is checked and not decoded, so that a wrong byte is an error.
    encoding: Option<&'static Encoding>,
    /// How many lines at the top `--skip` leaves out.
    pub skip: u64,
}

enum Content {
    File(File),
    /// The built-in data, or what came through a pipe, which cannot be rewound.
    Memory(Cow<'static, [u8]>),
}

impl Source {
    pub fn built_in(name: &str, bytes: &'static [u8]) -> Self {
        Self {
            name: name.to_owned(),
            content: Content::Memory(bytes.into()),
            encoding: None,
            skip: 0,
        }
    }

    pub fn open(path: &Path, dialect: &Dialect) -> Result<Self> {
        let name = path.display().to_string();
        let content = File::open(path).and_then(|file| {
            let metadata = file.metadata()?;
            if metadata.len() > limits::BYTES {
                return Err(too_large());
            } else if metadata.is_file() {
                return Ok(Content::File(file));
            }
            let mut bytes = Vec::new();
            Limited::new(file, None, None).read_to_end(&mut bytes)?;
            Ok(Content::Memory(bytes.into()))
        });
        let encoding = dialect.encoding.filter(|&encoding| encoding != UTF_8);
        match content {
            Ok(content) => Ok(Self { name, content, encoding, skip: dialect.skip.unwrap_or(0) }),
            Err(error) => Err(Error::other(format!("cannot read {name}: {error}"))),
        }
    }

    /// Does `work`, and puts the file's name before its error.
    pub fn naming_errors<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        work().map_err(|error| Error::other(format!("{}: {error}", self.name)))
    }

    /// The text after the skipped lines. Every line of it ends in `\n` alone.
    pub fn text(&self) -> Result<impl BufRead + '_> {
        let (stored, size): (Box<dyn Read>, _) = match &self.content {
            Content::File(file) => {
                let mut file = file;
                file.rewind()?;
                (Box::new(file), file.metadata()?.len())
            }
            Content::Memory(bytes) => (Box::new(&bytes[..]), bytes.len() as u64),
        };
        let progress = Some(Progress::new(format!("reading {}", self.name), size));
        let stored = Limited::new(stored, None, progress);
        let packed = Rc::clone(&stored.total);
        let mut stored = BufReader::with_capacity(BUFFER, stored);
        let start = stored.fill_buf()?;
        if let Some((_, kind)) = BINARY_FORMATS.iter().find(|(mark, _)| start.starts_with(mark)) {
            return Err(Error::other(format!(
                "it is {kind}; give its rows as CSV, gzipped or not"
            )));
        }
        let bytes: Box<dyn Read> = if start.starts_with(&[0x1f, 0x8b]) {
            Box::new(Limited::new(Gunzip::new(stored), Some(packed), None))
        } else {
            Box::new(stored)
        };
        let text = DecodeReaderBytesBuilder::new()
            .encoding(self.encoding)
            .bom_override(true)
            .utf8_passthru(self.encoding.is_none())
            .strip_bom(true)
            .build(bytes);
        let mut text = BufReader::with_capacity(BUFFER, Newlines::new(text));
        for _ in 0..self.skip {
            if text.skip_until(b'\n')? == 0 {
                break;
            }
        }
        Ok(text)
    }

    /// Enough whole lines to tell how the file is written.
    pub fn head(&self) -> Result<String> {
        let (mut head, mut filled) = (String::new(), 0);
        each_line(self.text()?, self.skip, |line, text| {
            if text.contains('\0') {
                return refuse(
                    line,
                    "it has a NUL byte, which text does not have; remove it, or if the file is UTF-16, say so with --encoding utf-16le",
                );
            }
            head += text;
            filled += usize::from(!text.trim().is_empty() && !text.starts_with('#'));
            let enough = if filled < 30 { limits::LINE_BYTES } else { 2 * BUFFER };
            Ok(head.len() < enough && line - self.skip < 100_000)
        })?;
        Ok(head)
    }
}

/// Calls `visit` with each line of `text` and its number, until it returns false. `text` starts
/// after line `skip` of its file.
pub fn each_line(
    mut text: impl BufRead,
    skip: u64,
    mut visit: impl FnMut(u64, &str) -> Result<bool>,
) -> Result<()> {
    let (mut bytes, mut line) = (Vec::new(), skip);
    while text.read_until(b'\n', &mut bytes)? > 0 {
        line += 1;
        if !visit(line, str::from_utf8(&bytes).or_else(|_| refuse(line, NOT_UTF8))?)? {
            break;
        }
        bytes.clear();
    }
    Ok(())
}
