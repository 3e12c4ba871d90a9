//! Turns a request into what `execve` takes, and a failure to start into a message.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, OsStr};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use blastwall_protocol::guest::{Ending, Program, Spawn};

use crate::account::Account;
use crate::confine::{Use, View, unenforceable};
use crate::failure::from_io;
use crate::sys::{Candidate, SpawnError, Step};
use crate::trust;

const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Not looked up in `PATH`, so that a command which sets its own still has a shell.
const SHELLS: [(&CStr, &CStr); 5] = [
    (c"/bin/bash", c"bash"),
    (c"/usr/bin/bash", c"bash"),
    (c"/usr/local/bin/bash", c"bash"),
    (c"/bin/sh", c"sh"),
    (c"/usr/bin/sh", c"sh"),
];

const NO_SHELL: &str =
    "the image has no /bin/sh to run a `command`; give the program and its arguments as `argv`";

#[derive(Debug)]
pub struct Command {
    pub candidates: Vec<Candidate>,
    pub arguments: Vec<CString>,
    pub environment: Vec<CString>,
    pub cwd: CString,
    /// `None` for a shell line.
    program: Option<String>,
}

pub fn not_started(message: impl ToString) -> Ending {
    Ending::FailedToStart { not_found: false, message: message.to_string() }
}

impl Command {
    pub fn new(spawn: &Spawn, account: &Account) -> Result<Self, Ending> {
        let variables = variables(spawn, account);
        let (program, candidates, arguments) = match &spawn.program {
            Program::Shell(script) => {
                let shell = |(path, name): (&CStr, &CStr)| Candidate {
                    path: path.into(),
                    name: name.into(),
                };
                let arguments = vec![c"-c".into(), c_string("the command", script.as_str())?];
                (None, SHELLS.map(shell).into(), arguments)
            }
            Program::Argv(argv) => {
                let (program, rest) =
                    argv.split_first().ok_or_else(|| not_started("the command is empty"))?;
                let arguments = rest.iter().map(|word| c_string("an argument", word.as_str()));
                let candidates = search(program, &variables["PATH"])?;
                (Some(program.clone()), candidates, arguments.collect::<Result<_, _>>()?)
            }
        };
        let environment = variables.iter().map(|(name, value)| {
            if name.is_empty() || name.contains('=') {
                return Err(not_started(format!("{name:?} cannot name an environment variable")));
            }
            c_string("an environment variable", [name, "=", value].concat())
        });
        Ok(Self {
            candidates,
            arguments,
            environment: environment.collect::<Result<_, _>>()?,
            cwd: c_string("the directory", directory(spawn, account).into_os_string().into_vec())?,
            program,
        })
    }

    fn name(&self) -> &str {
        self.program.as_deref().unwrap_or("sh")
    }

    pub fn explain(&self, SpawnError { step, cause }: SpawnError) -> Ending {
        let program = self.name();
        let errno = cause.raw_os_error();
        let doing = match step {
            Step::Clone if errno == Some(libc::EAGAIN) => {
                return not_started("the sandbox has too many processes to start another");
            }
            Step::Execute if matches!(errno, Some(libc::ENOENT | libc::EACCES)) => {
                let exists = |candidate: &Candidate| {
                    as_path(&self.cwd).join(as_path(&candidate.path)).exists()
                };
                // A directory in `PATH` that the user may not search also gives `EACCES`.
                if !self.candidates.iter().any(exists) {
                    let message = match self.program {
                        Some(_) => format!("{program}: command not found"),
                        None => NO_SHELL.to_owned(),
                    };
                    return Ending::FailedToStart { not_found: true, message };
                }
                if errno == Some(libc::ENOENT) {
                    return not_started(format!(
                        "run {program}: its interpreter is missing; check its #! line and that \
                         its lines do not end in CRLF, or that it was linked for this image's libc"
                    ));
                }
                format!("run {program}")
            }
            Step::Execute => format!("run {program}"),
            Step::Clone | Step::Session => "start a process".to_owned(),
            Step::Walls => return not_started(unenforceable(cause)),
            Step::Credentials => "switch to the user".to_owned(),
            Step::Directory => format!("enter the directory {}", as_path(&self.cwd).display()),
        };
        not_started(from_io(doing, &cause))
    }

    /// Nothing unless a hidden path is why `step` failed.
    pub fn explain_hidden(&self, step: Step, view: &View) -> Option<Ending> {
        let cwd = as_path(&self.cwd);
        let (doing, path) = match step {
            Step::Directory => (format!("enter the directory {}", cwd.display()), cwd.to_owned()),
            Step::Execute => {
                let mut paths = self.candidates.iter().map(|each| cwd.join(as_path(&each.path)));
                (format!("run {}", self.name()), paths.find(|path| path.exists())?)
            }
            _ => return None,
        };
        view.allow(&path, Use::Read).err().map(|refusal| not_started(from_io(doing, &refusal)))
    }
}

fn variables<'a>(spawn: &'a Spawn, account: &Account) -> BTreeMap<&'a str, String> {
    let mut variables = BTreeMap::from([
        ("PATH", format!("{}:{SYSTEM_PATH}", account.home.join(".local/bin").display())),
        ("HOME", account.home.display().to_string()),
        ("USER", account.name.clone()),
        ("LOGNAME", account.name.clone()),
        ("SHELL", account.shell.display().to_string()),
        ("HOSTNAME", rustix::system::uname().nodename().to_string_lossy().into_owned()),
        ("LANG", "C.UTF-8".to_owned()),
    ]);
    variables.extend(trust::VARIABLES.map(|name| (name, trust::BUNDLE.to_owned())));
    variables.extend(spawn.terminal.map(|_| ("TERM", "xterm-256color".to_owned())));
    variables.extend(spawn.env.iter().map(|(name, value)| (name.as_str(), value.clone())));
    variables
}

fn directory(spawn: &Spawn, account: &Account) -> PathBuf {
    match &spawn.cwd {
        Some(cwd) => account.home.join(cwd.as_path()),
        None if account.home.is_dir() => account.home.clone(),
        // System accounts such as `nobody` have a home that does not exist.
        None => "/".into(),
    }
}

fn search(program: &str, search_path: &str) -> Result<Vec<Candidate>, Ending> {
    let name = c_string("the program's name", program)?;
    let directories = if program.contains('/') { "" } else { search_path };
    let candidate = |directory| {
        let path = Path::new(directory).join(program).into_os_string();
        Ok(Candidate { path: c_string("PATH", path.into_vec())?, name: name.clone() })
    };
    directories.split(':').filter(|_| !program.is_empty()).map(candidate).collect()
}

fn c_string(what: &str, bytes: impl Into<Vec<u8>>) -> Result<CString, Ending> {
    CString::new(bytes).map_err(|_| not_started(format!("{what} contains a NUL byte")))
}

fn as_path(string: &CStr) -> &Path {
    Path::new(OsStr::from_bytes(string.to_bytes()))
}

#[cfg(test)]
mod tests {
    use blastwall_protocol::guest::GuestPath;

    use super::*;

    fn command(argv: &[&str], env: &[(&str, &str)]) -> Result<Command, Ending> {
        let spawn = Spawn {
            id: "p".into(),
            program: Program::Argv(argv.iter().map(|&word| word.into()).collect()),
            env: env.iter().map(|&(name, value)| (name.into(), value.into())).collect(),
            cwd: Some(GuestPath::new("src")),
            user: "ada".into(),
            open_stdin: false,
            terminal: None,
            timeout_ms: None,
            kill_leftovers: false,
            linger_ms: 0,
            rules: Vec::new(),
        };
        let (name, home, shell) = ("ada".into(), "/home/ada".into(), "/bin/sh".into());
        Command::new(&spawn, &Account { name, uid: 7, gid: 7, groups: vec![7], home, shell })
    }

    fn paths(command: &Command) -> Vec<&CStr> {
        command.candidates.iter().map(|candidate| candidate.path.as_c_str()).collect()
    }

    #[test]
    fn the_program_is_sought_in_the_process_s_own_path() {
        let env = [("PATH", "/opt/bin::/bin")];
        assert_eq!(paths(&command(&["ls"], &env).unwrap()), [c"/opt/bin/ls", c"ls", c"/bin/ls"]);
        assert_eq!(paths(&command(&["./ls"], &env).unwrap()), [c"./ls"]);
        assert_eq!(paths(&command(&["ls"], &[]).unwrap())[0], c"/home/ada/.local/bin/ls");
    }

    #[test]
    fn variables_override_the_defaults_but_do_not_move_the_directory() {
        let command = command(&["ls"], &[("HOME", "/tmp")]).unwrap();
        let homes = command.environment.iter().filter(|pair| pair.to_bytes().starts_with(b"HOME="));
        assert_eq!(homes.map(CString::as_c_str).collect::<Vec<_>>(), [c"HOME=/tmp"]);
        assert_eq!(command.cwd.as_c_str(), c"/home/ada/src");
    }

    #[test]
    fn what_execve_cannot_carry_is_refused() {
        assert_eq!(command(&[], &[]).unwrap_err(), not_started("the command is empty"));
        let nul = command(&["ls", "a\0b"], &[]).unwrap_err();
        assert_eq!(nul, not_started("an argument contains a NUL byte"));
        let name = command(&["ls"], &[("A=B", "")]).unwrap_err();
        assert_eq!(name, not_started("\"A=B\" cannot name an environment variable"));
    }
}
