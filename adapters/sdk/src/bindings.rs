//! The bindings that are generated from `wit/`. Public only for `export!`.

wit_bindgen::generate!({
    path: "wit",
    world: "refined-adapter",
    additional_derives: [PartialEq],
    pub_export_macro: true,
    export_macro_name: "export_bindings",
});
