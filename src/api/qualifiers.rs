//! Handles whose calls have a name or a scale.

use std::sync::Arc;

use super::handle::Worker;
use crate::protocol::Labels;

/// Each of these gives a cheap handle on the same worker and world, whose calls are qualified. They
/// combine. A world that is made through such a handle starts unqualified.
impl Worker {
    /// Members of a collective must give the same name, or all give none; otherwise the run ends
    /// with a `Mismatch`. Diagnoses, spans and traces show the name, and a world that is made
    /// through this handle is known by it.
    ///
    /// ```
    /// use trainyard::{Cluster, Op};
    ///
    /// let swapped = Cluster::simulated(2).run(async |w| {
    ///     for layer in [w.rank(), 1 - w.rank()] {
    ///         w.named(&format!("layer {layer}")).allreduce(&mut [0.5; 100], Op::Mean).await?;
    ///     }
    ///     Ok(())
    /// });
    /// assert!(swapped.unwrap_err().to_string().contains(r#"rank 1  calls allreduce "layer 1""#));
    /// ```
    #[must_use = "it only qualifies the calls that are made through it"]
    pub fn named(&self, name: &str) -> Worker {
        self.clone().labelled(|labels| labels.name = Some(name.into()))
    }

    /// Payloads count as `factor` times their size, scalars too, in simulated time and in the byte
    /// statistics. This takes the place of [`payload_scale`](crate::Cluster::payload_scale) and of an
    /// earlier `scaled`, also for tables that are opened through the handle.
    ///
    /// Members of a collective must agree on it, or the run ends with a `Mismatch`. With a factor
    /// that is negative or not finite, each call is `InvalidInput`.
    ///
    /// ```
    /// use trainyard::{Cluster, Op};
    ///
    /// // This stands for 2 GB, and allocates nothing.
    /// let run = Cluster::simulated(2).run(async |w| w.scaled(2e9).allreduce(&mut 0u8, Op::Sum).await)?;
    /// assert_eq!(run.elapsed().as_millis(), 1600);
    /// # trainyard::Result::<()>::Ok(())
    /// ```
    #[must_use = "it only qualifies the calls that are made through it"]
    pub fn scaled(&self, factor: f64) -> Worker {
        self.clone().labelled(|labels| labels.scale = Some(factor))
    }

    /// The handle that a table keeps. The name and the place were those of its `open` alone.
    pub(super) fn for_table(mut self) -> Worker {
        self.site = None;
        if self.labels.is_some() { self.labelled(|labels| labels.name = None) } else { self }
    }

    pub(super) fn labelled(mut self, change: impl FnOnce(&mut Labels)) -> Worker {
        change(Arc::make_mut(self.labels.get_or_insert_default()));
        self
    }
}
