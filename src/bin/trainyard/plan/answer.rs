//! The answer in words and tables, for the terminal and for the report.

use std::fmt;

use indicatif::HumanCount;
use itertools::Itertools;
use trainyard::plan::{
    Checkpointing, Layout, Memory, Plan, Prediction, Shortfall, Times, Workload,
};
use trainyard::report::Report;

use super::args::PlanArgs;
use super::{name, with_flags};
use crate::text::{TextTable, topics};
use crate::units::{show_bytes, show_count, show_percent, show_seconds, show_span};

/// Above this share of its memory, fragmentation may well make a real GPU run out.
const TIGHT: f64 = 0.95;
const NO_REMEDY: &str = "More GPUs do not help at this batch; it takes that much --memory, a \
    shorter --sequence or a smaller model";

pub struct PlanAnswer<'a> {
    pub args: &'a PlanArgs,
    pub job: Workload,
    pub plan: Plan,
}

impl PlanAnswer<'_> {
    pub fn report(&self) -> Report {
        let mut report = Report::new("How to lay this model out");
        if let verdict @ [_, ..] = &self.verdict()[..] {
            report = report.verdict(verdict.join(" ")).note(self.flags().join("\n"));
        }
        for advice in self.advice() {
            report = report.verdict(advice);
        }
        for (title, table) in self.tables() {
            report = table.add_to(report.note(title));
        }
        report.note(self.assumptions())
    }

    /// What would fit, for each size of cluster on which nothing does.
    pub fn advice(&self) -> Vec<String> {
        let advise = |Shortfall { gpus, needed_bytes, remedies, .. }: &Shortfall| {
            let remedy = match remedies.iter().map(flags_of).join(", or with ").as_str() {
                "" => NO_REMEDY.to_owned(),
                ways => format!("It would fit with {ways}"),
            };
            let [needs, has] = [*needed_bytes as f64, self.job.gpu.memory].map(show_bytes);
            let lack = format!("a GPU needs at least {needs} and has {has}");
            format!("With --gpus {gpus} it does not fit: {lack}. {remedy}.")
        };
        self.plan.shortfalls.iter().map(advise).collect()
    }

    pub fn assumptions(&self) -> String {
        let Workload { model, gpu, batch, sequence, flash, sync_every, .. } = &self.job;
        let parameters = HumanCount(model.parameters() as u64);
        let sizes = format!("{} with {parameters} parameters\n{model}", model.family());
        let with = if *flash { "with" } else { "without" };
        let mut training = format!(
            "{batch} sequences of {sequence} tokens a step, in bf16 with Adam, {with} flash attention"
        );
        if *sync_every > 1 {
            training += &format!(
                "\nsites average their weights every {sync_every} steps; what that does to the loss \
                 is not modelled"
            );
        }
        let (name, ..) = self.args.gpu.preset();
        let peak = gpu.peak / 1e12;
        let [memory, rate, runtime] =
            [gpu.memory, gpu.memory_bandwidth, Memory::RUNTIME as f64].map(show_bytes);
        let matrix = show_percent(gpu.matrix_share, 0);
        let attention = show_percent(gpu.attention_share, 0);
        let margin = show_percent(Prediction::MARGIN, 0);
        let device = format!(
            "{name}: {peak} TFLOPS, {memory} at {rate}/s, of which the runtime takes {runtime}\n\
             matrix products reach {matrix} of that peak, and flash attention {attention}"
        );
        let Plan { possible, fitting, predictions, .. } = &self.plan;
        let simulated = predictions.len();
        let search =
            format!("layouts: {possible} possible, {fitting} within memory, {simulated} simulated");
        let median = show_percent(Prediction::MEDIAN_ERROR, 1);
        let scope = if self.args.gpu.is_measured() {
            "those steps had at most 512 GPUs, one site, a fast network and kernels of 2023"
        } else {
            "those were on A100s and H100s; nothing checks the device that your flags describe"
        };
        let error = format!(
            "on measured steps left out of the fit, the median error is {median}, and 9 in 10 are \
             within {margin}\nso two layouts that are closer than that may come in either order\n{scope}"
        );
        let cluster = self.args.describe_cluster(&self.job).join("\n");
        topics([
            ("Model", sizes),
            ("Training", training),
            ("GPU", device),
            ("Cluster", cluster),
            ("Search", search),
            ("Error", error),
        ])
    }

    fn verdict(&self) -> Vec<String> {
        let all = &self.plan.predictions;
        let Some(best) = all.first().filter(|best| best.fits) else { return Vec::new() };
        let step = show_seconds(best.step_seconds);
        let peak = show_percent(best.peak_share, 0);
        let memory = show_bytes(best.memory_bytes as f64);
        let figures = format!("{step} a step, at {peak} of the peak and with {memory} on a GPU");
        let margin = show_percent(Prediction::MARGIN, 0);
        let mut lines = match (all.len(), self.flags().len()) {
            (1, _) => vec![format!("It fits, and takes {figures}.")],
            (_, 1) => vec![format!("A is the quickest: {figures}.")],
            (_, count) => vec![
                format!(
                    "The {count} layouts marked * are within {margin}, which is too close for this \
                     model to rank: time them on the cluster."
                ),
                format!("A takes {figures}."),
            ],
        };
        if self.is_tight(best) {
            lines.push("That barely fits, so a real run may be short of memory.".into());
        }
        if let Some(Checkpointing { steps, seconds, kept_share, .. }) = best.checkpointing {
            let every = format!("{} ({})", show_count(steps as usize, "step"), show_span(seconds));
            let kept = format!("which keeps {} of the time", show_percent(kept_share, 1));
            lines.push(format!("With A, checkpoint every {every}, {kept}."));
        }
        lines
    }

    /// The flags of the layouts that the verdict names, a line each.
    fn flags(&self) -> Vec<String> {
        let named = self.plan.predictions.iter().take_while(|row| row.close_to_best).enumerate();
        named.map(|(index, row)| format!("{}: {}", letters(index), flags_of(&row.layout))).collect()
    }

    fn is_tight(&self, row: &Prediction) -> bool {
        row.memory_bytes as f64 > TIGHT * self.job.gpu.memory
    }

    /// A table whose first column labels the layouts.
    fn labelled(&self) -> TextTable<'_, Prediction> {
        let has_tie = self.flags().len() > 1;
        let mut labels = (0..).map(letters);
        let mut table = TextTable::new(&self.plan.predictions);
        table.add("", |row| {
            labels.next().unwrap_or_default() + if has_tie && row.close_to_best { " *" } else { "" }
        });
        table
    }

    /// Each table comes with its title.
    fn tables(&self) -> Vec<(&str, TextTable<'_, Prediction>)> {
        if self.plan.predictions.is_empty() {
            return Vec::new();
        }
        let mut layouts = self.labelled();
        layouts.add("step", |row| show_seconds(row.step_seconds));
        layouts.add("GPUs", |row| row.layout.gpus);
        layouts.add("data", |row| row.layout.data);
        layouts.add("tensor", |row| row.layout.tensor);
        layouts.add("pipeline", |row| row.layout.pipeline);
        layouts.add("interleave", |row| row.layout.interleave);
        layouts.add("sharding", |row| name(row.layout.sharding));
        layouts.add("micro-batch", |row| row.layout.micro_batch);
        layouts.add("recompute", |row| name(row.layout.recompute));

        let mut speed = self.labelled();
        speed.add("tokens/s", |row| HumanCount(row.tokens_per_second.round() as u64));
        speed.add("of peak", |row| show_percent(row.peak_share, 0));
        if self.job.crashes.is_some() {
            let best = |row: &Prediction| row.checkpointing.expect("the workload has crashes");
            speed.add("checkpoint every", |row| show_count(best(row).steps as usize, "step"));
            speed.add("time kept", |row| show_percent(best(row).kept_share, 1));
        }
        if self.job.tokens.is_some() {
            speed.add("days", |row| match row.days {
                Some(days) if days < 1e6 => format!("{days:.*}", if days < 1.0 { 3 } else { 1 }),
                _ => "over a million".into(),
            });
        }

        let mut time = self.labelled();
        let mut part = |header, seconds: fn(Times) -> f64| {
            if self.plan.predictions.iter().any(|row| seconds(row.seconds) > 0.0) {
                time.add(header, |row| show_percent(seconds(row.seconds) / row.step_seconds, 1));
            }
        };
        part("computing", |times| times.computing);
        part("tensor", |times| times.tensor);
        part("pipeline", |times| times.pipeline);
        part("data", |times| times.data);
        part("sites", |times| times.sites);
        part("bubble", |times| times.bubble);

        let gb = |bytes: u64| format!("{:.1}", bytes as f64 / 1e9);
        let mut memory = self.labelled();
        memory.add("total", |row| gb(row.memory_bytes));
        memory.add("fits", |row| match (row.fits, self.is_tight(row)) {
            (true, false) => "yes",
            (true, true) => "barely",
            (false, _) => "no",
        });
        memory.add("weights", |row| gb(row.memory.weights));
        memory.add("gradients", |row| gb(row.memory.gradients));
        memory.add("optimizer", |row| gb(row.memory.optimizer));
        memory.add("activations", |row| gb(row.memory.activations));
        memory.add("runtime", |row| gb(row.memory.runtime));
        vec![
            ("Layouts", layouts),
            ("Speed", speed),
            ("Where a step goes (traffic counts where it is exposed)", time),
            ("Memory of the fullest GPU, in GB", memory),
        ]
    }
}

impl fmt::Display for PlanAnswer<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "{}", self.assumptions())?;
        for (title, table) in self.tables() {
            writeln!(f, "\n{title}\n{table}")?;
        }
        write!(f, "\n{}", [self.verdict(), self.flags(), self.advice()].concat().join("\n"))
    }
}

fn flags_of(layout: &Layout) -> String {
    format!("--gpus {} {}", layout.gpus, with_flags(layout))
}

/// Labels go from A to Z and then on to AA, since numbers would read as ranks.
fn letters(index: usize) -> String {
    let before = if index < 26 { String::new() } else { letters(index / 26 - 1) };
    format!("{before}{}", char::from(b'A' + (index % 26) as u8))
}
