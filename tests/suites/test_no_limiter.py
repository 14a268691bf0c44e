"""A program that has not loaded the limiter gets no CUDA, however it came to miss it."""

from pathlib import Path

import pytest

from harness import UNKNOWN, WORKLOAD, GiB, oci
from harness.programs import CUDA, build, need

STARTS_UVM = """
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/ioctl.h>
int main() {
    long request[2] = {0};
    int uvm = open("/dev/nvidia-uvm", O_RDWR);
    printf("%d", uvm >= 0 && ioctl(uvm, 0x30000001, request) && errno == EPERM);
}
"""


def has_nvml_and_no_cuda(workload):
    # In this order: once the real NVML has started behind the limiter, so does libcuda, and it is then limited.
    return workload.attempt("context", 0)["error"] == UNKNOWN and bool(workload.do("nvml")["cards"])


def test_under_run_a_program_that_misses_the_limiter_gets_no_cuda_and_its_sibling_does(machine):
    sibling = machine.run(memory="1Gi")
    stray = sibling.spawn()
    stray.do("deepbind")

    assert has_nvml_and_no_cuda(stray)
    assert oci.is_held_to(sibling, 1 * GiB)


def test_nor_does_one_that_the_engine_adds_later(machine):
    bundle = machine.bundle(memory="1Gi")
    bundle.start()
    stray = bundle.exec("--user", "1000:1000")
    stray.do("deepbind")

    assert has_nvml_and_no_cuda(stray)
    assert oci.is_held_to(bundle.exec(), 1 * GiB)


def test_a_program_in_a_chroot_gets_no_cuda(machine):
    bundle = machine.bundle(memory="1Gi")
    machine.call(["cp", "-a", bundle.rootfs, machine.folder / "jail"])
    jail = (machine.folder / "jail").rename(bundle.rootfs / "jail")
    for folder in ("dev", "proc", "sys"):
        (jail / folder).mkdir()
    for program in ("sh", "mount", "chroot"):
        bundle.add_program(program)
    for capabilities in bundle.spec["process"]["capabilities"].values():
        capabilities += ["CAP_SYS_ADMIN", "CAP_SYS_CHROOT"]
    oci.set_variables(bundle, LD_LIBRARY_PATH="/dev/gpuslice-driver/lib")
    script = "for folder in dev proc sys; do mount --rbind /$folder /jail/$folder; done; exec chroot /jail workload"

    assert has_nvml_and_no_cuda(bundle.launch("sh", "-ec", script))


def test_a_program_in_a_sandbox_with_no_etc_gets_no_cuda(machine):
    sandbox = [need("bwrap"), "--dev-bind", "/", "/", "--tmpfs", "/etc"]
    driver = ["--setenv", "LD_LIBRARY_PATH", "/dev/gpuslice-driver/lib"]

    assert has_nvml_and_no_cuda(machine.run(*sandbox, *driver, WORKLOAD, memory="1Gi"))


def test_libcuda_in_a_namespace_of_its_own_gets_no_cuda(machine):
    main = 'int main() { cuda = dlmopen(LM_ID_NEWLM, "libcuda.so.1", RTLD_NOW); printf("%d", CALL(cuInit, 0)); }'
    program = build(machine.folder / "program", CUDA + main, "-ldl")

    assert machine.gpuslice("run", "--memory", "1Gi", "--", program).stdout == str(UNKNOWN)


def test_a_deeply_bound_plugin_that_is_the_first_to_need_libcuda_gets_no_cuda(machine):
    bundle = machine.bundle(memory="1Gi")
    stub = build(machine.folder / "stub.so", "int cuInit() {}", "-shared", "-Wl,-soname,libcuda.so.1")
    build(bundle.rootfs / "plugin.so", "int cuInit(int); int start() { return cuInit(0); }", "-shared", "-fPIC", stub)
    main = 'int main() { cuda = dlopen("/plugin.so", RTLD_NOW | RTLD_DEEPBIND); printf("%d", CALL(start)); }'
    build(bundle.rootfs / "bin/program", CUDA + main, "-ldl")

    assert bundle.run("program").stdout == str(UNKNOWN)


@pytest.mark.parametrize("kind", ["static", "musl"])
def test_a_program_without_glibcs_loader_is_denied_the_request_that_cuda_starts_with(machine, kind):
    bundle = machine.bundle(memory="1Gi")
    if kind == "static":
        build(bundle.rootfs / "bin/program", STARTS_UVM, "-static")
    else:
        (machine.folder / "program.c").write_text(STARTS_UVM)
        machine.call([need("musl-gcc"), "-o", bundle.rootfs / "bin/program", machine.folder / "program.c"])
        bundle.add_file(Path("/lib/ld-musl-x86_64.so.1"))

    assert bundle.run("program").stdout == "1"


def test_code_that_copies_the_mark_is_not_stopped(machine):
    """It is what the guard is for."""
    rogue = machine.run(memory="1Gi")
    rogue.do("forge")

    assert rogue.with_context().can_take(1 * GiB)


def test_a_hook_refuses_to_follow_a_shim_that_adds_no_rule(machine):
    bundle = machine.bundle(memory="1Gi")
    older = f'sed -i s/GPUSLICE_MARK=/OTHER=/ {bundle.path}/config.json; exec runc "$@"'
    machine.configure(runtime=oci.script(machine.folder / "next", older))

    assert bundle.run(check=False).returncode != 0
    assert "of different releases" in oci.logged_errors(bundle)
