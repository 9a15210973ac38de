//! Collects the problems of this node, the other nodes and the store into one health report.

mod monitor;
mod report;

pub use self::{monitor::HealthMonitor, report::Health};
