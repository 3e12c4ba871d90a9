//! The ways in which one option can be written, for the rules that must catch them all.

use super::pattern::Glob;
use super::word::{Unknown, Word};

/// Options that are known to take the next word, so that `git -C "$dir" status` is not a push.
const VALUED: [(&str, &[&str]); 3] = [
    ("git", &["-C", "-c", "--git-dir", "--work-tree"]),
    ("kubectl", &["-n", "--namespace", "--context", "--kubeconfig"]),
    ("make", &["-C", "-f"]),
];

const CLUSTER_LETTERS: usize = 8;

pub fn valued_options(program: &str) -> &'static [&'static str] {
    VALUED.iter().find(|(name, _)| *name == program).map_or(&[], |(_, options)| options)
}

/// Makes `-n prod` the one option `-n=prod`, which is then found anywhere.
pub fn join_values(is_valued: impl Fn(&str) -> bool, arguments: &[Glob]) -> Vec<Glob> {
    let mut rest = arguments.iter().peekable();
    let mut joined = Vec::new();
    while let Some(glob) = rest.next() {
        let option = glob.as_literal().filter(|option| is_valued(option));
        let value = rest.next_if(|value| {
            option.is_some() && !value.is_star() && !value.head().starts_with('-')
        });
        joined
            .push(value.map_or_else(|| glob.clone(), |it| it.after(&format!("{}=", glob.head()))));
    }
    joined
}

/// A lone option that could be followed by its value.
pub fn is_option(text: &str) -> bool {
    let is_long = text.len() > 2 && text.starts_with("--") && !text.contains('=');
    is_long || (text.len() == 2 && is_cluster(text))
}

pub fn is_cluster(text: &str) -> bool {
    text.strip_prefix('-').is_some_and(|rest| rest.chars().all(|c| c.is_ascii_alphanumeric()))
}

pub fn letters(cluster: &str) -> impl Iterator<Item = String> {
    cluster.chars().skip(1).take_while(char::is_ascii_alphanumeric).map(|c| format!("-{c}"))
}

/// Each way in which a rule might spell an option that is among `arguments`.
pub fn options_among(arguments: &[Word]) -> Vec<Word> {
    let mut options = Vec::new();
    for (place, word) in arguments.iter().enumerate().filter(|(_, word)| word.may_be_option()) {
        let start = word.prefix();
        options.push(word.clone());
        options.extend(letters(start).map(Word::Known));
        options.extend(start.split_once('=').map(|(name, _)| name.into()));
        // A short option's value is the rest of its word, as in `-sXPUT`, or else the next word.
        for (at, letter) in letters(start).enumerate().take(CLUSTER_LETTERS) {
            let next = arguments.get(place + 1).and_then(Word::known).unwrap_or_default();
            let value = Some(&start[at + 2..]).filter(|rest| !rest.is_empty()).unwrap_or(next);
            options.push(Word::Known(format!("{letter}={value}")));
        }
        match (word, arguments.get(place + 1)) {
            (Word::Known(_), Some(Word::Known(value))) => {
                options.push(Word::Known(format!("{start}={value}")));
            }
            (Word::Known(_), Some(value)) => {
                options.push(Word::starting_with(
                    &format!("{start}={}", value.prefix()),
                    "",
                    false,
                ));
            }
            (Word::Unknown(Unknown { suffix, .. }), _)
                if (start.is_empty() || is_cluster(start)) && is_cluster(&format!("-{suffix}")) =>
            {
                options.push(Word::starting_with("-", "", false));
            }
            _ => {}
        }
    }
    options
}
