//! The operation `post`: keeps at most one unreversed journal entry for each reference.
//!
//! A document has two keys. Its `reference` identifies its business purpose, and transactions may
//! share it. Its `owner` identifies the step that posted it, and only that step reverses it (see
//! `reversal`). SAP cannot look up and post atomically, so a step with a shared reference holds a
//! host lock on it until its transaction is final.

use std::time::Duration;

use assent_adapter::{Error, Json, Mode, Outcome, Phase, Resolution, Result};
use assent_adapter::{Value, cache, json};

use crate::entry::Side;
use crate::ledger::{self, Document, DocumentId};
use crate::posting::Posting;
use crate::soap::{self, Confirmation, Message};
use crate::{reference, reversal};

/// How long a confirmed post is cached while the lookup does not show it.
const CONFIRMATION_TTL: Duration = Duration::from_secs(7 * 24 * 3600);

impl Posting<'_> {
    /// Sends the test run, the post or the reversal, depending on the call's phase.
    pub fn perform(&self) -> Result<Outcome> {
        match self.call.phase {
            Phase::Prepare => self.send_test_run(),
            Phase::Commit => self.post_document(),
            Phase::Compensate => reversal::perform(self),
        }
    }

    /// Determines from the line item lookup whether the call's phase took effect.
    pub fn resolve(&self) -> Result<Resolution> {
        match self.call.phase {
            Phase::Prepare => self.resolve_test_run(),
            Phase::Commit => self.resolve_post(),
            Phase::Compensate => reversal::resolve(self),
        }
    }

    /// Performs `prepare`: has SAP validate the entry without posting it.
    fn send_test_run(&self) -> Result<Outcome> {
        if let Some(existing) = self.find_existing_document()? {
            return Ok(Outcome::applied(self.build_test_run_output(&existing)));
        }
        let Confirmation { document, warnings, errors } =
            soap::send_message(self, Message::TestRun)?;
        Ok(match document {
            Some(DocumentId { document, .. }) => {
                cache::set(&self.confirmation_key(), &document, CONFIRMATION_TTL);
                Outcome::failed(format!(
                    "SAP ignored TestDataIndicator and posted document {document}, which the \
                     abort reverses; use a mode other than two-phase with this system"
                ))
            }
            None if !errors.is_empty() => Outcome::refused(errors.join("; ")),
            None => Outcome::applied(json!({"reference": self.reference, "warnings": warnings})),
        })
    }

    /// Resolves `prepare`, which happens only after a restore. It never returns `NotApplied`,
    /// which the host would take as proof that the transaction aborted.
    fn resolve_test_run(&self) -> Result<Resolution> {
        Ok(match ledger::select_own_document(self, &ledger::find_by_reference(self)?) {
            Some(own) => Resolution::applied(self.build_test_run_output(own)),
            None => Resolution::cannot_tell("a test run leaves no record in SAP"),
        })
    }

    /// Builds the output of a test run that is skipped because the document `existing` was found.
    fn build_test_run_output(&self, existing: &Document) -> Value {
        let mut output = json!({"reference": self.reference, "warnings": []});
        if existing.owner == self.owner {
            // An earlier run under this id posted it, so an abort has to reverse it.
            output["document"] = json!(existing.id.document);
            output["fiscal_year"] = json!(existing.id.fiscal_year);
            output["created"] = json!(true);
        }
        output
    }

    /// Performs `commit`: posts the entry, or adopts an existing document with its reference.
    fn post_document(&self) -> Result<Outcome> {
        if let Some(document) = self.find_existing_document()? {
            let is_created = document.owner == self.owner;
            return Ok(Outcome::applied(self.build_output(&document.id, is_created)));
        }
        let confirmation = soap::send_message(self, Message::Post)?;
        let id = match confirmation.to_document() {
            Ok(id) => id,
            Err(outcome) => return Ok(outcome),
        };
        confirmation.warnings.iter().for_each(assent_adapter::log);
        if self.is_shared() {
            cache::set(&self.confirmation_key(), &id.document, CONFIRMATION_TTL);
            // The step stays in doubt, and keeps its lock, until the next holder can see the post.
            let documents = ledger::find_by_reference(self)?;
            if !documents.iter().any(|document| document.id == *id) {
                return Ok(Outcome::unknown(format!(
                    "SAP confirmed document {}, but the lookup does not show it yet",
                    id.document
                )));
            }
            cache::delete(&self.confirmation_key());
            if let Some(reason) = self.describe_duplicate(id, &documents) {
                return Ok(Outcome::failed(reason));
            }
        }
        Ok(Outcome::applied(self.build_output(id, true)))
    }

    /// Resolves `commit` by searching for a document that has this step's key.
    fn resolve_post(&self) -> Result<Resolution> {
        let documents = ledger::find_by_reference(self)?;
        // Another step's document proves nothing: this step's post may still be in flight.
        let Some(own) = ledger::select_own_document(self, &documents) else {
            self.check_references_are_stored()?;
            self.check_no_hidden_document()?;
            // An adoption leaves no record, and after a restore the host takes a saga step or
            // pivot that is not applied as proof that the transaction did not commit.
            let is_vote = matches!(self.call.mode, Mode::Saga | Mode::Pivot);
            return Ok(
                match documents.iter().find(|document| is_vote && document.reversed_by.is_none()) {
                    Some(other) => Resolution::cannot_tell(format!(
                        "this step has posted nothing, but may have adopted document {}",
                        other.id.document
                    )),
                    None => Resolution::NotApplied,
                },
            );
        };
        self.check_total(own)?;
        // After a restore the host resolves a saga step's compensation too, and so finds the
        // reversal. In any other case, "applied" could commit with no voucher.
        let is_compensation_resolved = self.call.attempt == 0 && self.call.mode == Mode::Saga;
        if let Some(reversal) = own.reversed_by.as_ref().filter(|_| !is_compensation_resolved) {
            return Ok(Resolution::cannot_tell(format!(
                "this step posted document {}, and document {reversal} has reversed it since",
                own.id.document
            )));
        }
        cache::delete(&self.confirmation_key());
        let duplicate = self.describe_duplicate(&own.id, &documents);
        Ok(match duplicate.filter(|_| own.reversed_by.is_none()) {
            Some(reason) => Resolution::cannot_tell(reason),
            None => Resolution::applied(self.build_output(&own.id, true)),
        })
    }

    /// The unreversed document that makes a post unnecessary, preferring this step's own.
    fn find_existing_document(&self) -> Result<Option<Document>> {
        // A two-phase step always looks, since a test run may have posted.
        if !self.is_shared() && self.call.attempt == 1 && self.call.mode != Mode::TwoPhase {
            return Ok(None);
        }
        let documents = ledger::find_by_reference(self)?.into_iter();
        let unreversed = documents.filter(|document| document.reversed_by.is_none());
        let existing = unreversed.min_by_key(|document| document.owner != self.owner);
        existing.iter().try_for_each(|document| self.check_total(document))?;
        Ok(existing)
    }

    /// Refuses if the currency or the debit total of `document` differs from the entry's.
    fn check_total(&self, document: &Document) -> Result<()> {
        if document.currency == self.currency && document.debits == self.entry.sum_side(Side::Debit)
        {
            return Ok(());
        }
        Err(Error::refused(format!(
            "document {} already has the reference {}, and another amount",
            document.id.document, self.reference
        )))
    }

    /// A tenant can clear or substitute the reference fields, and then an empty lookup by
    /// reference proves nothing. Fails if a document with this entry's content may be this step's.
    fn check_references_are_stored(&self) -> Result<()> {
        let documents = ledger::find_by_content(self)?;
        let candidate = documents.iter().find(|document| {
            document.reversed_by.is_none()
                && (document.owner == self.owner || !reference::is_step_key(&document.owner))
        });
        let Some(Document { id: DocumentId { document, .. }, owner, reference, .. }) = candidate
        else {
            return Ok(());
        };
        if (owner, reference) == (&self.owner, &self.reference) {
            return Err(Error::retry(format!("document {document} appeared during the lookup")));
        }
        Err(Error::refused(format!(
            "document {document} has this entry's date, type and amount, but not its references \
             ({} and {}); check whether this step posted it, and whether SAP overwrites \
             Reference1InDocumentHeader or Reference2InDocumentHeader",
            self.reference, self.owner
        )))
    }

    /// Describes an unreversed document in `documents` other than `own`, if any. The lock cannot
    /// exclude a post by a parallel step of the same transaction, or from another installation.
    fn describe_duplicate(&self, own: &DocumentId, documents: &[Document]) -> Option<String> {
        let other = documents
            .iter()
            .find(|document| document.id != *own && document.reversed_by.is_none())?;
        Some(format!(
            "this step posted document {}, and document {} has the reference {} too",
            own.document, other.id.document, self.reference
        ))
    }

    /// Builds the output of `commit`. `is_created` is false if the document `id` was adopted.
    fn build_output(&self, id: &DocumentId, is_created: bool) -> Json {
        Json::from(json!({
            "document": id.document,
            "company_code": id.company_code,
            "fiscal_year": id.fiscal_year,
            "reference": self.reference,
            "created": is_created,
        }))
    }
}
