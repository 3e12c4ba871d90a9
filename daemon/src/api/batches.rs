//! Lets a download's chunks out several at a time, so that they share a write and wake the client once.

use std::pin::Pin;
use std::time::Duration;

use futures::stream::{self, Fuse, Stream, StreamExt};
use tokio::time::{Instant, timeout_at};

/// So many of the guest's largest frames fit in hyper's buffer.
const CHUNKS: usize = 6;
/// The longest that a chunk waits for others.
const PATIENCE: Duration = Duration::from_millis(100);

pub fn in_batches<S: Stream>(chunks: S) -> impl Stream<Item = S::Item> {
    stream::unfold(Box::pin(chunks.fuse()), next_batch).flat_map(stream::iter)
}

type Chunks<S> = Pin<Box<Fuse<S>>>;

async fn next_batch<S: Stream>(mut chunks: Chunks<S>) -> Option<(Vec<S::Item>, Chunks<S>)> {
    let mut batch = vec![chunks.next().await?];
    let deadline = Instant::now() + PATIENCE;
    while batch.len() < CHUNKS
        && let Ok(Some(chunk)) = timeout_at(deadline, chunks.next()).await
    {
        batch.push(chunk);
    }
    Some((batch, chunks))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// When each chunk comes out, if it goes in at these milliseconds.
    async fn times(arrivals: &[u64]) -> Vec<u128> {
        let began = Instant::now();
        let arrive = |&ms| tokio::time::sleep_until(began + Duration::from_millis(ms));
        let chunks = in_batches(stream::iter(arrivals).then(arrive));
        chunks.map(|()| began.elapsed().as_millis()).collect().await
    }

    #[tokio::test(start_paused = true)]
    async fn a_full_batch_and_the_last_one_wait_for_nothing() {
        assert_eq!(times(&[1, 2, 3, 4, 5, 6, 7, 8]).await, [6, 6, 6, 6, 6, 6, 8, 8]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_source_holds_no_chunk_back_for_long() {
        assert_eq!(times(&[0, 60, 120, 900]).await, [100, 100, 220, 900]);
    }
}
