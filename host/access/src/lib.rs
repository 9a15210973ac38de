//! Access control: roles, JWT verification, rate limits and login throttling.
//!
//! Start at [`Operation`], which lists every API method with the minimum [`Role`] that may call it.

mod jwt;
mod operation;
mod rate;
mod role;
mod throttle;

pub use self::{
    jwt::{AuthenticationError, JwtSettings, JwtVerifier},
    operation::Operation,
    rate::{RateLimit, RateLimiter, RateLimits},
    role::Role,
    throttle::{ConnectionLogins, LoginThrottle},
};

/// The minimum length in bytes of the admin token and of callers' tokens.
pub const MIN_TOKEN_LENGTH: usize = 16;
