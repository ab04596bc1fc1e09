//! What the library logs during the tests.

use std::io::{self, Write};
use std::path::Path;
use std::sync::{Mutex, Once};

static TEXT: Mutex<Vec<u8>> = Mutex::new(Vec::new());

/// All tests of the process share it, and tell their lines apart by the paths in them.
pub struct Log;

impl Log {
    pub fn start() -> Log {
        static START: Once = Once::new();
        START.call_once(|| tracing_subscriber::fmt().with_ansi(false).with_writer(|| Log).init());
        Log
    }

    pub fn warnings_about(&self, path: &Path) -> String {
        let text = String::from_utf8(TEXT.lock().unwrap().clone()).unwrap();
        let is_wanted =
            |line: &&str| line.contains("WARN") && line.contains(path.to_str().unwrap());
        text.split_inclusive('\n').filter(is_wanted).collect()
    }
}

impl Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        TEXT.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
