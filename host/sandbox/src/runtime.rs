//! The wasmtime engine, and compiling components for it.

use std::{
    collections::HashMap,
    fs::Permissions,
    os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt},
    path::Path,
    sync::{Arc, Weak},
};

use anyhow::{Context, Result, anyhow, ensure};
use assent_capabilities::{ComponentFetcher, Grants, Wasm, compute_digest};
use assent_common::budgets::BUDGETS;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use wasmtime::{
    Cache, CacheConfig, Config, Enabled, Engine, PoolingAllocationConfig, Store,
    component::{Instance, InstancePre, Linker},
};

use crate::{
    background, bindings, cache::TokenCache, guest::Guest, memory::MAX_TABLE_ELEMENTS,
    refinements::Refinements, ticker::start_ticker,
};

/// Instances alive at once. Each takes about six of Linux's default 65,530 mappings.
const MAX_INSTANCES: u32 = 4096;

/// The wasmtime engine and linker, with the caches of compiled and pulled components.
pub struct Sandbox {
    linker: Arc<Linker<Guest>>,
    pub(crate) fetcher: ComponentFetcher,
    /// By digest, for as long as some adapter uses it.
    compiled: Mutex<HashMap<String, Weak<Component>>>,
}

/// A compiled component that has been checked against the `assent:adapter` world.
pub struct Component {
    size_bytes: usize,
    pre: InstancePre<Guest>,
    exports: bindings::AdapterIndices,
    pub(crate) refinements: Refinements,
}

impl Sandbox {
    /// Creates the engine and starts its epoch thread. Compiled code is cached in `cache_dir`.
    pub fn new(cache_dir: &Path) -> Result<Self> {
        let cache_dir = std::path::absolute(cache_dir)?;
        let mut cache = CacheConfig::new();
        // Recompressing a much-used entry would take a core for many seconds.
        cache.with_optimized_compression_usage_counter_threshold(u64::MAX);
        let compiled_dir = cache_dir.join("compiled");
        cache.with_directory(&compiled_dir);
        let cache = create_private_directory(&compiled_dir).and_then(|()| Ok(Cache::new(cache)?));
        let cache = cache.with_context(|| {
            format!("cannot use {} as a cache; set ASSENT_CACHE to another", cache_dir.display())
        })?;

        let mut config = Config::new();
        config.epoch_interruption(true).cache(Some(cache));
        let engine = Engine::new(config.clone().allocation_strategy(build_pooling_config()))
            .or_else(|_| {
                // The pool maps 16 TiB, which `ulimit -v`, `-d` and strict overcommit forbid.
                config.memory_reservation(0).memory_reservation_for_growth(1 << 20);
                Engine::new(config.memory_guard_size(1 << 16).async_stack_size(1 << 20))
            })?;
        start_ticker(&engine)?;

        let linker = Guest::build_linker(&engine)?;
        Ok(Self {
            linker: Arc::new(linker),
            fetcher: ComponentFetcher::new(cache_dir),
            compiled: Mutex::default(),
        })
    }

    /// Compiles `wasm`, or returns the loaded component that has the same digest.
    pub fn compile<'a>(&'a self, wasm: &'a Wasm) -> BoxFuture<'a, Result<Arc<Component>>> {
        // Boxed, so that its code is generated in this crate and not in each caller's.
        Box::pin(async move {
            if let Some(component) = self.compiled.lock().get(&wasm.digest).and_then(Weak::upgrade)
            {
                return Ok(component);
            }
            let component = Arc::new(self.compile_uncached(wasm.clone()).await?);
            let mut compiled = self.compiled.lock();
            compiled.retain(|_, component| component.strong_count() > 0);
            compiled.insert(wasm.digest.clone(), Arc::downgrade(&component));
            Ok(component)
        })
    }

    /// Verifies the digest, compiles the bytes and checks the exports, on a low-priority thread.
    async fn compile_uncached(&self, Wasm { bytes: wasm, digest }: Wasm) -> Result<Component> {
        let linker = self.linker.clone();
        background::run_in_background(move || {
            ensure!(compute_digest(&wasm) == digest, "the component's bytes do not match the digest {digest}");
            ensure!(wasm.starts_with(b"\0asm"), "the adapter is not a WebAssembly file, or is still being written");
            ensure!(
                !wasm.starts_with(b"\0asm\x01\0\0\0"),
                "the adapter is a core module, not a component; build it for wasm32-wasip2"
            );
            let component =
                wasmtime::component::Component::new(linker.engine(), &wasm).map_err(|error| {
                    anyhow!("the component is corrupt or half written; build it again ({error:#})")
                })?;
            let find_exports = |pre| Ok((bindings::AdapterIndices::new(&pre)?, pre));
            let (exports, pre) =
                linker.instantiate_pre(&component).and_then(find_exports).map_err(|error| {
                    anyhow!("the component does not fit the `assent:adapter` world; rebuild it ({error:#})")
                })?;
            Ok(Component {
                size_bytes: wasm.len(),
                pre,
                exports,
                refinements: Refinements::from_component(&component),
            })
        })
        .await
    }
}

/// Creates `directory` so that only this user can write to it. Native code is loaded from there.
fn create_private_directory(directory: &Path) -> Result<()> {
    std::fs::DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
    let metadata = directory.metadata()?;
    let user_id = rustix::process::geteuid().as_raw();
    let owner_id = metadata.uid();
    ensure!(owner_id == user_id, "{} belongs to the user {owner_id}", directory.display());
    // Another user may have put code in a world-writable directory, so its contents are discarded.
    if metadata.mode() & 0o002 != 0 {
        std::fs::remove_dir_all(directory)?;
        return create_private_directory(directory);
    }
    Ok(std::fs::set_permissions(directory, Permissions::from_mode(0o700))?)
}

/// Configures wasmtime's pooling allocator for `MAX_INSTANCES` instances.
fn build_pooling_config() -> PoolingAllocationConfig {
    let mut pool = PoolingAllocationConfig::new();
    pool.total_component_instances(MAX_INSTANCES)
        .total_memories(MAX_INSTANCES)
        .total_stacks(MAX_INSTANCES);
    // A Python guest consists of many core modules.
    pool.total_core_instances(32 * MAX_INSTANCES).total_tables(4 * MAX_INSTANCES);
    pool.max_core_instances_per_component(256).max_memories_per_component(4);
    pool.max_tables_per_component(16).max_tables_per_module(4).table_elements(MAX_TABLE_ELEMENTS);
    // Resetting the few pages that a call dirtied is cheaper than faulting them in again.
    let resident_bytes = (BUDGETS.call_bytes / BUDGETS.call_count / 2).min(2 << 20);
    pool.linear_memory_keep_resident(resident_bytes).table_keep_resident(resident_bytes);
    pool.pagemap_scan(Enabled::Auto);
    pool
}

impl Component {
    /// Creates the store for a new instance with `grants` and the shared cache `tokens`.
    pub(crate) fn create_store(
        &self,
        grants: Arc<Grants>,
        tokens: Arc<TokenCache>,
    ) -> Store<Guest> {
        Guest::create_store(self.pre.engine(), self.size_bytes, grants, tokens)
    }

    /// Returns the instance, and its exports of the `adapter` world.
    pub(crate) async fn instantiate(
        &self,
        store: &mut Store<Guest>,
    ) -> wasmtime::Result<(Instance, bindings::Adapter)> {
        let instance = self.pre.instantiate_async(&mut *store).await?;
        Ok((instance, self.exports.load(store, &instance)?))
    }

    /// Returns the names of the interfaces that the component imports.
    pub fn list_imports(&self) -> Vec<String> {
        let component_type = self.pre.component().component_type();
        component_type.imports(self.pre.engine()).map(|(name, _)| name.into()).collect()
    }
}
