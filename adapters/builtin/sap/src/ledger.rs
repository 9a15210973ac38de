//! Finds journal entries in the line item lookup.

use assent_adapter::{Error, Result};
use serde::Deserialize;

use crate::date::Date;
use crate::entry::Side;
use crate::posting::Posting;
use crate::{amount, odata, template};

const SELECTED_FIELDS: &str = "CompanyCode,FiscalYear,AccountingDocument,Reference2InDocumentHeader,\
    IsReversal,IsReversed,ReverseDocument,DebitCreditCode,AmountInTransactionCurrency,\
    TransactionCurrency,AccountingDocumentItem,Reference1InDocumentHeader,PostingDate";

/// The primary key of a journal entry.
#[derive(Clone, PartialEq)]
pub struct DocumentId {
    pub document: String,
    pub company_code: String,
    pub fiscal_year: String,
}

impl DocumentId {
    /// Pads `document` to ten digits, because SOAP pads a number with zeros and OData may not.
    pub fn new(document: &str, company_code: &str, fiscal_year: &str) -> Self {
        Self {
            document: format!("{document:0>10}"),
            company_code: company_code.to_owned(),
            fiscal_year: fiscal_year.to_owned(),
        }
    }
}

/// A journal entry, aggregated from its line items.
#[derive(Clone)]
pub struct Document {
    pub id: DocumentId,
    pub reference: String,
    /// The key of the step that posted it.
    pub owner: String,
    /// The number of the document that reversed it.
    pub reversed_by: Option<String>,
    pub posting_date: Option<Date>,
    pub currency: String,
    /// The sum of the debit lines, in millionths.
    pub debits: i128,
}

/// One row of the line item lookup.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct LineItem {
    fiscal_year: String,
    accounting_document: String,
    #[serde(default)]
    posting_date: Option<String>,
    reference1_in_document_header: String,
    reference2_in_document_header: String,
    is_reversal: bool,
    is_reversed: bool,
    reverse_document: String,
    debit_credit_code: String,
    amount_in_transaction_currency: String,
    transaction_currency: String,
}

/// Fetches the documents that have the reference of `posting`.
pub fn find_by_reference(posting: &Posting) -> Result<Vec<Document>> {
    let reference = template::escape_quotes(&posting.reference);
    find_documents(posting, &format!("Reference1InDocumentHeader eq '{reference}'"))
}

/// Fetches the document `id`. Returns `None` if the lookup does not show it.
pub fn find_by_id(posting: &Posting, id: &DocumentId) -> Result<Option<Document>> {
    let condition = format!(
        "FiscalYear eq '{}' and AccountingDocument eq '{}'",
        template::escape_quotes(&id.fiscal_year),
        template::escape_quotes(&id.document)
    );
    Ok(find_documents(posting, &condition)?.into_iter().find(|document| document.id == *id))
}

/// The documents with the entry's date, type and currency, and a line for its first debit.
/// Their `debits` cover only the matching lines.
pub fn find_by_content(posting: &Posting) -> Result<Vec<Document>> {
    // After a restore, `first_attempt_at` is only a lower bound for the default date.
    let (operator, date) = match posting.entry.posting_date {
        Some(date) => ("eq", date),
        None => ("ge", posting.first_attempt_date()),
    };
    let mut conditions = vec![
        format!("PostingDate {operator} datetime'{date}T00:00:00'"),
        format!("TransactionCurrency eq '{}'", template::escape_quotes(&posting.currency)),
    ];
    if let Some(debit) = posting.entry.items.iter().find(|item| item.side == Side::Debit) {
        let amount = debit.amount.to_odata_literal();
        conditions.push(format!("AmountInTransactionCurrency eq {amount}"));
    }
    // The lookup's field holds 2 characters, and the service's holds 5.
    if posting.document_type().len() <= 2 {
        let document_type = template::escape_quotes(&posting.document_type().to_ascii_uppercase());
        conditions.push(format!("AccountingDocumentType eq '{document_type}'"));
    }
    find_documents(posting, &conditions.join(" and "))
}

/// Selects from `documents` the unreversed one that `posting` posted, or else a reversed one.
pub fn select_own_document<'d>(
    posting: &Posting,
    documents: &'d [Document],
) -> Option<&'d Document> {
    let own = documents.iter().filter(|document| document.owner == posting.owner);
    own.min_by_key(|document| document.reversed_by.is_some())
}

/// Fetches the documents of the company code of `posting` that match the OData `condition`.
/// Omits reversals, which may inherit the reference of the document that they reverse.
fn find_documents(posting: &Posting, condition: &str) -> Result<Vec<Document>> {
    let Posting { settings, call, company_code, .. } = posting;
    let filter =
        format!("CompanyCode eq '{}' and {condition}", template::escape_quotes(company_code));
    let request =
        settings.build_request("GET", &settings.lookup_path).query("$select", SELECTED_FIELDS);
    let rows = odata::query_rows(settings, call, request, &filter)?;

    let mut documents: Vec<Document> = Vec::new();
    for row in rows {
        let line: LineItem = row.parse().map_err(|error| error.context("unexpected line item"))?;
        if line.is_reversal {
            continue;
        }
        let amount =
            amount::parse_millionths(&line.amount_in_transaction_currency).ok_or_else(|| {
                Error::retry(format!(
                    "a line item's amount in document {} is not a decimal",
                    line.accounting_document
                ))
            })?;
        let debits = if line.debit_credit_code == "S" { amount } else { 0 };
        let id = DocumentId::new(&line.accounting_document, company_code, &line.fiscal_year);
        match documents.iter_mut().find(|document| document.id == id) {
            Some(document) => document.debits += debits,
            None => documents.push(Document {
                id,
                reference: line.reference1_in_document_header,
                posting_date: line.posting_date.as_deref().and_then(Date::parse_odata),
                owner: line.reference2_in_document_header,
                reversed_by: line.is_reversed.then(|| format!("{:0>10}", line.reverse_document)),
                currency: line.transaction_currency,
                debits,
            }),
        }
    }
    Ok(documents)
}
