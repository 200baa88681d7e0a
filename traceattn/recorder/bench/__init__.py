"""Runs attention alone under each backend. `names` can be imported without torch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from traceattn.recorder.bench.names import BACKENDS
from traceattn.trace.formats.benchmark import BenchRun, Problem

__all__ = ["BACKENDS", "run_bench"]


def run_bench(
    problems: Sequence[Problem],
    backends: Sequence[str] | None,
    custom: Mapping[str, Callable[..., Any]],
    *,
    backward: bool,
    repeats: int,
    progress: Callable[[str, int, int], object] | None = None,
) -> BenchRun:
    """Measure every problem under `backends` (None: those that suit it and this machine) and the `custom` callables.

    A custom callable takes (q, k, v) in B, H, S, D and returns the same layout. `progress` gets (text, done, total).
    """
    from traceattn.recorder.bench.runner import run

    return run(problems, backends, custom, backward, repeats, progress)
