//! What a rule matches, and which rules are refused.

use blastwall_protocol::rest::Action::{Allow, Ask, Deny};
use proptest::prelude::*;
use proptest::sample::select;

use super::{judge, policy, rules, seeded};
use crate::commands::Rules;

#[test]
fn allow_matches_narrowly_and_deny_widely() {
    // The rule, the line, and whether it matches in `allow` and in `deny`.
    for (rule, line, narrowly, widely) in [
        ("git push *", "git push", true, true),
        ("git push *", "git push a $b", true, true),
        ("git push *", "git pushy", false, false),
        ("git push *", "git log push", false, false),
        ("git push *", "./git push", false, true),
        ("git push *", "git -C a --no-pager push", false, true),
        ("git push *", "git -C push log", false, false),
        ("git push *", "git -C -C push", false, true),
        ("git push *", "git -C $a log", false, true),
        ("git push *", "git \"$a\"", false, true),
        ("git push *", "git pu\"$a\"", false, true),
        ("git push *", "git lo\"$a\"", false, false),
        ("git push *", "git lo$a", false, true),
        ("git push *", "git p{u,a}sh", false, true),
        ("git push *", "git *.txt", false, false),
        ("git switch * main", "git switch -C main", true, true),
        ("git push", "git push a", false, false),
        ("git push", "git push -f", false, true),
        ("git push", "git push $a", false, true),
        ("/usr/bin/git push", "/usr/bin/git push", true, true),
        ("/usr/bin/git push", "git push", false, true),
        ("terraform destroy *", "terraform -chdir=a destroy", false, true),
        ("terraform destroy *", "terraform -chdir=a plan destroy", false, false),
        ("cargo publish *", "cargo +nightly publish", false, true),
        ("git push --force *", "git push a b --force", false, true),
        ("git push --force *", "git push --force=a", false, true),
        ("git push --force *", "git push --force-with-lease", false, false),
        ("git push --force*", "git push --force-with-lease", true, true),
        ("rm -rf *", "rm -fr a", false, true),
        ("rm -rf *", "rm -v -r a -f", false, true),
        ("rm -rf *", "rm -r\"$a\" b", false, true),
        ("rm -rf *", "rm -r a", false, false),
        ("kubectl -n prod delete *", "kubectl delete pod -n prod", false, true),
        ("kubectl -n prod delete *", "kubectl -n \"$a\" delete", false, true),
        ("kubectl -n prod delete *", "kubectl -n test delete pod", false, false),
        ("helm --env=prod *", "helm a --env prod", false, true),
        ("helm --env prod *", "helm --env=prod a", false, true),
        ("cp * b", "cp a b", true, true),
        ("cp * b", "cp \"$a\" b", true, true),
        ("cp * b", "cp $a b", false, true),
        ("cp * b", "cp a c b", false, true),
        ("cat *.txt", "cat a.txt", true, true),
        ("cat *.txt", "cat ../a.txt", false, true),
        ("cat a*b*c", "cat abc", true, true),
        ("cat ab*bc", "cat abc", false, false),
        ("python* a", "python3 a", true, true),
        ("python* a", "python3/b a", false, false),
        ("./bin/* a", "./bin/b a", true, true),
        ("echo 'a b' \\*", "echo a\\ b '*'", true, true),
        ("echo 'a b' \\*", "echo 'a b' c", false, false),
        ("*", "./a b $c > d", true, true),
        ("> /etc/*", "> /etc/a", true, true),
        (">/etc/*", ">> \"$a\"", false, true),
        ("\u{feff} git \t push  *\r\n", "git push a", true, true),
    ] {
        let allowed = judge(&rules(Deny, &[rule], &[], &[]), line).action == Allow;
        let denied = judge(&rules(Allow, &[], &[], &[rule]), line).rule.is_some();
        assert_eq!((allowed, denied), (narrowly, widely), "{rule:?} on {line:?}");
    }
}

#[test]
fn deny_beats_ask_and_ask_beats_allow() {
    let rules = rules(Ask, &["git *"], &["git push *"], &["git push -f *"]);
    let actions = ["git log", "git push", "git push -f", "ls"].map(|it| judge(&rules, it).action);
    assert_eq!(actions, [Allow, Ask, Deny, Ask]);
}

#[test]
fn only_a_policy_that_restricts_nothing_is_open() {
    assert!(Rules::default().is_open() && rules(Allow, &["a"], &[], &[]).is_open());
    assert!(!rules(Allow, &[], &["a"], &[]).is_open() && !rules(Allow, &[], &[], &["a"]).is_open());
    assert!(!rules(Ask, &[], &[], &[]).is_open() && !rules(Deny, &[], &[], &[]).is_open());
}

#[test]
fn a_bad_rule_is_refused_with_its_field_and_cause() {
    for (rule, cause) in [
        (" ", "empty"),
        ("curl * | sh", "shell operator"),
        ("a\nb", "line break"),
        ("echo $HOME", "expansion"),
        ("rm ~/a", "in full"),
        ("echo 'a", "inside a quote"),
        ("A=1 make", "assignment"),
        ("PATH=*", "only `allow`"),
        ("git:*", "a space"),
        ("bin/", "no program"),
        (">", "one path"),
        (&"a".repeat(1025), "1024 bytes"),
    ] {
        let mistake = Rules::compile(&policy(Allow, &[], &[], &["a", rule])).unwrap_err();
        assert_eq!(mistake.field, "commands.deny[1]");
        assert!(mistake.message.contains(cause), "{mistake}");
    }
    let mistake = Rules::compile(&policy(Allow, &["a"; 20_001], &[], &[])).unwrap_err();
    assert_eq!(mistake.to_string(), "commands: a policy has at most 20000 command rules");
}

fn words(choices: &'static [&'static str]) -> impl Strategy<Value = String> {
    prop::collection::vec(select(choices), 0..4).prop_map(|words| format!("p {}", words.join(" ")))
}

const IN_RULES: &[&str] = &["a", "b", "ab", "a*", "*b", "*", "-x", "-xy", "--z", "--z=a", "--z*"];
const IN_LINES: &[&str] = &["a", "b", "ab", "-x", "-y", "-xy", "--z", "--z=a"];

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn what_a_rule_allows_it_also_denies(rule in words(IN_RULES), line in words(IN_LINES)) {
        if judge(&rules(Deny, &[&rule], &[], &[]), &line).action == Allow {
            prop_assert_eq!(judge(&rules(Allow, &[], &[], &[&rule]), &line).action, Deny);
        }
    }

    #[test]
    fn a_list_matches_when_one_of_its_rules_does(
        list in prop::collection::vec(words(IN_RULES), 1..6),
        line in words(&["a", "b", "ab", "-x", "-y", "--z", "$v", "\"$v\"", "a*"]),
    ) {
        let list: Vec<&str> = list.iter().map(String::as_str).collect();
        let allows = |list: &[&str]| judge(&rules(Deny, list, &[], &[]), &line).action == Allow;
        let denies = |list: &[&str]| judge(&rules(Allow, &[], &[], list), &line).action == Deny;
        prop_assert_eq!(allows(&list), list.chunks(1).any(allows));
        prop_assert_eq!(denies(&list), list.chunks(1).any(denies));
    }

    #[test]
    fn a_variable_in_place_of_a_word_never_helps(
        rule in words(IN_RULES),
        line in words(IN_LINES),
        place in 1..4_usize,
        variable in select(&["$v", "\"$v\""][..]),
    ) {
        let hide = |(at, word)| if at == place { variable } else { word };
        let hidden = line.split(' ').enumerate().map(hide).collect::<Vec<_>>().join(" ");
        for rules in [rules(Allow, &[], &[], &[&rule]), rules(Deny, &[&rule], &[], &[])] {
            if !line.ends_with(' ') {
                prop_assert!(judge(&rules, &hidden).action >= judge(&rules, &line).action);
            }
        }
    }
}
