//! How busy each level of a run's network was, as a share of each interval of time.

use super::curves::{self, Curve, SECONDS, colour, range};
use super::html::figure;
use crate::{LinkUsage, Run};

const COLUMNS: usize = 150;

/// The figure of a run, unless it has no such record or no length.
pub(super) fn figure_of<T>(name: &str, run: &Run<T>) -> Option<String> {
    let seconds = run.elapsed().as_secs_f64();
    if seconds == 0.0 || run.link_usage().is_empty() {
        return None;
    }
    let x = |column: usize| column as f64 / COLUMNS as f64 * seconds;
    let mut lines = Vec::new();
    let mut legend = Vec::new();
    for (name_index, usage) in run.link_usage().iter().enumerate() {
        let percents = column_means(usage, seconds).map(|share| 100.0 * share);
        let corners = (0..).zip(percents).flat_map(|(at, y)| [(x(at), y), (x(at + 1), y)]);
        lines.push(Curve { name_index, points: corners.collect() });
        let mean = percents.iter().sum::<f64>() / COLUMNS as f64;
        legend.push((colour(name_index), format!("{}: {mean:.1}% on average", usage.level)));
    }
    Some(figure(
        name,
        &curves::draw(&lines, SECONDS, range(0.0, seconds), range(0.0, 100.0)),
        legend,
    ))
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
