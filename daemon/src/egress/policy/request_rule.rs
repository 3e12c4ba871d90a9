//! The syntax of a request rule, apart from its host.

use blastwall_protocol::rest::{self, GraphqlOperation};

use super::glob::Glob;
use super::rule::{Fault, trim};

/// In each of a rule's own lists.
pub const MAX_ITEMS: usize = 1000;
const MAX_METHOD_BYTES: usize = 32;
const MAX_NAME_BYTES: usize = 255;

/// `None` stands for all.
pub struct RequestRule {
    pub methods: Option<Vec<String>>,
    pub paths: Option<Vec<Glob>>,
    pub body: Body,
    pub only_secrets: bool,
}

pub enum Body {
    Any,
    Graphql { operations: Vec<GraphqlOperation>, fields: Option<Vec<String>> },
    GitPush { references: Option<Vec<String>> },
}

impl RequestRule {
    pub fn parse(rule: &rest::RequestRule, allows: bool) -> Result<RequestRule, Fault> {
        if rule.only_secrets && !allows {
            return Err(Fault::new("`only_secrets` has a meaning only in `allow`")
                .hint("put it on the rule that allows this host"));
        }
        let body = match (&rule.graphql, &rule.git_push) {
            (None, None) => Body::Any,
            (Some(_), Some(_)) => {
                return Err(Fault::new("no request is both `graphql` and `git_push`")
                    .hint("write a rule for each"));
            }
            (Some(graphql), None) => {
                use GraphqlOperation::{Mutation, Query, Subscription};
                let mut operations = vec![Query, Mutation, Subscription];
                if let Some(given) = &graphql.operations {
                    check_length("graphql.operations", given.len())?;
                    operations.retain(|operation| given.contains(operation));
                }
                let fields = list("graphql.fields", graphql.fields.as_deref(), parse_field)?;
                Body::Graphql { operations, fields }
            }
            (None, Some(_)) if rule.methods.is_some() => {
                return Err(Fault::new("git chooses the methods of a `git_push` rule")
                    .hint("leave `methods` out"));
            }
            (None, Some(push)) => Body::GitPush {
                references: list("git_push.branches", push.branches.as_deref(), parse_branch)?,
            },
        };
        Ok(RequestRule {
            methods: methods(rule.methods.as_deref())?,
            paths: paths(rule.paths.as_deref())?,
            body,
            only_secrets: rule.only_secrets,
        })
    }
}

/// In upper case, and with `HEAD` beside `GET`.
pub fn methods(texts: Option<&[String]>) -> Result<Option<Vec<String>>, Fault> {
    Ok(list("methods", texts, parse_method)?.map(|mut methods| {
        if methods.iter().any(|method| method == "GET") {
            methods.push("HEAD".to_owned());
        }
        methods.sort();
        methods.dedup();
        methods
    }))
}

pub fn paths(texts: Option<&[String]>) -> Result<Option<Vec<Glob>>, Fault> {
    list("paths", texts, Glob::parse)
}

fn list<T>(
    key: &str,
    texts: Option<&[String]>,
    parse: impl Fn(&str) -> Result<T, Fault>,
) -> Result<Option<Vec<T>>, Fault> {
    let Some(texts) = texts else { return Ok(None) };
    check_length(key, texts.len())?;
    let item = |text: &String| parse(trim(text)).map_err(|fault| fault.about(key, text));
    texts.iter().map(item).collect::<Result<_, _>>().map(Some)
}

fn check_length(key: &str, length: usize) -> Result<(), Fault> {
    match length {
        0 => Err(Fault::new(format!("`{key}` is empty, so it matches nothing"))
            .hint("fill it in, or leave it out to match all")),
        1..=MAX_ITEMS => Ok(()),
        _ => Err(Fault::new(format!("`{key}` holds at most {MAX_ITEMS} entries"))),
    }
}

pub fn parse_method(text: &str) -> Result<String, Fault> {
    let method = text.to_ascii_uppercase();
    let is_word = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
    if matches!(method.as_str(), "*" | "ANY" | "ALL") {
        Err(Fault::new("it is not a method").hint("leave `methods` out to match all"))
    } else if !is_word || !(1..=MAX_METHOD_BYTES).contains(&text.len()) {
        Err(Fault::new("it is not a method").hint(r#"write one each, as in ["GET", "POST"]"#))
    } else {
        Ok(method)
    }
}

pub fn parse_field(text: &str) -> Result<String, Fault> {
    check_name_length(text)?;
    match text.chars().find(|c| !c.is_ascii_alphanumeric() && !"_*".contains(*c)) {
        Some(odd) => Err(Fault::new(format!("a GraphQL field cannot contain {odd:?}"))
            .hint("name a top-level field, such as `volumeDelete` or `volume*`")),
        None => Ok(text.to_owned()),
    }
}

/// The pattern for the full name of a ref.
pub fn parse_branch(text: &str) -> Result<String, Fault> {
    check_name_length(text)?;
    if let Some(odd) = text.chars().find(|c| c.is_ascii_control() || " ~^:?[\\".contains(*c)) {
        return Err(Fault::new(format!("the name of a branch cannot contain {odd:?}"))
            .hint("the only wildcard is `*`, as in `agent/*`"));
    }
    if text.split('/').any(str::is_empty) {
        return Err(Fault::new("the name of a branch has no slash at an end, and none doubled")
            .hint("write `agent/*` for all branches below `agent`"));
    }
    Ok(if text.starts_with("refs/") { text.to_owned() } else { format!("refs/heads/{text}") })
}

fn check_name_length(text: &str) -> Result<(), Fault> {
    match text.len() {
        0 => Err(Fault::new("it is empty")),
        1..=MAX_NAME_BYTES => Ok(()),
        _ => Err(Fault::new(format!("it is longer than {MAX_NAME_BYTES} bytes"))),
    }
}
