//! Times the cases on which trainyard is compared with other libraries, and checks their results.
//!
//! Prints `trainyard,case,seconds`. Words on the command line choose groups.

mod collectives;
mod kernels;
mod tables;
mod timing;

use std::env;

use trainyard::Result;

type Group = (&'static str, fn() -> Result<()>);

const GROUPS: &[Group] = &[
    ("collectives", collectives::on_threads),
    ("tables", tables::run),
    ("kernels", kernels::run),
    ("simulator", collectives::simulated),
    ("startup", collectives::start_up),
];

fn main() -> Result<()> {
    let (flags, words): (Vec<_>, Vec<_>) =
        env::args().skip(1).partition(|word| word.starts_with('-'));
    // `cargo test --all-targets` runs this too, in a build whose figures would mean nothing.
    if flags.iter().any(|flag| flag == "--bench") {
        let chosen = GROUPS
            .iter()
            .filter(|group| words.is_empty() || words.iter().any(|word| word == group.0));
        for (_, run) in chosen {
            run()?;
        }
    }
    Ok(())
}
