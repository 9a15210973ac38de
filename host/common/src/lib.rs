//! Small utilities that several crates share: time, resource budgets, secrets, TLS and files.

pub mod budgets;
pub mod clock;
pub mod complete_file;
pub mod config_duration;
pub mod fair_pool;
pub mod health_indicator;
pub mod lease;
pub mod safe_url;
pub mod secret;
pub mod supervisor;
pub mod task;
pub mod text;
pub mod tls;
