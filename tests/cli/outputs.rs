//! An output destroys nothing that the shell has opened, and a signal leaves no file behind.
#![cfg(unix)]

use std::fs;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Output};
use std::time::Duration;

use libc::{SIG_DFL, SIG_IGN, SIGHUP, SIGINT, SIGTERM};

use crate::{Folder, text};

impl Folder {
    /// Runs `script`, in which `$0` is the program.
    fn shell(&self, script: &str) -> Output {
        let mut shell = Command::new("sh");
        shell.args(["-ec", script, env!("CARGO_BIN_EXE_trainyard")]).current_dir(self.0.path());
        shell.output().unwrap()
    }

    fn names(&self) -> Vec<String> {
        let entries = fs::read_dir(self.0.path()).unwrap();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// Starts a long run with `SIGHUP` handled as given, and waits until it has a temporary file.
    fn start_tracing(&self, on_hangup: libc::sighandler_t) -> Child {
        let files = self.names().len();
        let mut command =
            self.command("train dense.csv --workers 1 --steps 2000000 --trace t.json");
        // SAFETY: `signal` may be called between `fork` and `exec`.
        unsafe {
            command.pre_exec(move || {
                libc::signal(SIGINT, SIG_DFL);
                libc::signal(SIGHUP, on_hangup);
                Ok(())
            });
        }
        let mut child = command.spawn().unwrap();
        while self.names().len() == files {
            assert_eq!(child.try_wait().unwrap(), None);
            std::thread::sleep(Duration::from_millis(5));
        }
        child
    }
}

fn send(child: &Child, signal: libc::c_int) {
    // SAFETY: `kill` touches no memory, and the id is still the child's, as nobody has waited for it.
    assert_eq!(unsafe { libc::kill(child.id() as libc::pid_t, signal) }, 0);
}

#[test]
fn an_output_that_names_a_redirection_keeps_what_comes_before_and_after() {
    let folder = Folder::new();
    folder.succeed("train dense.csv --steps 4 --save model");
    std::os::unix::fs::symlink("/dev/stdout", folder.0.path().join("link")).unwrap();
    let train = "train dense.csv --steps 4 --engine sim";
    for (flags, path, descriptor, redirection) in [
        ("predict model dense.csv -o", "/dev/stdout", 1, ">>"),
        ("predict model dense.csv -o", "/dev/stdout", 1, ">"),
        ("predict model dense.csv -o", "link", 1, ">>"),
        (&format!("{train} --trace"), "/dev/stderr", 2, ">>"),
        (&format!("{train} --report"), "/dev/fd/3", 3, ">"),
        (&format!("{train} --save"), "/dev/fd/3", 3, ">>"),
    ] {
        let output = folder.shell(&format!(
            "$0 {flags} plain 2>notes; echo old >log
             {{ echo before >&{descriptor}; $0 {flags} {path}; echo after >&{descriptor}; }} \
             {descriptor}{redirection}log"
        ));
        assert!(output.status.success(), "{flags} {path}: {}", text(&output.stderr));
        let [plain, log] =
            ["plain", "log"].map(|name| fs::read(folder.0.path().join(name)).unwrap());
        let old = if redirection == ">>" { "old\n" } else { "" };
        let expected = [old.as_bytes(), b"before\n", &plain, b"after\n"].concat();
        assert!(log == expected, "{flags} {path} {redirection}");
    }
}

#[test]
fn a_redirection_to_an_input_or_from_a_file_is_refused() {
    let folder = Folder::new();
    let [dense, sparse] = ["dense.csv", "sparse.svm"].map(|name| folder.read(name));
    for output in ["/dev/stdout >>dense.csv", "/dev/stdin <sparse.svm", "/dev/fd/9"] {
        let result = folder.shell(&format!("$0 train dense.csv --steps 4 --save {output}"));
        assert!(text(&result.stderr).contains("cannot write /dev/"), "{output}: {result:?}");
        assert!(
            folder.read("dense.csv") == dense && folder.read("sparse.svm") == sparse,
            "{output}"
        );
    }
}

#[test]
fn on_a_full_disk_the_error_names_the_output_and_the_old_file_stays() {
    let folder = Folder::new();
    folder.succeed("train dense.csv --steps 4 --save model");
    folder.write("run.txt", &crate::networks::nccl("all_reduce", (1, 2), true));
    folder.write("out", "old");
    let before = folder.names();
    let plan = "plan --layers 2 --hidden 128 --gpu a100 --gpus 1 --batch 1 --sequence 8";
    for flags in [
        "calibrate run.txt --output",
        "train dense.csv --steps 4 --trace",
        "train dense.csv --steps 4 --save",
        "compare dense.csv --steps 4 --strategy bsp --trace",
        "compare dense.csv --steps 4 --strategy bsp --report",
        "predict model dense.csv --output",
        &format!("{plan} --trace"),
        &format!("{plan} --report"),
    ] {
        for (output, name) in [("out", "out"), ("/dev/stdout >>out", "/dev/stdout")] {
            // With this limit and its signal ignored, every write to a file fails.
            let result = folder.shell(&format!("trap '' XFSZ; ulimit -f 0; $0 {flags} {output}"));
            let message = text(&result.stderr);
            let is_named = message.contains(&format!("cannot write {name}: File too large"));
            assert!(is_named && !message.contains(".tmp"), "{flags} {output}: {message}");
            assert_eq!((&folder.names(), &*folder.read("out")), (&before, "old"));
        }
    }
    let result = folder.shell("trap '' XFSZ; ulimit -f 0; $0 predict model dense.csv >>out");
    assert!(text(&result.stderr).contains("cannot write standard output"), "{result:?}");
}

#[test]
fn a_signal_ends_the_program_and_leaves_the_folder_as_it_was() {
    let folder = Folder::new();
    fs::write(folder.0.path().join("t.json"), "an earlier trace").unwrap();
    let before = folder.names();
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        let mut child = folder.start_tracing(SIG_DFL);
        send(&child, signal);
        assert_eq!(child.wait().unwrap().signal(), Some(signal));
        assert_eq!((&folder.names(), &*folder.read("t.json")), (&before, "an earlier trace"));
    }
}

#[test]
fn under_nohup_a_hangup_is_still_ignored() {
    let folder = Folder::new();
    let mut child = folder.start_tracing(SIG_IGN);
    send(&child, SIGHUP);
    send(&child, SIGTERM);
    assert_eq!(child.wait().unwrap().signal(), Some(SIGTERM));
}
