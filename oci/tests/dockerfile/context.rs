use std::io::{Read, Write};
use std::path::Path;
use std::sync::atomic::AtomicBool;

use blastwall_oci::dockerfile::{Context, Ignore, Member, TarWriter, Times};
use blastwall_oci::{Error, Limits, Result};

static GO_ON: AtomicBool = AtomicBool::new(false);

/// Contents that start with `->` make a link, and with `=>` a hard link.
fn fill(mut tar: TarWriter<Vec<u8>>, files: &[(&str, &[u8])], mtime: u64) -> Vec<u8> {
    for &(name, mut contents) in files {
        let target = Path::new(str::from_utf8(contents).unwrap_or_default().get(2..).unwrap_or(""));
        let member = match contents {
            [b'-', b'>', ..] => Member::Symlink(target),
            [b'=', b'>', ..] => Member::HardLink(target),
            _ => Member::File { size: contents.len() as u64, contents: &mut contents },
        };
        tar.add(name.as_ref(), 0o640, mtime, member).unwrap();
    }
    tar.finish().unwrap()
}

fn tar(files: &[(&str, &[u8])]) -> Vec<u8> {
    fill(TarWriter::new(Vec::new()), files, 1)
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn open(bytes: &[u8]) -> Result<Context> {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).unwrap();
    let mut context = Context::open(file, &GO_ON)?;
    context.apply_ignore_file("Dockerfile", &GO_ON)?;
    Ok(context)
}

fn written(context: &Context, source: &str, times: Times) -> Vec<Vec<u8>> {
    let write = |selection| {
        let mut bytes = Vec::new();
        context.write(&selection, times, &mut bytes).unwrap();
        bytes
    };
    context.select(source, &GO_ON).unwrap().into_iter().map(write).collect()
}

/// Each entry's name, with its contents or its target.
fn copied(context: &Context, source: &str) -> Vec<String> {
    let mut lines = Vec::new();
    for bytes in written(context, source, Times::Kept) {
        for entry in tar::Archive::new(&bytes[..]).entries().unwrap() {
            let mut entry = entry.unwrap();
            let mut line = format!("{} ", entry.path().unwrap().display());
            line += &String::from_utf8_lossy(&entry.link_name_bytes().unwrap_or_default());
            entry.read_to_string(&mut line).unwrap();
            lines.push(line.trim().to_owned());
        }
    }
    lines
}

#[test]
fn a_source_gives_a_file_or_a_directory_s_contents() {
    let long = format!("src/{}", "n".repeat(150));
    let context = open(&tar(&[
        ("./src/a.py", b"A"),
        ("src/b.py", b"=>src/a.py"),
        (&long, b"->./a.py"),
        ("src.txt", b"S"),
        ("{x}.txt", b"X"),
        ("alias", b"->/../src/a.py"),
        ("host", b"->/etc/passwd"),
        ("loop", b"->loop"),
    ]))
    .unwrap();
    let link = format!("{} ./a.py", &long[4..]);
    assert_eq!(copied(&context, "src"), [".", "a.py A", "b.py a.py", &link]);
    assert_eq!(copied(&context, "alias"), ["alias A"]);
    assert_eq!(copied(&context, "s*/?.py"), ["a.py A", "b.py A"]);
    assert_eq!(copied(&context, "{x}*"), ["{x}.txt X"]);
    assert!(copied(&context, "*.py").is_empty());
    for source in ["host", "loop", "none", "src.txt/a"] {
        assert!(matches!(context.select(source, &GO_ON), Err(Error::NotFound(_))), "{source}");
    }
}

#[test]
fn what_is_hashed_depends_on_contents_and_not_on_times() {
    let hashed = |contents: &[u8], mtime| {
        let bytes = fill(TarWriter::new(Vec::new()), &[("a/b", contents)], mtime);
        written(&open(&bytes).unwrap(), "", Times::Zeroed)
    };
    assert_eq!(hashed(b"1", 1), hashed(b"1", 2));
    assert_ne!(hashed(b"1", 1), hashed(b"2", 1));
}

#[test]
fn a_malformed_context_is_refused() {
    let whole = tar(&[("a", &[7; 2000])]);
    for (bytes, cause) in [
        (tar(&[("../a", b"")]), "leads outside"),
        (tar(&[("a", b"->/etc"), ("a/passwd", b"")]), "not a directory"),
        (tar(&[("a/b", b""), ("a", b"")]), "takes the place"),
        (tar(&[("a", b"=>/etc/passwd")]), "hard link to no earlier file"),
        (tar(&[(".dockerignore", b"\n[a")]), "`.dockerignore`: line 2"),
        (tar(&[(".dockerignore", b"\xff\xfea\0")]), "UTF-16"),
        (whole[..1024].to_vec(), "cut short"),
        (gzip(&whole), "compressed"),
        (b"FROM scratch".to_vec(), "not a tar"),
    ] {
        let refusal = open(&bytes).err().unwrap().to_string();
        assert!(refusal.contains(cause), "{cause}: {refusal}");
    }
}

#[test]
fn an_archive_is_known_by_its_contents_and_bounded() {
    let inner = tar(&[("big", &[1; 100_000])]);
    let context = open(&tar(&[
        ("packed", &gzip(&inner)),
        ("text.tar", b"no archive"),
        ("text.gz", &gzip(b"no archive")),
        ("other.xz", b"\xfd7zXZ\0"),
    ]))
    .unwrap();
    let only = |name| context.select(name, &GO_ON).unwrap().remove(0);
    let is_archive = |name| context.is_archive(&only(name), &GO_ON);
    assert_eq!(
        ["packed", "text.tar", "text.gz"].map(|name| is_archive(name).unwrap()),
        [true, false, false]
    );
    assert!(is_archive("other.xz").unwrap_err().to_string().contains("xz compression"));

    let mut bytes = Vec::new();
    context.write_archive(&only("packed"), &Limits::default(), &GO_ON, &mut bytes).unwrap();
    assert!(bytes == inner);
    let tight = Limits { expanded_bytes: 50_000, ..Limits::default() };
    let refusal = context.write_archive(&only("packed"), &tight, &GO_ON, std::io::sink());
    assert!(matches!(refusal, Err(Error::TooLarge(_))));
}

#[test]
fn ignore_patterns_are_dockers() {
    for (rules, excluded, kept) in [
        ("*.md\n!README*.md\nREADME-secret.md", "a.md README-secret.md", "README.md docs/a.md"),
        ("# a\n /b/ \n./c/../d\n.", "b b/x d", "# a c x/b"),
        ("**/*.pyc\n**.log\na/**/z", "x.pyc a/b/x.pyc x.log a/x.log a/z a/b/c/z/1", "a x.py b/z"),
        ("*/tmp?\n[^a-c]\n{a,b}\n\\*", "xx/tmp1/y d {a,b} *", "tmp1 xx/y/tmp1 a b"),
        ("lib\n! lib/keep\nout/**", "lib lib/a out/a", "lib/keep lib/keep/a out"),
        ("\u{feff}a\r\nb\r\n", "a b", "c"),
    ] {
        let ignore = Ignore::parse(rules).unwrap();
        for (paths, expected) in [(excluded, true), (kept, false)] {
            for path in paths.split(' ') {
                assert_eq!(ignore.excludes(path.as_ref()), expected, "{rules:?} on {path}");
            }
        }
    }
    let ignore = Ignore::parse("*\n!README.md\n!src/*/keep").unwrap();
    let may = |directory: &str| ignore.may_except_below(directory.as_ref());
    assert_eq!(["node_modules", "src", "src/a", "src/a/b"].map(may), [false, true, true, false]);
}

#[test]
fn one_ignore_file_applies_unless_the_client_has_applied_one() {
    let mut files: Vec<(&str, &[u8])> =
        vec![(".dockerignore", b"*\n!a/keep"), ("a/keep", b""), ("a/key", b""), ("b", b"")];
    assert_eq!(copied(&open(&tar(&files)).unwrap(), ""), [".", "a", "a/keep"]);
    let filtered = fill(TarWriter::filtered(Vec::new()).unwrap(), &files, 1);
    assert_eq!(copied(&open(&filtered).unwrap(), "a"), [".", "keep", "key"]);
    files.push(("Dockerfile.dockerignore", b"*\n!b"));
    assert_eq!(copied(&open(&tar(&files)).unwrap(), ""), [".", "b"]);
}
