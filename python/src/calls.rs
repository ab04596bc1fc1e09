//! Turns a rank's call into the library's. Tensors are bytes here, except in reductions.

use std::cell::RefCell;
use std::collections::HashMap;
use std::future::ready;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytemuck::Pod;
use futures_channel::oneshot;
use futures_util::future::LocalBoxFuture;
use futures_util::{FutureExt, TryFutureExt};
use pyo3::prelude::*;
use trainyard::binding::Note;
use trainyard::half::{bf16, f16};
use trainyard::ndarray::ArcArray1;
use trainyard::{Error, ErrorKind, Number, Op, Result, Worker};

use crate::failure::Description;
use crate::memory::{MemoryFile, Part};

pub type CallId = u64;

/// PyTorch's tags are never negative and fit an `i32`, so no rank sends with this one.
const UNUSED_TAG: u32 = u32::MAX;

/// As in `_protocol.py`, the world that has only the rank itself.
const ALONE: CallId = CallId::MAX;

/// `Call` in `_protocol.py`, which explains the fields.
#[derive(FromPyObject)]
pub struct Call {
    pub id: CallId,
    verb: String,
    name: String,
    world: CallId,
    site: (String, u32),
    offset: u64,
    sizes: Vec<usize>,
    dtype: String,
    op: String,
    peer: Option<usize>,
    tag: u32,
    seconds: f64,
    members: Vec<usize>,
    running: Option<Vec<usize>>,
    signal: Option<Py<Signal>>,
    order_keys: Option<(u64, u64)>,
    is_crash_point: bool,
    traffic: Option<u64>,
}

/// What a finished call gives to its rank.
#[pyclass(frozen)]
#[derive(Default)]
pub struct Outcome {
    /// The rank in the group from which a message has come.
    #[pyo3(get)]
    sender: Option<usize>,
    /// These stay the simulator's arrays, which all receivers share, until the rank wants them.
    pub parts: Vec<Box<dyn Part>>,
    /// For each part, the call that has sent it, unless the call's name ensures that it fits.
    sources: Vec<Note>,
}

#[pymethods]
impl Outcome {
    #[getter]
    fn sizes(&self) -> Vec<usize> {
        self.parts.iter().map(|part| part.bytes().len()).collect()
    }

    #[getter]
    fn sources(&self) -> Vec<Option<&Description>> {
        self.sources.iter().map(Note::get).collect()
    }
}

type Pending<'a> = LocalBoxFuture<'a, Result<Outcome>>;

/// A rank's process groups, each under the id of the call that made it. The default group has 0.
pub struct Worlds {
    whole: Worker,
    groups: RefCell<HashMap<CallId, World>>,
}

#[derive(Clone)]
struct World {
    /// It has only the members that run.
    worker: Worker,
    /// All members, in rising order.
    members: Arc<[usize]>,
}

impl Worlds {
    pub fn new(whole: &Worker) -> Self {
        let world = World { worker: whole.clone(), members: (0..whole.world_size()).collect() };
        Worlds { whole: whole.clone(), groups: RefCell::new(HashMap::from([(0, world)])) }
    }

    /// For a job of which only some ranks are `running`.
    pub async fn of_some(whole: &Worker, running: &[usize]) -> Result<Self> {
        let members: Arc<[usize]> = (0..whole.world_size()).collect();
        let making = whole.named("twins").crash_point(false);
        let mut groups = HashMap::new();
        for (id, ranks) in [(0, running), (ALONE, &[whole.rank()])] {
            groups
                .insert(id, World { worker: making.group(ranks).await?, members: members.clone() });
        }
        Ok(Worlds { whole: whole.clone(), groups: RefCell::new(groups) })
    }
}

/// Lets the host tell a waiting rank something, in no simulated time: that a key of a store is
/// there, or that its timeout is going to pass.
#[pyclass(frozen)]
pub struct Signal {
    sender: Mutex<Option<oneshot::Sender<()>>>,
    receiver: Mutex<Option<oneshot::Receiver<()>>>,
}

#[pymethods]
impl Signal {
    #[new]
    fn new() -> Self {
        let (sender, receiver) = oneshot::channel();
        Signal { sender: Mutex::new(Some(sender)), receiver: Mutex::new(Some(receiver)) }
    }

    /// Dropping the sender wakes the receiver.
    fn fire(&self) {
        take(&self.sender);
    }
}

impl Signal {
    /// Only the first to ask has to wait.
    pub async fn fired(&self) {
        if let Some(receiver) = take(&self.receiver) {
            let _ = receiver.await;
        }
    }
}

fn take<T>(slot: &Mutex<Option<T>>) -> Option<T> {
    slot.lock().ok()?.take()
}

impl Call {
    /// The `note` holds the call's description.
    pub fn start<'a>(
        self,
        note: Note,
        worlds: &'a Worlds,
        memory: &MemoryFile,
    ) -> Result<Pending<'a>> {
        let world =
            worlds.groups.borrow().get(&self.world).ok_or_else(|| self.malformed())?.clone();
        let worker = match self.verb.as_str() {
            // Its members are ranks of the whole job.
            "group" => &worlds.whole,
            _ => &world.worker,
        };
        let mut w = worker
            .named(&self.name)
            .called_at(&self.site.0, self.site.1)
            .crash_point(self.is_crash_point)
            .noted(note.clone());
        if let Some((line, variable)) = self.order_keys {
            w = w.ordered_by(line, variable);
        }
        if let Some(bytes) = self.traffic {
            w = match (self.verb.as_str(), self.sizes.first()) {
                ("send", Some(&carried)) => w.scaled(bytes as f64 / carried as f64),
                _ if self.members.is_empty() => w.timed_as(world.members, bytes)?,
                _ => w.timed_as(self.members.as_slice().into(), bytes)?,
            };
        }
        let mut pending = self.pending(w, note, worlds, memory)?;
        // A diagnosis counts a call as awaited once it has been polled.
        Ok(match pending.as_mut().now_or_never() {
            Some(outcome) => ready(outcome).boxed_local(),
            None => pending,
        })
    }

    fn pending<'a>(
        &self,
        w: Worker,
        note: Note,
        worlds: &'a Worlds,
        memory: &MemoryFile,
    ) -> Result<Pending<'a>> {
        let parts = || self.parts::<u8>(memory);
        let part = || self.part::<u8>(memory).map(ArcArray1::from);
        let peer = || self.peer.ok_or_else(|| self.malformed());
        let time = Duration::try_from_secs_f64(self.seconds).unwrap_or(Duration::MAX);
        Ok(match self.verb.as_str() {
            "spend" => w.spend(time).map(|()| Ok(nothing(()))).boxed_local(),
            "sleep" | "poll" | "compute" => w.sleep(time).map(|()| Ok(nothing(()))).boxed_local(),
            "barrier" => w.barrier().map_value(nothing).boxed_local(),
            "allreduce" | "reduce" | "reduce_scatter" => self.reduction(w, memory)?,
            "broadcast" => {
                let is_root = w.rank() == peer()?;
                let keep = move |bytes| many((!is_root).then_some(bytes));
                w.broadcast_shared(self.part::<u8>(memory)?, peer()?).map_value(keep).boxed_local()
            }
            "allgather" => {
                w.allgather(part()?).map_value(|all| many(all.iter().cloned())).boxed_local()
            }
            "alltoall" => {
                let parts = parts()?.into_iter().map(|part| (part, note.clone()));
                w.alltoall(parts.collect()).map_value(with_sources).boxed_local()
            }
            "gather" => w.gather(part()?, peer()?).map_value(many).boxed_local(),
            "scatter" => w.scatter(parts()?, peer()?).map_value(one).boxed_local(),
            "send" => w.send(peer()?, self.tag, (part()?, note)).map_value(nothing).boxed_local(),
            "recv" => match self.peer {
                Some(peer) => w.recv(peer, self.tag).map_value(move |message| (peer, message)),
                None => w.recv_any(self.tag),
            }
            .map_value(|(sender, message)| Outcome {
                sender: Some(sender),
                ..with_sources(vec![message])
            })
            .boxed_local(),
            "group" => {
                let id = self.id;
                let mut members = self.members.clone();
                members.sort_unstable();
                let members = members.into();
                let keep = move |worker| {
                    drop(worlds.groups.borrow_mut().insert(id, World { worker, members }))
                };
                w.group(self.running.as_ref().unwrap_or(&self.members))
                    .map_ok(keep)
                    .map_ok(nothing)
                    .boxed_local()
            }
            "store" => {
                let signal = self.signal.as_ref().and_then(|signal| take(&signal.get().receiver));
                let signal = signal.ok_or_else(|| self.malformed())?;
                // With a call open, the simulator counts the rank as waiting for the others. It
                // then reports a deadlock at once, and the trace shows the wait.
                let open_call = w.recv_any::<u8>(UNUSED_TAG);
                futures_util::future::select(signal, open_call)
                    .map(|_| Ok(nothing(())))
                    .boxed_local()
            }
            _ => return Err(self.malformed()),
        })
    }

    fn parts<E: Pod>(&self, memory: &MemoryFile) -> Result<Vec<ArcArray1<E>>> {
        Ok(memory.read(self.offset, &self.sizes)?.into_iter().map(ArcArray1::from).collect())
    }

    /// The only part, or an empty one if the call sends none.
    fn part<E: Pod>(&self, memory: &MemoryFile) -> Result<Vec<E>> {
        Ok(memory.read(self.offset, &self.sizes)?.pop().unwrap_or_default())
    }

    fn reduction(&self, w: Worker, memory: &MemoryFile) -> Result<Pending<'static>> {
        match self.dtype.as_str() {
            "float16" => self.reduction_of::<f16>(w, memory),
            "bfloat16" => self.reduction_of::<bf16>(w, memory),
            "float32" => self.reduction_of::<f32>(w, memory),
            "float64" => self.reduction_of::<f64>(w, memory),
            "int8" => self.reduction_of::<i8>(w, memory),
            "int16" => self.reduction_of::<i16>(w, memory),
            "int32" => self.reduction_of::<i32>(w, memory),
            "int64" => self.reduction_of::<i64>(w, memory),
            "uint8" => self.reduction_of::<u8>(w, memory),
            _ => Err(self.malformed()),
        }
    }

    fn reduction_of<E: Number + Pod>(
        &self,
        w: Worker,
        memory: &MemoryFile,
    ) -> Result<Pending<'static>> {
        let op = match self.op.as_str() {
            "SUM" => Op::Sum,
            "PRODUCT" => Op::Product,
            "MIN" => Op::Min,
            "MAX" => Op::Max,
            "BAND" => Op::BitAnd,
            "BOR" => Op::BitOr,
            "BXOR" => Op::BitXor,
            _ => return Err(self.malformed()),
        };
        let cells = self.part::<E>(memory)?;
        Ok(match self.verb.as_str() {
            "allreduce" => w.allreduce_owned(cells, op).map_value(|cells| one(cells.into())),
            // Of the other two, only `reduce` has a root.
            _ => w.reduce_shared(cells, op, self.peer).map_value(one),
        }
        .boxed_local())
    }

    fn malformed(&self) -> Error {
        Error::other(format!("trainyard_torch has a bug: the call {} is malformed", self.name))
            .with_kind(ErrorKind::Panic)
    }
}

fn nothing((): ()) -> Outcome {
    Outcome::default()
}

fn one<E: Pod + Send + Sync>(part: ArcArray1<E>) -> Outcome {
    many([part])
}

fn many<E: Pod + Send + Sync>(parts: impl IntoIterator<Item = ArcArray1<E>>) -> Outcome {
    let parts = parts.into_iter().map(|part| Box::new(part) as _);
    Outcome { parts: parts.collect(), ..Outcome::default() }
}

fn with_sources(parts: Vec<(ArcArray1<u8>, Note)>) -> Outcome {
    let (parts, sources): (Vec<_>, _) = parts.into_iter().unzip();
    Outcome { sources, ..many(parts) }
}
