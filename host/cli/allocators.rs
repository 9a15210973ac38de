//! Makes the allocators fit `ulimit -v` and `ulimit -d`, which count reserved address space.

use std::{os::unix::process::CommandExt, process::Command};

use anyhow::{Context, Result, ensure};
use assent_common::budgets::BUDGETS;

/// The lowest address-space limit under which the server starts.
const MIN_MAPPED_BYTES: usize = 176 << 20;
/// By default glibc reserves 64 MiB for each thread, and mimalloc 1 GiB at a time.
const SETTINGS: [(&str, &str); 2] =
    [("MALLOC_ARENA_MAX", "1"), ("MIMALLOC_ARENA_RESERVE", "32MiB")];

/// If `ulimit -v` or `ulimit -d` is set, re-executes the program with [`SETTINGS`], which the
/// allocators read only at startup. Fails if the limit is too low for a server.
pub fn fit_allocators_to_limit() -> Result<()> {
    let Some(limit) = BUDGETS.limits.mapped_memory else { return Ok(()) };
    ensure!(
        limit >= MIN_MAPPED_BYTES,
        "`ulimit -v` or `ulimit -d` is too low to serve; raise it to 262144 (256 MiB) or more"
    );
    let missing =
        Vec::from_iter(SETTINGS.into_iter().filter(|(name, _)| std::env::var_os(name).is_none()));
    if missing.is_empty() {
        return Ok(());
    }
    let mut command = Command::new(std::env::current_exe()?);
    Err(command.args(std::env::args_os().skip(1)).envs(missing).exec())
        .context("cannot execute the server again with its allocator settings")
}
