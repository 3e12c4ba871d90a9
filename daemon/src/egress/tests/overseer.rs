//! An overseer that keeps what it is told, and leaves its questions to the test.

use blastwall_protocol::rest::{EventKind, Subject};
use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use super::rig::soon;
use crate::egress::{Grounds, Overseer, Ruling};

#[derive(Default)]
pub struct Recorder {
    pub events: Mutex<Vec<EventKind>>,
    pub questions: Mutex<Vec<Question>>,
    news: Notify,
}

pub struct Question {
    pub subject: Subject,
    pub rule: Option<String>,
    pub excerpt: Option<String>,
    answer: oneshot::Sender<Ruling>,
}

impl Overseer for Recorder {
    fn report(&self, event: EventKind) {
        self.events.lock().push(event);
        self.news.notify_waiters();
    }

    fn ask(&self, subject: Subject, grounds: Grounds) -> BoxFuture<'static, Ruling> {
        let (answer, answered) = oneshot::channel();
        let Grounds { rule, excerpt, .. } = grounds;
        self.questions.lock().push(Question { subject, rule, excerpt, answer });
        self.news.notify_waiters();
        Box::pin(async { answered.await.unwrap_or(Ruling::Denied { why: String::new() }) })
    }
}

impl Recorder {
    pub async fn question(&self) -> Question {
        self.until(|| self.questions.lock().pop()).await
    }

    /// The first event that `wanted` makes something of.
    pub async fn event<T>(&self, wanted: impl Fn(&EventKind) -> Option<T>) -> T {
        self.until(|| self.events.lock().iter().find_map(&wanted)).await
    }

    async fn until<T>(&self, found: impl Fn() -> Option<T>) -> T {
        loop {
            let news = self.news.notified();
            match found() {
                Some(found) => return found,
                None => soon(news).await,
            }
        }
    }
}

impl Question {
    pub fn approve(self) {
        self.rule(Ruling::Approved { remaining: None });
    }

    pub fn rule(self, ruling: Ruling) {
        self.answer.send(ruling).unwrap();
    }

    pub async fn withdrawn(mut self) {
        soon(self.answer.closed()).await;
    }
}
