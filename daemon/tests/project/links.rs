//! Relative links in the manual lead to a file, and to a heading in it.

use crate::{files, in_project, read};

/// The lines outside fenced code.
fn prose(page: &str) -> impl Iterator<Item = &str> {
    page.split("```").step_by(2).flat_map(str::lines)
}

fn anchors(page: &str) -> Vec<String> {
    let anchor = |heading: &str| {
        let text = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        text.chars().filter(|c| c.is_alphanumeric() || "-_".contains(*c)).collect()
    };
    prose(page).filter(|line| line.starts_with('#')).map(anchor).collect()
}

#[test]
fn relative_links_resolve() {
    let mut pages = files(&in_project("docs"), "md");
    pages.push(in_project("README.md"));
    let (mut seen, mut broken) = (0, Vec::new());
    for page in pages {
        let text = read(&page);
        let starts = prose(&text).flat_map(|line| line.split("](").skip(1));
        for link in starts.filter_map(|rest| rest.split(')').next()).filter(|l| !l.contains(':')) {
            seen += 1;
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target =
                if file.is_empty() { page.clone() } else { page.parent().unwrap().join(file) };
            let has_anchor = || anchors(&read(&target)).iter().any(|other| other == anchor);
            if !(target.exists() && (anchor.is_empty() || has_anchor())) {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert!(seen > 0, "no link was found");
    assert!(broken.is_empty(), "broken links: {broken:#?}");
}
