//! Filesystem rules, on their way to the guest that enforces them.

use blastwall_protocol::guest::{GuestPath, PathRules};
use blastwall_protocol::rest::FilesystemPolicy;

use crate::egress::PolicyError;
use crate::limits;
use crate::snapshot::TemplateInfo;

pub fn check(rules: &FilesystemPolicy) -> Result<(), PolicyError> {
    let writable = rules.writable.as_deref().unwrap_or_default();
    for (list, paths) in [("writable", writable), ("hidden", &rules.hidden)] {
        for (position, path) in paths.iter().enumerate() {
            if let Some(cause) = mistake(position, trim(path)) {
                return Err(PolicyError::at(format!("filesystem.{list}[{position}]"), cause));
            }
        }
    }
    Ok(())
}

/// What a shell would expand is refused: taken as written, it would hide nothing, in silence.
fn mistake(position: usize, path: &str) -> Option<String> {
    let has_variable = path.split('/').any(|name| name.starts_with('$')) || path.contains("${");
    let has_braces =
        path.split_once('{').is_some_and(|(_, rest)| rest.contains(',') && rest.contains('}'));
    Some(if position >= limits::RULE_PATHS {
        format!("a list holds at most {} paths", limits::RULE_PATHS)
    } else if path.is_empty() {
        "the path is empty".into()
    } else if path.len() > limits::PATH_BYTES {
        format!("a path has at most {} bytes", limits::PATH_BYTES)
    } else if path.contains('\0') {
        "the path holds a NUL byte".into()
    } else if has_variable || (path.starts_with('~') && path.split('/').next() != Some("~")) {
        "only `~` by itself is expanded; write `~/.ssh`, or the path in full".into()
    } else if path.contains(['*', '?']) || has_braces {
        "a path takes no `*`, `?` or `{a,b}`; a directory covers all that is in it".into()
    } else {
        return None;
    })
}

fn trim(path: &str) -> &str {
    path.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}')
}

/// `None` when the rules limit nothing.
pub fn for_guest(rules: &FilesystemPolicy, template: &TemplateInfo) -> Option<PathRules> {
    let convert =
        |paths: &Vec<String>| paths.iter().map(|path| GuestPath::new(trim(path))).collect();
    (*rules != FilesystemPolicy::default()).then(|| PathRules {
        writable: rules.writable.as_ref().map(convert),
        hidden: convert(&rules.hidden),
        base: template.cwd.as_ref().map(GuestPath::new),
        base_user: template.user.clone(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_that_would_not_mean_what_it_says_is_refused_by_position() {
        for (path, words) in [
            (" \r", "empty"),
            ("~root/.ssh", "expanded"),
            ("$HOME/x", "expanded"),
            ("*.pem", "`*`"),
            ("/home/$USER", "expanded"),
            (".env.{a,b}", "`{a,b}`"),
        ] {
            let rules =
                FilesystemPolicy { writable: None, hidden: vec!["~/ok".into(), path.into()] };
            let error = check(&rules).unwrap_err().to_string();
            assert!(error.contains("filesystem.hidden[1]") && error.contains(words), "{error}");
        }
    }

    #[test]
    fn an_empty_writable_list_is_a_rule_and_a_missing_one_is_not() {
        let (name, user) = ("base".into(), "user".into());
        let (env, commands) = Default::default();
        let template = TemplateInfo { name, user, cwd: None, env, commands };
        assert_eq!(for_guest(&FilesystemPolicy::default(), &template), None);
        let rules = FilesystemPolicy { writable: Some(vec![]), hidden: vec![" .env\r".into()] };
        let sent = for_guest(&rules, &template).unwrap();
        assert_eq!((sent.writable, sent.hidden), (Some(vec![]), vec![GuestPath::new(".env")]));
    }
}
