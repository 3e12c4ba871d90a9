//! Container images and Dockerfiles. All input is untrusted, and no layer is ever unpacked.

pub mod dockerfile;
