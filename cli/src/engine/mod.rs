//! The container engines' configs: what `install` adds, what `uninstall` takes away and what `doctor` looks for.
//!
//! An editor reads through [`Files`] and answers with a [`Plan`]. Only [`Disk`] touches the file system.

mod containerd;
mod crio;
mod disk;
mod docker;
mod json;
mod k3s;
mod plan;
mod podman;
mod target;
#[cfg(test)]
mod testing;
#[cfg(test)]
mod tests;
mod text;
mod toml;

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::ValueEnum;
use gpuslice_node::Error;
use gpuslice_node::config::PATH_VARIABLE;
use gpuslice_node::runtime::{HOOK, SHIM};

pub use self::disk::Disk;
pub use self::plan::{Change, Plan};
pub use self::target::Target;
use self::text::Source;

/// The name by which users ask an engine for the shim.
pub const HANDLER: &str = "gpuslice";

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Engine {
    Docker,
    Containerd,
    K3s,
    Podman,
    #[value(alias = "crio")]
    CriO,
}

/// The paths that an engine is to use, as the host sees them.
#[derive(Debug, Clone)]
pub struct Setup {
    pub runtime: String,
    pub hook: String,
    /// gpuslice's config, when it is not the default one.
    pub config: Option<String>,
}

/// Read access to the host's files.
pub trait Files {
    /// A file's bytes, or `None` when it is missing.
    fn read(&self, path: &Path) -> Result<Option<Vec<u8>>>;
    /// The files that match a pattern, sorted.
    fn glob(&self, pattern: &Path) -> Result<Vec<PathBuf>>;

    fn is_executable(&self, path: &Path) -> bool;

    fn source(&self, path: &Path) -> Result<Source> {
        Source::decode(path, self.read(path)?)
    }
}

pub trait Editor {
    fn install(&self, files: &dyn Files, config: &Path, setup: &Setup) -> Result<Plan>;
    fn uninstall(&self, files: &dyn Files, config: &Path) -> Result<Plan>;
    /// The executable of ours that the config names.
    fn registered(&self, files: &dyn Files, config: &Path) -> Result<Option<PathBuf>>;
    /// What is wrong with our entry. Installing again and reloading mends each.
    fn faults(&self, _files: &dyn Files, _config: &Path) -> Result<Vec<String>> {
        Ok(Vec::new())
    }
}

impl Engine {
    pub fn editor(self) -> &'static dyn Editor {
        match self {
            Self::Docker => &docker::Docker,
            Self::Containerd => &containerd::Containerd,
            Self::K3s => &k3s::K3s,
            Self::Podman => &podman::Podman,
            Self::CriO => &crio::Crio,
        }
    }

    pub fn default_config(self, files: &dyn Files) -> Result<PathBuf> {
        Ok(match self {
            Self::Docker => "/etc/docker/daemon.json".into(),
            Self::Containerd => "/etc/containerd/config.toml".into(),
            Self::K3s => k3s::template(files)?,
            Self::Podman => podman::hook_file(files)?,
            Self::CriO => "/etc/crio/crio.conf.d/99-gpuslice.conf".into(),
        })
    }

    /// The program whose presence shows that a host has this engine.
    pub fn program(self) -> &'static str {
        match self {
            Self::Docker => "dockerd",
            Self::Containerd => "containerd",
            Self::K3s => "k3s",
            Self::Podman => "podman",
            Self::CriO => "crio",
        }
    }

    /// The command that makes a changed config take effect. Podman has no daemon.
    pub fn reload(self) -> Option<&'static str> {
        match self {
            Self::Docker => Some("systemctl reload docker"),
            Self::Containerd => Some("systemctl restart containerd"),
            Self::K3s => Some("systemctl restart k3s (on an agent, k3s-agent)"),
            Self::Podman => None,
            Self::CriO => Some("systemctl restart crio"),
        }
    }

    /// The config of its own that an earlier `install` gave the engine. Another `install` must not take it away.
    pub fn registered_config(self, files: &dyn Files, config: &Path) -> Result<Option<PathBuf>> {
        let launcher = launcher_path(config);
        let words = if self == Self::Podman {
            podman::variables(files, config)?
        } else if self.editor().registered(files, config)?.as_ref() == Some(&launcher) {
            shlex::split(&files.source(&launcher)?.text).unwrap_or_default()
        } else {
            Vec::new()
        };
        Ok(words.iter().find_map(|word| word.strip_prefix(PATH_VARIABLE)?.strip_prefix('=')).map(Into::into))
    }

    /// The configs, of those in the usual places, by which the engine runs one of the executables in `folder`.
    pub fn configs_that_name(self, disk: &Disk, folder: &Path) -> Vec<PathBuf> {
        let real = |path: &Path| disk.locate(&Path::new(folder).join(path)).ok();
        let is_ours = |program: &Path| [SHIM, HOOK].iter().any(|name| real(name.as_ref()) == real(program));
        let names_ours = |config: &PathBuf| match self.editor().registered(disk, config) {
            Ok(None) => false,
            Ok(Some(launcher)) if launcher == launcher_path(config) => {
                let words = disk.source(&launcher).ok().and_then(|script| shlex::split(&script.text));
                words.unwrap_or_default().iter().any(|word| is_ours(word.as_ref()))
            }
            Ok(Some(program)) => is_ours(&program),
            // The engine may still be running on what the file said before it was damaged.
            Err(_) => disk.source(config).is_ok_and(|file| [SHIM, HOOK].iter().any(|name| file.text.contains(name))),
        };
        let configs = if self == Self::Podman {
            podman::all_hook_files(disk)
        } else {
            self.default_config(disk).into_iter().collect()
        };
        configs.into_iter().filter(names_ours).collect()
    }

    /// Plans the entry for `setup`. No engine passes `GPUSLICE_CONFIG` to a runtime, and containerd passes no
    /// arguments, so with a config of its own the shim is started through a script that names it.
    pub fn install(self, files: &dyn Files, config: &Path, setup: &Setup) -> Result<Plan> {
        let Some(own_config) = setup.config.as_deref().filter(|_| self != Self::Podman) else {
            return self.editor().install(files, config, setup);
        };
        let launcher = files.source(&launcher_path(config))?;
        let through_launcher = Setup { runtime: launcher.path.to_string_lossy().into_owned(), ..setup.clone() };
        let mut plan = self.editor().install(files, config, &through_launcher)?;
        let script = format!(
            "#!/bin/sh\n{}export {PATH_VARIABLE}={}\nexec {} \"$@\"\n",
            toml::MARK,
            shlex::try_quote(own_config)?,
            shlex::try_quote(&setup.runtime)?
        );
        plan.write_script_first(&launcher, &script, files.is_executable(&launcher.path));
        Ok(plan)
    }
}

impl fmt::Display for Engine {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

/// Where backups and the launcher go: beside the config, but outside a drop-in folder, whose every file CRI-O reads.
pub fn folder_for_extras(config: &Path) -> PathBuf {
    let mut folders = config.ancestors().skip(1);
    folders.find(|folder| folder.extension().is_none_or(|extension| extension != "d")).unwrap_or(config).to_owned()
}

pub fn launcher_path(config: &Path) -> PathBuf {
    folder_for_extras(config).join("gpuslice-runtime.sh")
}

fn still_the_default(config: &Path, key: &str) -> anyhow::Error {
    let config = config.display();
    let cause = format!("`{key}` names {HANDLER}, and the engine would not start without it");
    Error::host(cause).with_cure(format!("{config} is left as it is: choose another default first")).into()
}
