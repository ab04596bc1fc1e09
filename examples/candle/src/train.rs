//! The trainer: rounds of steps, each round ending in a checkpoint.

use anyhow::{Result, ensure};
use trainyard::{Op, Tensors, Worker};

use crate::adamw::AdamW;
use crate::glue::{self, Vars};
use crate::model::{Model, Size, up_to};
use crate::sums::{share_of_sum, sum};
use crate::text::Text;

/// DiLoCo's outer optimiser, which is SGD with Nesterov's momentum (Douillard and others, 2023).
pub const OUTER_RATE: f32 = 0.7;
pub const OUTER_MOMENTUM: f32 = 0.9;
const MOMENTS: [&str; 2] = ["adamw.first", "adamw.second"];
const VELOCITY: &str = "diloco.velocity";

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Method {
    /// Every worker sums the gradients and makes the whole step
    DataParallel,
    /// Every worker keeps the moments of its share of the weights, and steps that share
    Sharded,
    /// Every worker trains alone, and their moves are averaged once a round
    Diloco,
}

#[derive(Clone, Copy, clap::Args)]
pub struct Settings {
    /// How the workers share the training
    #[arg(long, default_value = "data-parallel")]
    pub method: Method,
    /// Send gradients as 8-bit levels
    #[arg(long)]
    pub eight_bit: bool,
    /// The step to train up to
    #[arg(long, default_value_t = 300)]
    pub steps: usize,
    /// Steps between checkpoints, and between DiLoCo's outer steps
    #[arg(long, default_value_t = 25, value_parser = up_to(1 << 30))]
    pub round: usize,
    /// Windows in a step, over all workers
    #[arg(long, default_value_t = 32, value_parser = up_to(1 << 16))]
    pub batch: usize,
    /// AdamW's learning rate
    #[arg(long, default_value_t = 0.005)]
    pub rate: f32,
    /// For the first weights and the order of the windows
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
    #[command(flatten)]
    pub size: Size,
}

/// All that a checkpoint holds.
struct State {
    /// The method, the model's size and the alphabet, which a resumed run must share.
    job: String,
    step: usize,
    weights: Vec<f32>,
    adamw: AdamW,
    /// That of DiLoCo's outer optimiser; otherwise empty.
    velocity: Vec<f32>,
}

/// Returns the flat weights, and records each round's mean loss as the series `loss`.
pub async fn train(w: Worker, text: &Text, settings: Settings) -> Result<Vec<f32>> {
    let Settings { method, eight_bit, steps, round, batch, rate, seed, size } = settings;
    ensure!(w.world_size() <= batch, "--batch {batch} leaves some workers without a window");
    let sampler = text.sampler(size.context, batch, seed)?;
    let model = Model::new(size, text.alphabet.len())?;
    let job = format!("{method:?}, {size:?}, alphabet {:?}", String::from_iter(&text.alphabet));
    let mut state = State::new(&w, job, model.first_weights(seed), method);
    state.load(&w, &model.vars).await?;
    glue::assign(&model.vars, &state.weights)?;

    while state.step < steps {
        let this_round = state.step..steps.min((state.step / round + 1) * round);
        let agreed = (method == Method::Diloco).then(|| state.weights.clone());
        let mut mean_loss = 0.0;
        for step in this_round.clone() {
            let windows = sampler.rows(&w, step as u64);
            let loss = model.loss(&text.batch(&windows, size.context)?)?;
            // Workers' parts of a batch may differ in size, and count accordingly.
            let part = windows.len() as f64 / batch as f64;
            mean_loss += f64::from(loss.to_scalar::<f32>()?) * part / this_round.len() as f64;
            let loss = if method == Method::Diloco { loss } else { (loss * part)? };
            let gradient = glue::gradient(&model.vars, &loss)?;
            let State { weights, adamw, .. } = &mut state;
            match method {
                Method::DataParallel => {
                    adamw.step(weights, &sum(&w, gradient, eight_bit).await?, rate)
                }
                Method::Sharded => {
                    let mut own = weights[w.share(weights.len())].to_vec();
                    adamw.step(&mut own, &share_of_sum(&w, gradient, eight_bit).await?, rate);
                    *weights = w.allgather(own).await?.concat();
                }
                Method::Diloco => adamw.step(weights, &gradient, rate),
            }
            glue::assign(&model.vars, weights)?;
        }
        if let Some(agreed) = agreed {
            state.outer_step(&w, agreed, eight_bit).await?;
            glue::assign(&model.vars, &state.weights)?;
        }
        state.step = this_round.end;
        w.allreduce(&mut mean_loss, Op::Sum).await?;
        ensure!(
            mean_loss.is_finite(),
            "the loss is {mean_loss} by step {}; lower --rate",
            state.step
        );
        if w.rank() == 0 {
            w.record("loss", state.step as u64, mean_loss);
            println!("step {:>5}  loss {mean_loss:.4}", state.step);
        }
        state.save(&w, &model.vars, method).await?;
    }
    Ok(state.weights)
}

impl State {
    fn new(w: &Worker, job: String, weights: Vec<f32>, method: Method) -> State {
        let len = weights.len();
        let adamw = AdamW::new(if method == Method::Sharded { w.share(len).len() } else { len });
        let velocity = vec![0.0; if method == Method::Diloco { len } else { 0 }];
        State { job, step: 0, weights, adamw, velocity }
    }

    /// The mean of the workers' moves away from the `agreed` weights is the outer gradient.
    async fn outer_step(&mut self, w: &Worker, agreed: Vec<f32>, eight_bit: bool) -> Result<()> {
        let moves = agreed.iter().zip(&self.weights).map(|(old, new)| old - new).collect();
        let moves = sum(w, moves, eight_bit).await?;
        self.weights = agreed;
        for ((weight, velocity), moved) in
            self.weights.iter_mut().zip(&mut self.velocity).zip(moves)
        {
            let slope = moved / w.world_size() as f32;
            *velocity = OUTER_MOMENTUM * *velocity + slope;
            *weight -= OUTER_RATE * (slope + OUTER_MOMENTUM * *velocity);
        }
        Ok(())
    }

    async fn save(&self, w: &Worker, vars: &Vars, method: Method) -> Result<()> {
        let mut tensors = Tensors::new();
        for (name, var) in vars {
            tensors.insert(name, glue::array(var)?);
        }
        for (name, moment) in MOMENTS.into_iter().zip(self.adamw.moments.clone()) {
            match method {
                Method::DataParallel => tensors.insert(name, moment),
                Method::Sharded | Method::Diloco => tensors.insert_share(name, moment),
            }
        }
        tensors.insert(VELOCITY, self.velocity.clone());
        Ok(w.checkpoint_tensors(&(&self.job, self.step, self.adamw.steps), &(), tensors).await?)
    }

    /// Takes on the newest checkpoint, if there is one.
    async fn load(&mut self, w: &Worker, vars: &Vars) -> Result<()> {
        let saved = w.load_checkpoint_tensors::<(String, usize, u64), ()>().await?;
        let Some(((job, step, steps), (), tensors)) = saved else { return Ok(()) };
        ensure!(
            job == self.job,
            "the checkpoint is of\n  {job}\nand this run is of\n  {}",
            self.job
        );
        let vector =
            |name| tensors.get::<f32>(name).map(|array| Vec::from_iter(array.iter().copied()));
        (self.step, self.weights) = (step, glue::weights(vars, &tensors)?);
        self.velocity = vector(VELOCITY)?;
        // DiLoCo's moments belong to their workers. On another number of those, they start afresh.
        let moments = [vector(MOMENTS[0])?, vector(MOMENTS[1])?];
        if moments[0].len() == self.adamw.moments[0].len() {
            self.adamw = AdamW { steps, moments };
        }
        Ok(())
    }
}
