//! The capabilities that need no grant: the clock, random bytes and a log.

use std::{
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use assent_protocol::ErrorCode;
use bytes::Bytes;
use parking_lot::Mutex;
use wasmtime_wasi::{
    cli::{IsTerminal, StdoutStream},
    p2::{OutputStream, Pollable, StreamError, StreamResult},
};

use crate::{bindings::system::Host, trap::build_trap};

/// The most random bytes that a guest may request at once.
pub(crate) const MAX_RANDOM_BYTES: u32 = 64 << 10;
/// How much of one call's log is stored.
const MAX_RETAINED_LOG_BYTES: usize = 4 << 10;
/// A guest that logs more in one call is trapped.
const MAX_LOG_BYTES: usize = 1 << 20;

impl Host for CallLog {
    /// Returns the wall-clock time in milliseconds since the Unix epoch.
    fn now(&mut self) -> wasmtime::Result<u64> {
        Ok(jiff::Timestamp::now().as_millisecond().try_into()?)
    }

    /// Returns `length` random bytes. Traps if `length` exceeds `MAX_RANDOM_BYTES`.
    fn random(&mut self, length: u32) -> wasmtime::Result<Vec<u8>> {
        wasmtime::ensure!(
            length <= MAX_RANDOM_BYTES,
            "the adapter requested over 64 KiB of random bytes"
        );
        let mut bytes = vec![0; length as usize];
        rand::fill(&mut bytes[..]);
        Ok(bytes)
    }

    /// Appends `line` to the call's log.
    fn log(&mut self, line: String) -> wasmtime::Result<()> {
        self.append_line(&line)
    }
}

/// One call's log lines, standard output and standard error. They may quote a
/// payload, so they go to the transaction's history and never to the host's log.
#[derive(Clone, Default)]
pub(crate) struct CallLog(Arc<Mutex<LogBuffer>>);

#[derive(Default)]
struct LogBuffer {
    retained: Vec<u8>,
    total_bytes: usize,
}

impl CallLog {
    /// Appends `line` and a newline. The error, which traps the guest, means too much was logged.
    pub fn append_line(&self, line: &str) -> wasmtime::Result<()> {
        self.append(line.as_bytes())?;
        self.append(b"\n")
    }

    /// Counts `bytes`, and retains those that fit. Fails once the total exceeds `MAX_LOG_BYTES`.
    fn append(&self, bytes: &[u8]) -> wasmtime::Result<()> {
        let mut buffer = self.0.lock();
        let remaining_bytes = MAX_RETAINED_LOG_BYTES - buffer.retained.len();
        buffer.retained.extend(&bytes[..bytes.len().min(remaining_bytes)]);
        buffer.total_bytes += bytes.len();
        if buffer.total_bytes > MAX_LOG_BYTES {
            return Err(build_trap(
                ErrorCode::LogLimit,
                "the adapter logged over 1 MiB in one call".into(),
            ));
        }
        Ok(())
    }

    /// Empties the log, and returns its retained text. `None` if nothing was logged.
    pub fn take(&self) -> Option<String> {
        let LogBuffer { retained, total_bytes } = std::mem::take(&mut *self.0.lock());
        let text = String::from_utf8_lossy(&retained);
        match total_bytes {
            0 => None,
            1..=MAX_RETAINED_LOG_BYTES => Some(text.trim_end().into()),
            _ => Some(format!("{text} [cut from {total_bytes} bytes]")),
        }
    }
}

impl IsTerminal for CallLog {
    /// Returns `false`: the guest's output goes to the call's log.
    fn is_terminal(&self) -> bool {
        false
    }
}

impl StdoutStream for CallLog {
    /// Returns a WASI 0.2 output stream that appends to this log.
    fn p2_stream(&self) -> Box<dyn OutputStream> {
        Box::new(self.clone())
    }

    /// Returns an async writer that appends to this log.
    fn async_stream(&self) -> Box<dyn tokio::io::AsyncWrite + Send + Sync> {
        Box::new(self.clone())
    }
}

impl OutputStream for CallLog {
    /// Appends `bytes` to the log. A failure traps the guest.
    fn write(&mut self, bytes: Bytes) -> StreamResult<()> {
        self.append(&bytes).map_err(StreamError::Trap)
    }

    /// Does nothing, since writes are not buffered.
    fn flush(&mut self) -> StreamResult<()> {
        Ok(())
    }

    /// Always permits a write of `MAX_LOG_BYTES`.
    fn check_write(&mut self) -> StreamResult<usize> {
        Ok(MAX_LOG_BYTES)
    }
}

#[wasmtime_wasi::async_trait]
impl Pollable for CallLog {
    /// Returns immediately, since a write to the log never blocks.
    async fn ready(&mut self) {}
}

impl tokio::io::AsyncWrite for CallLog {
    /// Appends all of `bytes` to the log, without blocking.
    fn poll_write(self: Pin<&mut Self>, _: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Poll::Ready(self.append(bytes).map(|()| bytes.len()).map_err(io::Error::other))
    }

    /// Does nothing, since writes are not buffered.
    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    /// Does nothing: the log stays writable.
    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
