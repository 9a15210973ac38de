//! `assent adapter call`: makes one call, and prints its HTTP exchanges, log and result.

use std::{process::ExitCode, sync::Arc, time::Instant};

use anyhow::{Context, Result};
use assent_capabilities::{CallTag, HttpInterceptor, Network, Request, Response, SendError};
use assent_engine::Deployer;
use assent_protocol::{CallKind, Json, Phase, TransactionId, parse_enum};
use bytesize::ByteSize;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;

use super::{
    redact::{Body, Exchange, Message, Secrets},
    step_under_test::{StandaloneCall, StepUnderTest},
};
use crate::{
    cli::{arguments, terminal::truncate_line},
    paths,
};

/// The options of `assent adapter call`.
#[derive(clap::Args)]
#[command(
    after_help = "Exits with 0 if the answer is `applied`, 3 for another answer and 1 on an error."
)]
pub struct Options {
    #[command(flatten)]
    step: StepUnderTest,
    /// prepare, commit or compensate [default: the mode's first phase]
    #[arg(long, value_parser = parse_enum::<Phase>)]
    phase: Option<Phase>,
    /// Ask whether the phase was applied, instead of running it
    #[arg(long)]
    resolve: bool,
    /// The transaction id, to continue from an earlier call [default: a new one]
    #[arg(long)]
    id: Option<String>,
    /// The output of the first phase, as JSON or a JSON file
    #[arg(long, value_parser = arguments::read_json)]
    output: Option<String>,
}

/// Forwards an adapter's HTTP requests, and records each exchange and the secrets to mask.
#[derive(Default)]
struct ExchangeRecorder {
    exchanges: Mutex<Vec<Exchange>>,
    secrets: Mutex<Secrets>,
}

impl HttpInterceptor for ExchangeRecorder {
    /// Sends `request` over `network`, and records the exchange and the secrets in it.
    fn intercept_request(
        &self,
        _: CallTag,
        request: Request,
        network: Network,
    ) -> BoxFuture<'_, Result<Response, SendError>> {
        Box::pin(async move {
            // Recorded before sending, so that a request that outlasts the call is printed too.
            let index = {
                let mut exchanges = self.exchanges.lock();
                exchanges.push(Exchange::new(
                    &request,
                    &Err(SendError::MaybeSent("no reply came".into())),
                ));
                exchanges.len() - 1
            };
            let reply = network.send(request.clone()).await;
            let exchange = Exchange::new(&request, &reply);
            self.secrets.lock().collect_from_exchange(&exchange);
            self.exchanges.lock()[index] = exchange;
            reply
        })
    }

    /// Records `value` for redaction from the output.
    fn register_secret(&self, value: &str) {
        self.secrets.lock().add(value);
    }
}

/// Makes the call and prints it. Returns exit code 0 if it has an output, and 3 otherwise.
pub async fn run(options: &Options) -> Result<ExitCode> {
    let step = &options.step;
    let recorder = Arc::new(ExchangeRecorder::default());
    let deployer = Deployer {
        sandbox: paths::create_user_sandbox()?,
        http_interceptor: Some(recorder.clone()),
    };
    let deployment = deployer.check(&step.load_config()?).await?;
    let participant = &deployment.participants[&step.participant];
    let id = options.id.as_ref().map(|id| TransactionId::parse(id, "--id")).transpose()?;
    let call = StandaloneCall {
        id: id.unwrap_or_else(|| uuid::Uuid::now_v7().into()),
        kind: if options.resolve { CallKind::Resolve } else { CallKind::Attempt },
        phase: options.phase.unwrap_or(step.mode.action_phase()),
        output: options
            .output
            .clone()
            .map(Json::parse)
            .transpose()
            .context("--output is not JSON")?,
    };
    let title =
        format!("{}{} of {}", if options.resolve { "resolve " } else { "" }, call.phase, call.id);
    let started = Instant::now();
    let answer = step.call_adapter(participant, participant.adapter(), call).await?;
    let elapsed = started.elapsed();

    print_line!("{title}");
    let secrets = recorder.secrets.lock();
    for exchange in recorder.exchanges.lock().iter().map(|exchange| secrets.redact(exchange)) {
        print_message('>', &format!("{} {}", exchange.method, exchange.url), &exchange.request);
        match &exchange.reply {
            Ok((status, message)) => print_message('<', &status.to_string(), message),
            Err(SendError::NotSent(reason)) => print_line!("< not sent: {reason}"),
            Err(SendError::MaybeSent(reason)) => print_line!("< maybe sent: {reason}"),
        }
    }
    for line in answer.log.iter().flat_map(|log| log.lines()) {
        print_line!("| {}", secrets.mask(line));
    }
    let reply = &answer.reply;
    let result_text =
        reply.output().map(Json::as_str).or(reply.reason().map(|reason| reason.message.as_str()));
    print_line!(
        "\n{}  {}",
        reply.label(),
        truncate_line(&secrets.mask(result_text.unwrap_or_default()), 4000)
    );
    let memory = answer.memory_bytes.map(|bytes| format!(", {} of memory", ByteSize(bytes as u64)));
    print_line!("{elapsed:.1?}{}", memory.unwrap_or_default());
    Ok(ExitCode::from(if reply.output().is_some() { 0 } else { 3 }))
}

/// Prints `first_line` and the headers, trailers and body of `message`, each after `arrow`.
fn print_message(arrow: char, first_line: &str, message: &Message) {
    print_line!("\n{arrow} {first_line}");
    for (name, value) in message.headers.iter().chain(&message.trailers) {
        print_line!("{arrow} {name}: {value}");
    }
    match &message.body {
        Body::Text(text) if text.is_empty() => {}
        Body::Text(text) => print_line!("{arrow} {}", truncate_line(text, 4000)),
        Body::Base64(text) => print_line!("{arrow} (base64) {}", truncate_line(text, 4000)),
    }
}
