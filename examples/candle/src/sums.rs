//! Sums of the workers' gradients, sent exactly or in 8 bits.

use trainyard::{Op, Result, Worker};

/// The numbers that share a scale.
const BLOCK: usize = 256;

/// Levels from -127 to 127, and for each block what one level stands for.
type Quantised = (Vec<i8>, Vec<f32>);

fn quantise(values: &[f32]) -> Quantised {
    let (mut levels, mut scales) = (Vec::with_capacity(values.len()), Vec::new());
    for block in values.chunks(BLOCK) {
        let scale = block.iter().fold(0.0, |most, value| value.abs().max(most)) / 127.0;
        // In a block of zeros this is a NaN, which the cast makes zero.
        levels.extend(block.iter().map(|value| (value / scale).round() as i8));
        scales.push(scale);
    }
    (levels, scales)
}

fn restore((levels, scales): &Quantised) -> impl Iterator<Item = f32> {
    let blocks = levels.chunks(BLOCK).zip(scales);
    blocks.flat_map(|(block, scale)| block.iter().map(move |&level| f32::from(level) * scale))
}

/// This worker's `share` of the sum.
pub async fn share_of_sum(w: &Worker, own: Vec<f32>, in_8_bits: bool) -> Result<Vec<f32>> {
    if !in_8_bits {
        return w.reduce_scatter(own, Op::Sum).await;
    }
    // Levels of different scales cannot be added on the way, so each goes to its share's owner.
    // Shares are as even as they can be, and the longer ones come first.
    let (len, workers) = (own.len(), w.world_size());
    let start = |rank: usize| rank * (len / workers) + rank.min(len % workers);
    let parts = (0..workers).map(|rank| quantise(&own[start(rank)..start(rank + 1)]));
    let mut sum = vec![0.0; w.share(len).len()];
    for part in w.alltoall(parts.collect()).await? {
        sum.iter_mut().zip(restore(&part)).for_each(|(sum, value)| *sum += value);
    }
    Ok(sum)
}

/// The whole sum, with the same bits on every worker.
pub async fn sum(w: &Worker, own: Vec<f32>, in_8_bits: bool) -> Result<Vec<f32>> {
    if !in_8_bits {
        return w.allreduce_owned(own, Op::Sum).await;
    }
    let share = share_of_sum(w, own, true).await?;
    Ok(w.allgather(quantise(&share)).await?.iter().flat_map(restore).collect())
}
