//! The state that all connections share: the request pipeline, and the methods behind it.

use std::sync::{Arc, OnceLock};

use assent_engine::{Engine, Reloader};
use assent_store::Store;

use crate::{
    certificate::Certificate,
    methods::{
        AuditMethods, ClusterMethods, DeadLetterMethods, HealthMethods, KeyMethods,
        RecoveryMethods, RepairMethods, TransactionMethods, WatchMethods,
    },
    pipeline::{Authenticator, RequestPipeline},
};

/// The state behind both APIs. Pass it to [`serve`](crate::serve).
pub struct Service {
    pub(crate) engine: Arc<Engine>,
    pub(crate) certificate: Option<Certificate>,
    pub(crate) pipeline: RequestPipeline,
    /// Set once all routes have been added.
    pub(crate) openapi_document: OnceLock<serde_json::Value>,
    pub(crate) transactions: TransactionMethods,
    pub(crate) watches: WatchMethods,
    pub(crate) health: HealthMethods,
    pub(crate) cluster: ClusterMethods,
    pub(crate) repairs: RepairMethods,
    pub(crate) recovery: RecoveryMethods,
    pub(crate) dead_letters: DeadLetterMethods,
    pub(crate) keys: KeyMethods,
    pub(crate) audit: AuditMethods,
}

impl Service {
    /// Creates the APIs of `engine`, which runs on `store`. `reloader` serves the `Reload` method,
    /// and `admin_token` authenticates the admin. Without `certificate`, there is no TLS.
    pub fn new(
        engine: Arc<Engine>,
        store: Arc<Store>,
        reloader: Arc<Reloader>,
        admin_token: String,
        certificate: Option<Certificate>,
    ) -> Self {
        let authenticator =
            Arc::new(Authenticator::new(engine.clone(), store.clone(), admin_token));
        Self {
            pipeline: RequestPipeline::new(engine.clone(), &store, authenticator.clone()),
            openapi_document: OnceLock::new(),
            transactions: TransactionMethods { engine: engine.clone() },
            watches: WatchMethods::new(engine.clone(), authenticator),
            health: HealthMethods {
                engine: engine.clone(),
                store: store.clone(),
                has_certificate: certificate.is_some(),
            },
            cluster: ClusterMethods { engine: engine.clone(), store: store.clone(), reloader },
            repairs: RepairMethods { repairs: engine.repairs().clone() },
            recovery: RecoveryMethods { engine: engine.clone(), store: store.clone() },
            dead_letters: DeadLetterMethods { engine: engine.clone(), store: store.clone() },
            keys: KeyMethods { engine: engine.clone(), store: store.clone() },
            audit: AuditMethods { store },
            engine,
            certificate,
        }
    }
}
