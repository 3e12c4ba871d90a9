//! The rules, and the decisions that follow from them. Nothing here opens a socket or reads a clock.

mod automaton;
mod case;
pub mod explain;
mod glob;
pub mod index;
mod judge;
pub mod layer;
pub mod path;
mod probe;
mod reading;
mod request_rule;
mod requests;
pub mod rule;
mod scope;
mod suggest;
#[cfg(test)]
mod tests;
mod warnings;

pub use index::Sets;
pub use judge::{Decision, Judge, Layers, Lookup, Refusal};
pub use layer::Layer;
pub use path::Path;
pub use probe::{Asked, BodyNeed};
pub use rule::PolicyError;
pub use scope::Scope;
pub use suggest::{Seen, suggest};
pub use warnings::warnings;

pub use super::name::{Host, Name};
