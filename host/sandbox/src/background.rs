//! Keeps long computations off the threads that serve requests.
//!
//! A guest starts on its caller's thread, which is cheapest. If it computes for several
//! consecutive ticks, it continues in time slices on low-priority threads. It then runs at full
//! speed on an idle machine, and does not delay other work on a busy one.

use std::{
    cell::Cell,
    future::poll_fn,
    pin::Pin,
    sync::{Arc, LazyLock},
    task::{Context, Poll, Waker},
};

use tokio::{
    runtime::{Builder, Handle, Runtime},
    sync::{Semaphore, oneshot},
};
use wasmtime::UpdateDeadline;

use crate::ticker::mark_guest_running;

/// The epoch interrupts that end a time slice. The first may be for a tick that passed during a
/// wait, and the second for one during which the thread was descheduled.
const INTERRUPTS_PER_SLICE: u8 = 3;

thread_local! {
    static INTERRUPT_COUNT: Cell<u8> = const { Cell::new(0) };
}

/// Used only for its blocking pool.
static BACKGROUND_RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    let mut builder = Builder::new_current_thread();
    // Only Linux keeps a priority for each thread.
    #[cfg(target_os = "linux")]
    builder.on_thread_start(|| _ = rustix::process::nice(10));
    builder.thread_name("lane").build().expect("a runtime without drivers needs no resources")
});

/// Runs `job` on a low-priority thread. A panic in `job` resumes in the caller.
pub(crate) async fn run_in_background<T: Send + 'static>(
    job: impl FnOnce() -> T + Send + 'static,
) -> T {
    let result = BACKGROUND_RUNTIME.spawn_blocking(job).await;
    result.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}

/// Tells a running guest to yield if it has exhausted its time slice. Wasmtime calls this after
/// each tick.
pub(crate) fn handle_epoch_interrupt() -> UpdateDeadline {
    mark_guest_running();
    INTERRUPT_COUNT.set(INTERRUPT_COUNT.get().saturating_add(1));
    match INTERRUPT_COUNT.get() < INTERRUPTS_PER_SLICE {
        true => UpdateDeadline::Continue(1),
        false => UpdateDeadline::Yield(1),
    }
}

/// One participant's share of the low-priority threads.
pub(crate) struct BackgroundExecutor {
    thread_count: usize,
    thread_permits: Semaphore,
    /// Each call that exhausted its latest time slice holds a clone.
    cpu_bound_calls: Arc<()>,
}

impl Default for BackgroundExecutor {
    fn default() -> Self {
        let thread_count =
            std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(2));
        Self {
            thread_count,
            thread_permits: Semaphore::new(thread_count),
            cpu_bound_calls: Arc::default(),
        }
    }
}

impl BackgroundExecutor {
    /// Runs `call` to completion, on low-priority threads for as long as it is CPU-bound.
    pub async fn run<T, F>(&self, mut call: Pin<Box<F>>) -> T
    where
        T: Send + 'static,
        F: Future<Output = T> + Send + 'static,
    {
        // Start in the background if more than `thread_count` calls of this adapter have exhausted
        // their time slice. Calls that only start there are not counted, or one slow call would
        // keep all later ones there permanently.
        let mut is_in_background = Arc::strong_count(&self.cpu_bound_calls) > self.thread_count + 1;
        let mut _cpu_bound_guard = None;
        loop {
            let slice;
            if is_in_background {
                let _permit = self.thread_permits.acquire().await;
                let main_runtime = Handle::current();
                let (slice_sender, slice_receiver) = oneshot::channel();
                run_in_background(move || {
                    // Connections and timers must be created on the main runtime, and also be
                    // dropped there if the call has timed out meanwhile.
                    let _runtime_guard = main_runtime.enter();
                    let slice = run_slice(call.as_mut(), &mut Context::from_waker(Waker::noop()));
                    drop(slice_sender.send((slice, call)));
                })
                .await;
                (slice, call) =
                    slice_receiver.await.expect("the slice is sent before the job ends");
            } else {
                slice = poll_fn(|cx| run_slice(call.as_mut(), cx).map(Poll::Ready)).await;
            }
            match slice {
                Poll::Ready(Some(output)) => return output,
                Poll::Ready(None) => {
                    is_in_background = true;
                    _cpu_bound_guard = Some(self.cpu_bound_calls.clone());
                }
                // Polling again from this task replaces the no-op waker.
                Poll::Pending => {
                    is_in_background = false;
                    _cpu_bound_guard = None;
                }
            }
        }
    }
}

/// Polls `call` for one time slice. Returns `Ready(None)` if the guest exhausted the slice, and
/// `Pending` if it is waiting.
fn run_slice<T>(call: Pin<&mut impl Future<Output = T>>, cx: &mut Context) -> Poll<Option<T>> {
    mark_guest_running();
    INTERRUPT_COUNT.set(0);
    match call.poll(cx) {
        Poll::Pending if INTERRUPT_COUNT.get() >= INTERRUPTS_PER_SLICE => Poll::Ready(None),
        other => other.map(Some),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn short_call_runs_inline_while_background_threads_are_busy() {
        let executor = BackgroundExecutor::default();
        let _all_permits = executor.thread_permits.acquire_many(executor.thread_count as u32).await;
        let thread_id = executor.run(Box::pin(async { std::thread::current().id() }));
        assert_eq!(
            futures_util::FutureExt::now_or_never(thread_id),
            Some(std::thread::current().id())
        );
    }

    #[tokio::test]
    async fn call_cancelled_in_background_is_dropped_on_the_main_runtime() {
        /// Spawns a task when it is dropped, as a database connection does.
        struct SpawnsOnDrop(Option<oneshot::Sender<()>>);
        impl Drop for SpawnsOnDrop {
            /// Spawns a task that signals the drop, which panics outside a Tokio runtime.
            fn drop(&mut self) {
                let dropped_sender = self.0.take();
                tokio::spawn(async { dropped_sender.unwrap().send(()) });
            }
        }
        let (dropped_sender, dropped_receiver) = oneshot::channel();
        let (entered_sender, entered_receiver) = oneshot::channel();
        let (resume_sender, resume_receiver) = std::sync::mpsc::channel::<()>();
        let guard = SpawnsOnDrop(Some(dropped_sender));
        let mut entered_sender = Some(entered_sender);
        let call = poll_fn(move |_| {
            if std::thread::current().name() == Some("lane") {
                let _ = (
                    entered_sender.take().map(|sender| sender.send(())),
                    resume_receiver.recv(),
                    &guard,
                );
            }
            INTERRUPT_COUNT.set(INTERRUPTS_PER_SLICE);
            Poll::<()>::Pending
        });
        let executor = BackgroundExecutor::default();
        tokio::select! {
            () = executor.run(Box::pin(call)) => {}
            _ = entered_receiver => {}
        }
        drop(resume_sender);
        let dropped_receiver =
            tokio::time::timeout(std::time::Duration::from_secs(20), dropped_receiver).await;
        assert_eq!(dropped_receiver, Ok(Ok(())));
    }
}
