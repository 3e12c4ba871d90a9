//! Random layers, against a model that is only a map from paths to contents.

use std::collections::BTreeMap;

use blastwall_oci::Limits;
use proptest::prelude::*;

use crate::fixture::{Tar, build, build_with, contents, noise};

#[derive(Clone, Debug)]
enum Step {
    File(usize),
    Directory,
    Whiteout,
    Opaque,
}

type Steps = Vec<(Vec<&'static str>, Step)>;

fn steps() -> impl Strategy<Value = Steps> {
    let path = prop::collection::vec(prop::sample::select(vec!["a", "b", "+"]), 1..4);
    let step = prop_oneof![
        3 => (0..9000_usize).prop_map(Step::File),
        1 => Just(Step::Directory),
        1 => Just(Step::Whiteout),
        1 => Just(Step::Opaque),
    ];
    prop::collection::vec((path, step), 0..8)
}

fn to_tar(steps: &Steps) -> Vec<u8> {
    let add = |tar: Tar, (parts, step): &(Vec<&str>, Step)| {
        let (path, (name, parents)) = (parts.join("/"), parts.split_last().unwrap());
        match step {
            Step::File(size) => tar.file(path, noise(*size)),
            Step::Directory => tar.dir(&path),
            Step::Whiteout => tar.file(format!("{}/.wh.{name}", parents.join("/")), ""),
            Step::Opaque => tar.file(format!("{path}/.wh..wh..opq"), ""),
        }
    };
    steps.iter().fold(Tar::new(), add).bytes()
}

fn predict(layers: &[Steps]) -> BTreeMap<Vec<u8>, Vec<u8>> {
    let mut model = BTreeMap::<Vec<&str>, Vec<u8>>::new();
    for steps in layers {
        for (path, step) in steps {
            match step {
                Step::Whiteout => model.retain(|other, _| !other.starts_with(path)),
                Step::Opaque => model.retain(|other, _| other == path || !other.starts_with(path)),
                Step::File(_) | Step::Directory => {}
            }
        }
        for (path, step) in steps {
            let what = match step {
                Step::File(size) => {
                    model.retain(|other, _| !other.starts_with(path));
                    [b"=", &noise(*size)[..]].concat()
                }
                Step::Directory => b"/".to_vec(),
                Step::Whiteout | Step::Opaque => continue,
            };
            model.extend((1..path.len()).map(|end| (path[..end].to_vec(), b"/".to_vec())));
            model.insert(path.clone(), what);
        }
    }
    model.into_iter().map(|(path, what)| (path.join("/").into_bytes(), what)).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 96, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn layers_merge_as_the_model_says_at_once_or_in_stages(layers in prop::collection::vec(steps(), 1..5)) {
        let tars: Vec<_> = layers.iter().map(to_tar).collect();
        let expected = predict(&layers);
        prop_assert!(contents(&build(&tars).unwrap().extract()) == expected);
        let (lower, top) = tars.split_at(tars.len() - 1);
        let parent = build(lower).unwrap();
        let staged = build_with(Some(&parent.path), top, &Limits::default()).unwrap();
        prop_assert!(contents(&staged.extract()) == expected);
    }
}
