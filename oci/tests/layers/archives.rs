use std::sync::atomic::AtomicBool;

use blastwall_oci::{Digest, Image, ImageConfig, Limits, Result, read_archive};
use serde_json::{Value, json};

use crate::fixture::{ARCHITECTURE, Sample, Tar, as_file, build_layers, descriptor, gzip, refused};

fn open(archive: &[u8], tag: Option<&str>) -> Result<(Image, Vec<String>)> {
    let (scratch, limits) = (tempfile::tempdir().unwrap(), Limits::default());
    let (image, layers) =
        read_archive(as_file(archive), tag, scratch.path(), &limits, &AtomicBool::new(false))?;
    assert_eq!(scratch.path().read_dir().unwrap().count(), 0);
    Ok((image, build_layers(None, &layers, &limits)?.listing()))
}

fn layer(content: &str) -> Vec<u8> {
    Tar::new().file("f", content).bytes()
}

fn with_blob(tar: Tar, bytes: &[u8]) -> Tar {
    tar.file(format!("./blobs/sha256/{}", Digest::sha256(bytes).hex()), bytes)
}

fn with_image(tar: Tar, sample: &Sample) -> Tar {
    let tar = with_blob(with_blob(tar, &sample.config), &sample.manifest_bytes());
    sample.blobs.iter().fold(tar, |tar, blob| with_blob(tar, blob))
}

fn index(entries: &[Value]) -> String {
    json!({"schemaVersion": 2, "manifests": entries}).to_string()
}

fn saved(second_layer: &[u8]) -> Vec<u8> {
    let config = Sample::new(&[layer("1"), layer("2"), layer("1")]).config;
    let name = format!("{}.json", Digest::sha256(&config).hex());
    let layers = ["a/layer.tar", "b/layer.tar", "c/layer.tar"];
    let manifest = json!([{"Config": name, "RepoTags": ["app:1"], "Layers": layers}]);
    let tar = Tar::new().symlink(layers[2], "../a/layer.tar").file(layers[0], layer("1"));
    tar.file(layers[1], second_layer)
        .file(name, config)
        .file("manifest.json", manifest.to_string())
        .bytes()
}

#[test]
fn a_docker_save_archive_is_read_with_its_repeated_layers() {
    let archive = saved(&layer("2"));
    for (archive, tag) in [(gzip(&archive), None), (archive, Some("library/app:1"))] {
        let (image, files) = open(&archive, tag).unwrap();
        assert_eq!(files, ["f=1"]);
        let (env, user) = (vec![("A".into(), "b=c".into())], Some("app".into()));
        assert_eq!(
            image.config,
            ImageConfig { env, user, cmd: vec!["sh".into()], ..ImageConfig::default() }
        );
    }
    refused!(open(&saved(&layer("x")), None), WrongDigest, "diff_id", "layer 2 of 3");
}

#[test]
fn a_layout_with_several_images_needs_a_tag() {
    let (one, two) = (Sample::new(&[layer("1")]), Sample::new(&[layer("2")]));
    let mut native = two.descriptor();
    native["platform"] = json!({"os": "linux", "architecture": ARCHITECTURE});
    let mut absent = descriptor("", b"not in the archive");
    absent["platform"] = json!({"os": "linux", "architecture": "s390x"});
    let nested = index(&[absent, native]);
    let mut entries = [one.descriptor(), descriptor("", nested.as_bytes())];
    let tar = || with_blob(with_image(with_image(Tar::new(), &one), &two), nested.as_bytes());
    refused!(open(&tar().file("index.json", index(&entries)).bytes(), None), BadImage, "several");

    entries[0]["annotations"] = json!({"org.opencontainers.image.ref.name": "one"});
    entries[1]["annotations"] = json!({"io.containerd.image.name": "example.com/app:two"});
    let archive = tar().file("index.json", index(&entries)).bytes();
    assert_eq!(open(&archive, Some("one")).unwrap().1, ["f=1"]);
    assert_eq!(open(&archive, Some("two")).unwrap().1, ["f=2"]);
    refused!(open(&archive, None), BadImage, "several", "one, example.com/app:two");
    refused!(open(&archive, Some("three")), NotFound, "`three`", "one, example.com/app:two");
}

#[test]
fn a_faulty_archive_is_told_its_fault() {
    let layout = |sample: &Sample| {
        with_image(Tar::new(), sample).file("index.json", index(&[sample.descriptor()]))
    };
    let sample = Sample::new(&[layer("1")]);
    let blob = format!("blobs/sha256/{}", Digest::sha256(&sample.blobs[0]).hex());
    let changed = layout(&sample).file(&blob, vec![7; sample.blobs[0].len()]);
    refused!(open(&changed.bytes(), None), WrongDigest, "wrong digest");
    refused!(
        open(&layout(&sample).symlink(&blob, "/etc/passwd").bytes(), None),
        BadImage,
        "lacks the file"
    );
    refused!(open(&layout(&sample).bytes()[..600], None), BadImage, "cut short");
    refused!(open(&layer("1"), None), BadImage, "docker save");
    let windows = Sample::with_config(&[], |config| config["os"] = json!("windows"));
    refused!(open(&layout(&windows).bytes(), None), BadImage, "windows/");
}
