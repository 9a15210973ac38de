//! The settings that every BPM adapter has: `url` and `user_in_input`.

use assent_adapter::{Description, Error, Result, http};

/// Adds the setting `url` to `description`: as a required grant, or as a problem if it is invalid.
pub fn describe_base_url(description: Description, url: &str) -> Description {
    match http::url_problem(url) {
        Some(problem) => description.problem(format!("url: {problem}")),
        None if url.contains('?') => description.problem("url: must not hold a query"),
        None => description.needs_url(url),
    }
}

/// Returns `input_user`, or else the user that `parse_user` reads from the transaction's `context`.
/// Refuses `input_user` unless `user_in_input` is set: a caller needs a grant to set the context,
/// but none for the input.
pub fn select_acting_user<User>(
    input_user: Option<User>,
    user_in_input: bool,
    context: Option<&str>,
    parse_user: fn(&str) -> Option<User>,
) -> Result<User> {
    match (input_user, context) {
        (Some(user), _) if user_in_input => Ok(user),
        (Some(_), _) => Err("the input may name a `user` only with `user_in_input = true`"),
        (None, Some(context)) => parse_user(context).ok_or("the context is not a user's id"),
        (None, None) => Err("there is no acting user; set the transaction's `context`"),
    }
    .map_err(Error::refused)
}
