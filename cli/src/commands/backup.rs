//! `blastwall backup`.

#[derive(clap::Args)]
pub struct Args {}

pub async fn main(_: Args) -> anyhow::Result<u8> {
    anyhow::bail!("not built yet")
}
