use std::fs;
use std::net::Ipv4Addr;

use super::rig::strings;
use crate::egress::name::Name;
use crate::egress::synthetic::Names;

fn address(names: &mut Names, name: &str) -> Ipv4Addr {
    names.address_of(&Name::parse(name).unwrap()).unwrap().unwrap()
}

#[test]
fn addresses_survive_a_restart_and_a_torn_write() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("sandbox/names");
    let mut names = Names::open(path.clone(), &[]).unwrap();
    assert!(!path.parent().unwrap().exists());
    let first = address(&mut names, "a.example");
    fs::write(&path, fs::read_to_string(&path).unwrap() + "a-long-name-cut-sho").unwrap();

    let mut names = Names::open(path.clone(), &strings(&["ignored.example"])).unwrap();
    let second = address(&mut names, "b.example");
    assert_eq!(address(&mut names, "a.example"), first);

    let names = Names::open(path, &[]).unwrap();
    assert_eq!(names.list(), ["a.example", "b.example"]);
    assert_eq!(names.name_at(second).unwrap().as_str(), "b.example");
}

#[test]
fn a_fork_and_a_rollback_keep_the_addresses_that_the_guest_knows() {
    let directory = tempfile::tempdir().unwrap();
    let open = |file, inherited: &[String]| Names::open(directory.path().join(file), inherited);
    let mut source = open("source", &[]).unwrap();
    address(&mut source, "a.example");
    let known = address(&mut source, "b.example");

    open("fork", &source.list()).unwrap();
    let mut other = open("other", &strings(&["c.example"])).unwrap();
    other.replace(&strings(&["not a name"])).unwrap_err();
    assert_eq!(other.list(), ["c.example"]);
    other.replace(&source.list()).unwrap();
    for file in ["fork", "other"] {
        assert_eq!(open(file, &[]).unwrap().name_at(known).unwrap().as_str(), "b.example");
    }
}

#[test]
fn a_record_of_another_version_is_refused() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "blastwall-names 2\na.example\n").unwrap();
    let error = Names::open(file.path().to_owned(), &[]).err().unwrap();
    assert!(error.to_string().contains("blastwall-names 1"), "{error}");
}
