//! A daemon on loopback with a state directory of its own, and one kept-alive connection to it.
//!
//! Dropping it drains the daemon and removes its state.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use blastwall_daemon::host::layout::release_uid_range;
use blastwall_protocol::rest::Sandbox;
use reqwest::{Method, Response};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::Options;

/// A first start may have to build the guest images.
const START_PATIENCE: Duration = Duration::from_secs(1800);
const PATIENCE: Duration = Duration::from_secs(180);
const POLL: Duration = Duration::from_millis(50);
/// The only settings that are taken from the caller's environment.
const INHERITED: [&str; 3] = ["BLASTWALL_IMAGE_DIR", "BLASTWALL_FIRECRACKER", "BLASTWALL_JAILER"];

pub struct Daemon {
    process: Child,
    home: TempDir,
    http: reqwest::Client,
    url: String,
    key: String,
    pool: usize,
    spare_slots: usize,
}

impl Daemon {
    /// It admits any number of sandboxes for as long as the host really has the memory.
    pub async fn start(options: &Options, pool: usize, spare_slots: usize) -> anyhow::Result<Self> {
        let settings = format!(
            "spare_slots = {spare_slots}
             pool.base = {{min = {pool}, max = {pool}}}
             capacity = {{memory_overcommit = 1000, disk_overcommit = 1000}}"
        );
        let home = TempDir::with_prefix_in("blastwall-bench.", &options.scratch_dir)?;
        let (config, log) = (home.path().join("config.toml"), home.path().join("log"));
        fs::write(&config, settings)?;
        let (blastwall, vmm) = options.subject()?;
        let mut command = Command::new(blastwall);
        for (name, _) in std::env::vars_os() {
            let text = name.to_string_lossy();
            if text.starts_with("BLASTWALL_") && !INHERITED.contains(&&*text) {
                command.env_remove(&name);
            }
        }
        command
            .args(["serve", "--listen", "127.0.0.1:0", "--on-shutdown", "drain"])
            .args(["--vmm", vmm, "--config"])
            .arg(config)
            .arg("--state-dir")
            .arg(home.path().join("state"))
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(File::create(&log)?)
            .process_group(0);
        let http = reqwest::Client::builder().no_proxy().timeout(PATIENCE).build()?;
        let process =
            command.spawn().with_context(|| format!("cannot run {}", blastwall.display()))?;
        let (url, key) = Default::default();
        let mut this = Self { process, home, http, url, key, pool, spare_slots };
        let deadline = Instant::now() + START_PATIENCE;
        while let Err(error) = this.reach().await {
            if this.process.try_wait()?.is_some() || Instant::now() > deadline {
                bail!("the daemon did not start ({error:#}):\n{}", fs::read_to_string(log)?);
            }
            tokio::time::sleep(4 * POLL).await;
        }
        Ok(this)
    }

    async fn reach(&mut self) -> anyhow::Result<()> {
        self.url = fs::read_to_string(self.state_dir().join("address"))?.trim().into();
        self.key = fs::read_to_string(self.state_dir().join("admin.key"))?.trim().into();
        self.call(Method::GET, "/readyz", None).await.map(drop)
    }

    pub fn state_dir(&self) -> PathBuf {
        self.home.path().join("state")
    }

    pub async fn call(
        &self,
        method: Method,
        path: &str,
        body: Option<Value>,
    ) -> anyhow::Result<Response> {
        let mut request = self.http.request(method, self.url.clone() + path).bearer_auth(&self.key);
        if let Some(body) = body {
            request = request.json(&body);
        }
        let response = request.send().await?;
        let status = response.status();
        ensure!(status.is_success(), "{path} answered {status}: {}", response.text().await?);
        Ok(response)
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    /// The API process, and those that it has forked.
    pub fn processes(&self) -> anyhow::Result<Vec<u32>> {
        let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", self.pid()))?;
        Ok(children
            .split_whitespace()
            .map(str::parse)
            .chain([Ok(self.pid())])
            .collect::<Result<_, _>>()?)
    }

    /// Call it when the daemon is at rest.
    pub fn vmms(&self) -> anyhow::Result<Vec<u32>> {
        let mut pids = Vec::new();
        for jail in fs::read_dir(self.state_dir().join("jails"))? {
            let record: Value =
                serde_json::from_slice(&fs::read(jail?.path().join("machine.json"))?)?;
            pids.extend(record["pid"].as_u64().map(|pid| pid as u32));
        }
        Ok(pids)
    }

    /// A request that may take as long as a large file needs.
    pub fn transfer(&self, method: Method, path: &str) -> reqwest::RequestBuilder {
        self.http
            .request(method, self.url.clone() + path)
            .bearer_auth(&self.key)
            .timeout(START_PATIENCE)
    }

    pub async fn metric(&self, name: &str) -> anyhow::Result<f64> {
        Ok(total(&self.call(Method::GET, "/metrics", None).await?.text().await?, name))
    }

    /// Makes a sandbox that does not expire.
    pub async fn create(&self) -> anyhow::Result<Sandbox> {
        let body = json!({"ttl_seconds": null});
        Ok(self.call(Method::POST, "/v1/sandboxes", Some(body)).await?.json().await?)
    }

    /// Gives the command's output, and fails unless it exits with 0.
    pub async fn exec(&self, sandbox: &str, argv: &[&str]) -> anyhow::Result<String> {
        let (path, body) = (format!("/v1/sandboxes/{sandbox}/exec"), json!({"argv": argv}));
        let result: Value = self.call(Method::POST, &path, Some(body)).await?.json().await?;
        ensure!(result["exit_code"] == 0, "the command failed: {result}");
        Ok(result["stdout"].as_str().unwrap_or_default().into())
    }

    pub async fn destroy(&self, sandbox: &str) -> anyhow::Result<()> {
        self.call(Method::DELETE, &format!("/v1/sandboxes/{sandbox}"), None).await.map(drop)
    }

    /// Waits until the daemon has these sandboxes, its pool, its spare slots, and no other machine.
    pub async fn rest(&self, sandboxes: usize) -> anyhow::Result<()> {
        let wanted = [self.pool, self.pool + sandboxes + self.spare_slots].map(|n| n as f64);
        let deadline = Instant::now() + PATIENCE;
        loop {
            let metrics = self.call(Method::GET, "/metrics", None).await?.text().await?;
            let found =
                ["blastwall_pool_idle", "blastwall_machines"].map(|name| total(&metrics, name));
            if found == wanted {
                return Ok(());
            }
            ensure!(
                Instant::now() < deadline,
                "the daemon's idle and total machines stay at {found:?}, not {wanted:?}"
            );
            tokio::time::sleep(POLL).await;
        }
    }
}

/// The sum of a Prometheus metric over its labels.
fn total(metrics: &str, name: &str) -> f64 {
    let lines = metrics.lines().filter(|line| line.split(['{', ' ']).next() == Some(name));
    lines.filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok()).sum()
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if let Ok(None) = self.process.try_wait() {
            kill_process(Pid::from_child(&self.process), Signal::TERM).ok();
        }
        let deadline = Instant::now() + PATIENCE;
        while matches!(self.process.try_wait(), Ok(None)) {
            if Instant::now() > deadline {
                // Its state is all that can lead a later daemon to its machines.
                self.home.disable_cleanup(true);
                let (pid, home) = (self.process.id(), self.home.path().display());
                return eprintln!("the daemon (process {pid}) does not stop; {home} is kept");
            }
            std::thread::sleep(POLL);
        }
        release_uid_range(&self.state_dir());
    }
}
