//! The host's cost for one call: instance, arguments, the adapter's own code and its reply.
//!
//! The adapters from the templates make one request, which is answered in memory.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use assent_capabilities::{
    CallTag, HttpInterceptor, Invocation, LoadedAdapter, Loader, Network, Response, SendError,
};
use assent_common::lease::SendDeadline;
use assent_config::{Config, Document};
use assent_engine::Deployer;
use assent_protocol::{Json, Mode, Plan, Request, Step, Timestamp, Trace, Transaction};
use assent_sandbox::{Adapter, Sandbox};
use futures_util::future::BoxFuture;

use crate::{
    harness::{
        adapters::{self, FAULTY_ADAPTER_PATH},
        participant::build_payload,
    },
    options::Options,
};

/// Answers every HTTP request of an adapter with `{}`, without using the network.
struct InMemoryInterceptor;

impl HttpInterceptor for InMemoryInterceptor {
    /// Answers every request with status 200 and the body `{}`, without using the network.
    fn intercept_request(
        &self,
        _: CallTag,
        _: assent_capabilities::Request,
        _: Network,
    ) -> BoxFuture<'_, Result<Response, SendError>> {
        let message = http::Response::new("{}".into());
        Box::pin(std::future::ready(Ok(Response { message, trailers: Default::default() })))
    }

    /// Does nothing, since the benchmark prints no requests.
    fn register_secret(&self, _: &str) {}
}

/// Prints the time of one call for each adapter, with a new instance and with a reused one.
pub async fn run(options: &Options) -> Result<()> {
    println!("\nOne call with a 200-byte input, on one thread");
    let url = "url = 'http://127.0.0.1:9001'";
    let mut adapters = vec![
        ("Rust, no request".into(), FAULTY_ADAPTER_PATH.into(), "reusable = true".into()),
        ("builtin:http".into(), "builtin:http".into(), format!("{url}, idempotent = true")),
    ];
    for (language, path) in adapters::list_foreign_adapters(options) {
        adapters.push((format!("{language} template"), path, url.into()));
    }
    let cache = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("adapter-cache");
    let sandbox = Arc::new(Sandbox::new(&cache)?);
    let deployer = Deployer {
        sandbox: sandbox.clone(),
        http_interceptor: Some(Arc::new(InMemoryInterceptor)),
    };

    for (title, source, settings) in adapters {
        let config = format!(
            "[participants.p]\nadapter = '{source}'\nallow = ['http://127.0.0.1:9001']\nsettings = {{ {settings} }}"
        );
        let deployment =
            deployer.check(&Config::parse(Document::new("".as_ref(), &config))?).await?;
        let participant = &deployment.participants["p"];
        let id = uuid::Uuid::now_v7();
        let trace = Trace::default();
        let input = Json::parse(build_payload(&id.to_string(), 200))?;
        let step = Step {
            participant: "p".into(),
            mode: Mode::Saga,
            operation: "echo".into(),
            input,
            ..Step::default()
        };
        let mut request = Request { steps: vec![step], ..Request::default() };
        let plan = Plan::new(&mut request, "admin", Timestamp(0), trace, |step| {
            participant.pin_step(step)
        })?;
        let mut transaction = Transaction::new(id.into(), Arc::new(plan));
        let call = &transaction.begin_transition(Timestamp(0)).finish().calls[0];

        let wasm = sandbox.fetch(&participant.config.adapter, None).await?;
        let component = sandbox.compile(&wasm).await?;
        let grants = &participant.grants;
        let mut adapter =
            Adapter::new(component, participant.config.settings.clone(), grants).await?;
        let mut line = format!("{title:<18}");
        for reused in [false, true].into_iter().take(1 + usize::from(adapter.description.reusable))
        {
            adapter.description.reusable = reused;
            let started = Instant::now();
            let mut call_count = 0;
            while started.elapsed() < options.timing.measure / 5 {
                let at = tokio::time::Instant::now() + Duration::from_secs(10);
                let send_by = SendDeadline { at, lease: None };
                let reply = adapter
                    .call(Invocation { transaction: &transaction, call, grants, send_by })
                    .await
                    .reply;
                ensure!(
                    reply.output().is_some(),
                    "{title}: {:?}",
                    reply.reason().map(|reason| &reason.message)
                );
                call_count += 1;
            }
            line += &format!(
                "  {} {:>8.1?}",
                if reused { "reused" } else { "fresh" },
                started.elapsed() / call_count
            );
        }
        println!("{line}");
    }
    Ok(())
}
