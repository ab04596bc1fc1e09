//! Stacked bars, one below the other.

use plotters::style::RGBColor;

use super::curves::colour;
use super::html::{CHART_WIDTH, escape, figure, label, tag};

const ROW_HEIGHT: f64 = 26.0;
/// The room for a row's name, and for its total.
const LEFT: f64 = 50.0;
const RIGHT: f64 = 64.0;
const LIMIT_COLOUR: RGBColor = RGBColor(190, 30, 45);

/// A bar's name, and the size of each of its parts.
pub(super) type Bar = (String, Vec<f64>);

/// A part that is not a positive number is left out.
pub(super) fn bars_figure(
    title: &str,
    parts: &[String],
    bars: &[Bar],
    limit: Option<f64>,
) -> String {
    let shown = |size: &f64| size.is_finite() && *size > 0.0;
    let total = |sizes: &[f64]| sizes.iter().filter(|size| shown(size)).sum::<f64>();
    let limit = limit.filter(shown);
    let longest = bars.iter().map(|(_, sizes)| total(sizes)).chain(limit).fold(0.0, f64::max);
    let width = |size: f64| size / longest * (f64::from(CHART_WIDTH) - LEFT - RIGHT);
    let height = ROW_HEIGHT * bars.len() as f64;
    let mut shapes = String::new();
    for (row, (name, sizes)) in bars.iter().enumerate() {
        let top = ROW_HEIGHT * row as f64 + 3.0;
        let mut left = LEFT;
        for (part, (what, &size)) in parts.iter().zip(sizes).enumerate() {
            if shown(&size) {
                let place = format!("x={left:.1} y={top} width={:.1} height=20", width(size));
                let hint = tag("title", escape(format!("{what}: {}", short(size))));
                shapes += &tag(&format!("rect {place} fill={}", css(colour(part))), hint);
                left += width(size);
            }
        }
        let line = top + 16.0;
        shapes += &tag(&format!("text x=0 y={line}"), escape(name));
        shapes +=
            &tag(&format!("text x={CHART_WIDTH} y={line} text-anchor=end"), short(total(sizes)));
    }
    let is_used = |part| bars.iter().any(|(_, sizes)| sizes.get(part).is_some_and(shown));
    let named = parts.iter().cloned().enumerate().filter(|(part, _)| is_used(*part));
    let mut legend: Vec<_> = named.map(|(part, name)| (colour(part), name)).collect();
    if let Some(limit) = limit {
        let x = LEFT + width(limit);
        let stroke = format!("stroke={} stroke-width=2", css(LIMIT_COLOUR));
        shapes += &tag(&format!("line x1={x:.1} x2={x:.1} y1=0 y2={height} {stroke}"), "");
        legend.push((LIMIT_COLOUR, format!("the limit of {}", short(limit))));
    }
    figure(title, &tag(&format!("svg viewBox=\"0 0 {CHART_WIDTH} {height}\""), shapes), legend)
}

/// A number with three digits.
fn short(value: f64) -> String {
    label(&format!("{value:.2e}").parse().unwrap_or(value))
}

fn css(RGBColor(red, green, blue): RGBColor) -> String {
    format!("#{red:02x}{green:02x}{blue:02x}")
}
