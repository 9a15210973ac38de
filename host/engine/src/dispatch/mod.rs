//! Executes one call to a participant: acquires locks and slots, then runs the adapter.

mod adapter_locks;

use std::{collections::HashSet, sync::Arc};

use assent_capabilities::{CallResult, Invocation};
use assent_common::{
    budgets::BUDGETS,
    fair_pool::{FairPool, Holder, compute_hash},
    lease::{Lease, SendDeadline},
};
use assent_protocol::{
    Call, ErrorCode, Reason, Reply, Resolution, Step, Survey, SurveyResult, Transaction,
};
use assent_store::Store;
use tokio::time::{Instant, timeout_at};

use self::adapter_locks::acquire_adapter_locks;
use crate::{
    admission::TransactionMemory,
    cluster::{ClusterSettings, LocalNode},
    deployment::Registry,
    limiter::{Availability, BreakerChange, CallPermit},
    scheduling::QueueTable,
    telemetry::Telemetry,
};

/// A call's payloads are copied into the argument, the guest and the request.
const PAYLOAD_COPIES: usize = 4;

/// The reason for a call, which determines the checks that apply to it.
#[derive(Clone, Copy)]
pub(crate) enum CallPurpose<'a> {
    /// The state machine requested the call for a step.
    Step { permit: Option<&'a CallPermit>, memory: &'a TransactionMemory },
    /// A read-only `resolve` whose result is applied later. It ignores locks and a store hold.
    Survey,
    /// Like `Survey`, but nothing is stored.
    DryRunSurvey,
}

/// Makes calls to participants, within their limits and the memory budget for calls.
pub(crate) struct Dispatcher {
    store: Arc<Store>,
    node: Arc<LocalNode>,
    settings: Arc<ClusterSettings>,
    registry: Arc<Registry>,
    queues: Arc<QueueTable>,
    telemetry: Arc<Telemetry>,
    /// The instances, connections and inputs of running calls, by participant.
    call_memory: FairPool,
}

impl Dispatcher {
    pub fn new(
        store: &Arc<Store>,
        node: &Arc<LocalNode>,
        settings: &Arc<ClusterSettings>,
        registry: &Arc<Registry>,
        queues: &Arc<QueueTable>,
        telemetry: &Arc<Telemetry>,
    ) -> Arc<Self> {
        Arc::new(Self {
            store: store.clone(),
            node: node.clone(),
            settings: settings.clone(),
            registry: registry.clone(),
            queues: queues.clone(),
            telemetry: telemetry.clone(),
            call_memory: FairPool::new(BUDGETS.call_bytes),
        })
    }

    /// Makes `call` on the step's pinned version, under the current grants and limits. A call that
    /// cannot be sent, for example because `lease` has expired, gets a not-sent reply.
    pub async fn call_participant(
        &self,
        transaction: &Transaction,
        call: &Call,
        lease: Arc<Lease>,
        purpose: CallPurpose<'_>,
    ) -> CallResult {
        let Step { participant: name, mode, .. } = &transaction.plan.steps()[call.step];
        let started_at = Instant::now();
        let (permit, memory) = match purpose {
            CallPurpose::Step { permit, memory } => (permit, Some(memory)),
            CallPurpose::Survey | CallPurpose::DryRunSurvey => (None, None),
        };
        let is_step = memory.is_some();
        let create_not_sent_reply =
            |cause, message: String| Reply::not_sent(call.kind, Reason::new(cause, message));
        let get_participant = || self.registry.get_participant(name);
        let create_removed_result = || {
            let message =
                format!("{name} is no longer in the config; put it back to finish this step");
            create_not_sent_reply(ErrorCode::ParticipantRemoved, message).into()
        };
        let Some(participant) = get_participant() else { return create_removed_result() };
        let pinned = &transaction.plan.participants[call.step];
        let version = match self.registry.load_version(pinned.version_id, &participant.grants).await
        {
            Ok(version) => version,
            Err(message) => {
                let message = format!("the pinned adapter cannot be loaded: {message:#}");
                return create_not_sent_reply(ErrorCode::AdapterUnavailable, message).into();
            }
        };
        let adapter = version.adapter.get().expect("just loaded");

        // Waiting may use half of `call_timeout`, which leaves the other half to the adapter.
        let send_by =
            SendDeadline { at: self.store.clock.to_instant(call.send_by), lease: Some(lease) };
        let wait_deadline = send_by.at - pinned.policy.call_timeout / 2;
        let acquire_locks = |deadline| {
            let grants = &participant.grants;
            let send_by = send_by.clone();
            let invocation = Invocation { transaction, call, grants, send_by };
            Box::pin(acquire_adapter_locks(
                &self.store,
                &self.node,
                adapter.as_ref(),
                invocation,
                deadline,
            ))
        };
        let uses_locks = pinned.uses_locks == Some(true);
        if uses_locks
            && is_step
            && let Err(reply) = acquire_locks(wait_deadline).await
        {
            return reply.into();
        }
        let acquire_slots = async {
            let caller = Holder::new(transaction.plan.caller.as_str());
            let slots =
                participant.limiter.acquire_slots(call, caller, *mode, wait_deadline).await?;
            let reserve = self.call_memory.reserve(
                Holder::new(name).with_member((caller, call.is_second_phase)),
                get_call_cost(call),
            );
            let message = "the participant's calls use all of its share of the node's instances, \
                       descriptors and memory";
            let call_memory = timeout_at(wait_deadline, reserve).await;
            Ok((
                slots,
                call_memory.map_err(|_| create_not_sent_reply(ErrorCode::Busy, message.into()))?,
            ))
        };
        let acquired_slots = tokio::select! {
            biased;
            acquired_slots = acquire_slots => acquired_slots,
            () = self.node.stopping.cancelled() => {
                Err(create_not_sent_reply(ErrorCode::Busy, "the host was stopping".into()))
            }
        };
        let call_result = match acquired_slots {
            Ok(_) if send_by.has_passed() => {
                let message = format!(
                    "call not sent: its `send_by` deadline {} passed, or this node's lease expired",
                    call.send_by
                );
                create_not_sent_reply(ErrorCode::Busy, message).into()
            }
            Ok(_) if self.settings.is_participant_paused(name) => {
                create_not_sent_reply(ErrorCode::Busy, format!("{name} is paused")).into()
            }
            Ok(_) if is_step && self.node.is_held() => {
                create_not_sent_reply(ErrorCode::Busy, "the store is held".into()).into()
            }
            Ok(_) if memory.is_some_and(TransactionMemory::is_exceeded) => create_not_sent_reply(
                ErrorCode::Busy,
                "the transaction has outgrown its share of memory".into(),
            )
            .into(),
            Ok(_) if permit.is_some_and(CallPermit::is_revoked) => create_not_sent_reply(
                ErrorCode::BreakerOpen,
                format!("the circuit breaker of {name} is open"),
            )
            .into(),
            Ok(_slots) => {
                // The wait may have been long enough for a grant to be revoked.
                let Some(grants) = get_participant().map(|current| current.grants.clone()) else {
                    return create_removed_result();
                };
                let send_by = send_by.clone();
                let call_result =
                    adapter.call(Invocation { transaction, call, grants: &grants, send_by }).await;
                permit
                    .inspect(|permit| self.update_breaker(permit, transaction, call, &call_result));
                call_result
            }
            Err(reply) => reply.into(),
        };
        self.telemetry.report_call(
            transaction,
            &participant.name,
            call,
            &call_result.reply,
            started_at.elapsed(),
        );
        // The store may have lost the locks of a step that ran. Joining their queues is enough.
        if uses_locks
            && matches!(purpose, CallPurpose::Survey)
            && call_result.reply != Reply::Resolution(Resolution::NotApplied)
            && let Err(reply) = acquire_locks(started_at).await
            && reply.reason().is_some_and(|reason| reason.code != ErrorCode::LockHeld)
        {
            return reply.into();
        }
        call_result
    }

    /// Resolves each phase of `transaction` with its participant. `None` unless it is unreconciled.
    pub async fn run_survey(
        &self,
        transaction: &Transaction,
        purpose: CallPurpose<'_>,
    ) -> Option<SurveyResult> {
        let mut survey = Survey::start(transaction, self.store.clock.now())?;
        // Otherwise each phase of each step would wait for the same timeout.
        let mut unreachable_participants = HashSet::new();
        while let Some(call) = survey.get_next_call(self.store.clock.now()) {
            let participant = &transaction.plan.steps()[call.step].participant;
            let reply = match unreachable_participants.contains(participant) {
                true => Reply::not_sent(call.kind, Reason::new(ErrorCode::CallTimeout, "")),
                false => {
                    self.call_participant(transaction, &call, self.node.lease(), purpose)
                        .await
                        .reply
                }
            };
            if let Reply::Resolution(Resolution::Retry(reason, _)) = &reply
                && reason.code == ErrorCode::CallTimeout
            {
                unreachable_participants.insert(participant);
            }
            survey.record_reply(reply);
        }
        Some(survey.finish())
    }

    /// Records `call_result` in the breaker of `permit`, and logs if the breaker opens or closes.
    fn update_breaker(
        &self,
        permit: &CallPermit,
        transaction: &Transaction,
        call: &Call,
        call_result: &CallResult,
    ) {
        let step = &transaction.plan.steps()[call.step];
        let Some(availability) = get_availability(step, call_result) else { return };
        let participant = &step.participant;
        match permit
            .record_result(compute_hash((transaction.id.as_str(), call.step.get())), availability)
        {
            Some(BreakerChange::Opened) => {
                tracing::warn!(code = "BREAKER_OPEN", participant, "the participant keeps failing")
            }
            Some(BreakerChange::Closed) => {
                tracing::info!(participant, "the participant is available again");
                self.queues.changed.notify_one();
            }
            None => {}
        }
    }
}

/// Returns what `call_result` shows about the participant of `step`, or `None` if it shows nothing.
fn get_availability(step: &Step, call_result: &CallResult) -> Option<Availability> {
    let CallResult { reply, is_available, .. } = call_result;
    if matches!(reply, Reply::Resolution(Resolution::CannotTell(_)))
        || reply.reason().is_some_and(|reason| reason.code == ErrorCode::Busy)
    {
        return None;
    }
    Some(match is_available {
        _ if !reply.is_failure() => Availability::Available,
        Some(true) => Availability::Available,
        // A step's own endpoint says little about the participant's other endpoints.
        Some(false) if step.endpoint_url.is_none() => Availability::Unavailable,
        _ => Availability::Unclear,
    })
}

/// Returns the bytes that `call` reserves of `BUDGETS.call_bytes`.
/// The fixed part makes that pool bound the number of calls too.
fn get_call_cost(call: &Call) -> usize {
    let payloads = [Some(&call.input), call.output.as_ref()].into_iter().flatten();
    let payload_bytes = payloads.map(|json| json.as_str().len()).sum::<usize>();
    BUDGETS.call_bytes / BUDGETS.call_count + PAYLOAD_COPIES * payload_bytes
}
