//! The host-side state of one instance, and the linking of its imports.

use std::sync::Arc;

use assent_capabilities::Grants;
use wasmtime::{
    Engine, Store,
    component::{HasSelf, Linker, ResourceTable},
};
use wasmtime_wasi::{WasiCtx, WasiCtxView, WasiView};
use wasmtime_wasi_http::{
    WasiHttpCtx, WasiHttpCtxView, WasiHttpView,
    p2::types::{HostOutgoingRequest, HostOutgoingResponse},
};

use crate::{
    background, bindings,
    cache::{CacheCapability, TokenCache},
    http::OutboundHttp,
    memory::MemoryLimiter,
    sql::SqlSession,
    system::{CallLog, MAX_RANDOM_BYTES},
};

/// The limit on an instance's WASI resources, such as streams, which occupy host memory.
const MAX_RESOURCES: usize = 512;
const MAX_HEADER_BYTES: usize = 32 << 10;
/// The bytes that one call to or from the guest may copy into the host.
const MAX_COPIED_BYTES: usize = 32 << 20;

/// The data of an instance's wasmtime `Store`: the state of each capability.
pub(crate) struct Guest {
    pub outbound: OutboundHttp,
    cache: CacheCapability,
    pub sql: SqlSession,
    pub memory_limiter: MemoryLimiter,
    wasi: WasiCtx,
    wasi_http: WasiHttpCtx,
    resources: ResourceTable,
}

impl Guest {
    /// Builds a linker with WASI and every `assent:adapter` import.
    pub fn build_linker(engine: &Engine) -> wasmtime::Result<Linker<Self>> {
        let mut linker = Linker::<Self>::new(engine);
        wasmtime_wasi::p2::add_to_linker_async(&mut linker)?;
        wasmtime_wasi_http::p2::add_only_http_to_linker_async(&mut linker)?;
        bindings::types::add_to_linker::<_, HasSelf<_>>(&mut linker, |guest| guest)?;
        bindings::http::add_to_linker::<_, HasSelf<_>>(&mut linker, |guest| {
            &mut guest.outbound.sender
        })?;
        bindings::secrets::add_to_linker::<_, HasSelf<_>>(&mut linker, |guest| {
            &mut guest.outbound.sender.grants
        })?;
        bindings::system::add_to_linker::<_, HasSelf<_>>(&mut linker, |guest| {
            &mut guest.outbound.log
        })?;
        bindings::cache::add_to_linker::<_, HasSelf<_>>(&mut linker, |guest| &mut guest.cache)?;
        bindings::sql::add_to_linker::<_, HasSelf<_>>(&mut linker, |guest| &mut guest.sql)?;
        Ok(linker)
    }

    /// Creates the store for a new instance of a component of `component_bytes`. The guest can send
    /// nothing until its `outbound` is opened for a call.
    pub fn create_store(
        engine: &Engine,
        component_bytes: usize,
        grants: Arc<Grants>,
        tokens: Arc<TokenCache>,
    ) -> Store<Self> {
        let log = CallLog::default();
        let mut wasi = WasiCtx::builder();
        wasi.stdout(log.clone()).stderr(log.clone()).max_random_size(MAX_RANDOM_BYTES.into());
        wasi.allow_tcp(false).allow_udp(false).allow_ip_name_lookup(false);
        let mut resources = ResourceTable::new();
        resources.set_max_capacity(MAX_RESOURCES);
        let mut wasi_http = WasiHttpCtx::new();
        wasi_http.set_field_size_limit(MAX_HEADER_BYTES);
        let guest = Self {
            memory_limiter: MemoryLimiter::new(grants.memory.clone(), component_bytes),
            cache: CacheCapability { grants: grants.clone(), tokens },
            sql: SqlSession::new_closed(grants.clone()),
            outbound: OutboundHttp::new_closed(grants, log),
            wasi: wasi.build(),
            wasi_http,
            resources,
        };
        let mut store = Store::new(engine, guest);
        store.limiter(|guest| &mut guest.memory_limiter);
        store.epoch_deadline_callback(|_| Ok(background::handle_epoch_interrupt()));
        store.set_epoch_deadline(1);
        store.set_hostcall_fuel(MAX_COPIED_BYTES);
        store
    }

    /// Whether the instance can run another call: it has no pending HTTP and has grown little.
    pub fn is_reusable(&mut self) -> bool {
        let has_unsent = self.resources.iter_mut().any(|(_, resource)| {
            resource.entry().is::<HostOutgoingRequest>()
                || resource.entry().is::<HostOutgoingResponse>()
        });
        !has_unsent && self.outbound.requests_in_flight() == 0 && self.memory_limiter.is_reusable()
    }
}

impl bindings::types::Host for Guest {}

impl WasiView for Guest {
    /// Gives the WASI implementation this instance's context and resource table.
    fn ctx(&mut self) -> WasiCtxView<'_> {
        WasiCtxView { ctx: &mut self.wasi, table: &mut self.resources }
    }
}

impl WasiHttpView for Guest {
    /// Gives `wasi:http` this instance's state, with hooks that route requests through `outbound`.
    fn http(&mut self) -> WasiHttpCtxView<'_> {
        WasiHttpCtxView {
            hooks: &mut self.outbound,
            table: &mut self.resources,
            ctx: &mut self.wasi_http,
        }
    }
}
