//! A scripted adapter, which calls the simulated participants over an unreliable network.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use assent_capabilities::{
    CallResult, Description, Grants, Invocation, LoadedAdapter, Loader, Operation, Source, Wasm,
    compute_digest,
};
use assent_common::secret::SecretSource;
use assent_protocol::{Call, CallKind, Json, Mode, Reason, Reply, Transaction};
use futures_util::future::BoxFuture;
use tokio::time::{Instant, sleep, timeout_at};

use crate::{
    database::Network,
    participants::{
        CALL_TIMEOUT, OPERATIONS, SETTLE_MILLIS, SentRequest, create_reason,
        parse_idempotent_phases,
    },
    process::Process,
    rng::{random_bool, random_millis, random_number},
};

/// Loads a [`ScriptedAdapter`] instead of a WebAssembly component, for one process.
pub struct ScriptedLoader(pub Arc<Process>);

/// An adapter that calls the simulated participants, with random faults.
struct ScriptedAdapter {
    process: Arc<Process>,
    description: Description,
    settings: Json,
}

/// How long the adapter waits for the reply to an invocation.
fn get_timeout(Invocation { transaction, call, .. }: &Invocation) -> Duration {
    let Transaction { plan, .. } = transaction;
    match call.kind {
        CallKind::Attempt => {
            plan.participants[call.step].get_reply_timeout(plan.steps()[call.step].mode, call.phase)
        }
        CallKind::Resolve => CALL_TIMEOUT,
    }
}

impl Loader for ScriptedLoader {
    /// Returns the same placeholder bytes for every source.
    fn fetch<'a>(
        &'a self,
        _: &'a Source,
        _: Option<&'a SecretSource>,
    ) -> BoxFuture<'a, Result<Wasm>> {
        Box::pin(async { Ok(Wasm { bytes: "script".into(), digest: compute_digest(b"script") }) })
    }

    /// Creates a scripted adapter with `settings`. Panics if `wasm` does not match its digest.
    fn load<'a>(
        &'a self,
        wasm: &'a Wasm,
        settings: &'a Json,
        _: &'a Grants,
    ) -> BoxFuture<'a, Result<Box<dyn LoadedAdapter>>> {
        let describe_operation = |name: &str| Operation {
            name: Some(name.into()),
            modes: vec![Mode::TwoPhase, Mode::Saga, Mode::Pivot, Mode::Deferred],
            idempotent: parse_idempotent_phases(name),
        };
        let description = Description {
            operations: OPERATIONS.map(describe_operation).into(),
            uses_locks: true,
            ..Description::default()
        };
        let adapter =
            ScriptedAdapter { process: self.0.clone(), description, settings: settings.clone() };
        assert_eq!(compute_digest(&wasm.bytes), wasm.digest, "the store lost a component");
        Box::pin(async { Ok(Box::new(adapter) as _) })
    }
}

impl LoadedAdapter for ScriptedAdapter {
    /// Returns the fixed description, which lists `OPERATIONS` in every mode.
    fn description(&self) -> &Description {
        &self.description
    }

    /// Returns the step's `resource_id`, if it has one, as its only lock key.
    fn get_lock_keys<'a>(
        &'a self,
        invocation: &'a Invocation<'a>,
    ) -> BoxFuture<'a, Result<Vec<String>, Reason>> {
        let step = &invocation.transaction.plan.steps()[invocation.call.step];
        Box::pin(async { Ok(step.resource_id.iter().cloned().collect()) })
    }

    /// Sends `invocation` to the simulated participant, with random delays and process freezes.
    /// A timeout or broken connection gives an interrupted reply.
    fn call<'a>(&'a self, invocation: Invocation<'a>) -> BoxFuture<'a, CallResult> {
        Box::pin(async move {
            let kind = invocation.call.kind;
            let deadline = Instant::now() + get_timeout(&invocation);
            let environment = &self.process.environment;
            sleep(if environment.schedule.should_inject_fault(0.1) {
                random_millis(0..200)
            } else {
                random_millis(0..3)
            })
            .await;
            // The worst time to freeze: on resuming, the process sends before its timer fires.
            if environment.schedule.should_inject_fault(0.01) {
                let duration = random_millis(1..6000);
                environment
                    .log
                    .append(format_args!("a node that is about to send freezes for {duration:?}"));
                *self.process.frozen_until.lock() = Instant::now() + duration;
            }
            self.process.wait_until_running().await;
            let reply = timeout_at(deadline, self.send_call(invocation)).await.ok().flatten();
            self.process.wait_until_running().await;
            let is_available = reply.is_none().then_some(false);
            let reply = reply.unwrap_or_else(|| Reply::interrupted(kind, create_reason()));
            CallResult { is_available, ..reply.into() }
        })
    }
}

impl ScriptedAdapter {
    /// Sends `invocation` to its participant, with random faults. `None` if the connection broke.
    async fn send_call(&self, invocation: Invocation<'_>) -> Option<Reply> {
        let call_timeout = get_timeout(&invocation);
        let Invocation { transaction, call, send_by, .. } = invocation;
        let environment = &self.process.environment;
        if send_by.has_passed() {
            return Some(Reply::not_sent(call.kind, create_reason()));
        }
        let Call { step, kind, phase, attempt, .. } = call;
        let label = format!("{}/{step} {kind:?} {phase} {attempt}", transaction.id);
        let request = SentRequest {
            call: call.clone(),
            sent_at: environment.log.append(format_args!("{label} is sent")),
            version_id: transaction.plan.participants[*step].version_id,
            settings: self.settings.as_str().into(),
        };
        environment.ledgers.lock().step_record(&transaction.id, *step).requests.push(request);

        let (delay, is_disconnected) = match environment
            .schedule
            .should_inject_fault(environment.schedule.call_fault_rate)
            .then(|| random_number(0..4))
        {
            None => (random_millis(1..20), false),
            Some(0) => return None,
            Some(1) => (random_millis(1..20), true),
            // Later than `settle` allows once the connection has closed, but it is still open.
            Some(2) if !environment.schedule.has_clock_steps => {
                (random_millis(1..call_timeout.as_millis() as usize), false)
            }
            Some(_) => (random_millis(1..SETTLE_MILLIS), random_bool(0.5)),
        };
        environment.ledgers.lock().in_flight_count += 1;
        let environment = environment.clone();
        let transaction = transaction.clone();
        let call = call.clone();
        let delivery = tokio::spawn(async move {
            sleep(delay).await;
            let log_position = environment.log.append(format_args!("{label} arrives"));
            let reply = environment.ledgers.lock().handle_call(
                &environment.schedule,
                &transaction,
                &call,
                log_position,
            );
            sleep(if environment.schedule.should_inject_fault(0.1) {
                random_millis(0..200)
            } else {
                random_millis(0..5)
            })
            .await;
            reply
        });
        if is_disconnected { None } else { Some(delivery.await.unwrap()) }
    }
}
