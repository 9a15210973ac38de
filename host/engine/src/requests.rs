//! Callers' requests to create, read and decide transactions.
//!
//! Any node serves requests for any transaction. Only final states are served from a cache.

use std::{sync::Arc, time::Duration};

use assent_access::Role;
use assent_protocol::{
    Effects, Event, JournalEntry, Plan, RepairAction, Request, Trace, Transaction, TransactionId,
};
use assent_store::{
    ContinuityStatus, Journal, LoadedTransaction, MIN_CHARGED_READ_BYTES, Owner, Ownership, Store,
    StoreError, TransactionFilter, TransactionPage, WriteOutcome,
};
use serde_json::json;
use tokio::time::Instant;

use crate::{
    Error, Snapshot,
    access::Caller,
    admission::Admission,
    cluster::LocalNode,
    deployment::Registry,
    driver::{DriverMessage, DriverTable, ReplyReceiver, StartOutcome, begin_transition},
    drop_large_payloads,
    publisher::Publisher,
    reader::TransactionReader,
    subscriptions::{Subscription, Subscriptions},
    telemetry::Telemetry,
};

/// A transaction to create.
pub struct NewTransaction {
    /// `None` makes the engine generate an id.
    pub id: Option<TransactionId>,
    pub request: Request,
    pub trace: Option<Trace>,
}

/// A request's optional wait for its transaction to become quiescent.
struct QuiescenceWait<'a> {
    requests: &'a Requests,
    /// The subscription and its deadline. `None` if the request does not wait.
    subscription: Option<(Subscription, Instant)>,
}

impl<'a> QuiescenceWait<'a> {
    /// Subscribes to transaction `id` for at most `wait`, unless `wait` is zero.
    fn start(requests: &'a Requests, id: &TransactionId, wait: Duration) -> Self {
        let subscription =
            (!wait.is_zero()).then(|| (requests.subscribe(id), Instant::now() + wait));
        Self { requests, subscription }
    }

    /// Waits, then returns `snapshot` or a later state, charged to the request's memory if large.
    /// The request may have taken effect, so this cannot fail: at worst the state lacks payloads.
    async fn finish(self, snapshot: Snapshot) -> Snapshot {
        let store = &self.requests.store;
        let latest = match self.subscription.filter(|_| !snapshot.is_quiescent()) {
            Some((mut subscription, deadline)) => {
                store.read_limits().release_scope_memory();
                subscription.wait_until_quiescent(snapshot, deadline).await
            }
            None => snapshot,
        };
        let size = latest.estimate_size();
        if latest.progress.has_payloads
            && (size < MIN_CHARGED_READ_BYTES || store.read_limits().try_charge_scope(size))
        {
            return latest;
        }
        let latest = drop_large_payloads(latest);
        Box::pin(self.requests.reader.load_snapshot(&latest.id))
            .await
            .ok()
            .flatten()
            .unwrap_or(latest)
    }
}

/// Executes callers' requests.
pub struct Requests {
    pub(crate) store: Arc<Store>,
    pub(crate) node: Arc<LocalNode>,
    pub(crate) registry: Arc<Registry>,
    pub(crate) admission: Arc<Admission>,
    pub(crate) drivers: Arc<DriverTable>,
    pub(crate) subscriptions: Arc<Subscriptions>,
    pub(crate) reader: Arc<TransactionReader>,
    pub(crate) publisher: Arc<Publisher>,
    pub(crate) telemetry: Arc<Telemetry>,
}

impl Requests {
    /// Creates a transaction for `caller`, or returns the one that an identical request created.
    /// Returns once it is durable, after waiting up to `wait` for it to become quiescent.
    pub async fn create(
        &self,
        caller: &Caller,
        NewTransaction { id, mut request, trace }: NewTransaction,
        wait: Duration,
    ) -> Result<Snapshot, Error> {
        request.check_form()?;
        let is_caller_id = id.is_some();
        let id = id.unwrap_or_else(|| uuid::Uuid::now_v7().into());
        let trace = self.telemetry.traces.create_trace(trace);
        let wait = QuiescenceWait::start(self, &id, wait);

        let continuity = self.store.continuity().get();
        if continuity.is_held() {
            return Err(if self.node.is_paused { Error::Paused } else { Error::StoreHeld });
        }
        // Most ids are new, so the id is looked up only after the insert conflicts.
        let plan_result = self.registry.current().create_plan(
            caller,
            &mut request,
            self.store.clock.now(),
            trace,
        );
        let (plan, versions) = match plan_result {
            Ok((plan, versions)) => {
                // An id that the host has just generated cannot be that of a lost transaction.
                let lost_since = match continuity.status {
                    ContinuityStatus::Recovering { lost_since } if is_caller_id => Some(lost_since),
                    _ => None,
                };
                (Arc::new(Plan { epoch: continuity.epoch, lost_since, ..plan }), versions)
            }
            // This may repeat a request that was valid under an earlier config.
            Err(error) if is_caller_id => {
                let existing = Box::pin(self.find_duplicate(caller, &id, &request, error)).await?;
                return Ok(wait.finish(existing).await);
            }
            Err(error) => return Err(error),
        };
        let create_may_exist_error = || Error::MayExist(id.clone());
        loop {
            let transaction = Transaction::new(id.clone(), plan.clone());
            let admit = |()| {
                self.admission.admit(Journal::compute_holder(&plan), transaction.estimate_size())
            };
            let start_outcome = match self.node.check_ready().and_then(admit) {
                Ok(memory) => self.drivers.start_new(transaction, versions.clone(), memory),
                Err(error) => {
                    StartOutcome::AlreadyDriven(self.drivers.get_handle(&id).ok_or(error)?)
                }
            };
            match start_outcome {
                StartOutcome::Started(reply) => {
                    match reply.await.map_err(|_| create_may_exist_error())? {
                        Err(Error::IdTaken(_)) => break,
                        create_result => {
                            drop((versions, plan, request));
                            return Ok(wait.finish(create_result?).await);
                        }
                    }
                }
                // The existing driver's first write may be in progress, or may yet be abandoned.
                StartOutcome::AlreadyDriven(existing_driver) => {
                    let (message, reply) = DriverMessage::with_reply(None);
                    existing_driver.send(message);
                    if self.await_reply(reply).await.transpose()?.is_some() {
                        break;
                    }
                }
            }
        }
        drop(versions);
        let existing =
            Box::pin(self.find_duplicate(caller, &id, &plan.request, create_may_exist_error()))
                .await?;
        Ok(wait.finish(existing).await)
    }

    /// Returns transaction `id` if `caller` created it with the same `request`. Fails with
    /// `IdTaken` if it differs, and with `not_found_error` if it does not exist.
    async fn find_duplicate(
        &self,
        caller: &Caller,
        id: &TransactionId,
        request: &Request,
        not_found_error: Error,
    ) -> Result<Snapshot, Error> {
        let existing = self.reader.find_transaction(id).await?.ok_or(not_found_error)?;
        let is_duplicate =
            existing.plan.caller == caller.name && existing.plan.request.has_same_content(request);
        if is_duplicate { Ok(existing) } else { Err(Error::IdTaken(id.clone())) }
    }

    /// Returns transaction `id`, after waiting up to `wait` for it to become quiescent. Fails with
    /// `NotFound` also if `caller` may not view it.
    pub async fn get_transaction(
        &self,
        caller: &Caller,
        id: &TransactionId,
        wait: Duration,
    ) -> Result<Snapshot, Error> {
        let wait = QuiescenceWait::start(self, id, wait);
        let found =
            self.reader.find_transaction(id).await?.filter(|found| caller.can_view(&found.plan));
        let latest = wait.finish(found.ok_or_else(|| Error::NotFound(id.clone()))?).await;
        // A read has no effect, so it fails rather than omit payloads.
        if latest.progress.has_payloads { Ok(latest) } else { Err(StoreError::Busy.into()) }
    }

    /// Returns transaction `id` without an access check, or `None` if it is missing or unreadable,
    /// so that a batch continues.
    pub async fn find_readable_transaction(
        &self,
        id: &TransactionId,
    ) -> Result<Option<Snapshot>, Error> {
        match self.reader.find_transaction(id).await {
            Err(Error::Store(StoreError::Unreadable(_) | StoreError::TooLarge { .. })) => Ok(None),
            other => other,
        }
    }

    /// Subscribes to the changes of transaction `id`, which need not exist yet.
    pub fn subscribe(&self, id: &TransactionId) -> Subscription {
        self.subscriptions.subscribe(id)
    }

    /// Returns transaction `id` and its journal entries, from one consistent read.
    pub async fn get_history(
        &self,
        caller: &Caller,
        id: &TransactionId,
    ) -> Result<(Transaction, Vec<JournalEntry>), Error> {
        self.reader
            .load_visible_transaction(caller, id)
            .await
            .map(|loaded| (loaded.transaction, loaded.history))
    }

    /// Lists up to `limit` transactions that match `filter` and that `caller` may view.
    pub async fn list_transactions(
        &self,
        caller: &Caller,
        filter: TransactionFilter,
        limit: u32,
    ) -> Result<TransactionPage, Error> {
        let caller = (!caller.can_view_all()).then(|| caller.name.clone());
        let _query_slot = self.store.read_limits().reserve_query().await;
        Ok(self.store.transactions().list(&TransactionFilter { caller, ..filter }, limit).await?)
    }

    /// Requests a commit of transaction `id`, or a rollback if `commit` is false. Returns once the
    /// request is durable, after waiting up to `wait` for the transaction to become quiescent.
    pub async fn request_decision(
        &self,
        caller: &Caller,
        id: &TransactionId,
        commit: bool,
        wait: Duration,
    ) -> Result<Snapshot, Error> {
        self.node.require_changeable_store()?;
        if caller.can_view_all() {
            Box::pin(self.authorize_decision(caller, id, commit)).await?;
        }
        let wait = QuiescenceWait::start(self, id, wait);
        let event = match commit {
            _ if caller.role() >= Role::Operator => Event::OperatorDecision { commit },
            true => Event::Commit,
            false => Event::Rollback,
        };
        Ok(wait.finish(self.submit_event(caller, id, event).await?).await)
    }

    /// If transaction `id` is another caller's, requires the operator role and audits the request.
    async fn authorize_decision(
        &self,
        caller: &Caller,
        id: &TransactionId,
        commit: bool,
    ) -> Result<(), Error> {
        // Read the stored plan: a driver's may belong to a create that is about to lose this id.
        if self.reader.load_visible_transaction(caller, id).await?.transaction.plan.caller
            != caller.name
        {
            caller.require_role(Role::Operator)?;
            let event = if commit { "commit_asked" } else { "rollback_asked" };
            self.store
                .audit()
                .append_record(&caller.name, event, json!({ "transaction": id }))
                .await?;
        }
        Ok(())
    }

    /// Applies `event` to transaction `id` and returns the stored result. Starts a driver if this
    /// node can drive the transaction, and otherwise stores the event for its owner.
    pub(crate) async fn submit_event(
        &self,
        caller: &Caller,
        id: &TransactionId,
        event: Event,
    ) -> Result<Snapshot, Error> {
        // A hold can begin at any moment, and then the event describes a history that was lost.
        let check_store = || match self.node.is_paused || !is_observation(&event) {
            true => self.node.require_changeable_store(),
            false => Ok(()),
        };
        // The loop repeats only after a conflict with another write.
        loop {
            check_store()?;
            let (message, reply) = DriverMessage::with_reply(Some(event.clone()));
            if let Some(handle) =
                self.drivers.get_handle(id).filter(|handle| caller.can_view(&handle.plan))
            {
                handle.send(message);
            } else {
                let stored = Box::pin(self.reader.load_visible_transaction(caller, id)).await?;
                check_store()?;
                let owner = stored.ownership.owner;
                let is_unowned_or_local =
                    owner.is_claimable() || owner == Owner::Node(self.node.lease().node);
                let can_drive = is_unowned_or_local
                    && !stored.transaction.progress.finished
                    && self.node.check_ready().is_ok();
                let reserve_memory = || {
                    self.admission
                        .try_resume(stored.journal.holder, stored.transaction.estimate_size())
                };
                let Some(memory) = can_drive.then(reserve_memory).flatten() else {
                    match Box::pin(self.store_event_for_owner(stored, event.clone())).await? {
                        Some(snapshot) => return Ok(snapshot),
                        None => continue,
                    }
                };
                self.drivers.resume(stored, memory, None, message);
            }
            if let Some(reply) = self.await_reply(reply).await {
                return reply;
            }
        }
    }

    /// Stores `event` without starting calls, and marks the transaction as due. Returns `None` if
    /// another write came first.
    async fn store_event_for_owner(
        &self,
        stored: LoadedTransaction,
        event: Event,
    ) -> Result<Option<Snapshot>, Error> {
        let LoadedTransaction { mut transaction, mut journal, ownership, .. } = stored;
        let now = self.store.clock.now();

        let mut transition = begin_transition(&self.store, &mut transaction, journal.epoch);
        let event_result = transition.handle_event(event);
        let Effects { entries, state_changes, .. } = transition.finish_without_calls();

        if !entries.is_empty() {
            let ownership = Ownership { owner: ownership.owner.without_queue(), due_at: Some(now) };
            let event_batch = self.publisher.build_event_batch(&transaction, false, &state_changes);
            let write = self.store.journals().prepare_write(
                &mut journal,
                &transaction,
                &entries,
                ownership,
                event_batch,
            );
            match self.store.write(&write).await {
                WriteOutcome::Durable => {}
                WriteOutcome::Conflict => return Ok(None),
                WriteOutcome::Unknown => return Err(Error::StoreDown),
            }
        }
        let snapshot = Arc::new(transaction);
        match entries.is_empty() {
            true => self.subscriptions.notify(&snapshot, journal.version, None),
            false => self.publisher.publish_write(&snapshot, journal.version, &entries, false),
        }
        Ok(Some(event_result.map(|()| snapshot)?))
    }

    /// Waits for a driver's `reply`, or fails once the store is unwritable. Returns `None` if the
    /// driver exited without applying the message.
    async fn await_reply(&self, reply: ReplyReceiver) -> Option<Result<Snapshot, Error>> {
        tokio::select! {
            biased;
            reply = reply => reply.ok(),
            () = self.store.wait_for_writability(false) => Some(Err(Error::StoreDown)),
        }
    }
}

/// Whether `event` only reports what a participant has done, which a held store accepts.
fn is_observation(event: &Event) -> bool {
    match event {
        Event::Surveyed(_) => true,
        Event::Repair(repair) => (repair.actions.iter()).all(|(_, _, action)| {
            matches!(action, RepairAction::MarkApplied(_) | RepairAction::MarkNotApplied)
        }),
        _ => false,
    }
}
