//! The admin token, from `ASSENT_TOKEN` or the data directory.

use anyhow::{Context, Result, ensure};
use assent_access::MIN_TOKEN_LENGTH;
use assent_common::complete_file;
use assent_store::DataDir;

/// Fails if `token` is too short or not printable ASCII. The error names its `source`.
pub fn check_admin_token(token: &str, source: &str) -> Result<()> {
    ensure!(
        token.len() >= MIN_TOKEN_LENGTH && token.bytes().all(|byte| byte.is_ascii_graphic()),
        "{source} must have {MIN_TOKEN_LENGTH} or more printable ASCII characters and no spaces; \
         generate one with `openssl rand -hex 24`"
    );
    Ok(())
}

/// Reads the admin token from `data`, or generates and saves one if there is none.
pub fn load_or_create_token(data: &DataDir) -> Result<String> {
    let path = data.path(DataDir::TOKEN);
    if let Some((_, error)) = complete_file::wait_until_complete(&[&path]) {
        return Err(error).with_context(|| format!("cannot read {}", path.display()));
    }
    if let Some(token) = data.read_file(DataDir::TOKEN)?.filter(|token| !token.is_empty()) {
        check_admin_token(&token, &format!("the token in {}", path.display()))?;
        return Ok(token);
    }
    let token = hex::encode(rand::random::<[u8; 24]>());
    data.write_file(DataDir::TOKEN, &token)?;
    tracing::info!(file = %path.display(), "generated an admin token");
    Ok(token)
}
