//! Lists of rules as trees of words, so that a lookup costs what the command does, not the list.
//!
//! [`Narrow`] finds a rule only if the command surely matches it, and [`Wide`] whenever it might.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Doubt;
use super::budget::Budget;
use super::pattern::Glob;
use super::spelling::{is_cluster, is_option, join_values, letters, options_among, valued_options};
use super::table::Table;
use super::word::Word;

const ROOT: usize = 0;

#[derive(Clone, Debug)]
pub struct Rule {
    pub text: Arc<str>,
    /// How many words it has before one with a star.
    pub spelled: usize,
}

#[derive(Debug, Default)]
struct Node {
    words: Table,
    /// Follow all of a rule's other words, and are sought anywhere in the command.
    options: Table,
    /// Where a `*` that stands for any number of words leads.
    rest: Option<usize>,
    /// Such a `*` leads here.
    repeats: bool,
    rule: Option<Rule>,
}

#[derive(Debug)]
struct Tree(Vec<Node>);

enum Edge {
    Word(Glob),
    Option(Glob),
    Rest,
}

impl Default for Tree {
    fn default() -> Self {
        Self(vec![Node::default()])
    }
}

impl Tree {
    fn insert(&mut self, edges: impl Iterator<Item = Edge>, text: &str, globs: &[Glob]) {
        let mut at = ROOT;
        for edge in edges {
            let (fresh, node) = (self.0.len(), &mut self.0[at]);
            at = match &edge {
                Edge::Word(glob) => node.words.insert(glob, fresh),
                Edge::Option(glob) => node.options.insert(glob, fresh),
                Edge::Rest if node.repeats => at,
                Edge::Rest => *node.rest.get_or_insert(fresh),
            };
            if at == fresh {
                self.0.push(Node { repeats: matches!(edge, Edge::Rest), ..Node::default() });
            }
        }
        let spelled = globs.iter().map_while(Glob::as_literal).count();
        self.0[at].rule.get_or_insert(Rule { text: text.into(), spelled });
    }
}

fn cost(word: &Word) -> usize {
    2 + word.prefix().len() / 32
}

#[derive(Debug, Default)]
pub struct Narrow(Tree);

impl Narrow {
    pub fn insert(&mut self, text: &str, globs: &[Glob]) {
        let edges = globs.iter().enumerate().map(|(place, glob)| {
            let trails = place + 1 == globs.len() && glob.is_star();
            if trails { Edge::Rest } else { Edge::Word(glob.clone()) }
        });
        self.0.insert(edges, text, globs);
    }

    /// Of the rules that match, the one that spells out the most.
    pub fn find(&self, words: &[Word], budget: &mut Budget) -> Result<Option<&Rule>, Doubt> {
        let nodes = &self.0.0;
        let (mut states, mut ends) = (vec![ROOT], Vec::new());
        for (place, word) in words.iter().enumerate() {
            let mut next = Vec::new();
            for &state in &states {
                ends.extend(nodes[state].rest);
                let certain = if word.known().is_some() { word } else { &Word::from("") };
                for (glob, node) in nodes[state].words.candidates(certain) {
                    budget.spend(cost(word))?;
                    next.extend(surely_matches(glob, word, place == 0).then_some(*node));
                }
            }
            states = next;
        }
        ends.extend(states.iter().flat_map(|&state| nodes[state].rest.into_iter().chain([state])));
        Ok(ends.iter().filter_map(|&end| nodes[end].rule.as_ref()).max_by_key(|rule| rule.spelled))
    }
}

fn surely_matches(glob: &Glob, word: &Word, is_program: bool) -> bool {
    let Some(text) = word.known().filter(|_| !glob.is_star()) else {
        return glob.is_star() && !word.is_many();
    };
    // `src/*` must not reach `src/../.git`, nor `python*` the program `python-x/anything`.
    let written = glob.with_stars_as("*");
    let climbs = |path: &str| path.split(['/', '=']).filter(|part| *part == "..").count();
    glob.matches(text)
        && climbs(text) == climbs(&written)
        && (!is_program || text.matches('/').count() == written.matches('/').count())
}

#[derive(Debug, Default)]
pub struct Wide(Tree);

impl Wide {
    pub fn insert(&mut self, text: &str, globs: &[Glob]) {
        let Some((program, arguments)) = globs.split_first() else { return };
        let program = program.base_name();
        let valued = valued_options(program.head());
        // In `-X DELETE`, the word may be the option's value as well as an operand.
        for arguments in [
            join_values(|option| valued.contains(&option), arguments),
            join_values(is_option, arguments),
        ] {
            self.insert_reading(program.clone(), &arguments, text, globs);
        }
    }

    fn insert_reading(&mut self, program: Glob, arguments: &[Glob], text: &str, globs: &[Glob]) {
        let (options, operands): (Vec<_>, Vec<_>) = arguments.iter().partition(|glob| {
            glob.head().starts_with('-') && !matches!(glob.as_literal(), Some("-" | "--"))
        });
        let operands = operands
            .into_iter()
            .map(|glob| if glob.is_star() { Edge::Rest } else { Edge::Word(glob.clone()) });
        let options = options.into_iter().flat_map(|glob| match glob.as_literal() {
            // A longer one, such as `-delete`, is taken for one option.
            Some(cluster) if cluster.len() <= 4 && is_cluster(cluster) => {
                letters(cluster).map(|letter| Glob::literal(&letter)).collect()
            }
            _ => vec![glob.clone()],
        });
        let lone_star = (arguments.is_empty() && program.is_star()).then_some(Edge::Rest);
        let edges = [Edge::Word(program)].into_iter().chain(lone_star);
        self.0.insert(edges.chain(operands).chain(options.map(Edge::Option)), text, globs);
    }

    pub fn find(&self, words: &[Word], budget: &mut Budget) -> Result<Option<&Rule>, Doubt> {
        let Some(program) = words.first().and_then(Word::base_name) else { return Ok(None) };
        let valued = valued_options(program);
        let mut states = BTreeSet::new();
        if let Some(rule) = self.step(vec![ROOT], &program.into(), &mut states, budget)? {
            return Ok(Some(rule));
        }
        let mut has_operand = false;
        for (place, word) in words.iter().enumerate().skip(1) {
            if states.is_empty() {
                return Ok(None);
            }
            budget.spend(states.len())?;
            let before = Some(&words[place - 1]).filter(|_| place > 1);
            // In `-C -C "$x"`, the second `-C` is itself a value.
            let is_value = before.is_some_and(|it| valued.iter().any(|option| it.is(option)))
                && (place == 2 || !words[place - 2].may_be_option());
            if is_value && !has_operand && !word.is_many() {
                continue;
            }
            let may_be_skipped = word.is_many()
                || word.may_be_option()
                || word.prefix().starts_with('+')
                || before.is_some_and(|it| it.may_be_option() && !it.prefix().contains('='));
            has_operand |= !may_be_skipped;
            let from: Vec<usize> = states.iter().copied().collect();
            states.retain(|&state| may_be_skipped || self.0.0[state].repeats);
            let attached = word.known().filter(|text| text.starts_with('-'));
            let attached = attached.and_then(|text| text.split_once('=')).map(|it| it.1.into());
            if let Some(rule) =
                self.step(from, attached.as_ref().unwrap_or(word), &mut states, budget)?
            {
                return Ok(Some(rule));
            }
        }
        self.finish(states, &words[1..], budget)
    }

    /// Adds where `word` leads. Stops at a rule that matches whatever follows.
    fn step(
        &self,
        mut from: Vec<usize>,
        word: &Word,
        states: &mut BTreeSet<usize>,
        budget: &mut Budget,
    ) -> Result<Option<&Rule>, Doubt> {
        let nodes = &self.0.0;
        while let Some(state) = from.pop() {
            for (glob, node) in nodes[state].words.candidates(word) {
                budget.spend(cost(word))?;
                if !glob.may_match(word) {
                    continue;
                }
                for node in nodes[*node].rest.into_iter().chain([*node]) {
                    if nodes[node].repeats && nodes[node].rule.is_some() {
                        return Ok(nodes[node].rule.as_ref());
                    }
                    if states.insert(node) && word.is_many() {
                        from.push(node);
                    }
                }
            }
        }
        Ok(None)
    }

    fn finish(
        &self,
        mut seen: BTreeSet<usize>,
        arguments: &[Word],
        budget: &mut Budget,
    ) -> Result<Option<&Rule>, Doubt> {
        let mut pending: Vec<usize> = seen.iter().copied().collect();
        let mut offered = None;
        while let Some(state) = pending.pop() {
            let node = &self.0.0[state];
            if node.rule.is_some() {
                return Ok(node.rule.as_ref());
            }
            if node.options.is_empty() {
                continue;
            }
            for option in offered.get_or_insert_with(|| options_among(arguments)).iter() {
                budget.spend(1)?;
                for (glob, next) in node.options.candidates(option) {
                    budget.spend(cost(option))?;
                    if glob.may_match(option) && seen.insert(*next) {
                        pending.push(*next);
                    }
                }
            }
        }
        Ok(None)
    }
}
