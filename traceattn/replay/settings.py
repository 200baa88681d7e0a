"""What the user tells the analysis."""

import math
from contextlib import suppress
from dataclasses import dataclass, field
from typing import SupportsFloat

from traceattn.attention.finder import UserRules
from traceattn.errors import TraceError
from traceattn.replay.scenarios import Scenario

LEAST_SETTING, MOST_SETTING = 1e-6, 1e9  # wider than any real step in ms or peak in TFLOP/s


@dataclass(frozen=True)
class Settings:
    given_step_ms: float | None = None
    peak_tflops: float | None = None
    rules: UserRules = field(default_factory=UserRules)
    what_if: tuple[Scenario, ...] = ()

    def __post_init__(self) -> None:
        for setting, name in (("given_step_ms", "the step time"), ("peak_tflops", "the peak")):
            if (value := getattr(self, setting)) is not None:
                object.__setattr__(self, setting, _positive_number(value, name))


def _positive_number(value: object, name: str) -> float:
    """Also from numpy's and torch's scalars, which timing code often yields."""
    number = math.nan
    if isinstance(value, SupportsFloat) and not isinstance(value, bool | str):
        with suppress(TypeError, ValueError, OverflowError, RuntimeError):  # an array of several, or a huge integer
            number = float(value)
    if not 0 < number < math.inf:
        raise TraceError(f"{name} must be a positive number, not {value!r}.")
    if not LEAST_SETTING <= number <= MOST_SETTING:
        raise TraceError(f"{name} must lie between {LEAST_SETTING:g} and {MOST_SETTING:g}, not {number:g}.")
    return number
