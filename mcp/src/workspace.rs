//! Finds the one sandbox that the tools work in, and makes it when it is first needed.
//!
//! Labels are the only record of which sandbox that is, so it is found again after a restart of the
//! daemon. A model cannot leave a policy or a violation behind by ending its sandbox.

use std::collections::BTreeMap;

use blastwall_protocol::rest::{
    Cause, CreateSandbox, EndReason, OnExpiry, Page, Sandbox, State, UpdateSandbox,
};
use chrono::{TimeDelta, Utc};

use crate::limits::WAIT_SECONDS;
use crate::rest::{Failure, Rest, Result, encode};
use crate::{checkpoints, turn};

/// A call puts the deadline this far off, if it could come while the call waits.
const AWAKE_SECONDS: u64 = 900;
const LIVE: &str = "starting,running,pausing,paused,resuming";

type Labels = BTreeMap<String, String>;

#[derive(Clone)]
pub enum Place {
    /// The id of a sandbox whose deadline and end are someone else's business.
    Given(String),
    /// The sandbox that has these labels.
    Own(Labels),
}

pub struct Entered {
    pub sandbox: Sandbox,
    /// What the model must be told, if the sandbox is new.
    pub news: Option<String>,
}

impl Place {
    pub(crate) async fn enter(&self, rest: &Rest) -> Result<Entered> {
        let entered = match self {
            Self::Given(id) => {
                Entered { sandbox: rest.get(&format!("sandboxes/{id}")).await?, news: None }
            }
            Self::Own(labels) => {
                let turn = turn::take(format!("{labels:?}")).await;
                let (rest, labels) = (rest.clone(), labels.clone());
                // The daemon finishes a create whose client has left. Until then, the turn must
                // keep the next call from making a second sandbox.
                let finding = tokio::spawn(async move {
                    let _turn = turn;
                    find_or_make(&rest, labels).await
                });
                finding.await.map_err(Failure::new)??
            }
        };
        // A rollback would wake it.
        if entered.sandbox.paused_for.is_some() {
            return Err(Failure::new(format!(
                "sandbox {} is paused for a violation of its policy. Only the user can resume it.",
                entered.sandbox.id
            )));
        }
        Ok(entered)
    }

    /// Destroys a sandbox that was made here, and its checkpoints.
    pub(crate) async fn leave(&self, rest: &Rest) -> Result<()> {
        let Self::Own(labels) = self else { return Ok(()) };
        let _turn = turn::take(format!("{labels:?}")).await;
        let Some(sandbox) = find(rest, labels).await? else { return Ok(()) };
        rest.delete(&format!("sandboxes/{}", sandbox.id)).await?;
        for checkpoint in checkpoints::list(rest, &sandbox.id).await? {
            checkpoints::discard(rest, &checkpoint).await?;
        }
        Ok(())
    }
}

/// The oldest that lives, since its forks have its labels too. Failing that, the last one.
async fn find(rest: &Rest, labels: &Labels) -> Result<Option<Sandbox>> {
    let filter = |(name, value)| format!("&label={}", encode(&format!("{name}={value}")));
    let filters: String = labels.iter().map(filter).collect();
    let mut page: Page<Sandbox> = rest.get(&format!("sandboxes?state={LIVE}{filters}")).await?;
    if page.items.is_empty() {
        page = rest.get(&format!("sandboxes?limit=1{filters}")).await?;
    }
    Ok(page.items.pop())
}

async fn find_or_make(rest: &Rest, labels: Labels) -> Result<Entered> {
    let last = match find(rest, &labels).await? {
        Some(sandbox) if sandbox.state != State::Ended => {
            keep_awake(rest, &sandbox).await;
            return Ok(Entered { sandbox, news: None });
        }
        last => last,
    };
    let mut request = rest.0.recipe().await?;
    request.labels.extend(labels);
    request.on_expiry = Some(OnExpiry::Pause);
    let (sandbox, news) = match last {
        Some(last) => replace(rest, last, request).await?,
        None => {
            let sandbox: Sandbox = rest.post("sandboxes", &request).await?;
            let news = format!("Started sandbox {} from `{}`.", sandbox.id, sandbox.template);
            (sandbox, news)
        }
    };
    keep_awake(rest, &sandbox).await;
    Ok(Entered { sandbox, news: Some(news) })
}

/// Unless the user ended the last one, the new one has its policy, which the user may have
/// narrowed, and starts from its newest checkpoint.
async fn replace(
    rest: &Rest,
    last: Sandbox,
    mut request: CreateSandbox,
) -> Result<(Sandbox, String)> {
    let Sandbox { id, ended, policy, .. } = last;
    if ended.as_ref().is_some_and(|ended| ended.reason == EndReason::PolicyViolation) {
        return Err(Failure::new(format!(
            "sandbox {id} was destroyed for a violation of its policy. Only the user can provide another."
        )));
    }
    let by_user = ended.as_ref().is_some_and(|ended| ended.cause == Cause::User);
    if !by_user {
        (request.policy, request.policy_name) = (Some(policy), None);
    }
    let saved = checkpoints::list(rest, &id).await?;
    let mut restored = None;
    if let Some(newest) = saved.first().filter(|_| !by_user) {
        let snapshot_id = Some(newest.snapshot_id.clone());
        let (template, vcpus, memory_mib, boot) = (None, None, None, false);
        let request =
            CreateSandbox { snapshot_id, template, vcpus, memory_mib, boot, ..request.clone() };
        restored = match rest.post::<Sandbox>("sandboxes", &request).await {
            Err(failure) if failure.is("snapshot_damaged") => None,
            made => Some((made?, format!("starts from the checkpoint `{}`", newest.name))),
        };
    }
    let (sandbox, start) = match restored {
        Some(restored) => restored,
        None => (rest.post("sandboxes", &request).await?, "has none of its files".to_owned()),
    };
    for checkpoint in &saved {
        // One that stays costs only storage, and the model must hear of its new sandbox.
        checkpoints::discard(rest, checkpoint).await.ok();
    }
    let reason = serde_json::json!(ended.map(|ended| ended.reason));
    let news = format!(
        "The earlier sandbox has ended ({}). Sandbox {} replaces it, {start}, and has no checkpoints.",
        reason.as_str().unwrap_or("unknown"),
        sandbox.id
    );
    Ok((sandbox, news))
}

/// A tenant's `lifetime_seconds` may refuse this. The sandbox then pauses sooner, and loses nothing.
async fn keep_awake(rest: &Rest, sandbox: &Sandbox) {
    let soon = Utc::now() + TimeDelta::seconds(WAIT_SECONDS as i64 + 60);
    if sandbox.expires_at.map_or(sandbox.state != State::Running, |deadline| deadline < soon) {
        let update = UpdateSandbox { ttl_seconds: Some(Some(AWAKE_SECONDS)), labels: None };
        rest.submit("PATCH", &format!("sandboxes/{}", sandbox.id), &update).await.ok();
    }
}
