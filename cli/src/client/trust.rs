//! A private authority for the daemon's certificate, on top of those that the host trusts.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use reqwest::Certificate;

use crate::text_file;

pub fn authorities() -> Result<Vec<Certificate>> {
    let Some(path) = std::env::var_os("BLASTWALL_CA_FILE").filter(|path| !path.is_empty()) else {
        return Ok(Vec::new());
    };
    let path = Path::new(&path);
    let read = || {
        let text = text_file::read(path)?;
        let pem: String = text.lines().flat_map(|line| [line.trim(), "\n"]).collect();
        let found = Certificate::from_pem_bundle(pem.as_bytes()).context("its PEM is damaged")?;
        ensure!(!found.is_empty(), "it holds no certificate as PEM text");
        Ok(found)
    };
    read().with_context(|| format!("cannot use {} (BLASTWALL_CA_FILE)", path.display()))
}
