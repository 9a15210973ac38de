//! The settings of an OData operation: their validation, and the parts of a request that they give.

use std::collections::BTreeMap;

use assent_adapter::{Call, Error, Json, Mode, Phase, Result, encode};
use serde::Deserialize;

use crate::template::Template;

/// The settings of one operation: `odata.NAME`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Operation {
    /// The path of the OData service's root.
    pub service: String,
    commit: WriteSettings,
    compensate: Option<WriteSettings>,
}

/// The request of one phase.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WriteSettings {
    #[serde(default)]
    pub method: Method,
    pub path: Template,
    /// A JSON Pointer into the input.
    body: Option<String>,
    /// The field of the body that is set to the step's key.
    reference_field: Option<String>,
    pub if_match: Option<IfMatch>,
    pub lookup: Option<Lookup>,
}

#[derive(Clone, Copy, Default, Deserialize, PartialEq)]
#[serde(rename_all = "UPPERCASE")]
pub enum Method {
    #[default]
    Post,
    Put,
    Patch,
    Delete,
}

/// The source of the `If-Match` header.
#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum IfMatch {
    Any,
    /// A JSON Pointer to the ETag.
    Input(String),
    Output(String),
}

/// The query that resolves a write.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Lookup {
    pub path: Template,
    pub filter: Template,
    /// The write has happened when the query finds nothing, as after a `DELETE`.
    #[serde(default)]
    pub absent: bool,
}

impl Operation {
    /// Declares this operation as `name`. It supports `saga` only if it has a `compensate`.
    pub fn build_declaration(&self, name: &str) -> assent_adapter::Operation {
        let saga = self.compensate.as_ref().map(|_| Mode::Saga);
        assent_adapter::Operation::named(name)
            .modes(saga.into_iter().chain([Mode::Pivot, Mode::Deferred]))
    }

    /// Returns a message for each setting that would repeat a write, prefixed with its key.
    pub fn list_problems(&self) -> Vec<String> {
        let mut problems = Vec::new();
        let mut is_reference_sent = false;
        for phase in [Phase::Commit, Phase::Compensate] {
            let Ok(write) = self.get_write(phase) else { continue };
            is_reference_sent |= write.path.uses_reference()
                || (write.reference_field.is_some() && write.body_pointer(phase).is_some());
            let uses_reference =
                |lookup: &Lookup| lookup.path.uses_reference() || lookup.filter.uses_reference();
            if !is_reference_sent && write.lookup.as_ref().is_some_and(uses_reference) {
                problems.push(format!(
                    "{phase}.lookup: searches for {{reference}}, which no write sends; set \
                     `reference_field`"
                ));
            }
        }
        if let Some(compensate) = &self.compensate
            && (compensate.method, &compensate.path) == (self.commit.method, &self.commit.path)
            && compensate.body_pointer(Phase::Compensate) == self.commit.body_pointer(Phase::Commit)
        {
            problems.push(
                "compensate: has the same method, path and body as `commit`, so it would repeat \
                 the write; change one of them"
                    .to_owned(),
            );
        }
        problems
    }

    /// Returns the write for `phase`. Refuses a phase that has none.
    pub fn get_write(&self, phase: Phase) -> Result<&WriteSettings> {
        match (phase, &self.compensate) {
            (Phase::Commit, _) => Ok(&self.commit),
            (Phase::Compensate, Some(write)) => Ok(write),
            _ => Err(Error::refused(format!("this operation has no {phase}"))),
        }
    }

    /// Expands `template` with `call` and `reference`, and appends it to the service's path.
    pub fn build_path(&self, template: &Template, call: &Call, reference: &str) -> Result<String> {
        let path = template.expand(call, reference, encode::component)?;
        Ok(format!("{}/{}", self.service.trim_end_matches('/'), path.trim_start_matches('/')))
    }
}

impl WriteSettings {
    /// The JSON Pointer of the body in the input, or `None` if the request has no body.
    fn body_pointer(&self, phase: Phase) -> Option<&str> {
        match (&self.body, phase, self.method) {
            (Some(pointer), ..) => Some(pointer),
            (None, Phase::Compensate, _) | (None, _, Method::Delete) => None,
            (None, ..) => Some(""),
        }
    }

    /// Whether `entity` has a `reference_field` whose value is not `reference`.
    pub fn has_other_reference(&self, entity: &Json, reference: &str) -> bool {
        let field = self.reference_field.as_ref();
        let value = field.and_then(|field| entity.pointer(&format!("/{field}"))?.scalar_text());
        value.is_some_and(|value| value != reference)
    }

    /// Builds the body from the input of `call`, with `reference` in `reference_field`.
    /// Returns `None` if the request has no body.
    pub fn build_body(&self, call: &Call, reference: &str) -> Result<Option<Json>> {
        let Some(pointer) = self.body_pointer(call.phase) else { return Ok(None) };
        let missing =
            || Error::refused(format!("bad input: the input has no object at \"{pointer}\""));
        let body = call.input.pointer(pointer).ok_or_else(missing)?;
        let Some(field) = &self.reference_field else { return Ok(Some(body)) };
        let mut fields: BTreeMap<String, Json> = body.parse().map_err(|_| missing())?;
        if fields.insert(field.clone(), Json::string(reference)).is_some() {
            return Err(Error::refused(format!("bad input: {field} is set by the adapter")));
        }
        Json::of(&fields).map(Some)
    }
}

impl Method {
    pub fn name(self) -> &'static str {
        match self {
            Self::Post => "POST",
            Self::Put => "PUT",
            Self::Patch => "PATCH",
            Self::Delete => "DELETE",
        }
    }
}

impl IfMatch {
    /// Returns the `If-Match` value for `call`. Refuses a missing or invalid ETag.
    pub fn get_etag(&self, call: &Call) -> Result<String> {
        let (source, pointer) = match self {
            Self::Any => return Ok("*".to_owned()),
            Self::Input(pointer) => (Some(&call.input), pointer),
            Self::Output(pointer) => (call.output.as_ref(), pointer),
        };
        let etag = source.and_then(|json| json.pointer(pointer)?.scalar_text());
        etag.filter(|etag| assent_adapter::http::header_problem("if-match", etag).is_none())
            .ok_or_else(|| Error::refused(format!("there is no ETag at \"{pointer}\"")))
    }
}
