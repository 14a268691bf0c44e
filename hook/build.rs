//! Builds the limiter, which the hook carries inside itself.
//!
//! Cargo cannot set `panic = "abort"` for one package, and artifact dependencies are unstable. So this script runs a
//! second cargo, with its own profile and target folder.

use std::env;
use std::error::Error;
use std::hash::{DefaultHasher, Hasher};
use std::path::PathBuf;
use std::process::Command;

fn main() -> Result<(), Box<dyn Error>> {
    let target = env::var("TARGET")?;
    let folder = PathBuf::from(env::var("OUT_DIR")?).join("limiter");
    let status = Command::new(env::var("CARGO")?)
        .args(["rustc", "--manifest-path", "../lib-inject/Cargo.toml", "--lib", "--crate-type", "cdylib"])
        .args(["--features", "preload", "--profile", "limiter", "--target", &target, "--target-dir"])
        .arg(&folder)
        .args(["--", "-C", "link-arg=-nostdlib", "-C", "link-arg=-Wl,-soname,libgpuslice.so"])
        // Lints, coverage and sanitisers that are meant for the host's code would give the limiter dependencies.
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .env_remove("RUSTFLAGS")
        .env_remove("CARGO_ENCODED_RUSTFLAGS")
        .status()?;
    if !status.success() {
        return Err(format!("building the limiter failed: cargo ended with {status}").into());
    }
    let library = folder.join(target).join("limiter/libgpuslice_limiter.so");
    println!("cargo::rustc-env=GPUSLICE_LIMITER={}", library.display());
    let mut hash = DefaultHasher::new();
    hash.write(&std::fs::read(&library)?);
    println!("cargo::rustc-env=GPUSLICE_LIMITER_HASH={:016x}", hash.finish());
    println!("cargo::rerun-if-changed=../lib-inject");
    println!("cargo::rerun-if-changed=../region");
    Ok(())
}
