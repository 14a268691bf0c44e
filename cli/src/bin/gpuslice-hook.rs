fn main() -> std::process::ExitCode {
    gpuslice_hook::main()
}
