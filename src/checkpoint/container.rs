//! The file round a checkpoint: safetensors, with a format version and a checksum at the end.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::path::Path;

use safetensors::Dtype as Stored;
use safetensors::tensor::{Metadata, TensorInfo};
use serde::Deserialize;

use crate::number::Dtype;
use crate::payload::Data;

const FORMAT_KEY: &str = "trainyard_checkpoint";
const FORMAT: u32 = 1;
/// In every format, the key lies within so many bytes of the start.
const OPENING_SIZE: u64 = 128;
const CHECKSUM_SIZE: usize = 4;
/// The most that safetensors reads.
const MOST_HEADER_BYTES: usize = 100_000_000;
/// So many bytes go into the checksum and then into the file, while they are still in the cache.
const CHUNK: usize = 1 << 20;

/// An array whose elements are those of `parts`, one after the other.
pub(super) struct Tensor {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub parts: Vec<Data>,
}

/// Why a file cannot be used, in words that go on from its path.
pub(super) enum Fault {
    /// It is not a whole checkpoint, so an earlier one may stand in for it.
    Damaged(String),
    /// It may well be whole, and must not be passed over.
    Unreadable(String),
}

impl Fault {
    pub fn damaged(why: impl Display) -> Fault {
        Fault::Damaged(format!("is damaged: {why}"))
    }

    pub fn unreadable(why: impl Display) -> Fault {
        Fault::Unreadable(format!("cannot be read: {why}"))
    }
}

fn stored_dtype(dtype: Dtype) -> Stored {
    match dtype {
        Dtype::I8 => Stored::I8,
        Dtype::U8 => Stored::U8,
        Dtype::I16 => Stored::I16,
        Dtype::U16 => Stored::U16,
        Dtype::I32 => Stored::I32,
        Dtype::U32 => Stored::U32,
        Dtype::I64 => Stored::I64,
        Dtype::Usize if usize::BITS == 32 => Stored::U32,
        Dtype::U64 | Dtype::Usize => Stored::U64,
        Dtype::F16 => Stored::F16,
        Dtype::Bf16 => Stored::BF16,
        Dtype::F32 => Stored::F32,
        Dtype::F64 => Stored::F64,
    }
}

/// Writes the tensors straight from where they are, and syncs the file.
pub(super) fn write(path: &Path, tensors: &[Tensor]) -> io::Result<()> {
    let header = header(tensors)?;
    let length = (header.len() as u64).to_le_bytes();
    let cells =
        tensors.iter().flat_map(|tensor| &tensor.parts).flat_map(|part| part.bytes().chunks(CHUNK));
    let mut file = BufWriter::new(File::create(path)?);
    let mut checksum = crc32fast::Hasher::new();
    for bytes in [&length[..], &header].into_iter().chain(cells) {
        checksum.update(bytes);
        file.write_all(bytes)?;
    }
    file.write_all(&checksum.finalize().to_le_bytes())?;
    file.into_inner()?.sync_all()
}

fn header(tensors: &[Tensor]) -> io::Result<Vec<u8>> {
    let checksum = Tensor {
        name: "checksum".into(),
        dtype: Dtype::U8,
        shape: vec![CHECKSUM_SIZE],
        parts: Vec::new(),
    };
    let mut end = 0;
    let describe = |tensor: &Tensor| {
        let start = end;
        end += tensor.shape.iter().product::<usize>() * tensor.dtype.size();
        let info = TensorInfo {
            dtype: stored_dtype(tensor.dtype),
            shape: tensor.shape.clone(),
            data_offsets: (start, end),
        };
        (tensor.name.clone(), info)
    };
    let infos = tensors.iter().chain([&checksum]).map(describe).collect();
    let format = [(FORMAT_KEY.to_owned(), FORMAT.to_string())].into_iter().collect();
    let metadata =
        Metadata::new(Some(format), infos).map_err(|error| io::Error::other(error.to_string()))?;
    let mut header = serde_json::to_vec(&metadata).map_err(io::Error::other)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    if header.len() > MOST_HEADER_BYTES {
        return Err(io::Error::other(
            "the list of tables would take over 100 MB, and could not be read back",
        ));
    }
    Ok(header)
}

/// A file of this format whose checksum is right.
pub(super) struct Contents {
    bytes: Vec<u8>,
    metadata: Metadata,
}

impl Contents {
    pub fn read(path: &Path) -> Result<Contents, Fault> {
        // A large foreign file is refused without being read.
        let mut opening = Vec::new();
        File::open(path)
            .and_then(|file| file.take(OPENING_SIZE).read_to_end(&mut opening))
            .map_err(Fault::unreadable)?;
        if !opening.windows(FORMAT_KEY.len()).any(|window| window == FORMAT_KEY.as_bytes()) {
            return Err(Fault::Damaged("is damaged, or is not a trainyard checkpoint".to_owned()));
        }
        let bytes = fs::read(path).map_err(Fault::unreadable)?;
        let checked = bytes.split_last_chunk::<CHECKSUM_SIZE>();
        if checked.is_none_or(|(body, sum)| crc32fast::hash(body).to_le_bytes() != *sum) {
            return Err(Fault::Damaged(
                "is damaged or cut short: its checksum is wrong".to_owned(),
            ));
        }
        // `SafeTensors::deserialize` would do this, but it can overflow on a header's offsets.
        let (header, cells) =
            split_header(&bytes).ok_or_else(|| Fault::damaged("its header's length is wrong"))?;
        check_format(header)?;
        let metadata: Metadata = serde_json::from_slice(header).map_err(Fault::damaged)?;
        if metadata.data_len() != cells.len() {
            return Err(Fault::damaged("its tensors do not add up to its size"));
        }
        Ok(Contents { bytes, metadata })
    }

    /// The bytes of the tensor that has this name and type.
    pub fn tensor(&self, name: &str, dtype: Dtype) -> Option<&[u8]> {
        let info = self.metadata.info(name).filter(|info| info.dtype == stored_dtype(dtype))?;
        let cells = &self.bytes[self.bytes.len() - self.metadata.data_len()..];
        Some(&cells[info.data_offsets.0..info.data_offsets.1])
    }
}

fn split_header(file: &[u8]) -> Option<(&[u8], &[u8])> {
    let (length, rest) = file.split_first_chunk()?;
    rest.split_at_checked(u64::from_le_bytes(*length).try_into().ok()?)
}

/// Looks at nothing but the format's number: the rest of a newer header may mean nothing here.
fn check_format(header: &[u8]) -> Result<(), Fault> {
    #[derive(Deserialize)]
    struct AnyFormat {
        #[serde(rename = "__metadata__")]
        notes: BTreeMap<String, String>,
    }
    let AnyFormat { notes } = serde_json::from_slice(header).map_err(Fault::damaged)?;
    match notes.get(FORMAT_KEY).and_then(|format| format.parse::<u32>().ok()) {
        None | Some(0) => Err(Fault::damaged("it has no format version")),
        Some(FORMAT) => Ok(()),
        Some(newer) => Err(Fault::Unreadable(format!(
            "has the newer format {newer}, and this release reads format {FORMAT}; upgrade trainyard"
        ))),
    }
}
