//! The host bindings that wasmtime generates from the `assent:adapter` WIT package.

wasmtime::component::bindgen!({
    path: "wit",
    world: "adapter",
    imports: { "assent:adapter/http.send": async, "assent:adapter/sql": async, default: trappable },
    exports: { default: async },
});

pub use self::assent::adapter::*;
