//! Lays out a machine's folder.
//!
//! UUIDs are random, and a card's NVML index, CUDA ordinal and minor number all differ. `nvidiactl` is `/dev/full` and
//! `nvidia-uvm` is `/dev/zero`. Opening a card's node gives `ENXIO` where it is granted, and `EPERM` where the cgroup
//! rule is missing; the preloaded `open` turns `ENXIO` into `/dev/null` for a process that uses the driver.
//! A machine made without root has `/dev/null` there instead, and does not test the rule.

use std::ffi::CString;
use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use gpuslice_sim_kernel::machine::{
    CONTAINER_FOLDER, Card, DRIVER_FOLDER, Description, KERNEL_FOLDER, LIBRARY_FOLDER, MAX_CARDS, Machine, card_quirk,
    quirk,
};
use serde_json::json;

const PRELOAD: &str = "libgpuslice_sim_preload.so";
/// Linux sets this major aside for local use and gives it to no driver.
const CARD_MAJOR: u32 = 120;

#[derive(Args)]
pub struct Options {
    dir: PathBuf,
    /// The cards' sizes, in NVML's order
    #[arg(long, value_delimiter = ',', default_value = "16Gi,24Gi", value_parser = parse_size)]
    cards: Vec<u64>,
    /// What the driver keeps of each card beyond that size; only NVML's total includes it
    #[arg(long, default_value = "0Mi", value_parser = parse_size)]
    reserved: u64,
    #[arg(long, default_value = "580.178.04")]
    driver_version: String,
    /// Put the card with this NVML index in MIG mode
    #[arg(long, value_name = "INDEX")]
    mig: Vec<usize>,
    /// Let NVML report no memory for the card with this index
    #[arg(long, value_name = "INDEX")]
    no_memory_figure: Vec<usize>,
    /// Leave out /dev/nvidia-uvm, as after a reboot
    #[arg(long)]
    no_uvm: bool,
    /// Which PIDs the driver reports in a container; before 570 they are always the host's
    #[arg(long, value_enum, default_value = "namespace")]
    nvml_pids: Pids,
    #[arg(long, value_enum, default_value = "working")]
    nvml: Nvml,
    /// Deny the controls that close channels and set the time slice
    #[arg(long)]
    deny_controls: bool,
    /// Give utilisation samples whose PIDs are nobody's, as in a vGPU guest
    #[arg(long)]
    foreign_samples: bool,
    /// What a closed channel says of its work
    #[arg(long, value_enum, default_value = "working")]
    channel_state: ChannelState,
    /// Make channels as libcuda does before Ampere: of an older class, in a group that names no engine
    #[arg(long)]
    turing: bool,
    /// Let contexts join an MPS server, unless CUDA_MPS_PIPE_DIRECTORY names something that is no folder
    #[arg(long)]
    mps: bool,
    /// Let a context take 16 MiB of the card and not 500, so that swapping it takes little of the host's memory
    #[arg(long)]
    small_contexts: bool,
    /// Let each copy to the card get one bit of each page wrong
    #[arg(long)]
    bad_copies: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum ChannelState {
    Working,
    Denied,
    /// Always that it has none
    Blank,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Pids {
    Namespace,
    Host,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Nvml {
    Working,
    /// The driver folder has no NVML
    Missing,
    /// NVML works on the host, and nvmlInit fails in a container
    HostOnly,
    /// The driver gives no utilisation, to NVML or to the limiter
    NoUtilization,
}

fn parse_size(text: &str) -> Result<u64> {
    let scaled = |unit, bytes: u64| text.strip_suffix(unit)?.parse::<u64>().ok()?.checked_mul(bytes);
    scaled("Gi", 1 << 30).or(scaled("Mi", 1 << 20)).context("write a size like 16Gi or 1500Mi")
}

pub fn make(options: &Options) -> Result<()> {
    let description = describe(options)?;
    let dir = std::path::absolute(&options.dir)?;
    ensure!(!dir.join(KERNEL_FOLDER).exists(), "{} already holds a machine; remove it first", dir.display());
    let driver = dir.join(DRIVER_FOLDER);
    for folder in [dir.join(KERNEL_FOLDER), driver.join("dev"), driver.join("usr/bin"), driver.join(LIBRARY_FOLDER)] {
        fs::create_dir_all(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
    }
    fs::set_permissions(dir.join(KERNEL_FOLDER), Permissions::from_mode(0o755))?;
    Machine::create(&dir, description)?;
    install_files(options, &dir)?;
    make_nodes(options, &driver.join("dev"), &description.cards[..description.card_count])?;
    Ok(fs::write(dir.join("config.toml"), config(&dir))?)
}

fn describe(options: &Options) -> Result<Description> {
    let (count, version) = (options.cards.len(), options.driver_version.as_bytes());
    let bit = |on: bool, bit: u32| if on { bit } else { 0 };
    let mut description = Description { card_count: count, ..Description::default() };
    ensure!(count <= MAX_CARDS, "a machine has at most {MAX_CARDS} cards, not {count}");
    ensure!(version.len() < description.driver_version.len(), "the driver version is too long");
    for index in options.mig.iter().chain(&options.no_memory_figure) {
        ensure!(*index < count, "there is no card {index}: the machine has {count}");
    }
    description.driver_version[..version.len()].copy_from_slice(version);
    description.quirks = bit(options.nvml_pids == Pids::Host, quirk::NVML_HOST_PIDS)
        | bit(options.nvml == Nvml::HostOnly, quirk::NVML_FAILS_IN_CONTAINERS)
        | bit(options.nvml == Nvml::NoUtilization, quirk::UTILIZATION_FAILS)
        | bit(options.deny_controls, quirk::CONTROLS_DENIED)
        | bit(options.foreign_samples, quirk::FOREIGN_SAMPLES)
        | bit(options.channel_state == ChannelState::Denied, quirk::STATE_DENIED)
        | bit(options.channel_state == ChannelState::Blank, quirk::STATE_BLANK)
        | bit(options.turing, quirk::TURING)
        | bit(options.mps, quirk::MPS)
        | bit(options.small_contexts, quirk::SMALL_CONTEXTS)
        | bit(options.bad_copies, quirk::BAD_COPIES);
    for (index, &memory) in options.cards.iter().enumerate() {
        let mut uuid = [0; 16];
        File::open("/dev/urandom")?.read_exact(&mut uuid)?;
        // No card's minor is any card's index or ordinal, and with two or more no index is the card's ordinal.
        let (minor, slowness) = ((2 * count - 1 - index).try_into()?, ((index + count - 1) % count).try_into()?);
        let quirks = bit(options.mig.contains(&index), card_quirk::MIG)
            | bit(options.no_memory_figure.contains(&index), card_quirk::NO_MEMORY_FIGURE);
        description.cards[index] = Card { uuid, memory, reserved: options.reserved, index, minor, slowness, quirks };
    }
    Ok(description)
}

/// Copies, not links: the loader would take two links to one file for one library, and so for one machine.
fn install_files(options: &Options, dir: &Path) -> Result<()> {
    let executable = std::env::current_exe()?;
    let install = |name: &str, to: &Path| {
        let from = executable.with_file_name(name);
        fs::copy(&from, to).with_context(|| format!("cannot copy {}; run `make build`", from.display()))
    };
    let libraries = dir.join(DRIVER_FOLDER).join(LIBRARY_FOLDER);
    let nvml = (options.nvml != Nvml::Missing).then_some(("libsim_nvml.so", "libnvidia-ml.so"));
    for (built, name) in nvml.into_iter().chain([("libsim_cuda.so", "libcuda.so")]) {
        let versioned = format!("{name}.{}", options.driver_version);
        install(built, &libraries.join(&versioned))?;
        symlink(&versioned, libraries.join(format!("{name}.1")))?;
    }
    install("gpuslice-sim-smi", &dir.join(DRIVER_FOLDER).join("usr/bin/nvidia-smi"))?;
    install(PRELOAD, &dir.join(PRELOAD))?;
    Ok(())
}

/// The nodes that take requests are memory devices, which can be opened and which ignore every `ioctl`.
fn make_nodes(options: &Options, dev: &Path, cards: &[Card]) -> Result<()> {
    symlink("/dev/full", dev.join("nvidiactl"))?;
    if !options.no_uvm {
        symlink("/dev/zero", dev.join("nvidia-uvm"))?;
        symlink("/dev/zero", dev.join("nvidia-uvm-tools"))?;
    }
    for card in cards {
        let path = dev.join(format!("nvidia{}", card.minor));
        // Without root a card still comes and goes with its node, but its cgroup rule is not put to the test.
        make_card_node(&path, card.minor).or_else(|_| symlink("/dev/null", &path))?;
    }
    Ok(())
}

fn make_card_node(path: &Path, minor: u32) -> io::Result<()> {
    let name = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: `name` is a C string.
    if unsafe { libc::mknod(name.as_ptr(), libc::S_IFCHR, libc::makedev(CARD_MAJOR, minor)) } != 0 {
        return Err(io::Error::last_os_error());
    }
    fs::set_permissions(path, Permissions::from_mode(0o666))
}

/// Paths are absolute, so that a copy of the file works from anywhere. A JSON string is a TOML string too.
fn config(dir: &Path) -> String {
    let path = |name: &str| json!(dir.join(name).to_string_lossy());
    let preload = path(PRELOAD);
    format!(
        "# A simulated GPU machine, made by gpuslice-sim.\n\
         state_dir = {}\n\
         driver_root = {}\n\
         preload = [{preload}]\n\
         mounts = [{{ source = {}, destination = \"{CONTAINER_FOLDER}\" }}]\n",
        path("state"),
        path(DRIVER_FOLDER),
        path(KERNEL_FOLDER),
    )
}
