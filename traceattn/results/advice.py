"""Findings, and predictions of the step after a change."""

from typing import Literal

from msgspec import Struct

from traceattn.results.terms import FindingKind


class Prediction(Struct, frozen=True, kw_only=True):
    """What a step would take after a change. `gain` is the speed-up minus one."""

    scenario: str
    step_ms: float | None
    step_low_ms: float | None
    step_high_ms: float | None
    gain: float | None
    gain_low: float | None
    gain_high: float | None
    note: str | None = None
    gain_of: Literal["step", "gpu-work"] = "step"  # a cold trace shows the GPU's work, but not how long a step takes


BEST_COMBINATION = "best-combination"  # the code of the note that predicts several fixes together


class Finding(Struct, frozen=True, kw_only=True):
    code: str
    text: str
    kind: FindingKind
    scenario: str | None = None
    gain: float | None = None
    fix: str | None = None  # the name of the fix that it recommends
    title: str | None = None  # advice in one line, for the first screen
    lines: tuple[str, ...] = ()  # code to add
    cost: str | None = None  # what the fix costs, such as precision or memory
    instead_of: str | None = None  # a better fix that does the same job
    # The rows behind it: a DataFrame of the report, and the values that its columns must have.
    table: str | None = None
    where: dict[str, tuple[str | bool, ...]] = {}
