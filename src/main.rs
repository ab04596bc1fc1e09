//! The `trainyard` program.

use std::process::ExitCode;

fn main() -> ExitCode {
    trainyard::cli::main(std::env::args_os()).into()
}
