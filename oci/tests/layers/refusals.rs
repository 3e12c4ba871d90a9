//! Layers that are hostile, too large or damaged.

use std::fs;
use std::sync::atomic::AtomicBool;

use blastwall_oci::{Error, Layer, Limits, merge};
use proptest::prelude::*;
use proptest::sample::Index;
use tar::EntryType;

use crate::fixture::{Tar, as_file, build, build_with, gzip, noise, refused};

#[test]
fn a_path_that_leaves_the_root_is_refused_by_name() {
    for (layer, name) in [
        (Tar::new().file("../escape", ""), "`../escape`"),
        (Tar::new().file("/a/../../escape", ""), "`/a/../../escape`"),
        (Tar::new().file("../.wh.x", ""), "`../.wh.x`"),
        (Tar::new().hard_link("a", "../../etc/passwd"), "`../../etc/passwd`"),
        (Tar::new().symlink("up", "../..").file("up/escape", ""), "`up/escape`"),
    ] {
        refused!(
            build(&[layer.bytes()]),
            BadImage,
            "layer 1 of 1",
            name,
            "outside the image's root"
        );
    }
}

#[test]
fn a_malformed_layer_is_told_its_fault() {
    let whole = Tar::new().file("a", noise(5000)).bytes();
    for (layer, fault) in [
        (
            Tar::new().symlink("a", "b").symlink("b", "a").file("a/x", "").bytes(),
            "40 symbolic links",
        ),
        (Tar::new().hard_link("a", "absent").bytes(), "`absent` is missing"),
        (Tar::new().dir("d").hard_link("d/loop", "d").bytes(), "is a directory"),
        (Tar::new().file("d/.wh...", "").bytes(), "whiteout"),
        (Tar::new().file(".", "").bytes(), "root must be a directory"),
        (Tar::new().pax("path", b"a\0b").file("a", "").bytes(), "NUL"),
        (Tar::new().pax("uid", b"4294967296").file("a", "").bytes(), "32 bits"),
        (whole[..3000].to_vec(), "cut short"),
        (gzip(&whole)[..3000].to_vec(), "cut short"),
        (b"<html>".repeat(100), "not a tar archive"),
        (b"\xfd7zXZ\0....".to_vec(), "xz"),
    ] {
        refused!(build(&[layer]), BadImage, fault);
    }
}

#[test]
fn each_limit_is_named_when_it_is_passed() {
    let limits = Limits { expanded_bytes: 1 << 20, entries: 600, layers: 2, ..Limits::default() };
    let zeros = |size| gzip(&Tar::new().file("zeros", vec![0; size]).bytes());
    let many =
        |count| (0..count).fold(Tar::new(), |tar, n: u32| tar.file(n.to_string(), "")).bytes();
    let deep = |levels| Tar::new().file("d/".repeat(levels) + "f", "").bytes();
    let holes =
        Tar::new().pax("GNU.sparse.size", u64::MAX.to_string().as_bytes()).file("holes", "");
    let long =
        Tar::new().entry(EntryType::GNULongName, "x", b"", |header| header.set_size(1 << 40));
    let heavy = Tar::new().pax("SCHILY.xattr.user.a", &[1; 70_000]).file("a", "");
    for layer in [zeros(1_000_000), many(600), deep(511)] {
        build_with(None, &[layer], &limits).unwrap();
    }
    for (layers, limit) in [
        (vec![zeros(600_000), zeros(600_000)], "1048576 bytes"),
        (vec![gzip(&vec![0; 2 << 20])], "1048576 bytes"),
        (vec![holes.bytes()], "1048576 bytes"),
        (vec![many(601)], "600 entries"),
        (vec![vec![]; 3], "2 layers"),
        (vec![deep(512)], "512 levels"),
        (vec![deep(2048)], "4095 bytes"),
        (vec![Tar::new().file("n".repeat(256), "").bytes()], "255 bytes"),
        (vec![long.bytes()], "long name"),
        (vec![heavy.bytes()], "65535 bytes"),
    ] {
        refused!(build_with(None, &layers, &limits), TooLarge, limit);
    }
}

#[test]
fn a_cancelled_merge_leaves_nothing() {
    let dir = tempfile::tempdir().unwrap();
    let layer = Layer::from_file(as_file(&Tar::new().file("a", "1").bytes())).unwrap();
    let cancel = AtomicBool::new(true);
    let merged = merge(None, &[layer], &dir.path().join("image"), &Limits::default(), &cancel);
    assert!(matches!(merged, Err(Error::Cancelled)));
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 0);
}

fn varied_layer() -> Vec<u8> {
    let sparse: [(&str, &[u8]); 2] =
        [("GNU.sparse.size", b"9000"), ("GNU.sparse.map", b"5,2,8000,1")];
    let tar = Tar::new().dir("d").pax("SCHILY.xattr.user.a", b"b").file("d/f", noise(700));
    let tar = tar.symlink("s", "d").hard_link("s/h", "d/f").file("d/.wh.x", "");
    tar.records(&sparse).file("holes", "abc").bytes()
}

/// Any outcome is right, except a panic, blame on the host, or an image that fails its check.
fn survives(bottom: Option<&[u8]>, layers: &[Vec<u8>]) {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bottom.unwrap_or_default()).unwrap();
    let limits = Limits { expanded_bytes: 1 << 20, ..Limits::default() };
    match build_with(bottom.map(|_| file.path()), layers, &limits) {
        Ok(image) => image.check(),
        Err(error) => {
            assert!(matches!(error, Error::BadImage(_) | Error::TooLarge(_)), "{error:?}")
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn mutated_layers_are_survived(
        edits in prop::collection::vec((any::<Index>(), 0..160_usize, prop_oneof![any::<u8>(), b'0'..b'8']), 1..4),
    ) {
        let mut tar = varied_layer();
        for (block, offset, byte) in edits {
            let start = block.index(tar.len() / 512) * 512;
            let block = &mut tar[start..start + 512];
            block[offset] = byte;
            // With a right checksum, the change gets past the first check.
            if block[257..].starts_with(b"ustar") {
                let mut header = tar::Header::from_byte_slice(block).clone();
                header.set_cksum();
                block.copy_from_slice(header.as_bytes());
            }
        }
        survives(None, &[tar]);
    }

    #[test]
    fn mutated_bottom_images_are_survived(edits in prop::collection::vec((1024..1800_usize, any::<u8>()), 1..4)) {
        let mut image = fs::read(&build(&[varied_layer()]).unwrap().path).unwrap();
        edits.into_iter().for_each(|(offset, byte)| image[offset] = byte);
        survives(Some(&image), &[]);
    }
}
