//! The guest's users and groups, read from `/etc/passwd` and `/etc/group`.
//!
//! A static binary has no NSS. The files are read on each lookup, because workloads add users.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use blastwall_protocol::guest::{Failure, FailureKind};

use crate::failure;

const PASSWD: &str = "/etc/passwd";
const GROUP: &str = "/etc/group";
const MAX_FILE_BYTES: u64 = 4 << 20;
const DEFAULT_SHELL: &str = "/bin/sh";

#[derive(Clone, Debug, PartialEq)]
pub struct Account {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    /// Every group of the account, `gid` included.
    pub groups: Vec<u32>,
    pub home: PathBuf,
    pub shell: PathBuf,
}

impl Account {
    /// Takes a name or uid, optionally followed by `:` and a group's name or gid. As under Docker,
    /// a group that is given is the only one.
    pub fn lookup(spec: &str) -> Result<Account, Failure> {
        Self::resolve(spec, &read(PASSWD), &read(GROUP))
    }

    /// The uid and gid that a Dockerfile's `--chown` means, where a lone number stands for both.
    pub fn owner(spec: &str) -> Result<(u32, u32), Failure> {
        match parse_id(spec) {
            Some(id) => Ok((id, id)),
            None => Self::lookup(spec).map(|account| (account.uid, account.gid)),
        }
    }

    fn resolve(spec: &str, passwd: &str, group_file: &str) -> Result<Account, Failure> {
        let (user, group) = spec.split_once(':').unwrap_or((spec, ""));
        let user = if user.is_empty() && !group.is_empty() { "0" } else { user };
        let unknown = |what: &str, name: &str, file: &str| {
            let message = format!("the sandbox has no {what} `{name}` in {file}");
            failure::new(FailureKind::UnknownUser, message)
        };
        let mut account = users(passwd)
            .find(|account| account.name == user)
            .or_else(|| {
                let uid = if user == "root" { 0 } else { parse_id(user)? };
                let listed = users(passwd).find(|account| account.uid == uid);
                Some(listed.unwrap_or_else(|| Self::unlisted(uid)))
            })
            .ok_or_else(|| unknown("user", user, PASSWD))?;
        if !group.is_empty() {
            account.gid = groups(group_file)
                .find(|entry| entry.name == group)
                .map(|entry| entry.gid)
                .or_else(|| if group == "root" { Some(0) } else { parse_id(group) })
                .ok_or_else(|| unknown("group", group, GROUP))?;
        }
        account.groups = groups(group_file)
            .filter(|_| group.is_empty())
            .filter(|entry| entry.members.split(',').any(|member| member.trim() == account.name))
            .map(|entry| entry.gid)
            .chain([account.gid])
            .collect();
        account.groups.sort_unstable();
        account.groups.dedup();
        Ok(account)
    }

    /// As in container runtimes, which images are written for: group 0, and `/` for a home.
    fn unlisted(uid: u32) -> Self {
        let name = if uid == 0 { "root".to_owned() } else { uid.to_string() };
        Self { name, uid, gid: 0, groups: vec![], home: "/".into(), shell: DEFAULT_SHELL.into() }
    }
}

/// The user's name, or the number where there is none.
pub fn user_name(uid: u32) -> String {
    let listed = users(&read(PASSWD)).find(|account| account.uid == uid);
    listed.unwrap_or_else(|| Account::unlisted(uid)).name
}

/// The group's name, or the number where there is none.
pub fn group_name(gid: u32) -> String {
    match groups(&read(GROUP)).find(|entry| entry.gid == gid) {
        Some(entry) => entry.name.to_owned(),
        None if gid == 0 => "root".to_owned(),
        None => gid.to_string(),
    }
}

/// A missing file is an empty one. A FIFO or a device in its place must not hang the agent.
fn read(path: &str) -> String {
    let mut bytes = Vec::with_capacity(4096);
    let opened = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
    match opened.and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut bytes)) {
        Ok(_) => String::from_utf8_lossy(&bytes).into_owned(),
        Err(_) => String::new(),
    }
}

/// The kernel reads the largest id as "leave unchanged", which would leave the process root.
fn parse_id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|&id| id != u32::MAX)
}

fn records(file: &str) -> impl Iterator<Item = std::str::Split<'_, char>> {
    let lines = file.trim_start_matches('\u{feff}').lines().map(str::trim);
    lines.filter(|line| !line.starts_with('#')).map(|line| line.split(':'))
}

fn users(passwd: &str) -> impl Iterator<Item = Account> {
    records(passwd).filter_map(|mut fields| {
        Some(Account {
            name: fields.next()?.to_owned(),
            uid: parse_id(fields.nth(1)?)?,
            gid: parse_id(fields.next()?)?,
            groups: vec![],
            home: fields.nth(1).filter(|home| !home.is_empty()).unwrap_or("/").into(),
            shell: fields.next().filter(|shell| !shell.is_empty()).unwrap_or(DEFAULT_SHELL).into(),
        })
    })
}

struct Group<'a> {
    name: &'a str,
    gid: u32,
    members: &'a str,
}

fn groups(file: &str) -> impl Iterator<Item = Group<'_>> {
    records(file).filter_map(|mut fields| {
        Some(Group {
            name: fields.next()?,
            gid: parse_id(fields.nth(1)?)?,
            members: fields.next().unwrap_or_default(),
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(spec: &str) -> Result<Account, Failure> {
        let passwd = "# users\r\nbroken\r\nada:x:1000:100:Ada:/home/ada:/bin/bash\r\n";
        Account::resolve(spec, passwd, "users:x:100:\nsudo:x:27:bob,ada\nstaff:x:50:adam\n")
    }

    #[test]
    fn a_name_and_its_uid_are_one_account() {
        let ada = Account {
            name: "ada".into(),
            uid: 1000,
            gid: 100,
            groups: vec![27, 100],
            home: "/home/ada".into(),
            shell: "/bin/bash".into(),
        };
        assert_eq!(resolve("ada").unwrap(), ada);
        assert_eq!(resolve("1000").unwrap(), ada);
    }

    #[test]
    fn a_group_replaces_all_others() {
        assert_eq!(resolve("ada:staff").unwrap().groups, [50]);
        assert_eq!(resolve(":staff").map(|root| (root.uid, root.gid)).unwrap(), (0, 50));
        assert_eq!(resolve("ada:7").unwrap().gid, 7);
    }

    #[test]
    fn root_and_numbers_need_no_files() {
        assert_eq!(Account::resolve("root:root", "", "").unwrap().home, PathBuf::from("/"));
        let account = Account::resolve("2345:6", "", "").unwrap();
        assert_eq!((account.name.as_str(), account.uid, account.gid), ("2345", 2345, 6));
    }

    #[test]
    fn unknown_names_and_the_reserved_id_are_refused() {
        for spec in ["eve", "", "ada:wheel", "-1", "4294967295", "ada:4294967295"] {
            assert_eq!(resolve(spec).unwrap_err().kind, FailureKind::UnknownUser, "{spec}");
        }
    }
}
