//! Parsers for arguments that several subcommands take.

use std::io::Read;

use anyhow::{Context, Result};
use assent_common::text::strip_bom;
use assent_protocol::{TransactionId, limits};
use serde::de::IgnoredAny;

/// Returns the JSON text of `argument`: the argument itself if it looks like JSON, standard input
/// for `-`, and otherwise the file that it names. The text is not validated.
pub fn read_json(argument: &str) -> Result<String> {
    let source: Box<dyn Read> = match argument {
        "-" => Box::new(std::io::stdin()),
        text if text.trim_start().starts_with(['{', '[', '"']) => return Ok(text.into()),
        scalar if serde_json::from_str::<IgnoredAny>(scalar).is_ok() => return Ok(scalar.into()),
        path => Box::new(std::fs::File::open(path).with_context(|| format!("cannot read {path}"))?),
    };
    let mut bytes = Vec::new();
    source.take(limits::MAX_REQUEST_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    anyhow::ensure!(
        bytes.len() <= limits::MAX_REQUEST_BYTES,
        "{argument} is over the limit of 8 MiB"
    );
    let text = String::from_utf8(bytes).ok();
    let text =
        text.with_context(|| format!("{argument} is not UTF-8; save it in that encoding"))?;
    Ok(strip_bom(&text).into())
}

/// Parses `text` as a transaction id, with an error message that clap can print.
pub fn parse_transaction_id(text: &str) -> Result<TransactionId, String> {
    TransactionId::parse(text, "id").map_err(|invalid| invalid.problem)
}
