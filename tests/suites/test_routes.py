"""Every route to device memory ends at the limit, by the card's own figure."""

import pytest

from harness import OUT_OF_MEMORY, SLACK, UNKNOWN, GiB, MiB

LIMIT = 2 * GiB
BLOCK = 128 * MiB

ROUTES = [
    pytest.param("alloc", 2 * MiB + 1, id="odd-sizes"),
    pytest.param("context", 512 * MiB, id="context"),
    *(
        pytest.param(route, BLOCK, id=route)
        for route in (
            *("alloc", "pitch", "default-pool", "pool", "vmm", "vmm-released", "array", "mipmap"),
            *("graph", "module", "stack", "managed", "exported"),
        )
    ),
]


@pytest.mark.whole_card
@pytest.mark.parametrize(("route", "size"), ROUTES)
def test_past_the_limit_is_out_of_memory_and_the_program_carries_on(machine, record_property, route, size):
    tenant = machine.run(memory="2Gi").with_context()
    context = machine.used()

    # With the context these pass the limit, and they are too few to harm the card if the limiter lets them.
    tenant.send("fill", route, size, LIMIT // size)
    peak = machine.peak_until_answer(tenant)
    filled = tenant.receive()
    held = machine.used()
    record_property("filled", filled)
    record_property("peak_over_limit_mib", (peak - LIMIT) / MiB)
    record_property("card_mib", held / MiB)
    record_property("charged_mib", machine.charged(tenant) / MiB)

    assert peak <= LIMIT + SLACK
    # libcuda frees the old stack before it asks for a larger one, too quickly for a sample to be sure to see it.
    taken = filled["blocks"] * size if route == "stack" else held - context
    assert taken >= 512 * MiB, "it was refused long before the limit"
    assert filled.get("error") == OUT_OF_MEMORY or (route, filled.get("error")) == ("managed", UNKNOWN), filled
    tenant.do("free-all")
    tenant.do("trim")
    tenant.take(1 * GiB)
    tenant.do("launch", 1000, 1)
    tenant.do("sync")
