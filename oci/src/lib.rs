//! Container images and Dockerfiles. All input is untrusted, and no layer is ever unpacked.
//!
//! A registry ([`RemoteImage`]) or an archive ([`read_archive`]) yields layers, and [`merge`] turns
//! them into one EROFS image. A name inside a layer is never used as a path on the host.

pub mod dockerfile;

mod archive;
mod cache;
mod digest;
mod erofs;
mod error;
mod image;
mod layer;
mod limits;
mod manifest;
mod merge;
mod reference;
mod registry;
mod tarball;
mod tree;

pub use archive::read_archive;
pub use cache::LayerCache;
pub use digest::Digest;
pub use erofs::read_file;
pub use error::{Error, Result};
pub use image::{Image, ImageConfig};
pub use layer::Layer;
pub use limits::Limits;
pub use merge::{Merged, merge};
pub use reference::Reference;
pub use registry::{Access, Credentials, Progress, RemoteImage, Stage, Vet};
pub use url::Url;
