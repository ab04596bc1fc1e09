//! The answer in words and tables, for the terminal and for the report.

use std::fmt;

use trainyard::report::Report;

use super::gpu::{MARGIN, MEDIAN_ERROR};
use super::job::Job;
use super::layout::name;
use super::memory::RUNTIME_BYTES;
use super::outcome::Outcome;
use super::search::Found;
use crate::units::{show_bytes, show_seconds, show_span};

/// Above this share of its memory, fragmentation may well make a real GPU run out.
const TIGHT: f64 = 0.95;

pub struct Answer<'a> {
    pub job: &'a Job,
    /// What is assumed of the cluster, a line each.
    pub cluster: Vec<String>,
    /// For each size of cluster.
    pub searches: Vec<Found>,
    /// Best first.
    pub outcomes: Vec<Outcome>,
}

struct Table {
    title: &'static str,
    /// Each with its header first.
    columns: Vec<Vec<String>>,
}

impl Answer<'_> {
    pub fn report(&self) -> Report {
        let mut report = Report::new("How to lay this model out");
        if let verdict @ [_, ..] = &self.verdict()[..] {
            report =
                report.verdict(verdict.join(" ")).note(Vec::from_iter(self.flags()).join("\n"));
        }
        report = self.advice().fold(report, Report::verdict);
        for table in self.tables() {
            let mut rows = table.rows();
            report = report.note(table.title).table(rows.next().into_iter().flatten(), rows);
        }
        report.note(self.assumptions())
    }

    /// What would fit, for each size of cluster on which nothing does.
    pub fn advice(&self) -> impl Iterator<Item = &String> {
        self.searches.iter().flat_map(|found| &found.advice)
    }

    pub fn assumptions(&self) -> String {
        let Job { model, gpu, batch, sequence, has_flash, sync_every } = self.job;
        let topic = |name, lines: &[String]| format!("{name:<10}{}", lines.join("\n          "));
        let sizes = [
            format!(
                "{} with {} parameters",
                model.design.family,
                grouped(model.parameters() as f64)
            ),
            format!(
                "{} layers of width {}, {} heads ({} of keys and values), feed-forward {}, {} words",
                model.layers,
                model.hidden,
                model.heads,
                model.kv_heads,
                model.ffn,
                model.vocabulary
            ),
        ];
        let mut training = vec![format!(
            "{batch} sequences of {sequence} tokens a step, in bf16 with Adam, {} flash attention",
            if *has_flash { "with" } else { "without" }
        )];
        if *sync_every > 1 {
            training.push(format!(
                "sites average their weights every {sync_every} steps; what that does to the loss \
                 is not modelled"
            ));
        }
        let device = [
            format!(
                "{}: {} TFLOPS, {} at {}/s, of which the runtime takes {}",
                gpu.name,
                gpu.peak / 1e12,
                show_bytes(gpu.memory),
                show_bytes(gpu.memory_bandwidth),
                show_bytes(RUNTIME_BYTES)
            ),
            format!(
                "matrix products reach {} of that peak, and flash attention {}",
                percent(gpu.matrix_share),
                percent(gpu.attention_share)
            ),
        ];
        let total = |count: fn(&Found) -> usize| self.searches.iter().map(count).sum::<usize>();
        let search = format!(
            "layouts: {} possible, {} within memory, {} simulated",
            total(|found| found.possible),
            total(|found| found.fitting),
            self.outcomes.len()
        );
        let error = [
            format!(
                "on measured steps left out of the fit, the median error is {:.1}%, and 9 in 10 are \
                 within {}",
                100.0 * MEDIAN_ERROR,
                percent(MARGIN)
            ),
            "so two layouts that are closer than that may come in either order".to_owned(),
            match gpu.is_measured {
                true => "those steps had at most 512 GPUs, one site, a fast network and kernels of 2023",
                false => "those were on A100s and H100s; nothing checks the device that your flags describe",
            }
            .to_owned(),
        ];
        let topics = [
            topic("Model", &sizes),
            topic("Training", &training),
            topic("GPU", &device),
            topic("Cluster", &self.cluster),
            topic("Search", &[search]),
            topic("Error", &error),
        ];
        topics.join("\n")
    }

    fn verdict(&self) -> Vec<String> {
        let Some(best) = self.outcomes.first().filter(|best| best.fits) else { return Vec::new() };
        let figures = format!(
            "{} a step, at {} of the peak and with {} on a GPU",
            show_seconds(best.step_seconds),
            percent(best.peak_share),
            show_bytes(best.memory_bytes as f64)
        );
        let mut lines = match (self.outcomes.len(), self.close_to_best().count()) {
            (1, _) => vec![format!("It fits, and takes {figures}.")],
            (_, 1) => vec![format!("A is the quickest: {figures}.")],
            (_, count) => vec![
                format!(
                    "The {count} layouts marked * are within {}, which is too close for this model \
                     to rank: time them on the cluster.",
                    percent(MARGIN)
                ),
                format!("A takes {figures}."),
            ],
        };
        if self.is_tight(best) {
            lines.push("That barely fits, so a real run may be short of memory.".into());
        }
        lines.extend(best.checkpointing.map(|best| {
            format!(
                "With A, checkpoint every {} ({}), which keeps {:.1}% of the time.",
                steps(best.steps),
                show_span(best.seconds),
                100.0 * best.kept_share
            )
        }));
        lines
    }

    /// The flags of the layouts that the verdict names, a line each.
    fn flags(&self) -> impl Iterator<Item = String> {
        self.close_to_best().enumerate().map(|(index, outcome)| {
            format!("{}: --gpus {} {}", letters(index), outcome.gpus, outcome.choice)
        })
    }

    fn is_tight(&self, outcome: &Outcome) -> bool {
        outcome.memory_bytes as f64 > TIGHT * self.job.gpu.memory
    }

    fn close_to_best(&self) -> impl Iterator<Item = &Outcome> {
        self.outcomes.iter().take_while(|outcome| outcome.close_to_best)
    }

    fn tables(&self) -> Vec<Table> {
        let Some(best) = self.outcomes.first() else { return Vec::new() };
        let has_tie = self.outcomes.get(1).is_some_and(|second| second.close_to_best);
        let labels = self.outcomes.iter().enumerate().map(|(index, outcome)| {
            letters(index) + if has_tie && outcome.close_to_best { " *" } else { "" }
        });
        let labels: Vec<_> = [String::new()].into_iter().chain(labels).collect();
        let column = |header: &str, cell: &dyn Fn(&Outcome) -> String| -> Vec<String> {
            [header.to_owned()].into_iter().chain(self.outcomes.iter().map(cell)).collect()
        };

        let layouts = vec![
            labels.clone(),
            column("step", &|row| show_seconds(row.step_seconds)),
            column("GPUs", &|row| row.gpus.to_string()),
            column("data", &|row| row.data.to_string()),
            column("tensor", &|row| row.choice.tensor.to_string()),
            column("pipeline", &|row| row.choice.pipeline.to_string()),
            column("interleave", &|row| row.choice.interleave.to_string()),
            column("sharding", &|row| name(row.choice.sharding)),
            column("micro-batch", &|row| row.choice.micro_batch.to_string()),
            column("recompute", &|row| name(row.choice.recompute)),
        ];

        let mut speed = vec![
            labels.clone(),
            column("tokens/s", &|row| grouped(row.tokens_per_second)),
            column("of peak", &|row| percent(row.peak_share)),
        ];
        if best.checkpointing.is_some() {
            let every = |row: &Outcome| row.checkpointing.map_or(0, |best| best.steps);
            let kept = |row: &Outcome| row.checkpointing.map_or(1.0, |best| best.kept_share);
            speed.push(column("checkpoint every", &|row| steps(every(row))));
            speed.push(column("time kept", &|row| format!("{:.1}%", 100.0 * kept(row))));
        }
        if best.days.is_some() {
            speed.push(column("days", &|row| match row.days {
                Some(days) if days < 1e6 => format!("{days:.*}", if days < 1.0 { 3 } else { 1 }),
                _ => "over a million".into(),
            }));
        }

        let mut time = vec![labels.clone()];
        let parts = ["computing", "tensor", "pipeline", "data", "sites", "bubble"];
        for (index, header) in parts.into_iter().enumerate() {
            let share = |row: &Outcome| row.seconds.parts()[index] / row.step_seconds;
            if self.outcomes.iter().any(|row| share(row) > 0.0) {
                time.push(column(header, &|row| format!("{:.1}%", 100.0 * share(row))));
            }
        }

        let gb = |bytes: u64| format!("{:.1}", bytes as f64 / 1e9);
        let memory = vec![
            labels,
            column("total", &|row| gb(row.memory_bytes)),
            column("fits", &|row| match (row.fits, self.is_tight(row)) {
                (true, false) => "yes".into(),
                (true, true) => "barely".into(),
                (false, _) => "no".into(),
            }),
            column("weights", &|row| gb(row.memory.weights)),
            column("gradients", &|row| gb(row.memory.gradients)),
            column("optimizer", &|row| gb(row.memory.optimizer)),
            column("activations", &|row| gb(row.memory.activations)),
            column("runtime", &|row| gb(row.memory.runtime)),
        ];
        vec![
            Table { title: "Layouts", columns: layouts },
            Table { title: "Speed", columns: speed },
            Table {
                title: "Where a step goes (traffic counts where it is exposed)",
                columns: time,
            },
            Table { title: "Memory of the fullest GPU, in GB", columns: memory },
        ]
    }
}

impl fmt::Display for Answer<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "{}", self.assumptions())?;
        self.tables().iter().try_for_each(|table| write!(f, "\n{table}"))?;
        let mut lines =
            self.verdict().into_iter().chain(self.flags()).chain(self.advice().cloned());
        lines.try_for_each(|line| write!(f, "\n{line}"))
    }
}

impl Table {
    fn rows(&self) -> impl Iterator<Item = impl Iterator<Item = &String>> {
        (0..self.columns[0].len()).map(|row| self.columns.iter().map(move |column| &column[row]))
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "{}", self.title)?;
        let width = |column: &Vec<String>| column.iter().map(String::len).max().unwrap_or(0);
        let widths: Vec<_> = self.columns.iter().map(width).collect();
        for row in self.rows() {
            for (index, (cell, &width)) in row.zip(&widths).enumerate() {
                if index == 0 {
                    write!(f, "{cell:<width$}")?
                } else {
                    write!(f, "  {cell:>width$}")?
                }
            }
            writeln!(f)?;
        }
        Ok(())
    }
}

/// A to Z, then AA. Numbers would read as ranks.
fn letters(index: usize) -> String {
    let before = if index < 26 { String::new() } else { letters(index / 26 - 1) };
    format!("{before}{}", char::from(b'A' + (index % 26) as u8))
}

fn steps(count: u64) -> String {
    format!("{count} step{}", if count == 1 { "" } else { "s" })
}

fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}

/// A whole number, with commas between its thousands.
fn grouped(number: f64) -> String {
    let mut digits = format!("{number:.0}");
    for at in (1..digits.len()).rev().skip(2).step_by(3) {
        digits.insert(at, ',');
    }
    digits
}
