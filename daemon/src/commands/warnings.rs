//! What is likely to be a mistake in a policy's command rules, though they compile.

use std::collections::HashSet;
use std::path::{Component, Path, PathBuf};

use blastwall_protocol::rest::{Action, Policy, PolicyWarning};

use super::budget::Budget;
use super::index::Wide;
use super::pattern::{Glob, Pattern, WRITE, tidy};
use super::rules::{Rules, lists};
use super::variables::{self, Effect};
use super::word::Word;
use super::{programs, quote};

const MAX_WARNINGS: usize = 100;

/// Given arguments of the caller's choice, each runs any code. Versions are left off.
const RUN_ANYTHING: &str = "sh bash dash ash python pypy node nodejs deno bun perl ruby php lua \
    Rscript java awk gawk mawk sed find git make tar rsync ssh vi vim less gdb sqlite npm npx pnpm \
    yarn pip pipx uv uvx poetry cargo go docker podman kubectl";

/// So does each of these, whatever the program.
const TAKE_CODE: &str = "-c -e -m --eval run exec x";

/// `path_variable` and `home` are those that the sandbox's commands get.
pub fn warnings(policy: &Policy, path_variable: &str, home: &str) -> Vec<PolicyWarning> {
    let Ok(rules) = Rules::compile(&policy.commands) else { return Vec::new() };
    let mut found =
        Vec::from_iter(writable_path(policy, path_variable, home).filter(|_| !rules.is_open()));
    let is_closed = policy.commands.default != Action::Allow;
    let budget = &mut Budget::default();
    for (action, name, list) in lists(&policy.commands) {
        let mut seen = HashSet::new();
        for (place, text) in list.iter().enumerate() {
            let Ok(pattern) = Pattern::parse(text) else { continue };
            let cause = match &pattern {
                _ if !seen.insert(pattern.clone()) => Some("repeats an earlier rule".into()),
                Pattern::Variable(name) => (variables::effect(name, None)
                    == Some(Effect::ChoosesTheProgram))
                .then(|| "lets a command decide what an allowed one runs".into()),
                Pattern::Command(globs) => shadowed(&rules, action, globs, budget)
                    .or_else(|| mistaken(action, globs, is_closed).map(String::from)),
            };
            found.extend(cause.map(|cause| PolicyWarning {
                field: format!("commands.{name}[{place}]"),
                message: format!("{} {cause}", quote(tidy(text))),
            }));
        }
    }
    found.truncate(MAX_WARNINGS);
    found
}

fn shadowed(rules: &Rules, action: Action, globs: &[Glob], budget: &mut Budget) -> Option<String> {
    // No rule has this character, so only a star matches it.
    const ANY: &str = "\0";
    let mut longest: Vec<Word> =
        globs.iter().map(|it| Word::Known(it.with_stars_as(ANY))).collect();
    let mut shortest = longest.clone();
    if globs.len() > 1 && globs.last().is_some_and(Glob::is_star) {
        shortest.pop();
        longest.push(ANY.into());
    }
    let mut covering = |stricter: &Wide| {
        stricter.find(&shortest, budget).ok()??;
        stricter.find(&longest, budget).ok()?.map(|rule| quote(&rule.text))
    };
    [(Action::Deny, "deny", &rules.deny), (Action::Ask, "ask", &rules.ask)]
        .into_iter()
        .filter(|(stricter, ..)| *stricter > action)
        .find_map(|(_, name, list)| {
            covering(list).map(|rule| format!("has no effect: the {name} rule {rule} comes first"))
        })
}

fn mistaken(action: Action, globs: &[Glob], is_closed: bool) -> Option<&'static str> {
    let (program, arguments) = globs.split_first()?;
    let name = program.base_name();
    if action != Action::Allow {
        return (arguments.is_empty() && !program.is_star())
            .then_some("matches the program only without operands; add ` *` to match them too");
    }
    if !is_closed {
        return Some("has no effect, since the default is allow");
    }
    if program.as_literal().is_some_and(|path| programs::is_opaque(&path.into())) {
        return Some("has no effect: what this program runs cannot be judged");
    }
    if name.as_literal() == Some(WRITE) {
        let anywhere = arguments.iter().any(|path| path.is_star() || path.head() == "/");
        return anywhere.then_some("lets a command write any file, such as a program on PATH");
    }
    let bare = name.head().trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
    let is_interpreter = RUN_ANYTHING.split(' ').any(|it| it == bare || name.matches(it));
    let is_free = match arguments {
        [] => program.is_star() || is_interpreter,
        [first, ..] if first.is_star() => true,
        [first, second, ..] => second.is_star() && TAKE_CODE.split(' ').any(|it| first.matches(it)),
        [_] => false,
    };
    (is_interpreter && is_free).then_some("allows anything, since it can run any other command")
}

fn writable_path(policy: &Policy, path_variable: &str, home: &str) -> Option<PolicyWarning> {
    let resolve = |path: &str| {
        let mut resolved = PathBuf::new();
        let path = Path::new(path.trim());
        for part in Path::new(home).join(path.strip_prefix("~").unwrap_or(path)).components() {
            match part {
                Component::ParentDir => drop(resolved.pop()),
                _ => resolved.push(part),
            }
        }
        resolved
    };
    let warning = |field: String, cause: String| {
        let message =
            format!("{cause}, so a program put there can take the name of an allowed one");
        PolicyWarning { field, message }
    };
    let directories = || path_variable.split(':').map(|directory| (directory, resolve(directory)));
    let Some(writable) = &policy.filesystem.writable else {
        let own = directories().find(|(_, path)| path.starts_with(home)).map(|(it, _)| quote(it));
        let which = own.unwrap_or_else(|| "a directory".into());
        let cause = format!("no filesystem rule keeps {which} on PATH from being written");
        return Some(warning("filesystem.writable".into(), cause));
    };
    let hidden: Vec<PathBuf> = policy.filesystem.hidden.iter().map(|it| resolve(it)).collect();
    let open: Vec<_> =
        directories().filter(|(_, path)| !hidden.iter().any(|it| path.starts_with(it))).collect();
    writable.iter().enumerate().find_map(|(place, root)| {
        let root = resolve(root);
        let (directory, _) = open.iter().find(|(_, path)| path.starts_with(&root))?;
        let cause = format!("{} is on PATH and can be written", quote(directory));
        Some(warning(format!("filesystem.writable[{place}]"), cause))
    })
}
