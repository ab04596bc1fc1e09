//! The trainers' part of the newest checkpoint, and what each worker gets of it.

use std::sync::Arc;

use crate::payload::Data;
use crate::protocol::{Checkpoint, Saved, SavedTensors, Tensor, Verb, WorkerId, World};
use crate::settings::Settings;

#[derive(Default)]
pub(super) struct Newest {
    /// 0 while there is none.
    pub version: u64,
    /// The global state, and the local states of those who wrote it.
    states: Option<(Data, Arc<[Data]>)>,
    pub tensors: Arc<[Tensor]>,
    /// The local state that was last stored for each worker of this run.
    own: Vec<Option<Data>>,
    /// Whether the workers are in the coordinator's process, so that giving them all costs nothing.
    shares_memory: bool,
    /// Whether workers keep the tensors of the checkpoint that they last saw, to go back to after a crash.
    may_crash: bool,
}

impl Newest {
    pub fn new(settings: &Settings) -> Newest {
        Newest {
            shares_memory: settings.process.is_none(),
            may_crash: settings.has_crashes(),
            ..Newest::default()
        }
    }

    /// `writers` are those of the run's `workers` that the local states belong to. If there are none,
    /// as after a resize, each gets the state that all writers had in common.
    pub fn replace(&mut self, checkpoint: &Checkpoint, writers: Option<&World>, workers: usize) {
        let locals =
            Arc::<[_]>::from_iter(checkpoint.workers.iter().map(|worker| worker.local.clone()));
        self.tensors = checkpoint.tensors.clone();
        self.own.resize(workers, None);
        match writers {
            Some(world) => {
                for (id, local) in world.members().zip(&*locals) {
                    self.own[id.index()] = Some(local.clone());
                }
            }
            None => self.own.fill(common(&locals)),
        }
        self.version = checkpoint.version;
        self.states = Some((checkpoint.global.clone(), locals));
    }

    pub fn for_worker(&self, worker: WorkerId, verb: Verb) -> Option<Saved> {
        let (global, locals) = self.states.as_ref()?;
        let locals =
            (self.shares_memory || verb == Verb::LoadCheckpointAll).then(|| locals.clone());
        let local = self.own[worker.index()].clone();
        let own = |tensor: &Tensor| tensor.for_worker(worker.index(), self.own.len());
        let is_wanted = verb == Verb::LoadCheckpointTensors;
        let tensors = match self.may_crash || (is_wanted && self.shares_memory) {
            true => SavedTensors::Whole(self.tensors.clone()),
            false => {
                SavedTensors::Own(self.tensors.iter().filter(|_| is_wanted).map(own).collect())
            }
        };
        Some(Saved { version: self.version, global: global.clone(), local, locals, tensors })
    }

    /// A worker that was lost before it ever stored a local state gets the one that all have in
    /// common. If there is none, there is no checkpoint for it.
    pub fn after_loss(&self, worker: WorkerId, verb: Verb) -> Option<Arc<Saved>> {
        let mut saved = self.for_worker(worker, verb)?;
        saved.local = saved.local.or_else(|| common(&self.states.as_ref()?.1));
        // Without crashes nobody is lost, and this is a worker that loads again.
        let is_there = saved.local.is_some() || !self.may_crash;
        (is_there || verb == Verb::LoadCheckpointAll).then(|| Arc::new(saved))
    }
}

fn common(locals: &[Data]) -> Option<Data> {
    let first = locals.first()?;
    locals.iter().all(|local| local.bytes() == first.bytes()).then(|| first.clone())
}
