//! The limits on a run.

/// Steps in a description.
pub const RUN_STEPS: usize = 64;
/// Services in a description.
pub const RUN_SERVICES: usize = 16;
/// Combinations in a matrix.
pub const RUN_CELLS: usize = 64;
/// A run's steps, counting each once for each cell that runs it.
pub const RUN_STEP_RESULTS: usize = 256;
/// Entries in a step's `artifacts`, and in its `cache.inputs`.
pub const RUN_PATTERNS: usize = 64;
/// A run's path, pattern, artifact name, URL, ref, repository or concurrency group.
pub const RUN_TEXT_BYTES: usize = 1024;
/// A description as JSON, with its stored policies filled in.
pub const RUN_DESCRIPTION_BYTES: usize = 1 << 20;
/// A run's source tree, as a tar archive.
pub const RUN_SOURCE_BYTES: u64 = 8 << 30;
/// Fetching a git source.
pub const RUN_FETCH_SECONDS: u64 = 900;
/// Files that match one step's `cache.inputs`.
pub const RUN_INPUT_FILES: usize = 10_000;
/// The inputs of all of a run's cached steps together.
pub const RUN_INPUT_BYTES: u64 = 1 << 30;
/// Artifacts of one run.
pub const RUN_ARTIFACTS: usize = 1000;
/// Directory entries that are looked at to find one step's artifacts.
pub const RUN_SEARCHED_ENTRIES: usize = 200_000;
/// A JUnit report that is summed up.
pub const RUN_REPORT_BYTES: u64 = 32 << 20;
