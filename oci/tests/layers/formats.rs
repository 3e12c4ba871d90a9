//! What other tools write: compressors, GNU tar and `mkfs.erofs`.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, symlink};
use std::process::Command;

use blastwall_oci::Limits;
use tempfile::TempDir;

use crate::fixture::{Tar, build, build_with, contents, gzip, noise, refused, run};

#[test]
fn every_compression_gives_the_same_image() {
    let tar = Tar::new().file("a", noise(200_000)).file("b", "2").bytes();
    let (front, back) = tar.split_at(70_001);
    let zstd = |bytes| zstd::encode_all(bytes, 1).unwrap();
    let skippable = b"\x5a\x2a\x4d\x18\x03\0\0\0abc".to_vec();
    let expected = build(std::slice::from_ref(&tar)).unwrap().merged;
    for stored in [
        gzip(&tar),
        [gzip(front), gzip(back)].concat(),
        [skippable.clone(), zstd(front), zstd(back), skippable].concat(),
        // Neither an end marker nor the last file's padding.
        tar[..tar.len() - 1024 - 511].to_vec(),
    ] {
        assert_eq!(build(&[stored]).unwrap().merged, expected);
    }
}

#[test]
fn a_zstd_frame_cannot_demand_a_huge_window() {
    let frame = |window_log: u8| vec![0x28, 0xb5, 0x2f, 0xfd, 0, (window_log - 10) << 3, 1, 0, 0];
    build(&[frame(20)]).unwrap();
    refused!(build(&[frame(30)]), BadImage, "too much memory");
}

/// A tree with long names, links, and a file with more holes than one header can list.
fn sample_tree() -> TempDir {
    let root = tempfile::tempdir().unwrap();
    let deep = root.path().join("d".repeat(120)).join("e".repeat(200));
    fs::create_dir_all(&deep).unwrap();
    for size in [0, 10, 4096, 10_000] {
        fs::write(deep.join(size.to_string()), noise(size)).unwrap();
    }
    fs::hard_link(deep.join("10"), root.path().join("hard")).unwrap();
    symlink("t".repeat(300), root.path().join("soft")).unwrap();
    let sparse = File::create(root.path().join("sparse")).unwrap();
    for piece in 1..30 {
        sparse.write_all_at(&noise(100 + piece), piece as u64 * 16_384).unwrap();
    }
    sparse.set_len(600_000).unwrap();
    root
}

#[test]
fn gnu_tars_long_names_and_sparse_files_are_read_in_every_format() {
    let root = sample_tree();
    for format in
        ["--format=gnu", "--sparse-version=0.0", "--sparse-version=0.1", "--sparse-version=1.0"]
    {
        let mut tar = Command::new("tar");
        tar.args(["--format=posix", format, "--sparse", "--hole-detection=raw", "-cf", "-", "-C"]);
        let tar = run(tar.arg(root.path()).arg("."));
        assert!(tar.len() < 300_000, "{format} stored the holes");
        assert!(contents(&build(&[tar]).unwrap().extract()) == contents(root.path()), "{format}");
    }
}

#[test]
fn images_from_mkfs_erofs_serve_as_the_bottom() {
    let (root, scratch) = (sample_tree(), tempfile::tempdir().unwrap());
    let mut expected = contents(root.path());
    expected.remove(&b"hard"[..]);
    expected.insert(b"new".into(), b"=1".into());
    for (index, options) in [
        &["-T", "1000"][..],
        &["-E", "force-inode-extended"],
        &["-E", "noinline_data"],
        &["--chunksize=4096"],
        &["--chunksize=8192", "-E", "force-chunk-indexes"],
    ]
    .into_iter()
    .enumerate()
    {
        let bottom = scratch.path().join(index.to_string());
        run(Command::new("mkfs.erofs").args(options).arg(&bottom).arg(root.path()));
        let layer = Tar::new().file("new", "1").file(".wh.hard", "").bytes();
        let image = build_with(Some(&bottom), &[layer], &Limits::default()).unwrap();
        assert!(contents(&image.extract()) == expected, "{options:?}");
    }
    let packed = scratch.path().join("packed");
    run(Command::new("mkfs.erofs").arg("-zlz4").arg(&packed).arg(root.path()));
    refused!(build_with(Some(&packed), &[], &Limits::default()), BadImage, "compression");
}
