use std::time::Duration;

use blastwall_oci::{Digest, Limits, Stage};
use serde_json::{Value, json};

use super::{Puller, assert_is_sample, big_layer, sample};
use crate::fixture::{ARCHITECTURE, Sample, Tar, build_layers, descriptor, refused};
use crate::mock::{Mock, Reply, Request, Store};

#[tokio::test]
async fn an_index_yields_this_hosts_image_or_lists_its_platforms() {
    let (sample, puller) = (sample(), Puller::new());
    let on = |mut entry: Value, os: &str, architecture: &str, variant: Option<&str>| {
        entry["platform"] = json!({"os": os, "architecture": architecture, "variant": variant});
        entry
    };
    let other = || descriptor("", b"other");
    let mut entries =
        vec![on(other(), "unknown", "unknown", None), on(other(), "linux", "arm", Some("v7"))];
    entries.push(on(other(), "windows", "amd64", None));
    let foreign = json!({"manifests": entries}).to_string();
    entries.push(on(other(), "linux", ARCHITECTURE, Some("v9")));
    entries.push(on(sample.descriptor(), "linux", ARCHITECTURE, None));
    let index = json!({"manifests": entries}).to_string();
    let mock =
        Mock::serving(Store::of(&sample).with("latest", &*index).with("foreign", foreign)).await;

    let remote = puller.resolve(&mock, "app").await.unwrap();
    assert_eq!(remote.image().digest, Digest::sha256(index.as_bytes()));
    assert_eq!(remote.image().manifest_digest, Digest::sha256(&sample.manifest_bytes()));
    assert_eq!(remote.image().config_digest, Digest::sha256(&sample.config));
    assert_is_sample(&puller.pull(&mock).await.unwrap());
    refused!(
        puller.resolve(&mock, "app:foreign").await,
        BadImage,
        "offers linux/arm/v7, windows/amd64"
    );
    refused!(puller.resolve(&mock, "app:absent").await, NotFound, "app:absent", "unknown\\u{1b}");
}

#[tokio::test]
async fn every_part_is_checked_against_its_digest() {
    let (sample, puller) = (sample(), Puller::new());
    let pinned = Digest::sha256(&sample.manifest_bytes());
    for (digest, bytes, part) in [
        (pinned.to_string(), b"{}".to_vec(), "manifest"),
        (Digest::sha256(&sample.config).to_string(), b"{}".to_vec(), "configuration"),
        (big_layer(&sample), vec![0; sample.blobs[0].len()], "layer 1 of 2 has the wrong digest"),
        (big_layer(&sample), vec![0; 60_000], "found 60000"),
    ] {
        let mock = Mock::serving(Store::of(&sample).with(digest, bytes)).await;
        refused!(
            puller.pull_as("tenant", &mock, &format!("app@{pinned}")).await,
            WrongDigest,
            part
        );
    }
    let cached = format!("v1/layers/{}", big_layer(&sample).replace(':', "-"));
    assert!(!puller.dir.path().join(cached).exists());

    let (store, wrong) = (Store::of(&sample), Digest::sha256(b"").to_string());
    let mock =
        Mock::start(move |request| store.reply(request).header("docker-content-digest", &wrong))
            .await;
    refused!(puller.pull(&mock).await, WrongDigest, "manifest");

    let lying = Sample::with_config(&[Tar::new().bytes()], |config| {
        config["rootfs"]["diff_ids"][0] = json!(Digest::sha256(b"other"));
    });
    let layers = puller.pull(&Mock::serving(Store::of(&lying)).await).await.unwrap();
    refused!(build_layers(None, &layers, &Limits::default()), WrongDigest, "diff_id");
}

#[tokio::test]
async fn a_layer_may_be_named_by_sha512() {
    let mut sample = sample();
    let digest = ring::digest::digest(&ring::digest::SHA512, &sample.blobs[0]);
    let digest = format!("sha512:{}", hex::encode(digest));
    sample.manifest["layers"][0]["digest"] = json!(digest);
    let mock = Mock::serving(Store::of(&sample).with(digest, &sample.blobs[0][..])).await;
    assert_is_sample(&Puller::new().pull(&mock).await.unwrap());
}

#[tokio::test]
async fn what_cannot_be_used_is_refused_before_any_layer_is_fetched() {
    let (sample, mut puller) = (sample(), Puller::new());
    let mut foreign = sample.manifest.clone();
    foreign["layers"][0]["mediaType"] =
        json!("application/vnd.docker.image.rootfs.foreign.diff.tar.gzip");
    let store =
        Store::of(&sample).with("foreign", foreign.to_string()).with("huge", vec![b' '; 5 << 20]);
    let mock = Mock::serving(store.with("old", r#"{"schemaVersion": 1, "fsLayers": []}"#)).await;
    refused!(puller.resolve(&mock, "app:foreign").await, BadImage, "foreign layer");
    refused!(puller.resolve(&mock, "app:old").await, BadImage, "schema 1");
    refused!(puller.resolve(&mock, "app:huge").await, TooLarge, "4194304 bytes");
    puller.limits.download_bytes = 1000;
    refused!(puller.pull(&mock).await, TooLarge, "1000 bytes");
    assert!(mock.requests("blobs").is_empty());
}

#[tokio::test]
async fn an_interrupted_download_is_resumed_with_or_without_ranges() {
    for honours_ranges in [true, false] {
        let (sample, puller) = (sample(), Puller::new());
        let (store, layer, mut cuts) = (Store::of(&sample), big_layer(&sample), vec![20_000]);
        let mock = Mock::start(move |request| {
            let range_start = request.range_start.filter(|_| honours_ranges);
            let cut_at = if request.path.ends_with(&layer) { cuts.pop() } else { None };
            Reply { cut_at, ..store.reply(&Request { range_start, ..request.clone() }) }
        })
        .await;
        assert_is_sample(&puller.pull(&mock).await.unwrap());
        let starts: Vec<_> =
            mock.requests(&big_layer(&sample)).iter().map(|it| it.range_start).collect();
        assert_eq!(starts, [None, Some(20_000)]);
        assert!(puller.stages.lock().contains(&Stage::Retrying));
    }
}

#[tokio::test]
async fn a_registry_that_keeps_failing_is_given_up() {
    let (sample, mut puller) = (sample(), Puller::new());
    let (store, layer) = (Store::of(&sample), big_layer(&sample));
    let mock = Mock::start(move |request| Reply {
        cut_at: request.path.ends_with(&layer).then_some(0),
        ..store.reply(request)
    })
    .await;
    refused!(puller.pull(&mock).await, Interrupted, "interrupted");
    assert_eq!((mock.requests(&big_layer(&sample)).len(), puller.count("partial")), (4, 0));

    puller.access.silence = Duration::from_millis(50);
    let mute =
        Mock::start(|_| Reply { cut_at: Some(0), linger: true, ..Reply::new(200, "{}") }).await;
    refused!(puller.pull(&mute).await, Interrupted, "silent");
}
