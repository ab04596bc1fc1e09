//! The same training as candle alone does it, with its own AdamW: the reference for results and speed.

use anyhow::Result;
use candle_nn::{AdamW, Optimizer};
use trainyard::Cluster;

use crate::glue;
use crate::model::Model;
use crate::text::Text;
use crate::train::Settings;

/// Returns the flat weights.
pub fn train(text: &Text, settings: Settings) -> Result<Vec<f32>> {
    let Settings { steps, batch, rate, seed, size, .. } = settings;
    // Only the order of the windows comes from trainyard. A lone worker's share is the whole batch.
    let sampler = text.sampler(size.context, batch, seed)?;
    let batches = Cluster::simulated(1)
        .run(async |w| Ok(Vec::from_iter((0..steps as u64).map(|step| sampler.rows(&w, step)))))?;

    let model = Model::new(size, text.alphabet.len())?;
    glue::assign(&model.vars, &model.first_weights(seed))?;
    let mut adamw = AdamW::new_lr(model.vars.values().cloned().collect(), rate.into())?;
    for windows in &batches.outputs()[0] {
        adamw.backward_step(&model.loss(&text.batch(windows, size.context)?)?)?;
    }
    let arrays = model.vars.values().map(glue::array).collect::<Result<Vec<_>>>()?;
    Ok(arrays.into_iter().flatten().collect())
}
