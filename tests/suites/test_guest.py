"""The limiter as a guest in other people's programs, however they load libraries, allocate, or end."""

import shutil

import pytest

from harness import WORKLOAD, GiB, MiB, oci
from harness.engines.tools import Unavailable, glibc_2_17
from harness.programs import CUDA, build, library


def test_a_program_that_loads_cuda_with_deep_binding_as_julia_does_is_limited(machine):
    bundle = machine.bundle(memory="2Gi")
    main = """int main() {
        size_t free, total, block;
        start_cuda(RTLD_LAZY | RTLD_DEEPBIND);
        CALL(cuMemGetInfo_v2, &free, &total);
        printf("%zu %d", total, CALL(cuMemAlloc_v2, &block, (size_t)3 << 30));
    }"""
    build(bundle.rootfs / "bin/program", CUDA + main)

    assert bundle.run("program").stdout == f"{2 * GiB} 2"


def test_other_libraries_keep_deep_binding_and_the_programs_own_search_path(machine):
    bundle = machine.bundle(memory="2Gi")
    plugin = 'const char *who() { return "plugin"; } const char *ask() { return who(); }'
    build(bundle.rootfs / "plugins/plugin.so", plugin, "-shared", "-fPIC")
    main = """const char *who() { return "program"; }
    int main() { puts(((char *(*)())dlsym(dlopen("plugin.so", RTLD_NOW | RTLD_DEEPBIND), "ask"))()); }"""
    build(bundle.rootfs / "bin/program", CUDA + main, "-rdynamic", "-Wl,--enable-new-dtags,-rpath,$ORIGIN/../plugins")

    assert bundle.run("program").stdout == "plugin\n"


def test_on_glibc_2_17_a_module_of_a_program_with_no_libdl_can_load_libraries(machine):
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
def test_exit_from_a_signal_handler_in_the_middle_of_an_allocation_does_not_hang(machine):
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
                // Not in the loop: exit takes the loader's lock, as dlsym does.
                int (*allocate)() = dlsym(cuda, "cuMemAlloc_v2");
                signal(SIGALRM, end);
                ualarm(1000 + 7 * round, 0);
                for (size_t block;;) allocate(&block, (size_t)3 << 30);
            }
            ended += wait(&status) > 0 && status == 0;
        }
        printf("%d", ended);
    }"""
    build(bundle.rootfs / "bin/program", CUDA + main)

    assert bundle.run("program").stdout == "100"


def test_the_programs_signals_and_umask_are_left_alone(machine):
    def seen(workload):
        workload.with_context().take(64 * MiB)
        workload.do("launch", 1000, 1)
        status = workload.do("status")["status"]
        # glibc takes signals 32 and 33 for itself when a process starts a thread.
        return status["Umask"], int(status["SigBlk"], 16), int(status["SigCgt"], 16) & ~(0b11 << 31)

    script = f"umask 027; exec {WORKLOAD}"
    bare = machine.start(["sh", "-c", script], machine.driver_env)

    assert seen(machine.run("sh", "-c", script, memory="2Gi", compute=50)) == seen(bare)


def test_a_jvm_runs_undisturbed(machine):
    if not shutil.which("java"):
        pytest.skip("needs java")

    sliced = machine.gpuslice("run", "--memory", "2Gi", "--", "java", "-version")

    assert sliced.stderr == machine.call(["java", "-version"]).stderr


def test_jemalloc_runs_undisturbed_and_limited(machine):
    jemalloc = library("libjemalloc.so.2")
    tenant = machine.run(memory="2Gi").spawn("env", f"LD_PRELOAD={jemalloc}")

    assert any("jemalloc" in file for file in tenant.do("status")["mapped"])
    assert oci.is_held_to(tenant, 2 * GiB)
    tenant.do("free", tenant.take(256 * MiB, "managed"))
    assert tenant.do("fork-many", 4)["succeeded"] == 4


def test_a_shell_in_an_image_with_no_cuda_prints_nothing_extra(machine):
    bundle = machine.bundle(memory="2Gi")
    bundle.add_program("bash")

    result = bundle.run("bash", "-c", "echo hello | (read -r word; echo $word)")

    assert (result.stdout, result.stderr) == ("hello\n", "")
