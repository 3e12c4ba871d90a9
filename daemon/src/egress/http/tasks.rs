//! An executor inside one connection's future. What hyper spawns on it is dropped with that future,
//! at once, where a task of the runtime would be aborted some time later.

use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio::sync::mpsc;

type Task = BoxFuture<'static, ()>;

/// The caps on streams and on requests bound the queue.
pub struct Tasks {
    queued: mpsc::UnboundedReceiver<Task>,
    running: FuturesUnordered<Task>,
}

#[derive(Clone)]
pub struct Spawner(mpsc::UnboundedSender<Task>);

impl Tasks {
    pub fn new() -> (Tasks, Spawner) {
        let (spawner, queued) = mpsc::unbounded_channel();
        (Tasks { queued, running: FuturesUnordered::new() }, Spawner(spawner))
    }

    /// Runs the tasks for as long as `work` takes.
    pub async fn beside<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = std::pin::pin!(work);
        loop {
            tokio::select! {
                biased;
                Some(task) = self.queued.recv() => self.running.push(task),
                Some(()) = self.running.next() => {}
                // Last, or a flood of streams would use up each turn and leave their tasks to pile up.
                output = &mut work => return output,
            }
        }
    }

    /// Runs the tasks until none is left.
    pub async fn finish(&mut self) {
        loop {
            self.running.extend(std::iter::from_fn(|| self.queued.try_recv().ok()));
            if self.running.next().await.is_none() {
                return;
            }
        }
    }
}

impl Spawner {
    pub fn spawn(&self, task: impl Future + Send + 'static) {
        // Without a receiver the connection is over, and so is the task.
        let _ = self.0.send(task.map(drop).boxed());
    }
}

impl<F: Future + Send + 'static> hyper::rt::Executor<F> for Spawner {
    fn execute(&self, task: F) {
        self.spawn(task);
    }
}
