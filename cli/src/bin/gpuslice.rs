fn main() -> std::process::ExitCode {
    gpuslice::main()
}
