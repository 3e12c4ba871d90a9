//! The host's side, against real repositories. `tests/blackbox` covers the guest's.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use super::change::{Change, Kind, Version};
use super::sent::Sent;
use super::{Project, Reach, apply, merge, patch, sensitive, write};

const REPOSITORY: &str = "git init -q -b trunk r; cd r; git config user.name 'A \"B\"'
    git config user.email a@example.com; mkdir sub; seq 9 > a; echo b > sub/b; echo '*.log' > .gitignore
    git add .; git commit -qm one; echo 10 >> a; git commit -qam two";

fn sh(directory: &Path, script: &str) -> String {
    let mut command = Command::new("sh");
    command.env_clear().env("PATH", std::env::var_os("PATH").unwrap());
    let output = command.args(["-ec", script]).current_dir(directory).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}

/// Runs `script` in a new repository, `r`, and copies `directory`.
async fn send(script: &str, directory: &str) -> (TempDir, Sent) {
    let top = tempfile::tempdir().unwrap();
    sh(top.path(), &format!("{REPOSITORY}\n{script}"));
    let sent = Sent::copy(&top.path().join(directory), Reach::All).await.unwrap();
    (top, sent)
}

fn names(sent: &Sent) -> Vec<&str> {
    sent.files.iter().map(|path| path.to_str().unwrap()).collect()
}

fn state(root: &Path) -> BTreeMap<PathBuf, Option<Version>> {
    let (mut found, mut pending) = (BTreeMap::new(), vec![root.to_owned()]);
    while let Some(path) = pending.pop() {
        if path.symlink_metadata().unwrap().is_dir() {
            pending.extend(fs::read_dir(&path).unwrap().map(|entry| entry.unwrap().path()));
        }
        found.insert(path.strip_prefix(root).unwrap().to_owned(), Version::read(&path).unwrap());
    }
    found
}

fn version(kind: Kind, content: impl AsRef<[u8]>) -> Option<Version> {
    Some(Version { kind, content: content.as_ref().to_vec() })
}

fn file(content: impl AsRef<[u8]>) -> Option<Version> {
    version(Kind::File, content)
}

fn change(sent: &Sent, path: impl AsRef<Path>, new: Option<Version>) -> Change {
    let path = path.as_ref().to_owned();
    let old = sent.files.contains(&path).then(|| Version::read(&sent.tree().join(&path)).unwrap());
    Change { path, old: old.flatten(), new }
}

#[tokio::test]
async fn git_sees_the_copy_as_it_sees_the_original() {
    let dirty = "echo x >> a; git add a; echo y >> a; rm sub/b; echo n > new; echo i > i.log";
    let module = "git clone -q . ../m; git -c protocol.file.allow=always submodule -q add ../m m";
    let nested = "git clone -q . n; echo x >> n/a; echo i > n/i.log";
    for (script, directory) in [
        (dirty, "r"),
        ("touch later; git add -N later; git update-index --split-index; git tag -am v v1", "r"),
        ("git checkout -q HEAD~", "r"),
        ("git sparse-checkout set --sparse-index other", "r"),
        ("git clone -q --depth 1 file://$PWD ../c", "c"),
        ("git clone -q --shared . ../c", "c"),
        ("git worktree add -q ../c -b side; echo x >> ../c/a", "c"),
        ("git init -q -b new ../c; touch ../c/x ../c/y; git -C ../c add x", "c"),
        ("git init -q --object-format=sha256 ../c; cp a ../c; git -C ../c add a", "c"),
        (&format!("{module}; echo x >> m/a"), "r"),
        (nested, "r"),
    ] {
        let (_top, sent) = send(script, directory).await;
        let look =
            "git status --porcelain=2 --branch | grep -v 'branch.[ua]'; git fsck --no-dangling
            git log --all --format='%H %an' --; git tag";
        assert_eq!(sh(&sent.tree(), look), sh(&sent.source, look), "{script}");
        if directory == "r" {
            assert_eq!(sh(&sent.tree(), "git config user.name"), "A \"B\"\n");
        }
        assert!(!names(&sent).iter().any(|name| name.ends_with(".log")), "{script}");
    }
}

#[tokio::test]
async fn no_credential_stash_or_ignored_file_is_sent() {
    let script = "git remote add origin https://me:SECRET@example.com/r; echo SECRET > i.log
        echo SECRET > .git/hooks/pre-push; echo SECRET >> a; git stash -qm SECRET
        git commit -q --allow-empty -m SECRET; git reset -q HEAD~
        git clone -q . n; git -C n config http.extraHeader SECRET
        git init -q --bare mirror; git -C mirror config http.extraHeader SECRET
        mkdir ../out; echo SECRET > ../out/b; rm -r sub; ln -s ../out sub
        git config core.excludesFile $PWD/../out/b; ln -sf ../../../out/b .git/info/exclude";
    for directory in ["r", "."] {
        let (_top, sent) = send(script, directory).await;
        let tree = if directory == "r" { sent.tree() } else { sent.tree().join("r") };
        let all = "find . -type f -exec cat {} +; git cat-file --batch-all-objects --batch";
        assert!(!sh(&tree, all).contains("SECRET"), "{directory}");
        assert_eq!(
            sh(&tree, "git log --format=%s; git -C n log -1 --format=%s"),
            "two\none\ntwo\n"
        );
    }
}

#[tokio::test]
async fn a_strangers_repository_runs_nothing_and_is_not_written_to() {
    let top = tempfile::tempdir().unwrap();
    let script = r#"printf '#!/bin/sh\ntouch %s/ran\n' "$PWD" > ../run; chmod +x ../run
        echo '* filter=f diff=f merge=f' > .gitattributes; echo x >> a
        for key in core.fsmonitor core.pager core.sshCommand core.alternateRefsCommand diff.external \
            filter.f.clean filter.f.smudge diff.f.textconv merge.f.driver remote.o.uploadpack
        do git config $key $PWD/../run; done
        for hook in post-index-change reference-transaction; do cp ../run .git/hooks/$hook; done
        git config remote.o.url $PWD; git config remote.o.promisor true
        printf '%040d\n' 1 > .git/refs/heads/missing"#;
    sh(top.path(), &format!("{REPOSITORY}\n{script}"));
    let before = state(top.path());
    let sent = Sent::copy(&top.path().join("r"), Reach::All).await.unwrap();
    let changes = [change(&sent, "a", file("new")), change(&sent, "c", file("new"))];
    assert!(patch::render(&sent, &changes).await.unwrap().starts_with(b"diff --git a/a b/a\n"));
    assert!(sensitive::find(&sent, &changes).await.unwrap().is_empty());
    assert_eq!(state(top.path()), before);
}

#[tokio::test]
async fn a_part_of_a_repository_is_sent_alone() {
    let (_top, sent) = send("touch sub/c sub/i.log", "r/sub").await;
    assert_eq!((names(&sent), sent.tree().join(".git").exists()), (vec!["b", "c"], false));
    let text = patch::render(&sent, &[change(&sent, "b", file("new\n"))]).await.unwrap();
    fs::write(sent.scratch("patch"), text).unwrap();
    let script = format!("git apply {}; cat b", sent.scratch("patch").display());
    assert_eq!(sh(&sent.source, &script), "new\n");

    let (_top, sent) = send("mkdir d.log; touch d.log/i.log", "r/d.log").await;
    assert_eq!(names(&sent), ["i.log"]);
    let text = patch::render(&sent, &[change(&sent, "i.log", file("new\n"))]).await.unwrap();
    assert!(text.starts_with(b"diff --git a/d.log/i.log "));
}

#[tokio::test]
async fn the_patch_and_the_writer_give_the_same_tree() {
    let script = r"printf 'a\r\nb\r\n' > dos; ln -s a link; echo f > f; cp -a . ../copy";
    let (top, sent) = send(script, "r").await;
    let changes = vec![
        change(&sent, "a", version(Kind::Executable, "no newline")),
        change(&sent, "dos", file("a\r\nc\r\n")),
        change(&sent, "f", None),
        change(&sent, "f/now/deep", file("")),
        change(&sent, "link", file(b"\0\xff")),
        change(&sent, "sub", version(Kind::Link, "f/now")),
        change(&sent, "sub/b", None),
        change(&sent, OsStr::from_bytes(b":(top) \"\n\xff*"), file("odd")),
    ];
    fs::write(top.path().join("patch"), patch::render(&sent, &changes).await.unwrap()).unwrap();
    sh(top.path(), "cd copy; git apply ../patch");
    apply::apply(&sent, changes, true).await.unwrap();
    sh(top.path(), "rm -rf r/.git copy/.git");
    assert_eq!(state(&sent.source), state(&top.path().join("copy")));
    assert_eq!(fs::read(sent.source.join("dos")).unwrap(), b"a\r\nc\r\n");
}

#[tokio::test]
async fn the_users_edits_are_merged_or_are_a_conflict() {
    let (_top, sent) = send("", "r").await;
    sh(&sent.source, "sed -i s/^2/two/ a; chmod 600 a; echo mine | tee sub/b > new");
    let theirs =
        || change(&sent, "a", version(Kind::Executable, "1\n2\n3\n4\n5\n6\n7\n8\n9\nten\n"));
    let changes = vec![theirs(), change(&sent, "new", file("x")), change(&sent, "sub/b", None)];
    let conflicts = merge::merge(&sent, changes).await.unwrap().conflicts;
    assert_eq!(conflicts.iter().map(|(path, _)| path).collect::<Vec<_>>(), ["new", "sub/b"]);

    apply::apply(&sent, vec![theirs()], false).await.unwrap();
    assert_eq!(sh(&sent.source, "echo $(cat a)"), "1 two 3 4 5 6 7 8 9 ten\n");
    assert_eq!(sent.source.join("a").metadata().unwrap().mode() & 0o777, 0o700);
}

#[tokio::test]
async fn a_refused_write_leaves_everything_as_it_was() {
    let script = "mkdir ../out empty; touch ../out/victim sub/i.log; ln -s ../out out.log";
    let (top, sent) = send(script, "r").await;
    let before = state(top.path());
    for path in ["../out/x", ".git/hooks/x", ".GIT/x", "out.log/victim", "planted/x", "sub", "a/x"]
    {
        let changes = [
            change(&sent, "a", file("changed")),
            change(&sent, "empty", file("")),
            change(&sent, "made/deep/file", file("")),
            change(&sent, "planted", version(Kind::Link, "../out")),
            change(&sent, "sub/b", None),
            change(&sent, path, file("guest")),
        ];
        let error = write::write(&sent.source, &changes).unwrap_err();
        assert_eq!(error.to_string(), format!("cannot write {path}"));
        assert_eq!(state(top.path()), before, "{path}");
    }
}

#[tokio::test]
async fn sensitive_changes_are_found_by_what_they_do() {
    let script = "git config core.hooksPath tools/hooks; git config include.path ../shared.cfg
        ln -s hop .envrc; ln -s env/real hop
        ln -s ../../check.sh .git/hooks/pre-commit; ln -s /etc away
        touch .gitattributes; mkdir conf; git config -f conf/a include.path b
        git config --add include.path ../conf/a; echo sub/.envrc >> .git/info/exclude
        ln -s ../loaded sub/.envrc";
    let (_top, sent) = send(script, "r").await;
    let link = |target| version(Kind::Link, target);
    for (path, new, expected) in [
        ("sub/.ENVRC", file(""), true),
        (".vscode/tasks.json", file(""), true),
        (".claude", link("sub"), true),
        (".github/workflows/ci.yml", file(""), true),
        (".gitattributes", None, true),
        (".gitattributes", version(Kind::Executable, ""), true),
        ("tools/hooks/pre-push", file(""), true),
        ("tools", link("sub"), true),
        ("shared.cfg", file(""), true),
        ("conf/b", file(""), true),
        ("loaded", file(""), true),
        (".gitignore", file("*.log\n!i.log\n"), true),
        (".gitignore", file(""), true),
        (".gitignore", file("*.log\nbuild\n"), false),
        ("env/real", file(""), true),
        ("hop", link("a"), true),
        ("check.sh", file(""), true),
        ("sub/HEAD", file(""), true),
        ("unseen.log", file(""), true),
        ("l", link("/etc"), true),
        ("sub/l", link("../.."), true),
        ("l", link("sub/x/.."), true),
        ("l", link(".git/config"), true),
        ("l", link("away/passwd"), true),
        ("sub/l", link("../a"), false),
        ("a", file(""), false),
        ("tools/other", file(""), false),
        (".github/README.md", file(""), false),
    ] {
        let changes = [change(&sent, path, new)];
        assert_eq!(
            sensitive::find(&sent, &changes).await.unwrap().len(),
            usize::from(expected),
            "{changes:?}"
        );
    }
}

#[tokio::test]
async fn a_commit_is_packed_as_it_is_stored_with_only_what_leads_to_it() {
    let script = "git tag v1 HEAD~; git switch -qc pr; ln -s ./sub//b link; chmod +x a
        ln -s ../link sub/up; ln -s sub folder; ln -s loop loop; ln -s ../a out; ln -s /a root
        echo 'a export-ignore' > .gitattributes; git add .; git commit -qm three
        git switch -q trunk; git commit -qm private --allow-empty; git tag v2; echo dirty > a";
    let (top, _) = send(script, "r").await;
    let unpacked = async |directory: &str, reach, look: &str| {
        let project = Project::open(&top.path().join(directory)).await.unwrap();
        let mut archive = project.commit("pr").await.unwrap().pack(reach).await.unwrap();
        std::io::Seek::rewind(&mut archive).unwrap();
        let target = tempfile::tempdir().unwrap();
        tar::Archive::new(archive).unpack(&target).unwrap();
        sh(target.path(), look)
    };
    let look = "git fsck; git status --porcelain; git log --all --topo-order --format=%s; git tag; tail -n1 a";
    assert_eq!(unpacked("r", Reach::Tip, look).await, "three\n10\n");
    assert_eq!(unpacked("r", Reach::All, look).await, "three\ntwo\none\nv1\n10\n");
    assert_eq!(unpacked("r/sub", Reach::All, "ls -A").await, "b\nup\n");

    let project = Project::open(&top.path().join("r")).await.unwrap();
    let commit = project.commit("pr").await.unwrap();
    for path in ["./link", "sub/up", "folder/b"] {
        assert_eq!(commit.read(Path::new(path)).await.unwrap().unwrap(), b"b\n", "{path}");
    }
    for path in ["sub", "none", "a/b", "loop", "out", "root"] {
        assert_eq!(commit.read(Path::new(path)).await.unwrap(), None, "{path}");
    }
}
