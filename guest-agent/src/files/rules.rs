//! The filesystem rules of the calling thread's request.
//!
//! The kernel confines a thread, and for life, so what is known of its rules is the thread's too.

use std::cell::OnceCell;
use std::fs::Metadata;
use std::io;
use std::path::Path;

use blastwall_protocol::guest::Failure;

use crate::confine::{Confinement, Rules, Subject, Use, View, unenforceable};

thread_local! {
    static VIEW: OnceCell<View> = const { OnceCell::new() };
}

/// Runs `work` on a new thread under `rules`. The caller stays free, and so can clear up after it.
pub fn confined<T: Send>(
    rules: &Rules,
    work: impl FnOnce() -> Result<T, Failure> + Send,
) -> Result<T, Failure> {
    let (Confinement { walls, view, .. }, _lease) = rules.prepare(Subject::FileRequest)?;
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, || {
            walls.enter().map_err(unenforceable)?;
            VIEW.with(|cell| drop(cell.set(view)));
            work()
        });
        let outcome = thread.map_err(unenforceable)?.join();
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

pub fn allow(path: &Path, wanted: Use) -> io::Result<()> {
    VIEW.with(|view| view.get().map_or(Ok(()), |view| view.allow(path, wanted)))
}

/// A directory that is there already needs no change.
pub fn allow_directory(path: &Path) -> io::Result<()> {
    VIEW.with(|view| {
        let wanted = || if path.is_dir() { Use::Read } else { Use::Write };
        view.get().map_or(Ok(()), |view| view.allow(path, wanted()))
    })
}

/// Whether this describes what stands in for a hidden path.
pub fn is_cover(metadata: &Metadata) -> bool {
    VIEW.with(|view| view.get().is_some_and(|view| view.is_cover(metadata)))
}

pub fn is_lone_file(path: &Path) -> bool {
    VIEW.with(|view| view.get().is_some_and(|view| view.is_lone_file(path)))
}
