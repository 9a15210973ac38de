//! The components that are measured, other than the built-in ones.

use anyhow::Result;

use crate::options::Options;

/// The path of the fixture adapter that misbehaves as each call requests.
pub const FAULTY_ADAPTER_PATH: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/adapters/fixtures/faulty.wasm");
const HTTP_ADAPTER_PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/adapters/shipped/http.wasm");

/// Returns `builtin:http` with a custom section named `number`, which changes only its digest.
pub fn build_distinct_http_adapter(number: u32) -> Result<Vec<u8>> {
    let name = number.to_string();
    let length = name.len() as u8;
    Ok([&std::fs::read(HTTP_ADAPTER_PATH)?[..], &[0, length + 1, length], name.as_bytes()].concat())
}

/// Lists each language and the path of its template adapter. Empty without `--foreign`.
pub fn list_foreign_adapters(options: &Options) -> impl Iterator<Item = (&'static str, String)> {
    // A server would resolve a relative path against its own working directory.
    let directory = options.foreign.iter().flat_map(std::path::absolute);
    directory.flat_map(|directory| {
        let path = |language| directory.join(format!("{language}.wasm")).display().to_string();
        ["rust", "c", "go", "python", "js"].map(|language| (language, path(language)))
    })
}
