//! Lays the tokenizer's tokens over the text, which they must cover but for blanks and comments.
//!
//! The tokenizer rewrites the inside of `$(…)` and `${…}`, and while a here-document is pending
//! it emits that inside as tokens of their own. Here each word gets its true text back.

use brush_parser::Token;

use crate::commands::Doubt;
use crate::commands::variables::{is_name, name_at};

pub const AMBIGUOUS: &str = "it has syntax that shells read in different ways";

const CONTINUATION: &str = "\\\n";

struct Document {
    /// Its place among the aligned tokens.
    token: usize,
    delimiter: String,
    expands: bool,
    strips_tabs: bool,
    /// Where the tokenizer ended it.
    end: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Parenthesis {
    Plain,
    /// The first of `((`.
    Doubled,
    /// That of `a=(` or `<(`. Bash goes on with the same word after its partner.
    InWord,
}

struct Aligner<'a> {
    text: &'a str,
    /// The byte at which each character starts.
    offsets: Vec<usize>,
    at: usize,
    aligned: Vec<Token>,
    documents: Vec<Document>,
    open: Vec<Parenthesis>,
}

pub fn is_operator(token: &Token, text: &str) -> bool {
    matches!(token, Token::Operator(operator, _) if operator == text)
}

pub fn align(text: &str, mut tokens: &[Token]) -> Result<Vec<Token>, Doubt> {
    let offsets = text.char_indices().map(|(offset, _)| offset).chain([text.len()]).collect();
    let (aligned, documents, open) = Default::default();
    let mut aligner = Aligner { text, offsets, at: 0, aligned, documents, open };
    while let [token, rest @ ..] = tokens {
        tokens = match rest {
            // Only the token that closes a here-document has no extent.
            [tag, body, close, rest @ ..] if close.location().length() == 0 => {
                aligner.document([token, tag, body, close])?;
                rest
            }
            _ => {
                aligner.token(token)?;
                rest
            }
        };
    }
    require(aligner.at == text.len() && aligner.documents.is_empty())?;
    Ok(aligner.aligned)
}

fn require(holds: bool) -> Result<(), Doubt> {
    if holds { Ok(()) } else { Err(AMBIGUOUS.into()) }
}

impl<'a> Aligner<'a> {
    fn offset(&self, character: usize) -> Result<usize, Doubt> {
        self.offsets.get(character).copied().ok_or_else(|| AMBIGUOUS.into())
    }

    /// Moves over `token` and gives its text, unless it lies inside a word that is still to come.
    fn advance(&mut self, token: &Token) -> Result<Option<&'a str>, Doubt> {
        let mut rest = &self.text[self.at..];
        let mut ends_word = self.at == 0 || self.text[..self.at].ends_with(['\n', ';', '&']);
        while let Some(after) = rest.strip_prefix([' ', '\t']).or(rest.strip_prefix(CONTINUATION)) {
            ends_word |= !rest.starts_with(CONTINUATION);
            rest = after;
        }
        if rest.starts_with('#') {
            // To bash, the `#` of `<(a)#; b` starts no comment.
            require(ends_word)?;
            rest = rest.trim_start_matches(|c| c != '\n');
        }
        let (start, span) = (self.text.len() - rest.len(), token.location());
        if self.offset(span.start.index)? > start {
            // Spares the next token the same gap.
            self.at = start;
            return Ok(None);
        }
        self.at = self.offset(span.end.index)?;
        require(self.at > start)?;
        Ok(Some(&self.text[start..self.at]))
    }

    fn token(&mut self, token: &Token) -> Result<(), Doubt> {
        let before = self.at;
        let Some(text) = self.advance(token)? else { return Ok(()) };
        let (touches, after) = (before + text.len() == self.at, &self.text[self.at..]);
        match token {
            Token::Operator(operator, _) => {
                require(operator == text)?;
                self.operator(token, touches, after)
            }
            Token::Word(word, span) => {
                let is_rewritten = ["$(", "${", "$["].iter().any(|opener| word.contains(opener));
                let word = if is_rewritten { text } else { word };
                check_word(word, after)?;
                self.aligned.push(Token::Word(word.into(), span.clone()));
                Ok(())
            }
        }
    }

    fn operator(&mut self, token: &Token, touches: bool, after: &str) -> Result<(), Doubt> {
        let (mut text, span) = (token.to_str(), token.location());
        let newline = Token::Operator("\n".into(), span.clone());
        let follows = |operator| self.aligned.last().is_some_and(|it| is_operator(it, operator));
        // Bash joins the halves of an operator that a backslash splits.
        require(!after.starts_with(CONTINUATION) || ["&&", "||", "|", ";", "\n"].contains(&text))?;
        match text {
            "(" => {
                let assigns = self.aligned.last().is_some_and(|it| it.to_str().ends_with('='));
                let in_word = assigns || follows("<") || follows(">");
                // The grammar would take `( (a) )` for arithmetic.
                match (follows("("), self.open.last_mut()) {
                    (true, Some(outer)) if touches => *outer = Parenthesis::Doubled,
                    (true, _) => self.aligned.push(newline),
                    (false, _) => {}
                }
                self.open.push(if in_word { Parenthesis::InWord } else { Parenthesis::Plain });
            }
            ")" => match (follows(")"), self.open.pop()) {
                (true, Some(Parenthesis::Doubled)) if !touches => self.aligned.push(newline),
                (_, Some(Parenthesis::InWord)) => {
                    require(after.starts_with([' ', '\t', '\n', ';', '&', '|', ')', '<', '>']))?;
                }
                _ => {}
            },
            // It opens no document, so only arithmetic may accept it.
            "<<" | "<<-" => text = "<< ",
            "\n" => {
                for document in std::mem::take(&mut self.documents) {
                    self.body(&document)?;
                }
            }
            _ => {}
        }
        self.aligned.push(Token::Operator(text.into(), span.clone()));
        Ok(())
    }

    fn document(&mut self, tokens: [&Token; 4]) -> Result<(), Doubt> {
        let [operator, tag, body, _] = tokens;
        let strips_tabs = self.advance(operator)?.ok_or(AMBIGUOUS)? == "<<-";
        require(!self.text[self.at..].starts_with(CONTINUATION))?;
        let written = self.advance(tag)?.ok_or(AMBIGUOUS)?;
        let within = |quote| written.strip_prefix(quote)?.strip_suffix(quote);
        let quoted = within('\'').or(within('"')).or(written.strip_prefix('\\'));
        let delimiter = quoted.unwrap_or(written);
        require(!delimiter.is_empty() && !delimiter.contains(['\'', '"', '\\', '$', '`', '\n']))?;
        self.documents.push(Document {
            token: self.aligned.len() + 2,
            delimiter: delimiter.into(),
            expands: quoted.is_none(),
            strips_tabs,
            end: self.offset(body.location().end.index)?,
        });
        self.aligned.extend(tokens.map(Token::clone));
        Ok(())
    }

    /// Unlike the tokenizer, bash joins continued lines before it looks for the delimiter.
    fn body(&mut self, document: &Document) -> Result<(), Doubt> {
        let (mut body, mut line) = (String::new(), String::new());
        for part in self.text[self.at..].split_inclusive('\n') {
            self.at += part.len();
            let part = part.strip_suffix('\n').unwrap_or(part);
            line += part;
            if document.expands && (part.len() - part.trim_end_matches('\\').len()) % 2 == 1 {
                line.pop();
                continue;
            }
            let whole = if document.strips_tabs { line.trim_start_matches('\t') } else { &line };
            match whole.strip_prefix(&document.delimiter) {
                Some("") => {
                    let token = &mut self.aligned[document.token];
                    *token = Token::Word(body, token.location().clone());
                    return require(self.at == document.end);
                }
                // Inside `$(…)`, bash ends the document at such a line.
                Some(rest) => require(!rest.contains(')'))?,
                None => {}
            }
            body.extend([whole, "\n"]);
            line.clear();
        }
        Err(AMBIGUOUS.into())
    }
}

/// What follows the `name[` that `word` starts with.
pub fn after_subscript_opens(word: &str) -> Option<&str> {
    let name = name_at(word);
    word[name.len()..].strip_prefix('[').filter(|_| !name.is_empty())
}

fn check_word(word: &str, after: &str) -> Result<(), Doubt> {
    if after.starts_with(['<', '>']) {
        // `{name}>file` assigns, and the parser panics on a large descriptor.
        let braced = word.strip_prefix('{').and_then(|rest| rest.strip_suffix('}'));
        require(!braced.is_some_and(|name| is_name(name) || name.ends_with(']')))?;
        require(word.len() <= 4 || !word.bytes().all(|byte| byte.is_ascii_digit()))?;
    }
    // Bash reads on to the `]` across blanks, and the parser is exponential in what it finds there.
    if let Some(rest) = after_subscript_opens(word) {
        let subscript = rest.split_once(']').map(|(subscript, _)| subscript);
        let is_plain = |text: &str| !text.contains(['[', '(', '{', '`', '\'', '"', '\\']);
        if !subscript.is_some_and(is_plain) {
            return Err("it has an array subscript that is not plain".into());
        }
    }
    Ok(())
}
