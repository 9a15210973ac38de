//! Runs one scenario: one transaction, on its own engine and store.

use std::{collections::HashMap, fmt, sync::Arc, time::Duration};

use anyhow::Result;
use assent_api::view::TransactionView;
use assent_config::Config;
use assent_engine::{Caller, Deployer, Engine, Error, NewTransaction, Registry, Requests};
use assent_protocol::{CallKind, Idempotence, Phase, TransactionId};
use assent_sandbox::Sandbox;
use assent_store::{Address, Keyring, Store};

use super::{
    effect::Effect,
    fault_injector::{Fault, FaultInjector, FaultKind},
    recording::HttpBackend,
};
use crate::cli::adapter::step_under_test::{StepUnderTest, rename_field_to_flag};

/// A decision to request, and an optional fault to inject.
#[derive(Clone, Copy)]
pub struct Scenario {
    /// Whether to commit the transaction. `false` rolls it back.
    pub commit: bool,
    pub fault: Option<Fault>,
}

/// What happened in one scenario.
pub struct ScenarioResult {
    pub id: TransactionId,
    pub view: TransactionView,
    /// The phases that the adapter declares idempotent.
    pub idempotent: Idempotence,
    pub effect: Effect,
    /// How a replay differed from its recording.
    pub mismatch: Option<String>,
    request_counts: HashMap<Phase, usize>,
}

/// Runs scenarios for one step against one backend.
pub struct TestRunner<'a> {
    pub step: &'a StepUnderTest,
    pub config: Config,
    pub sandbox: Arc<Sandbox>,
    pub backend: Arc<HttpBackend>,
    /// Holds each scenario's SQLite store.
    pub temp_directory: tempfile::TempDir,
}

impl ScenarioResult {
    /// The number of HTTP requests that the first attempt of `phase` made.
    pub fn request_count(&self, phase: Phase) -> usize {
        self.request_counts.get(&phase).copied().unwrap_or(0)
    }
}

impl TestRunner<'_> {
    /// Runs `scenario` on a new engine and store, and returns its result with secrets masked.
    pub async fn run_scenario(&self, scenario: Scenario) -> Result<ScenarioResult> {
        let (id, before) = self.backend.begin_scenario(scenario.to_string()).await?;
        let id = TransactionId::parse(&id, "the recording's run")?;
        let injector = Arc::new(FaultInjector::new(self.backend.clone(), scenario.fault));
        let generate_key = |_| Keyring::generate_key().parse();
        let address = Address::Sqlite(self.temp_directory.path().join(format!("{id}.db")));
        let store = Arc::new(Store::open(&address, generate_key).await?);
        let deployer =
            Deployer { sandbox: self.sandbox.clone(), http_interceptor: Some(injector.clone()) };
        let registry = Registry::new(deployer, store.clone());
        registry.deploy(&self.config).await?;
        let engine = Engine::start(store, registry, &self.config, String::new(), false).await?;

        let drive_result =
            self.drive_transaction(scenario, engine.requests(), &injector, &id).await;
        // Stop the engine, or a parked step would still be retried during the next scenario.
        engine.drain_drivers().await;
        engine.stop().await;
        drive_result?;
        let (transaction, history) = engine.requests().get_history(&Caller::admin(), &id).await?;
        let mut view = TransactionView::with_history(&transaction, history);
        let (effect, mismatch) = self.backend.end_scenario(before).await?;
        let secrets = self.backend.secrets.lock();
        for entry in view.history.iter_mut().flatten() {
            let texts =
                entry.reason.iter_mut().map(|reason| &mut reason.message).chain(&mut entry.log);
            texts.for_each(|text| *text = secrets.mask(text));
        }
        let idempotent = transaction.plan.participants[0].idempotent;
        let request_counts = injector.request_counts.lock().clone();
        Ok(ScenarioResult { id, view, idempotent, effect, mismatch, request_counts })
    }

    /// Creates transaction `id`, requests the decision of `scenario`, and waits for the outcome.
    /// A request that `injector` has held is delivered after the decision.
    async fn drive_transaction(
        &self,
        scenario: Scenario,
        requests: &Arc<Requests>,
        injector: &FaultInjector,
        id: &TransactionId,
    ) -> Result<()> {
        let admin = Caller::admin();
        let policy = self.config.participants[&self.step.participant].policy();
        let timeout = 10 * (policy.call_timeout + policy.settle);
        let new_transaction = NewTransaction {
            id: Some(id.clone()),
            request: self.step.build_request(id)?,
            trace: None,
        };
        let created = requests.create(&admin, new_transaction, Duration::ZERO).await;
        let created = created.map_err(|error| match error {
            Error::Invalid(error) => Error::Invalid(rename_field_to_flag(error)),
            other => other,
        })?;
        let is_request_held = tokio::select! {
            () = injector.request_held.notified() => true,
            _ = requests.get_transaction(&admin, id, timeout) => false,
        };
        let wait = if is_request_held { Duration::ZERO } else { timeout };
        match requests.request_decision(&admin, id, scenario.commit, wait).await {
            // A conflict means that the transaction aborted by itself, which the verdict reports.
            Ok(_) | Err(Error::Conflict(_)) => {}
            Err(other) => return Err(other.into()),
        }
        let held = injector.held_request.lock().take();
        if let Some((request, network)) = held {
            injector.break_connection.notify_one();
            // An idempotent request may arrive at any time, and any other only within `settle`.
            let is_idempotent = created.plan.participants[0]
                .idempotent
                .blocks_late_action(self.step.mode.action_phase());
            requests
                .get_transaction(
                    &admin,
                    id,
                    if is_idempotent { timeout } else { policy.settle / 2 },
                )
                .await?;
            let _ = self.backend.send_request(CallKind::Attempt, request, &network).await;
            requests.get_transaction(&admin, id, timeout).await?;
        }
        Ok(())
    }
}

impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(Fault { phase, request_index, kind }) = self.fault else {
            return f.write_str(if self.commit { "commit" } else { "rollback" });
        };
        let description = match kind {
            FaultKind::ReplyDropped => "its reply is dropped",
            FaultKind::CallTimedOut => "the call is cut short after it",
            FaultKind::RequestLost => "it is lost on the way",
            FaultKind::RequestDelayed => "the rollback overtakes it",
        };
        write!(f, "{phase}, request {}, {description}", request_index + 1)
    }
}
