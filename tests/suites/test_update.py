"""`gpuslice update` changes a running slice."""

import pytest

from harness import BIN, GiB, MiB, eventually

pytestmark = pytest.mark.simulated("they fill cards of known sizes")


def limits(machine, tenant):
    return [(gpu["memory_limit_bytes"], gpu["compute_limit_percent"]) for gpu in machine.slice(tenant.id)["gpus"]]


def test_more_memory_can_be_taken_as_soon_as_the_command_returns(machine):
    tenant = machine.run(memory="2Gi", compute=25).with_context()
    assert not tenant.can_take(2 * GiB)

    result = machine.gpuslice("update", tenant.id, "--memory", "4Gi")

    assert tenant.can_take(2 * GiB)
    assert limits(machine, tenant) == [(4 * GiB, 25)]
    assert "2 GiB -> 4 GiB" in result.stdout and not result.stderr


def test_growth_is_admitted_like_a_new_request(machine):
    neighbour, tenant = (machine.run(memory=size, devices=0).with_context() for size in ("12Gi", "2Gi"))

    refused = machine.gpuslice("update", tenant.id, "--memory", "5Gi", "--compute", 50, check=False)
    assert refused.returncode != 0 and "GPU 0 has 2 GiB" in refused.stderr
    assert limits(machine, tenant) == [(2 * GiB, None)]

    machine.gpuslice("update", neighbour.id, "--memory", "11Gi")
    machine.gpuslice("update", tenant.id, "--memory", "5Gi")
    assert machine.json("gpus")[0]["memory_reserved_bytes"] == 16 * GiB


def test_a_shrink_below_use_keeps_the_data_refuses_more_and_says_so(machine):
    tenant = machine.run(memory="4Gi").with_context()
    kept, large = tenant.take(64 * MiB), tenant.take(2 * GiB)
    tenant.do("write", kept, 7)
    before = tenant.do("read", kept)

    result = machine.gpuslice("update", tenant.id, "--memory", "1Gi")

    assert "keeps its data" in result.stderr
    assert tenant.do("read", kept) | {"ns": 0} == before | {"ns": 0}
    assert not tenant.can_take(2 * MiB)
    tenant.do("free", large)
    assert tenant.can_take(256 * MiB)


def test_what_a_shrunk_slice_still_holds_is_given_to_nobody_else(machine):
    tenant = machine.run(memory="14Gi", devices=0).with_context()
    tenant.take(12 * GiB)
    machine.gpuslice("update", tenant.id, "--memory", "1Gi")
    assert "GPU 0 has" in machine.refusal(memory="8Gi", devices=0)


def test_nor_is_it_given_to_a_request_that_waits(machine):
    tenant = machine.run(memory="14Gi", devices=0).with_context()
    block = tenant.take(12 * GiB)
    waiter = machine.run(memory="8Gi", devices=0, wait="10m")
    eventually(lambda: "waits" in waiter.stderr, "the request waits")
    waiter.send("status")

    machine.gpuslice("update", tenant.id, "--memory", "1Gi")

    assert not waiter.has_answered(within=1)
    tenant.do("free", block)
    assert waiter.receive() and waiter.with_context().can_take(7 * GiB)


def test_a_second_shrink_gives_a_slice_with_no_limit_nothing_that_the_first_still_holds(machine):
    first, second = (machine.run(memory=size, devices=0).with_context() for size in ("8Gi", "4Gi"))
    first.take(7 * GiB)
    greedy = machine.run(compute=50, devices=0).with_context()

    machine.gpuslice("update", first.id, "--memory", "1Gi")
    machine.gpuslice("update", second.id, "--memory", "3Gi")

    assert not greedy.can_take(6 * GiB)
    assert greedy.can_take(4 * GiB) and second.can_take(2 * GiB)


def test_a_shrink_below_use_can_be_undone(machine):
    tenant = machine.run(memory="14Gi", devices=0).with_context()
    tenant.take(12 * GiB)
    machine.gpuslice("update", tenant.id, "--memory", "1Gi")

    machine.gpuslice("update", tenant.id, "--memory", "14Gi")

    assert tenant.can_take(1 * GiB)


def test_a_shrink_from_a_time_namespace_that_runs_ahead_holds_up_no_start(machine):
    ahead = ["unshare", "--time", "--boottime", 100_000]
    if machine.call([*ahead, "true"], check=False).returncode != 0:
        pytest.skip("needs time namespaces")
    tenant = machine.run(memory="4Gi").with_context()

    machine.call([*ahead, BIN / "gpuslice", "update", tenant.id, "--memory", "2Gi"])

    assert machine.run(memory="1Gi").end() == 0


def test_a_slice_that_began_with_no_memory_limit_can_be_given_one(machine):
    tenant = machine.run(compute=50).with_context()
    machine.gpuslice("update", tenant.id, "--memory", "2Gi")
    assert not tenant.can_take(2 * GiB)


def test_each_card_of_a_slice_can_get_its_own_limits(machine):
    tenant = machine.run(memory="2Gi", compute=10, devices="0,1").with_context()
    changed = machine.json("update", tenant.id, "--memory", "3Gi,25%", "--compute", "100,40")
    assert limits(machine, tenant) == [(3 * GiB, None), (6 * GiB, 40)]
    assert changed["gpus"][1]["memory_limit_bytes"] == 6 * GiB
    seen = {device["uuid"]: device["total"] for device in tenant.spawn().do("devices")["devices"]}
    assert seen == {machine.cards[0].uuid: 3 * GiB, machine.cards[1].uuid: 6 * GiB}


@pytest.mark.parametrize("change", [("--weight", 400), ("--priority", "high")])
def test_weight_and_priority_reach_the_card_in_a_slice_that_began_with_neither(machine, change):
    tenants = [machine.run(memory="2Gi", devices=0).with_context() for _ in range(2)]
    pids = [machine.slice(tenant.id)["processes"][0]["host_pid"] for tenant in tenants]

    def has_the_longer_turn():
        turns = {each["host_pid"]: each["time_slice_us"] for each in machine.account()["cards"][0]["processes"]}
        return turns[pids[0]] >= 3 * turns[pids[1]]

    assert not has_the_longer_turn()
    machine.gpuslice("update", tenants[0].id, *change)
    eventually(has_the_longer_turn, "the changed slice has the longer turn")


def test_a_pod_goes_by_its_name_and_all_its_containers_follow(machine):
    containers = [machine.pod_container(f"team/job/{name}", memory="2Gi").start().with_context() for name in "ab"]
    machine.gpuslice("update", "team/job", "--memory", "3Gi")
    assert [container.can_take(800 * MiB) for container in containers * 2] == [True, True, False, False]


def test_bad_input_is_named_and_changes_nothing(machine):
    machine.configure(max_request={"memory": "8Gi"})
    tenant = machine.run(memory="2Gi").with_context()
    faults = {
        (tenant.id,): "--memory",
        (tenant.id, "--memory", "3000"): "--memory=3000",
        (tenant.id, "--memory", "1Mi"): "1 MiB",
        (tenant.id, "--memory", "9Gi"): "8",
        (tenant.id, "--memory", "2Gi,2Gi"): "the slice has 1",
        (tenant.id, "--memory", "3Gi", "--compute", "0"): "--compute=0",
        (tenant.id, "--weight", "-1"): "--weight=-1",
        ("nobody", "--memory", "3Gi"): "no slice nobody",
    }
    for arguments, named in faults.items():
        result = machine.gpuslice("update", *arguments, check=False)
        assert result.returncode != 0 and named in result.stderr, (arguments, result.stderr)
    assert limits(machine, tenant) == [(2 * GiB, None)]
