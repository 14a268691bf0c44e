"""A limit holds where something else defines `mmap`, `munmap` or `ioctl` ahead of the limiter."""

import pytest

from harness import OUT_OF_MEMORY, UNKNOWN, GiB, MiB
from harness.programs import CUDA, build, library

RAW_CALLS = """
#include <sys/syscall.h>
long syscall(long, ...);
long mmap(long a, long b, int c, int d, int e, long f) { return syscall(SYS_mmap, a, b, c, d, e, f); }
long mmap64(long a, long b, int c, int d, int e, long f) { return syscall(SYS_mmap, a, b, c, d, e, f); }
int munmap(long at, long length) { return syscall(SYS_munmap, at, length); }
int ioctl(int fd, long request, long argument) { return syscall(SYS_ioctl, fd, request, argument); }
"""

TAKES = """
int main() {
    size_t block, most = (size_t)1 << 30;
    start_cuda(RTLD_LAZY);
    printf("%d ", CALL(cuMemAlloc_v2, &block, most));
    printf("%d", CALL(cuMemAllocManaged, &block, most, 1));
    for (int round = 0; round < 4; round++)
        if (CALL(cuMemAllocManaged, &block, most / 4, 1) || CALL(cuMemFree_v2, block)) return 4;
}
"""


def test_managed_memory_under_tcmalloc_is_held(machine):
    tcmalloc = library("libtcmalloc_minimal.so.4", "GPUSLICE_TEST_TCMALLOC")
    tenant = machine.run(memory="1Gi").spawn("env", f"LD_PRELOAD={tcmalloc}").with_context()
    assert str(tcmalloc.resolve()) in tenant.do("status")["mapped"]

    assert tenant.attempt("take", "managed", 1 * GiB)["error"] == UNKNOWN
    for _ in range(4):
        tenant.do("free", tenant.take(256 * MiB, "managed"))


@pytest.mark.parametrize("links", [False, True], ids=["dlopen", "linked"])
@pytest.mark.parametrize("where", ["executable", "LD_PRELOAD"])
def test_a_program_with_raw_calls_of_its_own_is_limited(machine, where, links):
    bundle = machine.bundle(memory="1Gi")
    stub = build(machine.folder / "stub.so", "", "-shared", "-Wl,-soname,libcuda.so.1")
    options = ["-ldl", "-rdynamic", *(["-Wl,--no-as-needed", stub] if links else [])]
    build(bundle.rootfs / "bin/program", CUDA + TAKES + (RAW_CALLS if where == "executable" else ""), *options)
    if where == "LD_PRELOAD":
        build(bundle.rootfs / "raw.so", RAW_CALLS, "-shared", "-fPIC")
        bundle.spec["process"]["env"].append("LD_PRELOAD=/raw.so")

    assert bundle.run("program").stdout == f"{OUT_OF_MEMORY} {UNKNOWN}"


@pytest.mark.simulated("it stands in for libcuda itself")
@pytest.mark.parametrize("linking", ["-Wl,-z,lazy", "-Wl,-z,now,-z,relro", "-fno-plt"])
def test_it_holds_however_libcuda_was_linked(machine, linking):
    bundle = machine.bundle(memory="1Gi")
    libcuda = """#include <fcntl.h>
    #include <sys/ioctl.h>
    #include <sys/mman.h>
    int maps(long size) {
        long request[2] = {0};
        int uvm = open("/dev/nvidia-uvm", O_RDWR);
        ioctl(uvm, 0x30000001, request);
        return mmap(0, size, PROT_READ, MAP_SHARED, uvm, 0) != MAP_FAILED;
    }"""
    build(bundle.rootfs / "renamed.so", libcuda, "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", linking)
    main = """int main() {
        cuda = dlopen("/renamed.so", RTLD_LAZY);
        printf("%d %d", CALL(maps, 2L << 30), CALL(maps, 2L << 20));
    }"""
    build(bundle.rootfs / "bin/program", CUDA + main + RAW_CALLS.rpartition("int ioctl")[0], "-rdynamic")

    assert bundle.run("program").stdout == "0 1"


def test_a_wrapper_of_ioctl_that_passes_calls_on_keeps_seeing_them(machine):
    tracer = """#define _GNU_SOURCE
    #include <dlfcn.h>
    #include <unistd.h>
    int ioctl(int fd, unsigned long request, void *argument) {
        if ((request >> 8 & 0xff) == 'F' && (request & 0xff) == 0x2b) write(2, "a", 1);
        return ((int (*)(int, unsigned long, void *))dlsym(RTLD_NEXT, "ioctl"))(fd, request, argument);
    }"""
    bundle = machine.bundle(memory="1Gi")
    build(bundle.rootfs / "tracer.so", tracer, "-shared", "-fPIC", "-ldl")
    build(bundle.rootfs / "bin/program", CUDA + TAKES, "-ldl")
    bundle.spec["process"]["env"].append("LD_PRELOAD=/tracer.so")

    result = bundle.run("program")

    assert result.stdout == f"{OUT_OF_MEMORY} {UNKNOWN}" and "a" * 10 in result.stderr
