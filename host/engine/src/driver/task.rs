//! A driver's loop: wait for work, run a transition, store it, then start its calls.

use std::{panic::AssertUnwindSafe, pin::pin, sync::Arc, time::Duration};

use assent_capabilities::CallResult;
use assent_common::{
    clock::NO_TIMEOUT, fair_pool::Holder, lease::Lease, task::yield_to_ready_tasks,
};
use assent_protocol::{
    Call, Conflict, DueCall, Effects, ErrorCode, Event, InFlightCall, Reason, Reply, Step,
    Timestamp, Transaction, TransactionId,
};
use assent_store::{
    Journal, LoadedTransaction, Owner, Ownership, QueueId, Store, StoreError, TAKEOVER_DELAY,
    Write, WriteOutcome,
};
use futures_util::FutureExt;
use tokio::{
    sync::mpsc,
    time::{Instant, sleep, timeout_at},
};

use super::{DriverContext, DriverHandle, DriverMessage, ReplyReceiver, begin_transition};
use crate::{
    Error, Snapshot,
    admission::TransactionMemory,
    deployment::Version,
    dispatch::CallPurpose,
    limiter::{CallClass, CallOrigin, CallPermit},
    scheduling::{Blocker, DrainToken, QueueTable},
};

const STORE_RETRY_DELAY: Duration = Duration::from_millis(250);
const BLOCKED_CALL_POLL_INTERVAL: Duration = Duration::from_millis(250);
/// Maximum delay of a write that no call or caller waits for, so that later events can share it.
const COALESCE_WINDOW: Duration = Duration::from_millis(10);
/// How long a transaction with no call in flight stays in memory.
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a node owns a transaction before it checks that a driver still has it.
const OWNERSHIP_CHECK_INTERVAL: Duration = Duration::from_secs(30);

/// The state of the task that drives one transaction.
pub(super) struct Driver {
    context: Arc<DriverContext>,
    /// Copy-on-write: a transition clones it only if the previous snapshot is still referenced.
    transaction: Snapshot,
    journal: Journal,
    /// The owner and due time that were last stored.
    ownership: Ownership,
    memory: Arc<TransactionMemory>,
    /// Held from when it is loaded from a queue until it has no call in flight.
    drain_token: Option<DrainToken>,
    inbox: mpsc::UnboundedReceiver<DriverMessage>,
    handle: DriverHandle,
    /// Taken from the inbox, and not yet durable.
    pending_messages: Vec<DriverMessage>,
    /// Keeps the pinned versions from being collected until the first write references them.
    versions: Vec<Arc<Version>>,
}

/// The accumulated result of the transitions that the next write stores.
#[derive(Default)]
struct PendingWrite {
    effects: Effects,
    /// One result for each pending message that has been applied, in order.
    event_results: Vec<Result<(), Conflict>>,
    /// One for each call. `None` if the participant is not in the config, and so has no limiter.
    permits: Vec<Option<CallPermit>>,
}

impl Driver {
    /// Creates the driver of the new `transaction`, and the receiver of its first write's result.
    pub fn for_new(
        context: &Arc<DriverContext>,
        transaction: Transaction,
        versions: Vec<Arc<Version>>,
        memory: Arc<TransactionMemory>,
    ) -> (Self, ReplyReceiver) {
        let journal = context.store.journals().create(&transaction.plan);
        let (message, reply_receiver) = DriverMessage::with_reply(None);
        let stored = LoadedTransaction {
            transaction,
            journal,
            history: Vec::new(),
            ownership: Ownership::default(),
        };
        let driver = Self {
            versions,
            pending_messages: vec![message],
            ..Self::new(context, stored, memory)
        };
        (driver, reply_receiver)
    }

    /// Creates the driver of `stored`, which first recovers any calls that were in flight.
    pub fn for_stored(
        context: &Arc<DriverContext>,
        stored: LoadedTransaction,
        memory: Arc<TransactionMemory>,
        drain_token: Option<DrainToken>,
    ) -> Self {
        let mut driver = Self { drain_token, ..Self::new(context, stored, memory) };
        if driver.transaction.list_calls_in_flight().next().is_some() {
            driver.pending_messages.push(Event::Recovered.into());
        }
        driver
    }

    fn new(
        context: &Arc<DriverContext>,
        stored: LoadedTransaction,
        memory: Arc<TransactionMemory>,
    ) -> Self {
        let LoadedTransaction { transaction, journal, ownership, .. } = stored;
        let (sender, inbox) = mpsc::unbounded_channel();
        let handle = DriverHandle { plan: transaction.plan.clone(), inbox: sender };
        Self {
            context: context.clone(),
            transaction: Arc::new(transaction),
            journal,
            ownership,
            memory,
            drain_token: None,
            inbox,
            handle,
            pending_messages: Vec::new(),
            versions: Vec::new(),
        }
    }

    pub fn id(&self) -> &TransactionId {
        &self.transaction.id
    }

    pub fn handle(&self) -> &DriverHandle {
        &self.handle
    }

    /// Drives the transaction until it is final, idle, queued, or taken over by another node.
    pub async fn run(&mut self) {
        let mut wake_at = None;
        loop {
            if self.pending_messages.is_empty() && !self.wait_for_work(wake_at).await {
                return;
            }
            if self.transaction.is_unreconciled() {
                Box::pin(self.survey_if_due()).await;
            }
            yield_to_ready_tasks().await;
            let is_new = self.journal.is_new();
            let mut pending_write = PendingWrite::default();
            let in_flight: Vec<_> = self.transaction.list_calls_in_flight().collect();
            let is_stopping = self.coalesce_events(&mut pending_write).await;
            let PendingWrite { effects, event_results, permits } = pending_write;
            let lease = self.context.node.lease();
            let ownership = self.compute_ownership(&effects, &lease, is_stopping);
            // A transaction with a call in flight cannot be queued, so it polls its blocked calls.
            let is_polling = !ownership.owner.is_claimable() && !effects.blocked_calls.is_empty();
            let poll_at =
                is_polling.then(|| self.context.store.clock.now() + BLOCKED_CALL_POLL_INTERVAL);
            wake_at = effects.wake_at.into_iter().chain(poll_at).min();
            if !effects.entries.is_empty()
                || self.has_reply_sender()
                || ownership.owner.queue() != self.ownership.owner.queue()
            {
                let event_batch = self.context.publisher.build_event_batch(
                    &self.transaction,
                    is_new,
                    &effects.state_changes,
                );
                let store = &self.context.store;
                let write = store.journals().prepare_write(
                    &mut self.journal,
                    &self.transaction,
                    &effects.entries,
                    ownership,
                    event_batch,
                );
                match self.write_with_retry(&write, is_new).await {
                    true => self.ownership = ownership,
                    false if Box::pin(self.reload_after_conflict(&in_flight)).await => continue,
                    false => return,
                }
                let snapshot = &self.transaction;
                let has_calls_in_flight = !ownership.owner.is_claimable();
                self.context.publisher.publish_write(
                    snapshot,
                    self.journal.version,
                    &effects.entries,
                    has_calls_in_flight,
                );
                self.versions.clear();
                for (message, event_result) in self.pending_messages.drain(..).zip(event_results) {
                    let result = event_result.map(|()| snapshot.clone()).map_err(Into::into);
                    let _ = message.reply_sender.map(|reply_sender| reply_sender.send(result));
                }
                for (call, permit) in effects.calls.into_iter().zip(permits) {
                    self.spawn_call(call, permit, &lease);
                }
                self.drain_token.take_if(|_| !has_calls_in_flight);
            }
            self.pending_messages.clear();
            let is_idle = self.ownership.owner.is_claimable();
            let is_queued = self.ownership.owner.queue().is_some() && self.inbox.is_empty();
            if self.transaction.progress.finished || is_idle && (is_stopping || is_queued) {
                return;
            }
        }
    }

    /// Waits for a message or for `wake_at`. Returns `false` if the driver should exit as idle.
    async fn wait_for_work(&mut self, wake_at: Option<Timestamp>) -> bool {
        let wake_at = wake_at.map(|time| self.context.store.clock.to_instant(time));
        let unload_at = self.ownership.owner.is_claimable().then(|| Instant::now() + IDLE_TIMEOUT);
        let message = match wake_at.into_iter().chain(unload_at).min() {
            Some(time) => timeout_at(time, self.inbox.recv()).await.unwrap_or_default(),
            None => self.inbox.recv().await,
        };
        self.pending_messages.extend(message);
        !self.pending_messages.is_empty() || wake_at.is_some_and(|time| time <= Instant::now())
    }

    /// Runs a survey if one is due, and appends its result to `pending_messages`.
    async fn survey_if_due(&mut self) {
        let Self { context, transaction, .. } = self;
        if transaction.get_next_survey_time().is_some_and(|time| time <= context.store.clock.now())
        {
            let result = context
                .node
                .stopping
                .run_until_cancelled(
                    context.dispatcher.run_survey(transaction, CallPurpose::Survey),
                )
                .await;
            self.pending_messages
                .extend(result.flatten().map(|result| Event::Surveyed(result).into()));
        }
    }

    /// Applies queued events to `pending_write`, waiting up to `COALESCE_WINDOW` for more if no
    /// call or caller needs the write. Returns whether the node was stopping.
    async fn coalesce_events(&mut self, pending_write: &mut PendingWrite) -> bool {
        let mut deadline = None;
        loop {
            self.pending_messages.extend(std::iter::from_fn(|| self.inbox.try_recv().ok()));
            let is_stopping = self.context.node.is_stopping();
            self.apply_pending_events(pending_write, is_stopping);
            let can_wait = pending_write.effects.calls.is_empty()
                && !self.has_reply_sender()
                && self.transaction.list_calls_in_flight().next().is_some();
            if can_wait
                && let deadline = *deadline.get_or_insert_with(|| Instant::now() + COALESCE_WINDOW)
                && let Ok(Some(message)) = timeout_at(deadline, self.inbox.recv()).await
            {
                self.pending_messages.push(message);
            } else {
                return is_stopping;
            }
        }
    }

    /// Whether any pending message expects a reply.
    fn has_reply_sender(&self) -> bool {
        self.pending_messages.iter().any(|message| message.reply_sender.is_some())
    }

    /// Runs one transition over the unapplied messages, and adds its effects to the pending write.
    /// With `is_stopping`, the transition starts no calls.
    fn apply_pending_events(
        &mut self,
        PendingWrite { effects, event_results, permits }: &mut PendingWrite,
        is_stopping: bool,
    ) {
        let answered_count = self.pending_messages[event_results.len()..]
            .iter()
            .filter(|message| message.is_call_reply())
            .count();
        let mut call_count =
            self.transaction.list_calls_in_flight().count().saturating_sub(answered_count);
        let Self { context, memory, journal, .. } = self;
        // The transition may move a step to another version, but never to another participant.
        let plan = &self.handle.plan;
        let cluster_settings = context.settings.current();
        let mut admitted_calls = self.ownership.owner.queue().map(|_| Vec::new());
        let mut admit_call = |call: DueCall| {
            let Step { participant: name, bind, .. } = &plan.steps()[call.step];
            let has_too_many_copies =
                !bind.is_empty() && call_count >= memory.get_max_bound_calls();
            if memory.is_exceeded()
                || has_too_many_copies
                || cluster_settings.paused_participants.contains(name)
            {
                return false;
            }
            let class = classify_call(call, journal.holder);
            match context.registry.get_participant(name).map(|found| found.limiter.try_admit(class))
            {
                Some(None) => return false,
                permit => permits.push(permit.flatten()),
            }
            call_count += 1;
            admitted_calls.iter_mut().for_each(|calls| calls.push(call));
            true
        };
        let transaction = Arc::make_mut(&mut self.transaction);
        let mut transition = begin_transition(&context.store, transaction, journal.epoch)
            .with_call_filter(&mut admit_call);
        let mut apply_event = |event: &Event| transition.handle_event(event.clone());
        let unapplied_messages = self.pending_messages[event_results.len()..].iter();
        event_results.extend(
            unapplied_messages
                .map(|message| message.event.as_deref().map_or(Ok(()), &mut apply_event)),
        );
        let earlier_effects = std::mem::replace(
            effects,
            if is_stopping { transition.finish_without_calls() } else { transition.finish() },
        );
        effects.entries.splice(..0, earlier_effects.entries);
        effects.state_changes.splice(..0, earlier_effects.state_changes);
        // Registers the queue's blockers, which a node that has just started does not know.
        if let Some(calls) = admitted_calls {
            self.choose_queue(&[calls, effects.blocked_calls.clone()].concat());
        }
    }

    /// Returns the owner and due time to store with `effects`. The node of `lease` owns the
    /// transaction only while a call is in flight.
    fn compute_ownership(&self, effects: &Effects, lease: &Lease, is_stopping: bool) -> Ownership {
        let now = self.context.store.clock.now();
        let owner = Owner::Node(lease.node);
        if self.transaction.list_calls_in_flight().next().is_some() {
            // Keeping `due_at` unchanged avoids rewriting its index entry.
            let unchanged_due_at =
                self.ownership.due_at.filter(|due| self.ownership.owner == owner && *due > now);
            return Ownership {
                owner,
                due_at: unchanged_due_at.or(Some(now + OWNERSHIP_CHECK_INTERVAL)),
            };
        }
        let queue = self.choose_queue(&effects.blocked_calls);
        let due_at = match effects.wake_at {
            _ if is_stopping => Some(now),
            // A queue drains in `due_at` order: deadlines first, then the longest waiting.
            None if queue.is_some() => Some(self.transaction.progress.updated_at + NO_TIMEOUT),
            Some(wake_at) if wake_at <= now + IDLE_TIMEOUT && queue.is_none() => {
                Some(wake_at + TAKEOVER_DELAY)
            }
            wake_at => wake_at,
        };
        Ownership { owner: queue.map_or(Owner::Unowned, Owner::Queue), due_at }
    }

    /// The queue in which the transaction waits for `blocked_calls`, if there are any.
    fn choose_queue(&self, blocked_calls: &[DueCall]) -> Option<QueueId> {
        blocked_calls.first()?;
        if self.memory.is_exceeded() {
            return Some(QueueTable::get_overflow_queue(self.journal.holder));
        }
        let blockers = blocked_calls.iter().map(|call| Blocker {
            participant: self.transaction.plan.steps()[call.step].participant.clone(),
            class: classify_call(*call, self.journal.holder),
        });
        Some(self.context.queues.register_queue(blockers.collect()))
    }

    /// Stores `write`, retrying while its outcome is unknown. Returns `false` after a conflict, or
    /// if the transaction `is_new` and its failed first write was not stored.
    async fn write_with_retry(&mut self, write: &Arc<Write>, is_new: bool) -> bool {
        let store = &self.context.store;
        let id = &self.transaction.id;
        loop {
            let outcome = store.write(write).await;
            if outcome == WriteOutcome::Durable {
                return true;
            }
            if is_new && let Some(creator) = self.pending_messages[0].reply_sender.take() {
                let create_error = if outcome == WriteOutcome::Conflict {
                    Error::IdTaken
                } else {
                    Error::MayExist
                };
                let _ = creator.send(Err(create_error(id.clone())));
            }
            if outcome == WriteOutcome::Conflict {
                return false;
            }
            sleep(STORE_RETRY_DELAY).await;
            store.wait_for_writability(true).await;
            // The caller received an error and may retry under another id, so a new transaction
            // continues only if it was stored.
            if is_new && !Box::pin(is_stored(store, id)).await {
                return false;
            }
        }
    }

    /// Reloads the transaction after a write conflict. Returns `true` if the other node only added
    /// a caller's request, so that this driver can still store the replies to `in_flight`.
    async fn reload_after_conflict(&mut self, in_flight: &[InFlightCall]) -> bool {
        while !self.ownership.owner.is_claimable() {
            match self.context.store.transactions().read(&self.transaction.id).await {
                Err(StoreError::Database(_) | StoreError::Busy) => sleep(STORE_RETRY_DELAY).await,
                Ok(Some(LoadedTransaction { transaction, journal, ownership, .. }))
                    if ownership.owner == self.ownership.owner
                        && journal.epoch == self.journal.epoch
                        && transaction.list_calls_in_flight().eq(in_flight.iter().copied()) =>
                {
                    self.transaction = transaction.into();
                    self.journal = journal;
                    self.ownership = ownership;
                    // The request may have created work, and the row is marked as due.
                    self.pending_messages.push(DriverMessage::with_reply(None).0);
                    return true;
                }
                _ => break,
            }
        }
        false
    }

    /// Runs `call` in its own task, which sends the reply to this driver's inbox.
    fn spawn_call(&self, call: Call, permit: Option<CallPermit>, lease: &Arc<Lease>) {
        let memory = self.memory.clone();
        let dispatcher = self.context.dispatcher.clone();
        let snapshot = self.transaction.clone();
        let inbox = self.handle.inbox.clone();
        let lease = lease.clone();
        tokio::spawn(async move {
            let call_result = {
                let purpose = CallPurpose::Step { permit: permit.as_ref(), memory: &memory };
                let call_future =
                    pin!(dispatcher.call_participant(&snapshot, &call, lease, purpose));
                AssertUnwindSafe(call_future).catch_unwind().await
            };
            let CallResult { reply, log, response_memory, .. } = call_result.unwrap_or_else(|_| {
                let reason = Reason::new(ErrorCode::Trap, "the host failed during this call");
                Reply::interrupted(call.kind, reason).into()
            });
            // A remaining reference would make the next transition clone the transaction.
            drop((snapshot, permit));
            memory.add_output(reply.output().map_or(0, |output| output.as_str().len()));
            let message = Event::Replied { step: call.step, reply, log }.into();
            let _ = inbox.send(DriverMessage { _response_memory: response_memory, ..message });
        });
    }
}

/// Returns the class by which the limiter admits `call`, for a transaction of `holder`.
fn classify_call(call: DueCall, holder: Holder) -> CallClass {
    let DueCall { is_second_phase, is_repeat, is_parked, .. } = call;
    CallClass {
        origin: CallOrigin { caller: holder.get_group(), is_repeat },
        is_second_phase,
        is_parked,
    }
}

/// Whether transaction `id` exists in `store`. Retries for as long as the store is unavailable.
async fn is_stored(store: &Store, id: &TransactionId) -> bool {
    loop {
        match store.transactions().read(id).await {
            Err(StoreError::Database(_) | StoreError::Busy) => sleep(STORE_RETRY_DELAY).await,
            found => return !matches!(found, Ok(None)),
        }
    }
}
