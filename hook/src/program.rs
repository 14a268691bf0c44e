//! Whether a container's program will read `/etc/ld.so.preload`. Only glibc's loader does.

use std::fs::File;
use std::path::Path;

use gpuslice_bundle::Spec;
use gpuslice_model::text::excerpt;

use crate::elf;
use crate::rootfs::Rootfs;

/// Programs that only start the one after their `--`.
const INITS: [&str; 6] = ["gpuslice-init", "docker-init", "podman-init", "catatonit", "tini", "init"];
/// As many as the kernel follows.
const MAX_SCRIPTS: usize = 5;

/// `None` also when the program cannot be found or read: the runtime reports that.
pub fn why_unloadable(rootfs: &Rootfs, spec: &Spec) -> Option<String> {
    let is_init = Path::new(spec.args.first()?).file_name().is_some_and(|name| INITS.iter().any(|init| name == *init));
    let start = spec.args.iter().position(|arg| is_init && arg == "--").map_or(0, |dashes| dashes + 1);
    let mut program = spec.args.get(start)?.clone();
    for _ in 0..MAX_SCRIPTS {
        let file = open(rootfs, spec, &program)?;
        let head = elf::read(&file, 0, 256)?;
        if let Some(line) = head.strip_prefix(b"#!") {
            program = String::from_utf8_lossy(line).split_whitespace().next()?.into();
            continue;
        }
        return match elf::interpreter(&file)? {
            None if !program.contains("ld-linux") => Some(format!("{} is statically linked", excerpt(&program))),
            Some(loader) if loader.contains("ld-musl") => Some(format!("{} uses musl", excerpt(&program))),
            _ => None,
        };
    }
    None
}

fn open(rootfs: &Rootfs, spec: &Spec, program: &str) -> Option<File> {
    if program.contains('/') {
        return rootfs.open_plain(spec.cwd.join(program));
    }
    spec.variables.get("PATH")?.split(':').find_map(|folder| rootfs.open_plain(spec.cwd.join(folder).join(program)))
}
