//! The service `JournalEntryCreateRequestConfirmation_In`: serializes its requests in schema
//! order, and parses its confirmations.

use assent_adapter::{Error, Outcome, Result};
use roxmltree::Node;

use crate::date::{self, Date};
use crate::entry::{AccountKind, Item, Side};
use crate::ledger::DocumentId;
use crate::posting::Posting;
use crate::reference;

const NAMESPACE: &str = "http://sap.com/xi/SAPSCORE/SFIN";
const ACTION: &str =
    "JournalEntryCreateRequestConfirmation_In/JournalEntryCreateRequestConfirmation_InRequest";

/// The kind of request to send to the service.
#[derive(Clone, Copy)]
pub enum Message<'a> {
    TestRun,
    Post,
    Reverse(Reversal<'a>),
}

/// The parameters of a reversal message.
#[derive(Clone, Copy)]
pub struct Reversal<'a> {
    pub original: &'a DocumentId,
    pub reason: &'a str,
    pub posting_date: Date,
    /// Whether the first reason was refused. The two messages have different ids.
    pub is_alternative: bool,
}

/// The service's reply: the posted document, if any, and the messages of its log.
#[derive(Default)]
pub struct Confirmation {
    pub document: Option<DocumentId>,
    pub warnings: Vec<String>,
    pub errors: Vec<String>,
}

impl Confirmation {
    /// Whether SAP reported errors and posted no document.
    pub fn is_refusal(&self) -> bool {
        self.document.is_none() && !self.errors.is_empty()
    }

    /// The document that was posted without errors, or else the attempt's outcome.
    pub fn to_document(&self) -> Result<&DocumentId, Outcome> {
        let errors = self.errors.join("; ");
        match (&self.document, self.errors.is_empty()) {
            (Some(id), true) => Ok(id),
            (Some(DocumentId { document, .. }), false) => Err(Outcome::unknown(format!(
                "SAP's confirmation has both document {document} and errors: {errors}"
            ))),
            (None, true) => {
                Err(Outcome::unknown("SAP's confirmation has neither a document nor an error"))
            }
            (None, false) => Err(Outcome::refused(errors)),
        }
    }
}

/// Sends `message` for `posting`. Fails if the reply is not a confirmation. A confirmation that
/// has errors and no document had no effect.
pub fn send_message(posting: &Posting, message: Message) -> Result<Confirmation> {
    let settings = posting.settings;
    let request = settings
        .build_request("POST", &settings.journal_path)
        .header("soapaction", format!("\"{NAMESPACE}/{ACTION}\""))
        .body("text/xml; charset=utf-8", build_envelope(posting, message))
        .has_effect(!matches!(message, Message::TestRun));
    let mut response = settings.send(posting.call, request)?;
    let confirmation =
        (response.status == 200).then(|| parse_confirmation(&response.text(), posting)).flatten();
    if matches!(response.status, 401 | 403 | 404 | 429)
        || confirmation.as_ref().is_some_and(Confirmation::is_refusal)
    {
        response.had_no_effect();
    }
    confirmation.ok_or_else(|| Error::retry_after(response.summary(), response.retry_after()))
}

/// Serializes the SOAP envelope of `message` for `posting`.
fn build_envelope(posting: &Posting, message: Message) -> String {
    let is_alternative = matches!(message, Message::Reverse(Reversal { is_alternative: true, .. }));
    let id_prefix = if is_alternative { 'A' } else { 'M' };
    let write_header = |xml: &mut XmlWriter, is_test_run: bool| {
        xml.write_element("MessageHeader", |xml| {
            xml.write_field(
                "ID",
                &reference::build_message_id(posting.settings, posting.call, id_prefix),
            );
            xml.write_field(
                "CreationDateTime",
                &date::format_timestamp(posting.call.first_attempt_at),
            );
            xml.write_optional_field("TestDataIndicator", is_test_run.then_some("true"));
        });
    };
    let mut xml = XmlWriter(String::new());
    write_header(&mut xml, matches!(message, Message::TestRun));
    xml.write_element("JournalEntryCreateRequest", |xml| {
        write_header(xml, false);
        xml.write_element("JournalEntry", |xml| write_journal_entry(xml, posting, message));
    });
    format!(
        "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\
         <soap:Envelope xmlns:soap=\"http://schemas.xmlsoap.org/soap/envelope/\"><soap:Body>\
         <sfin:JournalEntryBulkCreateRequest xmlns:sfin=\"{NAMESPACE}\">{}\
         </sfin:JournalEntryBulkCreateRequest></soap:Body></soap:Envelope>",
        xml.0
    )
}

/// Appends the children of `JournalEntry` to `xml`. A reversal has no references or items.
fn write_journal_entry(xml: &mut XmlWriter, posting: &Posting, message: Message) {
    let Posting { settings, entry, .. } = posting;
    let posting_date = match message {
        Message::Reverse(reversal) => reversal.posting_date,
        _ => entry.posting_date.unwrap_or_else(|| posting.first_attempt_date()),
    };

    xml.write_field("OriginalReferenceDocumentType", "BKPFF");
    xml.write_field("BusinessTransactionType", "RFBU");
    xml.write_field("AccountingDocumentType", posting.document_type());
    xml.write_optional_field("DocumentReferenceID", entry.document_reference.as_deref());
    xml.write_optional_field("DocumentHeaderText", entry.text.as_deref());
    if let Message::Reverse(Reversal { original, reason, .. }) = message {
        xml.write_field("ReversalReason", reason);
        let DocumentId { document, company_code, fiscal_year } = original;
        let original = format!("{document}{company_code:<4}{fiscal_year}");
        xml.write_field("ReversalReferenceDocument", &original);
    }
    xml.write_field("CreatedByUser", &settings.created_by);
    xml.write_field("CompanyCode", &posting.company_code);
    xml.write_field("DocumentDate", &entry.document_date.unwrap_or(posting_date).to_string());
    xml.write_field("PostingDate", &posting_date.to_string());
    if matches!(message, Message::Reverse(_)) {
        return;
    }
    xml.write_field("Reference1InDocumentHeader", &posting.reference);
    xml.write_field("Reference2InDocumentHeader", &posting.owner);
    for (kind, element, account) in [
        (AccountKind::GeneralLedger, "Item", "GLAccount"),
        (AccountKind::Debtor, "DebtorItem", "Debtor"),
        (AccountKind::Creditor, "CreditorItem", "Creditor"),
    ] {
        for (item, position) in entry.items.iter().zip(1..).filter(|(item, _)| item.kind == kind) {
            xml.write_element(element, |xml| {
                xml.write_field("ReferenceDocumentItem", &u32::to_string(&position));
                xml.write_field(account, &item.account);
                write_item_details(xml, item, &posting.currency);
            });
        }
    }
}

/// Appends the amount in `currency`, the side, texts and account assignment of `item` to `xml`.
fn write_item_details(xml: &mut XmlWriter, item: &Item, currency: &str) {
    let (sign, code) = match item.side {
        Side::Debit => ("", "S"),
        Side::Credit => ("-", "H"),
    };
    xml.0 += &format!(
        "<AmountInTransactionCurrency currencyCode=\"{}\">{sign}{}</AmountInTransactionCurrency>",
        escape_xml(currency),
        item.amount
    );
    xml.write_field("DebitCreditCode", code);
    xml.write_optional_field("DocumentItemText", item.text.as_deref());
    xml.write_optional_field("AssignmentReference", item.assignment.as_deref());
    if item.profit_center.is_some() || item.cost_center.is_some() {
        xml.write_element("AccountAssignment", |xml| {
            xml.write_optional_field("ProfitCenter", item.profit_center.as_deref());
            xml.write_optional_field("CostCenter", item.cost_center.as_deref());
        });
    }
}

/// A buffer that XML elements are appended to.
struct XmlWriter(String);

impl XmlWriter {
    /// Appends the element `name`, whose children `content` writes.
    fn write_element(&mut self, name: &str, content: impl FnOnce(&mut Self)) {
        self.0.extend(["<", name, ">"]);
        content(self);
        self.0.extend(["</", name, ">"]);
    }

    /// Appends the element `name` with `text`, escaped.
    fn write_field(&mut self, name: &str, text: &str) {
        self.write_element(name, |xml| xml.0 += &escape_xml(text));
    }

    /// Appends the element `name` if `text` is `Some`.
    fn write_optional_field(&mut self, name: &str, text: Option<&str>) {
        if let Some(text) = text {
            self.write_field(name, text);
        }
    }
}

fn escape_xml(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

/// Parses the reply `body`. Returns `None` if it is not XML or contains no confirmation.
fn parse_confirmation(body: &str, posting: &Posting) -> Option<Confirmation> {
    let xml = roxmltree::Document::parse(body).ok()?;
    let root = find_descendants(xml.root(), "JournalEntryBulkCreateConfirmation").next()?;
    let mut confirmation = Confirmation::default();

    // A refusal's number is blank or all zeros, and a test run's may be `$`.
    let number = get_descendant_text(root, "AccountingDocument");
    if number.contains(|c: char| c.is_ascii_alphanumeric() && c != '0') {
        confirmation.document = Some(DocumentId::new(
            number,
            &posting.company_code,
            get_descendant_text(root, "FiscalYear"),
        ));
    }
    for item in find_descendants(root, "Log").flat_map(|log| find_descendants(log, "Item")) {
        let note = format!(
            "{} {}",
            get_descendant_text(item, "TypeID"),
            get_descendant_text(item, "Note")
        );
        match get_descendant_text(item, "SeverityCode") {
            "2" => confirmation.warnings.push(note),
            "3" | "4" => confirmation.errors.push(note),
            _ => {}
        }
    }
    Some(confirmation)
}

/// Iterates over the descendants of `parent` that have the local `name`.
fn find_descendants<'a, 'input>(
    parent: Node<'a, 'input>,
    name: &'static str,
) -> impl Iterator<Item = Node<'a, 'input>> {
    parent.descendants().filter(move |node| node.tag_name().name() == name)
}

/// Returns the trimmed text of the first descendant of `parent` with `name`, or `""`.
fn get_descendant_text<'a>(parent: Node<'a, '_>, name: &'static str) -> &'a str {
    find_descendants(parent, name).next().and_then(|node| node.text()).unwrap_or_default().trim()
}
