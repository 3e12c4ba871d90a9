//! From registries, archives and layers to EROFS images, which `fsck.erofs` checks and extracts.

// Fixtures are test code too, though clippy exempts only `#[test]` functions.
#![allow(clippy::unwrap_used)]

mod archives;
mod fixture;
mod formats;
mod merging;
mod mock;
mod model;
mod pulls;
mod references;
mod refusals;
