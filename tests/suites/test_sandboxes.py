"""A program in a sandbox, or with a loader of its own, finds the driver and is limited."""

import json
from pathlib import Path

import pytest

from harness import OUT_OF_MEMORY, WORKLOAD, GiB, MiB, oci
from harness.programs import CUDA, build, need

# The simulated kernel's folder goes where the driver's nodes go.
PASS_NODES = 'for node in /dev/nvidia* /dev/gpuslice-sim; do set -- --dev-bind-try "$node" "$node" "$@"; done'
TOPS = " ".join(f"--ro-bind-try /{top} /{top}" for top in ("usr", "etc", "lib", "lib64", "sys"))
NIX_GLIBC = "/nix/store/0000-glibc/lib"


@pytest.mark.parametrize(
    "files",
    ["--bind / /", "--ro-bind / /", f"{TOPS} --ro-bind {WORKLOAD} {WORKLOAD} --unshare-all"],
    ids=["all", "all-read-only", "the-system-alone"],
)
def test_a_sandbox_with_a_new_dev_shares_the_limit_and_prints_nothing(machine, files):
    script = machine.folder / "sandbox"
    oci.script(script, f'{PASS_NODES}\nexec {need("bwrap")} {files} --proc /proc --dev /dev --chdir / "$@"')
    outside = machine.run(memory="3Gi").with_context()
    outside.take(1 * GiB)

    inside = outside.spawn(script).with_context()

    assert inside.do("info")["total"] == 3 * GiB and inside.can_take(512 * MiB)
    assert outside.stderr == ""
    assert not inside.can_take(1 * GiB)


def test_all_else_in_a_read_only_sandbox_is_read_only(machine):
    sandbox = [need("bwrap"), "--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev"]

    mounts = machine.gpuslice("run", "--memory", "1Gi", "--", *sandbox, "cat", "/proc/mounts").stdout

    seen = {line.split()[1]: line.split()[3] for line in mounts.splitlines()}
    writable = [path for path, options in seen.items() if options.startswith("rw")]
    ours = sorted(path for path in writable if not path.startswith(("/dev", "/proc")))
    assert ours == ["/etc/.gpuslice/ledger", "/etc/.gpuslice/swap"]


def nix_bundle(machine):
    """With a copy of the host's loader that, as Nix's does, reads another preload list and another cache."""
    bundle = machine.bundle(memory="2Gi")
    loader = Path("/lib64/ld-linux-x86-64.so.2").read_bytes()
    changes = {b"/etc/ld.so.preload\0\0\0\0\0": b"/etc/ld-nix.so.preload\0", b"/etc/ld.so.cache": b"/nix/ld.so.cache"}
    for old, new in changes.items():
        if old not in loader:
            pytest.skip("needs a loader with room for the name of Nix's preload list")
        loader = loader.replace(old, new)
    (machine.folder / "ld.so").write_bytes(loader)
    (machine.folder / "ld.so").chmod(0o755)
    bundle.add_file(machine.folder / "ld.so", f"{NIX_GLIBC}/ld.so")
    return bundle


@pytest.mark.parametrize("links", [False, True], ids=["dlopen", "linked"])
def test_a_program_built_with_nix_finds_the_driver_and_is_limited(machine, links):
    bundle = nix_bundle(machine)
    main = """int main() {
        size_t free, total, block;
        start_cuda(RTLD_NOW);
        CALL(cuMemGetInfo_v2, &free, &total);
        printf("%zu %d", total, CALL(cuMemAlloc_v2, &block, (size_t)3 << 30));
    }"""
    stub = build(machine.folder / "stub.so", "", "-shared", "-Wl,-soname,libcuda.so.1")
    linked = ["-Wl,--no-as-needed,-rpath,/run/opengl-driver/lib", stub] if links else []
    build(bundle.rootfs / "bin/program", CUDA + main, "-ldl", f"-Wl,--dynamic-linker,{NIX_GLIBC}/ld.so", *linked)

    assert bundle.run("program").stdout == f"{2 * GiB} {OUT_OF_MEMORY}"


def test_it_finds_nvml_too_and_keeps_the_images_own_preloads(machine):
    bundle = nix_bundle(machine)
    build(bundle.rootfs / "theirs.so", "", "-shared")
    (bundle.rootfs / "etc/ld-nix.so.preload").write_text("/theirs.so\n")

    result = bundle.run(f"{NIX_GLIBC}/ld.so", "/bin/workload", "nvml", "status")

    nvml, status = map(json.loads, result.stdout.splitlines())
    assert [card["total"] for card in nvml["cards"]] == [2 * GiB]
    assert "/theirs.so" in status["mapped"] and result.stderr == ""
