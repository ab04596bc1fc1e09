//! Which runs of a comparison to recommend, and the sentence that says so.

use super::outcome::Outcome;
use super::time_to_loss::TimeToLoss;
use crate::units::{show_seconds, show_workers};

/// The indices of the runs to recommend, quickest first. Empty if all diverged.
///
/// They are on the smallest cluster that is not clearly slower than any other: the quickest run
/// there, and those that cannot be told apart from it.
pub fn recommended(outcomes: &[Outcome]) -> Vec<usize> {
    let timed = |(index, run): (usize, &Outcome)| Some((index, run.workers, run.time_to_target?));
    let mut runs: Vec<_> = outcomes.iter().enumerate().filter_map(timed).collect();
    runs.sort_by(|a, b| a.2.seconds.total_cmp(&b.2.seconds));
    let level_with_first = |runs: &[(usize, usize, TimeToLoss)]| -> Vec<_> {
        runs.iter().copied().filter(|run| !run.2.is_clearly_longer_than(runs[0].2)).collect()
    };
    let fewest_workers = level_with_first(&runs).iter().map(|run| run.1).min();
    runs.retain(|run| Some(run.1) == fewest_workers);
    level_with_first(&runs).iter().map(|run| run.0).collect()
}

/// The verdict on several runs. `best` is the first of those that are recommended.
pub fn sentence(outcomes: &[Outcome], best: &Outcome) -> String {
    if !outcomes.iter().any(|run| run.has_learnt) {
        return "No winner: no run lowered the training loss. \
                Check the label, or try a lower --learning-rate."
            .into();
    }
    let seconds = |run: &Outcome| run.time_to_target.map_or(f64::INFINITY, |time| time.seconds);
    let by_time = |a: &&Outcome, b: &&Outcome| seconds(a).total_cmp(&seconds(b));
    let goal =
        format!("a training loss of {:.3} in {}", best.target_loss, show_seconds(seconds(best)));
    let others = outcomes.iter().filter(|run| !run.recommended && run.time_to_target.is_some());
    let against = others.min_by(by_time).map_or_else(String::new, |run| {
        format!(", against {} for {}", show_seconds(seconds(run)), run.title())
    });
    let has_larger = outcomes.iter().any(|run| run.workers > best.workers);
    let larger = if has_larger { " More workers bring no clear gain." } else { "" };

    let tied: Vec<_> = outcomes.iter().filter(|run| run.recommended).collect();
    let names: Vec<_> = tied.iter().map(|run| run.strategy.to_string()).collect();
    match &names[..] {
        [] | [_] => format!(
            "Use {}: it reaches {goal}{against}, and ends with {:.1}% test accuracy.{larger}",
            best.title(),
            100.0 * best.test_accuracy
        ),
        [first @ .., last] => format!(
            "Use any of {} and {last} on {}: they cannot be told apart. \
             They reach {goal} to {}{against}.{larger}",
            first.join(", "),
            show_workers(best.workers),
            show_seconds(tied.into_iter().map(seconds).fold(0.0, f64::max))
        ),
    }
}
