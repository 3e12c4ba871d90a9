//! Sends what a template or a run is made from.

use std::fs::File;
use std::io::Seek;

use anyhow::Result;
use blastwall_protocol::rest::Upload;
use reqwest::Method;
use reqwest::header::CONTENT_LENGTH;
use tokio_util::io::ReaderStream;

use super::{Client, decode};

impl Client {
    /// Sends the whole file. The caller deletes `uploads/ID` once it has been used.
    pub async fn upload(&self, mut file: File) -> Result<Upload> {
        file.rewind()?;
        let length = file.metadata()?.len();
        let bytes = ReaderStream::with_capacity(tokio::fs::File::from_std(file), 256 << 10);
        let request = self.request(Method::POST, "uploads").header(CONTENT_LENGTH, length);
        Ok(decode(self.send(request.body(reqwest::Body::wrap_stream(bytes))).await?).await?)
    }
}
