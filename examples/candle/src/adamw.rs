//! AdamW on flat vectors. Candle's keeps its moments private, so they could be neither saved nor
//! divided among workers. The constants are its defaults.

const BETAS: [f32; 2] = [0.9, 0.999];
const EPSILON: f32 = 1e-8;
const WEIGHT_DECAY: f32 = 0.01;

pub struct AdamW {
    pub steps: u64,
    pub moments: [Vec<f32>; 2],
}

impl AdamW {
    pub fn new(len: usize) -> AdamW {
        AdamW { steps: 0, moments: [vec![0.0; len], vec![0.0; len]] }
    }

    pub fn step(&mut self, weights: &mut [f32], gradient: &[f32], rate: f32) {
        self.steps += 1;
        let unbias =
            BETAS.map(|beta| (1.0 - f64::from(beta).powf(self.steps as f64)).recip() as f32);
        let [first, second] = &mut self.moments;
        let moments = first.iter_mut().zip(second);
        for ((weight, slope), (first, second)) in weights.iter_mut().zip(gradient).zip(moments) {
            *first = BETAS[0] * *first + (1.0 - BETAS[0]) * slope;
            *second = BETAS[1] * *second + (1.0 - BETAS[1]) * slope * slope;
            let direction = *first * unbias[0] / ((*second * unbias[1]).sqrt() + EPSILON);
            *weight -= rate * (direction + WEIGHT_DECAY * *weight);
        }
    }
}
