"""What swapping gives, and what it costs."""

from bench.swap import busy, llamas, notebooks, residue, room, server, trainings

CASES = [case for part in (residue, room, server, trainings, busy, llamas, notebooks) for case in part.CASES]
