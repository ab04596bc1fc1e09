//! Which runs of a comparison to recommend, and the sentence that says so.

use super::outcome::RunFigures;
use crate::units::{show_count, show_seconds};

/// Marks the runs that are recommended, or else those between which the verdict is undecided.
/// Returns the index of the quickest of them, unless all runs diverged.
///
/// The contenders are the runs that are not clearly slower than the quickest of all. Those on the
/// smallest cluster are recommended, but only if no contender can be far slower than the quickest:
/// a wide margin shows that little is known, not that two runs are alike.
pub fn decide(outcomes: &mut [RunFigures]) -> Option<usize> {
    let timed = |(index, run): (usize, &RunFigures)| Some((index, run.time_to_target?));
    let mut runs: Vec<_> = outcomes.iter().enumerate().filter_map(timed).collect();
    runs.sort_by(|(_, a), (_, b)| a.seconds.total_cmp(&b.seconds));
    let (_, quickest) = *runs.first()?;
    runs.retain(|(_, time)| !time.is_clearly_longer_than(quickest));
    let is_undecided = runs[1..].iter().any(|(_, time)| time.may_be_far_longer_than(quickest));
    if !is_undecided {
        let fewest_workers = runs.iter().map(|&(index, _)| outcomes[index].workers).min()?;
        runs.retain(|&(index, _)| outcomes[index].workers == fewest_workers);
    }
    for &(index, _) in &runs {
        let run = &mut outcomes[index];
        run.undecided = run.has_learnt && is_undecided;
        run.recommended = run.has_learnt && !is_undecided;
    }
    Some(runs[0].0)
}

/// The verdict on several runs. `best` is the one that [`decide`] returned.
pub fn sentence(outcomes: &[RunFigures], best: &RunFigures) -> String {
    if !outcomes.iter().any(|run| run.has_learnt) {
        return "No winner: no run lowered the training loss. \
                Check the label, or try a lower --learning-rate."
            .into();
    }
    let seconds = |run: &RunFigures| run.time_to_target.map_or(f64::INFINITY, |time| time.seconds);
    let by_time = |a: &&RunFigures, b: &&RunFigures| seconds(a).total_cmp(&seconds(b));
    let goal =
        format!("a training loss of {:.3} in {}", best.target_loss, show_seconds(seconds(best)));
    let open: Vec<_> = outcomes.iter().filter(|run| run.undecided).map(RunFigures::title).collect();
    if let [first @ .., last] = &open[..] {
        return format!(
            "Undecided between {} and {last}: {} reaches {goal}, but the margins are too wide to \
             rank them. More --repeats or --steps, or a larger --batch, may decide it.",
            first.join(", "),
            best.title()
        );
    }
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
            show_count(best.workers, "worker"),
            show_seconds(tied.into_iter().map(seconds).fold(0.0, f64::max))
        ),
    }
}
