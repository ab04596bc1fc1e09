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

mod curves;
mod html;
mod occupancy;

use std::collections::BTreeMap;
use std::fmt::Display;

use self::curves::Curve;
use self::html::{escape, figure, tag};
use self::occupancy::Occupancy;
use crate::Run;

/// Charts in a section, beyond which the page only says how many are left out.
const MOST_CHARTS: usize = 24;

/// A page under construction. All text given to it stays text.
///
/// Its size does not grow with the number of points or of workers: a curve shows means over 400
/// stretches of time, and a timeline shows over 16 workers in groups.
#[derive(Clone, Debug)]
#[must_use]
pub struct Report {
    title: String,
    /// HTML, in the order in which it was added.
    prose: String,
    /// The names of the runs, and of the speed-up curves. A place in its list decides the colour.
    runs: Vec<String>,
    swept: Vec<String>,
    series: BTreeMap<String, Vec<Curve>>,
    timelines: Vec<(String, Occupancy)>,
    speed_ups: Vec<Curve>,
}

impl Report {
    /// An empty page.
    pub fn new(title: impl Display) -> Self {
        let (prose, runs, swept, series, timelines, speed_ups) = Default::default();
        Report { title: title.to_string(), prose, runs, swept, series, timelines, speed_ups }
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

    /// Adds the run's series to the charts of their names, and its timeline if it kept one.
    pub fn run<T>(mut self, name: impl Display, run: &Run<T>) -> Self {
        let owner = place(&mut self.runs, name);
        for series in run.series_names() {
            let curve = Curve::over_time(owner, run.series(series).unwrap_or_default());
            self.series.entry(series.to_owned()).or_default().push(curve);
        }
        if !run.timeline().is_empty() {
            self.timelines.push((self.runs[owner].clone(), Occupancy::of(run)));
        }
        self
    }

    /// Adds a curve of speed-up against the number of workers. The n-th has the colour of the n-th
    /// run.
    pub fn speed_up(
        mut self,
        name: impl Display,
        points: impl IntoIterator<Item = (usize, f64)>,
    ) -> Self {
        let curve = Curve::over_workers(place(&mut self.swept, name), points);
        self.speed_ups.push(curve);
        self
    }

    /// The whole page.
    pub fn to_html(&self) -> String {
        let chart = |title: &str, x_label, curves: &[Curve], names: &[String]| {
            let key =
                curves.iter().map(|curve| (curves::colour(curve.owner), &*names[curve.owner]));
            figure(title, &curves::chart(curves, x_label), key)
        };
        let speed_up = (!self.speed_ups.is_empty())
            .then(|| chart("speed-up", curves::WORKERS, &self.speed_ups, &self.swept));
        let series = self
            .series
            .iter()
            .map(|(name, curves)| chart(name, curves::SECONDS, curves, &self.runs));
        let charts = self.series.len() + speed_up.iter().len();
        let longest =
            self.timelines.iter().map(|(_, timeline)| timeline.seconds).fold(0.0, f64::max);
        let timelines = self
            .timelines
            .iter()
            .map(|(name, timeline)| figure(name, &timeline.chart(longest), occupancy::KEY));
        let body = section("Curves", speed_up.into_iter().chain(series), charts)
            + &section("Where each worker's time went", timelines, self.timelines.len());
        html::page(&self.title, &(self.prose.clone() + &body))
    }
}

fn place(names: &mut Vec<String>, name: impl Display) -> usize {
    let name = name.to_string();
    names.iter().position(|known| *known == name).unwrap_or_else(|| {
        names.push(name);
        names.len() - 1
    })
}

fn section(heading: &str, figures: impl Iterator<Item = String>, count: usize) -> String {
    let shown = || {
        tag("h2", escape(heading))
            + &tag("div class=charts", figures.take(MOST_CHARTS).collect::<String>())
    };
    match count {
        0 => String::new(),
        1..=MOST_CHARTS => shown(),
        _ => {
            shown() + &tag("p class=note", format!("The first {MOST_CHARTS} of {count} are shown."))
        }
    }
}
