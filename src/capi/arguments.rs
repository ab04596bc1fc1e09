//! The settings among the arguments of `MV_Init` and `RabitInit`.

use std::ffi::{c_char, c_int};
use std::path::PathBuf;

use super::Result;
use super::boundary::{Region, text, unsigned};
use crate::{Consistency, Updater};

/// A program's whole command line, most of which is not for this library.
pub struct Arguments(Vec<Vec<u8>>);

impl Arguments {
    /// # Safety
    /// `argv` must be null or point to `argc` pointers, each null or a C string.
    pub unsafe fn read(argc: c_int, argv: *mut *mut c_char) -> Result<Self> {
        // SAFETY: the caller's promise.
        let pointers = unsafe { Region::new("argv", argv, unsigned("argc", argc)?) }?.read()?;
        // SAFETY: the caller's promise.
        let read = |(i, pointer)| unsafe { text(&format!("argv[{i}]"), pointer) };
        let pointers = pointers.into_iter().map(<*mut c_char>::cast_const);
        Ok(Arguments(pointers.enumerate().map(read).collect::<Result<_>>()?))
    }

    pub fn checkpoint_dir(&self) -> Result<Option<PathBuf>> {
        match self.value("trainyard_checkpoint_dir=")? {
            Some("") => Err("trainyard_checkpoint_dir= needs a path".into()),
            dir => Ok(dir.map(PathBuf::from)),
        }
    }

    pub fn consistency(&self) -> Result<Consistency> {
        match self.value("-sync=")? {
            None | Some("false") => Ok(Consistency::Async),
            Some("true") => Ok(Consistency::Bsp),
            Some(other) => Err(format!("-sync is {other:?}; it must be true or false").into()),
        }
    }

    pub fn updater(&self) -> Result<Updater> {
        match self.value("-updater_type=")? {
            None | Some("default") => Ok(Updater::add()),
            Some("sgd") => Ok(Updater::sgd(1.0)),
            Some(other) => {
                Err(format!("-updater_type is {other:?}; it must be default or sgd").into())
            }
        }
    }

    /// The last one counts. The first argument is searched too: bindings may pass no program name.
    fn value(&self, prefix: &str) -> Result<Option<&str>> {
        let value = self.0.iter().rev().find_map(|word| word.strip_prefix(prefix.as_bytes()));
        let unreadable = |_| format!("the value of {prefix} is not UTF-8").into();
        value.map(str::from_utf8).transpose().map_err(unreadable)
    }
}
