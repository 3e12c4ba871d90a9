//! Does a job in a child process that has the API process's rights and no more.

use std::io::{self, BufWriter, PipeReader, Read, Write};

use anyhow::Context;
use rustix::process::{Pid, WaitOptions, waitpid};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::host::layout::{DataDir, Layout};
use crate::sys;

const REPORT_BYTES: u64 = 16 << 20;

pub struct Child {
    pid: Pid,
    /// What the job writes. The job fails once nobody reads this.
    pub output: PipeReader,
    report: PipeReader,
}

impl Child {
    /// Needs a process without threads.
    pub fn start<T: Serialize>(
        layout: &Layout,
        job: impl FnOnce(&DataDir, &mut dyn Write) -> anyhow::Result<T>,
    ) -> anyhow::Result<Self> {
        let ((output, sink), (report, reporter)) = (io::pipe()?, io::pipe()?);
        if let Some(pid) = sys::fork()? {
            return Ok(Self { pid, output, report });
        }
        drop((output, report));
        let run = || {
            let mut sink = BufWriter::new(sink);
            let result = job(&layout.drop_root().context("cannot give up root")?, &mut sink)?;
            sink.flush()?;
            anyhow::Ok(result)
        };
        let outcome = run().map_err(|error| format!("{error:#}"));
        std::process::exit(
            serde_json::to_writer(BufWriter::new(reporter), &outcome).is_err().into(),
        )
    }

    pub fn finish<T: DeserializeOwned>(self) -> anyhow::Result<T> {
        drop(self.output);
        let mut report = Vec::new();
        self.report.take(REPORT_BYTES).read_to_end(&mut report)?;
        waitpid(Some(self.pid), WaitOptions::empty())?;
        let outcome: Result<T, String> = serde_json::from_slice(&report)
            .context("the process that copies the data was killed")?;
        outcome.map_err(anyhow::Error::msg)
    }
}
