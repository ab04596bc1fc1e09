//! Gives the C library its SONAME, without which Python's `ctypes.util.find_library` passes it over.

use std::env;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let is_linux = env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux");
    if is_linux && env::var_os("CARGO_FEATURE_CAPI").is_some() {
        // Not `rustc-cdylib-link-arg`: Cargo hands that on to the libraries of dependent crates,
        // which would all get this name.
        println!("cargo::rustc-link-arg=-Wl,-soname,libtrainyard.so");
    }
}
