//! A posted journal entry and its line items.

use std::time::Instant;

use jiff::civil::Date;

/// The one company code that exists.
pub const COMPANY_CODE: &str = "1010";

/// A journal entry.
#[derive(Clone, Debug)]
pub struct Document {
    /// The document number, in ten digits.
    pub number: String,
    /// `CompanyCode`.
    pub company_code: String,
    /// `AccountingDocumentType`.
    pub document_type: String,
    /// `PostingDate`. Its year is the fiscal year.
    pub posting_date: Date,
    /// `Reference1InDocumentHeader`.
    pub reference: String,
    /// `Reference2InDocumentHeader`.
    pub second_reference: String,
    /// `DocumentHeaderText`.
    pub text: String,
    /// The sum of the debits, with two decimal places.
    pub amount: String,
    /// The currency of every line.
    pub currency: String,
    /// The line items.
    pub lines: Vec<Line>,
    /// The number of the document that this one reverses.
    pub reverses: Option<String>,
    /// The number of the document that reversed this one.
    pub reversed_by: Option<String>,
    pub(super) posted_at: Instant,
    pub(super) reversed_at: Option<Instant>,
}

impl Document {
    /// Whether it is neither reversed nor a reversal.
    pub fn is_active(&self) -> bool {
        self.reverses.is_none() && self.reversed_by.is_none()
    }

    /// The year of the posting date.
    pub(super) fn fiscal_year(&self) -> String {
        self.posting_date.year().to_string()
    }
}

/// A line item.
#[derive(Clone, Debug)]
pub struct Line {
    /// A general ledger account, a debtor or a creditor.
    pub account: String,
    /// The amount in cents, positive for a debit and negative for a credit.
    pub cents: i128,
    /// `DocumentItemText`.
    pub text: String,
}

/// Formats `cents` as a decimal with two places.
pub fn format_cents(cents: i128) -> String {
    let sign = if cents < 0 { "-" } else { "" };
    format!("{sign}{}.{:02}", cents.abs() / 100, cents.abs() % 100)
}
