//! Keeps one task running for each job source and each sink of the current config.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use assent_common::supervisor::supervise;
use assent_engine::{Deployment, Engine};
use assent_store::Store;
use futures_util::future::BoxFuture;
use tokio_util::task::AbortOnDropHandle;

use crate::{events::run_sink_relay, poller::run_job_poller};

/// Runs one supervised task for each job source and each sink of `engine`, following config
/// reloads. `store` is the engine's store. Dropping the future aborts the tasks.
pub fn run_relays(engine: Arc<Engine>, store: Arc<Store>) -> BoxFuture<'static, ()> {
    // Boxed, so that the future's code is generated in this crate and not in each caller's.
    Box::pin(async move {
        tokio::join!(
            run_task_per_entry(
                &engine,
                &store,
                |deployment| &deployment.jobs,
                "job-source",
                run_job_poller
            ),
            run_task_per_entry(
                &engine,
                &store,
                |deployment| &deployment.sinks,
                "sink",
                run_sink_relay
            ),
        );
    })
}

/// Keeps one `run_task` running for each entry that `get_entries` returns for the current
/// deployment. When a reload replaces an entry, its task is aborted and a new one takes over, as
/// after a restart.
async fn run_task_per_entry<T: Send + Sync + 'static, F: Future<Output = ()> + Send + 'static>(
    engine: &Arc<Engine>,
    store: &Arc<Store>,
    get_entries: fn(&Deployment) -> &BTreeMap<String, Arc<T>>,
    task_name: &'static str,
    run_task: fn(Arc<Engine>, Arc<Store>, Arc<T>) -> F,
) {
    let mut deployments = engine.registry().subscribe();
    let mut tasks = HashMap::new();
    loop {
        let entries = get_entries(&deployments.borrow_and_update()).clone();
        tasks.retain(|name, (running, _)| {
            entries.get(name).is_some_and(|current| Arc::ptr_eq(current, running))
        });
        for (name, entry) in entries {
            tasks.entry(name).or_insert_with(|| {
                let engine = engine.clone();
                let store = store.clone();
                let running = entry.clone();
                let start = move || run_task(engine.clone(), store.clone(), running.clone());
                let task = tokio::spawn(supervise(task_name, start));
                (entry, AbortOnDropHandle::new(task))
            });
        }
        if deployments.changed().await.is_err() {
            return;
        }
    }
}
