//! Calls the parser, which cannot be interrupted, only on input whose worst case is paid for.

use brush_parser::ast::Program;
use brush_parser::{ParserOptions, Token, TokenizerError, parse_tokens, uncached_tokenize_str};

use super::tokens::{after_subscript_opens, align, is_operator};
use crate::commands::Doubt;
use crate::commands::budget::Budget;

const MAX_BYTES: usize = 128 << 10;

/// Of the things that the tokenizer and the grammar each recurse on. All are counted, not only
/// the open ones, since it takes a parse to tell what closes one.
const MAX_OPENERS: usize = 1000;

const OPENERS: [&str; 9] = ["(", "{", "!", "if", "for", "while", "until", "case", "coproc"];

pub enum Failure {
    /// More text might mend it. `awaited` is the delimiter of an open here-document.
    Syntax {
        cause: String,
        awaited: Option<String>,
    },
    Refused(Doubt),
}

impl From<Doubt> for Failure {
    fn from(doubt: Doubt) -> Self {
        Self::Refused(doubt)
    }
}

impl From<Failure> for Doubt {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Syntax { cause, .. } => format!("it does not parse ({cause})").into(),
            Failure::Refused(doubt) => doubt,
        }
    }
}

pub fn parse(text: &str, budget: &mut Budget) -> Result<Program, Failure> {
    pay_for_tokenizer(text, budget)?;
    // The tokenizer never returns from `cat <<'' ` unless a line ends after it, and a backslash
    // can take one newline away.
    let text = format!("{text}\n\n");
    // As in `bash -c`, where `!(a)` runs `a`.
    let options = ParserOptions { enable_extended_globbing: false, ..ParserOptions::default() };
    let tokens = uncached_tokenize_str(&text, &options.tokenizer_options()).map_err(syntax)?;
    let tokens = align(&text, &tokens)?;
    pay_for_grammar(&tokens, text.len(), budget)?;
    parse_tokens(&tokens, &options)
        .map_err(|error| Failure::Syntax { cause: error.to_string(), awaited: None })
}

/// The messages that quote the input are replaced.
fn syntax(error: TokenizerError) -> Failure {
    let (cause, awaited) = match error {
        TokenizerError::UnterminatedHereDocuments(tags, _) => {
            let first = tags.split(", ").next().map(brush_parser::unquote_str);
            ("a here-document does not end".into(), first)
        }
        TokenizerError::MissingHereTag(_) => ("a here-document has no delimiter".into(), None),
        other => (other.to_string(), None),
    };
    Failure::Syntax { cause, awaited }
}

fn pay_for_tokenizer(text: &str, budget: &mut Budget) -> Result<(), Doubt> {
    if text.len() > MAX_BYTES {
        return Err(format!("it is longer than {MAX_BYTES} bytes").into());
    }
    budget.spend(text.len() + 32)?;
    // Bash marks quoting with the last two.
    if text.contains(['\0', '\u{1}', '\u{7f}']) {
        return Err("it has a control character that bash treats specially".into());
    }
    if ["$(", "${", "$["].iter().map(|it| text.matches(it).count()).sum::<usize>() > MAX_OPENERS {
        return Err(format!("it has more than {MAX_OPENERS} substitutions").into());
    }
    // The tokens between `<<` and the document wait in a queue that is shifted for each.
    let after = text.split_once("<<").map_or("", |(_, after)| after).as_bytes();
    let may_end_token = |pair: &&[u8]| {
        let is_operator = |byte| b"&|;()<>\n".contains(byte);
        pair.iter().any(is_operator) || b" \t}]".contains(&pair[1])
    };
    let waiting = after.windows(2).filter(may_end_token).count();
    budget.spend(waiting * waiting / 256)
}

fn pay_for_grammar(tokens: &[Token], bytes: usize, budget: &mut Budget) -> Result<(), Doubt> {
    if tokens.iter().filter(|token| OPENERS.contains(&token.to_str())).count() > MAX_OPENERS {
        return Err(format!("it has more than {MAX_OPENERS} compound commands").into());
    }
    // The grammar may read twice what is inside an open parenthesis, a `case` or a `2> >(`.
    let (mut open, mut deepest, mut others) = (0_u32, 0, 0);
    for (place, token) in tokens.iter().enumerate() {
        if is_operator(token, "(") {
            open += 1;
            deepest = deepest.max(open);
            others += u32::from(matches!(
                &tokens[..place],
                [.., Token::Word(number, _), Token::Operator(..), Token::Operator(direction, _)]
                    if number.parse::<u32>().is_ok() && direction.starts_with(['<', '>'])
            ));
        } else if is_operator(token, ")") {
            open = open.saturating_sub(1);
        } else if token.to_str() == "case" {
            others += 1;
        }
    }
    // It copies other words, but parses a subscript.
    let subscripts = tokens.iter().filter_map(|token| after_subscript_opens(token.to_str()));
    let once = tokens.len() * 16 + bytes / 16 + subscripts.map(str::len).sum::<usize>() * 8;
    budget.spend(once.saturating_mul(2_usize.saturating_pow(deepest + others)))
}
