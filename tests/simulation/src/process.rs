//! A simulated process, which can crash, freeze or be partitioned from the database.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use assent_store::{Address, Store};
use base64::{Engine as _, prelude::BASE64_STANDARD};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use crate::{
    database::{Delivery, Endpoint, Network, Response},
    environment::Environment,
    rng::{random_bool, random_millis, random_number},
};

/// The fault state of one simulated process, which is also its network to the database.
pub struct Process {
    pub environment: Arc<Environment>,
    /// Whether statements are exempt from random faults, as they are for setup and the audit.
    is_fault_free: bool,
    pub is_dead: AtomicBool,
    pub frozen_until: Mutex<Instant>,
    pub partitioned_until: Mutex<Instant>,
}

impl Process {
    /// Creates a running process in `environment`, whose statements have random faults.
    pub fn new(environment: &Arc<Environment>) -> Arc<Self> {
        Self::create(environment, false)
    }

    /// Creates a process in `environment` without network faults, for setup and the audit.
    pub fn new_fault_free(environment: &Arc<Environment>) -> Arc<Self> {
        Self::create(environment, true)
    }

    fn create(environment: &Arc<Environment>, is_fault_free: bool) -> Arc<Self> {
        let started_at = environment.schedule.started_at;
        Arc::new(Self {
            environment: environment.clone(),
            is_fault_free,
            is_dead: false.into(),
            frozen_until: started_at.into(),
            partitioned_until: started_at.into(),
        })
    }

    /// Opens the simulated store through this process, with the first `key_count` data keys.
    pub async fn open_store(self: &Arc<Self>, key_count: u8) -> anyhow::Result<Store> {
        let keys: Vec<_> = (0..key_count).map(|key| BASE64_STANDARD.encode([key; 32])).collect();
        let endpoint = Endpoint { server: self.environment.server.clone(), network: self.clone() };
        Store::open(&Address::Custom(Arc::new(endpoint)), |_| keys.join(",").parse()).await
    }
}

impl Network for Process {
    /// Chooses at random whether a store request and its response are delayed or lost.
    /// During a partition, every request is lost.
    fn plan_delivery(&self) -> Delivery {
        let schedule = &self.environment.schedule;
        let short_delay = || random_millis(0..3);
        let long_delay = || random_millis(10..4000);
        let choose_lost_response =
            || if random_bool(0.8) { Response::Reset } else { Response::Dropped };
        let (request_delay, response) = if Instant::now() < *self.partitioned_until.lock() {
            (None, choose_lost_response())
        } else if self.is_fault_free || !schedule.should_inject_fault(schedule.store_fault_rate) {
            (Some(short_delay()), Response::Answered(Duration::ZERO))
        } else {
            match random_number(0..6) {
                0 => (None, choose_lost_response()),
                1 | 2 => (Some(short_delay()), choose_lost_response()),
                3 => (Some(long_delay()), choose_lost_response()),
                4 => (Some(long_delay()), Response::Answered(short_delay())),
                _ => (Some(short_delay()), Response::Answered(long_delay())),
            }
        };
        Delivery { request_delay, response }
    }

    /// Waits while the process is frozen, and never returns if it is dead.
    fn wait_until_running(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {
            let get_resume_time =
                || Some(*self.frozen_until.lock()).filter(|resume_at| *resume_at > Instant::now());
            while let Some(resume_at) = get_resume_time() {
                sleep_until(resume_at).await;
            }
            if self.is_dead.load(Relaxed) {
                std::future::pending().await
            }
        })
    }
}
