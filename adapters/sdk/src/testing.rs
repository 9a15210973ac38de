//! Runs an adapter natively against a scripted host. Nothing touches the network.
//!
//! ```
//! # use assent_adapter::*;
//! # #[derive(serde::Deserialize)]
//! # struct Bank { url: String }
//! # impl Adapter for Bank {
//! #     fn describe(&self) -> Description { Description::new() }
//! #     fn perform(&self, call: &Call) -> Result<Outcome> {
//! #         Ok(Outcome::applied(http::Request::post(&self.url).send()?.output()))
//! #     }
//! # }
//! use assent_adapter::testing::{self, Harness};
//!
//! let bank = Harness::<Bank>::new(json!({"url": "http://bank.test"}));
//! bank.lose_reply();
//! let outcome = bank.perform(&testing::call(Mode::Saga, Phase::Commit, "debit", "{}"));
//! assert!(matches!(outcome, Outcome::Unknown(_)));
//! assert_eq!(bank.requests().len(), 1);
//! ```

use std::marker::PhantomData;
use std::time::Duration;

use crate::bindings::assent::adapter::http::Failure;
pub use crate::bindings::assent::adapter::http::{Request as Sent, Response as Reply};
use crate::dispatch::{Component, LATEST_REFINEMENTS};
pub use crate::fake_host::START;
use crate::fake_host::{FakeHost, HOST};
use crate::outcome::to_milliseconds;
pub use crate::refinement::Refinements;
use crate::{Adapter, Call, Description, Json, Mode, Outcome, Phase, Resolution};

/// Builds the first attempt of step `step` in transaction `order-1`, with `mode`, `phase` and
/// `operation`. Panics if `input` is not JSON.
pub fn call(mode: Mode, phase: Phase, operation: &str, input: &str) -> Call {
    Call {
        transaction: "order-1".to_owned(),
        step: "step".to_owned(),
        mode,
        phase,
        operation: operation.to_owned(),
        attempt: 1,
        first_attempt_at: START,
        idempotency_key: format!("order-1/step/{phase}"),
        input: Json::new(input).expect("the input is JSON"),
        output: None,
        context: None,
        resource_id: None,
        endpoint_url: None,
        traceparent: "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01".to_owned(),
    }
}

/// An adapter with its settings and a fake host. Creating one resets this thread's host.
pub struct Harness<A> {
    settings: Json,
    adapter: PhantomData<A>,
}

impl<A: Adapter> Harness<A> {
    /// Creates a harness with `settings`, and no replies, secrets or cache entries.
    pub fn new(settings: impl Into<Json>) -> Self {
        HOST.set(FakeHost::default());
        Self { settings: settings.into(), adapter: PhantomData }
    }

    /// Grants the secret `name` with `value`, replacing any earlier value.
    pub fn secret(&self, name: &str, value: &str) -> &Self {
        HOST.with_borrow_mut(|host| host.secrets.insert(name.to_owned(), value.to_owned()));
        self
    }

    /// Queues a reply with `status` and `body`. A request that finds the queue empty panics.
    pub fn reply(&self, status: u16, body: impl Into<Vec<u8>>) -> &Self {
        self.reply_with(Reply::new(status, body))
    }

    /// Queues `reply`, which can have headers or trailers.
    pub fn reply_with(&self, reply: Reply) -> &Self {
        self.queue_result(Ok(reply))
    }

    /// Queues a failure before any byte is sent.
    pub fn refuse_connection(&self) -> &Self {
        self.queue_result(Err(Failure::NotSent("connection refused".to_owned())))
    }

    /// Queues a failure after the request is sent.
    pub fn lose_reply(&self) -> &Self {
        self.queue_result(Err(Failure::MaybeSent("connection reset".to_owned())))
    }

    /// Advances the fake clock by `duration`.
    pub fn advance(&self, duration: Duration) {
        HOST.with_borrow_mut(|host| host.elapsed_ms += to_milliseconds(duration));
    }

    /// Calls `describe`.
    pub fn describe(&self) -> Description {
        Component::<A>::description(self.settings.as_str())
    }

    /// Calls the export for `call.phase`.
    pub fn perform(&self, call: &Call) -> Outcome {
        Component::<A>::run_perform(call, self.settings.as_str())
    }

    /// Calls `resolve`.
    pub fn resolve(&self, call: &Call) -> Resolution {
        Component::<A>::run_resolve(call, self.settings.as_str())
    }

    /// Returns what the `refinements` export reports about the latest call.
    pub fn get_refinements(&self) -> Refinements {
        LATEST_REFINEMENTS.get()
    }

    /// Takes the requests made since this was last called.
    pub fn requests(&self) -> Vec<Sent> {
        HOST.with_borrow_mut(|host| std::mem::take(&mut host.requests))
    }

    /// Takes the lines logged since this was last called.
    pub fn log(&self) -> Vec<String> {
        HOST.with_borrow_mut(|host| std::mem::take(&mut host.log))
    }

    /// Queues `reply` as the result of the next unanswered request.
    fn queue_result(&self, reply: Result<Reply, Failure>) -> &Self {
        HOST.with_borrow_mut(|host| host.replies.push_back(reply));
        self
    }
}

impl Reply {
    /// Creates a reply with `status`, `body` and no headers.
    pub fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self { status, headers: Vec::new(), body: body.into(), trailers: Vec::new() }
    }

    /// Adds the header `name` with `value`.
    pub fn header(mut self, name: &str, value: &str) -> Self {
        self.headers.push((name.to_ascii_lowercase(), value.to_owned()));
        self
    }

    /// Adds the trailer `name` with `value`.
    pub fn trailer(mut self, name: &str, value: &str) -> Self {
        self.trailers.push((name.to_ascii_lowercase(), value.to_owned()));
        self
    }
}

impl Sent {
    /// The value of the first header called `name`, ignoring case.
    pub fn header(&self, name: &str) -> Option<&str> {
        crate::http::find_header(&self.headers, name)
    }

    /// The body as text.
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }
}
