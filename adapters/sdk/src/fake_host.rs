//! The in-memory host of native builds, which `testing::Harness` scripts and inspects.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};

use crate::bindings::assent::adapter::http::{Failure, Request, Response};

/// The fake clock's initial time, in milliseconds since 1970: 2024-03-01 00:00:00 UTC.
pub const START: u64 = 1_709_251_200_000;

/// The state of the fake host.
#[derive(Default)]
pub struct FakeHost {
    pub replies: VecDeque<Result<Response, Failure>>,
    pub requests: Vec<Request>,
    pub secrets: BTreeMap<String, String>,
    /// Each value with the `elapsed_ms` at which it expires.
    pub cache: BTreeMap<String, (String, u64)>,
    pub log: Vec<String>,
    pub elapsed_ms: u64,
}

thread_local! {
    pub static HOST: RefCell<FakeHost> = RefCell::default();
}

/// Fakes of the generated host imports, with the same names and signatures.
pub mod imports {
    pub mod http {
        use crate::fake_host::{Failure, HOST, Request, Response};

        pub fn send(request: &Request) -> Result<Response, Failure> {
            let reply = HOST.with_borrow_mut(|host| {
                host.requests.push(request.clone());
                host.replies.pop_front()
            });
            reply.unwrap_or_else(|| panic!("no reply for {} {}", request.method, request.url))
        }
    }

    pub mod secrets {
        use crate::fake_host::HOST;

        pub fn get(name: &str) -> Result<String, String> {
            let value = HOST.with_borrow(|host| host.secrets.get(name).cloned());
            value.ok_or_else(|| format!("secret {name:?} is not granted"))
        }
    }

    pub mod cache {
        use crate::fake_host::HOST;

        pub fn get(key: &str) -> Option<String> {
            HOST.with_borrow(|host| {
                let (value, expiry) = host.cache.get(key)?;
                (host.elapsed_ms < *expiry).then(|| value.clone())
            })
        }

        pub fn set(key: &str, value: &str, ttl_ms: u64) {
            HOST.with_borrow_mut(|host| {
                let expiry = host.elapsed_ms.saturating_add(ttl_ms);
                host.cache.insert(key.to_owned(), (value.to_owned(), expiry));
            });
        }

        pub fn delete(key: &str) {
            HOST.with_borrow_mut(|host| host.cache.remove(key));
        }
    }

    pub mod system {
        use std::hash::{BuildHasher, RandomState};

        use crate::fake_host::{HOST, START};

        pub fn now() -> u64 {
            START + HOST.with_borrow(|host| host.elapsed_ms)
        }

        pub fn random(length: u32) -> Vec<u8> {
            let state = RandomState::new();
            (0..length).map(|index| state.hash_one(index).to_le_bytes()[0]).collect()
        }

        pub fn log(line: &str) {
            HOST.with_borrow_mut(|host| host.log.push(line.to_owned()));
        }
    }
}
