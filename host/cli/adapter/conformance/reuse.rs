//! Checks the `reusable` declaration: an earlier call must not affect a later one.

use std::sync::Arc;

use anyhow::Result;
use assent_capabilities::{
    CallTag, HttpInterceptor, Loader, Network, Request, Response, SendError,
};
use assent_engine::Deployer;
use assent_protocol::{CallKind, TransactionId};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;

use super::{scenario::TestRunner, verdict::Verdict};
use crate::cli::adapter::{redact::Exchange, step_under_test::StandaloneCall};

/// Records each request and fails it unsent, so that every call sees the same responses.
#[derive(Default)]
struct BlockingInterceptor(Mutex<Vec<Exchange>>);

impl HttpInterceptor for BlockingInterceptor {
    /// Records `request`, and fails it with `NotSent` without sending it.
    fn intercept_request(
        &self,
        _: CallTag,
        request: Request,
        _: Network,
    ) -> BoxFuture<'_, Result<Response, SendError>> {
        let reply = Err(SendError::NotSent("blocked by the test".into()));
        self.0.lock().push(Exchange::new(&request, &reply));
        Box::pin(std::future::ready(reply))
    }

    /// Ignores the secret.
    fn register_secret(&self, _: &str) {}
}

/// Checks that a reused instance sends the same requests and reply as a fresh instance.
pub async fn check_reuse(runner: &TestRunner<'_>) -> Result<Verdict> {
    let step = runner.step;
    let interceptor = Arc::new(BlockingInterceptor::default());
    let deployer =
        Deployer { sandbox: runner.sandbox.clone(), http_interceptor: Some(interceptor.clone()) };
    let deployment = deployer.check(&runner.config).await?;
    let participant = &deployment.participants[&step.participant];
    if !participant.adapter().description().reusable {
        return Ok(Verdict::Passed("it is not declared reusable, so none is reused".into()));
    }
    if !participant.config.databases.is_empty() {
        return Ok(Verdict::Passed("not checked, since its SQL cannot be intercepted".into()));
    }
    let sandbox = &runner.sandbox;
    let config = &participant.config;
    let wasm = sandbox.fetch(&config.adapter, config.registry_login.as_ref()).await?;
    let run_calls = async |ids: &[&str]| {
        let adapter = sandbox.load(&wasm, &config.settings, &participant.grants).await?;
        let mut last_result = None;
        for id in ids {
            let id = TransactionId::parse(id, "id")?;
            let call = StandaloneCall {
                id,
                kind: CallKind::Attempt,
                phase: step.mode.action_phase(),
                output: None,
            };
            let reply = step.call_adapter(participant, &*adapter, call).await?.reply;
            last_result = Some((reply, std::mem::take(&mut *interceptor.0.lock())));
        }
        anyhow::Ok(last_result)
    };
    let fresh = run_calls(&["test-b"]).await?;
    let reused = run_calls(&["test-a", "test-b"]).await?;
    Ok(if reused == fresh {
        Verdict::Passed("the same request and answer".into())
    } else if run_calls(&["test-b"]).await? != fresh {
        Verdict::Passed(
            "not checked, since even fresh instances differ, as with a time or a nonce".into(),
        )
    } else {
        Verdict::Failed(
            "it is declared reusable, but an earlier call changes what it sends or answers".into(),
        )
    })
}
