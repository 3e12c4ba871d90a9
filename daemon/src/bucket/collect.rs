//! Deletes the objects that nothing names.

use std::time::Duration;

use chrono::Utc;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::path::Path;

use super::transfer::patiently;
use super::{Bucket, MARK};

const PAGE: usize = 1000;
const LONGEST_INTERVAL: Duration = Duration::from_secs(3600);

impl Bucket {
    fn grace(&self) -> Duration {
        Duration::from_secs(self.settings.collect_after_seconds.into())
    }

    pub fn collection_interval(&self) -> Duration {
        self.grace().min(LONGEST_INTERVAL)
    }

    /// Any number of nodes may do so at once.
    pub async fn collect(&self) -> anyhow::Result<()> {
        self.store.forget_objects(self.grace().as_millis().try_into()?).await?;
        // A newer one may be about to get its name.
        let cutoff = Utc::now() - self.grace();
        let mut pages = self.objects.list(None).try_chunks(PAGE);
        while let Some(page) = patiently(pages.try_next()).await?.map_err(|error| error.1)? {
            let old = page.into_iter().filter(|object| object.last_modified < cutoff);
            let mut spent: Vec<_> = old.map(|object| object.location.to_string()).collect();
            let named = self.store.locations_among(&spent).await?;
            spent.retain(|location| location != MARK && !named.contains(location));
            let spent = stream::iter(spent).map(|location| Ok(Path::from(location))).boxed();
            patiently(self.objects.delete_stream(spent).try_collect::<Vec<_>>()).await??;
        }
        Ok(())
    }
}
