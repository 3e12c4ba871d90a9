//! `blastwall completions` and `blastwall man`, both made from the commands' own definitions.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Command;
use clap_complete::Shell;

use crate::console;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  source <(blastwall completions bash)")]
pub struct Completions {
    /// The shell that the script is for
    #[arg(ignore_case = true)]
    shell: Shell,
}

#[derive(clap::Args)]
#[command(after_help = "Example:\n  blastwall man | man -l -")]
pub struct Man {
    /// Write a page for each command into this directory instead
    #[arg(long, value_name = "DIR")]
    dir: Option<PathBuf>,
}

pub fn completions(args: Completions, mut command: Command) -> Result<u8> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, "blastwall", &mut script);
    console::write(rustix::stdio::stdout(), &script).map(|()| 0)
}

pub fn man(args: Man, command: Command) -> Result<u8> {
    let Some(dir) = args.dir else {
        let mut page = Vec::new();
        clap_mangen::Man::new(command).render(&mut page)?;
        return console::write(rustix::stdio::stdout(), &page).map(|()| 0);
    };
    std::fs::create_dir_all(&dir)
        .and_then(|()| clap_mangen::generate_to(command, &dir))
        .with_context(|| format!("cannot write the pages to {}", dir.display()))?;
    Ok(0)
}
