use blastwall_protocol::rest::Action::{Allow, Deny};
use blastwall_protocol::rest::{CommandPolicy, FilesystemPolicy, Policy};

use super::policy;
use crate::commands::warnings;

fn warned(commands: CommandPolicy, writable: Option<&[&str]>, hidden: &[&str]) -> Vec<String> {
    let list = |paths: &[&str]| paths.iter().map(|&path| path.into()).collect();
    let filesystem = FilesystemPolicy { writable: writable.map(list), hidden: list(hidden) };
    let policy = Policy { commands, filesystem, ..Policy::default() };
    let found = warnings(&policy, "/home/user/.local/bin:/usr/bin", "/home/user");
    found.iter().map(|warning| format!("{}: {}", warning.field, warning.message)).collect()
}

#[track_caller]
fn assert_only(found: &[String], field: &str, cause: &str) {
    assert!(matches!(found, [it] if it.starts_with(field) && it.contains(cause)), "{found:?}");
}

#[test]
fn allow_rules_that_allow_anything_are_named() {
    let of = |rule| warned(policy(Deny, &["ls *", rule], &[], &[]), Some(&[]), &[]);
    for rule in ["*", "git *", "bash *", "/usr/bin/python3.12 *", "python* *", "node -e *", "node"]
    {
        assert_only(&of(rule), "commands.allow[1]", "allows anything");
    }
    assert_only(&of("> *"), "commands.allow[1]", "any file");
    assert_only(&of("PATH=*"), "commands.allow[1]", "what an allowed one runs");
    assert_only(&of("source *"), "commands.allow[1]", "cannot be judged");
    for rule in ["git status *", "python -m pytest *", "npm test", "> /tmp/*", "PYTHONPATH=*"] {
        assert_eq!(of(rule), [""; 0]);
    }
}

#[test]
fn rules_that_do_less_than_they_seem_to_are_named() {
    let of = |commands| warned(commands, Some(&[]), &[]);
    assert_only(
        &of(policy(Deny, &["a b *"], &["a *"], &[])),
        "commands.allow[0]",
        "ask rule `a *`",
    );
    assert_only(&of(policy(Deny, &[], &["a b"], &["a *"])), "commands.ask[0]", "deny rule `a *`");
    assert_only(&of(policy(Deny, &["a b", "a  b"], &[], &[])), "commands.allow[1]", "repeats");
    assert_only(&of(policy(Allow, &["a b"], &[], &[])), "commands.allow[0]", "default is allow");
    assert_only(&of(policy(Allow, &[], &[], &["curl"])), "commands.deny[0]", "add ` *`");
    assert_eq!(of(policy(Deny, &["a *", "b c *"], &["a b *"], &["a -f *", "b c"])), [""; 0]);
}

#[test]
fn a_writable_directory_on_path_is_named_when_commands_are_restricted() {
    let of = |writable, hidden| warned(policy(Deny, &["ls *"], &[], &[]), writable, hidden);
    assert_only(&of(None, &[]), "filesystem.writable:", "`/home/user/.local/bin`");
    assert_only(&of(Some(&["/tmp", "."]), &[]), "filesystem.writable[1]", "/.local/bin`");
    assert_only(&of(Some(&["/tmp/../usr/"]), &[]), "filesystem.writable[0]", "`/usr/bin`");
    assert_eq!(of(Some(&["project", "/usr/bin2"]), &[]), [""; 0]);
    assert_eq!(of(Some(&["."]), &[".local"]), [""; 0]);
    assert_eq!(warned(CommandPolicy::default(), None, &[]), [""; 0]);
}
