//! Implements the component's exports with an [`Adapter`]. Public only for `export!`.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::marker::PhantomData;
use std::rc::Rc;

use crate::bindings::assent::adapter::types;
use crate::bindings::exports::assent::adapter::{participant::Guest, refinements};
use crate::outcome::to_milliseconds;
use crate::refinement::{self, Refinements};
use crate::{Adapter, Call, Description, Error, Outcome, Phase, Resolution, Result, effects, json};

thread_local! {
    /// The most recent settings text, and the adapter that was parsed from it.
    static CACHED_ADAPTER: RefCell<Option<(String, Rc<dyn Any>)>> = const { RefCell::new(None) };
    /// The refinements of the answer that the latest call returned.
    pub(crate) static LATEST_REFINEMENTS: Cell<Refinements> = Cell::default();
}

/// Implements the WIT exports for the adapter type `A`.
pub struct Component<A>(PhantomData<A>);

impl<A: Adapter> Component<A> {
    /// Runs `describe` on the JSON `settings`. A parse error is reported as a problem.
    pub fn description(settings: &str) -> Description {
        match Self::begin_call(settings) {
            Ok(adapter) => adapter.describe(),
            Err(error) => Description::new().problem(error.to_string()),
        }
    }

    /// Performs `call` with `settings`, converts any error and stores the refinements.
    pub(crate) fn run_perform(call: &Call, settings: &str) -> Outcome {
        let result = Self::begin_call(settings).and_then(|adapter| adapter.perform(call));
        let outcome = result.unwrap_or_else(Error::into_outcome);
        LATEST_REFINEMENTS.set(Refinements::from_outcome(&outcome));
        outcome
    }

    /// Resolves `call` with `settings`, converts any error and stores the refinements.
    pub(crate) fn run_resolve(call: &Call, settings: &str) -> Resolution {
        let result = Self::begin_call(settings).and_then(|adapter| adapter.resolve(call));
        let resolution = result.unwrap_or_else(Error::into_resolution);
        LATEST_REFINEMENTS.set(Refinements::from_resolution(&resolution));
        resolution
    }

    /// Converts the host's `call` and performs `phase`.
    fn perform(call: types::Call, phase: Phase) -> Outcome {
        let (call, settings) = Call::from_host(call, phase);
        Self::run_perform(&call, &settings)
    }

    /// Resets the per-call state, and returns the adapter for `settings`, parsing them if they
    /// have changed.
    fn begin_call(settings: &str) -> Result<Rc<A>> {
        effects::reset();
        refinement::clear_all();
        LATEST_REFINEMENTS.set(Refinements::default());
        let parsed = CACHED_ADAPTER.with_borrow(|parsed| {
            let (text, adapter) = parsed.as_ref()?;
            (text == settings).then(|| Rc::clone(adapter))?.downcast().ok()
        });
        if let Some(adapter) = parsed {
            return Ok(adapter);
        }
        // Without a hook, a panic traps and its message is lost.
        #[cfg(target_family = "wasm")]
        std::panic::set_hook(Box::new(|panic| crate::log(panic.to_string())));
        let adapter = Rc::new(json::parse::<A>(settings.as_bytes())?);
        CACHED_ADAPTER.set(Some((settings.to_owned(), adapter.clone())));
        Ok(adapter)
    }
}

impl<A: Adapter> Guest for Component<A> {
    /// Parses the JSON `settings` as `A`, and returns its description.
    fn describe(settings: String) -> Description {
        Self::description(&settings)
    }

    /// Passes `call` to [`Adapter::perform`] as the prepare phase.
    fn prepare(call: types::Call) -> Outcome {
        Self::perform(call, Phase::Prepare)
    }

    /// Passes `call` to [`Adapter::perform`] as the commit phase.
    fn commit(call: types::Call) -> Outcome {
        Self::perform(call, Phase::Commit)
    }

    /// Passes `call` to [`Adapter::perform`] as the compensate phase.
    fn compensate(call: types::Call) -> Outcome {
        Self::perform(call, Phase::Compensate)
    }

    /// Asks [`Adapter::resolve`] whether `phase` of `call` was applied.
    fn resolve(call: types::Call, phase: Phase) -> Resolution {
        let (call, settings) = Call::from_host(call, phase);
        Self::run_resolve(&call, &settings)
    }
}

impl<A: Adapter> refinements::Guest for Component<A> {
    /// Returns `A::MINIMUM_SETTLE` in milliseconds.
    fn get_minimum_settle(_settings: String) -> Option<u64> {
        A::MINIMUM_SETTLE.map(to_milliseconds)
    }

    /// Whether the adapter defines `LOCK_KEYS`.
    fn uses_locks(_settings: String) -> bool {
        A::LOCK_KEYS.is_some()
    }

    /// Applies `A::LOCK_KEYS` to `call`. Empty if that is unset or the settings are invalid.
    fn get_lock_keys(call: types::Call) -> Vec<String> {
        let (call, settings) = Call::from_host(call, Phase::Commit);
        match (A::LOCK_KEYS, Self::begin_call(&settings)) {
            (Some(get_keys), Ok(adapter)) => get_keys(&adapter, &call),
            _ => Vec::new(),
        }
    }

    /// Whether the adapter marked the latest call's outcome as failed.
    fn has_failed() -> bool {
        LATEST_REFINEMENTS.get().has_failed
    }

    /// Whether the adapter marked the latest call's outcome as rejected.
    fn is_rejected() -> bool {
        LATEST_REFINEMENTS.get().is_rejected
    }

    /// Returns the retry delay that the latest call requested, in milliseconds.
    fn get_retry_delay() -> Option<u64> {
        LATEST_REFINEMENTS.get().retry_delay.map(to_milliseconds)
    }

    /// Whether the latest call found the participant available. `None` if it did not report that.
    fn is_participant_available() -> Option<bool> {
        LATEST_REFINEMENTS.get().is_participant_available
    }
}
