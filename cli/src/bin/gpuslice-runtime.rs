fn main() -> std::process::ExitCode {
    gpuslice_shim::main()
}
