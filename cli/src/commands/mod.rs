//! The client commands. Each has its `Args`, and a `main` that returns the exit code.

pub mod cp;
pub mod create;
pub mod exec;
pub mod inspect;
pub mod ls;
pub mod rm;
pub mod run;
