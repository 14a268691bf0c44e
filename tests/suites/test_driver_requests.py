"""What the limiter makes of single requests, sent as libcuda would send them."""

import errno

import pytest

from harness.programs import build

SENDS = r"""
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
int main(int count, char **words) {
    long request[64] = {0};
    errno = 0;
    ioctl(open(words[1], O_RDWR), strtoul(words[2], 0, 10), request);
    printf("%d %ld", errno, request[0]);
}
"""


def send(bundle, node, request):
    """The errno, and the first word of the request's struct afterwards."""
    build(bundle.rootfs / "bin/send", SENDS)
    return [int(word) for word in bundle.run("send", node, request).stdout.split()]


def test_hmm_is_off_in_a_slice_that_begins_with_no_memory_limit(machine):
    _, flags = send(machine.bundle(compute=50), "/dev/nvidia-uvm", 0x3000_0001)

    assert flags & 1


@pytest.mark.simulated("a real driver refuses an unknown size just as the limiter does")
@pytest.mark.parametrize(
    ("number", "allowed", "passes"),
    [(0x2A, False, False), (0x2A, True, True), (0x2B, True, False), (0x4A, True, False), (0xD3, True, False)],
    ids=["control", "allowed-control", "alloc", "heap", "wrapped"],
)
def test_an_unknown_layout_passes_only_where_it_is_allowed_and_can_take_no_memory(machine, number, allowed, passes):
    machine.configure(allow_unchecked_driver=allowed)

    error, _ = send(machine.bundle(memory="2Gi"), "/dev/nvidiactl", 0xC000_4600 | 200 << 16 | number)

    assert error == (errno.ENOTTY if passes else errno.EINVAL)
