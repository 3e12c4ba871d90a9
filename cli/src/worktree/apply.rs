//! `--apply`: asks about sensitive changes, merges, and writes.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, bail};

use super::change::Change;
use super::merge::{Merged, merge};
use super::sent::Sent;
use super::{sensitive, write};
use crate::console::{escape, note};
use crate::held::Prompt;

const MAX_LISTED: usize = 50;

pub async fn apply(sent: &Sent, changes: Vec<Change>, accept_sensitive: bool) -> Result<()> {
    // Before the merge, which would be stale by the time of the answer.
    let sensitive =
        if accept_sensitive { BTreeMap::new() } else { sensitive::find(sent, &changes).await? };
    if !sensitive.is_empty() {
        confirm(&sensitive).await?;
    }
    let Merged { changes, conflicts } = merge(sent, changes).await?;
    if !conflicts.is_empty() {
        let lines = list(conflicts.iter().map(|(path, why)| (&**path, *why)));
        lines.iter().for_each(|line| note("conflict", line));
        bail!("they conflict with what is in {} now", sent.source.display());
    }
    write::write(&sent.source, &changes)
}

pub fn mention(sensitive: &BTreeMap<&Path, &str>) {
    let lines = list(sensitive.iter().map(|(path, why)| (*path, *why)));
    lines.iter().for_each(|line| note("sensitive", line));
}

async fn confirm(sensitive: &BTreeMap<&Path, &str>) -> Result<()> {
    if sensitive.len() > MAX_LISTED {
        mention(sensitive);
        bail!("more sensitive files than can be shown need --accept-sensitive");
    }
    let Some(prompt) = Prompt::open() else {
        mention(sensitive);
        bail!("sensitive files need a confirmation on a terminal, or --accept-sensitive");
    };
    let mut text =
        "The sandbox changed files that can take effect before you read them:\n".to_owned();
    for line in list(sensitive.iter().map(|(path, why)| (*path, *why))) {
        text += &format!("  {}\n", escape(&line));
    }
    if !prompt.confirm(&text, "Apply all the changes? [y/n] ").await {
        bail!("the sensitive files were not confirmed");
    }
    Ok(())
}

fn list<'a>(items: impl ExactSizeIterator<Item = (&'a Path, &'a str)>) -> Vec<String> {
    let more = items.len().saturating_sub(MAX_LISTED);
    let lines = items.take(MAX_LISTED).map(|(path, why)| format!("{}: {why}", path.display()));
    lines.chain((more > 0).then(|| format!("and {more} more"))).collect()
}
