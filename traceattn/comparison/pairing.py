"""Matching one run's attention and settings with another's, by what it computes and not by which kernel ran."""

from collections import defaultdict
from collections.abc import Sequence

from traceattn.attention.kernel_names import short_name
from traceattn.comparison.ops import main_matmul_dtype
from traceattn.comparison.records import CallPair, Difference
from traceattn.comparison.workload import SAME_AMOUNT_SHARE, Likeness, work_of
from traceattn.quantities import figure
from traceattn.report.records import Call, Summary

MAX_LISTED = 3


def _listed(values: Sequence[str]) -> str:
    distinct = list(dict.fromkeys(values))
    more = f" and {len(distinct) - MAX_LISTED} more" if len(distinct) > MAX_LISTED else ""
    return " + ".join(distinct[:MAX_LISTED]) + more if distinct else "none"


def backends(summary: Summary) -> str:
    of_ranks = [backend for rank in summary.ranks for backend in rank.backends]
    return _listed([call.backend for call in summary.attention.calls] + of_ranks)


def shapes(summary: Summary) -> str:
    return _listed(sorted(call.shape.describe_sizes() for call in summary.attention.calls))


def _traits(summary: Summary) -> dict[str, str]:
    calls, environment = summary.attention.calls, summary.environment
    masks = [
        "explicit" if c.shape.masked else {True: "causal", False: "none", None: "unknown"}[c.shape.causal]
        for c in calls
    ]
    traits = {
        "backend": backends(summary),
        "kernel": _listed(
            [short_name(call.kernel) for call in calls if call.kernel and call.fused and call.phase == "forward"]
        ),
        "shape": shapes(summary),
        "dtype": _listed(sorted(call.shape.dtype or "unknown" for call in calls)),
        "mask": _listed(sorted(masks)),
        "matmul dtype": main_matmul_dtype(summary),
        "GPU": environment.device,
        "ranks": str(environment.world_size or max(len(summary.ranks), 1)),
        "profiler options": " ".join(environment.profiler_options) or "none",
    } | {name: version for name, version in environment.versions.items() if name != "gpu"}
    return {name: trait for name, trait in traits.items() if trait is not None}


def differences(base: Summary, new: Summary) -> tuple[Difference, ...]:
    before, after = _traits(base), _traits(new)
    return tuple(
        Difference(what=what, base=before[what], new=after[what])
        for what in before
        if what in after and before[what] != after[what]
    )


def pair_calls(base: Summary, new: Summary, likeness: Likeness) -> tuple[CallPair, ...]:
    """By phase and shape; by phase alone where the shapes cannot be matched one to one."""
    by_shape = likeness in ("same", "different")
    groups: defaultdict[tuple, tuple[list[Call], list[Call]]] = defaultdict(lambda: ([], []))
    for side, run in enumerate((base, new)):
        for call in run.attention.calls:
            groups[call.phase, work_of(call) if by_shape else None][side].append(call)
    # Runs that drew other lengths did other FLOPs. All other pairs did the same useful ones.
    same_flops = likeness != "sampled"
    pairs = [_pair(phase, before, after, same_flops) for (phase, _), (before, after) in groups.items()]
    return tuple(sorted(pairs, key=lambda pair: (pair.phase != "forward", -pair.base_ms - pair.new_ms)))


def _device_ms(calls: list[Call]) -> float:
    return float(sum(call.device_ms for call in calls if call.device_ms is not None))


def _host_ms(calls: list[Call]) -> float | None:
    known_ms = [call.host_ms for call in calls if call.host_ms]
    return sum(known_ms) if len(known_ms) == len(calls) else None


def _gigaflops(calls: list[Call]) -> float | None:
    """The useful work of these calls, if it is known for all."""
    if not all(call.tflops for call in calls):
        return None
    return sum(call.tflops * call.device_ms for call in calls if call.tflops and call.device_ms and not call.recomputed)


def why_tflops_differ(name: str, run: Summary, pairs: Sequence[CallPair]) -> str | None:
    """If the comparison credits the run, which is `base` or `new`, with fewer FLOPs than its own report does."""
    calls = [call for call in run.attention.calls if call.phase == "forward"]
    rates = [
        (pair.base_tflops, pair.base_ms) if name == "base" else (pair.new_tflops, pair.new_ms)
        for pair in pairs
        if pair.phase == "forward"
    ]
    credited = sum(tflops * time_ms for tflops, time_ms in rates if tflops)
    first_pass = _gigaflops(calls)
    if not (credited and first_pass):
        return None
    computed = sum(call.tflops * call.device_ms for call in calls if call.tflops and call.device_ms)
    uncounted = []
    if credited < (1 - SAME_AMOUNT_SHARE) * first_pass:
        uncounted.append("masked or padded scores, which the other run skips")
    if first_pass < (1 - SAME_AMOUNT_SHARE) * computed:
        uncounted.append("recomputation")
    if not uncounted:
        return None
    return (
        f"TFLOP/s count only useful work. The {name} run's own report gives {figure(computed / _device_ms(calls))} "
        f"forward, as it also counts {', and '.join(uncounted)}."
    )


def _per_call_us(calls: list[Call], total_ms: float | None) -> float | None:
    return total_ms * 1e3 / sum(call.count for call in calls) if calls and total_ms else None


def _pair(phase: str, before: list[Call], after: list[Call], same_flops: bool) -> CallPair:
    base_ms, new_ms = _device_ms(before), _device_ms(after)
    base_gigaflops, new_gigaflops = _gigaflops(before), _gigaflops(after)
    if same_flops:
        # One side may not know of a causal mask or of the lengths: the smaller exact count is the useful work of both.
        base_gigaflops = new_gigaflops = min(filter(None, (base_gigaflops, new_gigaflops)), default=None)
    return CallPair(
        phase=phase,
        shape=_listed(sorted(call.shape.describe_sizes() for call in (*before, *after))),
        base_backend=_listed([call.backend for call in before]) if before else None,
        new_backend=_listed([call.backend for call in after]) if after else None,
        base_ms=base_ms,
        new_ms=new_ms,
        speedup=base_ms / new_ms if base_ms and new_ms else None,
        base_tflops=base_gigaflops / base_ms if base_gigaflops and base_ms else None,
        new_tflops=new_gigaflops / new_ms if new_gigaflops and new_ms else None,
        base_host_us=_per_call_us(before, _host_ms(before)),
        new_host_us=_per_call_us(after, _host_ms(after)),
        base_device_us=_per_call_us(before, base_ms),
        new_device_us=_per_call_us(after, new_ms),
    )
