//! The calls by which a trainer saves its state and gets it back.

use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::call::Call;
use super::handle::Worker;
use super::tensors::Tensors;
use crate::diagnosis;
use crate::error::{Error, ErrorKind, Result};
use crate::payload::{Data, Form, value};
use crate::protocol::{Contribution, Detail, Saved, TrainerState, Verb};

/// Checkpoints. A trainer that uses them has this shape, so that it can resume after a crash:
///
/// ```
/// # use trainyard::{Cluster, Crash, Op, Result, Worker};
/// async fn trainer(w: Worker) -> Result<f64> {
///     // Set-up, with any `split`, goes here.
///     let (mut total, ()) = w.load_checkpoint().await?.unwrap_or((0.0, ()));
///     for round in w.version()..10 {
///         let mut part = round as f64;
///         w.allreduce(&mut part, Op::Sum).await?;
///         total += part;
///         w.checkpoint(&total, &()).await?;
///     }
///     Ok(total)
/// }
///
/// let run = Cluster::simulated(2).crash(Crash::at_call(1, 8)).run(trainer)?;
/// assert_eq!(run.outputs(), [90.0, 90.0]);
/// # Result::<()>::Ok(())
/// ```
impl Worker {
    /// A collective that saves the trainer's state and raises [`version`](Self::version) by one.
    ///
    /// `local` is this worker's own. `global` must serialise to the same bytes on every worker, so
    /// use ordered maps; otherwise the run ends as `Diverged`. It must be the worker's only
    /// unfinished call from its start to its end; otherwise the run ends with a `Mismatch`. So it
    /// does if the run has crashes or a checkpoint directory, and
    /// [`load_checkpoint`](Self::load_checkpoint) has not come first. Under MPI it needs a
    /// [`checkpoint_dir`](crate::Cluster::checkpoint_dir).
    ///
    /// # Errors
    /// `InvalidInput` in a split world, or if the state does not serialise.
    #[track_caller]
    pub fn checkpoint(&self, global: &impl Serialize, local: &impl Serialize) -> Call<'static, ()> {
        self.save(Verb::Checkpoint, global, local, Tensors::new())
    }

    /// [`checkpoint`](Self::checkpoint), with arrays that are written as they are and never pass
    /// through serde.
    ///
    /// ```
    /// # use trainyard::{Cluster, Tensors};
    /// Cluster::simulated(2).run(async |w| {
    ///     w.load_checkpoint::<(), ()>().await?;
    ///     let mut tensors = Tensors::new();
    ///     tensors.insert("weights", vec![0.5f32; 4]);
    ///     tensors.insert_share("moments", vec![w.rank() as f32; 2]);
    ///     w.checkpoint_tensors(&(), &(), tensors).await?;
    ///
    ///     let ((), (), tensors) = w.load_checkpoint_tensors().await?.unwrap();
    ///     assert_eq!(tensors.get::<f32>("moments")?.sum(), 2.0 * w.rank() as f32);
    ///     Ok(())
    /// })?;
    /// # trainyard::Result::<()>::Ok(())
    /// ```
    ///
    /// Workers that disagree on the names, types or shapes end the run with a `Mismatch`.
    ///
    /// # Errors
    /// As for `checkpoint`, and `InvalidInput` for a name that the file needs; see [`Tensors`].
    #[track_caller]
    pub fn checkpoint_tensors(
        &self,
        global: &impl Serialize,
        local: &impl Serialize,
        tensors: Tensors,
    ) -> Call<'static, ()> {
        self.save(Verb::CheckpointTensors, global, local, tensors)
    }

    #[track_caller]
    fn save(
        &self,
        verb: Verb,
        global: &impl Serialize,
        local: &impl Serialize,
        tensors: Tensors,
    ) -> Call<'static, ()> {
        let signature = self.signature(verb, Detail::None, Form::Nothing);
        let state = || {
            Ok(Contribution::State(Box::new(TrainerState {
                global: value::encode(global)?,
                local: value::encode(local)?,
                tensors: tensors.into_list()?,
            })))
        };
        self.meet(signature, self.check_whole_world().and_then(|()| state()), |state| state).done()
    }

    /// The global and local state of the newest checkpoint, or `None` if there is none.
    ///
    /// The first call is a collective. With a [`checkpoint_dir`](crate::Cluster::checkpoint_dir),
    /// it also restores the stored tables and messages. A directory that cannot be resumed, or
    /// state that does not deserialise as the types asked for, ends the run with a `Checkpoint`
    /// error.
    ///
    /// # Errors
    /// `InvalidInput` in a split world, or while the first call is unfinished.
    #[track_caller]
    pub fn load_checkpoint<G: DeserializeOwned, L: DeserializeOwned>(
        &self,
    ) -> Call<'static, Option<(G, L)>> {
        self.load(Verb::LoadCheckpoint, |global, saved| Ok((global, own_local(saved)?)))
    }

    /// [`load_checkpoint`](Self::load_checkpoint), with the tensors. A checkpoint without any gives
    /// an empty [`Tensors`]. Shares are those of this handle's world.
    ///
    /// # Errors
    /// As for `load_checkpoint`.
    #[track_caller]
    pub fn load_checkpoint_tensors<G: DeserializeOwned, L: DeserializeOwned>(
        &self,
    ) -> Call<'static, Option<(G, L, Tensors)>> {
        let (rank, workers) = (self.rank(), self.world_size());
        self.load(Verb::LoadCheckpointTensors, move |global, saved| {
            Ok((global, own_local(saved)?, Tensors::loaded(&saved.tensors, rank, workers)))
        })
    }

    /// [`load_checkpoint`](Self::load_checkpoint), with the local state of every worker that wrote
    /// it, in rank order. Another number of workers can then divide it anew.
    ///
    /// # Errors
    /// As for `load_checkpoint`.
    #[track_caller]
    pub fn load_checkpoint_all<G: DeserializeOwned, L: DeserializeOwned>(
        &self,
    ) -> Call<'static, Option<(G, Vec<L>)>> {
        self.load(Verb::LoadCheckpointAll, |global, saved| {
            let locals = saved.locals.as_ref().expect("this call is answered with all");
            let locals = locals.iter().map(|local| read(local, "local", saved.version));
            Ok((global, locals.collect::<Result<_>>()?))
        })
    }

    #[track_caller]
    fn load<G: DeserializeOwned, T>(
        &self,
        verb: Verb,
        complete: impl FnOnce(G, &Saved) -> Result<T> + 'static,
    ) -> Call<'static, Option<T>> {
        let signature = self.signature(verb, Detail::None, Form::Nothing);
        let checked = match self.shared.rules().is_first_load_unfinished() {
            true => Err("the first load_checkpoint has not been awaited".to_owned()),
            false => Ok(()),
        };
        let checked = self.check_whole_world().and(checked);
        let ticket = self.meet(signature, checked, |()| Contribution::Nothing);
        ticket.then(|saved: Option<Arc<Saved>>| {
            let Some(saved) = saved else { return Ok(None) };
            complete(read(&saved.global, "global", saved.version)?, &saved).map(Some)
        })
    }

    /// The number of checkpoints taken so far, those of earlier runs and lives included once
    /// [`load_checkpoint`](Self::load_checkpoint) has returned.
    pub fn version(&self) -> u64 {
        self.shared.rules().version()
    }

    fn check_whole_world(&self) -> Result<(), String> {
        if self.member.world.id.is_split() {
            return Err("a split world has no checkpoints; use the trainer's own Worker".into());
        }
        Ok(())
    }
}

fn own_local<L: DeserializeOwned>(saved: &Saved) -> Result<L> {
    let local = saved.local.as_ref().ok_or_else(|| diagnosis::locals_differ(saved.version))?;
    read(local, "local", saved.version)
}

fn read<V: DeserializeOwned>(state: &Data, which: &str, version: u64) -> Result<V> {
    let unreadable = |why| format!("the {which} state of checkpoint {version} {why}");
    value::decode(state).map_err(|why| Error::new(ErrorKind::Checkpoint, unreadable(why)))
}
