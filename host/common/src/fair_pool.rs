//! A bounded resource that no single holder can exhaust.
//!
//! A holder may reserve three quarters of what the other holders leave. So one holder can use most
//! of an idle pool, and leaves room for several more.

use std::{
    collections::{BTreeMap, VecDeque},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash},
    sync::Arc,
};

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::oneshot;

/// Who a reservation counts against: a caller or participant, and optionally one part of its work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Holder {
    group: u64,
    member: Option<u64>,
}

/// A pool with a fair share for each holder, in any unit. Clones refer to the same pool.
#[derive(Clone)]
pub struct FairPool(Arc<Pool>);

/// An amount that returns to its pool when this is dropped.
pub struct Reservation {
    pool: FairPool,
    holder: Holder,
    amount: usize,
}

struct Pool {
    capacity: usize,
    /// If `false`, one holder may reserve the whole capacity.
    is_divided: bool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    total: usize,
    /// The reserved amount of each group and of each member. No entry is zero.
    usage: BTreeMap<Holder, usize>,
    /// Each holder's waiters with their amounts, in arrival order. No queue is empty.
    waiters: BTreeMap<Holder, VecDeque<(usize, oneshot::Sender<Reservation>)>>,
}

impl Holder {
    /// The top-level holder, or group, that `name` identifies.
    pub fn new(name: impl Hash) -> Self {
        Self { group: compute_hash(name), member: None }
    }

    /// The member `name` of this group. It may reserve seven eighths of what the other members
    /// leave of the group's share.
    pub fn with_member(self, name: impl Hash) -> Self {
        Self { member: Some(compute_hash(name)), ..self }
    }

    /// The group of this holder, which is the holder itself unless it is a member.
    pub fn get_group(self) -> Self {
        Self { member: None, ..self }
    }
}

/// Hashes `value`. The result is deterministic only within one build.
pub fn compute_hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}

impl FairPool {
    /// Creates a pool of `capacity` units that is divided fairly among its holders.
    pub fn new(capacity: usize) -> Self {
        Self::with_division(capacity, true)
    }

    /// Creates a pool of `capacity` units. Unless `is_divided`, one holder may reserve them all.
    pub fn with_division(capacity: usize, is_divided: bool) -> Self {
        Self(Arc::new(Pool { capacity, is_divided, state: Mutex::default() }))
    }

    /// The total number of units in the pool.
    pub fn capacity(&self) -> usize {
        self.0.capacity
    }

    /// How much more `holder` could reserve now.
    pub fn get_available(&self, holder: Holder) -> usize {
        self.0.get_available(&self.0.state.lock(), holder)
    }

    /// A reservation of zero units for `holder`, which can grow later.
    pub fn create_empty_reservation(&self, holder: Holder) -> Reservation {
        Reservation { pool: self.clone(), holder, amount: 0 }
    }

    /// Reserves `amount` without waiting. `None` if it exceeds the remaining share of `holder`.
    pub fn try_reserve(&self, holder: Holder, amount: usize) -> Option<Reservation> {
        let mut reservation = self.create_empty_reservation(holder);
        reservation.try_grow(self.clamp_amount(amount)).then_some(reservation)
    }

    /// Waits until `holder` can reserve `amount`. The holder with least usage is served first.
    pub async fn reserve(&self, holder: Holder, amount: usize) -> Reservation {
        let amount = self.clamp_amount(amount);
        let receiver = {
            let mut state = self.0.state.lock();
            if !state.waiters.contains_key(&holder)
                && amount <= self.0.get_available(&state, holder)
            {
                state.add_usage(holder, amount);
                return Reservation { pool: self.clone(), holder, amount };
            }
            let (sender, receiver) = oneshot::channel();
            state.waiters.entry(holder).or_default().push_back((amount, sender));
            // The waiters ahead of this one may have been cancelled.
            self.serve_waiters(state);
            receiver
        };
        receiver.await.expect("a waiter is removed only once it is served or dropped")
    }

    /// Caps `amount` at half of the capacity, so that an oversized item can still be admitted.
    /// The pool then has room for no second such item.
    fn clamp_amount(&self, amount: usize) -> usize {
        amount.min(self.0.capacity.div_ceil(2))
    }

    /// Drops cancelled waiters, grants every reservation that now fits, and unlocks `state`.
    fn serve_waiters(&self, mut state: MutexGuard<'_, State>) {
        let mut served = Vec::new();
        while !state.waiters.is_empty() {
            state.waiters.retain(|_, queue| {
                while queue.pop_front_if(|(_, sender)| sender.is_closed()).is_some() {}
                !queue.is_empty()
            });
            let next = (state.waiters.iter())
                .filter(|(holder, queue)| queue[0].0 <= self.0.get_available(&state, **holder))
                .map(|(holder, _)| *holder)
                .min_by_key(|holder| state.get_usage(*holder));
            let Some(holder) = next else { break };
            let waiter = state.waiters.get_mut(&holder).and_then(VecDeque::pop_front);
            let (amount, sender) = waiter.expect("the selected holder has a waiter");
            state.add_usage(holder, amount);
            served.push((sender, Reservation { pool: self.clone(), holder, amount }));
        }
        // A failed send drops its reservation, which locks the pool again.
        drop(state);
        served.into_iter().for_each(|(sender, reservation)| drop(sender.send(reservation)));
    }
}

impl Pool {
    /// How much more `holder` can reserve, given the usage in `state`.
    fn get_available(&self, state: &State, holder: Holder) -> usize {
        if !self.is_divided {
            return self.capacity.saturating_sub(state.total);
        }
        let group_usage = state.get_usage(holder.get_group());
        let unused_by_other_groups = self.capacity.saturating_sub(state.total - group_usage);
        let group_share = unused_by_other_groups - unused_by_other_groups / 4;
        if holder.member.is_none() {
            return group_share.saturating_sub(group_usage);
        }
        let member_usage = state.get_usage(holder);
        let unused_by_other_members = group_share.saturating_sub(group_usage - member_usage);
        (unused_by_other_members - unused_by_other_members / 8).saturating_sub(member_usage)
    }
}

impl State {
    fn get_usage(&self, holder: Holder) -> usize {
        self.usage.get(&holder).copied().unwrap_or(0)
    }

    fn add_usage(&mut self, holder: Holder, amount: usize) {
        self.update_usage(holder, |usage| usage + amount);
    }

    /// Applies `change` to the total, to the usage of `holder` and to that of its group.
    fn update_usage(&mut self, holder: Holder, change: impl Fn(usize) -> usize) {
        self.total = change(self.total);
        for key in std::iter::once(holder).chain(holder.member.map(|_| holder.get_group())) {
            match change(self.get_usage(key)) {
                0 => self.usage.remove(&key),
                usage => self.usage.insert(key, usage),
            };
        }
    }
}

impl Reservation {
    /// Adds `amount` if it fits the holder's share, and returns whether it did.
    pub fn try_grow(&mut self, amount: usize) -> bool {
        let mut state = self.pool.0.state.lock();
        let fits = amount <= self.pool.0.get_available(&state, self.holder);
        if fits {
            state.add_usage(self.holder, amount);
            self.amount += amount;
        }
        fits
    }

    /// Whether this reservation is at least as large as a new one of `amount` would be.
    pub fn covers(&self, amount: usize) -> bool {
        self.amount >= self.pool.clamp_amount(amount)
    }

    /// Returns everything above `amount` to the pool.
    pub fn shrink_to(&mut self, amount: usize) {
        let surplus = self.amount.saturating_sub(amount);
        self.amount -= surplus;
        drop(Self { pool: self.pool.clone(), holder: self.holder, amount: surplus });
    }

    /// Grows toward `amount`, which is in use already. Returns whether all of it fits the holder's
    /// share. What does not fit is not counted, so that it takes no room from other holders.
    pub fn grow_toward(&mut self, amount: usize) -> bool {
        let shortfall = self.pool.clamp_amount(amount).saturating_sub(self.amount);
        let mut state = self.pool.0.state.lock();
        let growth = shortfall.min(self.pool.0.get_available(&state, self.holder));
        state.add_usage(self.holder, growth);
        self.amount += growth;
        growth == shortfall
    }
}

impl Drop for Reservation {
    /// Returns the reserved amount to the pool, and serves its waiters.
    fn drop(&mut self) {
        if self.amount > 0 {
            let mut state = self.pool.0.state.lock();
            state.update_usage(self.holder, |usage| usage - self.amount);
            self.pool.serve_waiters(state);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::FutureExt;
    use rand::{RngExt, SeedableRng, rngs::StdRng};

    use super::*;

    /// Reserves single units for `holder` until its share of `pool` is exhausted.
    fn reserve_all(pool: &FairPool, holder: Holder) -> Vec<Reservation> {
        std::iter::from_fn(|| pool.try_reserve(holder, 1)).collect()
    }

    #[test]
    fn each_holder_gets_three_quarters_of_remaining_capacity() {
        let pool = FairPool::new(256);
        let filled = ["a", "b", "c"].map(|name| reserve_all(&pool, Holder::new(name)));
        assert_eq!(filled.each_ref().map(Vec::len), [192, 48, 12]);
        assert_eq!(reserve_all(&FairPool::with_division(256, false), Holder::new("a")).len(), 256);
    }

    #[test]
    fn members_divide_only_their_group_share() {
        let pool = FairPool::new(256);
        let caller = Holder::new("a");
        let filled =
            Vec::from_iter((0..20).map(|member| reserve_all(&pool, caller.with_member(member))));
        assert_eq!([filled[0].len(), filled[1].len()], [168, 21]);
        assert_eq!(pool.get_available(Holder::new("b")), 48);
    }

    #[test]
    fn oversized_reservation_is_admitted_one_at_a_time() {
        let pool = FairPool::new(100);
        let first = pool.try_reserve(Holder::new("a"), 1000).unwrap();
        assert!(first.covers(5000));
        assert!(pool.try_reserve(Holder::new("b"), 1000).is_none());
        assert!(pool.try_reserve(Holder::new("b"), 30).is_some());
    }

    #[test]
    fn lowest_usage_holder_is_served_first_and_cancelled_waiter_is_skipped() {
        let pool = FairPool::with_division(2, false);
        let [heavy, light] = [0, 1].map(Holder::new);
        let mut reservations = reserve_all(&pool, heavy);
        assert!(pool.reserve(light, 1).now_or_never().is_none());
        let (mut first, mut second) = (pin!(pool.reserve(heavy, 1)), pin!(pool.reserve(light, 1)));
        assert!((&mut first).now_or_never().is_none() && (&mut second).now_or_never().is_none());
        reservations.pop();
        assert!((&mut first).now_or_never().is_none());
        drop(second.now_or_never().unwrap());
        assert!(first.now_or_never().is_some());
    }

    #[test]
    fn random_reservations_stay_within_capacity_and_do_not_leak() {
        let mut rng = StdRng::seed_from_u64(1);
        let pool = FairPool::new(1000);
        let mut reservations = Vec::new();
        for _ in 0..20_000 {
            let holder = Holder::new(rng.random_range(0..4)).with_member(rng.random_range(0..3));
            reservations.extend(pool.try_reserve(holder, rng.random_range(1..100)));
            assert!(
                reservations.iter().map(|reservation| reservation.amount).sum::<usize>() <= 1000
            );
            if !reservations.is_empty() && rng.random_bool(0.4) {
                reservations.swap_remove(rng.random_range(0..reservations.len()));
            }
        }
        reservations.clear();
        let state = pool.0.state.lock();
        assert_eq!((state.total, state.usage.len()), (0, 0));
    }
}
