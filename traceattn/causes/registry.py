"""All causes by name, and the scenarios that can be made of them."""

import math
import pkgutil
from abc import ABCMeta
from collections.abc import Iterable
from dataclasses import replace
from graphlib import TopologicalSorter
from importlib import import_module
from typing import Any

from traceattn.causes import known
from traceattn.causes.cause import Cause
from traceattn.cost.gpus import device_named
from traceattn.errors import TraceError
from traceattn.replay.scenarios import FACTORS, LEAST_SPEEDUP, MOST_FACTOR, SIZES, Amount, Scenario

MOST_SIZE = 2**24  # samples in a pass, or tokens in a sequence


def _find_causes() -> dict[str, Cause[Any]]:
    modules = [import_module(f"{known.__name__}.{module.name}") for module in pkgutil.iter_modules(known.__path__)]
    classes = [one for module in modules for one in vars(module).values() if isinstance(one, ABCMeta)]
    causes = {one.name: one() for one in classes if issubclass(one, Cause) and hasattr(one, "name")}
    order = TopologicalSorter({name: cause.after for name, cause in causes.items()}).static_order()
    return {name: causes[name] for name in order}


CAUSES = _find_causes()  # in the order in which they are priced
SCENARIO_NAMES = tuple(sorted(name for name, cause in CAUSES.items() if not cause.speedups))
FIXES = {name: cause for name, cause in CAUSES.items() if cause.is_fix}


def exclude_each_other(name: str, other: str) -> bool:
    return other in CAUSES[name].excludes or name in CAUSES[other].excludes


def scenario_of(names: Iterable[str]) -> Scenario:
    return Scenario(fixes=tuple(sorted(dict.fromkeys(names), key=lambda name: CAUSES[name].removes_waiting)))


def parse_scenario(text: str) -> Scenario:
    """Such as `attention=2`, or several changes at once: `bf16,no-sync,batch=2x,gpu=A100`."""
    speedups, amounts, names, gpu = {}, {}, [], None
    for change in text.split(","):
        name, equals, factor = (word.strip() for word in change.lower().partition("="))
        name = "micro-batch" if name == "micro_batch" else name  # as a keyword of Python spells it
        if name in SCENARIO_NAMES and not equals:
            names.append(name)
        elif name in FACTORS:
            speedups[name] = _speedup(change, name, factor)
        elif name in amounts or (name == "gpu" and gpu):
            raise TraceError(f"the scenario {text!r} gives {name} twice. For two predictions, give two scenarios.")
        elif name in SIZES:
            amounts[name] = _amount(change, name, factor)
        elif name == "gpu":
            gpu = device_named(change.partition("=")[2].strip())
        elif name == "wait_sync":
            raise TraceError(f"the scenario {change!r} cannot be replayed: a sync is there or not. Use no-sync.")
        else:
            sizes = (f"{size}={form}" for size in SIZES for form in ("N", "Kx"))
            choices = ", ".join([*SCENARIO_NAMES, *(f"{part}=K" for part in FACTORS), *sizes, "gpu=NAME"])
            raise TraceError(f"the scenario {change!r} is not known. Use one of: {choices}.")
    return replace(scenario_of(names), speedups=speedups, as_typed=text, amounts=amounts, gpu=gpu)


def _speedup(change: str, name: str, factor: str) -> float:
    try:
        speedup = float(factor.removesuffix("x"))
    except ValueError:
        speedup = math.nan
    if not speedup >= LEAST_SPEEDUP:
        raise TraceError(
            f"the scenario {change!r} needs a speed-up of {LEAST_SPEEDUP} or more, as in {name}=2 or {name}=inf."
        )
    return speedup


def _amount(change: str, name: str, text: str) -> Amount:
    try:
        amount = Amount(float(text.removesuffix("x")), text.endswith("x"))
    except ValueError:
        amount = Amount(math.nan)
    if amount.is_factor and 1 / MOST_FACTOR <= amount.value <= MOST_FACTOR:
        return amount
    if not amount.is_factor and 1 <= amount.value <= MOST_SIZE and amount.value.is_integer():
        return amount
    raise TraceError(
        f"the scenario {change!r} needs a size: a whole number from 1 to {MOST_SIZE:,}, as in "
        f"{name}={8192 if name == 'length' else 64}, or a factor from 1/{MOST_FACTOR} to {MOST_FACTOR}, as in "
        f"{name}=2x or {name}=0.5x."
    )
