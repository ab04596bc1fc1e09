//! The settings among the arguments of `MV_Init` and `RabitInit`.

use std::ffi::{c_char, c_int};
use std::path::PathBuf;

use anyhow::{Context, Result, bail};

use super::pointers::{CSlice, c_string, unsigned};
use crate::{Consistency, Updater};

/// A program's whole command line, most of which is not for this library.
pub struct InitArguments(Vec<Vec<u8>>);

impl InitArguments {
    /// # Safety
    /// `argv` must be null or point to `argc` pointers, each null or a C string.
    pub unsafe fn read(argc: c_int, argv: *mut *mut c_char) -> Result<Self> {
        // SAFETY: the caller has promised this.
        let pointers = unsafe { CSlice::new("argv", argv, unsigned("argc", argc)?) }?.read()?;
        let mut words = Vec::new();
        for (index, pointer) in pointers.into_iter().enumerate() {
            // SAFETY: the caller has promised this.
            words.push(unsafe { c_string(&format!("argv[{index}]"), pointer) }?);
        }
        Ok(InitArguments(words))
    }

    pub fn checkpoint_dir(&self) -> Result<Option<PathBuf>> {
        match self.value("trainyard_checkpoint_dir")? {
            Some("") => bail!("trainyard_checkpoint_dir= needs a path"),
            dir => Ok(dir.map(PathBuf::from)),
        }
    }

    /// Multiverso takes `true` in any case, and every other value for false. Here `1` and `yes` are
    /// refused, since whoever wrote them meant the opposite of that.
    pub fn consistency(&self) -> Result<Consistency> {
        let Some(value) = self.value("-sync")? else { return Ok(Consistency::Async) };
        match value.to_ascii_lowercase().as_str() {
            "true" => Ok(Consistency::Bsp),
            "false" | "0" => Ok(Consistency::Async),
            _ => bail!("-sync is {value:?}; it must be true or false"),
        }
    }

    /// Refuses the roles in which a process is no worker. Taking it for one would change the number
    /// of workers, and with it each one's share of the data.
    pub fn check_role(&self) -> Result<()> {
        match self.value("-ps_role")? {
            None | Some("default" | "worker") => Ok(()),
            Some(other) => bail!(
                "-ps_role is {other:?}, but here every process is both a worker and a server; \
                 leave -ps_role out, and start only as many processes as there are workers"
            ),
        }
    }

    pub fn updater(&self) -> Result<Updater> {
        match self.value("-updater_type")? {
            None | Some("default") => Ok(Updater::add()),
            Some("sgd") => Ok(Updater::sgd(1.0)),
            Some(other) => {
                bail!("-updater_type is {other:?}; it must be default or sgd")
            }
        }
    }

    /// The value of `name=value`, for showing or comparing only.
    pub fn lossy_value(&self, name: &str) -> Option<String> {
        self.raw_value(name).map(|value| String::from_utf8_lossy(value).into_owned())
    }

    fn value(&self, name: &str) -> Result<Option<&str>> {
        let value = self.raw_value(name).map(str::from_utf8).transpose();
        value.with_context(|| format!("the value of {name} is not UTF-8"))
    }

    /// If a name is given twice, the last value counts. The first argument is searched too,
    /// because bindings may pass no program name.
    fn raw_value(&self, name: &str) -> Option<&[u8]> {
        self.0.iter().rev().find_map(|word| word.strip_prefix(name.as_bytes())?.strip_prefix(b"="))
    }
}
