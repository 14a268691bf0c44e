fn main() {
    // The preloaded library keeps a pointer into this one, so dlclose must not unload it.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libnvidia-ml.so.1,-z,nodelete");
}
