"""A slice with no `memory` is held to what is unreserved on its card, so that it takes nobody's reservation."""

import fcntl
import json
import shutil
import signal

import pytest

from harness import BIN, TIMEOUT, GiB, MiB, eventually, oci

simulated = pytest.mark.simulated("it needs cards of known sizes, with no other users")


@pytest.fixture
def one_card(new_machine):
    return new_machine("--cards", "16Gi")


def running(machine, **request):
    tenant = machine.run(**request)
    tenant.do("status")
    return tenant


def total(tenant):
    return tenant.do("info")["total"]


def policy_of(machine, name):
    state = machine.folder / machine.settings["state_dir"]
    (policy,) = (state / "slices" / machine.slice(name)["key"]).glob("policy-*")
    return policy


@pytest.mark.whole_card
@pytest.mark.parametrize("first", ["reserved", "capped"])
def test_a_slice_with_only_a_cap_takes_no_reservation(machine, first):
    reserve = machine.json("gpus")[0]["memory_free_bytes"] // GiB * GiB - 4 * GiB
    requests = {"reserved": {"memory": f"{reserve}b"}, "capped": {"compute": 25}}
    order = sorted(requests, key=lambda name: name != first)
    tenants = {name: machine.run(devices=0, **requests[name]).with_context() for name in order}

    taken = 0
    while tenants["capped"].can_take(256 * MiB):
        taken += 256 * MiB

    assert 3 * GiB <= taken < 5 * GiB
    assert tenants["reserved"].can_take(tenants["reserved"].do("info")["free"] - 64 * MiB)
    assert tenants["reserved"].do("info")["free"] < 128 * MiB


@simulated
def test_its_limit_follows_as_reservations_come_change_and_go(one_card):
    capped = one_card.run(compute=25).with_context()
    seen = [total(capped)]
    reserved = running(one_card, memory="12Gi")
    seen.append(total(capped))
    for memory in ("14Gi", "6Gi"):
        one_card.gpuslice("update", reserved.id, "--memory", memory)
        seen.append(total(capped))
    (gpu,) = one_card.slice(capped.id)["gpus"]
    assert capped.do("info")["free"] == 10 * GiB - gpu["memory_used_bytes"]
    reserved.end()

    assert [*seen, total(capped)] == [16 * GiB, 4 * GiB, 2 * GiB, 10 * GiB, 16 * GiB]
    assert (gpu["memory_limit_bytes"], gpu["memory_allowed_bytes"]) == (None, 10 * GiB)
    assert capped.can_take(15 * GiB)


@simulated
def test_several_are_held_together_to_what_is_unreserved_by_a_daemon_that_one_alone_does_not_need(one_card):
    reserved, first = one_card.run(memory="8Gi").with_context(), one_card.run(compute=25).with_context()
    first.take(5 * GiB)
    assert not one_card.daemons()

    second = one_card.run(compute=25).with_context()
    assert [second.can_take(size * GiB) for size in (3, 1)] == [False, True]
    assert not first.can_take(2 * GiB) and reserved.can_take(7 * GiB)

    second.end()
    eventually(lambda: not one_card.daemons(), "the daemon has ended")
    assert first.can_take(2 * GiB)


@simulated
def test_a_reservation_takes_back_what_several_were_allowed_and_have_not_taken(one_card):
    capped = [one_card.run(compute=25).with_context() for _ in range(2)]

    reserved = one_card.run(memory="14Gi").with_context()

    for tenant in capped * 8:
        tenant.can_take(128 * MiB)
    assert 2 * GiB - 128 * MiB < sum(map(one_card.charged, capped)) <= 2 * GiB
    assert reserved.can_take(reserved.do("info")["free"] - 64 * MiB)


@simulated
def test_what_it_holds_counts_as_taken_until_it_is_freed(one_card):
    capped = one_card.run(compute=25).with_context()
    block = capped.take(8 * GiB)
    assert "no GPU has 12 GiB free" in one_card.refusal(memory="12Gi")
    assert total(capped) == 16 * GiB

    capped.do("free", block)
    running(one_card, memory="12Gi")


@simulated
@pytest.mark.parametrize("by", ["start", "update"])
def test_room_that_it_takes_just_before_its_limit_falls_is_not_reserved(one_card, by):
    if not shutil.which("strace"):
        pytest.skip("needs strace")
    capped, small = one_card.run(compute=25).with_context(), running(one_card, memory="1Gi")
    bundle, trace = one_card.bundle(memory="12Gi"), one_card.folder / "trace"
    bundle.write("/bin/workload", "status")
    command = {
        "start": bundle.command("run", "--bundle", bundle.path, bundle.id),
        "update": [BIN / "gpuslice", "update", small.id, "--memory", "12Gi"],
    }[by]
    # It stops after the first of the two writes that publish the lower limit: planned, and not yet in force.
    strace = ["strace", "-D", "-qq", "-o", trace, "-P", policy_of(one_card, capped.id)]
    asker = one_card.start([*strace, "-e", "trace=pwrite64", "-e", "inject=pwrite64:signal=STOP:when=1", *command])
    eventually(lambda: trace.exists() and "stopped by SIGSTOP" in trace.read_text(), "it is about to publish")

    capped.take(8 * GiB)
    asker.process.send_signal(signal.SIGCONT)

    assert asker.process.wait(TIMEOUT) != 0 and "just taken the room on GPU 0" in asker.stderr
    assert (oci.limits(one_card), total(capped)) == ([{0: None}, {0: 1 * GiB}], 15 * GiB)


@simulated
def test_a_wholly_reserved_card_takes_no_such_slice_until_there_is_room(one_card):
    early = running(one_card, compute=25)
    reserved = running(one_card, memory="16Gi")

    assert early.attempt("context", 0)["error"] != 0
    assert "576 MiB of a CUDA context" in one_card.refusal(compute=25)
    late = one_card.run(compute=25, wait="10m")
    eventually(lambda: "waits" in late.stderr, "the request waits")
    reserved.end()

    assert early.with_context().can_take(4 * GiB) and late.with_context().can_take(4 * GiB)


@simulated
def test_it_leaves_room_for_a_reservation_beside_a_program_of_the_host(one_card):
    outsider = one_card.outside().with_context()
    outsider.take(2 * GiB)
    reserved, capped = one_card.run(memory="12Gi").with_context(), one_card.run(compute=25).with_context()

    assert not capped.can_take(2 * GiB)
    assert capped.can_take(512 * MiB) and reserved.can_take(11 * GiB)

    outsider.end()
    one_card.gpuslice("gpus")
    assert total(capped) == 4 * GiB


@simulated
def test_it_is_not_given_what_a_shrunk_slice_still_holds(one_card):
    shrunk, capped = one_card.run(memory="8Gi").with_context(), one_card.run(compute=25).with_context()
    reserved = one_card.run(memory="6Gi").with_context()
    shrunk.take(7 * GiB)

    one_card.gpuslice("update", shrunk.id, "--memory", "1Gi")

    assert not capped.can_take(4 * GiB)
    assert reserved.can_take(5 * GiB)


@simulated
def test_nor_is_a_container_that_joins_its_pods_slice_after_the_shrink(one_card):
    shrunk = one_card.run(memory="8Gi").with_context()
    one_card.pod_container("team/web/first", compute=25).start()
    shrunk.take(7 * GiB)
    one_card.gpuslice("update", shrunk.id, "--memory", "1Gi")

    joined = one_card.pod_container("team/web/second", compute=25).start().with_context()

    assert total(joined) < 9 * GiB


@simulated
def test_what_a_slice_holds_above_its_first_limit_is_not_given_away_by_a_later_update(one_card):
    holder = one_card.run(compute=50).with_context()
    holder.take(9 * GiB)
    capped = one_card.run(compute=25).with_context()
    one_card.gpuslice("update", holder.id, "--memory", "2Gi")

    one_card.gpuslice("update", capped.id, "--compute", 30)

    assert total(capped) < 7 * GiB


@simulated
def test_what_a_shrunk_slice_holds_counts_once_when_it_grows_back(one_card):
    neighbour, capped = one_card.run(memory="10Gi").with_context(), one_card.run(compute=25).with_context()
    neighbour.take(9 * GiB)

    for memory in ("2Gi", "10Gi"):
        one_card.gpuslice("update", neighbour.id, "--memory", memory)

    assert total(capped) > 6 * GiB - 64 * MiB


@simulated
def test_headroom_stays_free_and_overcommit_leaves_more_unreserved(one_card):
    one_card.configure(placement={"headroom": "4Gi", "overcommit": 1.5})
    capped = one_card.run(compute=25).with_context()
    assert total(capped) == 12 * GiB

    running(one_card, memory="10Gi")

    assert total(capped) == 8 * GiB


@simulated
def test_a_pods_container_has_the_lower_of_its_own_limit_and_what_is_unreserved(one_card):
    bundle = one_card.pod_container("team/job/app", compute=25)
    oci.set_variables(bundle, GPUSLICE_MEMORY="6Gi")
    app = bundle.start().with_context()
    assert total(app) == 6 * GiB

    running(one_card, memory="12Gi")

    assert total(app) == 4 * GiB


@simulated
def test_a_card_on_which_a_limit_cannot_be_lowered_is_passed_over(machine):
    bundle = machine.bundle(compute=25, devices=0)
    bundle.write()
    # Until it is started, none of its processes has the policy open, which a lease needs.
    assert oci.create(machine, bundle).returncode == 0

    with open(policy_of(machine, bundle.id), "rb") as policy:
        fcntl.fcntl(policy, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(policy, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        running(machine, memory="4Gi")

    assert oci.limits(machine) == [{0: None}, {1: 4 * GiB}]


@simulated
@pytest.mark.parametrize("record", ["new", "of the first release"])
def test_a_command_under_another_config_changes_no_neighbours_settings(new_machine, record):
    machine = new_machine("--cards", "16Gi", "--deny-controls")
    machine.configure(log_level="error")
    strict, roomy = running(machine, memory="2Gi", compute=25), running(machine, priority="normal")
    if record != "new":
        path = policy_of(machine, strict.id).with_name("record.json")
        fields = json.loads(path.read_text())
        del fields["settings"], fields["capacities"]
        path.write_text(json.dumps(fields))

    machine.configure(allow_denied_controls=True, log_level="off", placement={"headroom": "8Gi"})
    lenient = machine.run(memory="2Gi", compute=25).with_context()

    assert strict.attempt("context", 0)["error"] != 0
    assert "allow_denied_controls" in strict.stderr and lenient.stderr == ""
    assert roomy.do("devices")["devices"][0]["total"] == 12 * GiB
