//! The progress bar of a run or of a pass over a file, on standard error if that is a terminal.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Quick work shows no bar, which would only flicker.
const QUIET: Duration = Duration::from_millis(200);

/// Counts steps or bytes, and clears its line when dropped.
pub struct ProgressLine(ProgressBar);

impl ProgressLine {
    pub fn new(title: String, total: u64) -> Self {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {percent}%, {eta} left")
            .expect("the template is well formed");
        let bar = ProgressBar::new(total).with_style(style).with_message(title);
        Self(bar.with_finish(ProgressFinish::AndClear))
    }

    pub fn reach(&self, done: u64) {
        if self.0.elapsed() > QUIET {
            self.0.set_position(done);
        }
    }
}
