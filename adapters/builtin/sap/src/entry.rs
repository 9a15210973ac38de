//! The input of `post`. Its types accept only values that fit SAP's fields, so that SAP
//! truncates nothing.

use std::ops::Deref;

use assent_adapter::Json;
use serde::Deserialize;

use crate::amount::Amount;
use crate::date::Date;

/// The journal entry to post.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Entry {
    /// The caller's business key, which transactions may share. Defaults to the step's key.
    pub reference: Option<Text<1024>>,
    pub company_code: Option<Text<4>>,
    pub currency: Option<Text<3>>,
    pub document_type: Option<Text<5>>,
    pub document_reference: Option<Text<16>>,
    pub text: Option<Text<25>>,
    pub document_date: Option<Date>,
    pub posting_date: Option<Date>,
    pub items: Vec<Item>,
}

impl Entry {
    /// Returns the sum of the items on `side`, in millionths.
    pub fn sum_side(&self, side: Side) -> i128 {
        let items = self.items.iter().filter(|item| item.side == side);
        items.map(|item| item.amount.millionths).sum()
    }
}

/// A validated line item.
#[derive(Deserialize)]
#[serde(try_from = "RawItem")]
pub struct Item {
    pub kind: AccountKind,
    pub account: Text<10>,
    pub side: Side,
    pub amount: Amount,
    pub text: Option<Text<50>>,
    pub assignment: Option<Text<18>>,
    pub profit_center: Option<Text<10>>,
    pub cost_center: Option<Text<10>>,
}

/// The type of account that a line item posts to.
#[derive(Clone, Copy, PartialEq)]
pub enum AccountKind {
    GeneralLedger,
    Debtor,
    Creditor,
}

/// Whether a line item is a debit or a credit.
#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Debit,
    Credit,
}

/// A line item as it appears in the input, before validation.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RawItem {
    gl_account: Option<Text<10>>,
    debtor: Option<Text<10>>,
    creditor: Option<Text<10>>,
    debit: Option<Amount>,
    credit: Option<Amount>,
    text: Option<Text<50>>,
    assignment: Option<Text<18>>,
    profit_center: Option<Text<10>>,
    cost_center: Option<Text<10>>,
}

impl TryFrom<RawItem> for Item {
    type Error = &'static str;

    /// Validates `item`, which must have exactly one account, and either a debit or a credit.
    fn try_from(item: RawItem) -> Result<Self, Self::Error> {
        let RawItem { text, assignment, profit_center, cost_center, .. } = item;
        let (kind, account) = match (item.gl_account, item.debtor, item.creditor) {
            (Some(account), None, None) => (AccountKind::GeneralLedger, account),
            (None, Some(account), None) => (AccountKind::Debtor, account),
            (None, None, Some(account)) => (AccountKind::Creditor, account),
            _ => return Err("needs exactly one of `gl_account`, `debtor` and `creditor`"),
        };
        let (side, amount) = match (item.debit, item.credit) {
            (Some(amount), None) => (Side::Debit, amount),
            (None, Some(amount)) => (Side::Credit, amount),
            _ => return Err("needs exactly one of `debit` and `credit`"),
        };
        if kind != AccountKind::GeneralLedger && (profit_center.is_some() || cost_center.is_some())
        {
            return Err("only a `gl_account` takes a `cost_center` or `profit_center`");
        }
        Ok(Self { kind, account, side, amount, text, assignment, profit_center, cost_center })
    }
}

/// One line of at most `LENGTH` characters, from a JSON string or number.
#[derive(Deserialize)]
#[serde(try_from = "Json")]
pub struct Text<const LENGTH: usize>(String);

impl<const LENGTH: usize> Text<LENGTH> {
    /// Wraps `text` without validating it. For the defaults of settings.
    pub fn from_static(text: &'static str) -> Self {
        Self(text.to_owned())
    }
}

impl<const LENGTH: usize> TryFrom<Json> for Text<LENGTH> {
    type Error = String;

    /// Accepts a string or number of at most `LENGTH` UTF-16 units, without control characters.
    fn try_from(json: Json) -> Result<Self, String> {
        let text = json.scalar_text().ok_or("must be a string or a number")?;
        // ABAP counts UTF-16 units.
        let length = text.encode_utf16().count();
        if length > LENGTH {
            return Err(format!("has {length} characters, and the field holds {LENGTH}"));
        }
        if text.contains(|c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}')) {
            return Err("must not hold a control character".to_owned());
        }
        Ok(Self(text))
    }
}

impl<const LENGTH: usize> Deref for Text<LENGTH> {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}
