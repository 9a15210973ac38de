//! Flows: named transaction templates from the config, which a request instantiates with its input.

use crate::{CommitBy, Request, Step, ValidationError, json};

/// A configured list of steps, with the locks and settings of each transaction that runs it.
#[derive(Clone, Debug, PartialEq, serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Flow {
    pub description: Option<String>,
    pub commit: Option<CommitBy>,
    pub timeout_seconds: Option<u32>,
    #[serde(default)]
    pub locks: Vec<LockKey>,
    #[serde(skip)]
    pub steps: Vec<Step>,
}

/// A lock key template, in which each `{/pointer}` stands for that value of the flow's input.
#[derive(Clone, Debug, PartialEq, serde::Deserialize)]
#[serde(try_from = "String")]
pub struct LockKey {
    pub text: String,
    /// Each pointer, with the text that follows it.
    parts: Vec<(String, String)>,
}

impl TryFrom<String> for LockKey {
    type Error = String;

    /// Parses a template with `{POINTER}` placeholders. Fails on an unclosed or invalid pointer.
    fn try_from(text: String) -> Result<Self, String> {
        let part = |part: &str| {
            let (pointer, suffix) = part.split_once('}').ok_or("a `{` is never closed")?;
            json::parse_pointer(pointer)
                .map_err(|problem| format!("{problem}, as in \"claim:{{/claim}}\""))?;
            Ok((pointer.into(), suffix.into()))
        };
        Ok(Self { parts: text.split('{').skip(1).map(part).collect::<Result<_, String>>()?, text })
    }
}

impl LockKey {
    /// Returns the lock key, with values from `input` substituted into the template.
    /// Fails unless each is a string or number.
    fn render(&self, input: &mut json::Tree) -> Result<String, ValidationError> {
        let mut key = self.text.split('{').next().unwrap_or_default().to_owned();
        for (pointer, suffix) in &self.parts {
            let value = json::parse_pointer(pointer).ok().and_then(|path| input.get(&path));
            let value = value.and_then(|text| match text.as_bytes()[0] {
                b'-' | b'0'..=b'9' => Some(text.into()),
                _ => serde_json::from_str::<String>(text).ok(),
            });
            key += &value.ok_or_else(|| {
                let problem = format!("the flow locks by {pointer}; give a string or number there");
                ValidationError::new("input", problem)
            })?;
            key += suffix;
        }
        Ok(key)
    }
}

impl Flow {
    /// Sets the steps, locks, commit mode and timeout of `request` from this flow. Fails if the
    /// request's input lacks a value that a lock key needs.
    pub fn expand_request(&self, request: &mut Request) -> Result<(), ValidationError> {
        let input = &mut request.input.get_or_insert_default().to_tree();
        request.locks = self.locks.iter().map(|key| key.render(input)).collect::<Result<_, _>>()?;
        request.steps = self.steps.clone();
        request.commit = if request.from_job { Some(CommitBy::Auto) } else { self.commit };
        request.timeout_seconds = self.timeout_seconds;
        Ok(())
    }
}
