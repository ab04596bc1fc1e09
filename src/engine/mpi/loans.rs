//! Moves a checkpoint's tables and tensors between processes a little at a time.
//!
//! An envelope leaves without its large pieces, which its sender keeps as a *loan*. The receiver puts
//! stand-ins in their place. Reading one asks the lender for those bytes and waits, and dropping the
//! last of a loan lets the lender forget it. So the coordinator holds no table or tensor: on a save the
//! file's writer reads from the workers and shards, and on a load they read from the file through rank 0.

use std::io;
use std::ops::Range;
use std::sync::{Arc, mpsc};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::commands::{Command, Commands};
use super::frame::{Frame, Lent, PieceAnswer, PieceRequest};
use crate::engine::spawn::spawn_detached;
use crate::error::{Error, ErrorKind, Result};
use crate::payload::{Data, Parcel, Piece, Source};
use crate::protocol::{
    Contribution, Envelope, Reply, RowsSnapshot, SavedTensors, Tensor, ToCoordinator, ToShard,
    ToWorker,
};

/// A piece up to this size travels in its envelope.
const SMALL_BYTES: usize = 1 << 10;
/// Every process may ask rank 0 at once, so this bounds the memory of all their answers together.
const ALL_ANSWERS_BYTES: usize = 32 << 20;
const ANSWER_BYTES: Range<usize> = 64 << 10..1 << 20;

pub(super) struct Loans {
    commands: Arc<Commands>,
    answer_bytes: usize,
    state: Mutex<Ledger>,
}

#[derive(Default)]
struct Ledger {
    /// The number of the last loan or request.
    count: u64,
    lent: FxHashMap<u64, Vec<Piece>>,
    waiting: FxHashMap<u64, mpsc::Sender<PieceAnswer>>,
    is_closed: bool,
}

impl Loans {
    pub fn new(processes: usize, commands: Arc<Commands>) -> Arc<Loans> {
        let answer_bytes = (ALL_ANSWERS_BYTES / processes).next_power_of_two();
        let answer_bytes = answer_bytes.clamp(ANSWER_BYTES.start, ANSWER_BYTES.end);
        Arc::new(Loans { commands, answer_bytes, state: Mutex::default() })
    }

    fn send(&self, to: usize, frame: &Frame) {
        self.commands.push(Command::Send(to, Parcel::of(frame)));
        self.commands.wake_mpi_thread();
    }

    /// Takes the large pieces out of an envelope, if it has any.
    pub fn lend(&self, envelope: &mut Envelope) -> Option<Lent> {
        let mut kept = Vec::new();
        let mut places = Vec::new();
        for (place, piece) in pieces(envelope).into_iter().enumerate() {
            if piece.is_away() || piece.size() > SMALL_BYTES {
                places.push((place, piece.dtype(), piece.len()));
                kept.push(std::mem::replace(piece, Data::from_slice::<u8>(&[]).into()));
            }
        }
        if kept.is_empty() {
            return None;
        }
        let mut state = self.state.lock();
        state.count += 1;
        let loan = state.count;
        state.lent.insert(loan, kept);
        Some(Lent { loan, places })
    }

    /// Puts stand-ins where the process `lender` has taken pieces out.
    pub fn borrow(self: &Arc<Self>, lender: usize, lent: Lent, envelope: &mut Envelope) {
        let loan = Arc::new(Loan { loans: self.clone(), lender, number: lent.loan });
        let mut pieces = pieces(envelope);
        for (index, (place, dtype, len)) in lent.places.into_iter().enumerate() {
            let source = Arc::new(Borrowed { loan: loan.clone(), index, element: dtype.size() });
            *pieces[place] = Piece::Away { source, start: 0, dtype, len };
        }
    }

    /// Answers the process `from`. The caller holds the session, and so must not wait for a piece
    /// that is itself away.
    pub fn on_request(self: &Arc<Self>, from: usize, request: PieceRequest) -> Result<()> {
        let PieceRequest { number, loan, index, elements } = request;
        // The loan is gone only if this process has closed, and the asker is then about to.
        let piece = self.state.lock().lent.get(&loan).map(|lent| lent[index].slice(elements));
        let Some(piece) = piece else { return Ok(()) };
        let loans = self.clone();
        let is_away = piece.is_away();
        let answer = move || {
            let answer = piece.fetch().map_err(|error| error.to_string());
            loans.send(from, &Frame::Answer(number, answer));
        };
        if is_away {
            return spawn_detached(answer);
        }
        answer();
        Ok(())
    }

    pub fn on_answer(&self, request: u64, answer: PieceAnswer) {
        if let Some(asker) = self.state.lock().waiting.remove(&request) {
            let _ = asker.send(answer);
        }
    }

    pub fn on_return(&self, loan: u64) {
        self.state.lock().lent.remove(&loan);
    }

    /// Some process has ended its run and answers no more, so every read fails from now on.
    pub fn close(&self) {
        let state = &mut *self.state.lock();
        *state = Ledger { count: state.count, is_closed: true, ..Ledger::default() };
    }
}

/// Brings all of an envelope's pieces here. It waits for other processes.
pub(super) fn fetch_all(mut envelope: Envelope) -> Result<Envelope> {
    for piece in pieces(&mut envelope) {
        let why = |cause| format!("the checkpoint cannot be loaded: {cause}");
        *piece =
            piece.fetch().map_err(|cause| Error::new(ErrorKind::Checkpoint, why(cause)))?.into();
    }
    Ok(envelope)
}

/// The pieces in an envelope, in an order that is the same for its sender and its receiver.
fn pieces(envelope: &mut Envelope) -> Vec<&mut Piece> {
    fn of_rows(rows: &mut RowsSnapshot) -> Vec<&mut Piece> {
        rows.state.iter_mut().chain([&mut rows.values, &mut rows.keys]).collect()
    }
    fn of_tensors(tensors: &mut [Tensor]) -> Vec<&mut Piece> {
        tensors.iter_mut().flat_map(|tensor| &mut tensor.pieces).map(|(_, piece)| piece).collect()
    }
    match envelope {
        Envelope::Coordinator(ToCoordinator::ShardSnapshot(_, rows))
        | Envelope::Shard(_, ToShard::Restore { snapshot: rows, .. }) => of_rows(rows),
        Envelope::Coordinator(ToCoordinator::Join(join)) => match &mut join.contribution {
            Contribution::State(state) => of_tensors(&mut state.tensors),
            _ => Vec::new(),
        },
        Envelope::Worker(_, ToWorker::Reply { reply: Reply::Saved(Some(saved)), .. }) => {
            match &mut Arc::make_mut(saved).tensors {
                SavedTensors::Own(tensors) => of_tensors(tensors),
                SavedTensors::Whole(_) => unreachable!("no worker under MPI is given all shares"),
            }
        }
        _ => Vec::new(),
    }
}

/// A loan, as its borrower holds it.
struct Loan {
    loans: Arc<Loans>,
    lender: usize,
    number: u64,
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.loans.send(self.lender, &Frame::Return(self.number));
    }
}

/// One piece of a loan.
struct Borrowed {
    loan: Arc<Loan>,
    index: usize,
    /// The bytes in an element.
    element: usize,
}

impl Source for Borrowed {
    fn read(&self, start: usize, bytes: &mut [u8]) -> io::Result<()> {
        let Loan { loans, lender, number: loan } = &*self.loan;
        let mut next = start / self.element;
        for bytes in bytes.chunks_mut(loans.answer_bytes) {
            let (asker, answers) = mpsc::channel();
            let mut state = loans.state.lock();
            state.count += 1;
            let number = state.count;
            let ended = || io::Error::other("the run has ended");
            if state.is_closed {
                return Err(ended());
            }
            state.waiting.insert(number, asker);
            drop(state);
            let elements = next..next + bytes.len() / self.element;
            next = elements.end;
            let request = PieceRequest { number, loan: *loan, index: self.index, elements };
            loans.send(*lender, &Frame::Request(request));
            let answer = answers.recv().map_err(|_| ended())?;
            bytes.copy_from_slice(answer.map_err(io::Error::other)?.bytes());
        }
        Ok(())
    }
}
