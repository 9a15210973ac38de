//! The compensation of `post`: reverses the document that the step itself posted, once.

use assent_adapter::{Error, Json, Mode, Outcome, Resolution, Result, json};
use serde::Deserialize;

use crate::ledger::{self, Document, DocumentId};
use crate::posting::Posting;
use crate::reference;
use crate::soap::{self, Message, Reversal};

/// The document to reverse.
enum Original {
    /// The step only made a test run, or adopted another step's document.
    NotPosted,
    /// The step has no output that names one, and the lookup has none with its key.
    NotFound,
    /// Named by the step's output, but not in the lookup yet.
    Hidden(DocumentId),
    Found(Document),
}

/// Reverses the document that `posting` posted, unless there is none or it is already reversed.
pub fn perform(posting: &Posting) -> Result<Outcome> {
    let (id, original_date) = match find_original(posting)? {
        Original::NotPosted => return Ok(Outcome::applied(build_output(None))),
        Original::NotFound if posting.call.mode == Mode::TwoPhase => {
            return Ok(Outcome::applied(build_output(None)));
        }
        Original::NotFound => {
            let reference = &posting.reference;
            let owner = &posting.owner;
            let reason = format!("no document has this step's references ({reference}, {owner})");
            return Ok(Outcome::refused(reason));
        }
        Original::Found(Document { reversed_by: Some(number), .. }) => {
            return Ok(Outcome::applied(build_output(Some(&number))));
        }
        Original::Found(document) => (document.id, document.posting_date),
        Original::Hidden(id) => (id, None),
    };
    let original_date = original_date.or(posting.entry.posting_date);
    let today = posting.first_attempt_date();

    // A reversal reason permits another date only if the tenant configures it so.
    let mut reversal = Reversal {
        original: &id,
        reason: &posting.settings.reversal_reason,
        posting_date: original_date.unwrap_or(today),
        is_alternative: false,
    };
    let mut confirmation = soap::send_message(posting, Message::Reverse(reversal))?;
    if confirmation.is_refusal() && original_date.is_none_or(|date| date < today) {
        // The original's posting period may have closed.
        reversal.reason = &posting.settings.alternative_reversal_reason;
        (reversal.posting_date, reversal.is_alternative) = (today, true);
        let first_errors = confirmation.errors;
        confirmation = soap::send_message(posting, Message::Reverse(reversal))?;
        if confirmation.is_refusal() {
            return Ok(Outcome::refused(format!(
                "with reversal_reason and the original's date: {}. With \
                 alternative_reversal_reason and {today}: {}",
                first_errors.join("; "),
                confirmation.errors.join("; ")
            )));
        }
    }
    let number = match confirmation.to_document() {
        Ok(reversal_id) => &reversal_id.document,
        Err(outcome) => return Ok(outcome),
    };
    // The step keeps its lock until the next holder cannot adopt the reversed document.
    if posting.is_shared()
        && ledger::find_by_id(posting, &id)?.is_none_or(|document| document.reversed_by.is_none())
    {
        let reason =
            format!("SAP confirmed reversal {number}, but the lookup does not show it yet");
        return Ok(Outcome::unknown(reason));
    }
    Ok(Outcome::applied(build_output(Some(number))))
}

/// Returns `Applied` only if the lookup shows a reversal. After a restore the host also resolves
/// compensations that never began, and takes an applied one as proof that the transaction aborted.
pub fn resolve(posting: &Posting) -> Result<Resolution> {
    match find_original(posting)? {
        Original::Found(Document { reversed_by: Some(number), .. }) => {
            Ok(Resolution::applied(build_output(Some(&number))))
        }
        Original::Hidden(id) => {
            Err(Error::retry(format!("the lookup does not show document {} yet", id.document)))
        }
        Original::NotPosted | Original::NotFound | Original::Found(_) => Ok(Resolution::NotApplied),
    }
}

/// Finds the document to reverse from the step's output, or else by the step's key. Refuses an
/// output that names another step's document.
fn find_original(posting: &Posting) -> Result<Original> {
    #[derive(Deserialize)]
    struct PostOutput {
        document: String,
        fiscal_year: String,
        created: bool,
    }
    let call = posting.call;
    // An operator who marks the step applied may give any output, or none.
    match call.output::<PostOutput>().ok().flatten() {
        Some(PostOutput { created: false, .. }) => Ok(Original::NotPosted),
        Some(PostOutput { document, fiscal_year, .. }) => {
            let id = DocumentId::new(&document, &posting.company_code, &fiscal_year);
            match ledger::find_by_id(posting, &id)? {
                None => Ok(Original::Hidden(id)),
                Some(Document { owner, .. })
                    if owner != posting.owner && reference::is_step_key(&owner) =>
                {
                    Err(Error::refused(format!(
                        "the step's output names document {document}, which another step posted"
                    )))
                }
                Some(found) => Ok(Original::Found(found)),
            }
        }
        None if call.mode == Mode::TwoPhase && call.output.is_some() => Ok(Original::NotPosted),
        None => match ledger::select_own_document(posting, &ledger::find_by_reference(posting)?) {
            Some(own) => Ok(Original::Found(own.clone())),
            None => posting.check_no_hidden_document().map(|()| Original::NotFound),
        },
    }
}

/// Builds the compensation's output. `reversal_number` is `None` if nothing was reversed.
fn build_output(reversal_number: Option<&str>) -> Json {
    json!({"reversal": reversal_number}).into()
}
