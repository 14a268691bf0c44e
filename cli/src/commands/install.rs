//! `gpuslice install`: makes a container engine use gpuslice.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use gpuslice_host::config::{self, Config};
use gpuslice_host::runtime::{HOOK, SHIM, is_executable};

use crate::target::Target;
use crate::{cdi, output};
use gpuslice_engines::{Disk, Engine, Files, Setup};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// The folder that holds gpuslice-runtime and gpuslice-hook [default: that of this executable]
    #[arg(long, value_name = "DIR")]
    bin_dir: Option<PathBuf>,
    /// The gpuslice config for this engine's containers [default: $GPUSLICE_CONFIG, or the one that the engine has, or
    /// /etc/gpuslice/config.toml]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// With cdi: only bring a spec that is there up to date with the driver and the cards
    #[arg(long, conflicts_with_all = ["bin_dir", "config"])]
    refresh: bool,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let engine = args.target.engine;
    let (disk, engine_config) = args.target.open()?;
    if args.target.has_usual_config() {
        engine.check_is_used(&disk, &engine_config)?;
    }
    ensure!(!args.refresh || engine == Engine::Cdi, "--refresh is for cdi; leave it out");
    let setup =
        if args.refresh { cdi::renewed(&disk, &engine_config)? } else { Some(setup(args, &disk, &engine_config)?) };
    let Some(setup) = setup else { return Ok(ExitCode::SUCCESS) };
    let plan = engine.install(&disk, &engine_config, &setup)?;
    let check = || gpuslice_engines::check(engine, &disk, &engine_config);
    if args.target.carry_out(&plan, &disk, &engine_config, "is already set up", check)? {
        output::line(first_use(engine))?;
    }
    Ok(args.target.status(&plan))
}

fn setup(args: &Args, disk: &Disk, engine_config: &Path) -> Result<Setup> {
    let engine = args.target.engine;
    let folder = match &args.bin_dir {
        Some(folder) => std::path::absolute(folder)?,
        None => std::env::current_exe()?.with_file_name(""),
    };
    let named = match args.config.clone().or_else(Config::named_path) {
        None => engine.registered_config(disk, engine_config)?,
        named => named,
    };
    let setup = Setup {
        runtime: executable(disk, &folder, SHIM)?,
        hook: executable(disk, &folder, HOOK)?,
        config: own_config(disk, named)?,
        cdi_spec: None,
    };
    Ok(Setup { cdi_spec: (engine == Engine::Cdi).then(|| cdi::spec(disk, &setup)).transpose()?, ..setup })
}

fn executable(disk: &Disk, folder: &Path, name: &str) -> Result<String> {
    let path = folder.join(name);
    ensure!(
        is_executable(&disk.locate(&path)?),
        "the host has no executable {}; name the folder that holds it with --bin-dir",
        path.display()
    );
    unicode(path)
}

/// The config that the engine must be told of. It is read now, since a fault in it would stop every container later.
fn own_config(disk: &Disk, named: Option<PathBuf>) -> Result<Option<String>> {
    let path = std::path::absolute(named.unwrap_or_else(|| config::DEFAULT_PATH.into()))?;
    let is_default = path == Path::new(config::DEFAULT_PATH);
    let file = disk.source(&path)?;
    ensure!(
        is_default || file.saved().is_some(),
        "the host has no config file {}; name another with --config",
        path.display()
    );
    let settings = Config::parse(&file.text, &path)?;
    // A runtime with a bare name may be only on the engine's own PATH, as k3s's runc is.
    for given in settings.given_paths().chain(settings.runtime.iter().filter(|runtime| runtime.is_absolute())) {
        let (config, missing) = (path.display(), given.display());
        ensure!(disk.locate(given)?.exists(), "{config} names {missing}, which the host lacks; correct the path");
    }
    (!is_default).then(|| unicode(path)).transpose()
}

fn unicode(path: PathBuf) -> Result<String> {
    let text = path.to_str().with_context(|| format!("{} is not UTF-8, as an engine's config must be", path.display()));
    text.map(str::to_owned)
}

fn first_use(engine: Engine) -> &'static str {
    match engine {
        Engine::Docker => "Then: docker run --runtime gpuslice -e GPUSLICE_MEMORY=4g IMAGE",
        Engine::Podman => "Now: podman run --device nvidia.com/gpu=0 -e GPUSLICE_MEMORY=4g IMAGE",
        Engine::Cdi => "Now: docker run --device gpuslice.dev/gpu=0 -e GPUSLICE_MEMORY=4g IMAGE",
        Engine::Containerd | Engine::K3s | Engine::Rke2 | Engine::CriO => {
            "Then make a RuntimeClass with `handler: gpuslice`, and name it in a pod's `runtimeClassName`."
        }
    }
}
