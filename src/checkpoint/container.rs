//! The file that holds a checkpoint: safetensors, with a format version in its header and a
//! checksum as its last tensor.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use safetensors::Dtype as TensorDtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde::Deserialize;

use crate::number::Dtype;
use crate::payload::{Data, Piece, Source};

const FORMAT_KEY: &str = "trainyard_checkpoint";
/// The version that is written. Each has only added to the one before, so one reader takes them all.
const FORMAT_VERSION: u32 = 2;
/// Every version of the format has `FORMAT_KEY` within this many bytes of the start of the file.
const PREFIX_BYTES: usize = 128;
const CHECKSUM: &str = "checksum";
const CHECKSUM_BYTES: usize = 4;
/// The safetensors crate refuses to read a longer header.
const MAX_HEADER_BYTES: usize = 100_000_000;
/// The names that the container itself gives a meaning.
pub(super) const OWN_NAMES: [&str; 2] = [CHECKSUM, "__metadata__"];

/// An array whose elements are those of `parts`, one after the other.
pub(super) struct FileTensor {
    name: String,
    pub dtype: Dtype,
    shape: Vec<usize>,
    parts: Vec<Piece>,
}

impl FileTensor {
    /// There must be at least one part, and all must have the same type.
    pub fn new(name: &str, shape: &[usize], parts: Vec<Piece>) -> FileTensor {
        FileTensor { name: name.to_owned(), dtype: parts[0].dtype(), shape: shape.to_vec(), parts }
    }

    /// The bytes of `parts`, which may have any types.
    pub fn bytes(name: &str, parts: Vec<Piece>) -> FileTensor {
        let shape = vec![parts.iter().map(Piece::size).sum()];
        FileTensor { name: name.to_owned(), dtype: Dtype::U8, shape, parts }
    }
}

/// Why a file cannot be used. The text completes a sentence that starts with the file's path.
pub(super) enum Unusable {
    /// The file is not a whole checkpoint, so the run may resume from an earlier one.
    Damaged(String),
    /// The file may be whole. Resuming from an earlier one could lose work, so the run fails.
    Unreadable(String),
}

impl Unusable {
    pub fn damaged(why: impl Display) -> Unusable {
        Unusable::Damaged(format!("is damaged: {why}"))
    }
}

/// A failure to read, or a lack of memory, is no fault of the file's.
impl From<io::Error> for Unusable {
    fn from(why: io::Error) -> Unusable {
        Unusable::Unreadable(format!("cannot be read: {why}"))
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
pub(super) fn write(file: File, tensors: &[FileTensor]) -> io::Result<()> {
    let header = header(tensors)?;
    let length = (header.len() as u64).to_le_bytes();
    let mut file = BufWriter::new(file);
    let mut checksum = crc32fast::Hasher::new();
    let mut put = |bytes: &[u8]| {
        checksum.update(bytes);
        file.write_all(bytes)
    };
    put(&length)?;
    put(&header)?;
    for chunk in tensors.iter().flat_map(|tensor| &tensor.parts).flat_map(Piece::chunks) {
        put(chunk.fetch()?.bytes())?;
    }
    file.write_all(&checksum.finalize().to_le_bytes())?;
    file.into_inner()?.sync_all()
}

fn header(tensors: &[FileTensor]) -> io::Result<Vec<u8>> {
    // Only the size of the checksum is known yet.
    let checksum = FileTensor::bytes(CHECKSUM, vec![Data::from_slice(&[0u32]).into()]);
    let mut infos = Vec::new();
    let mut end = 0;
    for FileTensor { name, dtype, shape, .. } in tensors.iter().chain([&checksum]) {
        let start = end;
        end += shape.iter().product::<usize>() * dtype.size();
        let dtype = tensor_dtype(*dtype);
        let info = TensorInfo { dtype, shape: shape.clone(), data_offsets: (start, end) };
        infos.push((name.clone(), info));
    }
    let format = [(FORMAT_KEY.to_owned(), FORMAT_VERSION.to_string())].into_iter().collect();
    let metadata =
        Metadata::new(Some(format), infos).map_err(|error| io::Error::other(error.to_string()))?;
    let mut header = serde_json::to_vec(&metadata)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    if header.len() > MAX_HEADER_BYTES {
        return Err(io::Error::other(
            "the list of tables and tensors would take over 100 MB, and could not be read back",
        ));
    }
    Ok(header)
}

/// An open file whose header describes it, and has a format version that this release reads.
pub(super) struct CheckpointFile {
    /// The bytes that follow the header.
    data: Piece,
    metadata: Metadata,
}

impl Source for Mutex<File> {
    fn read(&self, start: usize, bytes: &mut [u8]) -> io::Result<()> {
        let mut file = self.lock();
        file.seek(SeekFrom::Start(start as u64))?;
        file.read_exact(bytes)
    }
}

/// The bytes of a file, left in it. They stay readable when a later checkpoint has it removed.
fn bytes_of(path: &Path) -> io::Result<Piece> {
    let file = File::open(path)?;
    let len = file.metadata()?.len().try_into().map_err(io::Error::other)?;
    Ok(Piece::Away { source: Arc::new(Mutex::new(file)), start: 0, dtype: Dtype::U8, len })
}

fn has_right_checksum(file: &Piece) -> io::Result<bool> {
    let Some(end) = file.len().checked_sub(CHECKSUM_BYTES) else { return Ok(false) };
    let mut checksum = crc32fast::Hasher::new();
    for chunk in file.slice(0..end).chunks() {
        checksum.update(chunk.fetch()?.bytes());
    }
    Ok(checksum.finalize().to_le_bytes() == file.slice(end..file.len()).fetch()?.bytes())
}

impl CheckpointFile {
    /// Opens a file that this run has just written.
    pub fn open(path: &Path) -> Result<Self, Unusable> {
        Self::read_header(&bytes_of(path)?)
    }

    /// Opens any file, and goes through it once for the checksum.
    pub fn verify(path: &Path) -> Result<Self, Unusable> {
        let file = bytes_of(path)?;
        // A large foreign file is refused without being read.
        let prefix = file.slice(0..file.len().min(PREFIX_BYTES)).fetch()?;
        if !prefix.bytes().windows(FORMAT_KEY.len()).any(|window| window == FORMAT_KEY.as_bytes()) {
            return Err(Unusable::Damaged("is damaged, or is not a trainyard checkpoint".into()));
        }
        if !has_right_checksum(&file)? {
            return Err(Unusable::Damaged("is damaged or cut short: its checksum is wrong".into()));
        }
        Self::read_header(&file)
    }

    /// `SafeTensors::read_metadata` would do this, but it needs the whole file in memory.
    fn read_header(file: &Piece) -> Result<Self, Unusable> {
        let length: u64 = bytemuck::pod_read_unaligned(file.slice(0..8).fetch()?.bytes());
        let end = usize::try_from(length.saturating_add(8)).ok().filter(|&end| end <= file.len());
        let end = end.ok_or_else(|| Unusable::damaged("its header's length is wrong"))?;
        let header = file.slice(8..end).fetch()?;
        check_format(header.bytes())?;
        let metadata: Metadata =
            serde_json::from_slice(header.bytes()).map_err(Unusable::damaged)?;
        let data = file.slice(end..file.len());
        if metadata.data_len() != data.len() {
            return Err(Unusable::damaged("its tensors do not add up to its size"));
        }
        Ok(CheckpointFile { data, metadata })
    }

    /// The tensor that has this name and type, left in the file.
    pub fn tensor(&self, name: &str, dtype: Dtype) -> Option<Piece> {
        let info = self.metadata.info(name).filter(|info| info.dtype == tensor_dtype(dtype))?;
        let (start, end) = info.data_offsets;
        self.data.slice(start..end).cast(dtype)
    }
}

/// Checks the format version. It parses nothing else, since this release may not understand the
/// rest of a newer header.
fn check_format(header: &[u8]) -> Result<(), Unusable> {
    #[derive(Deserialize)]
    struct AnyFormat {
        #[serde(rename = "__metadata__")]
        metadata: BTreeMap<String, String>,
    }
    let AnyFormat { metadata } = serde_json::from_slice(header).map_err(Unusable::damaged)?;
    match metadata.get(FORMAT_KEY).and_then(|format| format.parse::<u32>().ok()) {
        None | Some(0) => Err(Unusable::damaged("it has no format version")),
        Some(1..=FORMAT_VERSION) => Ok(()),
        Some(newer) => Err(Unusable::Unreadable(format!(
            "has the newer format {newer}, and this release reads up to format {FORMAT_VERSION}; upgrade trainyard"
        ))),
    }
}
