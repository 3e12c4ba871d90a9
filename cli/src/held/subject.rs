//! Puts what a policy judges into words. The guest chose much of it, so it is escaped on output.

use blastwall_protocol::rest::{Approval, HttpRequest, Subject};

use crate::console::shell_quote;

pub fn endpoint(host: &str, port: Option<u16>) -> String {
    match port {
        Some(port) if host.contains(':') => format!("[{host}]:{port}"),
        Some(port) => format!("{host}:{port}"),
        None => host.to_owned(),
    }
}

/// What the body asks for comes before the path, which could be long enough to push it from view.
pub fn request(HttpRequest { host, port, method, path, acts }: &HttpRequest) -> String {
    let acts: Vec<_> = acts.iter().map(ToString::to_string).collect();
    let acts = if acts.is_empty() { String::new() } else { format!(" ({})", acts.join(", ")) };
    format!("{method}{acts} {}{path}", endpoint(host, Some(*port)))
}

pub fn command(line: Option<&str>, argv: Option<&[String]>) -> String {
    let words = argv.unwrap_or_default().iter().map(|word| shell_quote(word));
    line.map_or_else(|| words.collect::<Vec<_>>().join(" "), str::to_owned)
}

pub fn subject(subject: &Subject) -> String {
    match subject {
        Subject::Connection { host, port } => {
            format!("connection to {}", endpoint(host, Some(*port)))
        }
        Subject::Request(held) => format!("request {}", request(held)),
        Subject::Command { command: line, argv, .. } => {
            format!("command {}", command(line.as_deref(), argv.as_deref()))
        }
        Subject::Policy { .. } => "a new policy".to_owned(),
        Subject::Unknown => "something that this client does not know".to_owned(),
    }
}

/// All else that bears on the answer, as names and values.
pub fn details(approval: &Approval) -> Vec<(&'static str, String)> {
    let mut details = vec![("Rule", approval.rule.clone()), ("Reason", approval.reason.clone())];
    details.push(("Excerpt", approval.excerpt.clone()));
    if let Subject::Command { env, cwd, user, stdin, interactive, .. } = &approval.subject {
        let env = env.iter().map(|(name, value)| format!("{name}={}", shell_quote(value)));
        details.extend(env.map(|pair| ("Variable", Some(pair))));
        details.extend([("In", cwd.clone()), ("User", user.clone()), ("Input", stdin.clone())]);
        let open = "stays open, and what it is sent later is not judged";
        details.push(("Input", interactive.then(|| open.into())));
    }
    details.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
}

/// Says so when it leaves something out.
pub fn shorten(text: &str, limit: usize) -> String {
    match text.char_indices().nth(limit) {
        Some((end, _)) => {
            format!("{}… ({} more characters)", &text[..end], text[end..].chars().count())
        }
        None => text.to_owned(),
    }
}
