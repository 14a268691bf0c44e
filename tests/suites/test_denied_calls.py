"""Where a system call of the limiter's own is denied, a program is limited, or has no GPU and is told why."""

import pytest

from harness.programs import CUDA, build

pytestmark = pytest.mark.simulated("NVIDIA's libcuda needs some of these calls itself, and fails without a word")

# It asks for more than its slice by both routes. With DENIED, it first makes a context and denies itself that call.
PROGRAM = r"""
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
int main() {
    size_t block, size = (size_t)3 << 30;
#ifdef DENIED
    start_cuda(RTLD_NOW);
    struct sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, DENIED, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, 2, &(struct sock_fprog){4, code})) return 4;
#else
    void *context;
    cuda = dlopen("libcuda.so.1", RTLD_NOW);
    if (CALL(cuInit, 0) || CALL(cuDevicePrimaryCtxRetain, &context, 0) || CALL(cuCtxSetCurrent, context))
        return !printf("no GPU");
#endif
    if (!CALL(cuMemAlloc_v2, &block, size) || !CALL(cuMemAllocManaged, &block, size, 1)) return !printf("no limit");
    printf(CALL(cuMemAlloc_v2, &block, size / 16) ? "no GPU" : "limited");
}
"""

# The runtime, the loader and the simulated driver need some of the calls too, so those are denied only for arguments
# that the limiter passes: a path with no flags, and F_DUPFD_CLOEXEC.
DENIED_BY_A_PROFILE = {
    "fstat": ([], "no GPU"),
    "newfstatat": ([{"index": 3, "op": "SCMP_CMP_EQ", "value": 0}], "no GPU"),
    "getpid": ([], "no GPU"),
    "fcntl": ([{"index": 1, "op": "SCMP_CMP_EQ", "value": 1030}], "no GPU"),
    "madvise": ([], "no GPU"),
    "getrandom": ([], "limited"),
    "poll": ([], "limited"),
    "set_robust_list": ([], "limited"),
}


def outcome(bundle, call):
    result = bundle.run("program")
    if result.stdout == "no GPU":
        assert "gpuslice: refused the GPU" in result.stderr and call in result.stderr
    return result.stdout


@pytest.mark.parametrize("call", DENIED_BY_A_PROFILE)
def test_a_profile_that_denies_a_call_gives_a_limit_or_no_gpu_and_a_message(machine, call):
    conditions, expected = DENIED_BY_A_PROFILE[call]
    bundle = machine.bundle(memory="2Gi")
    rule = {"names": [call], "action": "SCMP_ACT_ERRNO", "args": conditions}
    bundle.spec["linux"]["seccomp"] = {"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]}
    # The runtime then loads the profile last.
    bundle.spec["process"]["noNewPrivileges"] = True
    build(bundle.rootfs / "bin/program", CUDA + PROGRAM)

    assert outcome(bundle, call) == expected


@pytest.mark.parametrize("call", ["fstat", "fcntl", "openat", "madvise", "poll", "rt_sigprocmask"])
def test_so_does_a_program_that_denies_itself_one_after_cuda_has_started(machine, call):
    bundle = machine.bundle(memory="2Gi")
    build(bundle.rootfs / "bin/program", CUDA + PROGRAM, f"-DDENIED=SYS_{call}")

    assert outcome(bundle, call) == ("no GPU" if call == "fstat" else "limited")


def test_a_limiter_that_cannot_get_ahead_of_another_mmap_refuses_cuda(machine):
    bundle = machine.bundle(memory="2Gi")
    # One page made readable and writable, as only the limiter asks for here.
    conditions = [{"index": index, "op": "SCMP_CMP_EQ", "value": value} for index, value in ((1, 4096), (2, 3))]
    rule = {"names": ["mprotect"], "action": "SCMP_ACT_ERRNO", "args": conditions}
    bundle.spec["linux"]["seccomp"] = {"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]}
    own = "long syscall(long, ...); int munmap(long at, long length) { return syscall(SYS_munmap, at, length); }"
    build(bundle.rootfs / "bin/program", CUDA + PROGRAM + own, "-rdynamic")

    assert outcome(bundle, "mprotect") == "no GPU"
