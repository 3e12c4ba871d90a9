//! Many glob patterns in one trie, which is walked as a set of states.
//!
//! Nothing backtracks: a walk costs the text's length times the number of places in the trie that
//! fit the text so far. Patterns that do not fit cost nothing, and a budget bounds the rest.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::mem;

/// A byte, or one of the constants below.
pub type Token = u16;

/// Ends a path segment.
pub const SLASH: Token = 256;
/// The content of the segment after a trailing slash.
pub const EMPTY: Token = 257;
/// Stands for unknown text. No pattern holds it.
pub const UNKNOWN: Token = 258;
/// Comes before a path.
pub const START: Token = 259;
/// Comes after a path, a method or a name.
pub const END: Token = 260;
/// The first of the tokens whose meaning is the caller's.
pub const FIRST_MARK: Token = 300;
/// Follows `DEEP`, and is reached only between two segments. This and all above it consume nothing
/// on the way in.
pub const RESUME: Token = Token::MAX - 3;
pub const STAR: Token = Token::MAX - 2;
/// `**` before more of a pattern.
pub const DEEP: Token = Token::MAX - 1;
/// `**` at the end of a pattern.
pub const REST: Token = Token::MAX;

/// Steps for one decision: far more than plain rules take on the longest path.
const BUDGET: usize = 4_000_000;

/// The narrowest wildcard that matches a symbol.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Reach {
    Star,
    Deep,
    Rest,
    None,
}

#[derive(Clone, Copy, Debug)]
pub struct Symbol {
    pub token: Token,
    pub reach: Reach,
}

/// One or many readings of a path.
#[derive(Debug, Default)]
pub struct Text {
    pub symbols: Vec<Symbol>,
    /// Ranges of `symbols` that may be left out, in the order of their starts.
    pub optional: Vec<(usize, usize)>,
    /// Whether a slash may be left out where a segment starts.
    pub merges_slashes: bool,
}

/// Once it is spent, every walk ends in no state, so the caller must check it and refuse.
pub struct Budget(Cell<usize>);

impl Budget {
    pub fn new() -> Budget {
        Budget(Cell::new(BUDGET))
    }

    pub fn is_spent(&self) -> bool {
        self.0.get() == 0
    }

    fn spend(&self, steps: usize) {
        self.0.set(self.0.get().saturating_sub(steps));
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct State(u32);

const NOWHERE: u32 = u32::MAX;

/// Children are a list in falling order of their tokens, so wildcards come first.
#[derive(Debug)]
struct Node {
    token: Token,
    first_child: u32,
    next_sibling: u32,
    /// The first rule whose pattern leads here.
    rule: u32,
}

#[derive(Debug, Default)]
pub struct Automaton(Vec<Node>);

impl Automaton {
    pub fn add_root(&mut self, rule: u32) -> State {
        State(self.add(END, NOWHERE, rule))
    }

    pub fn insert(&mut self, from: State, tokens: &[Token], rule: u32) -> State {
        State(tokens.iter().fold(from.0, |parent, &token| {
            let (mut before, mut at) = (None, self.node(parent).first_child);
            while at != NOWHERE && self.node(at).token > token {
                (before, at) = (Some(at), self.node(at).next_sibling);
            }
            if at != NOWHERE && self.node(at).token == token {
                return at;
            }
            let child = self.add(token, at, rule);
            match before {
                Some(before) => self.0[before as usize].next_sibling = child,
                None => self.0[parent as usize].first_child = child,
            }
            child
        }))
    }

    /// The earliest of the rules that lead to one of `states`.
    pub fn rule(&self, states: &[State]) -> Option<usize> {
        states.iter().map(|state| self.node(state.0).rule as usize).min()
    }

    /// Follows a token that no wildcard matches.
    pub fn mark(&self, from: &[State], token: Token, budget: &Budget) -> Vec<State> {
        let mut to = Vec::new();
        self.step(from, Symbol { token, reach: Reach::None }, false, &mut to, budget);
        to
    }

    /// Follows `word`, all of which `*` matches, and then `END`.
    pub fn word(&self, mut states: Vec<State>, word: &str, budget: &Budget) -> Vec<State> {
        let mut next = Vec::new();
        for byte in word.bytes() {
            if states.is_empty() {
                break;
            }
            let symbol = Symbol { token: byte.into(), reach: Reach::Star };
            self.step(&states, symbol, false, &mut next, budget);
            mem::swap(&mut states, &mut next);
        }
        self.mark(&states, END, budget)
    }

    /// Follows every reading of `text`, and then `END`.
    pub fn path(&self, mut states: Vec<State>, text: &Text, budget: &Budget) -> Vec<State> {
        let mut next = Vec::new();
        let mut optional = text.optional.iter().peekable();
        let mut waiting: BTreeMap<usize, Vec<State>> = BTreeMap::new();
        for (at, &symbol) in text.symbols.iter().enumerate() {
            if budget.is_spent() || (states.is_empty() && waiting.is_empty()) {
                return Vec::new();
            }
            while let Some((_, end)) = optional.next_if(|(start, _)| *start == at) {
                budget.spend(states.len());
                waiting.entry(*end).or_default().extend(&states);
            }
            self.step(&states, symbol, text.merges_slashes, &mut next, budget);
            mem::swap(&mut states, &mut next);
            if let Some(arrived) = waiting.remove(&(at + 1)) {
                states.extend(arrived);
                states.sort_unstable();
                states.dedup();
            }
        }
        self.mark(&states, END, budget)
    }

    fn step(
        &self,
        from: &[State],
        symbol: Symbol,
        merges_slashes: bool,
        to: &mut Vec<State>,
        budget: &Budget,
    ) {
        to.clear();
        for &State(at) in from {
            if budget.is_spent() {
                return to.clear();
            }
            match self.node(at).token {
                STAR if symbol.reach == Reach::Star => self.enter(at, to),
                DEEP if symbol.reach <= Reach::Deep && symbol.token == SLASH => self.enter(at, to),
                DEEP if symbol.reach <= Reach::Deep => to.push(State(at)),
                REST if symbol.reach <= Reach::Rest => to.push(State(at)),
                START | SLASH | RESUME if merges_slashes && symbol.token == SLASH => {
                    self.enter(at, to);
                }
                _ => {}
            }
            let mut candidates = self.children(at).inspect(|_| budget.spend(1));
            if let Some((child, token)) = candidates.find(|(_, token)| *token <= symbol.token)
                && token == symbol.token
            {
                self.enter(child, to);
            }
        }
        budget.spend(to.len());
        to.sort_unstable();
        to.dedup();
    }

    /// Recurses once for each wildcard in a row, and `glob` writes at most three.
    fn enter(&self, at: u32, states: &mut Vec<State>) {
        states.push(State(at));
        for (child, _) in self.children(at).take_while(|(_, token)| *token >= RESUME) {
            self.enter(child, states);
        }
    }

    fn children(&self, parent: u32) -> impl Iterator<Item = (u32, Token)> {
        let mut next = self.node(parent).first_child;
        std::iter::from_fn(move || {
            let node = self.0.get(next as usize)?;
            Some((mem::replace(&mut next, node.next_sibling), node.token))
        })
    }

    fn node(&self, at: u32) -> &Node {
        &self.0[at as usize]
    }

    fn add(&mut self, token: Token, next_sibling: u32, rule: u32) -> u32 {
        self.0.push(Node { token, first_child: NOWHERE, next_sibling, rule });
        (self.0.len() - 1) as u32
    }
}
