//! Pulls from a mock registry.

mod access;
mod cache;
mod content;

use std::sync::Arc;
use std::time::Duration;

use blastwall_oci::{
    Access, Digest, Layer, LayerCache, Limits, Progress, RemoteImage, Result, Stage,
};
use parking_lot::Mutex;
use tempfile::TempDir;

use crate::fixture::{Sample, Tar, build_layers, noise};
use crate::mock::Mock;

fn sample() -> Sample {
    Sample::new(&[
        Tar::new().file("big", noise(50_000)).bytes(),
        Tar::new().file("small", "1").bytes(),
    ])
}

fn big_layer(sample: &Sample) -> String {
    Digest::sha256(&sample.blobs[0]).to_string()
}

fn assert_is_sample(layers: &[Layer]) {
    let image = build_layers(None, layers, &Limits::default()).unwrap();
    assert!(image.read("big") == Some(noise(50_000)) && image.read("small") == Some(b"1".into()));
}

struct Puller {
    access: Access,
    limits: Limits,
    dir: TempDir,
    cache: LayerCache,
    /// What the first layer reported, without repeats.
    stages: Mutex<Vec<Stage>>,
}

impl Puller {
    fn new() -> Self {
        let client =
            reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
        let access = Access {
            client: client.tls_built_in_root_certs(false).build().unwrap(),
            vet: Arc::new(|_| Box::pin(async { Ok(()) })),
            plain_http: true,
            credentials: None,
            silence: Duration::from_secs(60),
        };
        let dir = tempfile::tempdir().unwrap();
        let cache = LayerCache::open(dir.path()).unwrap();
        Self { access, limits: Limits::default(), dir, cache, stages: Mutex::default() }
    }

    async fn resolve(&self, mock: &Mock, name: &str) -> Result<RemoteImage> {
        let reference = format!("{}/{name}", mock.host).parse()?;
        RemoteImage::resolve(self.access.clone(), &reference, &self.limits).await
    }

    async fn pull(&self, mock: &Mock) -> Result<Vec<Layer>> {
        self.pull_as("tenant", mock, "app").await
    }

    /// The signature proves that a pull can run in a task of its own.
    fn pull_as(
        &self,
        tenant: &str,
        mock: &Mock,
        name: &str,
    ) -> impl Future<Output = Result<Vec<Layer>>> + Send {
        let note = move |progress: Progress| {
            let mut stages = self.stages.lock();
            stages.extend((progress.layer == 1).then_some(progress.stage));
            stages.dedup();
        };
        async move { self.resolve(mock, name).await?.pull(&self.cache, tenant, &note).await }
    }

    fn count(&self, directory: &str) -> usize {
        self.dir.path().join("v1").join(directory).read_dir().unwrap().count()
    }
}
