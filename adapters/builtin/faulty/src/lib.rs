//! A fault-injecting adapter for the host's tests. `perform` lists the operations. It uses the
//! raw bindings, because the SDK prevents many of these faults.

#![cfg(target_family = "wasm")]

use std::collections::BTreeMap;
use std::hint::black_box;
use std::sync::atomic::{AtomicU32, Ordering};

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;

wit_bindgen::generate!({ path: "../../../wit", world: "adapter" });

use assent::adapter::types::{Later, Mode, Needs, Operation};
use assent::adapter::{cache, http, secrets, system};
use exports::assent::adapter::participant::{Call, Description, Guest, Outcome, Phase, Resolution};

const MEBIBYTE: usize = 1 << 20;
const HOUR_MS: u64 = 3_600_000;

#[cfg(all(target_family = "wasm", target_os = "unknown"))]
#[global_allocator]
static ALLOCATOR: dlmalloc::GlobalDlmalloc = dlmalloc::GlobalDlmalloc;

/// The number of calls that this instance has served, which shows whether it was reused.
static CALLS_SERVED: AtomicU32 = AtomicU32::new(0);

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Settings {
    reusable: bool,
    idempotent: Option<bool>,
    /// Returned by `echo`, to identify the version of the settings.
    tag: Option<String>,
    /// Reported by `describe` as a configuration error.
    problem: Option<String>,
}

/// The union of all operations' inputs.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Input {
    name: String,
    key: String,
    value: String,
    url: String,
    method: Option<String>,
    headers: BTreeMap<String, String>,
    body: Option<String>,
    /// The two URLs that `fetch-twice` posts to.
    first: String,
    second: String,
}

struct Faulty;

export!(Faulty);

impl Guest for Faulty {
    /// Accepts every operation in every mode, and requests no capability. The JSON `settings`
    /// select idempotence, instance reuse and a configuration problem to report.
    fn describe(settings: String) -> Description {
        let settings = parse(&settings)
            .unwrap_or_else(|problem| Settings { problem: Some(problem), ..Settings::default() });
        let idempotent = match settings.idempotent {
            Some(false) => Vec::new(),
            _ => vec![Phase::Prepare, Phase::Commit, Phase::Compensate],
        };
        let modes = vec![Mode::TwoPhase, Mode::Saga, Mode::Pivot, Mode::Deferred];
        Description {
            problems: settings.problem.into_iter().collect(),
            operations: vec![Operation { name: None, modes, idempotent }],
            needs: Needs { urls: Vec::new(), secrets: Vec::new(), cache: false },
            reusable: settings.reusable,
        }
    }

    /// Runs the operation of `call`, exactly as `commit` does.
    fn prepare(call: Call) -> Outcome {
        Self::commit(call)
    }

    /// Counts `call` and runs its operation, which may inject a fault. An error becomes a refusal.
    fn commit(call: Call) -> Outcome {
        perform(&call, count_call()).unwrap_or_else(Outcome::Refused)
    }

    /// Counts the call, and reports it applied with a `null` output.
    fn compensate(_: Call) -> Outcome {
        count_call();
        Outcome::Applied("null".to_owned())
    }

    /// Counts the call, and always returns `CannotTell`.
    fn resolve(_: Call, _: Phase) -> Resolution {
        count_call();
        Resolution::CannotTell("faulty keeps no records".to_owned())
    }
}

/// Increments `CALLS_SERVED`, and returns the new count.
fn count_call() -> u32 {
    CALLS_SERVED.fetch_add(1, Ordering::Relaxed) + 1
}

/// Runs the operation of `call`, the instance's `call_count`th. An error becomes a refusal.
fn perform(call: &Call, call_count: u32) -> Result<Outcome, String> {
    let input = || parse::<Input>(&call.input);
    let output = match call.operation.as_str() {
        "echo" => {
            let tag = json!(parse::<Settings>(&call.settings)?.tag);
            let input = &call.input;
            let context = json!(call.context);
            format!(r#"{{"tag":{tag},"input":{input},"calls":{call_count},"context":{context}}}"#)
        }
        "refuse" => return Err("refused on request".to_owned()),
        "spin" => loop {
            black_box(());
        },
        "hog" => loop {
            black_box(vec![1_u8; MEBIBYTE].leak());
        },
        "recurse" => recurse(&mut 0).to_string(),
        "trap" => std::process::abort(),
        "flood" => loop {
            system::log(&"flood ".repeat(100));
        },
        "log" => {
            system::log(&call.input);
            "null".to_owned()
        }
        "huge" => format!("\"{}\"", "x".repeat(2 * MEBIBYTE - 2)),
        "garbage" => "{not json".to_owned(),
        "secret" => json!({"value": secrets::get(&input()?.name)?}).to_string(),
        "remember" => {
            let Input { key, value, .. } = input()?;
            cache::set(&key, &value, HOUR_MS);
            "null".to_owned()
        }
        "recall" => json!({"value": cache::get(&input()?.key)}).to_string(),
        "fetch" => return Ok(fetch(input()?)),
        "fetch-careless" => {
            return Ok(match fetch(input()?) {
                Outcome::Unknown(reason) => Outcome::Retry(Later { reason, delay_ms: None }),
                other => other,
            });
        }
        "fetch-counting" => {
            return Ok(fetch(Input { body: Some(call_count.to_string()), ..input()? }));
        }
        "fetch-twice" => {
            let Input { first, second, .. } = input()?;
            let post = |url| fetch(Input { url, method: Some("POST".into()), ..Input::default() });
            return Ok(match post(first) {
                Outcome::Applied(_) => post(second),
                failed => failed,
            });
        }
        other => return Err(format!("no operation named \"{other}\"")),
    };
    Ok(Outcome::Applied(output))
}

/// Recurses forever. It keeps nothing in linear memory, so the host's stack overflows.
#[inline(never)]
#[expect(unconditional_recursion)]
fn recurse(sink: &mut u32) -> u32 {
    let depth = recurse(sink) + 1;
    // SAFETY: a reference is valid for writes. Volatile, or this becomes a loop.
    unsafe { std::ptr::write_volatile(sink, depth) };
    depth
}

/// Sends the HTTP request that `input` describes. Any response is `Applied`.
fn fetch(input: Input) -> Outcome {
    let default_method = if input.body.is_some() { "POST" } else { "GET" };
    let request = http::Request {
        method: input.method.unwrap_or_else(|| default_method.to_owned()),
        url: input.url,
        headers: input.headers.into_iter().collect(),
        body: input.body.unwrap_or_default().into_bytes(),
        http2: false,
    };
    match http::send(&request) {
        Ok(http::Response { status, body, .. }) => {
            let output = json!({"status": status, "body": String::from_utf8_lossy(&body)});
            Outcome::Applied(output.to_string())
        }
        Err(http::Failure::NotSent(reason)) => Outcome::Refused(reason),
        Err(http::Failure::MaybeSent(reason)) => Outcome::Unknown(reason),
    }
}

/// Deserializes the JSON `text`. The error is serde's message.
fn parse<T: DeserializeOwned>(text: &str) -> Result<T, String> {
    serde_json::from_str(text).map_err(|error| error.to_string())
}
