//! The three systems around Assent: the application's database, e-cology and SAP.

use std::{collections::HashMap, sync::Arc};

use anyhow::{Context, Result, anyhow};
use assent_simulators::{Ecology, Sap, Secret};
use assent_sql::{Database, Dialect, Value};

/// The application's database, and simulators of e-cology (the BPM system) and SAP.
pub struct ExpenseSystems {
    pub bpm: Ecology,
    pub sap: Sap,
    pub database: Arc<Database>,
    url: String,
}

/// An expense claim.
#[derive(Clone)]
pub struct Claim {
    pub id: i64,
    /// The user who approves each round.
    pub reviewers: Vec<u64>,
    pub amount: String,
    /// The id of the claim's workflow request in BPM.
    request_id: u64,
}

/// Each system's records of one claim. All but `bpm` and `sap` are from the database.
pub struct ClaimRecords {
    pub status: String,
    pub approvals: usize,
    /// The number of audit rows that record an approval.
    pub audited: usize,
    pub reviewer: Option<String>,
    pub voucher: Option<String>,
    pub bpm: assent_simulators::RequestState,
    pub sap: Vec<assent_simulators::Document>,
}

impl ExpenseSystems {
    /// Starts the simulators, and replaces the tables `example_claim`, `example_audit` and
    /// `example_job` in the database at `url`.
    pub async fn start(url: &str) -> Result<Self> {
        let settings = serde_json::from_value(serde_json::json!({ "url": url }))?;
        let database = Database::open("app", &settings, None)
            .map_err(|error| anyhow!("invalid database URL: {error}"))?;
        let mut tables = include_str!("schema.sql").to_owned();
        if database.dialect() == Dialect::Sqlite {
            // SQLite would keep a decimal as a binary float.
            tables =
                format!("PRAGMA journal_mode = WAL; {}", tables.replace("DECIMAL(12, 2)", "TEXT"));
        }
        let jobs = "example_job".to_owned().try_into().map_err(anyhow::Error::msg)?;
        tables += &assent_relay::format_schema(database.dialect(), &jobs, false);
        let created = async { database.acquire().await?.run_script(&tables).await };
        created.await.map_err(|error| anyhow!("cannot create the tables: {}", error.detail))?;
        let bpm = Ecology::start(Default::default()).await;
        let sap = Sap::start(Default::default()).await;
        Ok(Self { bpm, sap, database, url: url.into() })
    }

    /// Returns the example's `assent.toml`, with the simulators as participants.
    pub fn format_config(&self) -> String {
        // The simulators answer within a second or never. Real systems need minutes of `settle`.
        let timing_config = "call_timeout = '2s'\nsettle = '2s'\n";
        let bpm = self.bpm.participant_toml("bpm", Secret::Env("BPM_SECRET"));
        let sap = self.sap.participant_toml("sap", Secret::Env("SAP_PASSWORD"));
        format!("{}\n{bpm}{timing_config}\n{sap}{timing_config}", include_str!("assent.toml"))
    }

    /// The environment variables that the config refers to.
    pub fn environment(&self) -> [(&'static str, String); 3] {
        [
            ("APP_DATABASE", self.url.clone()),
            ("BPM_SECRET", Ecology::SECRET.into()),
            ("SAP_PASSWORD", Sap::PASSWORD.into()),
        ]
    }

    /// Creates claim `id` in the database and in BPM, with one round for each of `reviewers`.
    pub async fn file_claim(&self, id: i64, reviewers: &[u64]) -> Result<Claim> {
        let request_id = self.bpm.create_request(reviewers);
        let amount = format!("{}.50", 300 + id);
        let sql = "INSERT INTO example_claim (id, employee, amount, request_id, reviewer) VALUES (?, 'E0042', ?, ?, ?)";
        let values = [
            id.into(),
            Value::Decimal(amount.clone()),
            request_id.cast_signed().into(),
            reviewers[0].to_string().into(),
        ];
        self.database.acquire().await?.run(sql, &values).await?;
        Ok(Claim { id, reviewers: reviewers.into(), amount, request_id })
    }

    /// Inserts the job row that approves `round` of `claim`, counted from 1. Assent does the rest.
    pub async fn insert_job(&self, claim: &Claim, round: usize) -> Result<()> {
        let sql = "INSERT INTO example_job (type, data, context, ordering_key) VALUES ('approve-claim', ?, ?, ?)";
        let data = format!(r#"{{"claim": {}, "round": {round}}}"#, claim.id);
        let values =
            [data, claim.reviewers[round - 1].to_string(), claim.id.to_string()].map(Value::from);
        self.database.acquire().await?.run(sql, &values).await?;
        Ok(())
    }

    /// Returns the number of job rows that have neither succeeded nor failed.
    pub async fn count_unfinished_jobs(&self) -> Result<i64> {
        let sql = "SELECT COUNT(*) FROM example_job WHERE status NOT IN ('success', 'failed')";
        self.database.acquire().await?.run(sql, &[]).await?.rows[0][0]
            .as_integer()
            .context("the job count is not an integer")
    }

    /// Reads each system's records of `claims`. Fails if the database lacks one.
    pub async fn read_records(&self, claims: &[Claim]) -> Result<Vec<ClaimRecords>> {
        let sql = "SELECT id, status, approvals, reviewer, voucher, COALESCE(audited, 0) FROM example_claim
            LEFT JOIN (SELECT claim, COUNT(*) AS audited FROM example_audit WHERE result <> 'not approved' GROUP BY claim) a
            ON claim = id";
        let rows = self.database.acquire().await?.run(sql, &[]).await?.rows;
        let rows: HashMap<_, _> = rows.iter().map(|row| (row[0].as_integer(), row)).collect();
        let read_claim = |claim: &Claim| {
            let row = rows.get(&Some(claim.id))?;
            let text = |column: usize| row[column].as_text().map(String::from);
            Some(ClaimRecords {
                status: text(1)?,
                approvals: row[2].as_integer()?.try_into().ok()?,
                reviewer: text(3),
                voucher: text(4),
                audited: row[5].as_integer()?.try_into().ok()?,
                bpm: self.bpm.get_request_state(claim.request_id),
                sap: self.sap.find_active_documents(&claim.id.to_string()),
            })
        };
        claims
            .iter()
            .map(|claim| read_claim(claim).context("a claim is missing from example_claim"))
            .collect()
    }
}

impl ClaimRecords {
    /// Returns whether the database, BPM and SAP agree on the approvals and voucher of `claim`.
    pub fn is_consistent(&self, claim: &Claim) -> bool {
        let vouchers: Vec<_> =
            self.sap.iter().map(|document| (&document.number, &document.amount)).collect();
        self.status == if self.bpm.archived { "approved" } else { "in review" }
            && claim.reviewers.get(..self.approvals) == Some(&self.bpm.approvals())
            && self.audited == self.approvals
            && self.reviewer == self.bpm.reviewers.first().map(u64::to_string)
            && self.voucher.is_some() == self.bpm.archived
            && vouchers == Vec::from_iter(self.voucher.iter().map(|number| (number, &claim.amount)))
    }

    /// Summarizes the state in the database, BPM and SAP, in that order.
    pub fn format_columns(&self) -> [String; 3] {
        let Self { status, approvals, .. } = self;
        let next = self.reviewer.as_ref().map(|user| format!(", next {user}"));
        let voucher = self.voucher.as_ref().map(|number| format!(", voucher {number}"));
        let stage = if self.bpm.archived {
            "finished".into()
        } else {
            format!("with {:?}", self.bpm.reviewers)
        };
        let vouchers: Vec<_> = self
            .sap
            .iter()
            .map(|document| format!("{} for {}", document.number, document.amount))
            .collect();
        [
            format!("{status}, approvals {approvals}{}", next.or(voucher).unwrap_or_default()),
            format!("{stage}, approved by {:?}", self.bpm.approvals()),
            if vouchers.is_empty() { "no voucher".into() } else { vouchers.join(" and ") },
        ]
    }
}
