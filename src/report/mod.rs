//! Pictures of runs, as one HTML page that needs no network. Needs the Cargo feature `report`.
//!
//! ```
//! use std::time::Duration;
//! use trainyard::{Cluster, report::Report};
//!
//! let run = Cluster::simulated(4).straggler(2, 3.0).keep_timeline(true).run(async |w| {
//!     for step in 1..20 {
//!         w.spend(Duration::from_millis(5)).await;
//!         w.barrier().await?;
//!         w.record("loss", step, 1.0 / step as f64);
//!     }
//!     Ok(())
//! })?;
//! let page = Report::new("One slow worker").run("lockstep", &run).to_html();
//! assert!(page.contains("<svg"));
//! # trainyard::Result::<()>::Ok(())
//! ```

mod bars;
mod curves;
mod html;
mod occupancy;

use std::collections::BTreeMap;
use std::fmt::Display;

use self::curves::{Curve, SECONDS, WORKERS};
use self::html::{escape, figure, tag};
use self::occupancy::{LEGEND, Occupancy};
use crate::Run;

/// The most charts that a section shows. If it has more, the page says how many.
const MAX_CHARTS: usize = 24;

/// A page under construction. All text given to it stays text.
///
/// Its size does not grow with the number of points or of workers: a curve shows means over 400
/// intervals of time, and a timeline of more than 16 workers shows them in groups.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Report {
    title: String,
    /// The text and the tables as HTML, in the order in which it was added.
    prose: String,
    /// The index of a name in this list, or in the next, decides the colour of its curves.
    run_names: Vec<String>,
    speed_up_names: Vec<String>,
    series: BTreeMap<String, Vec<Curve>>,
    timelines: Vec<(String, Occupancy)>,
    /// The figure of each run's links, as HTML.
    links: Vec<String>,
    speed_ups: Vec<Curve>,
}

impl Report {
    /// An empty page.
    pub fn new(title: impl Display) -> Self {
        Report { title: title.to_string(), ..Report::default() }
    }

    /// Adds a sentence that stands out.
    pub fn verdict(mut self, text: impl Display) -> Self {
        self.prose += &tag("p class=verdict", escape(text));
        self
    }

    /// Adds a paragraph in small print. Its line breaks and spaces are kept.
    pub fn note(mut self, text: impl Display) -> Self {
        self.prose += &tag("p class=note", escape(text));
        self
    }

    /// Adds a table.
    pub fn table(
        mut self,
        headers: impl IntoIterator<Item: Display>,
        rows: impl IntoIterator<Item: IntoIterator<Item: Display>>,
    ) -> Self {
        let rows: String = rows.into_iter().map(|cells| html::row("td", cells)).collect();
        let table = tag("thead", html::row("th", headers)) + &tag("tbody", rows);
        self.prose += &tag("div class=scroll", tag("table", table));
        self
    }

    /// Adds a chart of stacked bars. Each has a name, and a size for each of the `parts`. A `limit` is
    /// drawn as a line across them.
    pub fn bars(
        mut self,
        title: impl Display,
        parts: impl IntoIterator<Item: Display>,
        bars: impl IntoIterator<Item = (impl Display, Vec<f64>)>,
        limit: Option<f64>,
    ) -> Self {
        let parts: Vec<_> = parts.into_iter().map(|part| part.to_string()).collect();
        let bars: Vec<_> =
            bars.into_iter().map(|(name, sizes)| (name.to_string(), sizes)).collect();
        self.prose +=
            &tag("div class=bars", bars::bars_figure(&title.to_string(), &parts, &bars, limit));
        self
    }

    /// Adds the run's series to the charts of their names, and its timeline and
    /// [`link_usage`](Run::link_usage) if it kept them.
    pub fn run<T>(mut self, name: impl Display, run: &Run<T>) -> Self {
        let name_index = index_of(&mut self.run_names, name);
        for series in run.series_names() {
            let points = run.series(series).unwrap_or_default().iter();
            let points = points.map(|point| (point.time.as_secs_f64(), point.value));
            let curve = Curve::new(name_index, points.collect());
            self.series.entry(series.to_owned()).or_default().push(curve);
        }
        if !run.timeline().is_empty() {
            self.timelines.push((self.run_names[name_index].clone(), Occupancy::of(run)));
        }
        self.links.extend(occupancy::links_figure(&self.run_names[name_index], run));
        self
    }

    /// Adds a curve of speed-up against the number of workers. The n-th has the colour of the n-th
    /// run.
    pub fn speed_up(
        mut self,
        name: impl Display,
        points: impl IntoIterator<Item = (usize, f64)>,
    ) -> Self {
        let points = points.into_iter().map(|(workers, gain)| (workers as f64, gain)).collect();
        self.speed_ups.push(Curve::new(index_of(&mut self.speed_up_names, name), points));
        self
    }

    /// The whole page.
    pub fn to_html(&self) -> String {
        let chart = |title: &str, x_label, curves: &[Curve], names: &[String]| {
            let entry = |&Curve { name_index: at, .. }| (curves::colour(at), &names[at]);
            figure(title, &curves::chart(curves, x_label), curves.iter().map(entry))
        };
        let Self { series, timelines, links, speed_ups, run_names, speed_up_names, .. } = self;
        let speed_up =
            (!speed_ups.is_empty()).then(|| chart("speed-up", WORKERS, speed_ups, speed_up_names));
        let series = series.iter().map(|(name, curves)| chart(name, SECONDS, curves, run_names));
        let longest = timelines.iter().map(|(_, run)| run.seconds).fold(0.0, f64::max);
        let timelines =
            timelines.iter().map(|(name, run)| figure(name, &run.chart(longest), LEGEND));
        let busy = "How busy the links were, as a percentage of each level's total capacity";
        let body = section("Curves", speed_up.into_iter().chain(series))
            + &section("Where each worker's time went", timelines)
            + &section(busy, links.iter().cloned());
        html::page(&self.title, &(self.prose.clone() + &body))
    }
}

/// The index of `name` in `names`, to which it is added if it is new.
fn index_of(names: &mut Vec<String>, name: impl Display) -> usize {
    let name = name.to_string();
    names.iter().position(|known| *known == name).unwrap_or_else(|| {
        names.push(name);
        names.len() - 1
    })
}

fn section(heading: &str, figures: impl Iterator<Item = String>) -> String {
    // Counting the figures one by one would draw them all.
    let (count, _) = figures.size_hint();
    let figures: String = figures.take(MAX_CHARTS).collect();
    let shown = tag("h2", escape(heading)) + &tag("div class=charts", figures);
    match count {
        0 => String::new(),
        1..=MAX_CHARTS => shown,
        _ => shown + &tag("p class=note", format!("The first {MAX_CHARTS} of {count} are shown.")),
    }
}
