//! Runs the same work on many targets concurrently.

use std::time::Duration;

use futures_util::{Stream, stream::FuturesUnordered};
use tokio::time::Instant;

use super::within;

pub struct Answer<T, R> {
    pub target: T,
    pub result: Result<R, String>,
    pub took: Duration,
}

/// Yields each target's result as it arrives. Each has its own timeout, so a hung target delays no
/// other.
pub fn fan_out<T, R, F: Future<Output = Result<R, String>>>(
    work: impl IntoIterator<Item = (T, Duration, F)>,
) -> impl Stream<Item = Answer<T, R>> {
    let ask = |(target, limit, work)| async move {
        let started = Instant::now();
        let result = within(limit, work).await.flatten();
        Answer { target, result, took: started.elapsed() }
    };
    work.into_iter().map(ask).collect::<FuturesUnordered<_>>()
}

#[cfg(test)]
mod tests {
    use futures_util::StreamExt;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_hung_target_delays_no_other_and_each_keeps_its_own_result() {
        let answer = |seconds, result| async move {
            tokio::time::sleep(Duration::from_secs(seconds)).await;
            result
        };
        let limit = Duration::from_secs(5);
        let work = [
            ("hung", limit, answer(999, Ok(0))),
            ("slow", limit, answer(2, Ok(2))),
            ("broken", limit, answer(1, Err("refused".to_owned()))),
        ];
        let start = Instant::now();
        let answers: Vec<_> =
            fan_out(work).map(|a| (a.target, a.result, start.elapsed().as_secs())).collect().await;
        let expected = [
            ("broken", Err("refused".to_owned()), 1),
            ("slow", Ok(2), 2),
            ("hung", Err("no answer within 5s".to_owned()), 5),
        ];
        assert_eq!(answers, expected);
    }
}
