//! `A_OperationalAcctgDocItemCube`: one row for each line item, visible after a configured delay.

use std::time::Duration;

use serde_json::{Value, json};

use super::document::{Document, Line, format_cents};
use super::filter::{self, Condition, Literal};
use super::journal::Journal;
use super::odata::format_date;
use crate::server::{Reply, Request};

/// Answers the OData query `request` with the state that `journal` had `delay` ago.
pub fn handle_query(journal: &Journal, request: &Request, delay: Duration) -> Reply {
    filter::answer_query(request, |conditions| {
        let rows = |document| build_rows(document, delay);
        match conditions.iter().find(|condition| condition.property == "Reference1InDocumentHeader")
        {
            Some(Condition { literal: Literal::Text(reference), .. }) => {
                journal.find_by_reference(reference).flat_map(rows).collect()
            }
            _ => journal.documents.iter().flat_map(rows).collect(),
        }
    })
}

/// Returns the rows of `document`, omitting a post or reversal that is more recent than `delay`.
fn build_rows(document: &Document, delay: Duration) -> Vec<Value> {
    if document.posted_at.elapsed() < delay {
        return Vec::new();
    }
    let is_reversed = document.reversed_at.is_some_and(|time| time.elapsed() >= delay);
    let counterpart = if is_reversed { &document.reversed_by } else { &document.reverses };
    // OData drops the leading zeros that SOAP keeps.
    let unpadded = |number: &str| number.trim_start_matches('0').to_owned();
    let row = |(line, position): (&Line, u32)| {
        json!({
            "CompanyCode": document.company_code,
            "FiscalYear": document.fiscal_year(),
            "AccountingDocument": unpadded(&document.number),
            "AccountingDocumentItem": position.to_string(),
            "AccountingDocumentType": document.document_type,
            "PostingDate": format_date(document.posting_date),
            "Reference1InDocumentHeader": document.reference,
            "Reference2InDocumentHeader": document.second_reference,
            "IsReversal": document.reverses.is_some(),
            "IsReversed": is_reversed,
            "ReverseDocument": unpadded(counterpart.as_deref().unwrap_or_default()),
            "DebitCreditCode": if line.cents < 0 { "H" } else { "S" },
            "AmountInTransactionCurrency": format_cents(line.cents),
            "TransactionCurrency": document.currency,
        })
    };
    document.lines.iter().zip(1..).map(row).collect()
}
