//! Fits the constants of `plan`'s frameworks to published runs, and gives the error on those that
//! each fit left out: `cargo bench --bench plan_fit -- FILE.csv...`.
//!
//! `docs/plan.md` says where the runs come from, and `runs.rs` names their columns.

mod fitting;
mod runs;

use std::collections::BTreeSet;

use trainyard::Result;
use trainyard::plan::{self, Framework};

use self::fitting::{Constant, Constants, fit};
use self::runs::Published;

macro_rules! constant {
    ($($field:ident).+, $least:expr, $most:expr) => {
        Constant {
            name: stringify!($($field).+),
            range: [$least, $most],
            place: |constants| &mut constants.$($field).+,
        }
    };
}

const PASSES: Constant = constant!(framework.activation_passes, 2.0, 12.0);
const LOSS: Constant = constant!(framework.loss_passes, 1.0, 12.0);
const ROUTING: Constant = constant!(framework.routing_passes, 2.0, 100.0);
const ATTENTION: Constant = constant!(framework.attention_speed, 1.0, 2.8);
const FP8: Constant = constant!(framework.fp8_speed, 1.0, 2.0);
const HIDDEN: Constant = constant!(framework.hidden_share, 0.01, 0.9);
const LAUNCH: Constant = constant!(framework.launch_seconds, 1e-4, 2e-2);
const REDONE: Constant = constant!(framework.selective_redone, 0.05, 1.0);
const BLACKWELL: Constant = constant!(blackwell_share, 0.3, 0.8);
const ACTIVATIONS: Constant = constant!(framework.activation_factor, 1.0, 3.0);
const LOGIT: Constant = constant!(framework.logit_bytes, 4.0, 20.0);
const KEPT: Constant = constant!(framework.selective_kept, 0.1, 1.0);

/// Each framework, with its free constants of time and of memory.
const FITS: [(Framework, &[Constant], &[Constant]); 4] = [
    (Framework::MEGATRON, &[PASSES, ROUTING, FP8, HIDDEN, BLACKWELL], &[]),
    (Framework::TORCHTITAN, &[PASSES, ATTENTION, FP8, HIDDEN, REDONE], &[LOGIT, KEPT]),
    (Framework::NANOTRON, &[PASSES, LOSS, LAUNCH], &[ACTIVATIONS, LOGIT]),
    (Framework::LLM_FOUNDRY, &[PASSES, LOSS], &[]),
];
const TYPICAL: &[Constant] = &[PASSES, LOSS, LAUNCH];

/// Models of one width are left out together, in so many turns at most.
const FOLDS: usize = 4;

fn main() -> Result<()> {
    let mut all = Vec::new();
    for file in std::env::args().filter(|word| word.ends_with(".csv")) {
        all.extend(runs::read(&file)?);
    }
    if all.is_empty() {
        println!("give the files of published runs that docs/plan.md names");
        return Ok(());
    }
    let mut verdicts = Vec::new();
    for (framework, of_time, of_memory) in FITS {
        let own: Vec<_> = all.iter().filter(|run| run.framework == framework.name).collect();
        verdicts.extend(study(framework, &own, of_time, of_memory)?);
    }
    println!("memory, with whole widths left out");
    for (framework, ..) in FITS {
        let own = verdicts.iter().filter(|verdict| verdict.run.framework == framework.name);
        print_verdicts(framework.name, own.map(|verdict| (verdict.run, verdict.fits)));
    }
    print_verdicts("all of those", verdicts.iter().map(|it| (it.run, it.fits)));
    let mut unnamed = Vec::from_iter(verdicts.iter().map(|it| (it.run, it.fits_with_each)));
    for run in all.iter().filter(|run| Framework::named(&run.framework).is_err()) {
        unnamed.push((run, fits_under_others(run)?));
    }
    print_verdicts("all runs, with none named", unnamed.iter().copied());
    // Those runs were made to fill their GPUs, and that framework needs the least.
    unnamed.retain(|(run, _)| run.framework != Framework::LLM_FOUNDRY.name);
    print_verdicts("all but llm-foundry's, with none named", unnamed.into_iter());
    study_typical(&all.iter().filter(|run| run.seconds.is_some()).collect::<Vec<_>>())
}

struct Verdict<'a> {
    run: &'a Published,
    fits: bool,
    fits_with_each: bool,
}

/// Prints a framework's constants and errors, and gives its verdicts on memory.
fn study<'a>(
    framework: Framework,
    runs: &[&'a Published],
    of_time: &[Constant],
    of_memory: &[Constant],
) -> Result<Vec<Verdict<'a>>> {
    let fit_both = |runs: &[&Published]| {
        let timed = fit(Constants::of(framework), of_time, runs, time_ratio, |_| 1.0)?;
        // With room to spare, the allocator reserves more than it needs. So the fullest runs count most.
        let fullness = |run: &Published| run.reserved_bytes.unwrap_or(0.0) / run.job.gpu.memory;
        fit(timed, of_memory, runs, memory_ratio, |run| fullness(run).powi(2))
    };
    println!("{}\n  {}", framework.name, fit_both(runs)?.show(&[of_time, of_memory].concat()));

    let mut errors = Vec::new();
    let mut verdicts = Vec::new();
    let widths = Vec::from_iter(BTreeSet::from_iter(runs.iter().map(|run| run.width)));
    for fold in 0..FOLDS.min(widths.len()) {
        let is_left_out = |run: &&Published| {
            widths.iter().skip(fold).step_by(FOLDS).any(|&width| width == run.width)
        };
        let (left_out, seen): (Vec<_>, Vec<_>) = runs.iter().copied().partition(is_left_out);
        let constants = fit_both(&seen)?;
        for run in left_out {
            errors.extend(error(run, constants)?.map(|error| (run, error)));
            let fits = fits_under(run, constants)?;
            verdicts.push(Verdict { run, fits, fits_with_each: fits && fits_under_others(run)? });
        }
    }
    print_by_kind("left out", &errors);
    Ok(verdicts)
}

/// Every publisher weighs the same, however many runs it has.
fn study_typical(runs: &[&Published]) -> Result<()> {
    let publishers = BTreeSet::from_iter(runs.iter().map(|run| run.publisher));
    let weight = |run: &Published| {
        let own = runs.iter().filter(|other| other.publisher == run.publisher).count();
        runs.len() as f64 / (publishers.len() * own) as f64
    };
    let start = Constants::of(Framework::TYPICAL);
    println!("no framework\n  {}", fit(start, TYPICAL, runs, time_ratio, weight)?.show(TYPICAL));
    for &publisher in &publishers {
        let (left_out, seen): (Vec<_>, Vec<_>) =
            runs.iter().copied().partition(|run| run.publisher == publisher);
        let constants = fit(start, TYPICAL, &seen, time_ratio, weight)?;
        let mut errors = Vec::new();
        for run in left_out {
            errors.extend(error(run, constants)?.map(|error| (run, error)));
        }
        print_by_kind(&format!("{publisher} left out"), &errors);
    }
    Ok(())
}

/// The fit takes the formula's times, which are quicker than the simulation's.
fn time_ratio(run: &Published, constants: Constants) -> Result<Option<f64>> {
    let Some(seconds) = run.seconds else { return Ok(None) };
    Ok(Some(plan::estimate(&constants.apply(run), &run.machines, run.fixed)?.0 / seconds))
}

/// PyTorch's reserved peak leaves out the runtime.
fn memory_ratio(run: &Published, constants: Constants) -> Result<Option<f64>> {
    let Some(reserved) = run.reserved_bytes else { return Ok(None) };
    Ok(Some((bytes(run, constants)? - plan::Memory::RUNTIME as f64) / reserved))
}

fn bytes(run: &Published, constants: Constants) -> Result<f64> {
    let (_, memory) = plan::estimate(&constants.apply(run), &run.machines, run.fixed)?;
    Ok(memory.parts().iter().map(|&(_, bytes)| bytes as f64).sum())
}

fn fits_under(run: &Published, constants: Constants) -> Result<bool> {
    Ok(bytes(run, constants)? <= run.job.gpu.memory)
}

/// The constants of the other frameworks have not seen the run.
fn fits_under_others(run: &Published) -> Result<bool> {
    let mut others = Framework::ALL.iter().filter(|other| other.name != run.framework);
    others.try_fold(true, |fits, &other| Ok(fits && fits_under(run, Constants::of(other))?))
}

/// That of the simulated time, which is what users get.
fn error(run: &Published, constants: Constants) -> Result<Option<f64>> {
    let Some(seconds) = run.seconds else { return Ok(None) };
    let clusters = std::slice::from_ref(&run.machines);
    let plan = plan::search(&constants.apply(run), clusters, run.fixed, |_| {})?;
    Ok(Some(plan.predictions[0].step_seconds / seconds - 1.0))
}

fn print_by_kind(title: &str, errors: &[(&Published, f64)]) {
    let with_experts = |has_them| {
        let own = errors.iter().filter(|(run, _)| run.job.model.experts().is_some() == has_them);
        own.map(|(_, error)| 100.0 * error).collect::<Vec<_>>()
    };
    let [dense, experts] = [false, true].map(with_experts);
    let both = if experts.is_empty() { Vec::new() } else { [&dense[..], &experts[..]].concat() };
    for (kind, mut errors) in [("dense", dense), ("experts", experts), ("both", both)] {
        if !errors.is_empty() {
            let bias = quantile(&mut errors, 0.5);
            let mut sizes: Vec<_> = errors.iter().map(|error| error.abs()).collect();
            let [median, ninth] = [0.5, 0.9].map(|at| quantile(&mut sizes, at));
            println!(
                "  {title}, {kind}: {} runs, median {median:.1}%, 90th percentile {ninth:.1}%, bias {bias:+.1}%",
                errors.len()
            );
        }
    }
}

fn print_verdicts<'a>(title: &str, verdicts: impl Iterator<Item = (&'a Published, bool)>) {
    let mut counts = [[0.0; 2]; 2];
    for (run, fits) in verdicts {
        counts[usize::from(fits)][usize::from(run.ran)] += 1.0;
    }
    let [[_, refused], [false_fits, true_fits]] = counts;
    let (said, ran) = (false_fits + true_fits, refused + true_fits);
    println!(
        "  {title}: of {said} said to fit, {:.1}% ran out of memory; of {ran} that ran, {:.1}% are said to fit",
        100.0 * false_fits / said,
        100.0 * true_fits / ran
    );
}

fn quantile(values: &mut [f64], at: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    let place = at * (values.len() - 1) as f64;
    let [below, above] = [place.floor(), place.ceil()].map(|index| values[index as usize]);
    below + place.fract() * (above - below)
}
