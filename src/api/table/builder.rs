//! Describing a table and opening it.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use super::handle::{Table, check_room, check_shape};
use crate::api::call::Call;
use crate::api::handle::Worker;
use crate::error::{Error, ErrorKind, Result};
use crate::number::Number;
use crate::payload::{Data, Form, IntoMatrix};
use crate::protocol::{Contribution, Detail, Operation, Verb};
use crate::settings::{Consistency, TableSpec, Uniform, Updater};

/// The settings of a table that is about to be opened, from [`Worker::table`].
///
/// ```
/// use trainyard::{Cluster, Consistency, Updater, ndarray::array};
///
/// let run = Cluster::simulated(2).run(async |w| {
///     let table = w.table("weights", (2, 1)).init(array![[5.0], [7.0]]).shards(2);
///     let table = table.consistency(Consistency::Bsp).updater(Updater::sgd(0.5)).open().await?;
///     table.add(array![[1.0], [2.0]]).await
/// })?;
/// assert_eq!(run.table::<f64>("weights")?, array![[4.0], [5.0]]);
/// # trainyard::Result::<()>::Ok(())
/// ```
#[must_use = "the table exists only once it is opened"]
pub struct TableBuilder<E> {
    worker: Worker,
    name: Arc<str>,
    pub(super) has_keys: bool,
    shape: (usize, usize),
    uniform: Option<Uniform>,
    consistency: Option<Consistency>,
    shards: Option<usize>,
    updater: Option<Updater>,
    /// Only rank 0 keeps its value. A refusal waits for `open`.
    init: Result<Option<Data>>,
    element: PhantomData<E>,
}

impl Worker {
    /// Begins to describe the [`Table`] with this name and shape (rows, columns).
    pub fn table<E: Number>(&self, name: &str, shape: (usize, usize)) -> TableBuilder<E> {
        let mut worker = self.clone();
        if let Some(newest) =
            self.shared.rules().newest_world().filter(|_| !self.member.world.id.is_split())
        {
            worker.member = newest.clone();
        }
        TableBuilder {
            worker,
            name: name.into(),
            has_keys: false,
            shape,
            uniform: None,
            consistency: None,
            shards: None,
            updater: None,
            init: Ok(None),
            element: PhantomData,
        }
    }
}

impl<E: Number> TableBuilder<E> {
    /// The starting value, which is set and not added. Rank 0's is the one that counts.
    /// Default: zeros.
    pub fn init(mut self, value: impl IntoMatrix<E>) -> Self {
        let checked = check_init(&value, self.shape);
        self.init = checked.map(|()| (self.worker.rank() == 0).then(|| value.into_data()));
        self.uniform = None;
        self
    }

    /// In place of [`init`](Self::init): each row starts uniform within ±`bound`, as a function of the
    /// seed and its number alone. Each shard fills its own rows, so no worker holds the whole table.
    /// For floats only. All workers must give the same.
    pub fn init_uniform(mut self, bound: f64, seed: u64) -> Self {
        (self.init, self.uniform) = (Ok(None), Some(Uniform { bound, seed }));
        self
    }

    /// How far workers may drift apart. Default: [`Consistency::Async`].
    pub fn consistency(mut self, consistency: Consistency) -> Self {
        self.consistency = Some(consistency);
        self
    }

    /// How an add changes the values. Default: [`Updater::add`].
    pub fn updater(mut self, updater: Updater) -> Self {
        self.updater = Some(updater);
        self
    }

    /// The number of actors over which the rows are split, in contiguous ranges. Default: 1.
    pub fn shards(mut self, shards: usize) -> Self {
        self.shards = Some(shards);
        self
    }

    /// Opens the table: a collective, in which all workers must give the same settings.
    ///
    /// Opening a name again returns that table without a meeting. Its type, its shape and any
    /// setting that is given again must be the same, or the run ends with a `Mismatch`. A starting
    /// value is then ignored.
    ///
    /// # Errors
    /// `InvalidInput` for no shards, an initial value of another shape, an unfit bound or an unfit updater.
    /// `Limit` for over 1,000,000 shards, or a size that overflows or that the allocator refuses.
    #[track_caller]
    pub fn open(self) -> Call<'static, Table<E>> {
        let known = self.worker.shared.rules().open_table(self.worker.member.world.id, &self.name);
        let spec = Arc::new(self.spec(known.as_deref()));
        let signature =
            self.worker.signature(Verb::Open, Detail::Settings(spec.clone()), Form::Nothing);
        let checked = self.check(&spec, known.as_deref());
        let TableBuilder { worker, init, element, .. } = self;
        let ticket = worker.start_if(signature, checked.and(init), |init| {
            Operation::Collective(&worker.member, Contribution::Table { spec: spec.clone(), init })
        });
        ticket.then(move |index| {
            let name = Arc::from(&*spec.name);
            Ok(Table { worker: worker.for_table(), index, spec, name, rate: None, element })
        })
    }

    /// Settings that were not given are those of the `known` table, or else the defaults.
    fn spec(&self, known: Option<&TableSpec>) -> TableSpec {
        let consistency = self.consistency.or(known.map(|spec| spec.consistency));
        let updater = self.updater.as_ref().or(known.map(|spec| &spec.updater));
        TableSpec {
            name: self.name.clone(),
            dtype: E::DTYPE,
            has_keys: self.has_keys,
            uniform: known.map_or(self.uniform, |spec| spec.uniform),
            rows: self.shape.0,
            columns: self.shape.1,
            consistency: consistency.unwrap_or_default(),
            shards: self.shards.or(known.map(|spec| spec.shards)).unwrap_or(1),
            updater: updater.cloned().unwrap_or_default(),
        }
    }

    fn check(&self, spec: &TableSpec, known: Option<&TableSpec>) -> Result<()> {
        spec.check()?;
        self.init.as_ref().map_err(Error::clone)?;
        let Some(known) = known.filter(|&known| known != spec) else { return Ok(()) };
        let why = format!("it is already open as ({known}), and is now asked for as ({spec})");
        Err(Error::new(ErrorKind::Mismatch, why))
    }
}

fn check_init<E, M: IntoMatrix<E>>(value: &M, shape: (usize, usize)) -> Result<()> {
    const WHAT: &str = "the initial value";
    check_shape(WHAT, value.matrix_shape(), shape, "the table's")?;
    // An array that owns its cells needs no room for a copy.
    if std::mem::needs_drop::<M>() { Ok(()) } else { check_room::<E>(WHAT, shape) }
}

impl<E> fmt::Debug for TableBuilder<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut builder = f.debug_struct("TableBuilder");
        builder.field("name", &self.name).field("shape", &self.shape).finish_non_exhaustive()
    }
}
