//! QEMU's `microvm` under software emulation, for hosts where KVM cannot run a guest.
//!
//! Guest memory is a private mapping of the snapshot's file, as under Firecracker. Migration would
//! copy all of it, so QEMU saves only its devices, and the changed pages are read from the process.
//! There is no balloon: QEMU gives a page back by punching it out of that file, which clones share.

use std::fs::File;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Context;
use blastwall_protocol::guest::{Medium, SERIAL_PORT_NAME};
use blastwall_protocol::rest::Isolation;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use super::qmp::Qmp;
use super::{DiskRates, Driver, Jail, KERNEL_ARGS, Outcome, file, private_pages};
use crate::config::Shape;
use crate::helper::Request;
use crate::sys;

const CONTROL_SOCKET: &str = "qmp.sock";
pub const STATE_SOCKET: &str = "state.sock";
/// QEMU 7.2 can leave garbage in the flags after this instruction, which the kernel's allocator uses
/// all the time. An interrupt at that moment is a double fault. Programs still see the feature.
const NO_CMPXCHG16B: &str = "clearcpuid=cx16";

pub struct Qemu;

/// The machine, less its network back end `net`. Saved device state fits only this exact one.
/// The guest has no use for the PIT, which would wake QEMU 36 times a second.
pub fn machine_args(shape: Shape) -> Vec<String> {
    let Shape { vcpus, memory_mib } = shape;
    let (memory, agent, mac) = (file::MEMORY, file::AGENT_SOCKET, super::guest_mac());
    let mut args = format!(
        "-nodefaults -no-user-config -display none -no-reboot -L /usr/share/qemu -L /usr/share/seabios \
         -machine microvm,memory-backend=ram,acpi=on,rtc=on,pit=off,suppress-vmdesc=on \
         -accel tcg,tb-size=256 -cpu max,-la57 \
         -smp {vcpus} -m {memory_mib} -global migration.send-configuration=off \
         -global virtio-mmio.force-legacy=false \
         -object memory-backend-file,id=ram,size={memory_mib}M,mem-path={memory},share=off \
         -chardev stdio,id=console,signal=off -serial chardev:console \
         -qmp unix:{CONTROL_SOCKET},server=on,wait=off \
         -chardev socket,id=agent,path={agent},server=on,wait=off \
         -device virtio-serial-device,max_ports=2 \
         -device virtserialport,chardev=agent,name={SERIAL_PORT_NAME} \
         -device virtio-net-device,netdev=net,mac={mac}"
    );
    for (name, readonly) in [("root", "on"), ("modules", "on"), (file::DISK, "off")] {
        args += &format!(
            " -drive id={name},file={name},if=none,format=raw,readonly={readonly},file.locking=off,werror=report \
             -device virtio-blk-device,drive={name}"
        );
    }
    args.split_whitespace().map(String::from).collect()
}

/// Makes QEMU wait for saved device state, and run once it has it.
pub fn restore_args(shape: Shape) -> Vec<String> {
    [machine_args(shape), vec!["-incoming".into(), format!("unix:{STATE_SOCKET}")]].concat()
}

/// QEMU closes the connection when it has loaded the state, and exits if it cannot.
pub async fn load_state(mut socket: UnixStream, state: &Path) -> std::io::Result<()> {
    socket.write_all(&std::fs::read(state)?).await?;
    socket.read(&mut [0]).await.map(drop)
}

/// An emulated guest reads the host's cycle counter. Left to find its rate against the emulated
/// timer, the kernel hangs whenever a busy host preempts it in the attempt.
async fn cycle_rate_khz() -> u64 {
    // Of several readings, the one least likely to have been preempted.
    let reading = || {
        let readings = (0..16).map(|_| (sys::cycles(), Instant::now(), sys::cycles()));
        readings
            .min_by_key(|(before, _, after)| after.wrapping_sub(*before))
            .map(|(cycles, time, _)| (cycles, time))
    };
    let first = reading();
    tokio::time::sleep(Duration::from_millis(100)).await;
    first.zip(reading()).map_or(0, |((cycles, time), (later_cycles, later))| {
        (later_cycles.wrapping_sub(cycles) as f64 / (later - time).as_secs_f64() / 1000.0).round()
            as u64
    })
}

async fn control(jail: &Jail) -> anyhow::Result<Qmp> {
    Qmp::over(jail.connector(CONTROL_SOCKET)().await.context("cannot reach QEMU")?).await
}

fn execute<'a>(jail: &'a Jail, command: &'static str, arguments: Value) -> Outcome<'a> {
    Box::pin(async move { control(jail).await?.execute(command, arguments).await })
}

impl Driver for Qemu {
    fn isolation(&self) -> Isolation {
        Isolation::Emulated
    }

    fn medium(&self) -> Medium {
        Medium::Serial
    }

    /// QEMU opens the file for writing even to map it privately.
    fn memory_file_mode(&self) -> u32 {
        0o666
    }

    fn forgets_saved_changes(&self) -> bool {
        false
    }

    fn saves_disk_rates(&self) -> bool {
        false
    }

    fn stand_by<'a>(&self, _: &'a Jail) -> Outcome<'a> {
        // QEMU takes its memory and disks on the command line, so it cannot start without them.
        Box::pin(async { Ok(()) })
    }

    fn boot<'a>(&self, jail: &'a Jail, shape: Shape) -> Outcome<'a> {
        Box::pin(async move {
            let khz = cycle_rate_khz().await;
            let kernel_args = format!(
                "{KERNEL_ARGS} reboot=t tsc_early_khz={khz} tsc=reliable no_timer_check \
                 {NO_CMPXCHG16B} blastwall.link=serial blastwall.disks=vda,vdb,vdc"
            );
            let mut args = machine_args(shape);
            args.extend(
                ["-kernel", "kernel", "-initrd", "initramfs", "-append", &kernel_args]
                    .map(String::from),
            );
            jail.launch(args).await
        })
    }

    fn restore<'a>(&self, jail: &'a Jail, shape: Shape, state: &'a Path) -> Outcome<'a> {
        Box::pin(async move {
            jail.launch(restore_args(shape)).await?;
            let socket = jail.connector(STATE_SOCKET)().await.context("cannot reach QEMU")?;
            load_state(socket, state).await.context("QEMU did not load the snapshot")
        })
    }

    fn freeze<'a>(&self, jail: &'a Jail) -> Outcome<'a> {
        execute(jail, "stop", json!({}))
    }

    fn thaw<'a>(&self, jail: &'a Jail) -> Outcome<'a> {
        execute(jail, "cont", json!({}))
    }

    fn save<'a>(&self, jail: &'a Jail, whole: bool) -> Outcome<'a> {
        Box::pin(async move {
            let arguments = json!({"filename": file::SAVED_STATE, "live": false});
            execute(jail, "xen-save-devices-state", arguments).await?;
            let process = jail.helper.call(Request::Memory { machine: jail.id }, None).await?;
            let to = File::options().write(true).open(jail.dir.join(file::SAVED_MEMORY))?;
            let save =
                move || private_pages::save(process.map(File::from), file::MEMORY, &to, whole);
            tokio::task::spawn_blocking(save).await?.context("cannot save the guest's memory")
        })
    }

    fn disk_grown<'a>(&self, jail: &'a Jail, bytes: u64) -> Outcome<'a> {
        execute(jail, "block_resize", json!({"device": file::DISK, "size": bytes}))
    }

    fn limit_disk<'a>(&self, jail: &'a Jail, rates: DiskRates) -> Outcome<'a> {
        let arguments = json!({
            "device": file::DISK,
            "bps": rates.bytes_per_second, "bps_rd": 0, "bps_wr": 0,
            "iops": rates.ops_per_second, "iops_rd": 0, "iops_wr": 0,
        });
        execute(jail, "block_set_io_throttle", arguments)
    }
}
