use std::fs::{self, File};
use std::time::SystemTime;

use blastwall_oci::{LayerCache, Stage};

use super::{Puller, assert_is_sample, big_layer, sample};
use crate::fixture::refused;
use crate::mock::{Mock, Reply, Store};

#[tokio::test]
async fn concurrent_pulls_share_a_download_and_a_damaged_layer_is_fetched_again() {
    let (sample, puller) = (sample(), Puller::new());
    let (mock, layer) = (Mock::serving(Store::of(&sample)).await, big_layer(&sample));
    let (one, other) = tokio::join!(puller.pull(&mock), puller.pull(&mock));
    assert_is_sample(&one.unwrap());
    assert_is_sample(&other.unwrap());
    assert_eq!(mock.requests(&layer).len(), 1);
    assert_eq!(*puller.stages.lock(), [Stage::Downloading, Stage::Done, Stage::Cached]);

    let blob = puller.dir.path().join(format!("v1/layers/{}/blob", layer.replace(':', "-")));
    fs::write(blob, vec![0; sample.blobs[0].len()]).unwrap();
    assert_is_sample(&puller.pull(&mock).await.unwrap());
    assert_eq!(mock.requests(&layer).len(), 2);
}

#[tokio::test]
async fn naming_a_cached_layers_digest_does_not_yield_it() {
    let (sample, puller) = (sample(), Puller::new());
    let (store, layer) = (Store::of(&sample), big_layer(&sample));
    let mock = Mock::start(move |request| {
        let lacks = request.path.contains("/thief/") && request.path.ends_with(&layer);
        if lacks { Reply::new(404, "") } else { store.reply(request) }
    })
    .await;
    puller.pull_as("owner", &mock, "private").await.unwrap();
    for tenant in ["other", "owner"] {
        refused!(puller.pull_as(tenant, &mock, "thief").await, NotFound, "layer 1 of 2");
    }
    // Even from the same repository, another tenant downloads for itself. One copy is kept.
    assert_is_sample(&puller.pull_as("other", &mock, "private").await.unwrap());
    assert!(!puller.stages.lock().contains(&Stage::Cached));
    assert_eq!(puller.count("layers"), 2);
}

#[tokio::test]
async fn pruning_drops_the_least_recently_used_and_spares_layers_in_use() {
    let (sample, puller) = (sample(), Puller::new());
    let mock = Mock::serving(Store::of(&sample)).await;
    let layers = puller.pull(&mock).await.unwrap();
    let (big, small) = (sample.blobs[0].len() as u64, sample.blobs[1].len() as u64);
    let blob = format!("v1/layers/{}/blob", big_layer(&sample).replace(':', "-"));
    File::open(puller.dir.path().join(blob)).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    assert_eq!(puller.cache.prune(big + small).unwrap(), big + small);
    assert_eq!(puller.cache.prune(big).unwrap(), small);
    assert_eq!((puller.cache.prune(0).unwrap(), puller.count("layers")), (0, 0));
    assert_is_sample(&layers);

    fs::write(puller.dir.path().join("v1/partial/left-by-a-crash"), "x").unwrap();
    LayerCache::open(puller.dir.path()).unwrap();
    assert_eq!(puller.count("partial"), 0);
}
