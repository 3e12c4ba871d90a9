//! The commands that `find` runs.

use super::run;
use super::wrappers::filled;
use crate::commands::Doubt;
use crate::commands::reading::{Reading, Within};
use crate::commands::word::Word;

const ACTIONS: [&str; 4] = ["-exec", "-execdir", "-ok", "-okdir"];

pub fn read(reading: &mut Reading, words: &[Word], place: usize) -> Result<(), Doubt> {
    let may_act = |word: &Word| ACTIONS.iter().any(|action| word.may_be(action));
    let may_end = |word: &Word| word.may_be(";") || word.may_be("+");
    if words.iter().any(|word| word.is_many() && may_act(word)) {
        return Err("an unquoted expansion in it could be `-exec` and a command".into());
    }
    let last_end = words.iter().rposition(may_end).unwrap_or(0);
    let mut in_command = false;
    for (at, word) in words[..last_end].iter().enumerate().skip(1) {
        let rest = &words[at + 1..];
        let starts = may_act(word) && (word.known().is_some() || !in_command);
        if starts && !rest[0].prefix().starts_with('-') {
            reading.budget.spend(rest.len())?;
            let ends =
                |end: &usize| rest[*end].is(";") || rest[*end].is("+") && rest[end - 1].is("{}");
            let end = (1..rest.len()).find(ends).unwrap_or(rest.len());
            let many = rest.get(end).is_some_and(|word| word.is("+"));
            let start = if word.is("-exec") || word.is("-ok") { only_root(words) } else { "" };
            let command = rest[..end].iter().map(|word| match word.is("{}") {
                true => Word::starting_with(start, "{}", many),
                false => filled(word, "{}"),
            });
            run(reading, command.collect(), Some(Within { run: place, word: at + 1 }));
            in_command = word.known().is_some();
        } else if may_end(word) {
            in_command = false;
        }
    }
    Ok(())
}

/// What every path that is found starts with.
fn only_root(words: &[Word]) -> &str {
    match words {
        [_, Word::Known(root), Word::Known(next), ..]
            if !root.starts_with(['-', '(', '!']) && next.starts_with('-') =>
        {
            root
        }
        _ => "",
    }
}
