//! Whether a container's program will read `/etc/ld.so.preload`. Only glibc's loader does.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use gpuslice_bundle::Spec;
use gpuslice_model::text::excerpt;

use crate::rootfs::Rootfs;

/// Programs that only start the one after their `--`.
const INITS: [&str; 6] = ["gpuslice-init", "docker-init", "podman-init", "catatonit", "tini", "init"];
/// As many as the kernel follows.
const MAX_SCRIPTS: usize = 5;
const PT_INTERP: u64 = 3;

/// `None` also when the program cannot be found or read: the runtime reports that.
pub fn why_unloadable(rootfs: &Rootfs, spec: &Spec) -> Option<String> {
    let is_init = Path::new(spec.args.first()?).file_name().is_some_and(|name| INITS.iter().any(|init| name == *init));
    let start = spec.args.iter().position(|arg| is_init && arg == "--").map_or(0, |dashes| dashes + 1);
    let mut program = spec.args.get(start)?.clone();
    for _ in 0..MAX_SCRIPTS {
        let file = open(rootfs, spec, &program)?;
        let head = read(&file, 0, 256)?;
        if let Some(line) = head.strip_prefix(b"#!") {
            program = String::from_utf8_lossy(line).split_whitespace().next()?.into();
            continue;
        }
        return match interpreter(&file, &head)? {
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

/// The loader that a 64-bit little-endian ELF file names, if it names one; `None` for any other file.
fn interpreter(file: &File, head: &[u8]) -> Option<Option<String>> {
    let number = |bytes: &[u8], at: usize, length: usize| {
        Some(bytes.get(at..at + length)?.iter().rev().fold(0, |sum, &byte| sum << 8 | u64::from(byte)))
    };
    head.starts_with(b"\x7fELF\x02\x01").then_some(())?;
    let table = read(file, number(head, 32, 8)?, 56 * usize::try_from(number(head, 56, 2)?).ok()?.min(128))?;
    let Some(segment) = table.chunks_exact(56).find(|segment| number(segment, 0, 4) == Some(PT_INTERP)) else {
        return Some(None);
    };
    let path = read(file, number(segment, 8, 8)?, 256)?;
    Some(Some(String::from_utf8_lossy(path.split(|&byte| byte == 0).next()?).into()))
}

fn read(file: &File, offset: u64, most: usize) -> Option<Vec<u8>> {
    let mut bytes = vec![0; most];
    let length = file.read_at(&mut bytes, offset).ok()?;
    bytes.truncate(length);
    Some(bytes)
}
