//! Claims due rows, and starts a task for each claimed or orphaned row.

use std::collections::{HashMap, HashSet};

use assent_sql::Error;
use tokio::time::Instant;

use super::JobPoller;
use crate::{
    blocked::BlockReason,
    decision::{Decider, Decision, get_transaction_state, needs_store_lookup},
    identity::{Claim, ClaimOwner},
    job::{Job, JobUpdate},
    report::Report,
    table::{JobRow, PendingRow, Precondition, Table, get_current_time},
};

/// A claim to write, with the `identity` of its [`Decision`].
type NewClaim = (Claim, Option<Claim>);

impl JobPoller {
    /// Claims and starts each of the due `rows`, parks it as a duplicate, or records why it is
    /// blocked. Claims nothing and requests a scan if the layout changed or the node is not ready.
    pub(super) async fn claim_rows(
        &mut self,
        table: &mut Table<'_>,
        mut rows: Vec<PendingRow>,
    ) -> Result<(), Error> {
        if Instant::now() < self.check_locks_until {
            let locked = table.find_locked_ids(rows.iter().map(|row| row.id).collect()).await?;
            for row in rows.extract_if(.., |row| locked.contains(&row.id)) {
                self.blocked_rows.record_row(row.id, BlockReason::Locked);
            }
        }
        if rows.is_empty() {
            return Ok(());
        }
        // Commit first: the store may be slow, and an open batch blocks the application's writes.
        if rows.iter().any(needs_store_lookup) {
            table.end_batch().await?;
        }
        // A row that has a nonce must not be claimed by its content: a restore would run it again.
        if table.has_new_nonce_column().await? {
            self.layout = None;
            self.search.request_scan();
            return Ok(());
        }
        let rows = self.derive_identities(table, rows).await?;
        let is_tracked = |id: &_| self.tracked_jobs.contains_key(id);
        let decider = Decider {
            engine: &self.engine,
            store: &self.store,
            claim_factory: &self.claim_factory,
            is_tracked: &is_tracked,
        };
        let decisions = decider.decide_rows(rows).await;
        if self.engine.node().check_ready().is_err() {
            self.search.request_scan();
            return Ok(());
        }

        let mut claims: HashMap<Precondition, Vec<NewClaim>> = HashMap::new();
        let mut duplicates: HashMap<Precondition, Vec<Claim>> = HashMap::new();
        for (row, decision) in decisions {
            match decision {
                Decision::Claim { claim, identity } => {
                    claims.entry(row.precondition).or_default().push((claim, identity));
                }
                Decision::ParkAsDuplicate(earlier_job) => {
                    self.blocked_rows.record_row(row.id, BlockReason::UpdateIgnored);
                    duplicates.entry(row.precondition).or_default().push(earlier_job);
                }
                Decision::Skip(reason) => self.blocked_rows.record_row(row.id, reason),
            }
        }
        for (precondition, earlier_jobs) in duplicates {
            table.park_duplicates(&earlier_jobs.iter().collect::<Vec<_>>(), precondition).await?;
        }
        for (precondition, claims) in claims {
            self.write_claims(table, claims, precondition).await?;
        }
        Ok(())
    }

    /// Pairs each of `rows` with the claim derived from its nonce or content. Omits a row that has
    /// no nonce and is no longer pending.
    async fn derive_identities(
        &mut self,
        table: &mut Table<'_>,
        rows: Vec<PendingRow>,
    ) -> Result<Vec<(PendingRow, Claim)>, Error> {
        let ids: Vec<_> = rows.iter().filter(|row| row.nonce.is_none()).map(|row| row.id).collect();
        let contents =
            if ids.is_empty() { Vec::new() } else { table.read_pending_rows(&ids).await? };
        let mut identities: HashMap<_, _> =
            contents.iter().map(|row| (row.id, self.derive_identity(row))).collect();
        let pair_row = |row: PendingRow| {
            let identity = match &row.nonce {
                Some(nonce) => self.claim_factory.derive_from_nonce(row.id, nonce),
                None => identities.remove(&row.id)?,
            };
            Some((row, identity))
        };
        Ok(rows.into_iter().filter_map(pair_row).collect())
    }

    /// Derives the claim of `row` from its nonce, or from its content if it has no nonce.
    fn derive_identity(&self, row: &JobRow) -> Claim {
        match &row.nonce {
            Some(nonce) => self.claim_factory.derive_from_nonce(row.id, nonce),
            None => self.claim_factory.derive_from_content(row.id, &row.content),
        }
    }

    /// Writes `claims` to the rows that still meet `precondition`, and starts a job for each row
    /// that this node's write claimed.
    async fn write_claims(
        &mut self,
        table: &mut Table<'_>,
        claims: Vec<NewClaim>,
        precondition: Precondition,
    ) -> Result<(), Error> {
        let (ids, claims_to_write): (Vec<_>, Vec<_>) =
            claims.iter().map(|(claim, _)| (claim.row_id, claim)).unzip();
        let update_time = get_current_time();
        let claimed_count = table.write_claims(&claims_to_write, precondition, update_time).await?;
        // Removed again below for each row that has started, here or on another node.
        ids.iter().for_each(|id| self.blocked_rows.record_row(*id, BlockReason::UpdateIgnored));
        if claimed_count == 0 {
            return Ok(());
        }
        let mut claims: HashMap<_, _> =
            claims.into_iter().map(|new_claim| (new_claim.0.row_id, new_claim)).collect();
        for row in self.read_claimed_rows(table, &ids).await? {
            self.blocked_rows.remove_row(row.id);
            let Some((claim, identity)) = claims.remove(&row.id) else { continue };
            // Nodes derive equal claims, so only `update_time` tells which node wrote one.
            let is_own = row
                .claim
                .as_ref()
                .is_some_and(|stored| stored.transaction_id == claim.transaction_id)
                && (claimed_count == ids.len() || row.update_time == Some(update_time));
            if !is_own {
                continue;
            }
            // The row may have been replaced after it was read, and its predecessor may have run.
            let is_replaced = identity.as_ref().is_some_and(|expected| {
                expected.transaction_id != self.derive_identity(&row).transaction_id
            });
            let id = &claim.transaction_id;
            if is_replaced && !matches!(get_transaction_state(&self.engine, id).await, Ok(None)) {
                let report = Report::for_duplicate(id);
                let _ = self.update_sender.send(JobUpdate::Changed(claim, report));
            } else {
                self.start_job(table, row, identity.is_some()).await?;
            }
        }
        Ok(())
    }

    /// Starts tracking the already claimed rows `ids`, which no node seems to track.
    pub(super) async fn adopt_rows(
        &mut self,
        table: &mut Table<'_>,
        ids: &[i64],
    ) -> Result<(), Error> {
        for row in self.read_claimed_rows(table, ids).await? {
            self.start_job(table, row, false).await?;
        }
        Ok(())
    }

    /// Commits the batch and reads the started rows `ids`. Omits rows that share an id, because one
    /// transaction would mark all of them as successful.
    async fn read_claimed_rows(
        &mut self,
        table: &mut Table<'_>,
        ids: &[i64],
    ) -> Result<Vec<JobRow>, Error> {
        // A job must not run under a claim that could still be rolled back.
        table.end_batch().await?;
        let mut rows = table.read_started_rows(ids).await?;
        let repeated_ids: HashSet<_> = rows
            .windows(2)
            .filter(|pair| pair[0].id == pair[1].id)
            .map(|pair| pair[0].id)
            .collect();
        rows.retain(|row| !repeated_ids.contains(&row.id));
        Ok(rows)
    }

    /// Spawns the task of `row`, unless it is tracked already or its claim is not this
    /// installation's. Releases the claim if another row with its ordering key is running.
    async fn start_job(
        &mut self,
        table: &mut Table<'_>,
        row: JobRow,
        is_first_claim: bool,
    ) -> Result<(), Error> {
        let Some(claim) = row.claim.filter(|claim| {
            self.claim_factory.get_owner(claim) == ClaimOwner::ThisInstallation
                && !self.tracked_jobs.contains_key(&claim.transaction_id)
        }) else {
            return Ok(());
        };
        let id = claim.transaction_id.clone();
        // Two nodes can each claim a row of one key. The later one sees the other's row here.
        if row.has_running_sibling {
            match get_transaction_state(&self.engine, &id).await {
                Ok(Some(_)) => {}
                Ok(None) => {
                    self.released_keys.extend(row.content.ordering_key);
                    return table.release_claim(&claim).await;
                }
                // A later scan adopts it.
                Err(_) => return Ok(()),
            }
        }
        self.tracked_jobs.insert(id.clone(), row.content.ordering_key.clone());
        self.starting_jobs.insert(id);
        self.last_job_start = Instant::now();
        self.job_tasks.spawn(Job { claim, content: row.content, is_first_claim }.run_until_final(
            self.engine.clone(),
            self.store.clone(),
            self.source.clone(),
            self.claim_factory.clone(),
            self.update_sender.clone(),
        ));
        Ok(())
    }
}
