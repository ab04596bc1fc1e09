//! The page around the charts, and the one place where text becomes HTML.

use std::fmt::Display;

use plotters::coord::Shift;
use plotters::drawing::DrawingAreaErrorKind;
use plotters::prelude::*;

pub(super) const FONT: (&str, u32) = ("sans-serif", 17);
pub(super) const CHART_WIDTH: u32 = 520;

pub(super) type DrawResult = Result<(), DrawingAreaErrorKind<std::io::Error>>;

pub(super) fn escape(text: impl Display) -> String {
    html_escape::encode_quoted_attribute(&text.to_string()).into_owned()
}

/// An HTML element. `opening` is its name with any attributes, and `inner` is HTML already.
pub(super) fn tag(opening: &str, inner: impl Display) -> String {
    format!("<{opening}>{inner}</{}>\n", opening.split(' ').next().unwrap_or(opening))
}

pub(super) fn row(cell: &str, cells: impl IntoIterator<Item: Display>) -> String {
    tag("tr", cells.into_iter().map(|text| tag(cell, escape(text))).collect::<String>())
}

/// Draws a picture as inline SVG. No text from the user may go into it: captions and legends are
/// HTML, and pass through [`escape`].
pub(super) fn svg(
    height: u32,
    draw: impl FnOnce(&DrawingArea<SVGBackend<'_>, Shift>) -> DrawResult,
) -> String {
    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, (CHART_WIDTH, height)).into_drawing_area();
    draw(&area).and_then(|()| area.present()).expect("drawing into a string cannot fail");
    drop(area);
    // Inline SVG needs no namespace. Without it, the page contains no URL at all.
    svg.replacen(r#" xmlns="http://www.w3.org/2000/svg""#, "", 1)
}

pub(super) fn figure(
    title: &str,
    svg: &str,
    legend: impl IntoIterator<Item = (RGBColor, impl Display)>,
) -> String {
    let entry = |(RGBColor(r, g, b), name)| {
        tag("span", format!("<i style=\"background:rgb({r},{g},{b})\"></i>{}", escape(name)))
    };
    let key = tag("p class=key", legend.into_iter().map(entry).collect::<String>());
    tag("figure", tag("figcaption", escape(title)) + svg + &key)
}

pub(super) fn page(title: &str, body: &str) -> String {
    let title = escape(title);
    let style = include_str!("page.css");
    format!(
        "<!DOCTYPE html>\n<html lang=en>\n<head>\n<meta charset=utf-8>\n\
         <meta name=viewport content=\"width=device-width, initial-scale=1\">\n\
         <title>{title}</title>\n<style>\n{style}</style>\n</head>\n<body>\n<h1>{title}</h1>\n{body}</body>\n</html>\n"
    )
}

/// A number as an axis shows it: short, whatever its size.
pub(super) fn label(value: &f64) -> String {
    let rounded: f64 = format!("{value:.5e}").parse().unwrap_or(*value);
    if rounded == 0.0 || (1e-3..1e6).contains(&rounded.abs()) {
        format!("{}", rounded + 0.0)
    } else {
        format!("{rounded:e}")
    }
}
