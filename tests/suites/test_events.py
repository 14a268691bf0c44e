"""`gpuslice events` tells what happened, with no daemon."""

from datetime import UTC, datetime, timedelta

import pytest

from harness import BIN, TIMEOUT, GiB

pytestmark = pytest.mark.simulated("events do not depend on the card")


def kinds(machine):
    return [event["kind"] for event in machine.json_lines("events")]


def test_a_slices_life_is_told_in_order(machine):
    assert kinds(machine) == []
    tenant = machine.run(memory="2Gi").with_context()
    assert not tenant.can_take(3 * GiB)
    machine.gpuslice("update", tenant.id, "--memory", "4Gi")
    assert "no change" in machine.gpuslice("update", tenant.id, "--memory", "4Gi").stdout
    machine.gpuslice("update", tenant.id, "--memory", "400Gi", check=False)
    assert not tenant.can_take(5 * GiB)
    tenant.end()

    events = machine.json_lines("events")
    assert kinds(machine) == ["placed", "out_of_memory", "changed", "refused", "out_of_memory", "released"]
    assert {(event["version"], event["id"]) for event in events} == {(1, tenant.id)}
    assert [events[at]["memory_limit_bytes"] for at in (1, 4)] == [2 * GiB, 4 * GiB]
    assert abs(datetime.fromisoformat(events[0]["time"]) - datetime.now(UTC)) < timedelta(hours=1)
    assert f"{tenant.id}: memory 2 GiB -> 4 GiB" in machine.gpuslice("events").stdout.splitlines()[2]


def test_many_refusals_are_one_event_however_many_look(machine):
    tenant = machine.run(memory="2Gi").with_context()
    for count in (50, 1):
        for _ in range(count):
            assert not tenant.can_take(3 * GiB)
        readers = [machine.start([BIN / "gpuslice", "events"]) for _ in range(4)]
        assert [reader.end() for reader in readers] == [0] * 4
    tenant.end()
    assert [event["refusals"] for event in machine.json_lines("events") if "refusals" in event] == [50, 1]


@pytest.mark.parametrize("memory", ["400Gi", "3000"])
def test_a_refused_request_names_its_pod_and_the_reason(machine, memory):
    assert machine.pod_container("team/job/main", memory=memory).run(check=False).returncode != 0
    (event,) = machine.json_lines("events")
    assert (event["kind"], event["pod"]["name"], event["key"]) == ("refused", "job", None)
    assert memory.removesuffix("Gi") in event["message"]
    assert "team/job/main" in machine.gpuslice("events").stdout


def test_a_pods_slice_is_placed_once_for_all_its_containers(machine):
    for name in "ab":
        machine.pod_container(f"team/job/{name}", memory="2Gi").start()
    assert kinds(machine) == ["placed"]


def test_follow_goes_on_from_the_past_and_ends_with_its_reader(machine):
    tenant = machine.run(memory="2Gi").with_context()
    follower = machine.start([BIN / "gpuslice", "events", "--follow", "--json"])
    assert follower.receive()["kind"] == "placed"
    assert not tenant.can_take(3 * GiB)
    assert follower.receive()["kind"] == "out_of_memory"
    tenant.end()
    assert follower.receive()["kind"] == "released"

    follower.process.stdout.close()
    assert follower.process.wait(TIMEOUT) == 0


def test_names_from_users_stay_text(machine):
    name = 'a\x1b[2J\n"b\\'
    machine.pod_container(f"team/{name}/main", memory="2Gi").start()
    assert machine.json_lines("events")[0]["pod"]["name"] == name
    (line,) = machine.gpuslice("events").stdout.splitlines()
    assert "\x1b" not in line


def test_a_store_that_cannot_be_written_stops_no_container(machine):
    state = machine.folder / machine.settings["state_dir"]
    state.mkdir(exist_ok=True)
    (state / "events").touch()
    result = machine.gpuslice("run", "--memory", "2Gi", "--", "echo", "started")
    assert result.stdout == "started\n" and "is lost" in result.stderr
    assert machine.gpuslice("events", check=False).returncode != 0
