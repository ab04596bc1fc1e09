//! Networks of nodes and sites: their times, the sharing of their links, their files and their fit.

mod calibration;
#[path = "../common/mod.rs"]
mod common;
mod files;
mod formulas;
mod probe;
mod sharing;

/// Times are whole nanoseconds, and sizes whole bytes.
#[track_caller]
fn assert_close(seconds: f64, expected: f64) {
    assert!((seconds - expected).abs() <= 2e-9 + 1e-6 * expected, "{seconds} s, not {expected} s");
}
