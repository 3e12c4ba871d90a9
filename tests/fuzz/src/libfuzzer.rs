//! The two functions that libFuzzer calls. `scripts/fuzz` sets the variables.

#![allow(unsafe_code, reason = "libFuzzer finds these by name, and passes a pointer")]

use std::ffi::{c_char, c_int};
use std::path::Path;
use std::sync::OnceLock;
use std::{env, fs, process, slice};

use crate::targets::{self, Target};

static TARGET: OnceLock<&Target> = OnceLock::new();

/// Chooses the target, and adds its seeds to the corpus.
fn prepare() -> anyhow::Result<()> {
    let target = targets::named(&env::var("BLASTWALL_FUZZ_TARGET")?)?;
    let corpus = env::var("BLASTWALL_FUZZ_CORPUS")?;
    fs::create_dir_all(&corpus)?;
    for (index, seed) in target.seeds.iter().enumerate() {
        fs::write(Path::new(&corpus).join(format!("seed-{index}")), seed)?;
    }
    TARGET.get_or_init(|| target);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn LLVMFuzzerInitialize(_: *mut c_int, _: *mut *mut *mut c_char) -> c_int {
    if let Err(error) = prepare() {
        eprintln!("error: {error}");
        process::exit(2);
    }
    0
}

/// A panic cannot unwind out of this, so it aborts, which libFuzzer takes for a finding.
#[unsafe(no_mangle)]
unsafe extern "C" fn LLVMFuzzerTestOneInput(data: *const u8, size: usize) -> c_int {
    // SAFETY: libFuzzer passes a buffer of `size` bytes that it keeps until the call returns.
    let input = if size == 0 { &[] } else { unsafe { slice::from_raw_parts(data, size) } };
    (TARGET.get().unwrap().run)(input);
    0
}
