//! `read_file`, `write_file`, `edit_file` and `list_files`.

use std::num::NonZeroUsize;

use blastwall_protocol::rest::{FileInfo, FileType, Page};
use serde::Deserialize;

use super::Context;
use crate::bounded::name;
use crate::limits::{FILE_BYTES, LINE_BYTES, PAGE_BYTES};
use crate::rest::{Failure, Result, encode, gather};
use crate::turn;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Read {
    path: String,
    first_line: Option<NonZeroUsize>,
    lines: Option<NonZeroUsize>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Write {
    path: String,
    content: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Edit {
    path: String,
    old_text: String,
    new_text: String,
    #[serde(default)]
    replace_all: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct List {
    path: Option<String>,
}

impl Read {
    pub async fn perform(self, context: Context<'_>) -> Result<String> {
        let bytes = download(context, &self.path).await?;
        if bytes.contains(&0) {
            return Err(Failure::new("the file is binary; look at it with `run`"));
        }
        let first = self.first_line.map_or(1, NonZeroUsize::get);
        page(&String::from_utf8_lossy(&bytes), first, self.lines.map_or(usize::MAX, Into::into))
    }
}

impl Write {
    pub async fn perform(self, context: Context<'_>) -> Result<String> {
        let _turn = turn::take(context.route("files")).await;
        let done = format!("Wrote {} bytes to {}.", self.content.len(), name(&self.path));
        upload(context, &self.path, self.content).await.map(|()| done)
    }
}

impl Edit {
    pub async fn perform(self, context: Context<'_>) -> Result<String> {
        let _turn = turn::take(context.route("files")).await;
        let text = String::from_utf8(download(context, &self.path).await?)
            .map_err(|_| Failure::new("the file is not UTF-8; change it with `run`"))?;
        let (edited, count) = self.apply(&text)?;
        upload(context, &self.path, edited).await?;
        let places = if count == 1 { "place" } else { "places" };
        Ok(format!("Changed {count} {places} in {}.", name(&self.path)))
    }

    fn apply(&self, text: &str) -> Result<(String, usize)> {
        let (mut old, mut new) = (self.old_text.clone(), self.new_text.clone());
        let Some(initial) = old.chars().next() else {
            return Err(Failure::new("`old_text` is empty; `write_file` writes a whole file"));
        };
        // `read_file` does not show carriage returns, so a model cannot know to send them.
        let is_crlf = text.split_inclusive('\n').next().is_some_and(|line| line.ends_with("\r\n"));
        if is_crlf && !old.contains('\r') && !new.contains('\r') {
            let converted = old.replace('\n', "\r\n");
            if text.contains(&converted) {
                (old, new) = (converted, new.replace('\n', "\r\n"));
            }
        }
        let Some(at) = text.find(&old) else {
            return Err(Failure::new(
                "`old_text` is not in the file; read it again and copy from it",
            ));
        };
        // A second match may overlap the first.
        if !self.replace_all && text[at + initial.len_utf8()..].contains(&old) {
            return Err(Failure::new(
                "`old_text` is in more than one place; include more of the lines around it, or set `replace_all`",
            ));
        }
        let count = text.matches(&old).count();
        if (text.len() - count * old.len()).saturating_add(count.saturating_mul(new.len()))
            > FILE_BYTES
        {
            return Err(too_large("the edited file would be"));
        }
        Ok((text.replace(&old, &new), count))
    }
}

impl List {
    pub async fn perform(self, context: Context<'_>) -> Result<String> {
        let path = self.path.as_deref().filter(|path| !path.is_empty()).unwrap_or(".");
        let route = context.route(&format!("files/list?path={}", encode(path)));
        let Page::<FileInfo> { items, next_cursor } = context.rest.get(&route).await?;
        if items.is_empty() {
            return Ok("[The directory is empty.]".into());
        }
        let (mut text, shown) = fill(items.iter().map(entry));
        if shown < items.len() || next_cursor.is_some() {
            text += &format!("[Only the first {shown} entries. Use `run` to find others.]");
        }
        Ok(text)
    }
}

async fn download(context: Context<'_>, path: &str) -> Result<Vec<u8>> {
    let body = context.rest.open(&context.route(&format!("files?path={}", encode(path)))).await?;
    gather(body, FILE_BYTES).await?.ok_or_else(|| too_large("the file is"))
}

async fn upload(context: Context<'_>, path: &str, text: String) -> Result<()> {
    let route = context.route(&format!("files?path={}", encode(path)));
    context.rest.send("PUT", &route, text.into()).await.map(drop)
}

fn too_large(subject: &str) -> Failure {
    let most = FILE_BYTES >> 20;
    Failure::new(format!("{subject} larger than {most} MiB; use `run`, with sed, grep or tail"))
}

fn page(text: &str, first: usize, most: usize) -> Result<String> {
    let total = text.lines().count();
    if total == 0 {
        return Ok("[The file is empty.]".into());
    }
    if first > total {
        return Err(Failure::new(format!("`first_line` is past the file's {total} lines")));
    }
    let numbered =
        text.lines().zip(1..).skip(first - 1).take(most).map(|(line, number)| {
            match line.split_at(line.floor_char_boundary(LINE_BYTES)) {
                (line, "") => format!("{number}\t{line}"),
                (start, rest) => format!("{number}\t{start}[{} bytes left out]", rest.len()),
            }
        });
    let (mut page, shown) = fill(numbered);
    let next = first + shown;
    if next <= total {
        page += &format!("[The file has {total} lines. Read on with `first_line` {next}.]");
    }
    Ok(page)
}

/// As many lines as fit in a page, and their number.
fn fill(lines: impl Iterator<Item = String>) -> (String, usize) {
    let (mut page, mut count) = (String::new(), 0);
    for line in lines {
        if page.len() + line.len() >= PAGE_BYTES {
            break;
        }
        page.extend([line.as_str(), "\n"]);
        count += 1;
    }
    (page, count)
}

fn entry(file: &FileInfo) -> String {
    let mark = match (&file.link_target, file.kind) {
        (Some(target), _) => format!(" -> {}", name(target)),
        (None, FileType::Directory) => "/".into(),
        (None, _) => String::new(),
    };
    format!("{} {} {}{mark}", file.mode, file.size_bytes, name(&file.name))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn edit(text: &str, old: &str, new: &str, replace_all: bool) -> String {
        let (path, old_text, new_text) = (String::new(), old.into(), new.into());
        let edited = Edit { path, old_text, new_text, replace_all }.apply(text);
        edited.map_or_else(|failure| failure.to_string(), |(text, _)| text)
    }

    #[test]
    fn an_edit_changes_exactly_what_it_names() {
        assert_eq!(edit("é b é", "b", "", false), "é  é");
        assert_eq!(edit("é b é", "é", "éé", true), "éé b éé");
        assert_eq!(edit("a\r\nb\r\n", "a\nb", "a\nc\nb", false), "a\r\nc\r\nb\r\n");
        assert_eq!(edit("a\r\nb\nc\n", "b\nc", "c\nb", false), "a\r\nc\nb\n");
    }

    #[test]
    fn an_edit_that_is_unclear_or_too_large_is_refused() {
        let many = "a".repeat(1 << 16);
        for (text, old, new, all, words) in [
            ("a", "", "b", true, "is empty"),
            ("a", "b", "c", true, "not in the file"),
            ("é b é", "é", "c", false, "more than one"),
            ("aaa", "aa", "c", false, "more than one"),
            (&many, "a", &many, true, "larger than 4 MiB"),
        ] {
            assert!(edit(text, old, new, all).contains(words), "{words}");
        }
    }

    #[test]
    fn pages_join_up() {
        let text = "some words\n".repeat(10_000);
        let first = page(&text, 1, usize::MAX).unwrap();
        let shown = first.lines().count() - 1;
        assert!(first.ends_with(&format!("`first_line` {}.]", shown + 1)));
        assert!(first.len() < PAGE_BYTES + 100);
        assert_eq!(page(&text, 10_000, 5).unwrap(), "10000\tsome words\n");
        assert!(page(&text, 10_001, 5).is_err());
        assert!(page(&"é".repeat(LINE_BYTES), 1, 1).unwrap().ends_with("é[2000 bytes left out]\n"));
    }
}
