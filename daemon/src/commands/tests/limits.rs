//! Input that would hang or overflow the parser, and lists that would slow a scan.

use blastwall_protocol::rest::Action::{Allow, Deny};

use super::{judge, rules};
use crate::commands::budget::Budget;
use crate::commands::index::{Narrow, Wide};
use crate::commands::pattern::Pattern;
use crate::commands::word::Word;

#[test]
fn deep_or_exponential_lines_are_refused() {
    let rules = rules(Allow, &[], &[], &["halt *"]);
    for (start, open, middle, close) in [
        ("", "(", "a;", ")"),
        ("", "( ", "a", " )"),
        ("", "{ ", "a;", " };"),
        ("", "if a; then ", "a;", " fi;"),
        ("", "f() { ", "a;", " };"),
        ("", "coproc ", "a", ""),
        ("", "case a in a) ", "a", " ;; esac"),
        ("", "a 2< <(", "a", ")"),
        ("[[ a =~ ", "(", "a ]]", ""),
        ("[[ ", "a || b && ( ", "]]", ""),
        ("a ", "$(a ", "", ")"),
        ("a ", "\"a$(a ", "", ")\""),
        ("a ", "$((", "1", "))"),
        ("a ", "${a[", "1", "]}"),
        ("a ", "${a:-", "1", "}"),
        ("a[", "${a[", "1", "]}"),
        ("a <<E\n", "$(", "\nE", ""),
        ("", "env ", "a", ""),
    ] {
        for depth in [70, 490, 990, 8000] {
            for closed in [depth, 0] {
                let line = [start, &open.repeat(depth), middle, &close.repeat(closed)].concat();
                let answer = judge(&rules, &line);
                assert_eq!(answer.action, Deny, "{depth} of {open:?}");
                assert!(!answer.why.contains("parser failed"), "{depth} of {open:?}");
            }
        }
    }
}

#[test]
fn each_limit_is_named() {
    let rules = rules(Allow, &[], &[], &["halt *"]);
    for (line, cause) in [
        ("a".repeat((128 << 10) + 1), "longer than 131072 bytes"),
        ("a ${b} ".repeat(1001), "more than 1000 substitutions"),
        ("(a); ".repeat(1001), "more than 1000 compound commands"),
        ("env ".repeat(65), "more than 64 deep"),
        (format!("a <<E {}\nE", "()".repeat(60_000)), "too large or too intricate"),
        (format!("a \"$(b '{}')\"", ")".repeat(60_000)), "too large or too intricate"),
        ("case a in a) ".repeat(8) + "a[" + &"$a".repeat(50_000) + "]", "too intricate"),
        ("a <<'' ".into(), "different ways"),
        ("a <<'' \\".into(), "different ways"),
        ("a\0".into(), "control character"),
    ] {
        let answer = judge(&rules, &line);
        assert!(answer.action == Deny && answer.why.contains(cause), "{cause}: {}", answer.why);
    }
}

#[test]
fn long_plain_lines_are_judged() {
    let rules = rules(Allow, &[], &[], &["halt *"]);
    let source = "    total = compute(first, second) + other[index]\n".repeat(1000);
    for line in [
        format!("cat > a.py <<'E'\n{source}E"),
        format!("a \"$(cat <<'E'\n{}E\n)\"", &source[..10_000]),
        format!("echo {} | base64 -d", "a".repeat(130_000)),
        "a b \"$c\" && d\n".repeat(3000),
        format!("[[ a {}]]", "|| a ".repeat(20_000)),
    ] {
        let answer = judge(&rules, &line);
        assert_eq!(answer.action, Allow, "{}", answer.why);
    }
}

#[test]
fn a_lookup_takes_as_many_steps_among_10_000_rules_as_among_100() {
    let left_after_lookups = |count: usize| {
        let (mut narrow, mut wide) = (Narrow::default(), Wide::default());
        let shapes = ["tool# *", "git sub# *", "git push --option# *", "cat /srv/#/*", "t#-* a"];
        for number in 0..count {
            let text = shapes[number % 5].replace('#', &number.to_string());
            let Ok(Pattern::Command(globs)) = Pattern::parse(&text) else { panic!("{text}") };
            narrow.insert(&text, &globs);
            wide.insert(&text, &globs);
        }
        let mut budget = Budget::default();
        for (line, matches) in [
            ("tool5 a", true),
            ("git sub6", true),
            ("git push --option7", true),
            ("cat /srv/8/a", true),
            ("t9-a a", true),
            ("git push --other a", false),
            ("git commit -m $", false),
            ("ls $", false),
        ] {
            let word = |text| if text == "$" { Word::anything(text, false) } else { text.into() };
            let words: Vec<Word> = line.split(' ').map(word).collect();
            assert_eq!(narrow.find(&words, &mut budget).unwrap().is_some(), matches, "{line}");
            assert_eq!(wide.find(&words, &mut budget).unwrap().is_some(), matches, "{line}");
        }
        budget
    };
    assert_eq!(left_after_lookups(10_000), left_after_lookups(100));
}
