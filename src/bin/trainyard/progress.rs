//! The progress bar of one run, on standard error if that is a terminal.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Quick work shows no bar, which would only flicker.
const QUIET: Duration = Duration::from_millis(200);

/// Counts steps, and clears its line when dropped.
pub struct Progress(ProgressBar);

impl Progress {
    pub fn new(title: String, steps: usize) -> Self {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {pos}/{len} steps, {eta} left")
            .expect("the template is well formed");
        let bar = ProgressBar::new(steps as u64).with_style(style).with_message(title);
        Self(bar.with_finish(ProgressFinish::AndClear))
    }

    pub fn reach(&self, steps: usize) {
        if self.0.elapsed() > QUIET {
            self.0.set_position(steps as u64);
        }
    }
}
