//! How busy each level of a run's network was, as a share of each interval of time.

use plotters::prelude::*;

use super::curves::{colour, range};
use super::html::{FONT, label, svg};
use crate::{LinkUsage, Run};

const COLUMNS: usize = 150;

#[derive(Clone, Debug)]
pub(super) struct Links {
    seconds: f64,
    /// Each level's line in the legend, and its mean share in each column.
    levels: Vec<(String, [f64; COLUMNS])>,
}

impl Links {
    /// `None` for a run without such a record, or without length.
    pub fn of<T>(run: &Run<T>) -> Option<Links> {
        let seconds = run.elapsed().as_secs_f64();
        let level = |usage: &LinkUsage| {
            let shares = column_means(usage, seconds);
            let percent = 100.0 * shares.iter().sum::<f64>() / COLUMNS as f64;
            (format!("{}: {percent:.1}% on average", usage.level), shares)
        };
        (seconds > 0.0 && !run.link_usage().is_empty())
            .then(|| Links { seconds, levels: run.link_usage().iter().map(level).collect() })
    }

    pub fn legend(&self) -> impl Iterator<Item = (RGBColor, &str)> {
        self.levels.iter().enumerate().map(|(index, level)| (colour(index), &*level.0))
    }

    pub fn chart(&self) -> String {
        svg(220, |area| {
            let mut chart = ChartBuilder::on(area)
                .margin(12)
                .x_label_area_size(44)
                .y_label_area_size(58)
                .build_cartesian_2d(range(0.0, self.seconds), range(0.0, 100.0))?;
            let percent = |value: &f64| label(value) + "%";
            let mut mesh = chart.configure_mesh();
            mesh.x_labels(8).y_labels(3).max_light_lines(0).bold_line_style(BLACK.mix(0.08));
            mesh.label_style(FONT).x_desc("seconds");
            mesh.x_label_formatter(&label).y_label_formatter(&percent).draw()?;
            let x = |column: usize| column as f64 / COLUMNS as f64 * self.seconds;
            for (index, (_, shares)) in self.levels.iter().enumerate() {
                let corners = shares.iter().enumerate().flat_map(|(column, share)| {
                    [(x(column), 100.0 * share), (x(column + 1), 100.0 * share)]
                });
                chart.draw_series(LineSeries::new(corners, colour(index).stroke_width(2)))?;
            }
            Ok(())
        })
    }
}

fn column_means(usage: &LinkUsage, seconds: f64) -> [f64; COLUMNS] {
    let mut means = [0.0; COLUMNS];
    let starts = usage.steps.iter().map(|step| step.0.as_secs_f64() / seconds * COLUMNS as f64);
    let ends = starts.clone().skip(1).chain([COLUMNS as f64]);
    for ((start, end), (_, share)) in starts.zip(ends).zip(&usage.steps) {
        let columns = means.iter_mut().enumerate().take(end.ceil() as usize).skip(start as usize);
        for (column, mean) in columns {
            *mean += share * (end.min(column as f64 + 1.0) - start.max(column as f64));
        }
    }
    means
}
