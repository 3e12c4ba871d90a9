//! The daemon's modules import in one direction.

use crate::{files, in_project, read};

/// A module may use only those in later rows.
const LAYERS: &[&[&str]] = &[
    &["doctor"],
    &["serve"],
    &["api"],
    &["backup", "run"],
    &["build"],
    &["sandbox"],
    &["journal", "pool"],
    &["audit", "template"],
    &["machine"],
    &["cluster", "vmm"],
    &["bucket", "helper", "telemetry", "trust", "webhook"],
    &["net", "store"],
    // These two share types: a manifest names its host, and the host's images are blobs.
    &["host", "snapshot"],
    &["config", "vault"],
    // `config` holds its settings, and it uses nothing else of the daemon.
    &["commands", "egress", "fault", "id", "limits", "logbook", "metrics", "sys"],
];
const PEERS: [(&str, &str); 2] = [("host", "snapshot"), ("snapshot", "host")];

fn layer(module: &str) -> usize {
    let found = LAYERS.iter().position(|row| row.contains(&module));
    found.unwrap_or_else(|| panic!("give `{module}` a place in LAYERS in {}", file!()))
}

/// The first name of each path that follows `root`, also inside braces.
fn names_after(source: &str, root: &str) -> Vec<String> {
    let name = |path: &str| -> String {
        path.trim_start().chars().take_while(|c| c.is_alphanumeric() || *c == '_').collect()
    };
    let code: Vec<_> = source.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
    let mut names = Vec::new();
    for rest in code.join("\n").split(root).skip(1) {
        names.push(name(rest));
        let mut depth = 0;
        for (at, c) in rest.char_indices() {
            depth += i32::from(c == '{') - i32::from(c == '}');
            match (depth, c) {
                (..=0, _) => break,
                (1, '{' | ',') => names.push(name(&rest[at + 1..])),
                _ => {}
            }
        }
    }
    // The others are constants and types, or the space after a trailing comma.
    names.retain(|name| name.starts_with(char::is_lowercase));
    names
}

#[test]
fn every_form_of_import_is_seen() {
    let source = "use crate::{a::{x, y}, b,\n c::z,\n};\n// crate::no\nf(crate::d::E, crate::F);";
    assert_eq!(names_after(source, "crate::"), ["a", "b", "c", "d"]);
}

#[test]
fn no_module_uses_one_above_it() {
    let src = in_project("daemon/src");
    let (mut seen, mut upward) = (0, Vec::new());
    for file in files(&src, "rs") {
        let relative = file.strip_prefix(&src).unwrap().with_extension("");
        let path: Vec<_> =
            relative.iter().map(|part| part.to_str().unwrap()).filter(|p| *p != "mod").collect();
        let (module, source) = (path[0], read(&file));
        if module == "lib" {
            continue;
        }
        let own = layer(module);
        // Enough `super`s lead to the crate's root too.
        let mut used = names_after(&source, &"super::".repeat(path.len()));
        used.retain(|name| LAYERS.iter().any(|row| row.contains(&name.as_str())));
        used.extend(names_after(&source, "crate::"));
        for other in used.iter().filter(|other| *other != module) {
            seen += 1;
            if layer(other) <= own && !PEERS.contains(&(module, other.as_str())) {
                upward.push(format!("{}.rs uses `{other}`", relative.display()));
            }
        }
    }
    assert!(seen > 0, "no import was found");
    assert!(upward.is_empty(), "imports against the direction: {upward:#?}");
}
