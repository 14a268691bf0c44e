"""The state folder is full, damaged, lost or from an earlier boot; and it does not grow."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest

from harness import GiB, KiB, MiB, eventually, oci
from harness.daemon import Daemon

pytestmark = pytest.mark.simulated("they fill a card of a known size")

BOOT_ID = Path("/proc/sys/kernel/random/boot_id").read_text().strip()


@pytest.fixture
def machine(new_machine):
    return new_machine("--cards", "16Gi")


@pytest.fixture
def state(machine):
    return machine.folder / "state"


def limit_of(tenant):
    """As a process that starts now finds it."""
    return tenant.spawn().do("devices")["devices"][0]["total"]


def try_to_run(machine, **request):
    """The limit that a new container sees, or why it did not start."""
    bundle = machine.bundle(**request)
    result = bundle.run("/bin/workload", "devices", check=False)
    return json.loads(result.stdout)["devices"][0]["total"] if result.stdout else oci.logged_errors(bundle)


def fill_disk(ballast, but_for):
    with ballast.open("wb", buffering=0) as file, pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
        while True:
            file.write(bytes(64 * KiB))
    os.truncate(ballast, ballast.stat().st_size - but_for)


@pytest.fixture
def small_disk(machine, state):
    state.mkdir(exist_ok=True)
    machine.call(["mount", "-t", "tmpfs", "-o", "size=4m,mode=700", "small", state])
    return state / "ballast"


def test_on_a_full_disk_a_start_is_refused_with_the_cause_whichever_write_fails(machine, small_disk):
    neighbour = machine.run(memory="4Gi", compute=50).with_context()
    before = oci.leftovers(machine)

    outcomes = []
    while 12 * GiB not in outcomes:
        fill_disk(small_disk, but_for=len(outcomes) * 4 * KiB)
        outcomes.append(try_to_run(machine, memory="12Gi", compute=50))

        assert outcomes[-1] == 12 * GiB or "make room there" in outcomes[-1]
        assert [entry["id"] for entry in machine.json("ps")] == [neighbour.id]
        assert oci.leftovers(machine) == before
    assert len(outcomes) > 2 and limit_of(neighbour) == 4 * GiB


def test_on_a_full_disk_limits_hold_an_update_changes_nothing_and_slices_end(machine, small_disk):
    tenant = machine.run(memory="16Gi").with_context()
    fill_disk(small_disk, but_for=0)

    for change in (["--memory", "2Gi"], ["--compute", 10]):
        assert "No space left" in machine.gpuslice("update", tenant.id, *change, check=False).stderr
    assert limit_of(tenant) == 16 * GiB and tenant.can_take(8 * GiB) and not tenant.can_take(8 * GiB)
    assert machine.slice(tenant.id)["gpus"][0]["compute_limit_percent"] is None
    assert tenant.end() == 0

    small_disk.unlink()
    assert try_to_run(machine, memory="16Gi") == 16 * GiB


def edit(**fields):
    return lambda text: json.dumps(json.loads(text) | fields)


def many_cards(text):
    return edit(gpus=json.loads(text)["gpus"] * 17)(text)


def wide_cap(text):
    return edit(gpus=[json.loads(text)["gpus"][0] | {"compute": 200}])(text)


DAMAGE = {
    "empty": lambda text: "",
    "cut-short": lambda text: text[: len(text) // 2],
    "zeros": lambda text: "\0" * len(text),
    "another-key": edit(key="0" * 16),
    "no-version": edit(version=0),
    "no-card": edit(gpus=[]),
    "too-many-cards": many_cards,
    "cap-past-100": wide_cap,
    "no-weight": edit(weight=0),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_container_whose_record_is_damaged_stays_limited_and_keeps_what_it_holds(machine, state, damage):
    tenant = machine.run(memory="8Gi").with_context()
    tenant.take(6 * GiB)
    (record,) = state.glob("slices/*/record.json")
    record.write_text(DAMAGE[damage](record.read_text()))

    listed = machine.gpuslice("ps")

    assert "damaged" in listed.stderr and tenant.id not in listed.stdout
    assert limit_of(tenant) == 8 * GiB and not tenant.can_take(2 * GiB)
    assert "used outside any limit" in try_to_run(machine, memory="12Gi")
    assert tenant.end() == 0
    assert try_to_run(machine, memory="16Gi") == 16 * GiB
    assert oci.leftovers(machine) == []


def test_a_damaged_policy_or_survey_is_written_again(machine, state):
    tenant = machine.run(memory="4Gi").with_context()
    for file in (*state.glob("slices/*/policy-*"), state / "survey/cards.json"):
        with file.open("r+b") as damaged:
            damaged.write(b"\xff" * file.stat().st_size)

    assert not tenant.can_take(4 * GiB)
    assert try_to_run(machine, memory="12Gi") == 12 * GiB
    assert limit_of(tenant) == 4 * GiB


def test_containers_and_serve_outlast_the_loss_of_the_state_folder(machine, state):
    tenant, daemon = machine.bundle(memory="8Gi").start().with_context(), Daemon(machine)
    tenant.take(6 * GiB)

    # As an operator would: this empties the ledger's tmpfs, and fails on its mount point.
    machine.call(["rm", "-rf", state], check=False)

    assert limit_of(tenant) == 8 * GiB and not tenant.can_take(2 * GiB)
    assert "used outside any limit" in try_to_run(machine, memory="12Gi")
    assert "no slice" in machine.gpuslice("update", tenant.id, "--memory", "4Gi", check=False).stderr
    assert daemon.value("gpu_memory_reserved_bytes") == 0
    assert tenant.end() == 0
    assert try_to_run(machine, memory="16Gi") == 16 * GiB
    assert oci.leftovers(machine) == []


def test_a_container_whose_state_folder_is_lost_stays_limited_and_ends_cleanly(machine, state):
    tenant = machine.bundle(memory="2Gi").start()
    machine.call(["umount", *state.glob("slices/*/ledger"), *state.glob("slices/*/swap")])
    shutil.rmtree(state)

    assert oci.is_held_to(tenant, 2 * GiB)
    assert oci.is_held_to(neighbour := machine.bundle(memory="2Gi").start(), 2 * GiB)
    assert (tenant.end(), neighbour.end()) == (0, 0)
    eventually(lambda: not oci.leftovers(machine), "nothing is left")


def test_records_from_an_earlier_boot_hold_no_room_even_if_their_pids_live(machine, new_machine, state):
    tenant = machine.run(memory="16Gi").with_context()
    machine.run(memory="1Gi", wait="1h")
    eventually(lambda: list(state.glob("queue/*")), "a request waits")
    rebooted = new_machine("--cards", "16Gi")
    after = rebooted.folder / "state"
    # A reboot takes the mounts and the locks, and leaves the files.
    shutil.copytree(
        state,
        after,
        symlinks=True,
        dirs_exist_ok=True,
        ignore=lambda path, names: names if path.endswith(("/ledger", "/swap")) else [],
    )
    same_card = machine.cards[0].uuid, rebooted.cards[0].uuid
    for file in after.rglob("*.json"):
        file.write_text(file.read_text().replace(BOOT_ID, "an-earlier-boot").replace(*same_card))

    assert rebooted.run(name=tenant.id, memory="16Gi").end() == 0

    assert rebooted.json("ps") == []
    assert [path for path in oci.leftovers(rebooted) if "run/" not in path] == []


def descriptors(process):
    return len(os.listdir(f"/proc/{process.pid}/fd"))


def test_after_1000_lifetimes_no_file_mount_or_descriptor_is_left(machine, state):
    """They end well, are killed, and fail to start, by turns."""
    bundle, daemon = machine.bundle(memory="2Gi", compute=50), Daemon(machine)

    def live(number):
        bundle.id = f"{bundle.path.name}-{number}"
        if number % 4 == 0:
            assert machine.gpuslice("run", "--memory", "2Gi", "true").stderr == ""
        elif number % 4 == 1:
            bundle.run("/bin/workload", "context 0", f"take alloc {64 * MiB}")
        elif number % 4 == 2:
            assert bundle.run("/bin/missing", check=False).returncode != 0
        else:
            bundle.write("/bin/workload")
            assert oci.create(machine, bundle).returncode == 0
            daemon.scrape()
            bundle.call("delete", "--force", bundle.id)

    def files():
        return {path for path in machine.folder.rglob("*") if path.parent != state / "events"}

    for number in range(4):
        live(number)
    files_before, descriptors_before = files(), descriptors(daemon.process)
    for number in range(4, 1000):
        live(number)

    assert oci.leftovers(machine) == []
    eventually(lambda: files() <= files_before, "no file is new")
    eventually(lambda: descriptors(daemon.process) <= descriptors_before, "serve has no more descriptors")
    assert machine.used() == 0
