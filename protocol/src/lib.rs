//! What crosses a boundary: the guest agent's protocol and the REST API's types.

pub mod guest;
#[cfg(feature = "rest")]
pub mod rest;
