//! The library's settings and kinds, as the command line spells them.

use std::fmt::{Debug, Display};

use trainyard::Error;

/// Turns each setting in backticks, such as `micro_batch`, into its flag.
pub fn with_flags(text: impl Display) -> String {
    let spell = |(index, part): (usize, &str)| match index % 2 {
        0 => part.to_owned(),
        _ => format!("--{}", part.replace('_', "-")),
    };
    text.to_string().split('`').enumerate().map(spell).collect()
}

/// An error that has a cause, such as a file that cannot be written, names no setting.
pub fn reword(error: Error) -> Error {
    if std::error::Error::source(&error).is_some() {
        error
    } else {
        Error::other(with_flags(error))
    }
}

pub fn name(kind: impl Debug) -> String {
    format!("{kind:?}").to_lowercase()
}
