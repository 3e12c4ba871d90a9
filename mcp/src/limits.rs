//! The bounds on what a model is shown and may ask for. `docs/limits.md` lists them.

/// Of any tool's text, whatever the bounds below let through.
pub const RESULT_BYTES: usize = 48 * 1024;
/// Of each of a command's two streams.
pub const STREAM_BYTES: usize = 16 * 1024;
/// Of a file's lines or a directory's entries.
pub const PAGE_BYTES: usize = 32 * 1024;
pub const LINE_BYTES: usize = 2000;
/// A file is held in memory while it is read or edited.
pub const FILE_BYTES: usize = 4 << 20;
pub const WAIT_SECONDS: u64 = 600;
pub const CHECKPOINTS: usize = 8;
