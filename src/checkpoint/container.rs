//! The file round a checkpoint: safetensors, with a format version and a checksum at the end.

use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::path::Path;

use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype as Stored, SafeTensors};

use crate::number::Dtype;
use crate::payload::Data;

const FORMAT_KEY: &str = "trainyard_checkpoint";
const FORMAT: u32 = 1;
const CHECKSUM_SIZE: usize = 4;
/// The most that safetensors reads.
const MOST_HEADER_BYTES: usize = 100_000_000;
/// What is summed is written while it is still in the cache.
const CHUNK: usize = 1 << 20;

/// An array whose elements are those of `parts`, one after the other.
pub(super) struct Tensor {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub parts: Vec<Data>,
}

/// Why a file cannot be used.
pub(super) enum Fault {
    /// It is not a whole checkpoint, so an earlier one may stand in for it.
    Damaged(String),
    /// It may well be whole, and must not be passed over.
    Unreadable(String),
}

pub(super) fn stored_dtype(dtype: Dtype) -> Stored {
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

/// Reads a file whole, and gives its tensors to `decode` once the checksum and the format are right.
pub(super) fn read<T>(
    path: &Path,
    decode: impl FnOnce(&SafeTensors<'_>) -> Result<T, String>,
) -> Result<T, Fault> {
    let unreadable = |error: io::Error| Fault::Unreadable(format!("cannot be read: {error}"));
    let damaged = |why: &dyn std::fmt::Display| Fault::Damaged(format!("is damaged: {why}"));
    // A large foreign file is refused without being read.
    let mut start = Vec::new();
    File::open(path).and_then(|file| file.take(128).read_to_end(&mut start)).map_err(unreadable)?;
    if !start.windows(FORMAT_KEY.len()).any(|window| window == FORMAT_KEY.as_bytes()) {
        return Err(Fault::Damaged("is damaged, or is not a trainyard checkpoint".to_owned()));
    }
    let bytes = fs::read(path).map_err(unreadable)?;
    let checked = bytes.split_last_chunk::<CHECKSUM_SIZE>();
    if checked.is_none_or(|(body, checksum)| crc32fast::hash(body).to_le_bytes() != *checksum) {
        return Err(Fault::Damaged("is damaged or cut short: its checksum is wrong".to_owned()));
    }
    let (_, metadata) = SafeTensors::read_metadata(&bytes).map_err(|error| damaged(&error))?;
    match metadata.metadata().as_ref().and_then(|notes| notes.get(FORMAT_KEY)?.parse::<u32>().ok())
    {
        Some(FORMAT) => {}
        Some(newer) if newer > FORMAT => {
            let why = format!(
                "has the newer format {newer}, and this release reads format {FORMAT}; upgrade trainyard"
            );
            return Err(Fault::Unreadable(why));
        }
        _ => return Err(damaged(&"it has no format version")),
    }
    decode(&SafeTensors::deserialize(&bytes).map_err(|error| damaged(&error))?)
        .map_err(|why| damaged(&why))
}
