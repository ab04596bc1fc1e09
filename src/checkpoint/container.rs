//! The file that holds a checkpoint: safetensors, with a format version in its header and a
//! checksum as its last tensor.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::path::Path;

use safetensors::Dtype as TensorDtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde::Deserialize;

use crate::number::Dtype;
use crate::payload::Data;

const FORMAT_KEY: &str = "trainyard_checkpoint";
/// The version that is written. Each has only added to the one before, so one reader takes them all.
const FORMAT_VERSION: u32 = 2;
/// Every version of the format has `FORMAT_KEY` within this many bytes of the start of the file.
const PREFIX_BYTES: u64 = 128;
const CHECKSUM_BYTES: usize = 4;
/// The safetensors crate refuses to read a longer header.
const MAX_HEADER_BYTES: usize = 100_000_000;
/// Data is checksummed and written this many bytes at a time, so that the write finds it still in
/// the cache.
const CHUNK_BYTES: usize = 1 << 20;

/// An array whose elements are those of `parts`, one after the other.
pub(super) struct Tensor {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub parts: Vec<Data>,
}

/// Why a file cannot be used. The text completes a sentence that starts with the file's path.
pub(super) enum Fault {
    /// The file is not a whole checkpoint, so the run may resume from an earlier one.
    Damaged(String),
    /// The file may be whole. Resuming from an earlier one could lose work, so the run fails.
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

fn tensor_dtype(dtype: Dtype) -> TensorDtype {
    match dtype {
        Dtype::I8 => TensorDtype::I8,
        Dtype::U8 => TensorDtype::U8,
        Dtype::I16 => TensorDtype::I16,
        Dtype::U16 => TensorDtype::U16,
        Dtype::I32 => TensorDtype::I32,
        Dtype::U32 => TensorDtype::U32,
        Dtype::I64 => TensorDtype::I64,
        Dtype::Usize if usize::BITS == 32 => TensorDtype::U32,
        Dtype::U64 | Dtype::Usize => TensorDtype::U64,
        Dtype::F16 => TensorDtype::F16,
        Dtype::Bf16 => TensorDtype::BF16,
        Dtype::F32 => TensorDtype::F32,
        Dtype::F64 => TensorDtype::F64,
    }
}

/// Writes the tensors without first copying them together, and syncs the file.
pub(super) fn write(path: &Path, tensors: &[Tensor]) -> io::Result<()> {
    let header = header(tensors)?;
    let length = (header.len() as u64).to_le_bytes();
    let cells = tensors
        .iter()
        .flat_map(|tensor| &tensor.parts)
        .flat_map(|part| part.bytes().chunks(CHUNK_BYTES));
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
        shape: vec![CHECKSUM_BYTES],
        parts: Vec::new(),
    };
    let mut end = 0;
    let describe = |tensor: &Tensor| {
        let start = end;
        end += tensor.shape.iter().product::<usize>() * tensor.dtype.size();
        let info = TensorInfo {
            dtype: tensor_dtype(tensor.dtype),
            shape: tensor.shape.clone(),
            data_offsets: (start, end),
        };
        (tensor.name.clone(), info)
    };
    let infos = tensors.iter().chain([&checksum]).map(describe).collect();
    let format = [(FORMAT_KEY.to_owned(), FORMAT_VERSION.to_string())].into_iter().collect();
    let metadata =
        Metadata::new(Some(format), infos).map_err(|error| io::Error::other(error.to_string()))?;
    let mut header = serde_json::to_vec(&metadata).map_err(io::Error::other)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    if header.len() > MAX_HEADER_BYTES {
        return Err(io::Error::other(
            "the list of tables would take over 100 MB, and could not be read back",
        ));
    }
    Ok(header)
}

/// A file that has been read into memory, and whose format version and checksum are right.
pub(super) struct Contents {
    bytes: Vec<u8>,
    metadata: Metadata,
}

impl Contents {
    pub fn read(path: &Path) -> Result<Contents, Fault> {
        // A large foreign file is refused without being read.
        let mut prefix = Vec::new();
        File::open(path)
            .and_then(|file| file.take(PREFIX_BYTES).read_to_end(&mut prefix))
            .map_err(Fault::unreadable)?;
        if !prefix.windows(FORMAT_KEY.len()).any(|window| window == FORMAT_KEY.as_bytes()) {
            return Err(Fault::Damaged("is damaged, or is not a trainyard checkpoint".to_owned()));
        }
        let bytes = fs::read(path).map_err(Fault::unreadable)?;
        let checked = bytes.split_last_chunk::<CHECKSUM_BYTES>();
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
        let info = self.metadata.info(name).filter(|info| info.dtype == tensor_dtype(dtype))?;
        let cells = &self.bytes[self.bytes.len() - self.metadata.data_len()..];
        Some(&cells[info.data_offsets.0..info.data_offsets.1])
    }
}

fn split_header(file: &[u8]) -> Option<(&[u8], &[u8])> {
    let (length, rest) = file.split_first_chunk()?;
    rest.split_at_checked(u64::from_le_bytes(*length).try_into().ok()?)
}

/// Checks the format version. It parses nothing else, since this release may not understand the
/// rest of a newer header.
fn check_format(header: &[u8]) -> Result<(), Fault> {
    #[derive(Deserialize)]
    struct AnyFormat {
        #[serde(rename = "__metadata__")]
        metadata: BTreeMap<String, String>,
    }
    let AnyFormat { metadata } = serde_json::from_slice(header).map_err(Fault::damaged)?;
    match metadata.get(FORMAT_KEY).and_then(|format| format.parse::<u32>().ok()) {
        None | Some(0) => Err(Fault::damaged("it has no format version")),
        Some(1..=FORMAT_VERSION) => Ok(()),
        Some(newer) => Err(Fault::Unreadable(format!(
            "has the newer format {newer}, and this release reads up to format {FORMAT_VERSION}; upgrade trainyard"
        ))),
    }
}
