//! What layers do to one another, and what the image keeps of them.

use std::fs;
use std::os::unix::fs::MetadataExt;

use blastwall_oci::{Digest, Limits, read_file};
use tar::{EntryType, Header};

use crate::fixture::{MTIME, Tar, build, build_with, contains, contents, noise, refused};

#[test]
fn whiteouts_hide_only_lower_layers_wherever_they_stand() {
    let lower =
        Tar::new().file("gone", "1").file("again", "1").file("d/old", "1").file("d/sub/old", "1");
    let upper = Tar::new().file("d/sub/new", "2").file("again", "2").file("d/.wh..wh..opq", "");
    let upper = upper.file(".wh.again", "").file("./.wh.gone", "").file("absent/.wh.x", "");
    let image = build(&[lower.bytes(), upper.bytes()]).unwrap();
    assert_eq!(image.listing(), ["again=2", "d/", "d/sub/", "d/sub/new=2"]);
    assert_eq!(image.merged.entries, 4);
}

#[test]
fn an_opaque_directory_in_place_of_a_link_spares_the_links_target() {
    let lower = Tar::new().file("etc/passwd", "1").symlink("conf", "etc");
    let upper = Tar::new().file("conf/.wh..wh..opq", "").dir("conf/");
    let image = build(&[lower.bytes(), upper.bytes()]).unwrap();
    assert_eq!(image.listing(), ["conf/", "etc/", "etc/passwd=1"]);
}

#[test]
fn a_deleted_or_replaced_file_leaves_no_trace_in_the_image() {
    let secret = "hunter2-".repeat(1000);
    let lower =
        Tar::new().file("deleted", &secret).file("replaced", &secret).file("kept", "1").bytes();
    let upper = Tar::new().file(".wh.deleted", "").file("replaced", "2").bytes();
    let parent = build(std::slice::from_ref(&lower)).unwrap();
    assert!(contains(&fs::read(&parent.path).unwrap(), b"hunter2"));
    let stacked = build_with(Some(&parent.path), std::slice::from_ref(&upper), &Limits::default());
    for image in [stacked.unwrap(), build(&[lower, upper]).unwrap()] {
        let bytes = fs::read(&image.path).unwrap();
        assert!(!contains(&bytes, b"hunter2") && !contains(&bytes, b"deleted"));
        assert_eq!((bytes.len(), image.merged.size), (4096, 4096));
        assert_eq!(image.merged.sha256, Digest::sha256(&bytes).hex());
    }
}

#[test]
fn hard_links_share_an_inode_and_outlive_their_target() {
    let lower = Tar::new().file("a", "old").hard_link("b", "./a").file("from", "moved");
    let upper = Tar::new()
        .hard_link("c", "a")
        .file("a", "new")
        .file(".wh.from", "")
        .hard_link("to", "from");
    let image = build(&[lower.bytes(), upper.bytes()]).unwrap();
    assert_eq!(image.listing(), ["a=new", "b=old", "c=old", "to=moved"]);
    let nid = |path| {
        image.stat(path).split_once("NID: ").unwrap().1.split(' ').next().unwrap().to_owned()
    };
    assert_eq!(nid("/b"), nid("/c"));
    assert!(image.stat("/b").contains("Links: 2 ") && image.stat("/a").contains("Links: 1 "));
}

#[test]
fn parents_that_are_links_resolve_inside_the_image() {
    let lower =
        Tar::new().dir("usr/lib").symlink("lib", "/usr/lib").symlink("usr/up", "../var/new");
    let lower = lower.file("usr/lib/old", "1").symlink("far", "../../usr");
    let upper = Tar::new().file("lib/a", "2").file("/usr/up/b", "2").file("lib/.wh.old", "");
    let image = build(&[lower.bytes(), upper.bytes()]).unwrap();
    let files: Vec<_> = image.listing().into_iter().filter(|line| line.contains('=')).collect();
    assert_eq!(files, ["usr/lib/a=2", "var/new/b=2"]);
    assert_eq!(image.read("/far/../lib/a").unwrap(), b"2");
    assert_eq!((image.read("/lib"), image.read("/lib/old")), (None, None));
    refused!(read_file(&image.path, "/lib/a", 0), TooLarge, "/lib/a");
}

#[test]
fn owners_modes_and_times_are_kept() {
    let lower = Tar::new()
        .entry(EntryType::Directory, "./", b"", |header| header.set_mode(0o700))
        .entry(EntryType::Directory, "tmp", b"", |header| header.set_mode(0o1777))
        .entry(EntryType::Regular, "su", b"x", |header| {
            header.set_mode(0o4755);
            header.set_uid(4_000_000_000);
            header.set_gid(2345);
        })
        .pax("mtime", b"1234567890.5")
        .file("dated", "");
    let image = build(&[lower.bytes(), Tar::new().file("tmp/x", "").bytes()]).unwrap();
    // Some releases of `dump.erofs` print the uid as a signed number.
    let su = image.stat("/su").replace("-294967296", "4000000000");
    assert!(su.contains("Uid: 4000000000 Gid: 2345 "), "{su}");
    assert!(image.stat("/").contains("0755/") && image.stat("/").contains("Links: 3 "));
    let root = image.extract();
    assert_eq!(fs::metadata(root.join("su")).unwrap().mtime(), MTIME as i64);
    let dated = fs::metadata(root.join("dated")).unwrap();
    assert_eq!((dated.mtime(), dated.mtime_nsec()), (1_234_567_890, 500_000_000));
    // Extraction may drop special bits, so they are read from the inodes themselves.
    let bytes = fs::read(&image.path).unwrap();
    assert_eq!(inode(&bytes, &image.stat("/su"))[4..6], 0o104_755_u16.to_le_bytes());
    assert_eq!(inode(&bytes, &image.stat("/tmp"))[4..6], 0o41_777_u16.to_le_bytes());
}

fn inode<'a>(image: &'a [u8], stat: &str) -> &'a [u8] {
    let nid = stat.split_once("NID: ").unwrap().1.split(' ').next().unwrap();
    &image[32 * nid.parse::<usize>().unwrap()..]
}

#[test]
fn devices_and_attributes_are_kept_but_cannot_steer_the_overlay() {
    let number = |major, minor| {
        move |header: &mut Header| {
            header.set_device_major(major).unwrap();
            header.set_device_minor(minor).unwrap();
        }
    };
    let layer = Tar::new()
        .entry(EntryType::Char, "tty", b"", number(136, 0x1234))
        .entry(EntryType::Char, "whiteout", b"", number(0, 0))
        .entry(EntryType::Fifo, "pipe", b"", |_| {})
        .records(&[
            ("SCHILY.xattr.trusted.overlay.opaque", b"y"),
            ("SCHILY.xattr.security.capability", b"\x01\n\0\x02"),
            ("SCHILY.xattr.user.big", &noise(9000)),
        ])
        .file("ping", "pong");
    let image = build(&[layer.bytes()]).unwrap();
    image.check();
    let bytes = fs::read(&image.path).unwrap();
    assert_eq!(inode(&bytes, &image.stat("/tty"))[16..20], 0x0120_8834_u32.to_le_bytes());
    assert_eq!(inode(&bytes, &image.stat("/pipe"))[4..6], 0o10_755_u16.to_le_bytes());
    assert!(
        contains(&bytes, b"\x0a\x06\x04\0capability\x01\n\0\x02") && contains(&bytes, &noise(9000))
    );
    assert!(!contains(&bytes, b"overlay") && !contains(&bytes, b"whiteout"));
    assert_eq!(image.read("ping").unwrap(), b"pong");
    let copy = build_with(Some(&image.path), &[], &Limits::default()).unwrap();
    assert_eq!(copy.merged, image.merged);
}

#[test]
fn files_of_every_size_and_directories_of_many_blocks_are_whole() {
    let sizes = [0, 1, 4031, 4032, 4033, 4095, 4096, 4097, 8192, 300_001];
    let mut files: Vec<_> =
        sizes.map(|size| (format!("size-{size}").into_bytes(), noise(size))).into();
    files.extend((1..=255).map(|length| (vec![b'n'; length], noise(length))));
    files.extend(
        [&b"\xff\xfe"[..], b"!", b"-", b".a", b"line\nbreak"].map(|name| (name.into(), noise(3))),
    );
    let layer = files.iter().fold(Tar::new(), |tar, (name, data)| tar.file(name, data));
    let image = build(&[layer.bytes()]).unwrap();
    let expected = files.into_iter().map(|(name, data)| (name, [b"=", &data[..]].concat()));
    assert!(contents(&image.extract()) == expected.collect());
    // A look-up by name, which relies on the order of entries.
    assert!(image.stat("/!").contains("Size: 3 "));
}

#[test]
fn nothing_at_all_is_an_empty_root() {
    for tars in [vec![], vec![vec![]], vec![Tar::new().bytes()]] {
        assert_eq!(build(&tars).unwrap().listing(), [""; 0]);
    }
}
