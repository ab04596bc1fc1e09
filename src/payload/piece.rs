//! Elements of a checkpoint, which may be left where they are until they are needed.

use std::ops::Range;
use std::sync::Arc;
use std::{fmt, io};

use super::data::Data;
use crate::number::Dtype;

/// A piece is processed this many bytes at a time, so that they stay in the cache between two uses.
const CHUNK_BYTES: usize = 1 << 20;

/// A run of elements of one type. Only under MPI is one ever away, and an engine fetches it before a
/// worker or a shard sees it. The coordinator cuts and orders pieces without looking into them.
#[derive(Clone)]
#[cfg_attr(feature = "mpi", derive(serde::Serialize, serde::Deserialize))]
pub(crate) enum Piece {
    Here(Data),
    /// `len` elements, from byte `start` of the source.
    #[cfg_attr(feature = "mpi", serde(skip))]
    Away {
        source: Arc<dyn Source>,
        start: usize,
        dtype: Dtype,
        len: usize,
    },
}

/// A file, or the memory of another process.
pub(crate) trait Source: Send + Sync {
    /// Fills `bytes` with those from `start` on. It blocks.
    fn read(&self, start: usize, bytes: &mut [u8]) -> io::Result<()>;
}

impl From<Data> for Piece {
    fn from(data: Data) -> Piece {
        Piece::Here(data)
    }
}

impl Piece {
    pub fn dtype(&self) -> Dtype {
        match self {
            Piece::Here(data) => data.dtype(),
            Piece::Away { dtype, .. } => *dtype,
        }
    }

    pub fn len(&self) -> usize {
        match self {
            Piece::Here(data) => data.len(),
            Piece::Away { len, .. } => *len,
        }
    }

    pub fn size(&self) -> usize {
        self.len() * self.dtype().size()
    }

    pub fn is_away(&self) -> bool {
        matches!(self, Piece::Away { .. })
    }

    /// A part, without a copy or a read.
    pub fn slice(&self, range: Range<usize>) -> Piece {
        match self {
            Piece::Here(data) => Piece::Here(data.slice(range)),
            &Piece::Away { ref source, start, dtype, .. } => {
                let start = start + range.start * dtype.size();
                Piece::Away { source: source.clone(), start, dtype, len: range.len() }
            }
        }
    }

    /// The same bytes as elements of another type. It is `None` unless the piece is away and holds a
    /// whole number of them.
    pub fn cast(self, dtype: Dtype) -> Option<Piece> {
        let size = self.size();
        let Piece::Away { source, start, .. } = self else { return None };
        let len = size / dtype.size();
        (len * dtype.size() == size).then_some(Piece::Away { source, start, dtype, len })
    }

    /// The elements of a piece that is known to be here.
    pub fn data(&self) -> &Data {
        match self {
            Piece::Here(data) => data,
            Piece::Away { .. } => unreachable!("the engine fetches a piece before it delivers it"),
        }
    }

    pub fn into_data(self) -> Data {
        self.data().clone()
    }

    /// The parts one after the other. There is at least one, and all are here.
    pub fn join<'a>(parts: impl Iterator<Item = &'a Piece>) -> Piece {
        Piece::Here(Data::join(&Vec::from_iter(parts.map(|part| part.data().clone()))))
    }

    /// The elements, from wherever they are. If memory is refused, the error is `OutOfMemory`.
    pub fn fetch(&self) -> io::Result<Data> {
        let Piece::Away { source, start, dtype, len } = self else {
            return Ok(self.data().clone());
        };
        let mut data = Data::zeroed(*dtype, *len).ok_or_else(|| {
            let why = format!("there is no memory for {} bytes", self.size());
            io::Error::new(io::ErrorKind::OutOfMemory, why)
        })?;
        source.read(*start, data.bytes_mut())?;
        Ok(data)
    }

    /// Consecutive parts, each small enough to fetch whatever the size of the whole.
    pub fn chunks(&self) -> impl Iterator<Item = Piece> {
        let step = CHUNK_BYTES / self.dtype().size();
        (0..self.len()).step_by(step).map(move |at| self.slice(at..self.len().min(at + step)))
    }

    /// The first element whose bits differ from those in `other`, which has this type and length.
    pub fn first_difference(&self, other: &Piece) -> io::Result<Option<usize>> {
        let mut before = 0;
        for (own, other) in self.chunks().zip(other.chunks()) {
            let (own, other) = (own.fetch()?, other.fetch()?);
            if own.bytes() != other.bytes() {
                let same = own.bytes().iter().zip(other.bytes()).take_while(|(a, b)| a == b);
                return Ok(Some(before + same.count() / own.dtype().size()));
            }
            before += own.len();
        }
        Ok(None)
    }
}

impl fmt::Debug for Piece {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}[{}]", self.dtype(), self.len())
    }
}
