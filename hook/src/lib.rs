//! The OCI hook that puts the limiter into a container.

pub fn main() -> std::process::ExitCode {
    eprintln!("gpuslice: the hook is not built yet");
    std::process::ExitCode::FAILURE
}
