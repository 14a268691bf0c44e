//! What holds for every engine.

use std::path::Path;

use clap::ValueEnum;

use super::*;
use crate::testing::Host;

fn config_of(engine: Engine) -> String {
    engine.default_config(&Host::with(&[])).unwrap().display().to_string()
}

#[test]
fn missing_and_empty_files_are_installed_into_and_uninstalled_from() {
    for &engine in Engine::value_variants() {
        let config = config_of(engine);
        for files in [&[][..], &[(&*config, "")], &[(&*config, " \r\n")], &[(&*config, "\u{feff}")]] {
            let mut host = Host::with(files);
            assert_eq!(host.registered(engine), None);
            host.install(engine).unwrap();
            assert!(host.registered(engine).unwrap().starts_with("/usr/bin/gpuslice-"), "{engine}");
            host.uninstall(engine).unwrap();
            assert_eq!(host.registered(engine), None);
        }
    }
}

#[test]
fn uninstalling_what_was_never_installed_changes_nothing() {
    for &engine in Engine::value_variants() {
        assert!(Host::with(&[]).uninstall(engine).unwrap().changes.is_empty(), "{engine}");
    }
}

#[test]
fn a_file_saved_on_windows_keeps_its_bom_and_line_endings() {
    for (engine, text) in [
        (Engine::Docker, "{\n  \"debug\": true\n}\n"),
        (Engine::Containerd, "# mine\nversion = 2\n"),
        (Engine::K3s, "{{ template \"base\" . }}\n# mine\n"),
        (Engine::Rke2, "{{ template \"base\" . }}\n# mine\n"),
        (Engine::CriO, "# mine\n[crio.runtime]\n"),
    ] {
        let (config, saved) = (config_of(engine), format!("\u{feff}{}", text.replace('\n', "\r\n")));
        let mut host = Host::with(&[(&config, &saved)]);
        host.install(engine).unwrap();
        let edited = host.text(&config);
        assert!(edited.starts_with('\u{feff}') && !edited.replace("\r\n", "").contains('\n'), "{edited:?}");
        host.uninstall(engine).unwrap();
        assert_eq!(host.text(&config), saved);
    }
}

#[test]
fn a_config_of_its_own_reaches_the_shim_through_a_launcher_and_the_hook_through_a_variable() {
    let mut host = Host::with(&[]);
    host.setup.config = Some("/srv/my config.toml".into());
    host.install(Engine::CriO).unwrap();
    assert_eq!(host.registered(Engine::CriO).as_deref(), Some("/etc/crio/gpuslice-runtime.sh"));
    assert!(host.text("/etc/crio/gpuslice-runtime.sh").contains("GPUSLICE_CONFIG='/srv/my config.toml'\n"));
    host.install(Engine::Podman).unwrap();
    assert!(host.text(&config_of(Engine::Podman)).contains("\"GPUSLICE_CONFIG=/srv/my config.toml\""));
}

#[test]
fn the_snippets_in_configs_are_what_install_writes() {
    const K3S: &str = "/var/lib/rancher/k3s/agent/etc/containerd/config.toml";
    const CONTAINERD: &str = "/etc/containerd/config.toml";
    for (snippet, engine, files) in [
        ("docker/daemon.json", Engine::Docker, &[][..]),
        ("containerd/config-v2.toml", Engine::Containerd, &[]),
        ("containerd/config-v3.toml", Engine::Containerd, &[(CONTAINERD, "version = 3\n")]),
        ("k3s/config.toml.tmpl", Engine::K3s, &[(K3S, "version = 2\n")]),
        ("k3s/config-v3.toml.tmpl", Engine::K3s, &[(K3S, "version = 3\n")]),
        ("hooks.d/gpuslice.json", Engine::Podman, &[]),
        ("cri-o/99-gpuslice.conf", Engine::CriO, &[]),
    ] {
        let written = Host::with(files).install(engine).unwrap().changes.remove(0).after.unwrap();
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../configs").join(snippet);
        if std::env::var_os("UPDATE_CONFIGS").is_some() {
            std::fs::write(&path, &written).unwrap();
        }
        assert_eq!(std::fs::read_to_string(&path).unwrap(), written, "{snippet}: UPDATE_CONFIGS=1 rewrites it");
    }
}
