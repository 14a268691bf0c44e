//! What a container needs for its slice, as plain data. How that reaches a runtime is up to a writer, such as the shim.

#![forbid(unsafe_code)]

use std::path::{Path, PathBuf};

use gpuslice_model::application::VISIBLE_DEVICES;
use gpuslice_model::cards::{Card, DriverFile};
use gpuslice_model::request::Names;
use gpuslice_region::mark::{MARK_VARIABLE, MARKED};

use crate::config::PATH_VARIABLE;
use crate::driver::nodes::DeviceNode;
use crate::runtime::{HOOK, ROOT_ARGUMENT};

pub const USR_BIN: &str = "/usr/bin";

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Edits {
    /// Each must be there, and may be read and written.
    pub nodes: Vec<DeviceNode>,
    pub mounts: Vec<Mount>,
    /// Each takes the place of any that has its name.
    pub variables: Vec<(&'static str, String)>,
    pub hooks: Hooks,
}

/// A file of the host, which the container may only read.
#[derive(Debug, PartialEq, Eq)]
pub struct Mount {
    pub source: PathBuf,
    pub destination: PathBuf,
}

/// Both run on the host.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Hooks {
    /// Once the container's mounts are made, and before its root is changed.
    pub create: Hook,
    /// Once it has ended.
    pub stop: Hook,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Hook {
    pub path: PathBuf,
    pub args: Vec<String>,
    /// Never empty, or the hook would inherit the runtime's.
    pub env: Vec<String>,
}

/// What the hook is, and what it must be told.
pub struct HookSetup<'a> {
    pub program: &'a Path,
    pub config_file: Option<&'a Path>,
    /// The `--root` under which the shim reserved. `None` if there is no shim, and so no seccomp rule either.
    pub runtime_root: Option<&'a Path>,
}

/// A slice's cards, and what the container has so far.
pub struct Gpus<'a> {
    pub cards: Vec<&'a Card>,
    pub nodes: Vec<DeviceNode>,
    pub driver: Driver<'a>,
    pub variables: &'a Names,
}

/// How the container comes by the driver's files.
pub enum Driver<'a> {
    /// It has them already.
    Present,
    /// NVIDIA's toolkit is about to add them.
    ByToolkit,
    /// They are to be mounted. The libraries go below `folder` whatever the image's layout, and the hook enters them in
    /// the loader's cache.
    Missing { folder: &'a Path, libraries: &'a [DriverFile], programs: Vec<(&'a DriverFile, ProgramFolder)> },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ProgramFolder {
    /// The hook links it there.
    UsrBin,
    /// `/usr` is not the container's own, so variables lead to the driver's folders.
    Ours,
}

/// A container's edits. A pod's sandbox has no `gpus`, and gets only the hooks.
pub fn edits(gpus: Option<&Gpus>, hook: &HookSetup) -> Edits {
    let mut edits = Edits { hooks: hooks(hook), ..Edits::default() };
    let Some(gpus) = gpus else { return edits };
    // Even where NVIDIA's hook makes the nodes: a rule that is not in the spec is lost at `systemctl daemon-reload`.
    edits.nodes.clone_from(&gpus.nodes);

    // Some programs read their cards from this. The shim leaves it out where NVIDIA's toolkit would act on it.
    let uuids: Vec<String> = gpus.cards.iter().map(|card| card.uuid.to_string()).collect();
    edits.variables.push((VISIBLE_DEVICES, uuids.join(",")));

    let Driver::Missing { folder, libraries, programs } = &gpus.driver else { return edits };
    let (lib, bin) = (folder.join("lib"), folder.join("bin"));
    let mount = |file: &DriverFile, to: &Path| Mount { source: file.path.clone(), destination: to.join(&file.name) };
    let asked = libraries.iter().filter(|library| library.capability.is_asked(gpus.variables));
    edits.mounts.extend(asked.map(|library| mount(library, &lib)));
    edits.mounts.extend(programs.iter().map(|(program, _)| mount(program, &bin)));
    if programs.iter().any(|(_, place)| *place == ProgramFolder::Ours) {
        edits.variables.extend(search_paths(gpus.variables, &lib, &bin));
    }
    edits
}

/// For a `/usr` that can take no links. Linkers, and programs such as ollama, search these as well as the usual folders.
fn search_paths(variables: &Names, lib: &Path, bin: &Path) -> impl Iterator<Item = (&'static str, String)> {
    let path = variables.get("PATH").map(|path| ("PATH", format!("{}:{path}", bin.display())));
    let last_in = |name| match variables.get(name).filter(|theirs| !theirs.is_empty()) {
        Some(theirs) => (name, format!("{theirs}:{}", lib.display())),
        None => (name, lib.display().to_string()),
    };
    path.into_iter().chain(["LD_LIBRARY_PATH", "LIBRARY_PATH"].map(last_in))
}

fn hooks(setup: &HookSetup) -> Hooks {
    let config = format!("{PATH_VARIABLE}={}", setup.config_file.unwrap_or("".as_ref()).display());
    let root = setup.runtime_root.map(|root| format!("{ROOT_ARGUMENT}{}", root.display()));
    // By this the hook knows that the shim's seccomp rule is one that its limiter passes.
    let mark = root.is_some().then(|| format!("{MARK_VARIABLE}={MARKED}"));
    let hook = |more: Option<String>| Hook {
        path: setup.program.into(),
        args: [HOOK.into()].into_iter().chain(root.clone()).collect(),
        env: [config.clone()].into_iter().chain(more).collect(),
    };
    Hooks { create: hook(mark), stop: hook(None) }
}

#[cfg(test)]
mod tests {
    use gpuslice_model::testing;

    use super::*;

    fn setup(runtime_root: Option<&'static str>) -> HookSetup<'static> {
        let (program, config_file) = ("/bin/gpuslice-hook".as_ref(), Some("/c.toml".as_ref()));
        HookSetup { program, config_file, runtime_root: runtime_root.map(Path::new) }
    }

    fn of(driver: Driver, variables: &[(&str, &str)]) -> Edits {
        let inventory = testing::inventory(&[16, 24]);
        let variables = variables.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        let node = DeviceNode { path: "/dev/nvidia0".into(), host_path: "/d/nvidia0".into(), major: 195, minor: 0 };
        let gpus = Gpus { cards: inventory.cards.iter().collect(), nodes: vec![node], driver, variables: &variables };
        let edits = edits(Some(&gpus), &setup(Some("/r")));
        assert_eq!(edits.nodes, gpus.nodes);
        edits
    }

    #[test]
    fn a_sandbox_gets_only_the_hooks() {
        let edits = edits(None, &setup(Some("/r")));
        assert!(edits.nodes.is_empty() && edits.mounts.is_empty() && edits.variables.is_empty());
        assert_eq!(edits.hooks.create.args, ["gpuslice-hook", "--runtime-root=/r"]);
        assert_eq!(edits.hooks.create.env, ["GPUSLICE_CONFIG=/c.toml".into(), format!("{MARK_VARIABLE}={MARKED}")]);
        assert_eq!(edits.hooks.stop.env, ["GPUSLICE_CONFIG=/c.toml"]);
    }

    #[test]
    fn with_no_shim_the_hook_is_not_told_of_one() {
        let Hooks { create, stop } = edits(None, &setup(None)).hooks;
        assert_eq!(create.args, ["gpuslice-hook"]);
        assert_eq!(create, stop);
    }

    #[test]
    fn the_variable_names_the_slices_cards_whatever_it_said() {
        let cards = testing::inventory(&[16, 24]).cards;
        let (all, uuids) =
            ([(VISIBLE_DEVICES, "all")], [(VISIBLE_DEVICES, format!("{},{}", cards[0].uuid, cards[1].uuid))]);
        assert_eq!(of(Driver::Present, &all).variables, uuids);
        assert_eq!(of(Driver::Present, &[]).variables, uuids);
        assert_eq!(of(Driver::ByToolkit, &all).mounts, []);
    }

    #[test]
    fn path_changes_only_for_a_program_that_is_not_in_usr_bin() {
        let file = |name: &str| DriverFile {
            name: name.into(),
            path: Path::new("/host").join(name),
            capability: Default::default(),
        };
        let (libraries, smi) = ([file("libcuda.so.1")], file("nvidia-smi"));
        let with = |place| {
            let driver =
                Driver::Missing { folder: "/d".as_ref(), libraries: &libraries, programs: vec![(&smi, place)] };
            of(driver, &[("PATH", "/bin"), ("LD_LIBRARY_PATH", "/x"), ("LIBRARY_PATH", "")])
        };
        let mount = |source: &str, destination: &str| Mount { source: source.into(), destination: destination.into() };
        let library = || mount("/host/libcuda.so.1", "/d/lib/libcuda.so.1");

        let (usual, ours) = (with(ProgramFolder::UsrBin), with(ProgramFolder::Ours));
        assert_eq!(usual.mounts, ours.mounts);
        assert_eq!(usual.variables[1..], []);
        assert_eq!(ours.mounts, [library(), mount("/host/nvidia-smi", "/d/bin/nvidia-smi")]);
        let paths = [("PATH", "/d/bin:/bin"), ("LD_LIBRARY_PATH", "/x:/d/lib"), ("LIBRARY_PATH", "/d/lib")];
        assert!(ours.variables.ends_with(&paths.map(|(name, value)| (name, value.into()))));
    }
}
