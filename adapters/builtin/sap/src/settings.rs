//! The participant's `settings` table, and the URL and credentials that it gives every request.

use std::collections::BTreeMap;

use assent_adapter::auth::Auth;
use assent_adapter::http::{self, Request, Response};
use assent_adapter::{Call, Description, Error, Operation, Phase, Result};
use serde::Deserialize;

use crate::entry::Text;
use crate::odata_settings;

/// The name of the operation that posts a journal entry.
pub const POST_OPERATION: &str = "post";

/// The settings of one SAP participant.
#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    url: String,
    auth: Auth,
    /// The `sap-client` query parameter.
    client: Option<Text<3>>,
    pub company_code: Option<Text<4>>,
    pub currency: Option<Text<3>>,
    pub document_type: Text<5>,
    pub created_by: Text<12>,
    pub reversal_reason: Text<2>,
    /// The reason for a reversal dated today, used if SAP refuses the original's posting date.
    pub alternative_reversal_reason: Text<2>,
    /// Prepended to every reference and key before it is stored or hashed.
    pub reference_prefix: String,
    /// The time zone of the default posting date.
    pub utc_offset_minutes: i16,
    pub journal_path: String,
    pub lookup_path: String,
    odata: BTreeMap<String, odata_settings::Operation>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            url: String::new(),
            auth: Auth::None,
            client: None,
            company_code: None,
            currency: None,
            document_type: Text::from_static("SA"),
            created_by: Text::from_static("ASSENT"),
            reversal_reason: Text::from_static("01"),
            alternative_reversal_reason: Text::from_static("02"),
            reference_prefix: String::new(),
            utc_offset_minutes: 0,
            journal_path: "/sap/bc/srt/scs_ext/sap/journalentrycreaterequestconfi".to_owned(),
            lookup_path:
                "/sap/opu/odata/sap/API_OPLACCTGDOCITEMCUBE_SRV/A_OperationalAcctgDocItemCube"
                    .to_owned(),
            odata: BTreeMap::new(),
        }
    }
}

impl Settings {
    /// Declares the operations and required grants, and reports invalid settings.
    pub fn build_description(&self) -> Description {
        let post = Operation::named(POST_OPERATION).idempotent([Phase::Prepare]);
        let mut description = Description::new().operation(post).needs_cache().reusable();
        description = match http::url_problem(&self.url) {
            Some(problem) => description.problem(format!("url: {problem}")),
            None if self.url.contains('?') => {
                description.problem("url: must not hold a query; set `client` for sap-client")
            }
            None => description.needs_url(&self.url),
        };
        if self.utc_offset_minutes.unsigned_abs() > 14 * 60 {
            description = description.problem("utc_offset_minutes: must be from -840 to 840");
        }
        let mut paths = vec![
            ("journal_path".to_owned(), &self.journal_path),
            ("lookup_path".to_owned(), &self.lookup_path),
        ];
        for (name, operation) in &self.odata {
            paths.push((format!("odata.{name}.service"), &operation.service));
            for problem in operation.list_problems() {
                description = description.problem(format!("odata.{name}.{problem}"));
            }
            description = match name.as_str() {
                POST_OPERATION => description
                    .problem(format!("odata.{name}: that name posts journal entries; rename it")),
                _ => description.operation(operation.build_declaration(name)),
            };
        }
        for (key, path) in paths {
            let is_plain = path.chars().all(|c| c.is_ascii_graphic() && !"?#".contains(c));
            if !path.starts_with('/') || !is_plain {
                let problem = format!("{key}: must start with `/`, and hold no space, `?` or `#`");
                description = description.problem(problem);
            }
        }
        self.auth.describe(description)
    }

    /// Returns the OData operation `name`. Refuses a name that the settings do not define.
    pub fn get_odata_operation(&self, name: &str) -> Result<&odata_settings::Operation> {
        let missing = || Error::refused(format!("the settings have no odata.{name}"));
        self.odata.get(name).ok_or_else(missing)
    }

    /// Returns the cache key for `kind` and `subject`. It includes the URL and client, because
    /// open transactions keep older settings but share the cache.
    pub fn build_cache_key(&self, kind: &str, subject: &str) -> String {
        format!("{kind} {} {} {subject}", self.url, self.client.as_deref().unwrap_or_default())
    }

    /// Returns the host lock key for `subject`. It omits `client`, because an unset client and an
    /// explicit one can be the same.
    pub fn build_lock_key(&self, subject: &str) -> String {
        format!("sap {} {subject}", self.url.trim_end_matches('/').to_ascii_lowercase())
    }

    /// Builds a `method` request for `path` under the base URL, with `sap-client` if set.
    pub fn build_request(&self, method: &str, path: &str) -> Request {
        let request = Request::new(method, format!("{}{path}", self.url.trim_end_matches('/')));
        match &self.client {
            Some(client) => request.query("sap-client", client),
            None => request,
        }
    }

    /// Sends `request` with the credentials and the `traceparent` of `call`.
    pub fn send(&self, call: &Call, request: Request) -> Result<Response> {
        self.auth.send(request.header("traceparent", &call.traceparent))
    }
}
