//! A root process that reads the configuration file again, and the TLS files that it names.
//!
//! The API process cannot say what is to be read. It sends one byte, which comes back with the
//! answer so that a late answer is not taken for the next one.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};

use super::tls::Pems;
use crate::config::{Config, File};
use crate::sys;

const PATIENCE: Duration = Duration::from_secs(30);
const GONE: &str = "the process that reads the configuration has exited; restart the daemon";

#[derive(Serialize, Deserialize)]
pub struct Reading {
    pub file: File,
    pub pems: Option<Pems>,
}

type Answer = (u8, Result<Reading, String>);

/// Forks the reader, which exits once the returned socket is closed.
pub fn start(path: Option<PathBuf>) -> anyhow::Result<UnixStream> {
    let (ours, mut theirs) = UnixStream::pair()?;
    if sys::fork()?.is_some() {
        ours.set_nonblocking(true)?;
        return Ok(ours);
    }
    drop(ours);
    let mut number = [0];
    while theirs.read_exact(&mut number).is_ok() {
        let answer: Answer = (number[0], read(path.as_deref()).map_err(|e| format!("{e:#}")));
        let line = serde_json::to_string(&answer).unwrap_or_default() + "\n";
        theirs.write_all(line.as_bytes()).ok();
    }
    std::process::exit(0)
}

fn read(path: Option<&Path>) -> anyhow::Result<Reading> {
    if let Some(path) = path {
        // A pipe would now read as empty, which would undo every setting.
        ensure!(path.is_file(), "{} is gone, or is not a regular file", path.display());
    }
    let file = File::read(path)?;
    let pems = file.parse::<Config>()?.tls.as_ref().map(Pems::read).transpose()?;
    Ok(Reading { file, pems })
}

/// The API process's end.
pub struct Reader {
    answers: Lines<BufReader<tokio::net::UnixStream>>,
    asked: u8,
}

impl Reader {
    pub fn new(socket: UnixStream) -> std::io::Result<Self> {
        Ok(Self {
            answers: BufReader::new(tokio::net::UnixStream::from_std(socket)?).lines(),
            asked: 0,
        })
    }

    pub async fn read(&mut self) -> anyhow::Result<Reading> {
        self.asked = self.asked.wrapping_add(1);
        let exchange = async {
            self.answers.get_mut().write_all(&[self.asked]).await.context(GONE)?;
            loop {
                let line = self.answers.next_line().await?.context(GONE)?;
                let (number, reading): Answer = serde_json::from_str(&line)?;
                if number == self.asked {
                    return reading.map_err(anyhow::Error::msg);
                }
            }
        };
        let answer = tokio::time::timeout(PATIENCE, exchange).await;
        answer.context("reading the configuration's files takes too long")?
    }
}
