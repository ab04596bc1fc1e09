//! Checkpoints on disk. `docs/checkpoint-format.md` describes the files.

mod container;
mod decode;
mod encode;
mod folder;
mod manifest;

pub(crate) use encode::is_reserved;
pub(crate) use folder::Folder;
