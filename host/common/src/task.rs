//! A yield point that batches tasks which are at the same stage of their work.
//!
//! The code for a whole transaction does not fit in the CPU cache, but that for one stage does.

use std::{future::poll_fn, task::Poll};

/// Moves the current task to the back of the run queue. tokio's `yield_now` defers the task
/// differently, and gains less throughput.
pub async fn yield_to_ready_tasks() {
    let mut has_yielded = false;
    poll_fn(|cx| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
