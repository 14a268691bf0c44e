"""Past a slice's sixteenth process, a robust futex stands in for each one's lock. The account must not change."""

import ctypes
import errno
import mmap
import os
import signal
import struct
from contextlib import contextmanager

import pytest

from harness import GiB, MiB, eventually

FIRST_WITH_A_FUTEX = 16
THREAD_ID = (1 << 30) - 1
LIBC = ctypes.CDLL(None, use_errno=True)


def join(parent, size=2 * MiB):
    process = parent.spawn()
    process.do("device", 0)
    process.take(size, "unmapped")
    return process


def futex_offset(slot):
    return 8 * (512 + 40 * slot + 3)


def is_alive(ledger, slot):
    return struct.unpack_from("<Q", ledger, futex_offset(slot))[0] & THREAD_ID != 0


@pytest.fixture
def parent(machine):
    """The first of 32 processes in a slice with room for one block of 1 GiB, and not for two."""
    parent = machine.run(memory="2Gi")
    parent.do("device", 0)
    parent.take(2 * MiB, "unmapped")
    for _ in range(31):
        join(parent)
    return parent


@pytest.fixture
def ledger(parent):
    with open(f"/proc/{parent.host_pid()}/root/dev/gpuslice/ledger", "r+b") as file, mmap.mmap(file.fileno(), 0) as map:
        yield map


def test_a_robust_futex_is_cleared_however_its_process_ends_and_the_room_is_free_at_once(parent, ledger):
    assert [is_alive(ledger, slot) for slot in range(31)] == [slot >= FIRST_WITH_A_FUTEX for slot in range(31)]

    for end in (lambda last: last.kill(), lambda last: last.end(), lambda last: last.do("exec")):
        last = join(parent, 1 * GiB)
        slot = eventually(lambda: [slot for slot in (32, 33) if is_alive(ledger, slot)], "it holds its robust futex")[0]
        last.signal(signal.SIGSTOP)
        assert not parent.can_take(1 * GiB, "unmapped")
        last.signal(signal.SIGCONT)

        end(last)

        assert not is_alive(ledger, slot)
        parent.do("free", parent.take(1 * GiB, "unmapped"))


@contextmanager
def killed_and_held(pid):
    """Kills a process, and holds each of its threads just before the kernel reads its robust list."""
    seize, detach, trace_exit, any_thread = 0x4206, 17, 0x40, 0x40000000
    threads = [int(thread) for thread in os.listdir(f"/proc/{pid}/task")]
    for thread in threads:
        assert LIBC.ptrace(seize, thread, None, ctypes.c_long(trace_exit)) == 0, os.strerror(ctypes.get_errno())
    os.kill(pid, signal.SIGKILL)
    try:
        for thread in threads:
            assert os.WIFSTOPPED(os.waitpid(thread, any_thread)[1])
        yield
    finally:
        for thread in threads:
            LIBC.ptrace(detach, thread, None, None)


def test_it_is_cleared_even_if_its_memory_is_reaped_first_as_after_an_out_of_memory_kill(machine, parent, ledger):
    process_mrelease = 448
    last = join(parent)
    eventually(lambda: is_alive(ledger, 32), "it holds its robust futex")
    pidfd = os.pidfd_open(pid := parent.host_pid(last.pid))
    machine.cleanup.callback(os.close, pidfd)

    with killed_and_held(pid):
        error = LIBC.syscall(process_mrelease, pidfd, 0) and ctypes.get_errno()
        if error == errno.ENOSYS:
            pytest.skip("needs process_mrelease, of Linux 5.15")
        assert not error, os.strerror(error)
        assert is_alive(ledger, 32), "it ended before its memory was reaped"
    last.end()

    assert not is_alive(ledger, 32)


def test_a_robust_futex_that_the_kernel_failed_to_clear_keeps_no_room_for_good(parent, ledger):
    last = join(parent, 1 * GiB)
    assert not parent.can_take(1 * GiB, "unmapped")
    last.kill()

    struct.pack_into("<Q", ledger, futex_offset(32), 4321)

    # Each try doubts that futex with a chance of one in three.
    assert any(parent.can_take(1 * GiB, "unmapped") for _ in range(100))
