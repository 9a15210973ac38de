//! Checks `resolve` for the phases that are declared idempotent.
//!
//! No injected fault makes the host resolve such a phase, but reconciling a restored store does.

use std::time::Duration;

use anyhow::Result;
use assent_engine::Deployer;
use assent_protocol::{CallKind, Reply, Resolution, TransactionId};

use super::{
    scenario::{ScenarioResult, TestRunner},
    verdict::Verdict,
};
use crate::cli::adapter::step_under_test::StandaloneCall;

/// Checks that `resolve` tells `committed`, which has just committed with no fault, from a
/// transaction that was never sent. Waits `settle` before it accepts `not-applied`. Returns `None`
/// if the first phase is not declared idempotent, or if the participant uses a database.
pub async fn check_resolve(
    runner: &TestRunner<'_>,
    committed: &ScenarioResult,
    settle: Duration,
) -> Result<Option<Verdict>> {
    let step = runner.step;
    let phase = step.mode.action_phase();
    // SQL markers belong to the installation of the scenario's own store, which is closed by now.
    let uses_sql = !runner.config.participants[&step.participant].databases.is_empty();
    if uses_sql || !committed.idempotent.contains(phase) {
        return Ok(None);
    }
    let deployer = Deployer { sandbox: runner.sandbox.clone(), http_interceptor: None };
    let deployment = deployer.check(&runner.config).await?;
    let participant = &deployment.participants[&step.participant];
    let resolve = async |id: &TransactionId| {
        let call = StandaloneCall { id: id.clone(), kind: CallKind::Resolve, phase, output: None };
        anyhow::Ok(step.call_adapter(participant, participant.adapter(), call).await?.reply)
    };
    let is_not_applied = |reply: &Reply| matches!(reply, Reply::Resolution(Resolution::NotApplied));

    let mut after_commit = resolve(&committed.id).await?;
    if is_not_applied(&after_commit) {
        // The host trusts `not-applied` only after `settle`.
        tokio::time::sleep(settle).await;
        after_commit = resolve(&committed.id).await?;
    }
    let never_sent = resolve(&uuid::Uuid::now_v7().into()).await?;
    Ok(Some(if is_not_applied(&after_commit) {
        Verdict::Failed(format!(
            "`resolve` answered `not-applied` for a {phase} that was applied; \
             answer `cannot-tell` if it cannot be looked up"
        ))
    } else if never_sent.output().is_some() {
        Verdict::Failed(format!("`resolve` answered `applied` for a {phase} that was never sent"))
    } else {
        let after_commit = after_commit.label();
        let never_sent = never_sent.label();
        Verdict::Passed(format!("`{after_commit}` if it was applied, `{never_sent}` if never sent"))
    }))
}
