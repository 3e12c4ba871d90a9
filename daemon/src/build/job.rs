//! A build under way, as its steps see it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use blastwall_protocol::rest::{
    BuildEvent, BuildFailure, CreateTemplate, ImageConfig, RegistryLogin,
};
use chrono::Utc;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::{Builds, internal};
use crate::id::Id;
use crate::limits;
use crate::logbook::Logbook;
use crate::sandbox::{Caller, SecretsClaim, Service};
use crate::template::Template;

pub(super) const LABEL: &str = "blastwall.build";

pub struct Job {
    pub id: Id,
    pub service: Arc<Service>,
    /// Acts for this build.
    pub caller: Caller,
    /// Removed when the build ends. It is on the blobs' filesystem.
    pub dir: PathBuf,
    /// Cancelled when the build is, or has timed out, or the daemon shuts down.
    pub stop: CancellationToken,
    pub pull: bool,
    pub(super) builds: Arc<Builds>,
    pub(super) logins: Vec<RegistryLogin>,
    pub(super) max_image_bytes: u64,
    pub(super) log: Arc<Log>,
    pub(super) stopped_for: Arc<OnceLock<BuildFailure>>,
    /// Keeps the templates that the build starts from usable, and their roots on the disk.
    pub(super) bases: Mutex<Vec<Arc<Template>>>,
    pub(super) _secrets: Arc<SecretsClaim>,
}

/// What a stage starts from.
pub struct Base {
    /// For `CreateSandbox::template`.
    pub template: String,
    pub digest: String,
    pub config: ImageConfig,
    /// Its EROFS image, which stays until the build ends.
    pub root: PathBuf,
}

pub struct Built {
    /// An EROFS image in the job's directory, or a `Base`'s.
    pub root: PathBuf,
    pub config: ImageConfig,
}

impl Job {
    pub fn step(&self, text: impl Into<String>) {
        self.log.step(text.into());
    }

    pub fn output(&self, bytes: &[u8]) {
        self.log.output(bytes);
    }

    /// For each of its sandboxes, by which they are destroyed afterwards.
    pub fn labels(&self) -> BTreeMap<String, String> {
        [(LABEL.into(), self.id.to_string())].into()
    }

    pub fn max_image_bytes(&self) -> u64 {
        self.max_image_bytes
    }

    /// Takes a registry's reference, `scratch` or `template:NAME`.
    pub async fn base(&self, reference: &str) -> Result<Base, BuildFailure> {
        let progress = |text: &str| self.step(text);
        let template = match reference.strip_prefix("template:") {
            Some(name) => self.builds.template(&self.caller, name, &progress).await?,
            None => {
                let request = CreateTemplate {
                    image: Some(reference.into()),
                    credentials: self.logins.clone(),
                    pull: self.pull,
                    ..CreateTemplate::default()
                };
                self.builds.image(&self.caller, request, &progress).await?
            }
        };
        Ok(self.hold(template))
    }

    pub(super) fn hold(&self, template: Arc<Template>) -> Base {
        self.bases.lock().push(template.clone());
        Base {
            template: template.id().into(),
            digest: template.digest(),
            config: template.config.clone(),
            root: self.service.machines.blobs.path(template.root()),
        }
    }

    /// Runs work on a thread of its own. Its flag is set once nobody waits for it.
    pub(super) async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&AtomicBool) -> Result<T, BuildFailure> + Send + 'static,
    ) -> Result<T, BuildFailure> {
        struct Abandon(Arc<AtomicBool>);
        impl Drop for Abandon {
            fn drop(&mut self) {
                self.0.store(true, Ordering::Relaxed);
            }
        }
        let abandoned = Arc::new(AtomicBool::new(false));
        let _guard = Abandon(abandoned.clone());
        tokio::task::spawn_blocking(move || work(&abandoned)).await.map_err(internal)?
    }
}

/// A build's log. A write that fails does not fail the build.
pub(super) struct Log {
    pub book: Logbook,
    /// The start of a character whose rest has not come yet.
    unfinished: Mutex<Vec<u8>>,
    full: AtomicBool,
}

impl Log {
    pub fn open(path: PathBuf) -> std::io::Result<Self> {
        let book = Logbook::open(path)?;
        Ok(Self { book, unfinished: Mutex::default(), full: AtomicBool::new(false) })
    }

    /// Steps go on for a while after output has filled the log.
    pub fn event(&self, event: &BuildEvent) {
        if self.book.bytes() < 2 * limits::BUILD_LOG_BYTES {
            self.book.append(event).ok();
        }
    }

    fn step(&self, text: String) {
        self.event(&BuildEvent::Step { at: Utc::now(), text });
    }

    fn output(&self, bytes: &[u8]) {
        if self.book.bytes() >= limits::BUILD_LOG_BYTES {
            if !self.full.swap(true, Ordering::Relaxed) {
                self.step("The log is full, so further output is left out".into());
            }
            return;
        }
        let text = decode(&mut self.unfinished.lock(), bytes);
        if !text.is_empty() {
            self.event(&BuildEvent::Output { text });
        }
    }
}

/// The text of `held` and `more`, but for a last character that is cut short, which stays held.
fn decode(held: &mut Vec<u8>, more: &[u8]) -> String {
    held.extend(more);
    let last = held.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    let cut_short = std::str::from_utf8(last).is_err_and(|error| error.error_len().is_none());
    let whole = held.len() - if cut_short { last.len() } else { 0 };
    let text = String::from_utf8_lossy(&held[..whole]).into_owned();
    held.drain(..whole);
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_character_survives_being_split_and_a_bad_byte_is_not_held() {
        let (bytes, mut held) = ("é€😀".as_bytes(), Vec::new());
        let text: String = bytes.chunks(1).map(|byte| decode(&mut held, byte)).collect();
        assert_eq!(text, "é€😀");
        assert_eq!((decode(&mut held, b"a\xff").as_str(), held.len()), ("a\u{fffd}", 0));
    }
}
