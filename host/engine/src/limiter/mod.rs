//! The circuit breaker, concurrency limit and rate limit for the calls to one participant.
//!
//! A call needs a [`CallPermit`] before it is journaled. Without one, its transaction waits in the
//! store (see `scheduling`). With one, it waits in memory for a database connection, for the
//! concurrency limit and for the rate limit. Each limit is shared fairly among callers.

mod breaker;
mod drain_window;

use std::{
    collections::BTreeMap,
    num::NonZeroU32,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use assent_common::fair_pool::{FairPool, Holder, Reservation};
use assent_protocol::{Call, ErrorCode, Mode, Reason, Reply};
use governor::{DefaultDirectRateLimiter, Quota};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

use self::{breaker::Breaker, drain_window::DrainWindow};

pub(crate) use self::{
    breaker::{Availability, CallOrigin},
    drain_window::INITIAL_WINDOW_SIZE,
};

/// One call runs on a connection while the next is being prepared.
const CALLS_PER_CONNECTION: usize = 2;
/// Permits per concurrency slot. Waiting in memory is cheaper than queueing in the store.
const PERMITS_PER_SLOT: usize = 4;
const MIN_PERMITS: usize = 64;

/// The settings of a [`CallLimiter`]. A reload keeps the limiter unless they change.
#[derive(Clone, PartialEq)]
pub(crate) struct LimiterConfig {
    pub limits: assent_config::Limits,
    pub breaker: assent_config::Breaker,
    /// The pool size of the participant's database, if that is the only thing it can reach.
    pub database_pool_size: Option<usize>,
    /// If false, the only caller may use all of each limit.
    pub has_several_callers: bool,
}

/// The effect of a call's result on a circuit breaker.
pub(crate) enum BreakerChange {
    Opened,
    Closed,
}

/// Admits and throttles the calls to one participant.
pub(crate) struct CallLimiter {
    pub limiter_config: LimiterConfig,
    /// One for first phases and one for calls that release locks: new work may be failing only
    /// because it waits for what a commit or compensation would release.
    phase_limiters: [PhaseLimiter; 2],
    slots: FairPool,
    /// The mutex is fair, so calls pass in FIFO order and only one sleeps at a time.
    rate: Option<tokio::sync::Mutex<DefaultDirectRateLimiter>>,
}

/// The limits that first phases and lock-releasing calls each have separately.
struct PhaseLimiter {
    /// The breaker, and a drain window for each caller.
    state: Mutex<(Breaker, BTreeMap<Holder, DrainWindow>)>,
    /// A copy of the breaker's state, written under the lock of `state` and read without it.
    is_breaker_open: AtomicBool,
    permits: FairPool,
    /// A call that waits here holds no instance and is not interrupted.
    database_slots: Option<FairPool>,
}

/// The properties of a call that decide whether the limiter admits it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct CallClass {
    pub origin: CallOrigin,
    /// See [`Call::is_second_phase`].
    pub is_second_phase: bool,
    /// A parked step fails for its own reasons, so the breaker neither blocks nor counts it.
    pub is_parked: bool,
}

/// The permission to journal and start one call. It is held until the call is answered.
pub(crate) struct CallPermit {
    limiter: Arc<CallLimiter>,
    class: CallClass,
    is_probe: bool,
    _reservation: Reservation,
}

/// The database slot, if any, and the concurrency slot that a running call holds.
pub(crate) type CallSlots = (Option<Reservation>, Reservation);

impl CallLimiter {
    pub fn new(limiter_config: LimiterConfig) -> Self {
        let LimiterConfig { limits, breaker, has_several_callers, .. } = limiter_config;
        let connection_count = limiter_config.database_pool_size;
        let create_pool = |capacity| FairPool::with_division(capacity, has_several_callers);
        // A burst of a tenth keeps any one second near the limit, and covers late timers.
        let create_quota = |rate: NonZeroU32| {
            Quota::per_second(rate)
                .allow_burst(NonZeroU32::new(rate.get() / 10).unwrap_or(NonZeroU32::MIN))
        };
        let concurrency = limits.concurrency.get() as usize;
        // With a rate limit, no call waits in memory for much more than a second.
        let rate_permits = limits.rate.map_or(usize::MAX, |rate| rate.get() as usize);
        let permit_count = (PERMITS_PER_SLOT * concurrency).max(MIN_PERMITS);
        let create_phase_limiter = |_| PhaseLimiter {
            state: Mutex::new((Breaker::new(breaker), BTreeMap::new())),
            is_breaker_open: AtomicBool::new(false),
            permits: create_pool(permit_count.min(rate_permits.saturating_add(concurrency))),
            database_slots: connection_count.map(|count| create_pool(CALLS_PER_CONNECTION * count)),
        };
        Self {
            limiter_config,
            phase_limiters: std::array::from_fn(create_phase_limiter),
            slots: create_pool(concurrency),
            rate: limits
                .rate
                .map(|rate| DefaultDirectRateLimiter::direct(create_quota(rate)).into()),
        }
    }

    /// Whether either of the two breakers is open.
    pub fn is_breaker_open(&self) -> bool {
        self.phase_limiters.iter().any(|phase_limiter| phase_limiter.is_breaker_open.load(Relaxed))
    }

    /// Returns the limiter for lock-releasing calls if `is_second_phase`, or else for first phases.
    fn get_phase_limiter(&self, is_second_phase: bool) -> &PhaseLimiter {
        &self.phase_limiters[usize::from(is_second_phase)]
    }

    /// Returns a permit, or `None` if the breaker blocks `class` or its caller has no permit left.
    pub fn try_admit(self: &Arc<Self>, class: CallClass) -> Option<CallPermit> {
        let phase_limiter = self.get_phase_limiter(class.is_second_phase);
        let reservation = phase_limiter.permits.try_reserve(class.origin.caller, 1)?;
        let (breaker, _) = &mut *phase_limiter.state.lock();
        let probe_time = class.get_next_probe_time(breaker);
        match probe_time {
            Some(time) if Instant::now() < time => return None,
            Some(_) => breaker.start_probe(class.origin, Instant::now()),
            None => {}
        }
        let limiter = self.clone();
        let is_probe = probe_time.is_some();
        Some(CallPermit { limiter, class, is_probe, _reservation: reservation })
    }

    /// Returns how many more queued transactions of `class` may be loaded, in addition to
    /// `loaded_count`. `None` until the breaker's next probe is due.
    pub fn get_drain_capacity(&self, class: CallClass, loaded_count: usize) -> Option<usize> {
        let phase_limiter = self.get_phase_limiter(class.is_second_phase);
        let permit_count = phase_limiter.permits.get_available(class.origin.caller);
        let (breaker, windows) = &mut *phase_limiter.state.lock();
        let window =
            windows.entry(class.origin.caller).or_insert_with(|| phase_limiter.create_window());
        match class.get_next_probe_time(breaker) {
            Some(time) => (time <= Instant::now()).then_some(permit_count.min(1)),
            None => Some(permit_count.min(window.size().saturating_sub(loaded_count))),
        }
    }

    /// Resets the drain windows, so that the backlog drains slowly at first.
    pub fn restart_drain(&self) {
        self.phase_limiters.iter().for_each(|phase_limiter| phase_limiter.state.lock().1.clear());
    }

    /// Waits until `deadline` for the slots and the rate limit that `call` needs. `Err` holds the
    /// reply to store instead of making the call.
    pub async fn acquire_slots(
        &self,
        call: &Call,
        caller: Holder,
        mode: Mode,
        deadline: Instant,
    ) -> Result<CallSlots, Reply> {
        let create_busy_reply =
            |message: &str| Reply::not_sent(call.kind, Reason::new(ErrorCode::Busy, message));
        let mut database_slot = None;
        // A branch completes on dedicated connections, ahead of the calls that wait for its locks.
        let completes_branch = call.is_second_phase && mode == Mode::TwoPhase;
        if let Some(pool) = self
            .get_phase_limiter(call.is_second_phase)
            .database_slots
            .as_ref()
            .filter(|_| !completes_branch)
            && let Some(size) = self.limiter_config.database_pool_size
        {
            let slot = timeout_at(deadline, pool.reserve(caller, 1)).await;

            database_slot = Some(slot.map_err(|_| {
                create_busy_reply(&format!(
                    "timed out waiting for a database connection; increase the database's `pool` \
                     (now {size})"
                ))
            })?);
        }
        let acquire = async {
            let slot = self.slots.reserve(caller, 1).await;
            if let Some(rate) = &self.rate {
                rate.lock().await.until_ready().await;
            }
            (database_slot, slot)
        };
        timeout_at(deadline, acquire).await.map_err(|_| {
            create_busy_reply(
                "timed out waiting for the participant's `limits.concurrency` or `rate`",
            )
        })
    }
}

impl CallClass {
    /// Returns when `breaker` next admits a call of this class, or `None` if it does not block it.
    fn get_next_probe_time(self, breaker: &mut Breaker) -> Option<Instant> {
        breaker.get_next_probe_time(self.origin).filter(|_| !self.is_parked)
    }
}

impl PhaseLimiter {
    fn create_window(&self) -> DrainWindow {
        DrainWindow::new(self.permits.capacity(), Instant::now())
    }
}

impl CallPermit {
    /// Whether the breaker has opened against this call since it was admitted.
    pub fn is_revoked(&self) -> bool {
        let (breaker, _) =
            &mut *self.limiter.get_phase_limiter(self.class.is_second_phase).state.lock();
        !self.is_probe && self.class.get_next_probe_time(breaker).is_some()
    }

    /// Records `result` for the step that `step_hash` identifies. Returns `None` unless the
    /// breaker opened or closed.
    pub fn record_result(&self, step_hash: u64, result: Availability) -> Option<BreakerChange> {
        if self.class.is_parked && result != Availability::Available {
            return None;
        }
        let phase_limiter = self.limiter.get_phase_limiter(self.class.is_second_phase);
        let (breaker, windows) = &mut *phase_limiter.state.lock();
        let window = windows
            .entry(self.class.origin.caller)
            .or_insert_with(|| phase_limiter.create_window());
        let was_open = breaker.is_open();
        let now = Instant::now();
        breaker.record_result(self.class.origin, step_hash, result, now);
        match result {
            _ if was_open => windows.clear(),
            Availability::Available => window.record_success(now),
            Availability::Unavailable => window.record_overload(now),
            Availability::Unclear => {}
        }
        let is_open = breaker.is_open();
        (was_open != is_open).then(|| {
            phase_limiter.is_breaker_open.store(is_open, Relaxed);
            if is_open { BreakerChange::Opened } else { BreakerChange::Closed }
        })
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use assent_protocol::{CallKind, Json, Phase, StepIndex, Timestamp};

    fn create_call(is_second_phase: bool) -> Call {
        Call {
            step: StepIndex::new(0),
            kind: CallKind::Attempt,
            phase: Phase::Commit,
            attempt: 1,
            first_attempt_at: Timestamp(0),
            input: Json::default(),
            output: None,
            send_by: Timestamp(0),
            is_second_phase,
            span_id: 1,
        }
    }

    #[tokio::test(start_paused = true)]
    async fn limiter_with_full_database_slots_admits_lock_releasing_calls() {
        let (limits, breaker, caller) = Default::default();
        let limiter = CallLimiter::new(LimiterConfig {
            limits,
            breaker,
            database_pool_size: Some(3),
            has_several_callers: false,
        });
        let mut held_slots = Vec::new();
        for is_second_phase in [false, true] {
            let call = create_call(is_second_phase);
            let acquire = || {
                limiter.acquire_slots(
                    &call,
                    caller,
                    Mode::Saga,
                    Instant::now() + Duration::from_secs(1),
                )
            };
            for _ in 0..6 {
                held_slots.push(acquire().await.unwrap());
            }
            assert_eq!(acquire().await.err().unwrap().reason().unwrap().code, ErrorCode::Busy);
        }
        assert!(
            limiter
                .acquire_slots(&create_call(true), caller, Mode::TwoPhase, Instant::now())
                .await
                .is_ok()
        );
    }
}
