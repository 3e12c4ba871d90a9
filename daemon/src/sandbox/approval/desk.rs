//! One sandbox's pending approvals, and the lasting answers that spare it new ones.

use std::collections::HashMap;
use std::mem::{Discriminant, discriminant};
use std::time::Duration;

use blastwall_protocol::rest::{Answer, Approval, Lasts, Subject};
use chrono::Utc;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::Instant;

use crate::egress::Ruling;
use crate::id::{Id, sha256};
use crate::limits;
use crate::sandbox::Result;

#[derive(Default)]
pub struct Desk(Mutex<State>);

#[derive(Default)]
struct State {
    pending: HashMap<Id, Pending>,
    /// By the subject's digest: whether it is approved, and on what terms.
    lasting: HashMap<String, (bool, Answer)>,
    /// When the current minute began, and how many were asked for in it.
    minutes: HashMap<Discriminant<Subject>, (Instant, u32)>,
}

struct Pending {
    digest: String,
    kind: Discriminant<Subject>,
    ruling: watch::Sender<Option<Ruling>>,
    responses: mpsc::Sender<Response>,
}

pub struct Response {
    pub approve: bool,
    pub answer: Answer,
    pub reply: Option<oneshot::Sender<Result<Approval>>>,
}

pub enum Intake {
    /// A lasting answer covers it.
    Ruled(Ruling),
    /// Says which limit was reached.
    Full(String),
    /// An equal connection is already held.
    Joined(watch::Receiver<Option<Ruling>>),
    Opened(watch::Receiver<Option<Ruling>>, Folder),
}

/// What the task of a pending approval holds.
pub struct Folder {
    pub ruling: watch::Sender<Option<Ruling>>,
    pub responses: mpsc::Receiver<Response>,
}

impl Desk {
    pub fn take_in(&self, id: Id, subject: &Subject) -> Intake {
        let (json, most) = (json(subject), limits::SUBJECT_BYTES);
        if json.len() > most {
            return Intake::Full(format!("it has more than {most} bytes to show an approver"));
        }
        let (digest, kind) = (sha256(&json), discriminant(subject));
        let mut state = self.0.lock();
        let covering = state.lasting.get(&digest).filter(|(_, answer)| still_holds(answer));
        if let Some((approve, answer)) = covering {
            return Intake::Ruled(ruling(*approve, answer));
        }
        // Clients open several connections for one task. One request or command is one decision.
        if matches!(subject, Subject::Connection { .. })
            && let Some(equal) = state.pending.values().find(|other| other.digest == digest)
        {
            return Intake::Joined(equal.ruling.subscribe());
        }
        let most = limits::PENDING_APPROVALS;
        if state.pending.values().filter(|other| other.kind == kind).count() >= most {
            return Intake::Full(format!("{most} approvals of this type are already pending"));
        }
        if !state.count(kind) {
            let most = limits::APPROVALS_PER_MINUTE;
            return Intake::Full(format!("{most} approvals were asked for within a minute"));
        }
        let ((ruling, waiting), (sender, responses)) = (watch::channel(None), mpsc::channel(4));
        state
            .pending
            .insert(id, Pending { digest, kind, ruling: ruling.clone(), responses: sender });
        Intake::Opened(waiting, Folder { ruling, responses })
    }

    /// Drops the response if the approval is not pending.
    pub async fn deliver(&self, id: Id, response: Response) {
        let sender = self.0.lock().pending.get(&id).map(|pending| pending.responses.clone());
        if let Some(sender) = sender {
            sender.send(response).await.ok();
        }
    }

    /// Lets nothing more join it, unless something still waits. Says whether it did.
    pub fn close_if_abandoned(&self, id: Id) -> bool {
        let pending = &mut self.0.lock().pending;
        let abandoned = pending.get(&id).is_none_or(|open| open.ruling.receiver_count() == 0);
        if abandoned {
            pending.remove(&id);
        }
        abandoned
    }

    pub fn close(&self, id: Id) {
        self.0.lock().pending.remove(&id);
    }

    /// Under a new ceiling, those who gave them may not be the ones to ask.
    pub fn forget_approved(&self) {
        self.0.lock().lasting.retain(|_, (approved, _)| !*approved);
    }

    pub fn can_remember(&self) -> bool {
        let lasting = &mut self.0.lock().lasting;
        lasting.retain(|_, (_, answer)| still_holds(answer));
        lasting.len() < limits::LASTING_ANSWERS
    }

    /// Has a lasting answer cover equal subjects: later ones, and those that are pending.
    pub fn remember(&self, subject: &Subject, approve: bool, answer: &Answer) {
        let (digest, mut state) = (sha256(&json(subject)), self.0.lock());
        for equal in state.pending.values().filter(|other| other.digest == digest) {
            let response = Response { approve, answer: answer.clone(), reply: None };
            equal.responses.try_send(response).ok();
        }
        state.lasting.insert(digest, (approve, answer.clone()));
    }
}

impl State {
    /// Counts a question, and says whether it is within the limit.
    fn count(&mut self, kind: Discriminant<Subject>) -> bool {
        let current = self.minutes.get(&kind).copied();
        let current = current.filter(|(began, _)| began.elapsed() < Duration::from_secs(60));
        let (began, asked) = current.unwrap_or((Instant::now(), 0));
        self.minutes.insert(kind, (began, asked.saturating_add(1)));
        asked < limits::APPROVALS_PER_MINUTE
    }
}

pub fn ruling(approve: bool, answer: &Answer) -> Ruling {
    if approve {
        let left = |until: chrono::DateTime<Utc>| (until - Utc::now()).to_std().unwrap_or_default();
        return Ruling::Approved { remaining: answer.until.map(left) };
    }
    let comment = answer.comment.as_ref().map(|comment| format!(": {comment}"));
    Ruling::Denied { why: format!("an approver denied it{}", comment.unwrap_or_default()) }
}

fn still_holds(answer: &Answer) -> bool {
    answer.lasts == Lasts::Life || answer.until.is_some_and(|until| until > Utc::now())
}

fn json(subject: &Subject) -> Vec<u8> {
    serde_json::to_vec(subject).expect("a subject has only strings as keys")
}

#[cfg(test)]
mod tests {
    use blastwall_protocol::rest::HttpRequest;
    use chrono::TimeDelta;

    use super::*;

    fn connection(port: u16) -> Subject {
        Subject::Connection { host: "example.com".into(), port }
    }

    fn request(path: &str) -> Subject {
        let (host, method, path) = ("example.com".into(), "DELETE".into(), path.into());
        Subject::Request(HttpRequest { host, port: 443, method, path, acts: Vec::new() })
    }

    fn answer(lasts: Lasts, seconds: Option<i64>) -> Answer {
        let until = seconds.map(|seconds| Utc::now() + TimeDelta::seconds(seconds));
        Answer { at: Utc::now(), by: "key".into(), lasts, until, comment: Some("no".into()) }
    }

    #[test]
    fn equal_connections_share_an_approval_and_equal_requests_do_not() {
        let desk = Desk::default();
        let take = |subject| desk.take_in(Id::generate(), &subject);
        assert!(matches!(take(connection(443)), Intake::Opened(..)));
        assert!(matches!(take(connection(443)), Intake::Joined(_)));
        assert!(matches!(take(connection(80)), Intake::Opened(..)));
        assert!(matches!(take(request("/a")), Intake::Opened(..)));
        assert!(matches!(take(request("/a")), Intake::Opened(..)));
    }

    #[test]
    fn a_lasting_answer_covers_equal_subjects_until_it_runs_out() {
        let desk = Desk::default();
        let take = |subject| desk.take_in(Id::generate(), &subject);
        let Intake::Opened(_, mut earlier) = take(request("/a")) else { panic!() };
        desk.remember(&request("/a"), true, &answer(Lasts::Period, Some(3600)));
        desk.remember(&request("/b"), false, &answer(Lasts::Life, None));
        desk.remember(&request("/c"), true, &answer(Lasts::Period, Some(-1)));
        assert!(earlier.responses.try_recv().unwrap().approve);
        assert!(matches!(
            take(request("/a")),
            Intake::Ruled(Ruling::Approved { remaining: Some(_) })
        ));
        assert!(
            matches!(take(request("/b")), Intake::Ruled(Ruling::Denied { why }) if why.ends_with(": no"))
        );
        assert!(matches!(take(request("/c")), Intake::Opened(..)));
        assert!(matches!(take(request("/a/")), Intake::Opened(..)));
    }

    #[test]
    fn an_approval_is_abandoned_only_when_nothing_waits_for_it() {
        let (desk, id) = (Desk::default(), Id::generate());
        let Intake::Opened(first, _folder) = desk.take_in(id, &connection(443)) else { panic!() };
        let second = desk.take_in(Id::generate(), &connection(443));
        drop(first);
        assert!(!desk.close_if_abandoned(id));
        drop(second);
        assert!(desk.close_if_abandoned(id));
    }

    #[tokio::test(start_paused = true)]
    async fn a_guest_that_floods_is_refused_and_crowds_out_no_proposal() {
        let desk = Desk::default();
        let opens = |subject: &Subject, close| {
            let id = Id::generate();
            let opened = matches!(desk.take_in(id, subject), Intake::Opened(..));
            if close {
                desk.close(id);
            }
            opened
        };
        let opened = (0..1000).filter(|_| opens(&request("/"), true)).count();
        assert_eq!(opened, limits::APPROVALS_PER_MINUTE as usize);
        tokio::time::advance(Duration::from_secs(60)).await;
        let opened = (0..1000).filter(|_| opens(&request("/"), false)).count();
        assert_eq!(opened, limits::PENDING_APPROVALS);
        assert!(!opens(
            &Subject::Connection { host: "a".repeat(limits::SUBJECT_BYTES), port: 1 },
            false
        ));
        assert!(opens(&Subject::Policy { policy: Box::default() }, false));
    }
}
