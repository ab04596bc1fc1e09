//! Recognising that a launcher started this process as one of several.
//!
//! Under a launcher that it does not know, MPI starts without complaint as rank 0 of 1. Every copy
//! of the program would then train alone and report success. What gives this away is that
//! launchers describe the job in environment variables.

use std::env;

use crate::error::{Error, Result};

/// Users set this to 1 if they mean each process to train alone.
const IGNORE: &str = "TRAINYARD_IGNORE_LAUNCHER";

/// A variable, and the launcher that sets it.
type Variable = (&'static str, &'static str);

/// The number of processes, from launchers that start the program itself.
const SIZES: [Variable; 4] = [
    ("OMPI_COMM_WORLD_SIZE", "Open MPI's mpirun"),
    ("PMI_SIZE", "a PMI launcher, such as MPICH's or Intel's mpiexec"),
    ("MV2_COMM_WORLD_SIZE", "MVAPICH's mpirun_rsh"),
    ("DMLC_NUM_WORKER", "Rabit's tracker"),
];

/// The number of processes, from launchers that often surround another, the innermost first. Under
/// `mpirun -n 1` in a shell of `srun -n 4`, it is `mpirun` that counts.
const OUTER_SIZES: [Variable; 2] =
    [("WORLD_SIZE", "torchrun"), ("SLURM_STEP_NUM_TASKS", "Slurm's srun")];

/// The process's rank, from launchers that may not give the number of processes.
const RANKS: [Variable; 4] = [
    ("PMIX_RANK", "a PMIx launcher"),
    ("PMI_RANK", "a PMI launcher"),
    ("PMI_ID", "a PMI launcher"),
    ("PALS_RANKID", "Cray's mpiexec"),
];

/// Where to find the other processes, by a protocol that this library does not speak.
const ADDRESSES: [Variable; 3] = [
    ("DMLC_TRACKER_URI", "Rabit's tracker"),
    ("rabit_tracker_uri", "Rabit's tracker"),
    ("-machine_file", "a launcher for Multiverso over ZeroMQ"),
];

/// A process that has joined no others calls this. It fails if the process should have joined some.
///
/// `argument` looks a name up among the program's `name=value` arguments, which Rabit and
/// Multiverso read as well as the environment.
pub(crate) fn check_started_alone(argument: impl Fn(&str) -> Option<String>) -> Result<()> {
    let setting = |name: &str| argument(name).or_else(|| env::var(name).ok());
    let Some((variable, launcher)) = sign_of_others(&setting) else { return Ok(()) };
    let value = setting(variable).unwrap_or_default();
    let fix = if cfg!(feature = "mpi") {
        "Start it with the mpirun of the MPI that it was built with, or with `srun --mpi=pmix`"
    } else {
        "Build the library with `--features capi,mpi`, and start the program with mpirun"
    };
    Err(Error::invalid(format!(
        "this process was started by {launcher} ({variable}={value}), but has not joined the \
         job's other processes, so each would train alone. {fix}. To train alone on purpose, \
         set {IGNORE}=1"
    )))
}

/// The variable that shows the job to have other processes, if one does.
fn sign_of_others(setting: &impl Fn(&str) -> Option<String>) -> Option<Variable> {
    if setting(IGNORE).is_some_and(|value| value == "1") {
        return None;
    }
    let number = |name: &str| setting(name)?.parse::<u64>().ok();
    let mut sizes: Vec<_> = SIZES.into_iter().filter(|(name, _)| number(name).is_some()).collect();
    if sizes.is_empty() {
        sizes.extend(OUTER_SIZES.into_iter().find(|(name, _)| number(name).is_some()));
    }
    // Rank 0 of a job of unknown size may be all of it. With MPI, that is how a job of one process
    // can look after it has been joined; without MPI, nothing has been joined, so it is refused.
    let lowest_suspect_rank = if sizes.is_empty() && !cfg!(feature = "mpi") { 0 } else { 1 };
    let is_suspect_rank = |(name, _): &Variable| number(name) >= Some(lowest_suspect_rank);
    // "NULL" is Rabit's word for no tracker.
    let is_address = |(name, _): &Variable| {
        setting(name).is_some_and(|address| !address.is_empty() && address != "NULL")
            && number("DMLC_NUM_WORKER") != Some(1)
    };
    (sizes.into_iter().find(|(name, _)| number(name) > Some(1)))
        .or_else(|| RANKS.into_iter().find(is_suspect_rank))
        .or_else(|| ADDRESSES.into_iter().find(is_address))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sign(settings: &str) -> Option<&'static str> {
        let value = |name: &str| {
            let mut pairs = settings.split(' ').filter_map(|pair| pair.split_once('='));
            pairs.find(|pair| pair.0 == name).map(|pair| pair.1.to_owned())
        };
        sign_of_others(&value).map(|(variable, _)| variable)
    }

    #[test]
    fn a_job_of_one_process_may_train_alone() {
        for settings in [
            "",
            "OMPI_COMM_WORLD_SIZE=1 PMIX_RANK=0",
            "SLURM_STEP_NUM_TASKS=1 PMIX_RANK=0",
            // A batch script, which is one process however many tasks the job has.
            "SLURM_NTASKS=4 SLURM_PROCID=0",
            "SLURM_STEP_NUM_TASKS=4 OMPI_COMM_WORLD_SIZE=1",
            "DMLC_TRACKER_URI=localhost DMLC_NUM_WORKER=1",
            "rabit_tracker_uri=NULL",
            "WORLD_SIZE= PMI_SIZE=",
            "PMI_SIZE=4 PMI_RANK=3 TRAINYARD_IGNORE_LAUNCHER=1",
        ] {
            assert_eq!(sign(settings), None, "{settings}");
        }
    }

    #[test]
    fn an_outer_job_of_one_process_hides_no_inner_job() {
        assert_eq!(sign("SLURM_STEP_NUM_TASKS=1 PMI_SIZE=2"), Some("PMI_SIZE"));
        assert_eq!(sign("SLURM_STEP_NUM_TASKS=1 WORLD_SIZE=2"), Some("WORLD_SIZE"));
        assert_eq!(sign("PMI_SIZE=1 DMLC_NUM_WORKER=2"), Some("DMLC_NUM_WORKER"));
        assert_eq!(sign("PMI_SIZE=1 rabit_tracker_uri=localhost"), Some("rabit_tracker_uri"));
    }

    #[test]
    fn a_rank_without_a_size_shows_others_unless_it_may_be_a_joined_job_of_one() {
        assert_eq!(sign("PMIX_RANK=1"), Some("PMIX_RANK"));
        assert_eq!(sign("PMIX_RANK=0").is_none(), cfg!(feature = "mpi"));
    }
}
