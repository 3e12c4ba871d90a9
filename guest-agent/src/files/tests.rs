//! Requests over a real channel, as an unprivileged user, in a temporary directory.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, symlink};
use std::time::Duration;

use blastwall_protocol::guest::{
    self, Change, ChangeKind, Client, Control, EntryKind, Frame, Medium, Request,
};
use futures::FutureExt;
use rustix::fs::{CWD, FileType, Mode, mknodat};
use tempfile::TempDir;
use tokio::net::UnixStream;
use tokio::sync::mpsc;

use super::*;

const PATIENCE: Duration = Duration::from_secs(60);
const WRITE: FileOp = FileOp::write(None);

pub struct Host {
    client: Client,
    accepted: mpsc::Receiver<Channel>,
    directory: TempDir,
    uid: u32,
}

impl Host {
    pub async fn new() -> Self {
        let (plug, transports) = futures::channel::mpsc::unbounded();
        let accepted = guest::serve(Medium::Serial, transports);
        let dial = move || {
            let (ours, theirs) = UnixStream::pair().unwrap();
            plug.unbounded_send(theirs).unwrap();
            async { Ok(ours) }.boxed()
        };
        let client = Client::connect(Medium::Serial, dial, PATIENCE).await.unwrap();
        let directory = tempfile::tempdir_in("/tmp").unwrap();
        tree::set_mode(directory.path(), 0o777).unwrap();
        let uid = if geteuid().is_root() { 54321 } else { geteuid().as_raw() };
        Self { client, accepted, directory, uid }
    }

    /// The host's and the agent's ends of a channel.
    pub async fn pair(&mut self) -> (Channel, Channel) {
        let ours = self.client.open(&Request::Sync).await.unwrap();
        let mut theirs = self.accepted.recv().await.unwrap();
        theirs.recv::<Request>().await.unwrap();
        (ours, theirs)
    }

    fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.directory.path().join(name)
    }

    fn names(&self, directory: &str) -> Vec<std::ffi::OsString> {
        fs::read_dir(self.path(directory))
            .unwrap()
            .map(|entry| entry.unwrap().file_name())
            .collect()
    }

    async fn start(&mut self, path: &str, op: FileOp) -> Channel {
        let (ours, theirs) = self.pair().await;
        let cwd = Some(GuestPath::new(self.directory.path()));
        let rights = super::Rights { user: self.uid.to_string(), unhindered: false, rules: None };
        serve(theirs, rights, cwd, GuestPath::new(path), op).await;
        ours
    }

    async fn call(&mut self, path: &str, op: FileOp) -> Reply {
        message(&mut self.start(path, op).await).await
    }

    async fn upload(&mut self, path: &str, op: FileOp, data: &[u8]) -> Reply {
        let mut channel = self.start(path, op).await;
        // The agent may have refused already, and says why below.
        let _ = channel.send_data(data).await;
        let _ = channel.send(&Control::End).await;
        message(&mut channel).await
    }

    async fn download(&mut self, path: &str, op: FileOp) -> Vec<u8> {
        let mut channel = self.start(path, op).await;
        assert!(matches!(message(&mut channel).await, Reply::Entry(_)));
        read_to_end(&mut channel).await
    }
}

pub async fn message(channel: &mut Channel) -> Reply {
    match tokio::time::timeout(PATIENCE, channel.recv()).await.unwrap().unwrap() {
        Frame::Message(reply) => reply,
        other => panic!("expected a message, got {other:?}"),
    }
}

pub async fn read_to_end(channel: &mut Channel) -> Vec<u8> {
    let mut all = Vec::new();
    loop {
        match channel.recv().await.unwrap() {
            Frame::Data(data) => all.extend_from_slice(&data),
            Frame::Message(Reply::End) => return all,
            other => panic!("expected data, got {other:?}"),
        }
    }
}

#[track_caller]
fn kind(reply: Reply) -> FailureKind {
    match reply {
        Reply::Failed(failure) => failure.kind,
        other => panic!("expected a failure, got {other:?}"),
    }
}

async fn until(condition: impl Fn() -> bool) {
    let poll = async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    };
    tokio::time::timeout(PATIENCE, poll).await.unwrap();
}

#[test]
fn paths_start_in_the_base_or_the_home() {
    let cases = [("~", "/h"), ("~/a", "/h/a"), ("~a", "/b/~a"), ("./a/", "/b/a"), ("/a", "/a")];
    for (given, expected) in cases {
        let path = resolve(Path::new("/h"), Path::new("/b"), &GuestPath::new(given));
        assert_eq!(path.as_os_str(), expected);
    }
}

#[tokio::test]
async fn a_write_makes_parents_follows_links_and_keeps_the_mode() {
    let mut host = Host::new().await;
    assert_eq!(host.upload("a/b", FileOp::write(Some(0o750)), b"").await, Reply::Done);
    symlink("a/b", host.path("link")).unwrap();
    let data: Vec<u8> = (0..300_000u32).flat_map(u32::to_le_bytes).collect();
    assert_eq!(host.upload("link", WRITE, &data).await, Reply::Done);
    assert!(host.download("a/b", FileOp::Read).await == data);
    let metadata = fs::metadata(host.path("a/b")).unwrap();
    assert_eq!((metadata.mode() & 0o7777, metadata.uid()), (0o750, host.uid));
    let Reply::Entry(link) = host.call("link", FileOp::Stat).await else { panic!("no entry") };
    assert_eq!((link.kind, link.link_target), (EntryKind::Symlink, Some(GuestPath::new("a/b"))));
}

#[tokio::test]
async fn an_aborted_write_leaves_only_the_old_file() {
    let mut host = Host::new().await;
    host.upload("file", WRITE, b"old").await;
    let mut channel = host.start("file", WRITE).await;
    channel.send_data(b"new").await.unwrap();
    until(|| host.names("").len() == 2).await;
    drop(channel);
    until(|| host.names("") == ["file"]).await;
    assert_eq!(fs::read(host.path("file")).unwrap(), b"old");
}

#[tokio::test]
async fn the_users_rights_apply_and_only_regular_files_are_read() {
    let mut host = Host::new().await;
    let before = geteuid();
    host.upload("closed", FileOp::write(Some(0)), b"x").await;
    mknodat(CWD, host.path("fifo"), FileType::Fifo, Mode::from(0o666), 0).unwrap();
    assert_eq!(kind(host.call("closed", FileOp::Read).await), FailureKind::PermissionDenied);
    assert_eq!(kind(host.call("closed", WRITE).await), FailureKind::PermissionDenied);
    assert_eq!(kind(host.call("closed/x", WRITE).await), FailureKind::NotDirectory);
    assert_eq!(kind(host.call("new/", WRITE).await), FailureKind::IsDirectory);
    assert_eq!(kind(host.call("fifo", FileOp::Read).await), FailureKind::InvalidInput);
    assert_eq!(kind(host.call(".", FileOp::Read).await), FailureKind::IsDirectory);
    assert_eq!(kind(host.call("none", FileOp::Read).await), FailureKind::NotFound);
    assert!(host.download("/proc/version", FileOp::Read).await.starts_with(b"Linux"));
    assert_eq!(geteuid(), before);
}

#[tokio::test]
async fn directories_are_listed_moved_and_removed() {
    let mut host = Host::new().await;
    for name in ["d/c/deep", "d/a", "d/e", "d/b", "kept"] {
        host.call(name, FileOp::MakeDir { mode: None }).await;
    }
    let after = Some(GuestPath::new("a"));
    let mut page = host.start("d", FileOp::List { after, limit: 2 }).await;
    for name in ["d/b", "d/c"] {
        let Reply::Entry(entry) = message(&mut page).await else { panic!("no entry") };
        assert_eq!(entry.path.as_path(), host.path(name));
    }
    assert_eq!(message(&mut page).await, Reply::End);

    host.upload("kept/file", WRITE, b"x").await;
    host.upload("d/c/file", WRITE, b"moved").await;
    symlink(host.path("kept"), host.path("d/link")).unwrap();
    let elsewhere = tempfile::tempdir_in("/dev/shm").unwrap();
    tree::set_mode(elsewhere.path(), 0o777).unwrap();
    let away = elsewhere.path().join("new/d");
    host.call("d", FileOp::Move { to: GuestPath::new(&away) }).await;
    assert_eq!(fs::read(away.join("c/file")).unwrap(), b"moved");
    assert_eq!(host.names(""), ["kept"]);

    let (away, remove) = (away.to_str().unwrap(), |recursive| FileOp::Remove { recursive });
    assert_eq!(kind(host.call(away, remove(false)).await), FailureKind::NotEmpty);
    assert_eq!(kind(host.call("", remove(true)).await), FailureKind::InvalidInput);
    assert_eq!(host.call(away, remove(true)).await, Reply::Done);
    assert!(!Path::new(away).exists() && host.path("kept/file").exists());
}

#[tokio::test]
async fn a_tree_survives_packing_and_unpacking_twice() {
    let mut host = Host::new().await;
    let odd = Path::new("sealed").join(OsStr::from_bytes(&[0xff; 200]));
    let target = format!("a//./{}", "b".repeat(150));
    let source = host.path("source");
    fs::create_dir_all(source.join("sealed/empty")).unwrap();
    fs::write(source.join(&odd), b"content").unwrap();
    fs::hard_link(source.join(&odd), source.join("twin")).unwrap();
    symlink(&target, source.join("link")).unwrap();
    for name in ["sealed", "twin"] {
        tree::set_mode(&source.join(name), 0o555).unwrap();
        tree::set_mtime(&source.join(name), 1_000_000).unwrap();
    }
    let archive = host.download("source", FileOp::Pack).await;
    for _ in 0..2 {
        assert_eq!(host.upload("copy", FileOp::Unpack, &archive).await, Reply::Done);
    }
    let copy = host.path("copy");
    let stat = |name: &Path| fs::metadata(copy.join(name)).unwrap();
    assert_eq!(fs::read(copy.join(&odd)).unwrap(), b"content");
    assert_eq!(stat(&odd).ino(), stat("twin".as_ref()).ino());
    assert_eq!(fs::read_link(copy.join("link")).unwrap().as_os_str(), &*target);
    assert!(stat("sealed/empty".as_ref()).is_dir());
    for metadata in [stat("sealed".as_ref()), stat(&odd)] {
        assert_eq!((metadata.mode() & 0o7777, metadata.mtime()), (0o555, 1_000_000));
    }
    for root in [source, copy] {
        tree::set_mode(&root.join("sealed"), 0o755).unwrap();
    }
}

#[tokio::test]
async fn a_file_that_changes_size_keeps_the_archive_whole() {
    let mut host = Host::new().await;
    for new_size in [10, 9 << 20] {
        let file = fs::File::create(host.path("file")).unwrap();
        file.set_len(8 << 20).unwrap();
        let mut channel = host.start("file", FileOp::Pack).await;
        message(&mut channel).await;
        let Frame::<Reply>::Data(first) = channel.recv().await.unwrap() else { panic!("no data") };
        file.set_len(new_size).unwrap();
        assert_eq!(first.len() + read_to_end(&mut channel).await.len(), (8 << 20) + 3 * 512);
    }
}

#[tokio::test]
async fn bad_archives_fail_and_leave_no_file() {
    let mut host = Host::new().await;
    host.upload("source/link/file", WRITE, &[7; 5000]).await;
    let archive = host.download("source", FileOp::Pack).await;
    for bad in [&archive[..3000], &[b'x'; 2000]] {
        assert_eq!(kind(host.upload("copy", FileOp::Unpack, bad).await), FailureKind::InvalidInput);
        assert!(host.names("copy/link").is_empty());
    }
    fs::remove_dir(host.path("copy/link")).unwrap();
    symlink("..", host.path("copy/link")).unwrap();
    assert_eq!(
        kind(host.upload("copy", FileOp::Unpack, &archive).await),
        FailureKind::InvalidInput
    );
    assert!(!host.path("file").exists());
}

#[tokio::test]
async fn a_recursive_watch_follows_new_and_moved_directories() {
    async fn expect(channel: &mut Channel, kind: ChangeKind, path: &str) {
        let wanted = Change { kind, path: GuestPath::new(path) };
        loop {
            let Reply::Change(change) = message(channel).await else { panic!("the watch ended") };
            assert!(!change.path.to_string().contains("partial"), "{change:?}");
            if change == wanted {
                return;
            }
        }
    }
    let mut host = Host::new().await;
    host.call("w", FileOp::MakeDir { mode: None }).await;
    let mut watch = host.start("w", FileOp::Watch { recursive: true }).await;
    assert_eq!(message(&mut watch).await, Reply::Done);
    host.upload("w/a/b/early", WRITE, b"x").await;
    expect(&mut watch, ChangeKind::Created, "a/b/early").await;
    fs::rename(host.path("w/a"), host.path("w/z")).unwrap();
    expect(&mut watch, ChangeKind::Created, "z/b/early").await;
    host.upload("w/z/b/late", WRITE, b"x").await;
    expect(&mut watch, ChangeKind::Modified, "z/b/late").await;
    fs::remove_file(host.path("w/z/b/late")).unwrap();
    expect(&mut watch, ChangeKind::Removed, "z/b/late").await;
    fs::rename(host.path("w"), host.path("gone")).unwrap();
    assert_eq!(kind(message(&mut watch).await), FailureKind::NotFound);
}
