//! `JournalEntryCreateRequestConfirmation_In`, for one entry in each message.

use std::collections::HashMap;
use std::time::Instant;

use jiff::civil::Date;
use roxmltree::Node;

use super::call::SapCall;
use super::document::{COMPANY_CODE, Document, Line, format_cents};
use super::options::SapOptions;
use crate::server::{Reply, Request};

const NAMESPACE: &str = "http://sap.com/xi/SAPSCORE/SFIN";
const ACTION: &str =
    "/JournalEntryCreateRequestConfirmation_In/JournalEntryCreateRequestConfirmation_InRequest";
const FIRST_NUMBER: usize = 100_000_001;

/// The children of `JournalEntry` in the schema's order, and whether each is required.
const SCHEMA: [(&str, bool); 18] = [
    ("OriginalReferenceDocumentType", true),
    ("OriginalReferenceDocument", false),
    ("BusinessTransactionType", true),
    ("AccountingDocumentType", true),
    ("DocumentReferenceID", false),
    ("DocumentHeaderText", false),
    ("ReversalReason", false),
    ("ReversalReferenceDocument", false),
    ("ReversalDate", false),
    ("CreatedByUser", true),
    ("CompanyCode", true),
    ("DocumentDate", true),
    ("PostingDate", true),
    ("Reference1InDocumentHeader", false),
    ("Reference2InDocumentHeader", false),
    ("Item", false),
    ("DebtorItem", false),
    ("CreditorItem", false),
];

/// A message's `TypeID` and `Note`.
type Message = (&'static str, &'static str);

/// The posted journal entries.
#[derive(Default)]
pub struct Journal {
    pub documents: Vec<Document>,
    /// The indexes in `documents` for each `Reference1InDocumentHeader`.
    by_reference: HashMap<String, Vec<usize>>,
    refusal_count: usize,
}

/// Determines from the SOAP `body` whether it is a test run, a reversal or a post.
pub fn classify(body: &str) -> SapCall {
    if body.contains("<TestDataIndicator>true<") {
        SapCall::TestRun
    } else if body.contains("<ReversalReferenceDocument>") {
        SapCall::Reverse
    } else {
        SapCall::Post
    }
}

impl Journal {
    /// Iterates over the documents that have `reference`, including reversals.
    pub fn find_by_reference(&self, reference: &str) -> impl Iterator<Item = &Document> {
        let indexes = self.by_reference.get(reference).into_iter().flatten();
        indexes.map(|index| &self.documents[*index])
    }

    /// Validates and posts the SOAP `request`. With `must_refuse`, the posting period is closed.
    pub fn handle(&mut self, request: &Request, options: &SapOptions, must_refuse: bool) -> Reply {
        if !request.header("content-type").starts_with("text/xml") {
            return Reply::text(415, "Unsupported Media Type");
        }
        if request.header("soapaction").trim_matches('"') != format!("{NAMESPACE}{ACTION}") {
            return build_fault("Wrong SOAP action");
        }
        let Ok(xml) = roxmltree::Document::parse(&request.body) else {
            return build_fault("The request is not well-formed");
        };
        let Some((header, entry)) = parse_message(&xml) else {
            return build_fault("The request does not follow the schema");
        };
        let is_closed = |date| {
            must_refuse || options.first_open_date.is_some_and(|first_open| date < first_open)
        };
        let validated = match self.build_document(entry) {
            Ok(document) if is_closed(document.posting_date) => {
                Err(("201(F5)", "Posting period is not open"))
            }
            _ if get_child_text(header, "ID").is_empty() => {
                Err(("019(FINS_FI_POSTING_IF)", "Message header id should not be empty"))
            }
            validated => validated,
        };
        match validated {
            Err(cause) => {
                self.refusal_count += 1;
                let number = if self.refusal_count % 2 == 1 { "0000000000" } else { " " };
                let summary = ("609(RW)", "Error in document: BKPFF $");
                build_confirmation(number, "0000", &[(3, summary), (3, cause)])
            }
            Ok(_)
                if get_child_text(header, "TestDataIndicator") == "true"
                    && !options.posts_test_runs =>
            {
                build_confirmation(
                    "",
                    "0000",
                    &[(1, ("614(RW)", "Document check - no errors: BKPFF $"))],
                )
            }
            Ok(mut document) => {
                if options.clears_references {
                    document.reference.clear();
                    document.second_reference.clear();
                }
                self.post_document(document)
            }
        }
    }

    /// Stores `document`, marks any original that it reverses, and returns the confirmation.
    fn post_document(&mut self, document: Document) -> Reply {
        let mut log = vec![(1, ("605(RW)", "Document posted successfully: BKPFF"))];
        if self.documents.len().is_multiple_of(3) {
            log.push((2, ("149(F5)", "Terms of payment changed; check")));
        }
        if let Some(original) = document.reverses.as_deref().and_then(parse_document_index) {
            self.documents[original].reversed_by = Some(document.number.clone());
            self.documents[original].reversed_at = Some(document.posted_at);
        }
        let reply = build_confirmation(&document.number, &document.fiscal_year(), &log);
        self.by_reference.entry(document.reference.clone()).or_default().push(self.documents.len());
        self.documents.push(document);
        reply
    }

    /// Builds the document for the `JournalEntry` element `entry`, or returns SAP's error.
    fn build_document(&self, entry: Node) -> Result<Document, Message> {
        if get_child_text(entry, "CompanyCode") != COMPANY_CODE {
            return Err(("165(F5)", "Company code is not defined"));
        }
        let number = format!("{:010}", FIRST_NUMBER + self.documents.len());
        let posting_date = get_child_text(entry, "PostingDate").parse();
        let posting_date = posting_date.map_err(|_| ("001(FW)", "Invalid date"))?;
        if find_child(entry, "ReversalReferenceDocument").is_some() {
            let original = self.find_original(entry, posting_date)?;
            let opposite = |line: &Line| Line { cents: -line.cents, ..line.clone() };
            return Ok(Document {
                number,
                posting_date,
                lines: original.lines.iter().map(opposite).collect(),
                reverses: Some(original.number.clone()),
                posted_at: Instant::now(),
                ..original.clone()
            });
        }

        let items = || entry.children().filter(|node| node.tag_name().name().ends_with("Item"));
        let lines = items().map(parse_line).collect::<Result<Vec<_>, _>>()?;
        if lines.is_empty() {
            return Err(("008(FINS_FI_POSTING_IF)", "Item information missing"));
        }
        if lines.iter().map(|line| line.cents).sum::<i128>() != 0 {
            return Err(("702(F5)", "Balance in transaction currency"));
        }
        let currency = items()
            .find_map(|item| {
                find_child(item, "AmountInTransactionCurrency")?.attribute("currencyCode")
            })
            .ok_or(("004(FINS_FI_POSTING_IF)", "Transaction currency missing"))?;
        Ok(Document {
            number,
            company_code: COMPANY_CODE.to_owned(),
            document_type: get_truncated_text(entry, "AccountingDocumentType", 2).to_uppercase(),
            posting_date,
            reference: get_truncated_text(entry, "Reference1InDocumentHeader", 20).to_uppercase(),
            second_reference: get_truncated_text(entry, "Reference2InDocumentHeader", 20)
                .to_uppercase(),
            text: get_truncated_text(entry, "DocumentHeaderText", 25),
            amount: format_cents(lines.iter().map(|line| line.cents.max(0)).sum()),
            currency: currency.to_owned(),
            lines,
            reverses: None,
            reversed_by: None,
            posted_at: Instant::now(),
            reversed_at: None,
        })
    }

    /// Returns the document that `entry` reverses, or SAP's error if it cannot be reversed on
    /// `posting_date`.
    fn find_original(&self, entry: Node, posting_date: Date) -> Result<&Document, Message> {
        let key = get_child_text(entry, "ReversalReferenceDocument");
        let original = key
            .get(..10)
            .and_then(parse_document_index)
            .and_then(|index| self.documents.get(index));
        let original = original
            .filter(|document| {
                key == format!(
                    "{}{}{}",
                    document.number,
                    document.company_code,
                    document.fiscal_year()
                )
            })
            .ok_or(("238(F5)", "Document does not exist"))?;
        let reason = get_child_text(entry, "ReversalReason");
        if !["01", "02"].contains(&reason) {
            Err(("807(F5)", "Enter a valid reversal reason"))
        } else if !original.is_active() {
            Err(("361(F5)", "Document was already reversed"))
        } else if posting_date < original.posting_date {
            Err(("808(F5)", "The reversal date is before the posting date"))
        } else if reason == "01" && posting_date != original.posting_date {
            Err(("809(F5)", "Reversal reason 01 does not permit an alternative posting date"))
        } else {
            Ok(original)
        }
    }
}

/// Converts the document `number` to its index in `Journal::documents`.
fn parse_document_index(number: &str) -> Option<usize> {
    number.parse::<usize>().ok()?.checked_sub(FIRST_NUMBER)
}

/// Returns the outer `MessageHeader` and the `JournalEntry`, or `None` on a schema violation.
fn parse_message<'a, 'x>(xml: &'a roxmltree::Document<'x>) -> Option<(Node<'a, 'x>, Node<'a, 'x>)> {
    let name = (NAMESPACE, "JournalEntryBulkCreateRequest");
    let root = xml.descendants().find(|node| node.has_tag_name(name))?;
    let header = find_child(root, "MessageHeader")?;
    let request = find_child(root, "JournalEntryCreateRequest")?;
    find_child(header, "CreationDateTime")?;
    find_child(find_child(request, "MessageHeader")?, "CreationDateTime")?;
    let entry = find_child(request, "JournalEntry")?;

    let position = |node: Node| SCHEMA.iter().position(|(name, _)| node.has_tag_name(*name));
    let positions = entry.children().filter(Node::is_element).map(position);
    let is_ordered = positions.collect::<Option<Vec<_>>>()?.is_sorted();
    let is_complete =
        SCHEMA.iter().all(|(name, required)| !required || find_child(entry, name).is_some());
    let is_date = |name| get_child_text(entry, name).split('-').map(str::len).eq([4, 2, 2]);
    let has_dates = is_date("DocumentDate") && is_date("PostingDate");
    (is_ordered && is_complete && has_dates).then_some((header, entry))
}

/// Parses the line item element `item`, or returns SAP's error.
fn parse_line(item: Node) -> Result<Line, Message> {
    let account =
        ["GLAccount", "Debtor", "Creditor"].map(|name| get_child_text(item, name)).concat();
    if account.is_empty() {
        return Err(("507(F5)", "Account is not defined"));
    }
    let amount = get_child_text(item, "AmountInTransactionCurrency");
    let (whole, fraction) = amount.split_once('.').unwrap_or((amount, ""));
    let fraction = fraction.trim_end_matches('0');
    let cents = format!("{whole}{fraction:0<2}").parse::<i128>().ok();
    let cents = cents.filter(|_| fraction.len() <= 2).ok_or(("001(FW)", "Invalid amount"))?;
    match get_child_text(item, "DebitCreditCode") {
        "S" if cents < 0 => Err(("003(RW)", "A debit must be positive")),
        "H" if cents > 0 => Err(("003(RW)", "A credit must be negative")),
        _ => Ok(Line { account, cents, text: get_truncated_text(item, "DocumentItemText", 50) }),
    }
}

/// Returns the child `name` of `parent` that has no namespace. Only the payload's root has one.
fn find_child<'a, 'x>(parent: Node<'a, 'x>, name: &str) -> Option<Node<'a, 'x>> {
    parent.children().find(|node| node.has_tag_name(name) && node.tag_name().namespace().is_none())
}

/// Returns the trimmed text of the child `name` of `parent`, or `""`.
fn get_child_text<'a>(parent: Node<'a, '_>, name: &str) -> &'a str {
    find_child(parent, name).and_then(|node| node.text()).unwrap_or_default().trim()
}

/// Returns the text of the child `name` of `parent`, truncated to `length` characters.
fn get_truncated_text(parent: Node, name: &str, length: usize) -> String {
    get_child_text(parent, name).chars().take(length).collect()
}

/// Builds the confirmation of document `number` in `year`. `log` has severities and messages.
fn build_confirmation(number: &str, year: &str, log: &[(u8, Message)]) -> Reply {
    let max_severity = log.iter().map(|(severity, _)| *severity).max().unwrap_or(1);
    let item = |(severity, (id, note)): &(u8, Message)| {
        format!(
            "<Item><TypeID>{id}</TypeID><SeverityCode>{severity}</SeverityCode>\
             <Note>{note}</Note></Item>"
        )
    };
    let items: String = log.iter().map(item).collect();
    build_envelope(
        200,
        &format!(
            "<n0:JournalEntryBulkCreateConfirmation xmlns:n0=\"{NAMESPACE}\"><MessageHeader/>\
             <ConfirmationInterfaceOrignName/><JournalEntryCreateConfirmation><MessageHeader/>\
             <JournalEntryCreateConfirmation><AccountingDocument>{number}</AccountingDocument>\
             <CompanyCode>{COMPANY_CODE}</CompanyCode><FiscalYear>{year}</FiscalYear>\
             </JournalEntryCreateConfirmation>\
             <Log><MaximumLogItemSeverityCode>{max_severity}</MaximumLogItemSeverityCode>{items}</Log>\
             </JournalEntryCreateConfirmation><Log/></n0:JournalEntryBulkCreateConfirmation>"
        ),
    )
}

/// Builds a 500 reply with a SOAP fault whose `faultstring` is `reason`.
pub fn build_fault(reason: &str) -> Reply {
    let fields =
        format!("<faultcode>soap-env:Server</faultcode><faultstring>{reason}</faultstring>");
    build_envelope(500, &format!("<soap-env:Fault>{fields}</soap-env:Fault>"))
}

/// Builds a reply with `status` that wraps `body` in a SOAP envelope.
fn build_envelope(status: u16, body: &str) -> Reply {
    let xml = format!(
        "<soap-env:Envelope xmlns:soap-env=\"http://schemas.xmlsoap.org/soap/envelope/\">\
         <soap-env:Header/><soap-env:Body>{body}</soap-env:Body></soap-env:Envelope>"
    );
    Reply::new(status, "text/xml; charset=utf-8", xml)
}
