//! NVIDIA's container toolkit, where it comes after the shim: as the next runtime, or as a hook in the bundle.
//!
//! The shim gives a slice its cards and driver itself, and leaves the toolkit no request for a GPU. The toolkit's config
//! still says which requests count as a grant.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use gpuslice_bundle::toolkit::{GRANT_MOUNTS, Toolkit, gpu, in_lists, in_mount};
use gpuslice_bundle::{Spec, Via, is_toolkit_hook};
use gpuslice_host::runtime;
use gpuslice_model::application::VISIBLE_DEVICES;
use gpuslice_model::cards::Card;
use gpuslice_model::{Context, Result};
use oci_spec::runtime::{Hook, Mount};
use serde::Deserialize;
use toml_edit::{DocumentMut, Item};

use crate::draft::{CREATE_HOOKS, Draft};
use crate::writer::{MOUNTS, bind, path_at};

const CONFIG: &str = "nvidia-container-runtime/config.toml";

pub struct NextToolkit {
    accepts: Toolkit,
    /// It is the next runtime, and will edit this bundle, which it does only for the verb `create`.
    edits_bundle: bool,
    /// It knows devices only from CDI specs, which need not have a card under its UUID.
    only_cdi: bool,
    /// Why its config cannot be read. Any request may then be a grant.
    pub fault: Option<gpuslice_model::Error>,
}

impl NextToolkit {
    pub fn find(next: &Path, spec: &Spec, arguments: &[OsString]) -> Option<Self> {
        let is_runtime = runtime::is_toolkit(next);
        let file = if is_runtime {
            config_of(next, |name| std::env::var_os(name))
        } else {
            hooks_config(spec.toolkit_hook()?)
        };
        let config = read(&file);
        let mut toolkit = Self::from_config(config.as_ref().unwrap_or(&DocumentMut::new()), is_runtime.then_some(next));
        toolkit.edits_bundle = is_runtime && arguments.iter().any(|argument| argument == "create");
        toolkit.fault = config.err();
        Some(toolkit)
    }

    fn from_config(config: &DocumentMut, runtime: Option<&Path>) -> Self {
        let get = |path: &[&str]| path.iter().try_fold(config.as_item(), |item, key| item.get(key));
        let accepts = |how: &str| get(&[&format!("accept-nvidia-visible-devices-{how}")]).and_then(Item::as_bool);
        // `nvidia-container-runtime.cdi` and `.legacy` have a mode of their own.
        let own_mode =
            runtime.and_then(|runtime| runtime.extension()?.to_str()).filter(|mode| matches!(*mode, "cdi" | "legacy"));
        let mode = own_mode.or_else(|| get(&["nvidia-container-runtime", "mode"])?.as_str()).unwrap_or("auto");
        let prefixes =
            match get(&["nvidia-container-runtime", "modes", "cdi", "annotation-prefixes"]).and_then(Item::as_array) {
                _ if runtime.is_none() || !matches!(mode, "auto" | "cdi") => Vec::new(),
                Some(prefixes) => prefixes.iter().filter_map(|prefix| prefix.as_str().map(String::from)).collect(),
                None => vec!["cdi.k8s.io/".into()],
            };
        let swarm = get(&["swarm-resource"]).and_then(Item::as_str).unwrap_or_default().split(',').map(str::trim);
        let accepts = Toolkit {
            accepts_variables: accepts("envvar-when-unprivileged").unwrap_or(true),
            accepts_mounts: accepts("as-volume-mounts").unwrap_or(false),
            annotation_prefixes: prefixes,
            needs_kinds: mode == "auto",
            swarm_variables: swarm.filter(|name| !name.is_empty()).map(String::from).collect(),
        };
        Self { accepts, edits_bundle: false, only_cdi: mode == "cdi", fault: None }
    }

    pub fn via(&self) -> Via<'_> {
        Via::ShimBeforeToolkit(&self.accepts)
    }

    /// Whether the toolkit is to add the driver after all. It adds IMEX channels and the like only along with a GPU.
    pub fn must_add_driver(&self, spec: &Spec) -> bool {
        let is_asked_for_a_gpu =
            self.has_gpu_mounts(spec) || self.accepts.in_variables(spec).into_iter().any(|name| gpu(name).is_some());
        (self.edits_bundle || spec.toolkit_hook().is_some())
            && !self.only_cdi
            // It would read these in place of the cards that it is told.
            && self.accepts.annotations(spec).next().is_none()
            && is_asked_for_a_gpu
            && self.accepts.is_asked_for_more(spec)
    }

    fn has_gpu_mounts(&self, spec: &Spec) -> bool {
        self.accepts.accepts_mounts && spec.mounts.iter().filter_map(in_mount).any(|name| gpu(&name).is_some())
    }

    /// Leaves the toolkit no request for a GPU but for `cards`, and every request for another device. Returns
    /// whether that took `NVIDIA_VISIBLE_DEVICES`, which otherwise is free to tell programs their cards.
    pub fn limit_to(&self, cards: &[&Card], draft: &mut Draft, spec: &Spec) -> Result<bool> {
        let others =
            |names: Vec<&str>| names.into_iter().filter(|name| gpu(name).is_none()).collect::<Vec<_>>().join(",");
        let uuids: Vec<String> = cards.iter().map(|card| card.uuid.to_string()).collect();
        if cards.is_empty() {
            for hooks in ["/hooks/prestart", CREATE_HOOKS] {
                draft.remove(hooks, |hook| is_toolkit_hook(path_at(hook, "path")));
            }
        }

        for (name, list) in self.accepts.annotations(spec) {
            let pointer = format!("/annotations/{}", name.replace('~', "~0").replace('/', "~1"));
            match others(in_lists([list])) {
                others if others.is_empty() => draft.unset(&pointer),
                others => draft.set(&pointer, others.into())?,
            }
        }

        remove_gpu_mounts(draft);
        for uuid in uuids.iter().filter(|_| self.has_gpu_mounts(spec)) {
            draft.add(MOUNTS, bind("/dev/null".as_ref(), &Path::new(GRANT_MOUNTS).join(uuid), &["bind", "ro"]))?;
        }

        if cards.is_empty() && !(self.edits_bundle && self.accepts.reads_variables(spec)) {
            return Ok(false);
        }
        let list = match others(self.accepts.in_variables(spec)) {
            _ if !cards.is_empty() => uuids.join(","),
            others if others.is_empty() => "void".into(),
            others => others,
        };
        let names = self.accepts.variables(spec);
        names.iter().try_for_each(|name| draft.set_variable(name, &list))?;
        Ok(names.contains(&VISIBLE_DEVICES))
    }
}

/// Removes the mounts by which the device plugin names GPUs.
pub fn remove_gpu_mounts(draft: &mut Draft) {
    draft.remove(MOUNTS, |mount| {
        Mount::deserialize(mount).ok().and_then(|mount| in_mount(&mount)).is_some_and(|name| gpu(&name).is_some())
    });
}

/// The file that this program of the toolkit reads. The GPU operator installs it as a script that names one beside it.
fn config_of(program: &Path, variable: impl Fn(&str) -> Option<OsString>) -> PathBuf {
    let variable = |name| variable(name).filter(|path| !path.is_empty()).map(PathBuf::from);
    let beside = program.canonicalize().ok().map(|program| program.with_file_name(".config").join(CONFIG));
    (beside.filter(|file| file.exists()))
        .or_else(|| variable("NVIDIA_CTK_CONFIG_FILE_PATH"))
        .unwrap_or_else(|| variable("XDG_CONFIG_HOME").unwrap_or("/etc".into()).join(CONFIG))
}

/// A hook has the runtime's variables only if its entry gives it none.
fn hooks_config(hook: &Hook) -> PathBuf {
    let words: Vec<&str> = hook.args().iter().flatten().flat_map(|argument| argument.splitn(2, '=')).collect();
    if let Some(pair) = words.windows(2).find(|pair| matches!(pair[0], "-config" | "--config")) {
        return pair[1].into();
    }
    config_of(hook.path(), |name| match hook.env().as_deref() {
        None | Some([]) => std::env::var_os(name),
        Some(entries) => {
            entries.iter().rev().find_map(|entry| entry.strip_prefix(name)?.strip_prefix('=')).map(Into::into)
        }
    })
}

fn read(file: &Path) -> Result<DocumentMut> {
    let describe = || format!("cannot read the config of NVIDIA's toolkit, {}", file.display());
    let config = match std::fs::read_to_string(file) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(DocumentMut::new()),
        text => text
            .context(describe)?
            .parse()
            .map_err(|error: toml_edit::TomlError| error.message().trim().to_owned())
            .context(describe),
    };
    config.map_err(|error| error.with_cure("correct it, since it says which containers may have a GPU"))
}
