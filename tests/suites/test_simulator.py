"""The simulated driver by itself, with no limiter. The other suites take its account as the truth."""

import os
import signal
import subprocess

import pytest

from harness import BIN, OUT_OF_MEMORY, GiB, MiB, eventually
from harness.programs import build

pytestmark = pytest.mark.simulated("it is what is tested")

CONTEXT = 500 * MiB
SECOND = 10**9
ILLEGAL_ADDRESS = 700
ON_THE_CARD = [
    *("alloc", "pitch", "default-pool", "pool", "unmapped", "vmm", "vmm-released", "exported"),
    *("array", "mipmap", "graph", "module", "stack", "context", "managed"),
]


@pytest.fixture
def machine(new_machine):
    return new_machine("--cards", "16Gi")


def card(machine):
    return machine.account()["cards"][0]


def test_the_three_orders_of_the_cards_differ(new_machine):
    machine = new_machine()
    cards = machine.account()["cards"]
    assert [card["uuid"] for card in machine.nvml()] == [card["uuid"] for card in cards]
    assert [card["uuid"] for card in machine.outside().do("devices")["devices"]] == [cards[1]["uuid"], cards[0]["uuid"]]
    assert [card["minor"] for card in cards] == [3, 2]


@pytest.mark.parametrize(("value", "indices"), [("1", [0]), ("1,0", [0, 1]), ("0,7,1", [1]), ("", []), ("0,0", [])])
def test_cuda_visible_devices_is_read_as_cuda_reads_it(new_machine, value, indices):
    machine = new_machine()
    seen = machine.outside({"CUDA_VISIBLE_DEVICES": value}).attempt("devices").get("devices", [])
    assert [device["uuid"] for device in seen] == [machine.cards[index].uuid for index in indices]


def test_nvidia_smi_shows_the_cards(machine):
    machine.outside().with_context()
    query = ["--query-gpu=memory.used,memory.total", "--format=csv,noheader,nounits"]
    assert machine.call([machine.folder / "driver/usr/bin/nvidia-smi", *query]).stdout == "500, 16384\n"


@pytest.mark.parametrize("route", ON_THE_CARD)
def test_each_route_takes_memory_and_gives_it_back(machine, route):
    program = machine.outside().with_context()
    block = program.take(256 * MiB, route)
    assert card(machine)["memory_used_bytes"] >= CONTEXT + 250 * MiB
    program.do("free", block)
    program.do("trim")
    assert card(machine)["memory_used_bytes"] == CONTEXT


@pytest.mark.parametrize("route", ["pinned", "host-vmm"])
def test_host_memory_takes_none_of_the_card(machine, route):
    machine.outside().with_context().take(256 * MiB, route)
    assert card(machine)["memory_used_bytes"] == CONTEXT


def test_large_blocks_are_rounded_up_and_small_ones_share_a_page(machine):
    program = machine.outside().with_context()
    program.take(2 * MiB + 1)
    program.do("fill", "alloc", 4096, 512)
    assert card(machine)["memory_used_bytes"] == CONTEXT + 6 * MiB


def test_a_full_card_refuses_and_a_dead_process_leaves_room(machine):
    first, second = machine.outside().with_context(), machine.outside().with_context()
    first.take(10 * GiB)
    assert second.attempt("take", "alloc", 10 * GiB)["error"] == OUT_OF_MEMORY
    first.process.kill()
    first.process.wait()
    second.take(10 * GiB)
    assert card(machine)["memory_peak_bytes"] == 10 * GiB + 2 * CONTEXT


def test_a_process_stopped_in_a_request_holds_up_nobody(machine):
    stopped, other = machine.outside().with_context(), machine.outside().with_context()
    stopped.do("start-churning", 1, 4 * MiB)
    for _ in range(20):
        os.kill(stopped.process.pid, signal.SIGSTOP)
        other.do("churn", 4 * MiB, 10)
        os.kill(stopped.process.pid, signal.SIGCONT)
    stopped.do("stop-churning")
    assert card(machine)["memory_used_bytes"] == 2 * CONTEXT


def test_a_forked_child_keeps_its_dead_parents_memory(machine):
    parent = machine.outside().spawn().with_context()
    child = parent.fork()
    # Stopped, it does not end with its parent's pipe.
    os.kill(child.pid, signal.SIGSTOP)
    try:
        parent.kill()
        assert card(machine)["memory_used_bytes"] == CONTEXT
    finally:
        os.kill(child.pid, signal.SIGKILL)
    eventually(lambda: card(machine)["memory_used_bytes"] == 0, "the card is empty")


def test_exported_memory_lasts_until_its_last_reference(machine):
    parent = machine.outside().with_context()
    exported = parent.do("take", "exported", GiB)
    parent.do("inherit", exported["descriptor"])
    child = parent.spawn().with_context()
    parent.do("free", exported["block"])
    assert card(machine)["memory_used_bytes"] == GiB + 2 * CONTEXT
    imported = child.do("import", exported["descriptor"], GiB)["block"]
    child.do("close", exported["descriptor"])
    assert card(machine)["memory_used_bytes"] == GiB + 2 * CONTEXT
    child.do("free", imported)
    assert card(machine)["memory_used_bytes"] == 2 * CONTEXT


def test_a_block_shared_by_ipc_is_counted_once(machine):
    owner, other = machine.outside().with_context(), machine.outside().with_context()
    block = owner.take(GiB)
    owner.do("write", block, 7)
    opened = other.do("ipc-open", owner.do("ipc-handle", block)["handle"])["block"]
    assert other.do("read", opened)["byte"] == 7
    assert card(machine)["memory_peak_bytes"] == GiB + 2 * CONTEXT


def test_work_takes_the_card_for_as_long_as_it_says(machine):
    program = machine.outside().with_context()
    program.do("launch", SECOND // 100, 5)
    program.do("sync")
    account = card(machine)
    assert account["busy_ns"] == account["processes"][0]["busy_ns"] == SECOND // 20


def test_the_work_of_a_killed_process_ends_with_it(machine):
    program, observer = machine.outside().with_context(), machine.outside()
    program.do("launch", 1000 * SECOND, 1)
    eventually(lambda: observer.do("nvml-busy", 0)["percent"] == 100, "NVML shows a busy card")
    program.process.kill()
    eventually(lambda: observer.do("nvml-busy", 0)["percent"] == 0, "NVML shows an idle card")


# Once a block of 6 MiB is mapped, it does to it what `MEDDLE` says: unmap, free, allocate and map, by their letters.
MEDDLER = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
int ioctl(int fd, unsigned long request, char *argument) {
    int (*next)(int, unsigned long, void *) = dlsym(RTLD_NEXT, "ioctl");
    static uint32_t alloc[12];
    static char params[128];
    if (request == 0xc030462b && ((uint32_t *)argument)[3] == 0x40) {
        memcpy(alloc, argument, 48);
        ((void **)alloc)[2] = memcpy(params, ((void **)alloc)[2], 128);
    }
    int result = next(fd, request, argument);
    if (request != 33 || ((uint64_t *)argument)[1] != 6 << 20)
        return result;
    char unmap[40];
    memcpy(unmap, argument, 16);
    memcpy(unmap + 16, argument + 24, 16);
    int control = *(int *)(argument + 9248);
    for (char *step = getenv("MEDDLE"); *step; step++)
        switch (*step) {
        case 'u': next(fd, 66, unmap); break;
        case 'f': next(control, 0xc0104629, (uint32_t[4]){alloc[0], alloc[1], alloc[2]}); break;
        case 'a': next(control, 0xc030462b, alloc); break;
        case 'm': next(fd, 33, argument); break;
        }
    return result;
}
"""


@pytest.mark.parametrize(
    ("steps", "on_card", "fault"),
    [("u", 6, "not mapped"), ("um", 6, ""), ("f", 6, ""), ("uf", 0, "not mapped"), ("ufam", 6, "garbage")],
)
def test_memory_leaves_once_it_is_unmapped_and_freed_and_work_without_it_is_a_fault(machine, steps, on_card, fault):
    preload = [build(machine.folder / "meddler.so", MEDDLER, "-shared", "-fPIC", "-ldl"), *machine.settings["preload"]]
    program = machine.outside({"LD_PRELOAD": ":".join(map(str, preload)), "MEDDLE": steps}).with_context()

    program.take(6 * MiB, "vmm")

    assert card(machine)["memory_used_bytes"] == CONTEXT + on_card * MiB
    assert program.attempt("launch", 1000, 1)["error"] == (ILLEGAL_ADDRESS if fault else 0)
    assert fault in program.stderr and machine.account()["faults"] == bool(fault)


def test_a_small_context_takes_16_mib(new_machine):
    machine = new_machine("--small-contexts")
    machine.outside().with_context()
    assert machine.used() == 16 * MiB


def test_the_preloaded_library_needs_no_version_of_glibc():
    dump = subprocess.run(["readelf", "-d", BIN / "libgpuslice_sim_preload.so"], capture_output=True, check=True)
    assert b"SYMTAB" in dump.stdout
    assert b"NEED" not in dump.stdout
