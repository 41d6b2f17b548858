//! Each rule on a small tree that breaks it.

use std::fs;

use crate::rules::{Boundary, Layers};

const LAYERS: Layers = Layers {
    packages: &[&["low"], &["app", "peer", "examples/*"]],
    modules: &[("low", &["backend", "comm"])],
    core: &["low"],
    customers: &["app/*", "examples/*"],
    boundary: Boundary { module: "low::backend", behind: &["gpu"], crossed_by: &["low/src/comm/new.rs"] },
};

/// Adds each text to its file, in a workspace that keeps to the layers.
#[track_caller]
fn assert_breaches(additions: &[(&str, &str)], expected: &[&str]) {
    let workspace = [
        ("Cargo.toml", "[workspace]\nmembers = ['low', 'app', 'peer']\nresolver = '3'\n"),
        ("low/Cargo.toml", "[package]\nname = 'low'\n"),
        ("low/src/lib.rs", "mod backend; mod comm; pub use comm::*;"),
        ("low/src/backend.rs", "pub mod gpu { pub struct Stream; } pub use gpu::Stream;"),
        ("low/src/comm/mod.rs", "mod new; pub struct Comm(crate::backend::Stream);"),
        ("low/src/comm/new.rs", "use crate::backend::gpu;"),
        ("app/Cargo.toml", "[package]\nname = 'app'\n[dependencies]\nlow.path = '../low'\n"),
        ("app/src/lib.rs", "use low::Comm;"),
        ("peer/Cargo.toml", "[package]\nname = 'peer'\n"),
        ("peer/src/lib.rs", ""),
    ];
    let root = tempfile::tempdir().unwrap();
    for (file, text) in workspace.iter().chain(additions) {
        let file = root.path().join(file);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(&file, fs::read_to_string(&file).unwrap_or_default() + text).unwrap();
    }
    assert_eq!(LAYERS.breaches(root.path()), expected);
}

#[test]
fn a_package_depends_only_on_lower_ones() {
    let breach = "peer/Cargo.toml: `app` is not below it";
    assert_breaches(&[("peer/Cargo.toml", "[dependencies]\napp.path = '../app'")], &[breach]);
    assert_breaches(&[("peer/Cargo.toml", "[build-dependencies]\napp.path = '../app'")], &[breach]);
    assert_breaches(&[("peer/Cargo.toml", "[dev-dependencies]\napp.path = '../app'")], &[]);
}

#[test]
fn a_new_package_or_folder_needs_a_layer() {
    let package = [
        ("app/Cargo.toml", "new.path = '../new'"),
        ("new/Cargo.toml", "[package]\nname = 'new'"),
        ("new/src/lib.rs", ""),
    ];
    assert_breaches(&package, &["new/Cargo.toml: the package is in no layer"]);
    assert_breaches(&[("low/src/lib.rs", "mod new {}")], &["low::new: the module is in no layer"]);
}

#[test]
fn siblings_form_no_cycle() {
    let tree = |last| {
        let first = "mod deep; pub use deep::a::A as Renamed;";
        let deep = "pub mod a { pub struct A(super::b::B); }\npub mod b { use super::{c::{self}}; pub struct B; }\n";
        [("peer/src/lib.rs", first), ("peer/src/deep.rs", deep), ("peer/src/deep.rs", last)]
    };
    let cycle = |path| {
        [
            "peer/src/deep.rs:1: `super::b::B`: peer::deep::a and peer::deep::b are in a cycle".to_owned(),
            "peer/src/deep.rs:2: `super::c`: peer::deep::b and peer::deep::c are in a cycle".to_owned(),
            format!("peer/src/deep.rs:3: `{path}`: peer::deep::c and peer::deep::a are in a cycle"),
        ]
    };
    for (last, path) in [
        ("pub mod c { use crate::Renamed; }", "crate::Renamed"),
        ("pub mod c { fn f() { vec![crate::Renamed::new()]; } }", "crate::Renamed::new"),
        ("pub mod c { use crate::*; struct C(Renamed); }", "Renamed"),
    ] {
        assert_breaches(&tree(last), &cycle(path).each_ref().map(String::as_str));
    }
    assert_breaches(&tree("pub mod c { #[cfg(all(test, unix))] use crate::Renamed; }"), &[]);
    assert_breaches(&tree("pub struct Parent(c::C); pub mod c { pub struct C(super::Parent); }"), &[]);
}

#[test]
fn a_folder_imports_only_lower_ones() {
    let breaches = [
        "low/src/backend.rs:1: `crate::Comm`: comm is above backend",
        "low/src/backend.rs:1: `crate::Comm`: low::backend and low::comm are in a cycle",
        "low/src/comm/new.rs:1: `crate::backend::gpu`: low::comm and low::backend are in a cycle",
    ];
    assert_breaches(&[("low/src/backend.rs", "fn f(_: crate::Comm) {}")], &breaches);
}

#[test]
fn customers_name_nothing_hidden() {
    let hidden = "pub mod abi {} #[doc(hidden)] pub struct Secret; #[doc(hidden)] pub use Comm as Back;
        impl Comm { #[doc(hidden)] pub fn raw(&self) {} }";
    for (code, breach) in [
        ("use low::abi;", "`low::abi`: low::comm::abi"),
        ("use low::*; struct S(Secret);", "`Secret`: low::comm::Secret"),
        ("use low::Back;", "`low::Back`: low::comm::Back"),
        ("fn f(comm: Comm) { Comm::raw(&comm) }", "`Comm::raw`: low::Comm::raw"),
        ("fn f(comm: Comm) { comm.raw() }", "`.raw`: low::.raw"),
    ] {
        let breach = format!("app/src/lib.rs:1: {breach} is not public");
        assert_breaches(&[("low/src/comm/mod.rs", hidden), ("app/src/lib.rs", code)], &[&breach]);
        assert_breaches(&[("low/src/comm/mod.rs", hidden), ("peer/src/lib.rs", code)], &[]);
    }
    let outside = [
        ("low/src/comm/mod.rs", hidden),
        ("examples/own/Cargo.toml", "[package]\nname = 'own'\n[workspace]"),
        ("examples/own/src/main.rs", "use low::Secret;"),
    ];
    assert_breaches(&outside, &["examples/own/src/main.rs:1: `low::Secret`: low::comm::Secret is not public"]);
}

#[test]
fn the_back_ends_stay_behind_their_boundary() {
    let code = "use crate::backend; fn f(_: backend::gpu::Stream) {}";
    let breach = "low/src/comm/mod.rs:1: `backend::gpu::Stream`: only low::backend may name gpu";
    assert_breaches(&[("low/src/comm/mod.rs", code)], &[breach]);
}
