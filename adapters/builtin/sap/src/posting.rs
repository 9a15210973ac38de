//! The validated input and the keys of one call of `post`. `journal` performs the call.

use assent_adapter::{Call, Error, Result, cache};

use crate::date::Date;
use crate::entry::{Entry, Side};
use crate::reference;
use crate::settings::Settings;

/// One call of `post`, with its validated entry and keys.
pub struct Posting<'a> {
    pub settings: &'a Settings,
    pub call: &'a Call,
    pub entry: Entry,
    pub company_code: String,
    pub currency: String,
    /// `Reference1InDocumentHeader`: the business key, or `owner` if the input has none.
    pub reference: String,
    /// `Reference2InDocumentHeader`: the key of this step.
    pub owner: String,
}

impl<'a> Posting<'a> {
    /// Parses the input of `call`. Refuses an entry that is invalid or does not balance.
    pub fn new(settings: &'a Settings, call: &'a Call) -> Result<Self> {
        let entry: Entry = call.input()?;
        let build_input_error = |problem: &str| Error::refused(format!("bad input: {problem}"));
        let require_field = |name: &str, value: Option<&str>| match value {
            Some(value) => Ok(value.to_ascii_uppercase()),
            None => Err(build_input_error(&format!("give `{name}` here or in the settings"))),
        };
        let company_code = entry.company_code.as_deref().or(settings.company_code.as_deref());
        let company_code = require_field("company_code", company_code)?;
        let currency = entry.currency.as_deref().or(settings.currency.as_deref());
        let currency = require_field("currency", currency)?;
        if !(2..=999).contains(&entry.items.len()) {
            return Err(build_input_error("items: there must be from 2 to 999"));
        }
        if entry.sum_side(Side::Debit) != entry.sum_side(Side::Credit) {
            return Err(build_input_error("items: the debits and the credits differ"));
        }
        let owner = reference::build_step_key(settings, call);
        let reference = match entry.reference.as_deref() {
            None => owner.clone(),
            Some("") => return Err(build_input_error("reference: must not be empty")),
            Some(reference) => reference::build_business_key(settings, reference),
        };
        Ok(Self { settings, call, entry, company_code, currency, reference, owner })
    }

    /// Returns the host lock key for the reference, or `None` if no other step can share it.
    pub fn build_lock_key(&self) -> Option<String> {
        let subject = format!("{} {}", self.company_code, self.reference);
        self.is_shared().then(|| self.settings.build_lock_key(&subject))
    }

    /// Whether the input gives a `reference`, which other steps may use too.
    pub fn is_shared(&self) -> bool {
        self.entry.reference.is_some()
    }

    /// The entry's document type, or else the configured one.
    pub fn document_type(&self) -> &str {
        self.entry.document_type.as_ref().unwrap_or(&self.settings.document_type)
    }

    /// The day of the current phase's first attempt, in the configured time zone.
    pub fn first_attempt_date(&self) -> Date {
        Date::from_unix_ms(self.call.first_attempt_at, self.settings.utc_offset_minutes)
    }

    /// Fails with a retry if SAP confirmed a document that the lookup has not shown yet.
    pub fn check_no_hidden_document(&self) -> Result<()> {
        cache::get(&self.confirmation_key()).map_or(Ok(()), |number| {
            Err(Error::retry(format!("the lookup does not show document {number} yet")))
        })
    }

    /// The cache key that records a confirmed post until the lookup shows it.
    pub fn confirmation_key(&self) -> String {
        self.settings.build_cache_key("posted", &self.owner)
    }
}
