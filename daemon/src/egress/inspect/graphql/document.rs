//! The top-level fields of a request's documents. The limits hold for all of them together.

use std::collections::{BTreeSet, HashMap, HashSet};

use apollo_parser::cst::{self, Definition, Selection};
use apollo_parser::{Lexer, Parser, TokenKind};
use blastwall_protocol::rest::{Act, GraphqlOperation};

use super::Unjudgeable;

/// Each run of white space is a token too.
const MAX_TOKENS: usize = 50_000;
const MAX_DEPTH: usize = 64;
const MAX_FIELDS: usize = 256;
const MAX_FIELD_BYTES: usize = 256;

#[derive(Default)]
pub struct Reader {
    tokens: usize,
    acts: BTreeSet<Act>,
}

impl Reader {
    pub fn read(&mut self, document: &str) -> Result<(), Unjudgeable> {
        self.check_tokens(document)?;
        let tree = Parser::new(document).recursion_limit(MAX_DEPTH).token_limit(MAX_TOKENS).parse();
        if let Some(error) = tree.errors().next() {
            return Err(invalid(error));
        }
        let (mut fragments, mut selections) = (HashMap::new(), Vec::new());
        for definition in tree.document().definitions() {
            match definition {
                Definition::OperationDefinition(operation) => {
                    selections.push((kind(&operation), operation.selection_set()));
                }
                Definition::FragmentDefinition(fragment) => {
                    let name = text(fragment.fragment_name().and_then(|name| name.name()))?;
                    if fragments.insert(name.clone(), fragment.selection_set()).is_some() {
                        return Err(refuse(format_args!("defines a fragment twice: {name}")));
                    }
                }
                _ => return Err(refuse("has a definition that is no operation or fragment")),
            }
        }
        if selections.is_empty() {
            return Err(refuse("has no operation"));
        }
        // A fragment is entered once for each kind of operation, which also ends every cycle.
        let mut entered = HashSet::new();
        while let Some((operation, set)) = selections.pop() {
            for selection in set.ok_or_else(incomplete)?.selections() {
                match selection {
                    Selection::Field(field) => self.add(operation, text(field.name())?)?,
                    Selection::InlineFragment(inline) => {
                        selections.push((operation, inline.selection_set()));
                    }
                    Selection::FragmentSpread(spread) => {
                        let name = text(spread.fragment_name().and_then(|name| name.name()))?;
                        let Some(set) = fragments.get(&name) else {
                            return Err(refuse(format_args!("lacks the fragment {name}")));
                        };
                        if entered.insert((operation, name)) {
                            selections.push((operation, set.clone()));
                        }
                    }
                }
            }
        }
        Ok(())
    }

    pub fn finish(self) -> Result<Vec<Act>, Unjudgeable> {
        if self.acts.is_empty() {
            return Err(Unjudgeable::new(
                "the request has no GraphQL document that selects a field",
            ));
        }
        Ok(self.acts.into_iter().collect())
    }

    fn add(&mut self, operation: GraphqlOperation, field: String) -> Result<(), Unjudgeable> {
        if field.len() > MAX_FIELD_BYTES {
            return Err(refuse(format_args!("has a field of over {MAX_FIELD_BYTES} characters")));
        }
        self.acts.insert(Act::Graphql { operation, field });
        if self.acts.len() > MAX_FIELDS {
            return Err(refuse(format_args!("has more than {MAX_FIELDS} top-level fields")));
        }
        Ok(())
    }

    /// A server that ends a comment or a string elsewhere would run what is mere text here.
    fn check_tokens(&mut self, document: &str) -> Result<(), Unjudgeable> {
        let ends_some_lines =
            |c: char| (c.is_control() && c != '\t') || matches!(c, '\u{2028}' | '\u{2029}');
        for token in Lexer::new(document) {
            let token = token.map_err(|error| invalid(&error))?;
            self.tokens += 1;
            if self.tokens > MAX_TOKENS {
                return Err(refuse(format_args!("has more than {MAX_TOKENS} tokens")));
            }
            let data = token.data();
            let after = document.get(token.index() + data.len()..).unwrap_or_default();
            let lone_return = after.starts_with('\r') && !after.starts_with("\r\n");
            match token.kind() {
                TokenKind::Comment if lone_return || data.contains(ends_some_lines) => {
                    return Err(refuse(
                        "has a comment with a control character or an odd line end",
                    ));
                }
                TokenKind::StringValue if is_ambiguous(data) => {
                    return Err(refuse(
                        "has a string that servers end differently; use a variable",
                    ));
                }
                _ => {}
            }
        }
        Ok(())
    }
}

fn is_ambiguous(string: &str) -> bool {
    match string.strip_prefix(r#"""""#) {
        Some(block) => block.contains(r#"\""""#),
        None => string.contains(['\n', '\r']),
    }
}

fn kind(operation: &cst::OperationDefinition) -> GraphqlOperation {
    match operation.operation_type() {
        Some(kind) if kind.mutation_token().is_some() => GraphqlOperation::Mutation,
        Some(kind) if kind.subscription_token().is_some() => GraphqlOperation::Subscription,
        _ => GraphqlOperation::Query,
    }
}

fn text(name: Option<cst::Name>) -> Result<String, Unjudgeable> {
    let token = name.and_then(|name| name.ident_token()).ok_or_else(incomplete)?;
    Ok(token.text().to_owned())
}

fn invalid(error: &apollo_parser::Error) -> Unjudgeable {
    if error.is_limit() {
        return refuse(format_args!("is nested more than {MAX_DEPTH} deep"));
    }
    refuse(format_args!("is invalid at byte {}: {}", error.index(), error.message()))
}

fn incomplete() -> Unjudgeable {
    refuse("is incomplete")
}

fn refuse(fault: impl std::fmt::Display) -> Unjudgeable {
    Unjudgeable::new(format_args!("the GraphQL document {fault}"))
}
