//! The target of the adapter's HTTP requests: the live test system, or a recording of it.

use std::path::Path;

use anyhow::{Context, Result};
use assent_capabilities::{Network, Request, Response, SendError};
use assent_common::text::strip_bom;
use assent_protocol::CallKind;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::effect::{Effect, Observer};
use crate::cli::adapter::redact::{Exchange, MASK, Secrets};

/// The file that `--record` writes and `--replay` reads.
#[derive(Serialize, Deserialize)]
struct Recording {
    /// Part of every transaction id, because a replay must send the same ids.
    #[serde(rename = "run")]
    run_id: String,
    #[serde(rename = "scenes")]
    scenarios: Vec<RecordedScenario>,
}

/// The HTTP exchanges and the effect of one scenario.
#[derive(Default, Serialize, Deserialize)]
struct RecordedScenario {
    #[serde(rename = "scene")]
    scenario: String,
    attempts: Vec<Exchange>,
    /// The exchanges of `resolve`. Their count depends on timing, so they may repeat or go unused.
    lookups: Vec<Exchange>,
    effect: Effect,
}

/// Sends requests to the live test system and records them, or replays a recording.
pub struct HttpBackend {
    /// `None` in a replay.
    observer: Option<Observer>,
    pub secrets: Mutex<Secrets>,
    state: Mutex<ReplayState>,
}

/// The position in the recording that is being written or replayed.
struct ReplayState {
    recording: Recording,
    started_count: usize,
    /// The current scenario. A replay removes each exchange that it has used.
    recorded_scenario: RecordedScenario,
    /// The first way in which the current replay differed from the recording.
    mismatch: Option<String>,
}

impl HttpBackend {
    /// Creates a backend that sends real requests and measures their effect with `observer`.
    pub fn from_observer(observer: Observer) -> Self {
        Self::new(
            Some(observer),
            Recording { run_id: hex::encode(rand::random::<[u8; 4]>()), scenarios: Vec::new() },
        )
    }

    /// Creates a backend that replays the recording at `path`.
    pub fn from_recording(path: &Path) -> Result<Self> {
        let read = || anyhow::Ok(serde_json::from_str(strip_bom(&std::fs::read_to_string(path)?))?);
        let recording = read().with_context(|| {
            format!("{} is not a readable recording; create one with --record", path.display())
        })?;
        let backend = Self::new(None, recording);
        backend.secrets.lock().add(MASK);
        Ok(backend)
    }

    fn new(observer: Option<Observer>, recording: Recording) -> Self {
        let state = ReplayState {
            recording,
            started_count: 0,
            recorded_scenario: RecordedScenario::default(),
            mismatch: None,
        };
        Self { observer, secrets: Mutex::default(), state: state.into() }
    }

    /// Starts `scenario`, and returns its transaction id and the observer's reading before it.
    /// Fails in a replay if `scenario` is not the next one recorded.
    pub async fn begin_scenario(&self, scenario: String) -> Result<(String, Effect)> {
        let before = match &self.observer {
            Some(observer) => observer.read_counters().await?,
            None => Effect::default(),
        };
        let state = &mut *self.state.lock();
        state.recorded_scenario =
            match (&self.observer, state.recording.scenarios.get_mut(state.started_count)) {
                (Some(_), _) => RecordedScenario { scenario, ..RecordedScenario::default() },
                (None, Some(recorded_scenario)) if recorded_scenario.scenario == scenario => {
                    std::mem::take(recorded_scenario)
                }
                (None, _) => anyhow::bail!(
                    "the recording has no scenario {scenario:?}; record again with these options"
                ),
            };
        state.started_count += 1;
        Ok((format!("test-{}-{}", state.recording.run_id, state.started_count), before))
    }

    /// Ends the scenario, and returns its effect since `before` and, in a replay, how it differed
    /// from the recording, if it did.
    pub async fn end_scenario(&self, before: Effect) -> Result<(Effect, Option<String>)> {
        let Some(observer) = &self.observer else {
            let ReplayState { recorded_scenario, mismatch, .. } = &mut *self.state.lock();
            let unsent = recorded_scenario
                .attempts
                .first()
                .map(|exchange| format!("it no longer sends {} {}", exchange.method, exchange.url));
            return Ok((recorded_scenario.effect.clone(), mismatch.take().or(unsent)));
        };
        let effect = observer.read_counters().await?.subtract_baseline(before);
        let ReplayState { recorded_scenario, recording, .. } = &mut *self.state.lock();
        recording
            .scenarios
            .push(RecordedScenario { effect: effect.clone(), ..std::mem::take(recorded_scenario) });
        Ok((effect, None))
    }

    /// Sends `request` over `network` and records it under `kind`, or replays its response.
    pub async fn send_request(
        &self,
        kind: CallKind,
        request: Request,
        network: &Network,
    ) -> Result<Response, SendError> {
        if self.observer.is_none() {
            return self.replay_response(kind, &request);
        }
        let reply = network.send(request.clone()).await;
        let exchange = Exchange::new(&request, &reply);
        self.secrets.lock().collect_from_exchange(&exchange);
        self.state.lock().recorded_scenario.exchanges_mut(kind).push(exchange);
        reply
    }

    /// Returns the recorded response to `request`. If there is none, fails and sets `mismatch`.
    fn replay_response(&self, kind: CallKind, request: &Request) -> Result<Response, SendError> {
        let sent = self
            .secrets
            .lock()
            .redact(&Exchange::new(request, &Err(SendError::NotSent(String::new()))));
        let ReplayState { recorded_scenario, mismatch, .. } = &mut *self.state.lock();
        let recorded = recorded_scenario.exchanges_mut(kind);
        let matching_indexes: Vec<_> =
            (0..recorded.len()).filter(|&index| recorded[index].has_same_request(&sent)).collect();
        let found = match matching_indexes[..] {
            [] => None,
            [last] if kind == CallKind::Resolve => Some(recorded[last].clone()),
            [first, ..] => Some(recorded.remove(first)),
        };
        found.and_then(|found| found.to_response().ok()).unwrap_or_else(|| {
            let Exchange { method, url, .. } = &sent;
            let reason =
                format!("the recording has no {method} {url} with these headers and this body");
            Err(SendError::NotSent(mismatch.get_or_insert(reason).clone()))
        })
    }

    /// Writes the redacted recording to `path`. Redaction waits until now, because a token is
    /// known to be a secret only after it has been received.
    pub fn save_recording(&self, path: &Path) -> Result<()> {
        let secrets = self.secrets.lock();
        let recording = &mut self.state.lock().recording;
        for recorded_scenario in &mut recording.scenarios {
            recorded_scenario
                .attempts
                .iter_mut()
                .chain(&mut recorded_scenario.lookups)
                .for_each(|exchange| *exchange = secrets.redact(exchange));
        }
        std::fs::write(path, serde_json::to_string_pretty(recording)? + "\n")
            .with_context(|| format!("cannot write {}", path.display()))
    }
}

impl RecordedScenario {
    /// The exchanges of calls of `kind`.
    fn exchanges_mut(&mut self, kind: CallKind) -> &mut Vec<Exchange> {
        match kind {
            CallKind::Attempt => &mut self.attempts,
            CallKind::Resolve => &mut self.lookups,
        }
    }
}
