//! Firecracker, driven through its HTTP API.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail};
use blastwall_protocol::guest::Medium;
use blastwall_protocol::rest::Isolation;
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::Method;
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::net::UnixStream;

use super::{DiskRates, Driver, Jail, KERNEL_ARGS, Outcome, PATIENCE, SAVE_PATIENCE, file};
use crate::config::Shape;
use crate::net;

const API_SOCKET: &str = "api.sock";
const GUEST_CID: u32 = 3;
const FREE_PAGE_REPORTING: [u32; 3] = [1, 14, 0];

pub struct Firecracker;

pub struct Api(SendRequest<Full<Bytes>>);

impl Api {
    pub async fn over(stream: UnixStream) -> anyhow::Result<Self> {
        let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        Ok(Self(sender))
    }

    async fn of(jail: &Jail) -> anyhow::Result<Self> {
        Self::over(jail.connector(API_SOCKET)().await.context("cannot reach Firecracker")?).await
    }

    pub async fn load_snapshot(&mut self, version: [u32; 3]) -> anyhow::Result<()> {
        // Firecracker refuses fields that it does not know, and renamed this one.
        let track =
            if version >= [1, 13, 0] { "track_dirty_pages" } else { "enable_diff_snapshots" };
        let body = json!({
            "snapshot_path": file::STATE,
            "mem_backend": {"backend_type": "File", "backend_path": file::MEMORY},
            track: true,
            "resume_vm": true,
        });
        self.put("/snapshot/load", body).await
    }

    pub async fn freeze(&mut self) -> anyhow::Result<()> {
        self.patch("/vm", json!({"state": "Paused"})).await
    }

    pub async fn save(&mut self, whole: bool) -> anyhow::Result<()> {
        let body = json!({
            "snapshot_type": if whole { "Full" } else { "Diff" },
            "snapshot_path": file::SAVED_STATE,
            "mem_file_path": file::SAVED_MEMORY,
        });
        self.call(Method::PUT, "/snapshot/create", body, SAVE_PATIENCE).await
    }

    async fn put(&mut self, path: &str, body: Value) -> anyhow::Result<()> {
        self.call(Method::PUT, path, body, PATIENCE).await
    }

    async fn patch(&mut self, path: &str, body: Value) -> anyhow::Result<()> {
        self.call(Method::PATCH, path, body, PATIENCE).await
    }

    async fn call(
        &mut self,
        method: Method,
        path: &str,
        body: Value,
        patience: Duration,
    ) -> anyhow::Result<()> {
        self.ask(method, path, body.to_string(), patience).await.map(drop)
    }

    async fn ask(
        &mut self,
        method: Method,
        path: &str,
        body: String,
        patience: Duration,
    ) -> anyhow::Result<Value> {
        let request = hyper::Request::builder().method(&method).uri(path);
        let request = request.header("content-type", "application/json").body(body.into())?;
        let exchange = async {
            self.0.ready().await?;
            let (head, body) = self.0.send_request(request).await?.into_parts();
            let body =
                Limited::new(body, 64 * 1024).collect().await.map_err(anyhow::Error::from_boxed)?;
            let answer: Value = serde_json::from_slice(&body.to_bytes()).unwrap_or_default();
            if !head.status.is_success() {
                bail!("{}", answer["fault_message"].as_str().unwrap_or(head.status.as_str()));
            }
            Ok(answer)
        };
        let answer = tokio::time::timeout(patience, exchange).await;
        answer
            .unwrap_or_else(|late| Err(late.into()))
            .with_context(|| format!("Firecracker failed {method} {path}"))
    }
}

impl Driver for Firecracker {
    fn isolation(&self) -> Isolation {
        Isolation::Kvm
    }

    fn medium(&self) -> Medium {
        Medium::Vsock
    }

    fn memory_file_mode(&self) -> u32 {
        0o444
    }

    fn forgets_saved_changes(&self) -> bool {
        true
    }

    fn saves_disk_rates(&self) -> bool {
        true
    }

    fn stand_by<'a>(&self, jail: &'a Jail) -> Outcome<'a> {
        Box::pin(async move {
            jail.launch(Vec::new()).await?;
            Api::of(jail).await.map(drop)
        })
    }

    fn boot<'a>(&self, jail: &'a Jail, shape: Shape) -> Outcome<'a> {
        Box::pin(async move {
            let mut api = Api::of(jail).await?;
            let Shape { vcpus, memory_mib } = shape;
            let size =
                json!({"vcpu_count": vcpus, "mem_size_mib": memory_mib, "track_dirty_pages": true});
            api.put("/machine-config", size).await?;
            let args =
                format!("{KERNEL_ARGS} reboot=k blastwall.link=vsock blastwall.disks=vda,vdb,vdc");
            let source = json!({"kernel_image_path": "kernel", "initrd_path": "initramfs", "boot_args": args});
            api.put("/boot-source", source).await?;
            for name in ["root", "modules", file::DISK] {
                let writable = name == file::DISK;
                let drive = json!({
                    "drive_id": name,
                    "path_on_host": name,
                    "is_root_device": false,
                    "is_read_only": !writable,
                    // The default ignores the guest's flushes.
                    "cache_type": if writable { "Writeback" } else { "Unsafe" },
                });
                api.put(&format!("/drives/{name}"), drive).await?;
            }
            let nic = json!({"iface_id": "eth0", "host_dev_name": net::TAP, "guest_mac": super::guest_mac()});
            api.put("/network-interfaces/eth0", nic).await?;
            api.put("/vsock", json!({"guest_cid": GUEST_CID, "uds_path": file::AGENT_SOCKET}))
                .await?;
            if jail.build.version >= FREE_PAGE_REPORTING {
                // It is never inflated. The guest only says which pages it has freed.
                let balloon =
                    json!({"amount_mib": 0, "deflate_on_oom": false, "free_page_reporting": true});
                api.put("/balloon", balloon).await?;
            }
            api.put("/actions", json!({"action_type": "InstanceStart"})).await
        })
    }

    fn restore<'a>(&self, jail: &'a Jail, _: Shape, _: &'a Path) -> Outcome<'a> {
        Box::pin(async move { Api::of(jail).await?.load_snapshot(jail.build.version).await })
    }

    fn freeze<'a>(&self, jail: &'a Jail) -> Outcome<'a> {
        Box::pin(async move { Api::of(jail).await?.freeze().await })
    }

    fn thaw<'a>(&self, jail: &'a Jail) -> Outcome<'a> {
        Box::pin(async move {
            let mut api = Api::of(jail).await?;
            // This may queue behind a save that an earlier daemon asked for.
            if api.ask(Method::GET, "/", String::new(), SAVE_PATIENCE).await?["state"] == "Running"
            {
                return Ok(());
            }
            // In 1.16, a resume stops vsock for good unless a save has come since the pause.
            let is_saved = jail.dir.join(file::SAVED_STATE).metadata().is_ok_and(|it| it.len() > 0);
            if matches!(jail.build.version, [1, 16, _]) && !is_saved {
                api.save(false).await.ok();
            }
            api.patch("/vm", json!({"state": "Resumed"})).await
        })
    }

    fn save<'a>(&self, jail: &'a Jail, whole: bool) -> Outcome<'a> {
        Box::pin(async move { Api::of(jail).await?.save(whole).await })
    }

    fn disk_grown<'a>(&self, jail: &'a Jail, _: u64) -> Outcome<'a> {
        Box::pin(async move {
            let body = json!({"drive_id": file::DISK, "path_on_host": file::DISK});
            Api::of(jail).await?.patch(&format!("/drives/{}", file::DISK), body).await
        })
    }

    fn limit_disk<'a>(&self, jail: &'a Jail, rates: DiskRates) -> Outcome<'a> {
        Box::pin(async move {
            // A bucket that is left out stays as it was, and one of size 0 is removed.
            let bucket = |size: u64| json!({"size": size, "refill_time": 1000});
            let (bandwidth, ops) = (bucket(rates.bytes_per_second), bucket(rates.ops_per_second));
            let body = json!({"drive_id": file::DISK, "rate_limiter": {"bandwidth": bandwidth, "ops": ops}});
            Api::of(jail).await?.patch(&format!("/drives/{}", file::DISK), body).await
        })
    }
}
