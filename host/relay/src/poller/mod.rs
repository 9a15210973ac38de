//! The loop for one job table: claims the due rows, and writes status changes back to them.

mod claiming;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use assent_engine::{Engine, JobSource};
use assent_protocol::TransactionId;
use assent_sql::{Error, Fault, durability::NOT_DURABLE};
use assent_store::Store;
use futures_util::FutureExt;
use tokio::{
    sync::mpsc,
    task::JoinSet,
    time::{Instant, sleep, sleep_until, timeout},
};

use crate::{
    blocked::BlockedRows,
    identity::{Claim, ClaimFactory, ClaimOwner},
    job::JobUpdate,
    report::{JobStatus, Report},
    search::Search,
    table::{INVALID_TABLE, Layout, PAGE_SIZE, Table},
};

/// Starting more jobs at once would lengthen queues without finishing them sooner.
const MAX_STARTING_JOBS: usize = 3 * PAGE_SIZE;
/// An unresponsive connection would otherwise block the table until TCP times out.
const ROUND_TIMEOUT: Duration = Duration::from_secs(60);
/// The delay after an error, and the interval at which an idle poller checks the node's readiness.
const RETRY_DELAY: Duration = Duration::from_millis(500);
/// How long statements are preceded by a check for locked rows, after a lock timeout.
const LOCK_CHECK_DURATION: Duration = Duration::from_secs(60);
/// A scan reads the table's definition again once the cached one is this old.
const LAYOUT_MAX_AGE: Duration = Duration::from_secs(5);
/// `max_running` is reported once it has been reached and no job has ended for this long.
const SATURATION_TIMEOUT: Duration = Duration::from_secs(30);

/// The state of the loop for one job source.
struct JobPoller {
    engine: Arc<Engine>,
    store: Arc<Store>,
    source: Arc<JobSource>,
    claim_factory: ClaimFactory,
    /// The cached layout, and when it was read. `None` after an error.
    layout: Option<(Arc<Layout>, Instant)>,
    /// The ordering key of each job that has a task, or a final report that is not yet written.
    tracked_jobs: HashMap<TransactionId, Option<String>>,
    /// When a job was last added to `tracked_jobs`.
    last_job_start: Instant,
    /// The tracked jobs whose task has not yet reported that their transaction exists.
    starting_jobs: HashSet<TransactionId>,
    unwritten_reports: HashMap<TransactionId, (Claim, Report)>,
    /// Reports whose rows were locked. The next scan retries them.
    deferred_reports: HashMap<TransactionId, (Claim, Report)>,
    /// Until this time, locked rows are filtered out before each write.
    check_locks_until: Instant,
    /// The ordering keys whose job has ended, so that their next row may be due.
    released_keys: Vec<String>,
    /// The ids of started rows that this node is about to track.
    orphan_ids: Vec<i64>,
    /// The claims in this node's shard that it did not track at the last scan.
    /// `None` makes the next scan adopt all of them at once.
    untracked_claims: Option<HashSet<TransactionId>>,
    search: Search,
    blocked_rows: BlockedRows,
    last_scan: Instant,
    next_scan: Instant,
    job_tasks: JoinSet<()>,
    update_sender: mpsc::UnboundedSender<JobUpdate>,
}

/// Polls the table of `source` and runs its jobs. Never returns.
pub(crate) async fn run_job_poller(engine: Arc<Engine>, store: Arc<Store>, source: Arc<JobSource>) {
    let (update_sender, updates) = mpsc::unbounded_channel();
    let now = Instant::now();
    let poller = JobPoller {
        claim_factory: ClaimFactory::new(store.clone(), &source.name),
        engine,
        store,
        source: source.clone(),
        layout: None,
        tracked_jobs: HashMap::new(),
        last_job_start: now,
        starting_jobs: HashSet::new(),
        unwritten_reports: HashMap::new(),
        deferred_reports: HashMap::new(),
        check_locks_until: now,
        released_keys: Vec::new(),
        orphan_ids: Vec::new(),
        untracked_claims: None,
        search: Search::default(),
        blocked_rows: BlockedRows::default(),
        last_scan: now,
        next_scan: now,
        job_tasks: JoinSet::new(),
        update_sender,
    };
    tokio::join!(poller.run_rounds(updates), forward_notifications(&source));
}

/// On PostgreSQL, wakes the poller of `source` on each `NOTIFY`. Otherwise returns at once.
async fn forward_notifications(source: &JobSource) {
    loop {
        match source.database.listen(&source.settings.table.to_string()).await {
            Ok(None) => return,
            Ok(Some(mut listener)) => {
                source.kicked.notify_one();
                while listener.receive_notification().await.is_ok() {
                    source.kicked.notify_one();
                }
            }
            Err(_) => {}
        }
        sleep(RETRY_DELAY).await;
    }
}

impl JobPoller {
    /// Runs a round whenever a kick, one of the jobs' `updates` or a scan is due. Never returns.
    async fn run_rounds(mut self, mut updates: mpsc::UnboundedReceiver<JobUpdate>) {
        let source = self.source.clone();
        loop {
            if !self.has_work() {
                tokio::select! {
                    biased;
                    () = source.kicked.notified() => self.search.request_kick(),
                    Some(update) = updates.recv() => self.apply_update(update),
                    () = sleep_until(self.next_scan.min(Instant::now() + RETRY_DELAY)) => {}
                }
            }
            if source.kicked.notified().now_or_never().is_some() {
                self.search.request_kick();
            }
            if self.is_store_suspect() && !self.job_tasks.is_empty() {
                self.stop_tracking().await;
            }
            while let Ok(update) = updates.try_recv() {
                self.apply_update(update);
            }
            while self.job_tasks.try_join_next().is_some() {}

            let create_timeout_error = |_| Error::new(Fault::Unavailable, "NO_ANSWER", "");
            let result = timeout(ROUND_TIMEOUT, self.run_round())
                .await
                .map_err(create_timeout_error)
                .flatten();
            self.report_health(result.as_ref().err());
            if let Err(error) = result {
                if error.fault == Fault::Contended {
                    self.check_locks_until = Instant::now() + LOCK_CHECK_DURATION;
                }
                // A claim may have been written without a reply, and a scan finds such rows.
                self.layout = None;
                self.untracked_claims = None;
                self.next_scan = Instant::now();
                sleep(RETRY_DELAY).await;
            }
        }
    }

    /// Whether the node refuses work because its store may have lost transactions.
    fn is_store_suspect(&self) -> bool {
        use assent_engine::Error::{KeyMissing, Stopping, StoreDown};
        !matches!(self.engine.node().check_ready(), Ok(()) | Err(Stopping | StoreDown | KeyMissing))
    }

    /// Aborts all job tasks, which would wait forever on a transaction that the store has lost.
    /// Once the node is ready, their rows are adopted again, which recreates such transactions
    /// under the same ids.
    async fn stop_tracking(&mut self) {
        self.job_tasks.shutdown().await;
        self.tracked_jobs.clear();
        self.starting_jobs.clear();
        self.untracked_claims = None;
        self.next_scan = Instant::now();
    }

    /// Marks the job of `update` as no longer starting, and queues its report, if it has one.
    fn apply_update(&mut self, update: JobUpdate) {
        match update {
            JobUpdate::Started(id) => _ = self.starting_jobs.remove(&id),
            JobUpdate::Changed(claim, report) => {
                self.starting_jobs.remove(&claim.transaction_id);
                self.deferred_reports.remove(&claim.transaction_id);
                self.unwritten_reports.insert(claim.transaction_id.clone(), (claim, report));
            }
        }
    }

    /// Returns how many more rows may start now. It is 0 until a whole page may start, so that rows
    /// share statements, and while the node is not ready.
    fn get_capacity(&self) -> usize {
        let max_running = self.source.settings.max_running.get() as usize;
        let can_start = self.starting_jobs.len() + PAGE_SIZE <= MAX_STARTING_JOBS
            && self.engine.node().check_ready().is_ok();
        if can_start {
            max_running.saturating_sub(self.tracked_jobs.len()).min(PAGE_SIZE)
        } else {
            0
        }
    }

    /// Whether there is a report to write, or there are candidate rows and capacity for them.
    fn has_work(&self) -> bool {
        let has_candidates =
            !self.search.is_idle() || !self.released_keys.is_empty() || !self.orphan_ids.is_empty();
        !self.unwritten_reports.is_empty() || (has_candidates && self.get_capacity() > 0)
    }

    /// Scans if a scan is due, adopts orphans, claims due rows and writes the queued reports.
    async fn run_round(&mut self) -> Result<(), Error> {
        let is_scan = Instant::now() >= self.next_scan;
        if !is_scan && !self.has_work() {
            return Ok(());
        }
        let source = self.source.clone();
        let (mut table, claim_error) = self.open_table(&source, is_scan).await?;
        let table = &mut table;
        if is_scan {
            self.unwritten_reports.extend(self.deferred_reports.drain());
            self.find_orphans(table).await?;
            self.search.request_scan();
        }
        if self.get_capacity() > 0 && !self.orphan_ids.is_empty() {
            let start = self.orphan_ids.len().saturating_sub(self.get_capacity());
            let ids = self.orphan_ids.split_off(start);
            self.adopt_rows(table, &ids).await?;
        }
        if claim_error.is_none() {
            let capacity = self.get_capacity();
            let rows = self.search.find_due_rows(table, capacity, &mut self.blocked_rows).await?;
            self.claim_rows(table, rows).await?;
        }
        // Reports come after claims, because an application may be waiting for the claims.
        self.write_reports(table).await?;
        // Oldest first, or some keys would wait for a scan while others ran ahead.
        let key_count = self.get_capacity().min(self.released_keys.len());
        let keys: Vec<_> = self.released_keys.drain(..key_count).collect();
        if !keys.is_empty() && claim_error.is_none() {
            let rows = table.list_due_rows_for_keys(&keys).await?;
            self.claim_rows(table, rows).await?;
        }
        table.end_batch().await?;
        self.unwritten_reports.clear();
        if is_scan {
            self.last_scan = Instant::now();
            self.next_scan = self.last_scan + source.settings.scan.0;
        }
        self.next_scan = self.next_scan.max(self.last_scan + self.search.get_scan_delay());
        claim_error.map_or(Ok(()), Err)
    }

    /// Connects to the table of `source`, and also returns the layout's `claim_error`. Reads the
    /// layout if none is cached, or if `is_scan` and the cached one has expired.
    async fn open_table<'a>(
        &mut self,
        source: &'a JobSource,
        is_scan: bool,
    ) -> Result<(Table<'a>, Option<Error>), Error> {
        let name = &source.settings.table;
        let mut connection = source.database.acquire().await?;
        let is_expired = |read_at: &Instant| is_scan && read_at.elapsed() > LAYOUT_MAX_AGE;
        if let Some((layout, _)) = self.layout.as_ref().filter(|(_, read_at)| !is_expired(read_at))
        {
            return Ok((Table::new(name, layout.clone(), connection), layout.claim_error.clone()));
        }
        let layout = Arc::new(Layout::read(&mut connection, name).await?);
        let mut table = Table::new(name, layout.clone(), connection);
        self.blocked_rows.check_table(&mut table, &layout).await?;
        self.layout = Some((layout.clone(), Instant::now()));
        Ok((table, layout.claim_error.clone()))
    }

    /// Sets `orphan_ids` to the started rows in this node's shard that it does not track. Another
    /// node usually tracks them, so in a cluster a row is adopted only if the previous scan found
    /// it too. Two nodes may safely track one row, since they create the same transaction.
    /// Also updates `untracked_claims` for the next scan, and checks the rows for `blocked_rows`.
    async fn find_orphans(&mut self, table: &mut Table<'_>) -> Result<(), Error> {
        let mut rows = table.list_started_rows().await?;
        self.blocked_rows.check_started_rows(&mut rows, &self.claim_factory);
        // A node that is not ready may have no shard yet, and must not miss its rows as a result.
        let shard = self.engine.membership().get_shard();
        let is_untracked = |claim: &Claim| {
            shard.is_none_or(|shard| shard.contains(claim.row_id))
                && self.claim_factory.get_owner(claim) == ClaimOwner::ThisInstallation
                && !self.tracked_jobs.contains_key(&claim.transaction_id)
                && !self.unwritten_reports.contains_key(&claim.transaction_id)
        };
        let claims: Vec<_> =
            rows.into_iter().filter_map(|row| row.claim).filter(is_untracked).collect();
        let previous =
            self.untracked_claims.as_ref().filter(|_| shard.is_some_and(|shard| shard.count > 1));
        let is_orphan =
            |claim: &&Claim| previous.is_none_or(|ids| ids.contains(&claim.transaction_id));
        self.orphan_ids = claims.iter().filter(is_orphan).map(|claim| claim.row_id).collect();
        self.untracked_claims =
            Some(claims.into_iter().map(|claim| claim.transaction_id).collect());
        Ok(())
    }

    /// Writes `unwritten_reports`, deferring those of locked rows, and untracks finished jobs.
    async fn write_reports(&mut self, table: &mut Table<'_>) -> Result<(), Error> {
        if Instant::now() < self.check_locks_until {
            let ids = self.unwritten_reports.values().map(|(claim, _)| claim.row_id).collect();
            let locked = table.find_locked_ids(ids).await?;
            let deferred =
                self.unwritten_reports.extract_if(|_, (claim, _)| locked.contains(&claim.row_id));
            self.deferred_reports.extend(deferred);
        }
        if !self.unwritten_reports.is_empty() {
            table.begin_batch().await?;
        }
        let mut claims_by_report: HashMap<&Report, Vec<&Claim>> = HashMap::new();
        for (claim, report) in self.unwritten_reports.values() {
            claims_by_report.entry(report).or_default().push(claim);
        }
        for (report, claims) in claims_by_report {
            for claims in claims.chunks(PAGE_SIZE) {
                table.write_report(report, claims).await?;
            }
            if report.status == JobStatus::Superseded {
                self.search.request_scan();
            }
        }
        for (id, (_, report)) in &self.unwritten_reports {
            if report.status.is_final() {
                self.released_keys.extend(self.tracked_jobs.remove(id).flatten());
            }
        }
        Ok(())
    }

    /// Publishes the last round's `error`, or its success, and the blocked rows to `/health`.
    fn report_health(&self, error: Option<&Error>) {
        self.source.table_health.set_error(error.map(|error| match error.fault {
            _ if [NOT_DURABLE, INVALID_TABLE].contains(&&*error.code) => error.detail.clone(),
            Fault::Rejected => format!(
                "{error}; check the table against `assent jobs schema`, and the user's rights"
            ),
            _ => format!("{error}; the relay keeps retrying"),
        }));
        let max_running = self.source.settings.max_running.get() as usize;
        let is_saturated = self.tracked_jobs.len() >= max_running
            && self.last_job_start.elapsed() > SATURATION_TIMEOUT;
        let saturation = is_saturated.then(|| {
            format!(
                "no row can start, because {max_running} jobs are open and none is ending; \
                 finish them, or raise jobs.{}.max_running",
                self.source.name
            )
        });
        let problems: Vec<_> = self.blocked_rows.list_problems().chain(saturation).collect();
        self.source
            .blocked_rows_health
            .set_error((!problems.is_empty()).then(|| problems.join(". ")));
    }
}
