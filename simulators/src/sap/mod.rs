//! SAP S/4HANA: the synchronous journal entry service, the line item lookup, and one
//! writable OData service.
//!
//! It posts duplicates, refuses inside a 200 with a blank or zero document number, warns
//! while posting, truncates long fields, and copies references onto reversals. Reversal
//! reason 01 requires the original's posting date, and 02 permits a later one.

mod call;
mod document;
mod filter;
mod journal;
mod lookup;
mod odata;
mod options;
mod orders;

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use http::Method;
use jiff::civil::Date;
use serde_json::Value;

pub use self::call::SapCall;
pub use self::document::{Document, Line};
pub use self::options::SapOptions;
use crate::server::{Reply, Request, Server, SimulatedSystem};
use crate::{Faults, Secret};

const USER: &str = "ASSENT";
const JOURNAL_PATH: &str = "/sap/bc/srt/scs_ext/sap/journalentrycreaterequestconfi";
const LOOKUP_PATH: &str =
    "/sap/opu/odata/sap/API_OPLACCTGDOCITEMCUBE_SRV/A_OperationalAcctgDocItemCube";

/// A running SAP simulator.
pub struct Sap(Server<Tenant>);

impl Sap {
    /// The required value of the secret in [`Sap::participant_toml`].
    pub const PASSWORD: &str = "simulated-password";
    /// The one company code that exists.
    pub const COMPANY_CODE: &str = document::COMPANY_CODE;

    /// Starts a simulator with `options` on a free loopback port.
    pub async fn start(options: SapOptions) -> Self {
        Self(Server::start(Tenant { options, ..Tenant::default() }).await)
    }

    /// The base URL, such as `http://127.0.0.1:40123`.
    pub fn url(&self) -> &str {
        self.0.url()
    }

    /// The fault injector, which can be reconfigured at any time.
    pub fn faults(&self) -> &Faults<SapCall> {
        self.0.faults()
    }

    /// Returns the host config of a participant `name` with the operations `post` and `order`. The
    /// text ends inside the participant's table, so keys such as `settle` can be appended.
    pub fn participant_toml(&self, name: &str, password: Secret) -> String {
        let url = self.url();
        let company_code = Self::COMPANY_CODE;
        let service = orders::SERVICE;
        let password = password.to_toml();
        format!(
            r#"[participants.{name}]
adapter = "builtin:sap"
allow = ["{url}"]
cache = true
secrets.password = {password}
settings.url = "{url}"
settings.auth.basic = {{ user = "{USER}", secret = "password" }}
settings.company_code = "{company_code}"
settings.currency = "CNY"
settings.odata.order.service = "{service}"
settings.odata.order.commit.path = "A_SalesOrder"
settings.odata.order.commit.reference_field = "PurchaseOrderByCustomer"
settings.odata.order.commit.lookup.path = "A_SalesOrder"
settings.odata.order.commit.lookup.filter = "PurchaseOrderByCustomer eq '{{reference}}'"
settings.odata.order.compensate.method = "DELETE"
settings.odata.order.compensate.path = "A_SalesOrder('{{output/SalesOrder}}')"
settings.odata.order.compensate.if_match.output = "/__metadata/etag"
settings.odata.order.compensate.lookup.path = "A_SalesOrder"
settings.odata.order.compensate.lookup.filter = "SalesOrder eq '{{output/SalesOrder}}'"
settings.odata.order.compensate.lookup.absent = true
"#
        )
    }

    /// Every journal entry, reversals included, oldest first.
    pub fn documents(&self) -> Vec<Document> {
        self.0.system().journal.documents.clone()
    }

    /// Returns the journal entries with `reference` that are neither reversed nor reversals.
    pub fn find_active_documents(&self, reference: &str) -> Vec<Document> {
        let tenant = self.0.system();
        tenant
            .journal
            .find_by_reference(reference)
            .filter(|document| document.is_active())
            .cloned()
            .collect()
    }

    /// The sales orders that exist.
    pub fn orders(&self) -> Vec<Value> {
        self.0.system().orders.list_all()
    }

    /// Changes [`SapOptions::lookup_delay`], for earlier documents too.
    pub fn set_lookup_delay(&self, delay: Duration) {
        self.0.system().options.lookup_delay = delay;
    }

    /// Changes [`SapOptions::first_open_date`].
    pub fn set_first_open_date(&self, date: Date) {
        self.0.system().options.first_open_date = Some(date);
    }

    /// Refuses every post, test run and reversal while the period is closed.
    pub fn set_period_closed(&self, is_closed: bool) {
        self.0.system().is_period_closed = is_closed;
    }

    /// Expires every CSRF session.
    pub fn expire_sessions(&self) {
        self.0.system().expire_sessions();
    }
}

/// The state of the simulated server.
#[derive(Default)]
struct Tenant {
    options: SapOptions,
    is_period_closed: bool,
    journal: journal::Journal,
    orders: orders::Orders,
}

impl SimulatedSystem for Tenant {
    type Call = SapCall;

    /// Identifies the SAP call by the method, path and SOAP body of `request`. `None` if unknown.
    fn classify(request: &Request) -> Option<SapCall> {
        let in_service = request.path.strip_prefix(orders::SERVICE);
        match (&request.method, request.path.as_str(), in_service) {
            (&Method::POST, JOURNAL_PATH, _) => Some(journal::classify(&request.body)),
            (&Method::GET, LOOKUP_PATH, _) => Some(SapCall::Lookup),
            (&Method::GET | &Method::HEAD, _, Some("/")) => Some(SapCall::CsrfFetch),
            (&Method::GET, _, Some("/A_SalesOrder")) => Some(SapCall::OrderQuery),
            (&Method::GET, ..) | (.., None) => None,
            _ => Some(SapCall::OrderWrite),
        }
    }

    /// Checks the basic authentication of `request`, and passes it to the service for `call`.
    fn handle(&mut self, call: SapCall, request: &Request, must_refuse: bool) -> Reply {
        let credentials = BASE64.encode(format!("{USER}:{}", Sap::PASSWORD));
        if request.header("authorization") != format!("Basic {credentials}") {
            return Reply::new(401, "text/html", "<html><body>Logon failed</body></html>");
        }
        match call {
            SapCall::Post | SapCall::TestRun | SapCall::Reverse => {
                self.journal.handle(request, &self.options, must_refuse || self.is_period_closed)
            }
            SapCall::Lookup => {
                lookup::handle_query(&self.journal, request, self.options.lookup_delay)
            }
            SapCall::CsrfFetch => self.orders.fetch_token(request),
            SapCall::OrderWrite => self.orders.handle_write(request, must_refuse),
            SapCall::OrderQuery => filter::answer_query(request, |_| self.orders.list_all()),
        }
    }

    /// Expires the sessions of the sales order service.
    fn expire_sessions(&mut self) {
        self.orders.expire_sessions();
    }

    /// Builds SAP's generic SOAP fault for a processing error.
    fn build_internal_error() -> Reply {
        journal::build_fault(
            "Web service processing error; more details in the web service error log",
        )
    }
}
