"""The limiter as a guest in programs that load libraries, or end, in unusual ways."""

import shutil
import subprocess
from pathlib import Path

import pytest

from harness import GiB
from harness.engines.tools import Unavailable, glibc_2_17

CUDA = """
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

static void *cuda;
#define CALL(name, ...) ((int (*)())dlsym(cuda, #name))(__VA_ARGS__)

static void start_cuda(int flags) {
    void *context;
    cuda = dlopen("libcuda.so.1", flags);
    if (!cuda || CALL(cuInit, 0) || CALL(cuDevicePrimaryCtxRetain, &context, 0) || CALL(cuCtxSetCurrent, context))
        exit(3);
}
"""


@pytest.fixture
def build(machine):
    if not shutil.which("cc"):
        pytest.skip("needs cc")

    def build(output: Path, source, *options):
        output.parent.mkdir(parents=True, exist_ok=True)
        subprocess.run(["cc", "-std=gnu11", "-o", output, "-xc", "-", *options], input=source, text=True, check=True)

    return build


def test_a_program_that_loads_cuda_with_deep_binding_as_julia_does_is_limited(machine, build):
    bundle = machine.bundle(memory="2Gi")
    main = """int main() {
        size_t free, total, block;
        start_cuda(RTLD_LAZY | RTLD_DEEPBIND);
        CALL(cuMemGetInfo_v2, &free, &total);
        printf("%zu %d", total, CALL(cuMemAlloc_v2, &block, (size_t)3 << 30));
    }"""
    build(bundle.rootfs / "bin/program", CUDA + main)

    assert bundle.run("program").stdout == f"{2 * GiB} 2"


def test_other_libraries_keep_deep_binding_and_the_programs_own_search_path(machine, build):
    bundle = machine.bundle(memory="2Gi")
    plugin = 'const char *who() { return "plugin"; } const char *ask() { return who(); }'
    build(bundle.rootfs / "plugins/plugin.so", plugin, "-shared", "-fPIC")
    main = """const char *who() { return "program"; }
    int main() { puts(((char *(*)())dlsym(dlopen("plugin.so", RTLD_NOW | RTLD_DEEPBIND), "ask"))()); }"""
    build(bundle.rootfs / "bin/program", CUDA + main, "-rdynamic", "-Wl,--enable-new-dtags,-rpath,$ORIGIN/../plugins")

    assert bundle.run("program").stdout == "plugin\n"


def test_on_glibc_2_17_a_module_of_a_program_with_no_libdl_can_load_libraries(machine, build):
    try:
        sysroot = glibc_2_17()
    except Unavailable as reason:
        pytest.skip(str(reason))
    bundle = machine.bundle(memory="2Gi")
    for name in ("ld-linux-x86-64.so.2", "libc.so.6", "libdl.so.2", "libm.so.6"):
        bundle.add_file(sysroot / "lib64" / name, f"/old/{name}")
    old = ["-nostdlib", f"-L{bundle.rootfs}/old", "-Wl,--disable-new-dtags,-rpath,/old", "-l:libc.so.6"]
    module = """void *dlopen(const char *, int); int puts(const char *);
    __attribute__((constructor)) void load() { puts(dlopen("libm.so.6", 2) ? "loaded" : "failed"); }"""
    build(bundle.rootfs / "old/module.so", module, "-shared", "-fPIC", *old, "-l:libdl.so.2")
    # As glibc loads a name service.
    main = """void *__libc_dlopen_mode(const char *, int); void exit(int);
    __attribute__((force_align_arg_pointer)) void _start() { exit(!__libc_dlopen_mode("/old/module.so", 2)); }"""
    build(bundle.rootfs / "bin/program", main, *old, "-Wl,--dynamic-linker,/old/ld-linux-x86-64.so.2")

    result = bundle.run("program")

    assert (result.stdout, result.stderr) == ("loaded\n", "")


@pytest.mark.simulated("NVIDIA's libcuda promises nothing of exit in a signal handler")
def test_exit_from_a_signal_handler_in_the_middle_of_an_allocation_does_not_hang(machine, build):
    bundle = machine.bundle(memory="2Gi")
    main = """#include <signal.h>
    #include <sys/wait.h>
    #include <unistd.h>
    static void end(int signal) { exit(0); }
    int main() {
        int ended = 0, status;
        for (int round = 0; round < 100; round++) {
            if (!fork()) {
                start_cuda(RTLD_NOW);
                signal(SIGALRM, end);
                ualarm(1000 + 7 * round, 0);
                for (size_t block;;) CALL(cuMemAlloc_v2, &block, (size_t)3 << 30);
            }
            ended += wait(&status) > 0 && status == 0;
        }
        printf("%d", ended);
    }"""
    build(bundle.rootfs / "bin/program", CUDA + main)

    assert bundle.run("program").stdout == "100"
