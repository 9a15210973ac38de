//! The step that `adapter call` and `adapter test` run.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use assent_capabilities::{CallResult, Invocation, LoadedAdapter};
use assent_common::lease::SendDeadline;
use assent_config::{ADMIN, Config};
use assent_engine::Participant;
use assent_protocol::{
    Call, CallKind, CommitBy, Json, Mode, Phase, Plan, Request, Step, StepIndex, Timestamp, Trace,
    Transaction, TransactionId, ValidationError, parse_enum, suggest_name,
};
use tokio::time::Instant;

use crate::{cli::arguments, paths::ConfigFile};

/// The options that define the step to run.
#[derive(clap::Args)]
pub struct StepUnderTest {
    /// A participant of the config
    pub participant: String,
    #[command(flatten)]
    file: ConfigFile,
    /// The step's name
    #[arg(long, default_value = "step")]
    step: String,
    /// The step's operation
    #[arg(long, default_value = "", hide_default_value = true)]
    operation: String,
    /// two-phase, saga, pivot or deferred
    #[arg(long, default_value = "saga", value_parser = parse_enum::<Mode>)]
    pub mode: Mode,
    /// The step's input, as JSON or a JSON file. `{{id}}` is replaced by the transaction id
    #[arg(long, default_value = "{}", value_parser = arguments::read_json)]
    input: String,
    /// The acting user
    #[arg(long)]
    context: Option<String>,
}

/// One call outside any stored transaction.
pub struct StandaloneCall {
    pub id: TransactionId,
    pub kind: CallKind,
    pub phase: Phase,
    /// The output of the step's first phase, if the call needs it.
    pub output: Option<Json>,
}

impl StepUnderTest {
    /// Loads the config, reduced to this participant and its databases, so that the other
    /// participants' secrets are not required.
    pub fn load_config(&self) -> Result<Config> {
        let mut config = self.file.load()?;
        let name = &self.participant;
        let Some(participant) = config.participants.remove_entry(name) else {
            let hint = suggest_name(name, config.participants.keys().map(String::as_str));
            bail!("{} has no participant {name:?}; {hint}", self.file.path().display());
        };
        config.databases.retain(|name, _| participant.1.databases.contains(name));
        Ok(Config {
            databases: config.databases,
            participants: [participant].into(),
            document: config.document,
            ..Config::default()
        })
    }

    /// Returns a one-step request with manual commit. `id` replaces `{{id}}` in the input.
    pub fn build_request(&self, id: &TransactionId) -> Result<Request> {
        let step = Step {
            name: self.step.clone(),
            participant: self.participant.clone(),
            mode: self.mode,
            operation: self.operation.clone(),
            input: Json::parse(self.input.replace("{{id}}", id.as_str()))
                .context("--input is not JSON")?,
            ..Step::default()
        };
        Ok(Request {
            steps: vec![step],
            commit: Some(CommitBy::Manual),
            timeout_seconds: Some(3600),
            context: self.context.clone(),
            ..Request::default()
        })
    }

    /// Makes the call `standalone` on `adapter` with the grants of `participant`, without a store.
    pub async fn call_adapter(
        &self,
        participant: &Participant,
        adapter: &dyn LoadedAdapter,
        standalone: StandaloneCall,
    ) -> Result<CallResult> {
        let now = Timestamp(jiff::Timestamp::now().as_millisecond());
        let trace = Trace { id: rand::random(), ..Trace::default() };
        let plan = Plan::new(&mut self.build_request(&standalone.id)?, ADMIN, now, trace, |step| {
            participant.pin_step(step)
        })
        .map_err(rename_field_to_flag)?;
        let call_timeout = participant.config.policy().call_timeout;
        let call = Call {
            step: StepIndex::new(0),
            kind: standalone.kind,
            phase: standalone.phase,
            attempt: 1,
            first_attempt_at: now,
            input: plan.steps()[0].input.clone(),
            output: standalone.output,
            send_by: now + call_timeout,
            is_second_phase: standalone.phase != self.mode.action_phase(),
            span_id: 1,
        };
        let transaction = &Transaction::new(standalone.id, Arc::new(plan));
        let grants = &participant.grants;
        let send_by = SendDeadline { at: Instant::now() + call_timeout, lease: None };
        Ok(adapter.call(Invocation { transaction, call: &call, grants, send_by }).await)
    }
}

/// Returns `error` with the step's field, such as `steps[0].input`, named as its flag, `--input`.
pub fn rename_field_to_flag(mut error: ValidationError) -> ValidationError {
    if let Some(name) = error.field.strip_prefix("steps[0].") {
        error.field = format!("--{name}");
    }
    error
}
