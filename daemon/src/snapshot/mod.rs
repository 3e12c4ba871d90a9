//! A snapshot is a versioned manifest of immutable blobs.

pub mod archive;
mod blobs;
pub mod changes;
mod flats;
pub(crate) mod manifest;
pub mod sparse;

pub use blobs::{Blobs, Damaged, Draft, Pin, Pinned};
pub use flats::{FLAT, Flats};
pub use manifest::{Blob, Commands, GuestImage, Manifest, Platform, TemplateInfo, VmmBuild};
