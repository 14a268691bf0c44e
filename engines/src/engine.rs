//! The engines, and what is done alike for each.

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::ValueEnum;
use gpuslice_host::config::PATH_VARIABLE;
use gpuslice_host::runtime::{HOOK, SHIM};

use crate::editor::folder_for_extras;
use crate::{Disk, Editor, Files, Plan, Setup, cdi, containerd, crio, docker, generated, k3s, podman, toml};

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Engine {
    Docker,
    Containerd,
    K3s,
    Rke2,
    Podman,
    #[value(alias = "crio")]
    CriO,
    Cdi,
}

impl Engine {
    pub fn editor(self) -> &'static dyn Editor {
        match self {
            Self::Docker => &docker::Docker,
            Self::Containerd => &containerd::Containerd,
            Self::K3s => &k3s::K3S,
            Self::Rke2 => &k3s::RKE2,
            Self::Podman => &podman::Podman,
            Self::CriO => &crio::Crio,
            Self::Cdi => &cdi::Cdi,
        }
    }

    pub fn default_config(self, files: &dyn Files) -> Result<PathBuf> {
        Ok(match self {
            Self::Docker => "/etc/docker/daemon.json".into(),
            Self::Containerd => "/etc/containerd/config.toml".into(),
            Self::K3s => k3s::K3S.template(files)?,
            Self::Rke2 => k3s::RKE2.template(files)?,
            Self::Podman => podman::hook_file(files)?,
            Self::CriO => "/etc/crio/crio.conf.d/99-gpuslice.conf".into(),
            Self::Cdi => cdi::USUAL_FILE.into(),
        })
    }

    /// Refuses the usual config on a host whose pods run by another.
    pub fn check_is_used(self, files: &dyn Files, usual: &Path) -> Result<()> {
        let own = match self {
            Self::Containerd => None,
            Self::K3s => Some(k3s::K3S.rendered(files)?),
            Self::Rke2 => Some(k3s::RKE2.rendered(files)?),
            _ => return Ok(()),
        };
        if own.is_some_and(|own| matches!(files.read(&own), Ok(Some(_)))) {
            return Ok(());
        }
        let rendered = [k3s::K3S, k3s::RKE2].into_iter().filter_map(|it| Some((it.name, it.rendered(files).ok()?)));
        let configs: Vec<_> = rendered.chain([("k0s", generated::K0S_CONFIG.into())]).collect();
        generated::refuse_beside(files, usual, &configs)
    }

    /// The program whose presence shows that a host has this engine.
    pub fn program(self) -> Option<&'static str> {
        Some(match self {
            Self::Docker => "dockerd",
            Self::Containerd => "containerd",
            Self::K3s => "k3s",
            Self::Rke2 => "rke2",
            Self::Podman => "podman",
            Self::CriO => "crio",
            Self::Cdi => return None,
        })
    }

    /// The command that makes a changed config take effect. Podman has no daemon, and engines watch CDI's folder.
    pub fn reload(self) -> Option<&'static str> {
        match self {
            Self::Docker => Some("systemctl reload docker"),
            Self::Containerd => Some("systemctl restart containerd"),
            Self::K3s => Some("systemctl restart k3s (on an agent, k3s-agent)"),
            Self::Rke2 => Some("systemctl restart rke2-server (on an agent, rke2-agent)"),
            Self::Podman | Self::Cdi => None,
            Self::CriO => Some("systemctl restart crio"),
        }
    }

    /// The config of its own that an earlier `install` gave the engine. Another `install` must not take it away.
    pub fn registered_config(self, files: &dyn Files, config: &Path) -> Result<Option<PathBuf>> {
        let launcher = launcher_path(config);
        let words = if self == Self::Podman {
            podman::variables(files, config)?
        } else if self == Self::Cdi {
            cdi::variables(files, config)?
        } else if self.editor().registered(files, config)?.as_ref() == Some(&launcher) {
            shlex::split(&files.source(&launcher)?.text).unwrap_or_default()
        } else {
            Vec::new()
        };
        let named = words.iter().find_map(|word| word.strip_prefix(PATH_VARIABLE)?.strip_prefix('='));
        Ok(named.filter(|path| !path.is_empty()).map(Into::into))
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
        let usual = self.default_config(disk).into_iter();
        let configs = match self {
            Self::Podman => podman::all_hook_files(disk),
            Self::Cdi => cdi::all_files(disk),
            Self::Containerd => usual.chain([generated::K0S_DROP_IN.into()]).collect(),
            _ => usual.collect(),
        };
        configs.into_iter().filter(names_ours).collect()
    }

    /// Plans the entry for `setup`. No engine passes `GPUSLICE_CONFIG` to a runtime, and containerd passes no
    /// arguments, so with a config of its own the shim is started through a script that names it.
    pub fn install(self, files: &dyn Files, config: &Path, setup: &Setup) -> Result<Plan> {
        let Some(own_config) = setup.config.as_deref().filter(|_| !matches!(self, Self::Podman | Self::Cdi)) else {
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

pub fn launcher_path(config: &Path) -> PathBuf {
    folder_for_extras(config).join("gpuslice-runtime.sh")
}
