//! A circuit breaker that distinguishes a failing participant from failing requests.
//!
//! A step's first failure counts toward opening the breaker. Its retries count only when very many
//! steps fail. While the breaker is open, each caller's retries have a probe schedule. Its first
//! attempts have another, and only once they have found the participant unavailable. So work that
//! has not failed never waits behind work that has. The time is passed in as an argument.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use assent_common::fair_pool::Holder;
use tokio::time::Instant;

const FIRST_PROBE_INTERVAL: Duration = Duration::from_millis(250);
/// `breaker.failures` times this many failing steps are an outage, whatever their replies say.
const WIDESPREAD_FACTOR: usize = 20;

/// The failure counts and probe schedules of one circuit breaker.
pub(super) struct Breaker {
    settings: assent_config::Breaker,
    /// Steps that have failed since the participant was last seen to be available.
    failed_steps: BTreeSet<u64>,
    /// How many of those failures were a step's first.
    first_failure_count: u32,
    /// Set while the breaker is open: the schedule that each caller's repeats start with.
    initial_probes: Option<ProbeSchedule>,
    /// The probe schedule of each origin. These apply only while the breaker is open.
    probes: BTreeMap<CallOrigin, ProbeSchedule>,
}

/// The properties of a call that select its probe schedule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct CallOrigin {
    pub caller: Holder,
    /// Whether an earlier call of the same phase has failed.
    pub is_repeat: bool,
}

/// What one call has shown of its participant.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Availability {
    Available,
    Unavailable,
    /// The call failed, and either the request or the participant may be at fault.
    Unclear,
}

#[derive(Clone, Copy)]
struct ProbeSchedule {
    next_at: Instant,
    interval: Duration,
}

impl Breaker {
    pub fn new(settings: assent_config::Breaker) -> Self {
        Self {
            settings,
            failed_steps: BTreeSet::new(),
            first_failure_count: 0,
            initial_probes: None,
            probes: BTreeMap::new(),
        }
    }

    pub fn is_open(&self) -> bool {
        self.initial_probes.is_some()
    }

    /// Returns when the next probe from `origin` may start, or `None` if its calls are not blocked.
    /// Creates the initial probe schedule if `origin` is a repeat and has none.
    pub fn get_next_probe_time(&mut self, origin: CallOrigin) -> Option<Instant> {
        self.get_schedule(origin).map(|schedule| schedule.next_at)
    }

    /// Schedules the next probe from `origin`, without waiting for this one, which may hang.
    pub fn start_probe(&mut self, origin: CallOrigin, now: Instant) {
        // The few first attempts that have failed may be bad requests, with a good one behind them.
        let max_interval = match origin.is_repeat || self.is_widespread() {
            true => self.settings.probe_within.0,
            false => self.settings.probe_within.0.min(FIRST_PROBE_INTERVAL),
        };
        if let Some(schedule) = self.get_schedule(origin) {
            *schedule = ProbeSchedule::new(now, (2 * schedule.interval).min(max_interval));
        }
    }

    /// Records the `result` of a call from `origin`. `step_hash` identifies the step globally.
    pub fn record_result(
        &mut self,
        origin: CallOrigin,
        step_hash: u64,
        result: Availability,
        now: Instant,
    ) {
        if result == Availability::Available {
            *self = Self::new(self.settings);
            return;
        }
        let threshold = self.settings.failures.get();
        if !self.is_widespread() {
            self.failed_steps.insert(step_hash);
        }
        let schedule =
            ProbeSchedule::new(now, FIRST_PROBE_INTERVAL.min(self.settings.probe_within.0));
        if !origin.is_repeat {
            self.first_failure_count = self.first_failure_count.saturating_add(1);
            if result == Availability::Unavailable {
                self.probes.entry(origin).or_insert(schedule);
            }
        }
        let is_widespread = self.is_widespread();
        let has_only_unclear_failures =
            result == Availability::Unclear && self.probes.keys().all(|origin| origin.is_repeat);
        if origin.is_repeat && has_only_unclear_failures && !is_widespread {
            // A few steps that fail again, with nothing to show an outage, are bad requests.
            (self.first_failure_count, self.initial_probes) = (0, None);
            self.probes.clear();
        } else if is_widespread || self.first_failure_count >= threshold {
            self.initial_probes.get_or_insert(schedule);
        }
    }

    /// Whether enough distinct steps have failed to count as an outage.
    fn is_widespread(&self) -> bool {
        self.failed_steps.len() >= WIDESPREAD_FACTOR * self.settings.failures.get() as usize
    }

    /// Returns the probe schedule of `origin`, or `None` if its calls are not blocked.
    /// Inserts `initial_probes` as the schedule if `origin` is a repeat and has none.
    fn get_schedule(&mut self, origin: CallOrigin) -> Option<&mut ProbeSchedule> {
        let initial = self.initial_probes?;
        match origin.is_repeat {
            true => Some(self.probes.entry(origin).or_insert(initial)),
            false => self.probes.get_mut(&origin),
        }
    }
}

impl ProbeSchedule {
    fn new(now: Instant, interval: Duration) -> Self {
        Self { next_at: now + interval, interval }
    }
}

#[cfg(test)]
mod tests {
    use super::{Availability::*, *};

    fn first_attempt(caller: &str) -> CallOrigin {
        CallOrigin { caller: Holder::new(caller), is_repeat: false }
    }

    fn repeated_attempt() -> CallOrigin {
        CallOrigin { is_repeat: true, ..first_attempt("shop") }
    }

    /// Records `result` once for each of `step_count` distinct steps.
    fn record_results(
        breaker: &mut Breaker,
        origin: CallOrigin,
        step_count: u64,
        result: Availability,
    ) {
        (0..step_count)
            .for_each(|step| breaker.record_result(origin, step, result, Instant::now()));
    }

    fn create_breaker() -> Breaker {
        Breaker::new(assent_config::Breaker::default())
    }

    #[tokio::test(start_paused = true)]
    async fn breaker_opens_after_five_consecutive_failures_and_closes_on_success() {
        let mut breaker = create_breaker();
        let mut now = Instant::now();
        record_results(&mut breaker, first_attempt("shop"), 4, Unavailable);
        record_results(&mut breaker, first_attempt("shop"), 1, Available);
        record_results(&mut breaker, first_attempt("shop"), 4, Unavailable);
        assert!(!breaker.is_open());
        record_results(&mut breaker, first_attempt("shop"), 1, Unavailable);
        let mut intervals = Vec::new();
        for _ in 0..7 {
            let probe_at = breaker.get_next_probe_time(repeated_attempt()).unwrap();
            intervals.push((probe_at - now).as_millis());
            now = probe_at;
            breaker.start_probe(repeated_attempt(), now);
        }
        assert_eq!(intervals, [250, 500, 1000, 2000, 4000, 5000, 5000]);
        record_results(&mut breaker, repeated_attempt(), 1, Available);
        assert_eq!(breaker.get_next_probe_time(first_attempt("shop")), None);
    }

    #[tokio::test(start_paused = true)]
    async fn first_attempt_probes_back_off_only_on_widespread_failure() {
        for (step_count, expected_ms) in [(10, 250), (100, 5000)] {
            let mut breaker = create_breaker();
            let now = Instant::now();
            record_results(&mut breaker, first_attempt("shop"), step_count, Unavailable);
            (0..10).for_each(|_| breaker.start_probe(first_attempt("shop"), now));
            let probe_at = breaker.get_next_probe_time(first_attempt("shop")).unwrap();
            assert_eq!((probe_at - now).as_millis(), expected_ms);
        }
    }

    #[test]
    fn retries_open_breaker_only_on_widespread_failure() {
        for result in [Unavailable, Unclear] {
            let mut breaker = create_breaker();
            (0..50).for_each(|_| record_results(&mut breaker, repeated_attempt(), 99, result));
            assert!(!breaker.is_open());
            record_results(&mut breaker, repeated_attempt(), 100, result);
            assert!(breaker.get_next_probe_time(repeated_attempt()).is_some());
            assert_eq!(breaker.get_next_probe_time(first_attempt("shop")), None);
        }
    }

    #[test]
    fn few_unclear_failures_do_not_delay_first_attempts_or_keep_breaker_open() {
        let mut breaker = create_breaker();
        record_results(&mut breaker, first_attempt("shop"), 10, Unclear);
        assert!(breaker.is_open());
        assert_eq!(breaker.get_next_probe_time(first_attempt("shop")), None);
        record_results(&mut breaker, repeated_attempt(), 10, Unclear);
        assert!(!breaker.is_open());
    }

    #[tokio::test(start_paused = true)]
    async fn probes_of_retries_and_other_callers_do_not_delay_first_attempt() {
        let mut breaker = create_breaker();
        let now = Instant::now();
        record_results(&mut breaker, first_attempt("shop"), 10, Unavailable);
        (0..10).for_each(|_| breaker.start_probe(repeated_attempt(), now));
        assert_eq!(
            breaker.get_next_probe_time(first_attempt("shop")),
            Some(now + FIRST_PROBE_INTERVAL)
        );
        assert_eq!(breaker.get_next_probe_time(first_attempt("billing")), None);
        let other_repeat = CallOrigin { is_repeat: true, ..first_attempt("billing") };
        assert_eq!(breaker.get_next_probe_time(other_repeat), Some(now + FIRST_PROBE_INTERVAL));
    }
}
