//! What an answer rests on, and how far to trust it.

use indicatif::HumanCount;
use trainyard::plan::{Accuracy, Memory, Plan, Prediction, Workload};

use super::answer::PlanAnswer;
use super::name;
use crate::cli::text::topics;
use crate::cli::units::{show_bytes, show_percent};

impl PlanAnswer<'_> {
    pub fn assumptions(&self) -> String {
        let model = &self.job.model;
        let parameters = HumanCount(model.parameters() as u64);
        topics([
            ("Model", format!("{} with {parameters} parameters\n{model}", model.family())),
            ("Training", self.training()),
            ("GPU", self.device()),
            ("Cluster", self.args.describe_cluster(&self.job).join("\n")),
            ("Search", self.search()),
            ("Error", self.error()),
        ])
    }

    fn training(&self) -> String {
        let Workload { model, batch, sequence, flash, sync_every, framework, .. } = &self.job;
        let precision = name(self.job.precision);
        let with = if *flash { "with" } else { "without" };
        let mut lines = vec![format!(
            "{batch} sequences of {sequence} tokens a step, in {precision} with Adam, {with} flash attention"
        )];
        lines.push(match framework {
            Some(framework) => format!("the times and the memory are those of {}", framework.name),
            None => "with no --framework, the times are typical ones, and the memory is the most \
                that any framework needs"
                .into(),
        });
        if model.experts().is_some() {
            lines.push("every expert gets as many tokens; a real router's skew costs more".into());
        }
        if *sync_every > 1 {
            lines.push(format!(
                "sites average their weights every {sync_every} steps; what that does to the loss \
                 is not modelled"
            ));
        }
        lines.join("\n")
    }

    fn device(&self) -> String {
        let gpu = &self.job.gpu;
        let name = self.args.gpu.name();
        let peak = gpu.peak / 1e12;
        let [memory, rate, runtime] =
            [gpu.memory, gpu.memory_bandwidth, Memory::RUNTIME as f64].map(show_bytes);
        let matrix = show_percent(gpu.matrix_share, 0);
        let attention = show_percent(self.job.reached_attention_share(), 0);
        format!(
            "{name}: {peak} TFLOPS, {memory} at {rate}/s, of which the runtime takes {runtime}\n\
             matrix products reach {matrix} of that peak, and flash attention {attention}"
        )
    }

    fn search(&self) -> String {
        let Plan { possible, fitting, depending, predictions, .. } = &self.plan;
        let simulated = predictions.len();
        let mut text =
            format!("layouts: {possible} possible, {fitting} within memory, {simulated} simulated");
        if *depending > 0 {
            text +=
                &format!("\nfor {depending} more, it depends on the framework whether they fit");
        }
        text
    }

    fn error(&self) -> String {
        let Accuracy { median, nine_in_ten, runs, .. } = self.job.accuracy();
        let [median, most, margin] =
            [median, nine_in_ten, Prediction::MARGIN].map(|share| show_percent(share, 0));
        let mut lines = vec![
            format!(
                "on measured steps left out of the fit, the median error is {median}, and 9 in 10 are within {most}"
            ),
            format!("that is for {runs}"),
        ];
        if !self.args.gpu.is_measured() {
            lines.push("nothing checks the device that your flags describe".into());
        }
        if self.job.measured.is_some() {
            lines.push(
                "your measured step sets the level, so layouts like it should miss by less".into(),
            );
        }
        lines.push(format!("layouts within {margin} of each other may come in either order"));
        lines.join("\n")
    }
}
