//! A snapshot is a versioned manifest of immutable blobs.

mod blobs;
pub(crate) mod manifest;
pub mod sparse;

pub use blobs::{Blobs, Damaged, Draft, Pin, Pinned};
pub use manifest::{Blob, Commands, GuestImage, Manifest, Platform, TemplateInfo, VmmBuild};
