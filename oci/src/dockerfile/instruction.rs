//! One instruction, checked but with its variables not yet expanded.

use parse_dockerfile::{Command as Parsed, Flag, Instruction as Raw, Source, UnescapedString};

use super::expand::split_words;
use super::lines::{Document, Line};
use crate::error::{printable, quote};

type Outcome<T> = Result<T, String>;

#[derive(Debug)]
pub(super) enum Instruction {
    From {
        image: String,
        name: Option<String>,
        platform: Option<String>,
    },
    Arg(Vec<(String, Option<String>)>),
    Env(Vec<(String, String)>),
    Run(Command),
    /// A here-document that starts with `#!`.
    Script(String),
    Copy(Copy),
    Workdir(String),
    User(String),
    Cmd(Command),
    Entrypoint(Command),
    Shell(Vec<String>),
    NoEffect,
}

#[derive(Debug)]
pub(super) enum Command {
    Exec(Vec<String>),
    Shell(String),
}

#[derive(Debug, Default)]
pub(super) struct Copy {
    pub is_add: bool,
    pub from: Option<String>,
    pub owner: Option<String>,
    pub mode: Option<String>,
    pub paths: Vec<String>,
    pub documents: Vec<Document>,
    pub destination: String,
}

pub(super) fn parse(line: &Line, escape: char) -> Outcome<Instruction> {
    let keyword = line.keyword();
    match keyword.as_str() {
        "LABEL" | "EXPOSE" | "MAINTAINER" | "STOPSIGNAL" | "VOLUME" | "HEALTHCHECK" => {
            return Ok(Instruction::NoEffect);
        }
        "RUN" | "FROM" | "COPY" | "ADD" => {}
        "ARG" | "ENV" | "WORKDIR" | "USER" | "CMD" | "ENTRYPOINT" | "SHELL" => {
            if line.arguments().starts_with("--") {
                let flag = line.arguments().split(['=', ' ', '\t']).next().unwrap_or_default();
                return Err(format!("{keyword} {} is not supported", printable(flag)));
            }
        }
        _ => return Err(format!("the instruction {} is not supported", quote(&keyword))),
    }
    let documents: String = line.documents.iter().map(|document| &*document.raw).collect();
    let separator = if documents.is_empty() { "" } else { "\n" };
    let arguments = line.arguments();
    let alone =
        format!("#escape={escape}\nFROM scratch\n{keyword} {arguments}{separator}{documents}");
    let explain = |error: parse_dockerfile::Error| printable(format!("{error:#}"));
    let parsed = parse_dockerfile::parse_iter(&alone).map_err(explain)?.nth(1).transpose();
    Ok(match parsed.map_err(explain)? {
        Some(Raw::From(from)) => {
            let [platform] = flags(&keyword, &from.options, ["platform"])?;
            let name = from.as_.map(|(_, name)| name.value.to_lowercase());
            Instruction::From { image: from.image.value.into(), name, platform }
        }
        Some(Raw::Arg(_)) => Instruction::Arg(declarations(arguments, escape)?),
        Some(Raw::Env(_)) => Instruction::Env(assignments(arguments, escape)?),
        Some(Raw::Run(run)) => {
            let [] = flags(&keyword, &run.options, [])?;
            match (&run.arguments, &line.documents[..]) {
                _ if arguments.is_empty() => return Err("RUN has no command".into()),
                (_, []) => Instruction::Run(command(&run.arguments)),
                (_, [only]) if split_words(arguments, '\\').len() == 1 => script(&only.body),
                _ => Instruction::Run(Command::Shell(format!("{arguments}\n{documents}"))),
            }
        }
        Some(Raw::Copy(copy)) => transfer(line, &copy.options, &copy.src, &copy.dest)?,
        Some(Raw::Add(add)) => transfer(line, &add.options, &add.src, &add.dest)?,
        Some(Raw::Workdir(_)) => Instruction::Workdir(arguments.into()),
        Some(Raw::User(_)) => Instruction::User(arguments.into()),
        Some(Raw::Cmd(cmd)) => Instruction::Cmd(command(&cmd.arguments)),
        Some(Raw::Entrypoint(entry)) => Instruction::Entrypoint(command(&entry.arguments)),
        Some(Raw::Shell(shell)) => Instruction::Shell(strings(&shell.arguments)),
        _ => return Err(format!("the instruction {} is not supported", quote(&keyword))),
    })
}

fn script(body: &str) -> Instruction {
    match body.starts_with("#!") {
        true => Instruction::Script(body.into()),
        false => Instruction::Run(Command::Shell(body.into())),
    }
}

fn strings(words: &[UnescapedString]) -> Vec<String> {
    words.iter().map(|word| word.value.to_string()).collect()
}

fn command(parsed: &Parsed) -> Command {
    match parsed {
        Parsed::Exec(words) => Command::Exec(strings(&words.value)),
        Parsed::Shell(line) => Command::Shell(line.value.into()),
        _ => Command::Exec(Vec::new()),
    }
}

/// The values of the `known` flags. Any other flag is refused.
fn flags<'a, 'text: 'a, const N: usize>(
    keyword: &str,
    given: impl IntoIterator<Item = &'a Flag<'text>>,
    known: [&str; N],
) -> Outcome<[Option<String>; N]> {
    let mut values = [const { None }; N];
    for flag in given {
        let shown = format!("{keyword} --{}", printable(&*flag.name.value));
        let index = known.iter().position(|name| *name == flag.name.value);
        let index = index.ok_or_else(|| format!("{shown} is not supported"))?;
        let value = flag.value.as_ref().ok_or_else(|| format!("{shown} needs `=` and a value"))?;
        if values[index].replace(value.value.to_string()).is_some() {
            return Err(format!("{shown} is given twice"));
        }
    }
    Ok(values)
}

fn transfer(
    line: &Line,
    options: &[Flag],
    sources: &[Source],
    destination: &UnescapedString,
) -> Outcome<Instruction> {
    let keyword = line.keyword();
    // `--link` is about how Docker stores the step.
    let options = options.iter().filter(|flag| flag.name.value != "link");
    let [from, owner, mode] = flags(&keyword, options, ["from", "chown", "chmod"])?;
    let is_add = keyword == "ADD";
    if is_add && from.is_some() {
        return Err("ADD --from is not supported; use COPY".into());
    }
    let paths = sources.iter().filter_map(|source| match source {
        Source::Path(path) => Some(path.value.to_string()),
        _ => None,
    });
    let (paths, documents) = (paths.collect(), line.documents.clone());
    let destination = destination.value.to_string();
    Ok(Instruction::Copy(Copy { is_add, from, owner, mode, paths, documents, destination }))
}

fn declarations(arguments: &str, escape: char) -> Outcome<Vec<(String, Option<String>)>> {
    let declaration = |word: &str| match word.split_once('=') {
        Some(("", _)) => Err("ARG has a value without a name".to_owned()),
        Some((name, default)) => Ok((name.into(), Some(default.into()))),
        None => Ok((word.into(), None)),
    };
    split_words(arguments, escape).into_iter().map(declaration).collect()
}

/// `NAME=value …`, or the older `NAME the rest of the line`.
fn assignments(arguments: &str, escape: char) -> Outcome<Vec<(String, String)>> {
    let words = split_words(arguments, escape);
    if let [name, _, ..] = words[..]
        && !name.contains('=')
    {
        return Ok(vec![(name.into(), arguments[name.len()..].trim_start().into())]);
    }
    let assignment = |word: &str| match word.split_once('=') {
        Some((name, value)) => Ok((name.into(), value.into())),
        None => Err(format!("ENV takes NAME=value, and {} has no `=`", quote(word))),
    };
    words.into_iter().map(assignment).collect()
}
