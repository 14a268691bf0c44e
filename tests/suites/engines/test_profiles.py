"""Each engine's own seccomp profile takes the rule that denies CUDA without the limiter."""

from harness import UNKNOWN
from harness.engines import Container, Podman
from harness.engines.checks import ANNOTATION, PROBE, assert_limited, replies

STRAY = ("workload", "deepbind", "context 0", "nvml")


def test_a_program_that_misses_the_limiter_gets_no_cuda_as_the_command_or_added_later(engine):
    if isinstance(engine, Podman):
        engine.use_shim()
    container = Container(annotations=ANNOTATION)
    engine.start(container)

    for result in (engine.run(Container(annotations=ANNOTATION), *STRAY), engine.exec(container, *STRAY)):
        assert [reply.get("error") for reply in replies(result)] == [0, UNKNOWN, 0], result
    assert_limited(engine.exec(container, *PROBE))
