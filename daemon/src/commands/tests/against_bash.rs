//! Generated lines, judged and then run by the real bash.
//!
//! They run in a temporary directory, and their `PATH` holds only wrappers and two stand-ins:
//! `ok` does nothing, and `mark` records its arguments. No fragment has a `/` or an endless loop.

use std::fs;
use std::process::{Command, Stdio};

use blastwall_protocol::rest::Action::{Allow, Ask, Deny};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::TestRunner;
use tempfile::TempDir;

use super::{cases, judge, rules, seeded};
use crate::commands::reading::Reading;
use crate::commands::{Rules, Submitted};

/// Each runs the commands at `§`, or those of the quoted string at `¶`.
const NESTINGS: &str = r#"
    ok; §
    ok && { §⏎}
    ok | ( §⏎)
    if §⏎then ok; fi
    for v in a; do §⏎done
    case a in (a) §⏎;; esac
    ok $( §⏎)
    ok "a $( §⏎) b"
    v=$( §⏎)
    v=(a "$( §⏎)")
    ok ${u:-$( §⏎)}
    ok "${u:-"$( §⏎)"}"
    ok <( §⏎)
    ok <<< "$( §⏎)"
    [[ -n $( §⏎) ]]
    ok <<E#⏎'$( §⏎)'⏎E#
    ok <<'E#'⏎'"(⏎E#⏎§
    ok # '⏎§
    bash -c ¶
    env A=1 timeout 9 bash -ec ¶
    ok | xargs bash -c ¶
    find . -maxdepth 0 -exec bash -c ¶ \;
"#;

const SPELLINGS: &str = r#"
    mark
    'mark' a
    m"ar"\k
    ma\⏎rk
    $'\x6dar\153'
    A=1 mark 2>&1
    command nice -n 1 mark
    ok `mark`
"#;

/// Each holds `mark` where it does not run, until a small change lets it out.
const HIDING_PLACES: &str = r#"
    ok '; mark;' "; mark;" \; mark
    ok '$(mark)' "\$(mark)" '`mark`'
    ok # ; mark
    ok <(ok) # ; mark⏎ok
    v=(a b) # ; mark
    ok <<'E'⏎mark⏎$(mark)⏎E
    ok <<-E⏎mark⏎\$(mark)⏎E
    ok ${u:-'$(mark)'} "${u:-; mark }"
    ok $'; mark\n' $((1 << 2)) mark
    [[ a =~ (b|mark) || mark ]]
    case mark in (b|mark) ok;; esac
    for v in mark; do ok mark; done
    env -u mark ok mark
    v='a[$(mark)]'; ok "$v" ${#v} $((1))
    ok {a,b}'$(mark)' >&2 mark
"#;

const FRAGMENTS: &[&str] = &[
    "'", "\"", "\\", "\\\n", "\n", " ", "\t", "#", "$", "`", "(", ")", "{", "}", "[", "]", ";",
    "&", "|", "<", ">", "<<", "<<E", "\nE\n", "$(", "${", "${u:-", "$((", "((", "))", "$'", "!",
    "=", "-", ",", "*", "v", "$v", "[[ ", " ]]", " esac ", "time ", " mark ", "; mark", "é", "\r",
];

struct Stage(TempDir);

impl Stage {
    fn new() -> Self {
        let stage = Self(TempDir::new().unwrap());
        // A child writes them, since a file that this process has open cannot be executed.
        let script = r#"mkdir bin work && cd bin
            for name in bash env timeout nice xargs find; do ln -s "$(type -P $name)" .; done
            printf '#!/bin/sh\n' > ok
            printf '#!/bin/sh\nprintf "%%s\\0" mark "$@" >> "%s/marks"\n' "$OLDPWD" > mark
            chmod +x ok mark"#;
        let status = Command::new("bash").args(["-ec", script]).current_dir(&stage.0).status();
        assert!(status.unwrap().success());
        stage
    }

    /// The words of each call of `mark`.
    fn run(&self, line: &str) -> Vec<String> {
        let path = |name| self.0.path().join(name);
        fs::write(path("marks"), "").unwrap();
        // Reading the output to its end also waits for whatever runs in the background.
        Command::new(path("bin/timeout"))
            .args(["20", "bash", "-c", line])
            .env_clear()
            .env("PATH", path("bin"))
            .env("FUNCNEST", "3")
            .current_dir(path("work"))
            .stdin(Stdio::null())
            .output()
            .unwrap();
        let marks = fs::read(path("marks")).unwrap();
        String::from_utf8_lossy(&marks).split_terminator('\0').map(String::from).collect()
    }
}

fn nested(cores: &str, most: usize) -> impl Strategy<Value = String> + use<> {
    let one_of = |table| select(cases(table).collect::<Vec<_>>());
    let nestings = prop::collection::vec(one_of(NESTINGS), 0..=most);
    (one_of(cores), nestings).prop_map(|(core, nestings)| {
        nestings.iter().enumerate().fold(core, |inner, (level, outer)| {
            let outer = outer.replace("E#", &format!("E{level}"));
            match outer.contains('§') {
                true => outer.replace('§', &inner),
                false => outer.replace('¶', &format!("'{}'", inner.replace('\'', r"'\''"))),
            }
        })
    })
}

fn mutated() -> impl Strategy<Value = String> {
    let edit = (any::<Index>(), 0..2_usize, select(FRAGMENTS));
    (nested(HIDING_PLACES, 2), prop::collection::vec(edit, 0..4)).prop_map(|(line, edits)| {
        let mut line: Vec<char> = line.chars().collect();
        for (place, removed, fragment) in edits {
            let place = place.index(line.len());
            line.splice(place..place + removed, fragment.chars());
        }
        line.into_iter().collect()
    })
}

fn deny_list() -> Rules {
    rules(Allow, &[], &["other *"], &["mark *"])
}

#[test]
fn a_denied_command_is_denied_in_any_nesting_and_quoting() {
    let (stage, rules) = (Stage::new(), deny_list());
    let property = |line: String| {
        let answer = judge(&rules, &line);
        prop_assert_eq!(answer.action, Deny, "{}", answer.why);
        prop_assert!(!stage.run(&line).is_empty(), "the generator made a line that runs nothing");
        Ok(())
    };
    TestRunner::new(seeded(400)).run(&nested(SPELLINGS, 4), property).unwrap();
}

#[test]
fn a_command_that_is_only_mentioned_is_allowed_in_any_nesting() {
    let rules = deny_list();
    let property = |line: String| {
        let answer = judge(&rules, &line);
        prop_assert_eq!(answer.action, Allow, "{}", answer.why);
        Ok(())
    };
    TestRunner::new(seeded(1000)).run(&nested(HIDING_PLACES, 3), property).unwrap();
}

#[test]
fn bash_runs_no_forbidden_command_for_a_damaged_line_that_was_allowed() {
    let stage = Stage::new();
    let policies = [deny_list(), rules(Ask, &["ok *", "find *"], &[], &[])];
    let allowed = std::cell::Cell::new(0);
    let property = |line: String| {
        let answers = policies.each_ref().map(|rules| judge(rules, &line));
        prop_assert!(answers.iter().all(|answer| !answer.why.contains("parser failed")));
        if answers.iter().any(|answer| answer.action == Allow) {
            allowed.set(allowed.get() + 1);
            prop_assert_eq!(stage.run(&line), [""; 0]);
        }
        Ok(())
    };
    TestRunner::new(seeded(4000)).run(&mutated(), property).unwrap();
    assert!(allowed.get() > 1000, "only {} lines reached bash", allowed.get());
}

#[test]
fn a_word_that_is_called_known_has_the_value_that_bash_gives_it() {
    let stage = Stage::new();
    let parts: &[&str] = &[
        "a",
        "é",
        " ",
        "''",
        "'a \\'",
        "\"\"",
        "\"a' \\a\\\\\\$\\\"\"",
        "\"$\"",
        "\\ ",
        "\\'",
        "\\\\",
        "\\\n",
        "\"\\\n\"",
        "'\\\n'",
        "$'\\t\\x41\\101\\\\'",
        "$\"a\"",
        "a#",
        "{",
        "}",
        "=",
        ",",
        "[",
        "!",
    ];
    let known = std::cell::Cell::new(0);
    let property = |parts: Vec<&str>| {
        let line = format!("mark {} a", parts.concat());
        let reading = Reading::of(Submitted::Line(&line), &Default::default());
        let words = reading.runs.iter().flat_map(|run| &run.words).map(|word| word.known());
        if let (None, Some(words)) = (&reading.doubt, words.collect::<Option<Vec<_>>>()) {
            known.set(known.get() + 1);
            prop_assert_eq!(stage.run(&line), words);
        }
        Ok(())
    };
    let words = prop::collection::vec(select(parts), 0..7);
    TestRunner::new(seeded(500)).run(&words, property).unwrap();
    assert!(known.get() > 400, "only {} lines reached bash", known.get());
}
