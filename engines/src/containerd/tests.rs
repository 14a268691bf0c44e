use super::*;
use crate::Engine::Containerd;
use crate::testing::Host;

const MAIN: &str = "/etc/containerd/config.toml";
const V2: &str = "plugins.'io.containerd.grpc.v1.cri'.containerd";
const V3: &str = "plugins.'io.containerd.cri.v1.runtime'.containerd";

fn handler_in(host: &Host, file: &str, version: u64, name: &str) -> Value {
    let settings: Value = toml_edit::de::from_str(host.text(file)).unwrap();
    toml::get(&settings, &handler_path(version, name)).cloned().unwrap_or_default()
}

fn installed(files: &[(&str, &str)]) -> Host {
    let mut host = Host::with(files);
    host.install(Containerd).unwrap();
    host
}

#[test]
fn the_handler_is_in_the_configs_own_version_and_copies_the_default_handlers_options() {
    for (version, cri) in [(2, V2), (3, V3), (4, V3)] {
        let before = format!(
            "# ours\nversion = {version}\n[{cri}.runtimes.runc]\npod_annotations = ['cdi.k8s.io/*']\n\
             [{cri}.runtimes.runc.options]\nSystemdCgroup = true # kubelet's driver\n# the end\n"
        );
        let mut host = installed(&[(MAIN, &before)]);
        let ours = handler_in(&host, MAIN, version, HANDLER);
        assert_eq!(ours["runtime_type"], RUNC_SHIM);
        assert_eq!(ours["options"], json!({"SystemdCgroup": true, "BinaryName": "/usr/bin/gpuslice-runtime"}));
        assert_eq!(strings(&ours["pod_annotations"]).take(2).collect::<Vec<_>>(), ["cdi.k8s.io/*", OURS]);
        assert!(host.text(MAIN).starts_with(&before));
        host.uninstall(Containerd).unwrap();
        assert_eq!(host.text(MAIN), before);
    }
}

#[test]
fn the_handler_goes_into_the_last_import_that_has_cris_table() {
    let main =
        format!("version = 2\nimports = ['./conf.d/*.toml']\n[{V2}.runtimes.runc.options]\nSystemdCgroup = true\n");
    let nvidia = format!("imports = ['../config.toml']\n[{V2}.runtimes.nvidia]\nruntime_type = '{RUNC_SHIM}'\n");
    let import = "/etc/containerd/conf.d/50-nvidia.toml";
    let mut host = installed(&[(MAIN, &main), (import, &nvidia), ("/etc/containerd/conf.d/60.toml", "[debug]\n")]);
    assert_eq!(host.text(MAIN), main);
    assert_eq!(handler_in(&host, import, 2, HANDLER)["options"]["SystemdCgroup"], true);
    host.uninstall(Containerd).unwrap();
    assert_eq!(host.text(import), nvidia);
}

#[test]
fn a_version_2_config_with_no_handlers_keeps_runc() {
    let mut host = installed(&[(MAIN, "version = 2\n")]);
    assert_eq!(handler_in(&host, MAIN, 2, "runc"), built_in_runc());
    host.uninstall(Containerd).unwrap();
    assert_eq!(host.text(MAIN), "version = 2\n");
}

#[test]
fn a_default_handler_of_another_kind_is_not_copied() {
    let config = format!(
        "version = 3\n[{V3}]\ndefault_runtime_name = 'kata'\n[{V3}.runtimes.kata]\nruntime_type = 'io.containerd.kata.v2'\n\
         options.ConfigPath = '/k'\n[{V3}.runtimes.runc]\noptions.SystemdCgroup = true\n"
    );
    let options = &handler_in(&installed(&[(MAIN, &config)]), MAIN, 3, HANDLER)["options"];
    assert_eq!(*options, json!({"SystemdCgroup": true, "BinaryName": "/usr/bin/gpuslice-runtime"}));
}

#[test]
fn nvidias_runtime_as_the_default_is_named_as_the_next_runtime() {
    let config = format!(
        "version = 3\n[{V3}]\ndefault_runtime_name = 'nvidia'\nruntimes.nvidia.options.BinaryName = '/x/nvidia-container-runtime'\n"
    );
    let notes = Host::with(&[(MAIN, &config)]).install(Containerd).unwrap().notes;
    assert!(notes[0].contains("runtime = \"/x/nvidia-container-runtime\""), "{notes:?}");
}

#[test]
fn a_handler_written_by_hand_is_completed_and_its_faults_are_named() {
    let config = format!(
        "version = 3\n[{V3}.runtimes.runc]\nsnapshotter = ''\noptions.SystemdCgroup = true\n\
         [{V3}.runtimes.gpuslice]\nsnapshotter = 'zfs'\npod_annotations = ['mine/*']\n"
    );
    let mut host = Host::with(&[(MAIN, &config)]);
    let faults = |host: &Host| super::Containerd.faults(host, Path::new(MAIN)).unwrap();
    assert_eq!(faults(&host).len(), 4);
    host.install(Containerd).unwrap();
    assert_eq!(faults(&host), Vec::<String>::new());
    let ours = handler_in(&host, MAIN, 3, HANDLER);
    assert_eq!((&ours["snapshotter"], &ours["pod_annotations"][0]), (&json!("zfs"), &json!("mine/*")));
}

#[test]
fn the_cgroup_driver_follows_the_default_handler_back_too() {
    let mut host = installed(&[(MAIN, &format!("version = 3\n[{V3}.runtimes.runc]\noptions.SystemdCgroup = true\n"))]);
    host.set(MAIN, host.text(MAIN).replacen("options.SystemdCgroup = true\n", "", 1));
    assert_eq!(host.faults(Containerd).len(), 1);
    host.install(Containerd).unwrap();
    assert_eq!(host.faults(Containerd).len(), 0);
}

#[test]
fn as_the_default_handler_it_keeps_its_own_cgroup_driver() {
    let config = format!(
        "version = 3\n[{V3}]\ndefault_runtime_name = 'gpuslice'\n[{V3}.runtimes.runc]\n\
         [{V3}.runtimes.gpuslice]\noptions.SystemdCgroup = true\n"
    );
    let host = installed(&[(MAIN, &config)]);
    assert!(uses_systemd(&handler_in(&host, MAIN, 3, HANDLER)) && host.faults(Containerd).is_empty());
}

#[test]
fn configs_that_cannot_be_edited_are_refused_with_the_line_and_the_cause() {
    for (text, wanted) in [
        ("# docker\ndisabled_plugins = ['cri']\n", "line 2: with no `version`"),
        ("version\u{a0}= 2\n", "no-break"),
        ("version = 1\n", "line 1: gpuslice does not edit config version 1"),
        ("\nversion = '2'\n", "line 2: version = \"2\" is none of"),
        ("version = 2\n\n[plugins\n", "line 3: unclosed table"),
    ] {
        let error = Host::with(&[(MAIN, text)]).install(Containerd).unwrap_err().to_string();
        assert!(error.contains(wanted), "{error}");
    }
}

#[test]
fn the_default_handler_is_not_uninstalled() {
    let mut host = installed(&[(MAIN, &format!("version = 3\n[{V3}]\ndefault_runtime_name = 'gpuslice'\n"))]);
    assert!(host.uninstall(Containerd).unwrap_err().to_string().contains("default_runtime_name"));
}
