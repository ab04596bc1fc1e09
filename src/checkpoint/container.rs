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
use crate::payload::{Piece, Source};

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
pub(super) struct Tensor {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub parts: Vec<Piece>,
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
pub(super) fn write(file: File, tensors: &[Tensor]) -> io::Result<()> {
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

fn header(tensors: &[Tensor]) -> io::Result<Vec<u8>> {
    let checksum = Tensor {
        name: CHECKSUM.into(),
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
            "the list of tables and tensors would take over 100 MB, and could not be read back",
        ));
    }
    Ok(header)
}

/// An open file whose header describes it, and has a format version that this release reads.
pub(super) struct Contents {
    file: Arc<OpenFile>,
    metadata: Metadata,
}

/// It stays readable when a later checkpoint has it removed.
struct OpenFile {
    file: Mutex<File>,
    size: usize,
}

impl Source for OpenFile {
    fn read(&self, start: usize, bytes: &mut [u8]) -> io::Result<()> {
        let mut file = self.file.lock();
        file.seek(SeekFrom::Start(start as u64))?;
        file.read_exact(bytes)
    }
}

impl OpenFile {
    fn new(path: &Path) -> io::Result<Arc<OpenFile>> {
        let file = File::open(path)?;
        let size = file.metadata()?.len().try_into().map_err(io::Error::other)?;
        Ok(Arc::new(OpenFile { file: Mutex::new(file), size }))
    }

    fn bytes(self: &Arc<Self>) -> Piece {
        Piece::Away { source: self.clone(), start: 0, dtype: Dtype::U8, len: self.size }
    }
}

fn has_right_checksum(file: &Piece) -> io::Result<bool> {
    let Some(end) = file.len().checked_sub(CHECKSUM_BYTES) else { return Ok(false) };
    let mut checksum = crc32fast::Hasher::new();
    for chunk in file.slice(0..end).chunks() {
        checksum.update(chunk.fetch()?.bytes());
    }
    Ok(checksum.finalize().to_le_bytes() == file.slice(end..file.len()).fetch()?.bytes())
}

impl Contents {
    /// Opens a file that this run has just written.
    pub fn open(path: &Path) -> Result<Contents, Fault> {
        Contents::read_header(OpenFile::new(path).map_err(Fault::unreadable)?)
    }

    /// Opens any file, and goes through it once for the checksum.
    pub fn verify(path: &Path) -> Result<Contents, Fault> {
        let file = OpenFile::new(path).map_err(Fault::unreadable)?;
        // A large foreign file is refused without being read.
        let prefix = file.bytes().slice(0..file.size.min(PREFIX_BYTES));
        let prefix = prefix.fetch().map_err(Fault::unreadable)?;
        if !prefix.bytes().windows(FORMAT_KEY.len()).any(|window| window == FORMAT_KEY.as_bytes()) {
            return Err(Fault::Damaged("is damaged, or is not a trainyard checkpoint".to_owned()));
        }
        if !has_right_checksum(&file.bytes()).map_err(Fault::unreadable)? {
            return Err(Fault::Damaged(
                "is damaged or cut short: its checksum is wrong".to_owned(),
            ));
        }
        Contents::read_header(file)
    }

    /// `SafeTensors::read_metadata` would do this, but it needs the whole file in memory.
    fn read_header(file: Arc<OpenFile>) -> Result<Contents, Fault> {
        let mut length = [0; 8];
        file.read(0, &mut length).map_err(Fault::unreadable)?;
        let end = usize::try_from(u64::from_le_bytes(length).saturating_add(8)).ok();
        let end = end.filter(|&end| end <= file.size);
        let end = end.ok_or_else(|| Fault::damaged("its header's length is wrong"))?;
        let header = file.bytes().slice(length.len()..end).fetch().map_err(Fault::unreadable)?;
        check_format(header.bytes())?;
        let metadata: Metadata = serde_json::from_slice(header.bytes()).map_err(Fault::damaged)?;
        if metadata.data_len() != file.size - end {
            return Err(Fault::damaged("its tensors do not add up to its size"));
        }
        Ok(Contents { file, metadata })
    }

    /// The tensor that has this name and type, left in the file.
    pub fn tensor(&self, name: &str, dtype: Dtype) -> Option<Piece> {
        let info = self.metadata.info(name).filter(|info| info.dtype == tensor_dtype(dtype))?;
        let (start, end) = info.data_offsets;
        Some(Piece::Away {
            source: self.file.clone(),
            start: self.file.size - self.metadata.data_len() + start,
            dtype,
            len: (end - start) / dtype.size(),
        })
    }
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
