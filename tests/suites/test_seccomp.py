"""The rule that denies CUDA and graphics without the limiter holds under any seccomp profile, and changes nothing else of it."""

import ctypes
import errno
import json

import pytest

from harness import UNKNOWN, GiB, oci
from harness.programs import build

UNMARKED = 0x3000_0001
MARKED = 0x6770_736C << 32 | UNMARKED
HEAP_CONTROL = 0xC0B8_464A
DENIED = [UNMARKED, HEAP_CONTROL]
TIOCSTI, TIOCLINUX = 0x5412, 0x541C
ARCHITECTURES = ["SCMP_ARCH_X86_64", "SCMP_ARCH_X86", "SCMP_ARCH_X32"]

# For each request, the errno of a 64-bit call and of a 32-bit one. Past the filter, both give EBADF.
PROBE = r"""
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>
int main(int count, char **words) {
    while (*++words) {
        unsigned long request = strtoul(*words, 0, 10);
        int narrow;
        __asm__ volatile("int $0x80" : "=a"(narrow) : "a"(54), "b"(99), "c"(request & 0xffffffff), "d"(0)
                         : "r8", "r9", "r10", "r11", "memory");
        syscall(SYS_ioctl, 99, request, &narrow);
        printf("%d %d\n", errno, -narrow);
    }
}
"""

# The errno of a graphics library's request, which the limiter passes on.
ASKS_FOR_HEAP = r"""
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/ioctl.h>
int main() {
    long request[23] = {0};
    printf("%d", ioctl(open("/dev/nvidiactl", O_RDWR), 0xc0b8464a, request) ? errno : 0);
}
"""


def every_call():
    resolve = ctypes.CDLL("libseccomp.so.2").seccomp_syscall_resolve_num_arch
    resolve.restype = ctypes.c_char_p
    return [name.decode() for number in range(500) if (name := resolve(0, number))]


def rule(action, *conditions, names=("ioctl",), **more):
    """A condition is an operator and its values for the request, with another argument's index in front if need be."""
    full = [condition if isinstance(condition[0], int) else (1, *condition) for condition in conditions]
    args = [
        {"index": index, "op": f"SCMP_CMP_{op}", "value": value, "valueTwo": sum(two)}
        for index, op, value, *two in full
    ]
    return {"names": list(names), "action": f"SCMP_ACT_{action}", **({"args": args} if args else {}), **more}


def profile(default, *rules, **more):
    return {"defaultAction": f"SCMP_ACT_{default}", "architectures": ARCHITECTURES, "syscalls": list(rules), **more}


def allowing(*rules, default="ERRNO", **more):
    """All other calls are allowed by name, and `ioctl` as the rules say."""
    return profile(default, rule("ALLOW", names=[name for name in every_call() if name != "ioctl"]), *rules, **more)


def driver_requests():
    sizes = {0x29: [16], 0x2A: [32], 0x2B: [32, 48], 0x34: [28], 0x35: [24], 0x4A: [184]}
    return [0xC000_4600 | size << 16 | number for number, each in sizes.items() for size in each]


PROFILES = {
    "none": lambda: None,
    "empty": dict,
    "as-dockers": lambda: profile("ERRNO", rule("ALLOW", names=every_call()), defaultErrnoRet=1),
    "as-podmans": lambda: profile(
        "ERRNO", rule("ERRNO", names=["swapon"], errnoRet=1), rule("ALLOW", names=every_call()), defaultErrnoRet=38
    ),
    "kills-by-default": lambda: allowing(rule("ALLOW"), default="KILL_PROCESS"),
    "logs-by-default": lambda: profile("LOG", rule("ALLOW", names=["ioctl", "read"])),
    "logs-ioctl": lambda: profile("ALLOW", rule("LOG")),
    "repeats-the-default": lambda: profile("ALLOW", rule("ALLOW"), rule("ERRNO", ("EQ", TIOCSTI), errnoRet=13)),
    "denies-two": lambda: profile("ALLOW", rule("ERRNO", ("EQ", TIOCSTI), ("EQ", TIOCLINUX))),
    "denies-under-a-mask": lambda: profile("ALLOW", rule("ERRNO", ("MASKED_EQ", 0xFFFF_FFFF, TIOCSTI))),
    "denies-a-descriptor": lambda: profile("ALLOW", rule("ERRNO", (0, "EQ", 77), errnoRet=13)),
    "has-a-silenced-rule": lambda: allowing(rule("ERRNO", ("EQ", TIOCSTI), errnoRet=13), rule("ALLOW")),
    "allows-all-but-one": lambda: allowing(rule("ALLOW", ("NE", TIOCSTI))),
    "allows-all-but-a-high-one": lambda: allowing(rule("ALLOW", ("NE", 0x8008_1272)), default="LOG"),
    "allows-two-ranges": lambda: allowing(rule("ALLOW", ("LT", TIOCSTI), ("GT", TIOCLINUX))),
    "allows-up-to": lambda: allowing(rule("ALLOW", ("LE", 0xF000_0000))),
    "allows-under-a-mask": lambda: allowing(rule("ALLOW", ("MASKED_EQ", 0x1000, 0))),
    "allows-some-descriptors": lambda: allowing(rule("ALLOW", (0, "LT", 1000))),
    "lists-requests": lambda: allowing(
        *(rule("ALLOW", ("EQ", request)) for request in [UNMARKED, *range(0x100), *driver_requests()])
    ),
}


def under(machine, seccomp, **request):
    bundle = machine.bundle(**request)
    if seccomp is not None:
        bundle.spec["linux"]["seccomp"] = seccomp
    return bundle


@pytest.mark.simulated("the profiles that list requests list the simulated driver's")
@pytest.mark.parametrize("name", PROFILES)
def test_only_the_limiter_starts_cuda_and_every_other_request_fares_as_before(machine, name):
    plain, sliced = under(machine, PROFILES[name]()), under(machine, PROFILES[name](), memory="2Gi")
    plain.add_file(build(sliced.rootfs / "bin/probe", PROBE), "/bin/probe")
    build(sliced.rootfs / "bin/heap", ASKS_FOR_HEAP)
    edges = [near + step for near in (1, *DENIED, TIOCSTI, TIOCLINUX, 0x8008_1272, 0xF000_0000) for step in (-1, 0, 1)]
    others = {*edges, *(request ^ 1 << bit for request in DENIED for bit in range(32)), 0xFFFF_FFFF} - {*DENIED}
    requests = [*DENIED, *others, *(request | 0xFFFF_FFFF << 32 for request in others)]
    before = plain.run("probe", *requests).stdout.splitlines()

    assert oci.is_held_to(sliced.start(), 2 * GiB)
    after = sliced.call("exec", sliced.id, "probe", *requests).stdout.splitlines()
    stray = sliced.exec()
    stray.do("deepbind")

    assert stray.attempt("context", 0)["error"] == UNKNOWN
    assert before[:2] == [f"{errno.EBADF} {errno.EBADF}"] * 2 and str(errno.EBADF) not in " ".join(after[:2]).split()
    assert sliced.call("exec", sliced.id, "heap").stdout != f"{errno.EPERM}"
    assert dict(zip(map(hex, requests[2:]), after[2:], strict=True)) == dict(
        zip(map(hex, requests[2:]), before[2:], strict=True)
    )


@pytest.mark.parametrize("no_new_privileges", [False, True])
def test_a_filter_where_there_was_none_leaves_setuid_programs_as_they_were(machine, no_new_privileges):
    bundle = machine.bundle(memory="1Gi")
    bundle.spec["process"] |= {"user": {"uid": 1000, "gid": 1000}, "noNewPrivileges": no_new_privileges}
    bundle.add_program("id")
    (bundle.rootfs / "bin/id").chmod(0o4755)

    assert bundle.run("id", "-u").stdout == ("1000\n" if no_new_privileges else "0\n")


@pytest.mark.parametrize(
    ("seccomp", "words"),
    [
        (profile("ALLOW", rule("ERRNO", ("EQ", UNMARKED))), "SCMP_ACT_ERRNO for the ioctl request 0x30000001"),
        (profile("ALLOW", rule("KILL", ("GT", 0xFFFF_FFFF))), f"{MARKED:#x}"),
        (profile("ERRNO", rule("ALLOW", ("NE", 1 << 40))), "0x10000000000"),
        (profile("ALLOW", rule("FUTURE")), "SCMP_ACT_FUTURE"),
        (profile("ALLOW", rule("ERRNO", ("FUTURE", 1))), "SCMP_CMP_FUTURE"),
        (None, "run.oci.seccomp_bpf_data"),
    ],
    ids=["denies-cuda", "denies-the-mark", "wide-value", "unknown-action", "unknown-operator", "compiled"],
)
def test_a_profile_that_cannot_take_the_rule_is_refused_by_name(machine, seccomp, words):
    bundle = under(machine, seccomp, memory="1Gi")
    if seccomp is None:
        bundle.spec["annotations"][words] = "AAAA"

    assert bundle.run(check=False).returncode != 0
    assert "seccomp profile" in oci.logged_errors(bundle) and words in oci.logged_errors(bundle)
    assert oci.leftovers(machine) == []


@pytest.mark.parametrize("name", ["none", "as-dockers", "allows-all-but-one"])
def test_a_bundle_that_is_used_again_with_no_request_has_its_own_profile_back(machine, name):
    bundle = under(machine, PROFILES[name](), memory="1Gi")
    original = json.dumps(bundle.spec["linux"].get("seccomp"))
    bundle.run()
    bundle.spec = oci.edited(bundle) | {"annotations": {}}
    assert json.dumps(bundle.spec["linux"]["seccomp"]) != original

    bundle.run()

    assert json.dumps(oci.edited(bundle)["linux"].get("seccomp")) == original
