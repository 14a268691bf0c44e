"""Vulkan, OpenGL, OpenCL and optical flow find the driver in an image that has only the loaders, and keep to a slice."""

import shutil
import signal
import sys
from itertools import pairwise
from statistics import median

import pytest

from harness import OUT_OF_MEMORY, TIMEOUT, GiB, MiB, eventually, graphics, oci
from harness.daemon import Daemon, verdicts
from harness.graphics import BLOCK, EGL, VULKAN, opened
from harness.rates import SECOND, now, rate, whole_periods

pytestmark = pytest.mark.real("the simulated driver has no graphics; CI replays their traces")

# What the driver keeps unseen for a Vulkan process, with room to spare.
UNSEEN = 48 * MiB

DROPS_SECCOMP = """
import json, sys
spec = json.load(open(sys.argv[1]))
spec["linux"].pop("seccomp", None)
json.dump(spec, open(sys.argv[1], "w"))
"""


@pytest.fixture
def tenant(request):
    if request.param.missing:
        pytest.skip(request.param.missing)
    return request.param


def each(*tenants):
    return pytest.mark.parametrize("tenant", tenants, ids=lambda tenant: tenant.name, indirect=True)


def with_no_limiter(bundle):
    """As in a chroot or a sandbox that has an `/etc` of its own."""
    for program in ("sh", "mount"):
        bundle.add_program(program)
    for capabilities in bundle.spec["process"]["capabilities"].values():
        capabilities.append("CAP_SYS_ADMIN")
    script = 'mount --bind /dev/null /etc/ld.so.preload; exec "$@"'
    return bundle.launch("sh", "-ec", script, "sh", *bundle.spec["process"]["args"])


@pytest.mark.whole_card
@each(*graphics.ALL)
def test_two_programs_are_shown_the_limit_and_keep_to_it_together(machine, tenant, record_property):
    limit = 3 * GiB
    bundle = tenant.bundle(machine, memory="3Gi")
    first = opened(bundle.launch())
    second = opened(machine.start(bundle.command("exec", bundle.id, *tenant.command)))
    first.do("fill", GiB // BLOCK)

    refusal = second.attempt("fill", limit // BLOCK)["error"]

    record_property("on_card_mib", machine.used() / MiB)
    assert second.do("info")["total"] == limit
    # OpenGL puts what does not fit into host memory.
    assert refusal == OUT_OF_MEMORY or tenant is EGL
    assert limit - 4 * BLOCK <= machine.used() <= limit + 2 * UNSEEN
    for program in (first, second):
        assert program.do("work", now() + SECOND // 5)["ends"]


@pytest.mark.whole_card
@each(*graphics.CAPPED)
def test_a_busy_program_gets_its_cap(machine, tenant, record_property):
    program = opened(tenant.bundle(machine, memory="2Gi", compute=25).launch())
    start = now() + 2 * SECOND
    stop = start + whole_periods(1.5)

    ends = program.do("work", stop)["ends"]

    # The first batches run before the gate closes.
    batch = median(later - earlier for earlier, later in pairwise(ends[:10]))
    share = 100 * rate(ends, start, stop) * batch / SECOND
    record_property("share", share)
    assert 12 <= share <= 33


@each(VULKAN, EGL)
def test_a_program_that_misses_the_limiter_gets_no_gpu(machine, tenant, record_property):
    reply = with_no_limiter(tenant.bundle(machine, memory="1Gi")).attempt("context")

    record_property("failed", reply.get("call"))
    # It is told so, and is not left to draw nothing.
    assert reply["error"] and reply["call"] != "batch_was_right"


@each(VULKAN, EGL)
def test_where_the_kernel_does_not_stop_such_a_program_the_guard_does(machine, tenant):
    bundle = tenant.bundle(machine, memory="1Gi")
    script = f"{sys.executable} -c '{DROPS_SECCOMP}' {bundle.path}/config.json; exec {shutil.which('runc')} \"$@\""
    machine.configure(runtime=oci.script(machine.folder / "next", script))
    Daemon(machine)
    stray = opened(with_no_limiter(bundle))

    stray.send("fill", 2 * GiB // BLOCK)

    assert stray.process.wait(TIMEOUT) == 128 + signal.SIGKILL
    (event,) = eventually(lambda: verdicts(machine), "the kill has its event")
    assert (event["kind"], event["id"]) == ("killed", bundle.id)
