//! The config file, parsed into checked values. Every error names its line, and quotes no value.
//!
//! Start at [`Config::load`]. `schema` declares the keys, and [`Document`] turns a key's path into
//! an error with a location.

mod callers;
mod config;
mod document;
mod error;
mod flows;
mod load;
mod reader;
mod redact;
mod references;
mod schema;
mod tree;

pub use self::{
    callers::ADMIN,
    config::Config,
    document::Document,
    error::ConfigError,
    schema::{
        Breaker, Caller, CallerGrants, Jobs, Limits, Participant, Rates, Retention, Server,
        TableName, Traces,
    },
};
