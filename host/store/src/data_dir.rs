//! The data directory: one process at a time, and files that only the owner can read.

use std::{
    fs::{DirBuilder, File, TryLockError},
    io::{ErrorKind, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use assent_common::text::strip_bom;

/// The path of a data directory. The associated constants name its entries.
#[derive(Clone, Debug)]
pub struct DataDir(PathBuf);

impl DataDir {
    pub const STORE: &str = "assent.db";
    pub const ARCHIVE: &str = "archive";
    pub const KEY: &str = "key";
    pub const TOKEN: &str = "token";
    pub const HIGH_WATER_MARK: &str = "high-water-mark";
    /// Where the running server listens, for the CLI.
    pub const ADDRESS: &str = "address";

    /// Wraps `path` without accessing it.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self(path.into())
    }

    /// The path of the entry `name`.
    pub fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    /// Creates the directory if needed, and locks it until the returned file is dropped.
    pub fn lock(&self) -> Result<File> {
        create_private_directory(&self.0).context("choose another directory with --data")?;
        lock_file(&self.path("lock"), &self.0)
    }

    /// The trimmed text of the file `name`. `None` if it does not exist.
    pub fn read_file(&self, name: &str) -> Result<Option<String>> {
        let path = self.path(name);
        match std::fs::read_to_string(&path) {
            Ok(text) => Ok(Some(strip_bom(&text).trim().into())),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error).with_context(|| format!("cannot read {}", path.display())),
        }
    }

    /// Atomically replaces the file `name` with `text`, and flushes it: it may hold a new data key.
    pub fn write_file(&self, name: &str, text: &str) -> Result<()> {
        let path = self.path(name);
        let write = || {
            let mut file = tempfile::NamedTempFile::new_in(&self.0)?;
            writeln!(file, "{text}")?;
            file.as_file().sync_all()?;
            file.persist(&path)?;
            sync_parent_directory(&path)
        };
        write().with_context(|| format!("cannot write {}", path.display()))
    }
}

/// Creates `path` and its missing parents with mode 0700, and flushes its parent directory.
pub(crate) fn create_private_directory(path: &Path) -> Result<()> {
    (DirBuilder::new().recursive(true).mode(0o700).create(path))
        .with_context(|| format!("cannot create {}", path.display()))?;
    sync_parent_directory(path)
}

/// Opens `path` for appending, creating it with mode 0600 if needed.
pub(crate) fn open_private_file(path: &Path) -> Result<File> {
    (File::options().create(true).append(true).mode(0o600).open(path))
        .with_context(|| format!("cannot open {} for writing", path.display()))
}

/// Locks the file `path` exclusively. If it is locked already, the error names `guarded_path`.
pub(crate) fn lock_file(path: &Path, guarded_path: &Path) -> Result<File> {
    let file = open_private_file(path)?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => bail!(
            "another Assent process is using {}; stop it, or give this one its own --data",
            guarded_path.display()
        ),
        Err(error) => Err(error).with_context(|| format!("cannot lock {}", path.display())),
    }
}

/// Flushes the directory that contains `path`, so that its entry survives a power cut.
pub(crate) fn sync_parent_directory(path: &Path) -> Result<()> {
    let path = path.canonicalize()?;
    Ok(File::open(path.parent().unwrap_or(&path))?.sync_all()?)
}
