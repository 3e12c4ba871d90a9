//! Fuzz targets for the parsers of what a guest sends. See docs/testing.md.
//!
//! A target takes any bytes, and panics if an invariant breaks. `cargo test` runs each on seeded
//! mutations of its seeds, `scripts/fuzz` runs one under libFuzzer, and this program runs one on
//! files.

#![cfg_attr(all(feature = "libfuzzer", not(test)), no_main)]
#![allow(clippy::unwrap_used, reason = "a panic is how a target reports")]

mod libfuzzer;
#[cfg(test)]
mod mutate;
mod targets;
mod transfer;

use transfer::{client, console};

#[cfg(not(feature = "libfuzzer"))]
fn main() -> anyhow::Result<()> {
    use anyhow::Context;

    let mut arguments = std::env::args().skip(1);
    let target = targets::named(&arguments.next().context("usage: fuzz TARGET FILE...")?)?;
    for file in arguments {
        (target.run)(&std::fs::read(&file).with_context(|| format!("cannot read {file}"))?);
    }
    Ok(())
}
