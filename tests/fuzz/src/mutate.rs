//! Runs a target on its seeds, and on mutations of them that are the same in every run.

use std::panic::catch_unwind;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::targets::Target;

const CASES: u32 = 1000;

#[derive(Clone, Debug)]
enum Edit {
    Set(u8),
    Flip(u8),
    Remove(usize),
    Truncate,
    /// Inserts part of a seed, some number of times, which brings whole tokens and deep nesting.
    Splice {
        seed: Index,
        from: Index,
        length: usize,
        times: usize,
    },
}

fn edit() -> impl Strategy<Value = Edit> {
    let times = prop_oneof![9 => Just(1), 1 => 2..200_usize];
    let splice = (any::<Index>(), any::<Index>(), 1..24_usize, times);
    prop_oneof![
        2 => any::<u8>().prop_map(Edit::Set),
        2 => (0..8_u8).prop_map(Edit::Flip),
        2 => (1..12_usize).prop_map(Edit::Remove),
        1 => Just(Edit::Truncate),
        5 => splice.prop_map(|(seed, from, length, times)| Edit::Splice { seed, from, length, times }),
    ]
}

fn apply(input: &mut Vec<u8>, at: usize, edit: &Edit, seeds: &[&[u8]]) {
    match *edit {
        Edit::Set(new) => input.iter_mut().skip(at).take(1).for_each(|byte| *byte = new),
        Edit::Flip(bit) => input.iter_mut().skip(at).take(1).for_each(|byte| *byte ^= 1 << bit),
        Edit::Remove(count) => drop(input.drain(at..input.len().min(at + count))),
        Edit::Truncate => input.truncate(at),
        Edit::Splice { seed, from, length, times } => {
            let seed = *seed.get(seeds);
            let rest = &seed[from.index(seed.len())..];
            input.splice(at..at, rest[..length.min(rest.len())].repeat(times));
        }
    }
}

pub fn exercise(target: &Target) {
    target.seeds.iter().for_each(|seed| (target.run)(seed));
    let inputs = (any::<Index>(), vec((any::<Index>(), edit()), 1..5));
    let rng_seed = RngSeed::Fixed(1);
    let config = Config { cases: CASES, rng_seed, failure_persistence: None, ..Config::default() };
    let outcome = TestRunner::new(config).run(&inputs, |(seed, edits)| {
        let mut input = seed.get(target.seeds).to_vec();
        for (at, edit) in &edits {
            let at = at.index(input.len() + 1);
            apply(&mut input, at, edit, target.seeds);
        }
        let held = catch_unwind(|| (target.run)(&input)).is_ok();
        prop_assert!(held, "on b\"{}\"", input.escape_ascii());
        Ok(())
    });
    outcome.unwrap_or_else(|error| panic!("{error}"));
}
