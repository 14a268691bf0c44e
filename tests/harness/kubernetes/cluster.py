"""The daemons of the cluster, and its chart."""

import contextlib
import json
import os
import signal
import subprocess
import textwrap
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

from harness.common import BIN, eventually
from harness.engines import Containerd, Host, images, tools
from harness.kubernetes.api import Api

CHART = tools.CHECKOUT / "configs/helm/gpuslice"
NAMESPACE = "gpuslice"
NODE = "node"
RESOURCE = "gpuslice.dev/memory"

_AGENT = BIN.parent / "quick/gpuslice-agent"
# Both are addresses of the private loopback. The first is the service `kubernetes`, so pods need no proxy to reach it.
_API_ADDRESS = "10.96.0.1"
_NODE_ADDRESS = "10.97.0.1"
_TOKEN = "tests"
# The kubelet wants these. It is shown stand-ins, and told to fail rather than write one.
_SYSCTLS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1000000,
    "kernel/keys/root_maxbytes": 25000000,
}
_CONTROLLERS = (
    "daemonset,deployment,replicaset,job,endpoint,garbagecollector,resourcequota,serviceaccount,root-ca-cert-publisher"
)


def _cgroup_parents() -> set[Path]:
    return {*Path("/sys/fs/cgroup").glob("*/k8s.io"), *Path("/sys/fs/cgroup").glob("k8s.io")}


class Cluster:
    """With no CNI, every pod has to use the node's network."""

    def __init__(self, host: Host) -> None:
        if not _AGENT.exists():
            raise tools.Unavailable("needs the agent: run make agent")
        self.host = host
        self.folder = host.folder / "cluster"
        self.kubeconfig = self.folder / "kubeconfig"
        self.api = Api(self.folder / "api.sock")
        self.containerd = Containerd(host)
        self._programs = tools.kubernetes()
        self._daemons: dict[str, tuple[int, tuple[object, ...], Callable[[], object]]] = {}
        self._cgroups_before = _cgroup_parents()
        self.folder.mkdir()

    def __enter__(self) -> Self:
        self._prepare_node()
        self._start_containerd()
        self._start_control_plane()
        self._start_kubelet()
        return self

    def __exit__(self, *_: object) -> None:
        """The containers end with the host's namespaces. Their cgroups are the machine's, and would stay."""
        containers = [bundle.name for bundle in self.host.path("/run/test-containerd-2").glob("*.task/k8s.io/*")]

        def remove_cgroups() -> None:
            for parent in _cgroup_parents():
                for group in [*(parent / name for name in containers), *({parent} - self._cgroups_before)]:
                    with contextlib.suppress(OSError):
                        group.rmdir()

        self.host.machine.cleanup.callback(remove_cgroups)

    def _write(self, name: str, content: object) -> Path:
        path = self.folder / name
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    def _start(self, name: str, *args: object, ready: Callable[[], object] = lambda: True) -> None:
        log = self.folder / f"{name}.log"
        log.write_text("")
        pid = self.host.daemon([self._programs / name, *args], log, lambda: log.stat().st_size and ready())
        self._daemons[name] = pid, args, ready

    def stop(self, name: str) -> None:
        pid = self._daemons[name][0]
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: not Path(f"/proc/{pid}").exists(), f"{name} has ended")

    def start_again(self, name: str) -> None:
        _, args, ready = self._daemons[name]
        self._start(name, *args, ready=ready)

    def _prepare_node(self) -> None:
        for address in (_API_ADDRESS, _NODE_ADDRESS):
            self.host.call(["ip", "address", "add", f"{address}/32", "dev", "lo"])
        self.host.call(["mount", "-t", "tmpfs", "tmpfs", "/var/log"])
        for name, value in _SYSCTLS.items():
            if Path("/proc/sys", name).exists():
                self.host.call(["mount", "--bind", self._write(Path(name).name, f"{value}\n"), f"/proc/sys/{name}"])

    def _start_containerd(self) -> None:
        """Under a stand-in for systemd, which starts it again when the chart has ended it."""
        daemon, networks = self.containerd, self.folder / "cni"
        networks.mkdir()
        # No pod uses it, but a node with no network config never becomes ready.
        self._write("cni/none.conflist", {"cniVersion": "1.0.0", "name": "none", "plugins": [{"type": "loopback"}]})
        with daemon.config.open("a") as config:
            config.write(f'\n[plugins."io.containerd.cri.v1.runtime".cni]\nconf_dir = "{networks}"\n')
        self.first_engine_config = daemon.config.read_text()
        self.containerd_starts = self.folder / "containerd-starts"
        supervisor = f"while :; do containerd --config {daemon.config} & echo $! >>{self.containerd_starts}; wait; done"
        self.host.daemon(
            ["sh", "-c", supervisor],
            daemon.folder / "log",
            ready=lambda: daemon.socket.exists() and daemon.ctr("version", check=False).returncode == 0,
            env={"PATH": daemon.search_path},
        )
        packed = self.host.machine.call([tools.CHECKOUT / "packaging/image.sh", self.folder, BIN, _AGENT])
        for archive in (images.pause().write(self.folder), images.standard().write(self.folder), packed.stdout.strip()):
            daemon.import_archive(Path(archive))

    def _start_control_plane(self) -> None:
        key, authority = self.folder / "accounts.key", self.folder / "certificates/apiserver.crt"
        self.host.call(["openssl", "genrsa", "-out", key, "2048"])
        server = {"server": f"https://{_API_ADDRESS}", "certificate-authority": str(authority)}
        kubeconfig = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "tests", "cluster": server}],
            "users": [{"name": "tests", "user": {"token": _TOKEN}}],
            "contexts": [{"name": "tests", "context": {"cluster": "tests", "user": "tests"}}],
            "current-context": "tests",
        }
        self._write("kubeconfig", kubeconfig).chmod(0o600)
        client = f"--kubeconfig={self.kubeconfig}"

        # Its data is in memory, so that it never waits for a disk.
        self._start("etcd", "--data-dir=/run/etcd")
        self._start(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            f"--advertise-address={_API_ADDRESS}",
            "--secure-port=443",
            "--service-cluster-ip-range=10.96.0.0/24",
            f"--cert-dir={authority.parent}",
            f"--token-auth-file={self._write('tokens', f'{_TOKEN},admin,admin,system:masters')}",
            "--authorization-mode=RBAC",
            "--service-account-issuer=https://kubernetes.default.svc",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--allow-privileged",
            "--kubelet-preferred-address-types=InternalIP",
            # The controller that takes this taint off again is not run.
            "--disable-admission-plugins=TaintNodesByCondition",
            "--feature-gates=MutatingAdmissionPolicy=true",
            "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
            ready=lambda: authority.with_suffix(".key").exists(),
        )
        self._start("kubectl", client, "proxy", f"--unix-socket={self.folder}/api.sock")
        self.wait_for_api()
        alone = (client, "--leader-elect=false", "--secure-port=0")
        self._start("kube-scheduler", *alone)
        self._start(
            "kube-controller-manager",
            *alone,
            f"--controllers={_CONTROLLERS}",
            f"--root-ca-file={authority}",
            f"--flex-volume-plugin-dir={self.folder}/plugins",
        )

    def wait_for_api(self) -> None:
        def is_ready() -> bool:
            with contextlib.suppress(Exception):
                return self.api.text("GET", "/readyz") == "ok"
            return False

        eventually(is_ready, f"the API server is ready (see {self.folder}/kube-apiserver.log)")

    def _start_kubelet(self) -> None:
        settings = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "containerRuntimeEndpoint": f"unix://{self.containerd.socket}",
            "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
            "protectKernelDefaults": True,
            "cgroupsPerQOS": False,
            "enforceNodeAllocatable": [],
            "failSwapOn": False,
            "failCgroupV1": False,
            "makeIPTablesUtilChains": False,
            "localStorageCapacityIsolation": False,
            # However full the machine's disk is, no image is removed and no pod evicted.
            "imageGCHighThresholdPercent": 100,
            "evictionHard": {"memory.available": "0%"},
            "volumePluginDir": f"{self.folder}/plugins",
            "resolvConf": "",
        }
        self._start(
            "kubelet",
            f"--kubeconfig={self.kubeconfig}",
            f"--config={self._write('kubelet.json', settings)}",
            f"--root-dir={self.folder}/kubelet",
            f"--cert-dir={self.folder}/kubelet/pki",
            f"--hostname-override={NODE}",
            f"--node-ip={_NODE_ADDRESS}",
            "--node-labels=gpuslice.dev/enabled=true",
            ready=lambda: self.api.find(f"/api/v1/nodes/{NODE}"),
        )

    def kubectl(self, *args: object) -> list[str]:
        """The command line, to be run through the machine."""
        return self.host.enter([self._programs / "kubectl", f"--kubeconfig={self.kubeconfig}", *args])

    def helm(self, *args: object, check: bool = True) -> subprocess.CompletedProcess[str]:
        command = [self._programs / "helm", f"--kubeconfig={self.kubeconfig}", f"--namespace={NAMESPACE}", *args]
        return self.host.call(command, check=check)

    def install(self, values: Mapping[str, Any]) -> None:
        """Installs or upgrades the chart, with every path in the machine's own folder."""
        restart = f"""
            old=$(tail -n 1 {self.containerd_starts})
            kill $old
            while [ "$(tail -n 1 {self.containerd_starts})" = $old ]; do sleep 0.1; done
        """
        ours = {
            "engine": {"config": str(self.containerd.config), "restartCommand": textwrap.dedent(restart)},
            "installDir": str(self.folder / "installed"),
            "config": self.host.machine.settings,
            "hostNetwork": True,
        }
        files = [f"--values={self._write(f'values-{at}.json', part)}" for at, part in enumerate([ours, values])]
        self.helm("upgrade", "--install", "--create-namespace", *files, "gpuslice", CHART)

    def own_pod(self) -> Any:
        """The DaemonSet's pod, once it is up to date and ready."""

        def rolled_out() -> Any:
            daemons = self.api.get(f"/apis/apps/v1/namespaces/{NAMESPACE}/daemonsets/gpuslice")
            wanted = {"observedGeneration": daemons["metadata"]["generation"], "updatedNumberScheduled": 1}
            pods = self.api.get(f"/api/v1/namespaces/{NAMESPACE}/pods")["items"]
            return (wanted | {"numberReady": 1}).items() <= daemons["status"].items() and len(pods) == 1 and pods[0]

        return eventually(rolled_out, "gpuslice's pod is ready")

    def node(self) -> Any:
        return self.api.get(f"/api/v1/nodes/{NODE}")

    def wait_for_figure(self, figure: str) -> None:
        eventually(lambda: self.node()["status"]["allocatable"].get(RESOURCE) == figure, f"the node offers {figure}")

    def report(self) -> str:
        """What a failed test shows: the warnings, and the logs of the chart's containers."""
        events = (self.api.find("/api/v1/events?fieldSelector=type=Warning") or {}).get("items", [])
        events.sort(key=lambda event: int(event["metadata"]["resourceVersion"]))
        lines = [f"{event['involvedObject']['name']}: {event['message']}" for event in events[-15:]]
        for log in sorted(self.host.path("/var/log/pods").glob(f"{NAMESPACE}_*/*/*.log")):
            lines += [f"{log.parent.name}: {line}" for line in log.read_text().splitlines()[-15:]]
        return "\n".join(lines)
