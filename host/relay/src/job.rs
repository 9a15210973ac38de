//! The task of one claimed row: it starts the row's transaction and reports its status.

use std::{slice, sync::Arc, time::Duration};

use assent_common::text::strip_bom;
use assent_engine::{
    Caller, Engine, Error, JobSource, NewTransaction, Snapshot, drop_large_payloads,
};
use assent_protocol::{Json, Request, TransactionId, ValidationError, limits, suggest_name};
use assent_store::Store;
use tokio::{
    sync::mpsc,
    time::{Instant, sleep},
};

use crate::{
    identity::{Claim, ClaimFactory, RowContent},
    report::{JobStatus, Report},
};

/// How often the row of a long-running job is updated.
const REPORT_INTERVAL: Duration = Duration::from_secs(1);
/// How long `create` waits for the outcome, and the delay after a transient error.
const START_INTERVAL: Duration = Duration::from_millis(250);

/// A claimed row that is ready to run.
pub(crate) struct Job {
    pub claim: Claim,
    pub content: RowContent,
    /// The row had no earlier claim, so an existing transaction with other content is not its own.
    pub is_first_claim: bool,
}

/// What a job's task sends to its poller.
pub(crate) enum JobUpdate {
    /// The row of this claim needs this report written to it.
    Changed(Claim, Report),
    /// Its transaction exists and is not final, so it no longer counts as starting.
    Started(TransactionId),
}

impl Job {
    /// Creates the row's transaction unless it exists, and sends each change to `updates` until the
    /// status is final.
    pub async fn run_until_final(
        self,
        engine: Arc<Engine>,
        store: Arc<Store>,
        source: Arc<JobSource>,
        claim_factory: ClaimFactory,
        updates: mpsc::UnboundedSender<JobUpdate>,
    ) {
        let send_report = |report| _ = updates.send(JobUpdate::Changed(self.claim.clone(), report));
        let mut subscription = engine.requests().subscribe(&self.claim.transaction_id);
        let mut transaction = match self.start_transaction(&engine, &source).await {
            Ok(transaction) => drop_large_payloads(transaction),
            Err(report) => return send_report(report),
        };
        drop(self.content);
        if !transaction.state().is_final() {
            let _ = updates.send(JobUpdate::Started(transaction.id.clone()));
        }
        let mut last_report = Report::default();
        loop {
            let mut report = Report::for_transaction(&transaction);
            if report.status == JobStatus::Failed
                && is_transaction_stored(&store, &claim_factory.derive_retry(&self.claim)).await
            {
                report.status = JobStatus::Superseded;
            }
            if report != last_report {
                last_report = report;
                send_report(last_report.clone());
            }
            if last_report.status.is_final() {
                return;
            }
            transaction = subscription
                .wait_for_change(Instant::now() + REPORT_INTERVAL)
                .await
                .unwrap_or(transaction);
        }
    }

    /// Creates or finds the row's transaction, retrying transient errors. The error is the final
    /// report of a row that is invalid or a duplicate.
    async fn start_transaction(
        &self,
        engine: &Arc<Engine>,
        source: &JobSource,
    ) -> Result<Snapshot, Report> {
        let id = &self.claim.transaction_id;
        loop {
            let created = match self.build_request(source) {
                Ok(request) => {
                    let creation = NewTransaction { id: Some(id.clone()), request, trace: None };
                    engine.requests().create(&source.caller, creation, START_INTERVAL).await
                }
                Err(invalid) => Err(invalid.into()),
            };
            match created {
                Ok(transaction) => return Ok(transaction),
                // A node that is not ready may be reading a store that has lost the transaction.
                Err(_) if engine.node().check_ready().is_err() => {}
                Err(rejection @ (Error::Invalid(_) | Error::Forbidden(_) | Error::IdTaken(_))) => {
                    match engine
                        .requests()
                        .get_transaction(&Caller::admin(), id, Duration::ZERO)
                        .await
                    {
                        Ok(_) if self.is_first_claim => return Err(Report::for_duplicate(id)),
                        // The row or the config was edited after the transaction began.
                        Ok(transaction) => return Ok(transaction),
                        Err(Error::NotFound(_)) => return Err(Report::for_rejection(rejection)),
                        Err(_) => {}
                    }
                }
                Err(_) => {}
            }
            sleep(START_INTERVAL).await;
        }
    }

    /// Converts the row to a request. Fails if `source` lacks its flow or its `data` is invalid.
    fn build_request(&self, source: &JobSource) -> Result<Request, ValidationError> {
        let RowContent { flow, data, context, .. } = &self.content;
        let flows = &source.settings.flows;
        if !flows.contains(flow) {
            let hint = suggest_name(flow, flows.iter().map(String::as_str));
            return Err(ValidationError::new(
                "type",
                format!("the flow is not listed in jobs.{}.flows; {hint}", source.name),
            ));
        }
        if data.len() > limits::MAX_PAYLOAD_BYTES {
            return Err(ValidationError::new("data", "the value is over the limit of 1 MiB"));
        }
        let input = match strip_bom(data).trim() {
            "" => Json::default(),
            text => Json::parse(text.into()).map_err(|error| {
                let hint = if error.is_eof() { "; was it cut to fit the column?" } else { "" };
                ValidationError::new("data", format!("the value is not JSON: {error}{hint}"))
            })?,
        };
        Ok(Request {
            flow: Some(flow.clone()),
            input: Some(input),
            context: context.clone(),
            from_job: true,
            ..Request::default()
        })
    }
}

/// Whether `store` has the transaction of `claim`. Retries until the store answers.
async fn is_transaction_stored(store: &Store, claim: &Claim) -> bool {
    loop {
        match store.transactions().list_row_versions(slice::from_ref(&claim.transaction_id)).await {
            Ok(found) => return !found.is_empty(),
            Err(_) => sleep(START_INTERVAL).await,
        }
    }
}
