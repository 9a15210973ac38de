//! The `[callers.NAME]` tables.

use std::collections::BTreeMap;

use assent_common::secret::SecretSource;

use crate::{Caller, CallerGrants, ConfigError, reader::ValueReader};

/// The name of the caller that `ASSENT_TOKEN` authenticates.
pub const ADMIN: &str = "admin";

/// Deserializes each caller in `reader`, by name. `has_jwt_table` is whether the config has a
/// `[jwt]` table, which a caller's `subject` requires.
pub(crate) fn read_callers(
    reader: &ValueReader,
    has_jwt_table: bool,
) -> Result<BTreeMap<String, Caller>, ConfigError> {
    let document = reader.document;
    let mut callers = BTreeMap::new();
    for name in reader.list_keys(&["callers"]) {
        if name == ADMIN {
            let problem = "this name belongs to ASSENT_TOKEN; choose another";
            return Err(document.create_error(&["callers", &name], problem));
        }
        let grants: CallerGrants = reader.deserialize_without(&["callers", &name], "token")?;
        let mut token: Option<SecretSource> = None;
        if reader.list_keys(&["callers", &name]).contains(&"token".into()) {
            token
                .insert(reader.deserialize(&["callers", &name, "token"])?)
                .resolve_path(document.directory());
        }
        let problem = match (&token, &grants.subject) {
            (None, None) => Some("give the caller a `token`, or the `subject` of its JWTs"),
            (_, Some(_)) if !has_jwt_table => Some("`subject` needs a [jwt] table"),
            _ => None,
        };
        if let Some(problem) = problem {
            return Err(document.create_error(&["callers", &name], problem));
        }
        callers.insert(name, Caller { token, grants });
    }
    Ok(callers)
}
