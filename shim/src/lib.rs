//! The runc-compatible runtime that adds a GPU slice to a bundle.

pub fn main() -> std::process::ExitCode {
    eprintln!("gpuslice: the shim is not built yet");
    std::process::ExitCode::FAILURE
}
