//! The Dockerfile reader, through its public interface.

#![allow(clippy::unwrap_used)]

mod context;
mod reading;
