//! Starts processes, and finds them again.

use std::collections::BTreeMap;
use std::sync::Arc;

use blastwall_protocol::guest::{GuestPath, Program, Spawn, TerminalSize};
use blastwall_protocol::rest::{self, Page};
use chrono::Utc;

use super::pump::Launch;
use super::{Process, Reader, cut_off, table};
use crate::id::Id;
use crate::limits;
use crate::machine::LINGER_MS;
use crate::sandbox::handle::Sandbox;
use crate::sandbox::policy::{Cleared, paths};
use crate::sandbox::service::Found;
use crate::sandbox::{Caller, Error, Idempotency, Result, Scope, Service, check, view};
use crate::store::{Owned, Paging, PendingInput, ProcessRecord, RECORD_VERSION};

impl Service {
    /// Starts a process, and gives a reader that is attached from its first byte.
    pub async fn exec(
        self: &Arc<Self>,
        caller: &Caller,
        id: &str,
        request: rest::Exec,
        once: Option<Idempotency>,
    ) -> Result<Reader> {
        // Input is written only once the start is known.
        let takes_input = request.stdin.is_some() || request.open_stdin || request.pty.is_some();
        self.launch(caller, id, request, once, if takes_input { 0 } else { LINGER_MS }).await
    }

    /// As `exec`, and waits until the process has started or failed to.
    pub async fn spawn(
        self: &Arc<Self>,
        caller: &Caller,
        id: &str,
        request: rest::Exec,
        once: Option<Idempotency>,
    ) -> Result<(rest::Process, Reader)> {
        let reader = self.launch(caller, id, request, once, 0).await?;
        Ok((reader.started().await, reader))
    }

    async fn launch(
        self: &Arc<Self>,
        caller: &Caller,
        id: &str,
        request: rest::Exec,
        once: Option<Idempotency>,
        linger_ms: u64,
    ) -> Result<Reader> {
        caller.need(Scope::Use)?;
        let program = validate(&request)?;
        let found = self.control(caller, id).await?;
        let reserved = self.reserve_here(caller, once, 1).await?;
        let process_id = reserved.ids[0];
        if reserved.repeated
            && let Some(process) = self.process_in(&found, process_id).await?
        {
            return Ok(Reader::new(process, [0, 0], found.left()));
        }
        let (this, sandbox) = (self.clone(), found.live()?);
        let cleared = sandbox.clear(&request).await?;
        self.detach(async move {
            let _reserved = reserved;
            this.start(&sandbox, process_id, program, request, cleared, linger_ms).await
        })
        .await
    }

    async fn start(
        self: &Arc<Self>,
        sandbox: &Arc<Sandbox>,
        id: Id,
        program: Program,
        request: rest::Exec,
        cleared: Cleared,
        linger_ms: u64,
    ) -> Result<Reader> {
        let (agent, starting) = sandbox.reach().await?;
        if sandbox.processes.count() >= limits::RUNNING_PROCESSES {
            return Err(Error::TooManyProcesses);
        }
        let (era, template) = (sandbox.processes.era(), sandbox.template()?);
        let mut rules = sandbox.path_rules(&template);
        rules.extend(request.filesystem.iter().filter_map(|own| paths::for_guest(own, &template)));
        let (generation, sandbox_env) =
            (sandbox.record.borrow().generation, self.variables(sandbox));
        let event = cleared.event(id, &request, request.user.as_ref().unwrap_or(&template.user));
        let cwd = match (template.cwd, request.cwd) {
            (Some(base), Some(cwd)) => Some(GuestPath::new(std::path::Path::new(&base).join(cwd))),
            (base, cwd) => cwd.or(base).map(GuestPath::new),
        };
        let stays_open = request.open_stdin || request.pty.is_some();
        let pending_input = request
            .stdin
            .filter(|text| !text.is_empty())
            .map(|text| PendingInput { text, close: !stays_open });
        let spawn = Spawn {
            id: id.into(),
            program,
            env: template.env.into_iter().chain(sandbox_env).chain(request.env).collect(),
            cwd,
            user: request.user.unwrap_or(template.user),
            open_stdin: stays_open || pending_input.is_some(),
            terminal: request.pty.map(|size| TerminalSize { cols: size.cols, rows: size.rows }),
            timeout_ms: request.timeout_seconds.map(|seconds| (seconds * 1000.0).ceil() as u64),
            kill_leftovers: request.kill_leftovers,
            linger_ms,
            rules,
        };
        let record = ProcessRecord {
            version: RECORD_VERSION,
            id,
            generation,
            agent_id: spawn.id.clone(),
            pid: None,
            command: request.command,
            argv: request.argv,
            user: spawn.user.clone(),
            pty: request.pty.is_some(),
            started_at: Utc::now(),
            pending_input,
            output_bytes: [0, 0],
            exit: None,
        };
        self.store.save_process(&sandbox.tenant, sandbox.id, &record).await?;
        sandbox.journal.record(event);
        let process = Process::new(record, &sandbox.dir);
        let mut reader = Reader::new(process.clone(), [0, 0], sandbox.left.clone());
        reader.hold = Some(sandbox.activity.hold());
        table::follow(
            self,
            sandbox,
            era,
            process,
            Some(Launch { spawn, first_try: Some((agent, starting)) }),
        );
        Ok(reader)
    }

    /// What each command of the sandbox is given, with placeholders for its secrets.
    pub async fn environment(&self, caller: &Caller, id: &str) -> Result<BTreeMap<String, String>> {
        caller.need(Scope::Use)?;
        Ok(self.variables(&*self.live(caller, id).await?))
    }

    fn variables(&self, sandbox: &Sandbox) -> BTreeMap<String, String> {
        let settings = &sandbox.record.borrow().settings;
        let placeholder = |(variable, name): (&String, &String)| {
            (variable.clone(), self.placeholder(&sandbox.tenant, name))
        };
        settings
            .env
            .clone()
            .into_iter()
            .chain(settings.policy.secrets.iter().map(placeholder))
            .collect()
    }

    /// Oldest first.
    pub async fn running_processes(&self, caller: &Caller, id: &str) -> Result<Vec<rest::Process>> {
        caller.need_within(Scope::Read)?;
        let mut records = self.find(caller, id).await?.live()?.processes.running();
        records.retain(|record| record.exit.is_none());
        records.sort_by_key(|record| record.id);
        Ok(records.into_iter().map(view::process).collect())
    }

    pub async fn output(
        &self,
        caller: &Caller,
        id: &str,
        process: &str,
        offsets: [u64; 2],
    ) -> Result<Reader> {
        caller.need_within(Scope::Read)?;
        let (found, process) = self.find_process(caller, id, process).await?;
        caller.need_ceilings_in(&found.settings().ceilings)?;
        Ok(Reader::new(process, offsets, found.left()))
    }

    pub async fn inspect_process(
        &self,
        caller: &Caller,
        id: &str,
        process: &str,
    ) -> Result<rest::Process> {
        caller.need_within(Scope::Read)?;
        Ok(view::process(self.find_process(caller, id, process).await?.1.record()))
    }

    pub async fn list_processes(
        &self,
        caller: &Caller,
        id: &str,
        paging: Paging,
    ) -> Result<Page<rest::Process>> {
        caller.need_within(Scope::Read)?;
        let found = self.find(caller, id).await?;
        let mut records = self.store.processes(found.id(), view::one_more(paging)).await?;
        for record in records.iter_mut().filter(|record| record.exit.is_none()) {
            if let Some(process) = self.process_in(&found, record.id).await? {
                *record = process.record();
            }
        }
        Ok(view::page(records, paging, |record| record.id, view::process))
    }

    pub(super) async fn find_process(
        &self,
        caller: &Caller,
        id: &str,
        process: &str,
    ) -> Result<(Found, Arc<Process>)> {
        let found = self.find(caller, id).await?;
        let missing = || Error::ProcessNotFound(check::excerpt(process));
        let process = self.process_in(&found, process.parse().map_err(|_| missing())?).await?;
        Ok((found, process.ok_or_else(missing)?))
    }

    async fn process_in(&self, found: &Found, id: Id) -> Result<Option<Arc<Process>>> {
        let (running, generation) = match found {
            Found::Live(sandbox) => {
                let record = sandbox.record.borrow();
                (sandbox.processes.get(id), record.ended.is_none().then_some(record.generation))
            }
            Found::Ended(_) => (None, None),
        };
        if running.is_some() {
            return Ok(running);
        }
        let Some(record) = self.store.process(found.id(), id).await? else { return Ok(None) };
        if record.exit.is_none() && Some(record.generation) == generation {
            // It is stored a moment before it is followed.
            return Ok(if let Found::Live(sandbox) = found {
                sandbox.processes.get(id)
            } else {
                None
            });
        }
        let dir = self.directory(found.id());
        if matches!(found, Found::Ended(_)) {
            self.pull_ended(Owned::Sandbox, found.id(), dir.clone()).await?;
        }
        let process = Process::load(record, &dir).map_err(anyhow::Error::from)?;
        if found.left().is_cancelled() {
            return Err(Error::Moved);
        }
        process.change(|record| {
            // The daemon was killed between its guest's going and the recording of that.
            let unrecorded = cut_off(record, "the sandbox ended or was rolled back".into());
            record.exit.get_or_insert(rest::Exit { duration_ms: 0, ..unrecorded });
        });
        Ok(Some(process))
    }
}

fn validate(request: &rest::Exec) -> Result<Program> {
    let program = match (&request.command, &request.argv) {
        (Some(line), None) => {
            check::not_empty("command", line.as_bytes(), limits::ARGUMENT_BYTES)?;
            Program::Shell(line.clone())
        }
        (None, Some(argv)) => {
            check::require(argv.first().is_some_and(|name| !name.is_empty()), || {
                "`argv` names no program".into()
            })?;
            check::arguments("argv", argv)?;
            Program::Argv(argv.clone())
        }
        _ => return Err(Error::Invalid("give either `command` or `argv`".into())),
    };
    check::env(&request.env)?;
    request.filesystem.as_ref().map_or(Ok(()), paths::check)?;
    for (field, value, most) in
        [("cwd", &request.cwd, limits::PATH_BYTES), ("user", &request.user, limits::USER_BYTES)]
    {
        value.as_ref().map_or(Ok(()), |value| check::not_empty(field, value.as_bytes(), most))?;
    }
    let most = limits::SECONDS;
    let in_range =
        request.timeout_seconds.is_none_or(|seconds| seconds > 0.0 && seconds <= most as f64);
    check::require(in_range, || format!("`timeout_seconds` must be above 0 and at most {most}"))?;
    request.pty.map_or(Ok(()), super::control::check_size)?;
    Ok(program)
}
