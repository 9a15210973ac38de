//! Selects the fault to inject into each call.

use std::collections::{HashMap, VecDeque};
use std::hash::Hash;
use std::time::Duration;

use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

/// A fault that can be injected into one call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// Answers 503 without acting.
    Fail,
    /// Waits for this duration and then acts, even if the client has disconnected.
    Stall(Duration),
    /// Acts, and closes the connection without a reply.
    LoseReply,
    /// Closes the connection at once, and acts after this delay, as behind a proxy that fails.
    DisconnectAndActAfter(Duration),
    /// Answers 200 with an HTML sign-on page without acting, as a single sign-on gateway does.
    SignOnPage,
    /// Acts, and reports an internal error.
    ErrorAfterActing,
    /// Refuses a write with the system's own error: a closed posting period in SAP, and
    /// `NO_PERMISSION` in e-cology.
    Refuse,
    /// Expires every token or CSRF session just before the call.
    Expire,
}

/// The probability of each fault per call, from 0 to 1.
#[derive(Clone, Copy, Debug, Default)]
pub struct RandomFaults {
    /// The same seed gives the same faults to the same sequence of calls.
    pub seed: u64,
    /// The probability of [`Fault::Fail`].
    pub fail: f64,
    /// The probability of [`Fault::Stall`].
    pub stall: f64,
    /// The probability of [`Fault::LoseReply`].
    pub lose_reply: f64,
    /// The upper bound of each stall's random duration.
    pub max_stall: Duration,
}

impl RandomFaults {
    /// Divides the total `probability` evenly between the three faults.
    pub fn from_total_probability(seed: u64, probability: f64, max_stall: Duration) -> Self {
        let third = probability / 3.0;
        Self { seed, fail: third, stall: third, lose_reply: third, max_stall }
    }

    /// Draws a fault from `rng`. Returns `None` if the call is to succeed.
    fn draw_fault(&self, rng: &mut StdRng) -> Option<Fault> {
        match rng.random::<f64>() {
            draw if draw < self.fail => Some(Fault::Fail),
            draw if draw < self.fail + self.lose_reply => Some(Fault::LoseReply),
            draw if draw < self.fail + self.lose_reply + self.stall => {
                Some(Fault::Stall(self.max_stall.mul_f64(rng.random())))
            }
            _ => None,
        }
    }
}

/// A simulator's fault injector, by kind of call. It injects no faults until it is configured.
pub struct Faults<Call>(Mutex<FaultState<Call>>);

struct FaultState<Call> {
    random: Option<(RandomFaults, StdRng)>,
    /// The queued faults, each with the number of calls that it still applies to.
    queued: HashMap<Call, VecDeque<(usize, Fault)>>,
    call_counts: HashMap<Call, usize>,
    injected_count: usize,
}

impl<Call: Copy + Eq + Hash> Faults<Call> {
    pub(crate) fn new() -> Self {
        Self(Mutex::new(FaultState {
            random: None,
            queued: HashMap::new(),
            call_counts: HashMap::new(),
            injected_count: 0,
        }))
    }

    /// Injects random `faults` into the calls for which no fault is queued.
    pub fn set_random(&self, faults: RandomFaults) {
        self.0.lock().random = Some((faults, StdRng::seed_from_u64(faults.seed)));
    }

    /// Queues `fault` for the next `count` calls of kind `call`, after those already queued.
    pub fn enqueue(&self, count: usize, call: Call, fault: Fault) {
        if count > 0 {
            self.0.lock().queued.entry(call).or_default().push_back((count, fault));
        }
    }

    /// Removes all random and queued faults. A call that is already stalled still acts.
    pub fn clear(&self) {
        let mut state = self.0.lock();
        state.random = None;
        state.queued.clear();
    }

    /// The number of calls of kind `call` that have arrived.
    pub fn call_count(&self, call: Call) -> usize {
        self.0.lock().call_counts.get(&call).copied().unwrap_or(0)
    }

    /// The number of calls into which a fault was injected.
    pub fn injected_count(&self) -> usize {
        self.0.lock().injected_count
    }

    /// Counts a call of kind `call`, and returns its queued or random fault, if any.
    pub(crate) fn draw_fault(&self, call: Call) -> Option<Fault> {
        let state = &mut *self.0.lock();
        *state.call_counts.entry(call).or_default() += 1;
        let queued = state.queued.entry(call).or_default();
        let fault = match queued.pop_front() {
            Some((remaining_count, fault)) => {
                if remaining_count > 1 {
                    queued.push_front((remaining_count - 1, fault));
                }
                Some(fault)
            }
            None => {
                state.random.as_mut().and_then(|(probabilities, rng)| probabilities.draw_fault(rng))
            }
        };
        state.injected_count += usize::from(fault.is_some());
        fault
    }
}
