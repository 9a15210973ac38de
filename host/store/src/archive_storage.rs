//! Where archives are kept: a directory or an S3 bucket.

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, ensure};
use object_store::{
    ClientConfigKey, ObjectStore, RetryConfig,
    aws::{AmazonS3Builder, AmazonS3ConfigKey as Key},
    local::LocalFileSystem,
    prefix::PrefixStore,
};

use crate::data_dir;

/// The parsed value of `retention.archive`.
#[derive(Clone, Debug, PartialEq, serde::Deserialize)]
#[serde(try_from = "String")]
pub enum ArchiveLocation {
    Directory(PathBuf),
    S3 { bucket: String, prefix: String },
}

/// The object store that holds the archives.
#[derive(Clone)]
pub struct Archive(pub(crate) Arc<dyn ObjectStore>);

impl TryFrom<String> for ArchiveLocation {
    type Error = &'static str;

    /// Parses a directory path or `s3://BUCKET/PREFIX`. Rejects a URL that contains a login.
    fn try_from(text: String) -> Result<Self, Self::Error> {
        match text.split_once("://") {
            None if !text.is_empty() => Ok(Self::Directory(text.into())),
            Some(("s3", rest)) if !rest.is_empty() && !rest.starts_with('/') => {
                // Errors of the S3 client quote the bucket and the prefix.
                if rest.split_once('@').is_some_and(|(login, _)| login.contains(':')) {
                    return Err("give the S3 login in the `AWS_` variables, and not in the URL");
                }
                let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
                Ok(Self::S3 { bucket: bucket.into(), prefix: prefix.into() })
            }
            _ => Err("write the path of a directory, or s3://BUCKET/PREFIX"),
        }
    }
}

impl Archive {
    /// Opens `location`, creating it if it is a directory. S3 takes its endpoint and credentials
    /// from the usual `AWS_` variables.
    pub fn open(location: &ArchiveLocation) -> anyhow::Result<Self> {
        Ok(Self(match location {
            ArchiveLocation::Directory(path) => {
                data_dir::create_private_directory(path).context("check `retention.archive`")?;
                Arc::new(LocalFileSystem::new_with_prefix(path)?.with_fsync(true))
            }
            ArchiveLocation::S3 { bucket, prefix } => {
                // A caller may be waiting, and archiving is tried again anyway.
                let retry_timeout = Duration::from_secs(5);
                let retry = RetryConfig { max_retries: 2, retry_timeout, ..RetryConfig::default() };
                let s3 = AmazonS3Builder::from_env().with_bucket_name(bucket).with_retry(retry);
                // Otherwise the library fails only at the first upload, and gives no reason.
                let endpoint =
                    s3.get_config_value(&Key::S3Endpoint).or(s3.get_config_value(&Key::Endpoint));
                let allow_http = s3.get_config_value(&Key::Client(ClientConfigKey::AllowHttp));
                ensure!(
                    !endpoint.is_some_and(|url| url.starts_with("http://"))
                        || allow_http.is_some_and(|value| value != "false"),
                    "the S3 endpoint has no TLS; use https://, or set AWS_ALLOW_HTTP=true"
                );
                Arc::new(PrefixStore::new(s3.build()?, prefix.as_str()))
            }
        }))
    }
}
