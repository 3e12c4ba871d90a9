//! The bounded look at a request's body that a GraphQL or a git rule needs.
//!
//! What is read is kept, charged to the sandbox, and sent on byte for byte if the request passes.

use std::sync::Arc;
use std::time::Duration;

use blastwall_protocol::rest::{Act, BlockedReason};
use bytes::Bytes;
use hyper::http::request::Parts;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use super::body::Upload;
use super::flight::{Allowance, Flight};
use crate::egress::inspect::{git, graphql};
use crate::egress::permit::Denial;
use crate::egress::policy::BodyNeed;

const LOOK_TIMEOUT: Duration = Duration::from_secs(60);

pub async fn acts(
    need: BodyNeed,
    head: &Parts,
    upload: &mut Upload,
    allowance: &Allowance,
    flight: &Flight,
) -> Result<Vec<Act>, Denial> {
    let looking = async {
        match need {
            BodyNeed::None => Ok(Vec::new()),
            BodyNeed::Graphql => graphql_acts(head, upload, allowance).await,
            BodyNeed::GitPush => push_acts(head, upload, allowance, flight).await,
        }
    };
    let late =
        || malformed(format!("its body took over {} seconds to read", LOOK_TIMEOUT.as_secs()));
    timeout(LOOK_TIMEOUT, looking).await.map_err(|_| late())?
}

async fn graphql_acts(
    head: &Parts,
    upload: &mut Upload,
    allowance: &Allowance,
) -> Result<Vec<Act>, Denial> {
    let too_large = || {
        malformed(format!("a GraphQL request can be judged only up to {} bytes", graphql::MAX_BODY))
    };
    if upload.declared_length() > graphql::MAX_BODY as u64 {
        return Err(too_large());
    }
    let mut kept = Kept::default();
    while let Some(chunk) = next(upload).await? {
        if kept.bytes.len() + chunk.len() > graphql::MAX_BODY {
            return Err(too_large());
        }
        kept.add(&chunk, &allowance.looked_bytes)?;
    }
    let body = Bytes::from_owner(kept);
    upload.put_back(body.clone());
    let turn = allowance.parsers.clone().acquire_owned().await.map_err(malformed)?;
    let (method, uri, headers) = (head.method.clone(), head.uri.clone(), head.headers.clone());
    let parsing = tokio::task::spawn_blocking(move || {
        let _turn = turn;
        graphql::acts(method.as_str(), uri.query(), &headers, &body)
    });
    parsing.await.map_err(|_| malformed("its body cannot be parsed"))?.map_err(malformed)
}

async fn push_acts(
    head: &Parts,
    upload: &mut Upload,
    allowance: &Allowance,
    flight: &Flight,
) -> Result<Vec<Act>, Denial> {
    let mut push = git::Push::new(&head.headers).map_err(malformed)?;
    let mut kept = Kept::default();
    while let Some(chunk) = next(upload).await? {
        kept.add(&chunk, &allowance.looked_bytes)?;
        let before = push.unpacked_bytes();
        let ended = push.feed(&chunk).map_err(malformed)?;
        flight.unpacked.lock().add(push.unpacked_bytes() - before, &allowance.looked_bytes)?;
        if let Some(acts) = ended {
            upload.put_back(Bytes::from_owner(kept));
            return Ok(acts);
        }
    }
    Err(malformed("the push ends inside its list of refs"))
}

async fn next(upload: &mut Upload) -> Result<Option<Bytes>, Denial> {
    upload.take_chunk().await.map_err(|error| malformed(format!("its body is broken: {error}")))
}

fn malformed(why: impl ToString) -> Denial {
    Denial::because(BlockedReason::Malformed, why)
}

/// A part of the sandbox's allowance, which is given back when this is dropped.
#[derive(Default)]
pub struct Charge(Option<OwnedSemaphorePermit>);

impl Charge {
    /// Refuses instead of waiting: requests that each hold a part could wait for one another.
    fn add(&mut self, bytes: usize, budget: &Arc<Semaphore>) -> Result<(), Denial> {
        let bytes = u32::try_from(bytes).unwrap_or(u32::MAX);
        let more = budget.clone().try_acquire_many_owned(bytes).map_err(|_| {
            let why = "too many of this sandbox's request bodies are waiting to be judged";
            Denial::because(BlockedReason::LimitReached, why)
        })?;
        match &mut self.0 {
            Some(charge) => charge.merge(more),
            none => *none = Some(more),
        }
        Ok(())
    }
}

/// Lasts until the last copy of the bytes has been sent or dropped.
#[derive(Default)]
struct Kept {
    bytes: Vec<u8>,
    charge: Charge,
}

impl Kept {
    fn add(&mut self, chunk: &[u8], budget: &Arc<Semaphore>) -> Result<(), Denial> {
        self.charge.add(chunk.len(), budget)?;
        self.bytes.extend_from_slice(chunk);
        Ok(())
    }
}

impl AsRef<[u8]> for Kept {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}
