//! Makes a checkpoint fit another number of workers than the run has that writes or reads it.

use crate::protocol::{Checkpoint, Clock, World};

/// For a run of `workers`, which did not write it. `Err` says what it holds that cannot be divided anew.
pub(super) fn resize(checkpoint: &mut Checkpoint, workers: usize) -> Result<(), String> {
    if checkpoint.workers.iter().any(|worker| !worker.messages.is_empty()) {
        return Err("unreceived messages. Receive them before the checkpoint".to_owned());
    }
    for table in &mut checkpoint.tables {
        let name = &table.spec.name;
        if table.world.is_split() {
            return Err(format!(
                "table {name:?} of a split world. Keep its values in the local state, and divide \
                 that anew with load_checkpoint_all"
            ));
        }
        if !table.parts[0].pending.is_empty() {
            return Err(format!(
                "an unfinished Bsp round of table {name:?}. Have every worker make as many adds \
                 before the checkpoint"
            ));
        }
        table.clocks = vec![Clock::default(); workers];
    }
    Ok(())
}

/// Stores `writers`, who are fewer than the run's workers, as the whole of a smaller run. `Err` says
/// what has no place in that.
pub(super) fn renumber(checkpoint: &mut Checkpoint, writers: &World) -> Result<(), String> {
    let ids = Vec::from_iter(writers.members().map(|member| member.index()));
    for table in &mut checkpoint.tables {
        if table.world.is_split() {
            return Err(format!("table {:?} of a split world", table.spec.name));
        }
        table.clocks = ids.iter().map(|&id| table.clocks[id]).collect();
        for add in table.parts.iter_mut().flat_map(|part| &mut part.pending) {
            let rank = ids.binary_search(&add.rank);
            add.rank =
                rank.map_err(|_| format!("the unfinished Bsp round of rank {}", add.rank))?;
        }
    }
    checkpoint.worlds = vec![World::whole(ids.len())];
    Ok(())
}
