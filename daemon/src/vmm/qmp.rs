//! QEMU's control protocol: one JSON object a line.

use anyhow::{Context, bail};
use futures::StreamExt;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio_util::codec::{FramedRead, LinesCodec};

use super::SAVE_PATIENCE;
use crate::id::Id;

pub struct Qmp(FramedRead<UnixStream, LinesCodec>);

impl Qmp {
    pub async fn over(stream: UnixStream) -> anyhow::Result<Self> {
        let mut this = Self(FramedRead::new(stream, LinesCodec::new_with_max_length(64 * 1024)));
        this.execute("qmp_capabilities", json!({})).await?;
        Ok(this)
    }

    pub async fn execute(&mut self, command: &str, arguments: Value) -> anyhow::Result<()> {
        // The id tells this answer from the greeting, events, and answers to an earlier daemon.
        let id = Id::generate().to_string();
        let request = json!({"execute": command, "arguments": arguments, "id": id});
        let exchange = async {
            self.0.get_mut().write_all(format!("{request}\n").as_bytes()).await?;
            while let Some(line) = self.0.next().await {
                let answer: Value = serde_json::from_str(&line?).unwrap_or_default();
                match answer["error"]["desc"].as_str() {
                    _ if answer["id"] != id => {}
                    Some(problem) => bail!("{problem}"),
                    None => return Ok(()),
                }
            }
            bail!("it closed the connection")
        };
        // Stopping a guest flushes its disk, which can take as long as a save.
        let patience = if command == "stop" { SAVE_PATIENCE } else { super::PATIENCE };
        let answer = tokio::time::timeout(patience, exchange).await;
        answer
            .unwrap_or_else(|late| Err(late.into()))
            .with_context(|| format!("QEMU failed `{command}`"))
    }
}
