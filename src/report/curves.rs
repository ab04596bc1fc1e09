//! Line charts: series against time, and speed-up against workers.

use std::ops::Range;

use plotters::coord::ranged1d::{AsRangedCoord, ValueFormatter};
use plotters::prelude::*;

use super::html::{FONT, label, svg};

pub(super) const SECONDS: &str = "seconds";
pub(super) const WORKERS: &str = "workers";

/// A curve with more points than this is averaged over this many intervals, about one a pixel.
const INTERVALS: f64 = 400.0;
/// Values are clamped to this size, and sizes below its inverse count as 0, because plotters loops
/// forever on an axis whose length overflows or underflows.
const MAX_MAGNITUDE: f64 = 1e150;
/// Values that span more than this factor get a logarithmic axis.
const LOG_AXIS_RATIO: f64 = 20.0;

/// Okabe and Ito's colours, which people with any common colour vision can tell apart.
const COLOURS: [RGBColor; 8] = [
    RGBColor(0, 114, 178),
    RGBColor(230, 159, 0),
    RGBColor(0, 158, 115),
    RGBColor(213, 94, 0),
    RGBColor(204, 121, 167),
    RGBColor(86, 180, 233),
    RGBColor(60, 60, 60),
    RGBColor(170, 170, 170),
];

pub(super) fn colour(name_index: usize) -> RGBColor {
    COLOURS[name_index % COLOURS.len()]
}

/// One line of a chart. It holds finite points only.
#[derive(Clone, Debug)]
pub(super) struct Curve {
    /// The index of its name among those in the legend, which also decides its colour.
    pub name_index: usize,
    pub points: Vec<(f64, f64)>,
}

impl Curve {
    /// Replaces points that would be drawn at the same x by their mean.
    pub fn new(name_index: usize, mut points: Vec<(f64, f64)>) -> Curve {
        points.sort_by(|a, b| a.0.total_cmp(&b.0));
        points.retain(|point| point.1.is_finite());
        let is_dense = points.len() as f64 > INTERVALS;
        let end = points.last().map_or(0.0, |last| last.0);
        let interval = |x: f64| (x / end * INTERVALS) as u32;
        let mean = |group: &[(f64, f64)]| {
            let x: f64 = group.iter().map(|point| point.0).sum();
            let y: f64 =
                group.iter().map(|point| point.1.clamp(-MAX_MAGNITUDE, MAX_MAGNITUDE)).sum();
            (x / group.len() as f64, y / group.len() as f64)
        };
        let share_x = |a: &(f64, f64), b: &(f64, f64)| {
            a.0 == b.0 || (is_dense && interval(a.0) == interval(b.0))
        };
        Curve { name_index, points: points.chunk_by(share_x).map(mean).collect() }
    }
}

/// A range that holds `low` and `high` with a margin. It is never empty, even if they are equal.
pub(super) fn range(low: f64, high: f64) -> Range<f64> {
    let size = low.abs().max(high.abs());
    let margin = match high - low {
        _ if size < 1.0 / MAX_MAGNITUDE => return 0.0..1.0,
        length if length > size * 1e-4 => length * 0.03,
        _ => size * 0.1,
    };
    if low == 0.0 { 0.0..high + margin } else { low - margin..high + margin }
}

pub(super) fn chart(curves: &[Curve], x_label: &str) -> String {
    let points = || curves.iter().flat_map(|curve| &curve.points);
    let x = range(0.0, points().map(|point| point.0).fold(0.0, f64::max));
    let low = points().map(|point| point.1).reduce(f64::min).unwrap_or(0.0);
    let high = points().map(|point| point.1).fold(low, f64::max);
    if x_label == WORKERS {
        draw(curves, x_label, x, range(low.min(0.0), high))
    } else if low > 1.0 / MAX_MAGNITUDE && high > low * LOG_AXIS_RATIO {
        draw(curves, x_label, x, (low / 1.1..high * 1.1).log_scale())
    } else {
        draw(curves, x_label, x, range(low, high))
    }
}

pub(super) fn draw(
    curves: &[Curve],
    x_label: &str,
    x: Range<f64>,
    y: impl AsRangedCoord<Value = f64, CoordDescType: ValueFormatter<f64>>,
) -> String {
    svg(320, |area| {
        let mut chart = ChartBuilder::on(area)
            .margin(12)
            .x_label_area_size(44)
            .y_label_area_size(58)
            .build_cartesian_2d(x, y)?;
        let mut mesh = chart.configure_mesh();
        mesh.x_labels(8)
            .y_labels(6)
            .max_light_lines(0)
            .bold_line_style(BLACK.mix(0.08))
            .label_style(FONT);
        mesh.x_desc(x_label).x_label_formatter(&label).y_label_formatter(&label).draw()?;
        for Curve { name_index, points } in curves {
            let dots = if points.len() <= 12 { 3 } else { 0 };
            let style = colour(*name_index).filled().stroke_width(2);
            chart.draw_series(LineSeries::new(points.iter().copied(), style).point_size(dots))?;
        }
        Ok(())
    })
}
