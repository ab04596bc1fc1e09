//! The answer in words and tables, for the terminal and for the report.

use std::fmt;

use indicatif::HumanCount;
use itertools::Itertools;
use trainyard::plan::{Checkpointing, Layout, Plan, Prediction, Shortfall, Workload};
use trainyard::report::Report;

use super::args::PlanArgs;
use super::{name, with_flags};
use crate::cli::text::TextTable;
use crate::cli::units::{show_bytes, show_count, show_percent, show_seconds, show_span};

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
        report = self.add_bars(report);
        for (title, table) in self.tables() {
            report = table.add_to(report.note(title));
        }
        report.note(self.assumptions())
    }

    fn add_bars(&self, report: Report) -> Report {
        let rows = &self.plan.predictions;
        let Some(first) = rows.first() else { return report };
        let bars =
            |sizes: fn(&Prediction) -> Vec<f64>| (0..).map(letters).zip(rows.iter().map(sizes));
        let times = bars(|row| row.seconds.parts().map(|(_, seconds)| seconds).into());
        let memory = bars(|row| row.memory.parts().map(|(_, bytes)| bytes as f64 / 1e9).into());
        let kinds = first.memory.parts().map(|(name, _)| name);
        report
            .bars("A step, in seconds", first.seconds.parts().map(|(name, _)| name), times, None)
            .bars("The fullest GPU, in GB", kinds, memory, Some(self.job.gpu.memory / 1e9))
    }

    /// What would fit, for each size of cluster on which nothing does.
    pub fn advice(&self) -> Vec<String> {
        let advise = |Shortfall { gpus, needed_bytes, frameworks, remedies, .. }: &Shortfall| {
            let remedy = match remedies.iter().map(flags_of).join(", or with ").as_str() {
                "" => NO_REMEDY.to_owned(),
                ways => format!("It would fit with {ways}"),
            };
            let [needs, has] = [*needed_bytes as f64, self.job.gpu.memory].map(show_bytes);
            let lack = format!("a GPU needs at least {needs} and has {has}");
            let depends = match frameworks.join(", ").as_str() {
                "" => String::new(),
                names => format!(" That depends on the --framework: it fits under {names}."),
            };
            format!("With --gpus {gpus} it does not fit: {lack}.{depends} {remedy}.")
        };
        self.plan.shortfalls.iter().map(advise).collect()
    }

    fn verdict(&self) -> Vec<String> {
        let all = &self.plan.predictions;
        let Some(best) = all.first().filter(|best| best.fits) else { return Vec::new() };
        let mut step = show_seconds(best.step_seconds);
        if let Some(range) = best.step_seconds_range {
            step += &format!(" ({}, by the framework)", show_range(range));
        }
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
                format!("A comes first for its speed and its headroom, and takes {figures}."),
            ],
        };
        if let Some(index) = all.iter().position(|row| row.measured) {
            lines.push(format!("{} is the layout that you measured.", letters(index)));
        }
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
        !row.measured && row.memory_bytes as f64 > TIGHT * self.job.gpu.memory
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
        let any = |holds: fn(&Prediction) -> bool| self.plan.predictions.iter().any(holds);
        if any(|row| row.layout.context > 1) {
            layouts.add("context", |row| row.layout.context);
        }
        if self.job.model.experts().is_some() {
            layouts.add("expert", |row| row.layout.expert);
        }
        layouts.add("pipeline", |row| row.layout.pipeline);
        layouts.add("interleave", |row| row.layout.interleave);
        layouts.add("sharding", |row| name(row.layout.sharding));
        layouts.add("micro-batch", |row| row.layout.micro_batch);
        layouts.add("recompute", |row| name(row.layout.recompute));

        let mut speed = self.labelled();
        if any(|row| row.step_seconds_range.is_some()) {
            speed.add("by framework", |row| {
                row.step_seconds_range.map(show_range).unwrap_or_default()
            });
        }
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
        for (index, (header, _)) in self.plan.predictions[0].seconds.parts().into_iter().enumerate()
        {
            let share = |row: &Prediction| row.seconds.parts()[index].1 / row.step_seconds;
            if self.plan.predictions.iter().any(|row| share(row) > 0.0) {
                time.add(header, |row| show_percent(share(row), 1));
            }
        }

        let gb = |bytes: u64| format!("{:.1}", bytes as f64 / 1e9);
        let mut memory = self.labelled();
        memory.add("total", |row| gb(row.memory_bytes));
        memory.add("fits", |row| match (row.fits, self.is_tight(row)) {
            (true, false) => "yes".to_owned(),
            (true, true) => "barely".to_owned(),
            (false, _) if row.fits_with.is_empty() => "no".to_owned(),
            (false, _) => format!("only with {}", row.fits_with.join(", ")),
        });
        for (index, (header, _)) in self.plan.predictions[0].memory.parts().into_iter().enumerate()
        {
            memory.add(header, |row| gb(row.memory.parts()[index].1));
        }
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

fn show_range([least, most]: [f64; 2]) -> String {
    format!("{} to {}", show_seconds(least), show_seconds(most))
}

fn flags_of(layout: &Layout) -> String {
    format!("--gpus {} {}", layout.gpus, with_flags(layout))
}

/// Labels go from A to Z and then on to AA, since numbers would read as ranks.
fn letters(index: usize) -> String {
    let before = if index < 26 { String::new() } else { letters(index / 26 - 1) };
    format!("{before}{}", char::from(b'A' + (index % 26) as u8))
}
