//! Runs an adapter's calls: acquires an instance, calls its export under the step's timeouts, and
//! converts the result to a reply. A trap or a timeout also ends in a reply.

use std::{
    pin::{Pin, pin},
    sync::Arc,
    time::Duration,
};

use anyhow::anyhow;
use assent_capabilities::{CallResult, CallTag, Description, Grants, Invocation, LoadedAdapter};
use assent_common::fair_pool::Reservation;
use assent_protocol::{CallKind, ErrorCode, Json, Reason, Reply, limits};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout, timeout_at};

use crate::{
    Component,
    background::BackgroundExecutor,
    cache::TokenCache,
    convert,
    http::{LatestExchange, RequestCounts},
    instance::Instance,
    sql::SqlSession,
    trap::convert_trap_to_reason,
};

const DESCRIBE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long an unused instance is kept for reuse.
const INSTANCE_IDLE_TIMEOUT: Duration = Duration::from_secs(10);

/// A compiled component with one participant's settings, token cache and idle instances.
pub struct Adapter {
    /// What `describe` returned for the settings.
    pub description: Description,
    pub component: Arc<Component>,
    settings: Json,
    cache: Arc<TokenCache>,
    executor: BackgroundExecutor,
    /// Reusable instances, each with the time it became idle. The most recently used is last.
    idle_instances: Mutex<Vec<(Instant, Instance, Reservation)>>,
}

impl Adapter {
    /// Creates the adapter by running the component's `describe` on `settings`. That call gets the
    /// memory limit of `grants`, and none of its capabilities.
    pub fn new(
        component: Arc<Component>,
        settings: Json,
        grants: &Grants,
    ) -> BoxFuture<'_, anyhow::Result<Self>> {
        // Boxed, so that its code is generated in this crate and not in each caller's.
        Box::pin(Self::describe_and_create(component, settings, grants))
    }

    /// Runs `describe` of `component` on `settings`, and creates the adapter with the result.
    async fn describe_and_create(
        component: Arc<Component>,
        settings: Json,
        grants: &Grants,
    ) -> anyhow::Result<Self> {
        let cache = Arc::<TokenCache>::default();
        let mut store = component.create_store(grants.without_capabilities(), cache.clone());
        let log = store.data().outbound.log.clone();
        let owned_component = component.clone();
        let settings_json = settings.as_str().to_owned();
        let describe = async move {
            let (instance, exports) = owned_component.instantiate(&mut store).await?;
            let wit_description = exports
                .assent_adapter_participant()
                .call_describe(&mut store, &settings_json)
                .await?;
            let refinements = owned_component.refinements;
            Ok(Description {
                minimum_settle_ms: refinements
                    .get_minimum_settle(&mut store, instance, &settings_json)
                    .await?,
                uses_locks: refinements.uses_locks(&mut store, instance, &settings_json).await?,
                ..wit_description.into()
            })
        };
        let executor = BackgroundExecutor::default();
        let description =
            run_query(&executor, DESCRIBE_TIMEOUT, describe).await.map_err(|reason| {
                let logged = log
                    .take()
                    .map(|log| format!("; the adapter logged {log:?}"))
                    .unwrap_or_default();
                anyhow!("the adapter's `describe` failed: {}{logged}", reason.message)
            })?;
        Ok(Self {
            description,
            component,
            settings,
            cache,
            executor,
            idle_instances: Mutex::default(),
        })
    }

    /// Runs `get-lock-keys` in a new instance without capabilities, and validates the keys.
    async fn compute_lock_keys(&self, invocation: &Invocation<'_>) -> Result<Vec<String>, Reason> {
        let Invocation { transaction, call, grants, .. } = *invocation;
        let mut store =
            self.component.create_store(grants.without_capabilities(), self.cache.clone());
        let argument = convert::to_wit_call(transaction, call, &self.settings);
        let component = self.component.clone();
        let compute = async move {
            let (instance, _) = component.instantiate(&mut store).await?;
            component.refinements.get_lock_keys(&mut store, instance, &argument).await
        };
        let time_limit = transaction.plan.participants[call.step].policy.call_timeout;
        let keys = run_query(&self.executor, time_limit, compute).await?;
        let is_valid = |key: &String| (1..=limits::MAX_TEXT_BYTES).contains(&key.len());
        if keys.len() > limits::MAX_LOCKS || !keys.iter().all(is_valid) {
            let message = format!(
                "`get-lock-keys` may return at most {} keys, of 1 to {} bytes each",
                limits::MAX_LOCKS,
                limits::MAX_TEXT_BYTES
            );
            return Err(Reason::new(ErrorCode::BadOutput, message));
        }
        Ok(keys)
    }

    /// Runs `invocation` in an instance, which is then kept for reuse if it is eligible.
    async fn run_call(&self, invocation: Invocation<'_>) -> CallResult {
        let Invocation { transaction, call, grants, .. } = invocation;
        let tag = CallTag { kind: call.kind, phase: call.phase, attempt: call.attempt };
        if grants.memory.is_under_pressure() {
            let message = "the participant's running calls use half of its `limits.total_memory`, or of \
                       its share of the node's memory";
            return Reply::not_sent(call.kind, Reason::new(ErrorCode::Busy, message)).into();
        }
        let mut instance = self.acquire_instance(grants);
        let log = instance.store.data().outbound.log.clone();
        let argument = convert::to_wit_call(transaction, call, &self.settings);
        let sql = SqlSession::for_invocation(&invocation);
        let component = instance.exports.is_none().then(|| self.component.clone());
        let requests = instance.store.data().outbound.sender.requests.clone();
        let mode = transaction.plan.steps()[call.step].mode;
        let refinements = self.component.refinements;
        let is_action = call.phase == mode.action_phase();
        let call_future = Box::pin(async move {
            if let Some(component) = component {
                match Box::pin(component.instantiate(&mut instance.store)).await {
                    Ok(exports) => instance.exports = Some(exports),
                    Err(trap) => {
                        return (
                            Err(Reply::not_sent(tag.kind, convert_trap_to_reason(&trap))),
                            None,
                            instance,
                        );
                    }
                }
            }
            let sender = instance.store.data_mut().outbound.open_for_call(tag, invocation.send_by);
            instance.store.data_mut().sql = sql;
            let mut reply = sender.drive_guest(pin!(instance.call_export(tag, &argument))).await;
            let mut is_available = None;
            if let Ok(failure) = &mut reply
                && failure.is_failure()
            {
                match Box::pin(instance.refine_failure(refinements, failure, is_action)).await {
                    Ok(refined) => is_available = refined,
                    Err(trap) => reply = Err(trap),
                }
            }
            let sql = &mut instance.store.data_mut().sql;
            sql.end_call().await;
            let is_available = is_available.or(sql.is_available);
            let reply = reply.map(|reply| sql.mark_pool_exhausted(reply));
            let reply =
                reply.map_err(|trap| Reply::interrupted(tag.kind, convert_trap_to_reason(&trap)));
            (reply, is_available, instance)
        });

        let participant = &transaction.plan.participants[call.step];
        let reply_timeout = match call.kind {
            CallKind::Attempt => participant.get_reply_timeout(mode, call.phase),
            CallKind::Resolve => participant.policy.call_timeout,
        };
        let call_future = pin!(self.executor.run(call_future));
        let result = run_with_timeouts(
            call_future,
            participant.policy.call_timeout,
            reply_timeout,
            &requests,
        );
        let (reply, is_available, mut instance) = match result.await {
            Ok(result) => result,
            Err(reason) => {
                return CallResult {
                    reply: Reply::interrupted(call.kind, reason),
                    log: log.take(),
                    memory_bytes: None,
                    is_available: Some(false),
                    response_memory: None,
                };
            }
        };
        let LatestExchange { is_participant_available, response_memory } =
            requests.take_latest_exchange();
        let is_available = is_available.or(is_participant_available);
        let guest = instance.store.data_mut();
        let log = log.take();
        let memory_bytes = Some(guest.memory_limiter.memory_bytes);
        if self.description.reusable
            && reply.is_ok()
            && guest.is_reusable()
            && let Some(reservation) = grants.memory.try_reserve_idle_slot()
        {
            self.idle_instances.lock().push((Instant::now(), instance, reservation));
        }
        CallResult {
            reply: reply.unwrap_or_else(|reply| reply),
            log,
            memory_bytes,
            is_available,
            response_memory,
        }
    }

    /// Returns an idle instance that has the same `grants`, or else a new one.
    fn acquire_instance(&self, grants: &Arc<Grants>) -> Instance {
        // An instance from before a config reload may hold grants that have been revoked.
        while let Some((_, mut instance, _)) = { self.idle_instances.lock().pop() } {
            if Arc::ptr_eq(&instance.store.data().outbound.sender.grants, grants) {
                instance.store.set_epoch_deadline(1);
                return instance;
            }
        }
        let store = self.component.create_store(grants.clone(), self.cache.clone());
        Instance { store, exports: None }
    }
}

impl LoadedAdapter for Adapter {
    /// Returns the description that the component gave when it was loaded.
    fn description(&self) -> &Description {
        &self.description
    }

    /// Asks the component for the lock keys of the step in `invocation`.
    fn get_lock_keys<'a>(
        &'a self,
        invocation: &'a Invocation<'a>,
    ) -> BoxFuture<'a, Result<Vec<String>, Reason>> {
        Box::pin(self.compute_lock_keys(invocation))
    }

    /// Runs `invocation` in a sandboxed instance of the component.
    fn call<'a>(&'a self, invocation: Invocation<'a>) -> BoxFuture<'a, CallResult> {
        Box::pin(self.run_call(invocation))
    }

    /// Drops the instances idle for over `INSTANCE_IDLE_TIMEOUT`, after releasing the lock.
    fn drop_idle_instances(&self) {
        let mut idle_instances = self.idle_instances.lock();
        let expired_count = idle_instances
            .partition_point(|(idle_since, ..)| idle_since.elapsed() > INSTANCE_IDLE_TIMEOUT);
        let expired: Vec<_> = idle_instances.drain(..expired_count).collect();
        drop((idle_instances, expired));
    }
}

/// Runs `query`, a guest call that sends no request, on `executor` for at most `time_limit`.
async fn run_query<T: Send + 'static>(
    executor: &BackgroundExecutor,
    time_limit: Duration,
    query: impl Future<Output = wasmtime::Result<T>> + Send + 'static,
) -> Result<T, Reason> {
    let build_timeout_reason = |_| {
        Reason::new(ErrorCode::CallTimeout, format!("the adapter gave no answer in {time_limit:?}"))
    };
    let result =
        timeout(time_limit, executor.run(Box::pin(query))).await.map_err(build_timeout_reason)?;
    result.map_err(|trap| convert_trap_to_reason(&trap))
}

/// Runs `call` for `call_timeout`. If `requests` then shows a request in flight, the call continues
/// until its reply is processed, for at most `reply_timeout` in total. An error is a timeout.
async fn run_with_timeouts<T>(
    mut call: Pin<&mut impl Future<Output = T>>,
    call_timeout: Duration,
    reply_timeout: Duration,
    requests: &RequestCounts,
) -> Result<T, Reason> {
    let started_at = Instant::now();
    let mut deadline = started_at + call_timeout;
    let last_deadline = started_at + reply_timeout;
    let mut was_waiting = false;
    let (setting, time_limit) = loop {
        if let Ok(output) = timeout_at(deadline, call.as_mut()).await {
            return Ok(output);
        }
        let is_waiting = requests.has_request_in_flight();
        if reply_timeout == call_timeout || !(is_waiting || was_waiting) {
            break ("call_timeout", call_timeout);
        } else if deadline == last_deadline {
            break ("reply_timeout", reply_timeout);
        }
        was_waiting = is_waiting;
        deadline = last_deadline.min(deadline + call_timeout);
    };
    let message = format!("the adapter did not answer within its `{setting}` of {time_limit:?}");
    Err(Reason::new(ErrorCode::CallTimeout, message))
}
