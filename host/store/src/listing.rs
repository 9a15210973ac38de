//! Lists and counts of transactions, for which nothing is decrypted.

use std::{collections::HashMap, fmt, str::FromStr};

use assent_common::lease::NodeId;
use assent_protocol::{State, Timestamp, TransactionId};
use assent_sql::raw::{Arg, unescape_text};

use crate::{Owner, Summary, Transactions, error::Result};

/// Selects transactions for [`Transactions::list`]. The default selects all.
#[derive(Clone, Debug, Default)]
pub struct TransactionFilter {
    pub state: Option<State>,
    /// Whether to list only parked transactions.
    pub parked: bool,
    pub caller: Option<String>,
    /// The `next` of the previous page.
    pub before: Option<Cursor>,
}

/// The `arrival` and id of a page's last row. Two nodes can assign the same `arrival`.
#[derive(Clone, Debug)]
pub struct Cursor(i64, String);

/// One page of a listing.
pub struct TransactionPage {
    pub transactions: Vec<Summary>,
    /// `None` on the last page.
    pub next: Option<Cursor>,
}

/// Counts of the open transactions in the whole store.
#[derive(Debug, Default)]
pub struct TransactionCounts {
    pub open: i64,
    pub parked: i64,
    pub quarantined: i64,
    by_owner: HashMap<Owner, i64>,
}

impl Transactions<'_> {
    /// Lists up to `limit` transactions that match `filter`, newest first, excluding archived ones.
    pub async fn list(self, filter: &TransactionFilter, limit: u32) -> Result<TransactionPage> {
        let mut sql = "SELECT arrival, id, caller, state, parked, created_at, updated_at
                       FROM assent_transactions WHERE arrival > 0"
            .to_owned();
        let mut args = Vec::new();
        // A partial index is used only when the query's own text implies its condition.
        match filter.state {
            Some(State::Committed) => sql += " AND state = 'committed'",
            Some(state) => sql += &format!(" AND state <> 'committed' AND state = '{state}'"),
            None => {}
        }
        if filter.parked {
            sql += " AND parked = 1";
        }
        if let Some(caller) = &filter.caller {
            sql += " AND caller = ?";
            args.push(caller.into());
        }
        if let Some(Cursor(arrival, id)) = &filter.before {
            sql += " AND arrival <= ? AND (arrival < ? OR id < ?)";
            args.extend([Arg::from(*arrival), Arg::from(*arrival), id.as_str().into()]);
        }
        sql += " ORDER BY arrival DESC, id DESC LIMIT ?";
        args.push((i64::from(limit) + 1).into());

        let rows =
            self.pools.readers.scan_rows::<(_, _, String, String, i64, _, _)>(&sql, &args).await?;
        let mut page = TransactionPage { transactions: Vec::new(), next: None };
        let has_more = rows.len() > limit as usize;
        for (arrival, id, caller, state, parked, created, updated) in
            rows.into_iter().take(limit as usize)
        {
            let id = TransactionId::from_stored(id);
            page.next = has_more.then(|| Cursor(arrival, id.as_str().into()));
            let Ok(state) = state.parse() else {
                let consequence = "the row's `state` is damaged, so the transaction is not listed";
                self.pools.damage_log.log_row("assent_transactions", id.as_str(), consequence);
                continue;
            };
            if TransactionId::parse(id.as_str(), "id").is_err() || unescape_text(&caller).is_some()
            {
                let consequence = "the row's `id` or `caller` is damaged";
                self.pools.damage_log.log_row("assent_transactions", id.as_str(), consequence);
            }
            let parked = parked == 1;
            let created_at = Timestamp(created);
            let updated_at = Timestamp(updated);
            page.transactions.push(Summary { id, caller, state, parked, created_at, updated_at });
        }
        Ok(page)
    }

    /// Counts the open, parked and quarantined transactions. It scans every open one.
    pub async fn count(self) -> Result<TransactionCounts> {
        let readers = &self.pools.readers;
        let owners_sql = "SELECT owner, COUNT(*) FROM assent_transactions WHERE owner IS NOT NULL GROUP BY owner";
        let owners = readers.scan_rows(owners_sql, &[]).await?.into_iter();
        let by_owner: HashMap<_, _> =
            owners.map(|(owner, count)| (Owner::decode(owner), count)).collect();
        let parked_sql = "SELECT COUNT(*) FROM assent_transactions WHERE parked = 1";
        Ok(TransactionCounts {
            open: by_owner.values().sum(),
            parked: readers
                .scan_rows::<(i64,)>(parked_sql, &[])
                .await?
                .iter()
                .map(|row| row.0)
                .sum(),
            quarantined: by_owner.get(&Owner::Quarantined).copied().unwrap_or(0),
            by_owner,
        })
    }
}

impl TransactionCounts {
    /// Counts the transactions that `node` owns.
    pub fn count_owned(&self, node: NodeId) -> i64 {
        self.by_owner.get(&Owner::Node(node)).copied().unwrap_or(0)
    }

    /// Counts the transactions queued for `participant`. Each counts for one participant only.
    pub fn count_queued(&self, participant: &str) -> i64 {
        let is_participant_queue =
            |owner: Owner| owner.queue().is_some_and(|id| id.is_for_participant(participant));
        self.by_owner
            .iter()
            .filter(|(owner, _)| is_participant_queue(**owner))
            .map(|(_, count)| count)
            .sum()
    }
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

impl FromStr for Cursor {
    type Err = ();

    /// Parses `ARRIVAL.ID`, truncating the id at its first NUL or non-ASCII character.
    fn from_str(text: &str) -> Result<Self, ()> {
        let (arrival, id) = text.split_once('.').ok_or(())?;
        // A page may end on a damaged id, so truncate it to what every database can compare.
        let id = id.chars().take_while(|character| ('\x01'..='\x7f').contains(character));
        Ok(Self(arrival.parse().map_err(drop)?, id.collect()))
    }
}
