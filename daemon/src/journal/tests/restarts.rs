use super::*;
use crate::id::Id;
use crate::store::ProcessRecord;

impl Rig {
    async fn start_process(&self, finished: bool) -> ProcessRecord {
        let mut process = store::tests::process();
        process.exit = process.exit.filter(|_| finished);
        self.store.save_process("a", self.record.id, &process).await.unwrap();
        self.journal.found_running(&process);
        process
    }
}

#[tokio::test]
async fn an_orderly_shutdown_loses_nothing_and_counts_go_on() {
    let mut rig = Rig::new().await;
    let traffic = [connection("example.com", Outcome::Allowed), closed("example.com")];
    traffic.iter().for_each(|kind| rig.journal.record(kind.clone()));
    rig.journals.shut_down().await;
    rig.restart().await;
    traffic.iter().for_each(|kind| rig.journal.record(kind.clone()));
    rig.journal.record(lookup("example.org"));
    let hosts = rig.receipt().await.hosts;
    assert_eq!((hosts.len(), hosts[0].allowed, hosts[0].sent_bytes), (2, 2, 6));
    assert_eq!(rig.events().await.len(), 6);
    assert_eq!(rig.journals.read(&rig.record).await.passed().await.unwrap().len(), 1);
}

#[tokio::test]
async fn ids_keep_their_order_when_the_clock_was_ahead_before_a_restart() {
    let mut rig = Rig::new().await;
    rig.journal.book.lock().ledger.last_event = "0fff0000000070008000000000000001".parse().ok();
    rig.journal.record(EventKind::Paused { reason: None });
    rig.journals.shut_down().await;
    rig.restart().await;
    rig.journal.record(EventKind::Resumed);
    assert_eq!(types(&rig.events().await), "created paused resumed");
}

#[tokio::test]
async fn commands_that_a_kill_lost_are_made_up_from_their_records() {
    let mut rig = Rig::without_writer().await;
    let whole = rig.start_process(true).await;
    rig.journal.exited(whole.id, whole.exit.as_ref().unwrap());
    // Its exit is in the journal and not in its record, so the agent will report it again.
    let ahead = rig.start_process(false).await;
    rig.journal.record(exited(ahead.id));
    rig.start_process(true).await;
    rig.journal.record(command(Id::generate(), "never stored"));
    rig.journals.write_due().await.unwrap();
    rig.start_process(true).await;
    let running = rig.start_process(false).await;

    rig.restart().await;
    rig.journal.record(exited(ahead.id));
    let endings = async || -> Vec<_> {
        rig.receipt().await.commands.iter().map(|command| command.reason).collect()
    };
    let (done, cut_off) = (Some(ExitReason::Exited), Some(ExitReason::SandboxEnded));
    assert_eq!(endings().await, [done, done, done, cut_off, done, None]);
    rig.journal.record(exited(running.id));
    assert_eq!(endings().await[5], done);
    assert_eq!(rig.events().await.len(), 1 + 2 * 6);
}

#[tokio::test]
async fn a_sandbox_that_lived_and_ended_just_before_a_kill_gets_its_events_once() {
    let mut rig = Rig::without_writer().await;
    rig.start_process(false).await;
    rig.store_ending().await;
    for _ in 0..2 {
        rig.restart().await;
        assert_eq!(types(&rig.events().await), "created command command_exited ended");
    }
}
