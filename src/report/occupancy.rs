//! A run's timeline and its links, as shares of each interval of time: how much of it a worker
//! computed, waited or was down, and how busy each level of the network was.

use std::time::Duration;

use plotters::prelude::*;

use super::curves::{self, Curve, SECONDS, colour, range};
use super::html::{FONT, figure, label, svg};
use crate::{LinkUsage, Run, SpanKind};

const COLUMNS: usize = 150;
const MAX_ROWS: usize = 16;
const ROW_HEIGHT: u32 = 22;
/// A layer is drawn only if it is somewhere thicker than this share of a row: half a pixel.
const MIN_VISIBLE: f64 = 0.5 / ROW_HEIGHT as f64;

const COMPUTING: usize = 0;
const WAITING: usize = 1;
const DOWN: usize = 2;

/// The layers of a row, from the bottom.
pub(super) const LEGEND: [(RGBColor, &str); 3] = [
    (RGBColor(0, 114, 178), "computing"),
    (RGBColor(247, 200, 115), "waiting"),
    (RGBColor(190, 30, 45), "down"),
];

#[derive(Clone, Debug)]
pub(super) struct Occupancy {
    pub seconds: f64,
    workers: usize,
    /// The number of workers that share a row.
    group_size: usize,
    /// For each row and column, this has the share of each layer together with those below it.
    rows: Vec<[[f64; 3]; COLUMNS]>,
}

impl Occupancy {
    pub fn of<T>(run: &Run<T>) -> Occupancy {
        let workers = run.workers().len();
        let group_size = workers.div_ceil(MAX_ROWS);
        let rows = vec![[[0.0; 3]; COLUMNS]; workers.div_ceil(group_size)];
        let seconds = run.elapsed().as_secs_f64();
        let mut occupancy = Occupancy { seconds, workers, group_size, rows };
        // Spans overlap, as when a worker computes while a call is in flight. So each layer covers
        // the union of its own spans and those of the layers below it. `covered` is the time up to
        // which each layer of each worker is filled.
        let mut covered = vec![[Duration::ZERO; 3]; workers];
        for span in run.timeline() {
            let lowest = match span.kind {
                SpanKind::Computing => COMPUTING,
                SpanKind::Call => WAITING,
                SpanKind::Down => DOWN,
            };
            let row = span.rank / group_size;
            let weight = 1.0 / occupancy.members(row).len() as f64;
            for (layer, until) in covered[span.rank].iter_mut().enumerate().skip(lowest) {
                for (column, overlap) in overlaps(span.start.max(*until), span.end, seconds) {
                    occupancy.rows[row][column][layer] += weight * overlap;
                }
                *until = span.end.max(*until);
            }
        }
        occupancy
    }

    fn members(&self, row: usize) -> std::ops::Range<usize> {
        row * self.group_size..self.workers.min((row + 1) * self.group_size)
    }

    /// All timelines of a page have the same axis, which is `longest` seconds long.
    pub fn chart(&self, longest: f64) -> String {
        let rows = self.rows.len();
        svg(56 + ROW_HEIGHT * rows as u32, |area| {
            let name = |row: usize| match self.members(row) {
                alone if alone.len() == 1 => alone.start.to_string(),
                group => format!("{}-{}", group.start, group.end - 1),
            };
            let mut builder = ChartBuilder::on(area);
            builder
                .margin(6)
                .margin_right(14)
                .margin_left(14 + 8 * name(rows - 1).len() as u32)
                .x_label_area_size(44);
            let mut chart = builder.build_cartesian_2d(range(0.0, longest), 0.0..rows as f64)?;
            chart
                .configure_mesh()
                .disable_mesh()
                .x_labels(8)
                .label_style(FONT)
                .x_desc(SECONDS)
                .x_label_formatter(&label)
                .draw()?;
            for (row, shares) in self.rows.iter().enumerate() {
                let floor = (rows - 1 - row) as f64 + 0.1;
                let (_, top) = chart.backend_coord(&(0.0, floor + 0.7));
                area.draw(&Text::new(name(row), (0, top), FONT))?;
                for layer in [DOWN, WAITING, COMPUTING] {
                    let outline = self.outline(shares.map(|share| share[layer]), floor);
                    let shows = layer == COMPUTING
                        || shares.iter().any(|share| share[layer] > share[layer - 1] + MIN_VISIBLE);
                    if shows {
                        chart.draw_series([Polygon::new(outline, LEGEND[layer].0)])?;
                    }
                }
            }
            Ok(())
        })
    }

    /// The corners of one layer's upper edge. Heights are rounded to whole pixels, so that most
    /// neighbouring columns are level and need no corner.
    fn outline(&self, shares: [f64; COLUMNS], floor: f64) -> Vec<(f64, f64)> {
        let mut corners = Vec::new();
        let mut before = 0.0;
        for (column, share) in shares.into_iter().chain([0.0]).enumerate() {
            let height = (share * f64::from(ROW_HEIGHT)).round() / f64::from(ROW_HEIGHT);
            if height != before {
                let x = column as f64 / COLUMNS as f64 * self.seconds;
                corners.extend([(x, floor + 0.8 * before), (x, floor + 0.8 * height)]);
            }
            before = height;
        }
        corners
    }
}

/// The figure of how busy a run's links were, unless it has no such record or no length.
pub(super) fn links_figure<T>(name: &str, run: &Run<T>) -> Option<String> {
    let seconds = run.elapsed().as_secs_f64();
    if seconds == 0.0 || run.link_usage().is_empty() {
        return None;
    }
    let x = |column: usize| column as f64 / COLUMNS as f64 * seconds;
    let mut lines = Vec::new();
    let mut legend = Vec::new();
    for (name_index, usage) in run.link_usage().iter().enumerate() {
        let percents = column_means(usage, run.elapsed()).map(|share| 100.0 * share);
        let corners = (0..).zip(percents).flat_map(|(at, y)| [(x(at), y), (x(at + 1), y)]);
        lines.push(Curve { name_index, points: corners.collect() });
        let mean = percents.iter().sum::<f64>() / COLUMNS as f64;
        legend.push((colour(name_index), format!("{}: {mean:.1}% on average", usage.level)));
    }
    let svg = curves::draw(&lines, SECONDS, range(0.0, seconds), range(0.0, 100.0));
    Some(figure(name, &svg, legend))
}

fn column_means(usage: &LinkUsage, elapsed: Duration) -> [f64; COLUMNS] {
    let mut means = [0.0; COLUMNS];
    let ends = usage.steps.iter().skip(1).map(|step| step.0).chain([elapsed]);
    for (&(start, share), end) in usage.steps.iter().zip(ends) {
        for (column, overlap) in overlaps(start, end, elapsed.as_secs_f64()) {
            means[column] += share * overlap;
        }
    }
    means
}

/// The columns that the time from `start` to `end` reaches in a run of so many `seconds`, each with
/// the share of it that this time covers.
fn overlaps(start: Duration, end: Duration, seconds: f64) -> impl Iterator<Item = (usize, f64)> {
    let [start, end] = [start, end].map(|time| time.as_secs_f64() / seconds * COLUMNS as f64);
    let overlap = move |left: f64| (end.min(left + 1.0) - start.max(left)).max(0.0);
    (start as usize..COLUMNS.min(end.ceil() as usize)).map(move |at| (at, overlap(at as f64)))
}
