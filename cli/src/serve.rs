//! `blastwall serve`, and the flags and variables that override the configuration file.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::Result;
use blastwall_daemon::config::{Config, File, OnShutdown, VmmKind};
use blastwall_daemon::host::layout::InUse;
use blastwall_daemon::serve::{self, Mode};
use blastwall_protocol::rest::SecretValue;
use clap::ValueEnum;

use crate::console;
use crate::options::Vmm;

pub const AGENT: &[u8] = include_bytes!(env!("BLASTWALL_AGENT"));
/// `EX_TEMPFAIL`: the state directory may be free later.
const IN_USE: u8 = 75;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    host: HostArgs,
    /// The address of the API [default: 127.0.0.1:7420]
    #[arg(long, env = "BLASTWALL_LISTEN", value_name = "ADDRESS")]
    listen: Option<SocketAddr>,
    /// What becomes of running sandboxes when the daemon stops [default: keep]
    #[arg(long, env = "BLASTWALL_ON_SHUTDOWN", ignore_case = true)]
    on_shutdown: Option<Shutdown>,
    /// Let this name resolve to a private address, for sandboxes that allow it
    #[arg(long, value_name = "HOST")]
    allow_private: Vec<String>,
    /// Where the other nodes of its cluster reach this one [default: `cluster.advertise`]
    #[arg(long, env = "BLASTWALL_ADVERTISE", value_name = "HOST")]
    advertise: Option<String>,
    /// Its name in its cluster [default: `cluster.name`, or the host's name]
    #[arg(long, env = "BLASTWALL_NODE_NAME", value_name = "NAME")]
    node_name: Option<String>,
    /// Build the guest images and exit
    #[arg(long)]
    images_only: bool,
    #[arg(long, hide = true)]
    private: bool,
}

#[derive(clap::Args)]
pub struct StateArgs {
    /// The configuration file [default: /etc/blastwall/config.toml, if it exists]
    #[arg(long, env = "BLASTWALL_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where everything is kept [default: /var/lib/blastwall]
    #[arg(long, env = "BLASTWALL_STATE_DIR", value_name = "DIR")]
    state_dir: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct HostArgs {
    #[command(flatten)]
    state: StateArgs,
    /// Where guest images are cached [default: `images` in the state directory]
    #[arg(long, env = "BLASTWALL_IMAGE_DIR", value_name = "DIR")]
    image_dir: Option<PathBuf>,
    /// What runs the guests; QEMU emulates, and is no security boundary [default: firecracker]
    #[arg(long, env = "BLASTWALL_VMM", ignore_case = true)]
    vmm: Option<Vmm>,
    /// A Firecracker to use in place of the pinned release
    #[arg(long, env = "BLASTWALL_FIRECRACKER", value_name = "FILE")]
    firecracker: Option<PathBuf>,
    /// Its jailer [default: `jailer` beside it]
    #[arg(long, env = "BLASTWALL_JAILER", value_name = "FILE")]
    jailer: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Shutdown {
    Keep,
    Drain,
}

impl StateArgs {
    pub fn load(self) -> Result<(Config, File)> {
        let file = File::read(self.config.as_deref())?;
        let mut config: Config = file.parse()?;
        config.state_dir = self.state_dir.unwrap_or(config.state_dir);
        // No flag, since any user can read a command line.
        let url = std::env::var("BLASTWALL_DATABASE_URL").ok().filter(|url| !url.trim().is_empty());
        config.database_url = url.map(SecretValue).or(config.database_url);
        Ok((config, file))
    }
}

impl HostArgs {
    pub fn load(self) -> Result<(Config, File)> {
        let (mut config, file) = self.state.load()?;
        config.image_dir = self.image_dir.or(config.image_dir);
        config.firecracker.binary = self.firecracker.or(config.firecracker.binary);
        config.firecracker.jailer = self.jailer.or(config.firecracker.jailer);
        config.vmm = match self.vmm {
            Some(Vmm::Firecracker) => VmmKind::Firecracker,
            Some(Vmm::Qemu) => VmmKind::Qemu,
            None => config.vmm,
        };
        Ok((config, file))
    }
}

pub fn main(args: Args) -> u8 {
    let private = args.private;
    match serve(args) {
        Ok(()) => 0,
        // The client of a private daemon then uses the other one.
        Err(error) if error.is::<InUse>() && private => IN_USE,
        Err(error) => report(&error),
    }
}

/// These errors are the host's own, and may point into a file over several lines.
pub fn report(error: &anyhow::Error) -> u8 {
    format!("error: {error:#}").lines().for_each(console::say);
    if error.is::<InUse>() { IN_USE } else { 1 }
}

fn serve(args: Args) -> Result<()> {
    let (mut config, file) = args.host.load()?;
    if args.images_only {
        return serve::build_images(&config);
    }
    config.listen = args.listen.unwrap_or(config.listen);
    if let Some(cluster) = &mut config.cluster {
        cluster.advertise = args.advertise.or(cluster.advertise.take());
        cluster.name = args.node_name.or(cluster.name.take());
    }
    config.on_shutdown = match args.on_shutdown {
        Some(Shutdown::Keep) => OnShutdown::Keep,
        Some(Shutdown::Drain) => OnShutdown::Drain,
        None => config.on_shutdown,
    };
    args.allow_private.iter().for_each(|host| config.egress.allow_private(host));
    let Err(error) =
        serve::run(config, file, AGENT, if args.private { Mode::Private } else { Mode::Service });
    Err(error)
}
