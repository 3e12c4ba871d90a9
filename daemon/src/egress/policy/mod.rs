//! The rules, and the decisions that follow from them. Nothing here opens a socket or reads a clock.

pub mod index;
pub mod layer;
pub mod rule;
#[cfg(test)]
mod tests;
