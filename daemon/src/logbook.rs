//! The log of a build or a run: a file of JSON lines, which any number of readers can follow.

use std::fs::File;
use std::io::{self, BufRead, Write};
use std::path::PathBuf;

use futures::Stream;
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::sync::watch;

/// Dropping it ends its followers, once they have read everything.
pub struct Logbook {
    path: PathBuf,
    file: Mutex<File>,
    /// The length of the whole lines.
    length: watch::Sender<u64>,
}

impl Logbook {
    /// Goes on with the file if it exists, less a line that a crash cut short.
    pub fn open(path: PathBuf) -> io::Result<Self> {
        let file = File::options().read(true).append(true).create(true).open(&path)?;
        let (mut lines, mut line, mut length) = (io::BufReader::new(&file), Vec::new(), 0);
        while lines.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
            length += line.len() as u64;
            line.clear();
        }
        file.set_len(length)?;
        Ok(Self { path, file: Mutex::new(file), length: watch::Sender::new(length) })
    }

    pub fn bytes(&self) -> u64 {
        *self.length.borrow()
    }

    /// Writes all of the entry or none of it.
    pub fn append(&self, entry: &impl Serialize) -> io::Result<()> {
        let mut line = serde_json::to_vec(entry)?;
        line.push(b'\n');
        let mut file = self.file.lock();
        file.write_all(&line).inspect_err(|_| drop(file.set_len(self.bytes())))?;
        self.length.send_modify(|length| *length += line.len() as u64);
        Ok(())
    }

    /// The entries after the first `skip`, and then each new one.
    pub fn follow<T: DeserializeOwned>(
        &self,
        skip: u64,
    ) -> impl Stream<Item = io::Result<T>> + use<T> {
        entries(self.path.clone(), skip, self.length.subscribe())
    }

    /// The entries after the first `skip`, as the file is now.
    pub fn read<T: DeserializeOwned>(
        path: PathBuf,
        skip: u64,
    ) -> impl Stream<Item = io::Result<T>> {
        let length = path.metadata().map_or(0, |file| file.len());
        entries(path, skip, watch::channel(length).1)
    }
}

fn entries<T: DeserializeOwned>(
    path: PathBuf,
    skip: u64,
    length: watch::Receiver<u64>,
) -> impl Stream<Item = io::Result<T>> {
    let start = Cursor { path, file: None, position: 0, skip, length };
    futures::stream::try_unfold(start, async |mut cursor| {
        let Some(line) = cursor.next_line().await? else { return Ok(None) };
        Ok(Some((serde_json::from_slice(&line)?, cursor)))
    })
}

struct Cursor {
    path: PathBuf,
    file: Option<BufReader<tokio::io::Take<tokio::fs::File>>>,
    position: u64,
    skip: u64,
    length: watch::Receiver<u64>,
}

impl Cursor {
    async fn next_line(&mut self) -> io::Result<Option<Vec<u8>>> {
        loop {
            let position = self.position;
            let Ok(length) = self.length.wait_for(|length| *length > position).await.map(|it| *it)
            else {
                return Ok(None);
            };
            let file = match &mut self.file {
                Some(file) => file,
                none => {
                    let file = tokio::fs::File::open(&self.path).await?;
                    none.insert(BufReader::new(tokio::io::AsyncReadExt::take(file, 0)))
                }
            };
            // Never past the whole lines, since a failed write is taken back.
            let unread = length - position - file.buffer().len() as u64;
            file.get_mut().set_limit(unread);
            let mut line = Vec::new();
            self.position += file.read_until(b'\n', &mut line).await? as u64;
            match (line.ends_with(b"\n"), self.skip.checked_sub(1)) {
                (false, _) => return Ok(None),
                (true, None) => return Ok(Some(line)),
                (true, Some(left)) => self.skip = left,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::TryStreamExt;

    use super::*;

    #[tokio::test]
    async fn a_follower_gets_every_later_entry_and_a_torn_line_is_dropped() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("log");
        std::fs::write(&path, "1\n2\n3").unwrap();
        let book = Logbook::open(path.clone()).unwrap();
        let followed = tokio::spawn(book.follow::<u32>(1).try_collect::<Vec<_>>());
        for entry in 4..7 {
            book.append(&entry).unwrap();
            tokio::task::yield_now().await;
        }
        drop(book);
        assert_eq!(followed.await.unwrap().unwrap(), [2, 4, 5, 6]);
        let read: Vec<u32> = Logbook::read::<u32>(path, 3).try_collect().await.unwrap();
        assert_eq!(read, [5, 6]);
    }
}
