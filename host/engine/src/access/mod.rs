//! Authenticates callers, and checks what each may use and view.

mod caller;
mod identity;

pub(crate) use self::identity::check_admin_token_not_reused;
pub use self::{caller::Caller, identity::Identities};
