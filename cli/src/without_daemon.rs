//! What a client-only build has in place of the commands that work on the host itself.

pub use self::{plain as backup, plain as doctor, plain as migrate, plain as restore};

#[derive(clap::Args)]
pub struct Args {
    #[arg(hide = true, trailing_var_arg = true, allow_hyphen_values = true)]
    _any: Vec<std::ffi::OsString>,
}

fn refusal() -> anyhow::Error {
    crate::failure::hinted(
        "this build of blastwall is a client only, without the daemon",
        "install the full build here, or set BLASTWALL_URL and BLASTWALL_API_KEY to use a daemon",
    )
}

pub mod plain {
    pub use super::Args;

    pub fn main(_: Args) -> anyhow::Result<u8> {
        Err(super::refusal())
    }
}

pub mod serve {
    pub use super::Args;

    pub fn main(_: Args) -> u8 {
        crate::failure::report(&super::refusal());
        1
    }
}

pub mod setup {
    pub use super::Args;

    pub async fn main(_: Args) -> anyhow::Result<u8> {
        Err(super::refusal())
    }
}
