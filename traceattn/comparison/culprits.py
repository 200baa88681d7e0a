"""What grew or shrank outside attention, in words. `sign` is +1 for growth and -1 for the opposite."""

import statistics
from collections import defaultdict

from traceattn.comparison.evidence import Evidence
from traceattn.comparison.ops import UNLISTED, VARIOUS, unlisted_ms
from traceattn.comparison.sides import OWN_WORK
from traceattn.quantities import counted, label, ms
from traceattn.report.records import Summary

FEWER_LAUNCHES_SHARE = 0.05
MAX_SYNCS = 2  # named in one sentence
MOST = 0.5  # the share of a change that "most" stands for


def moved_part(evidence: Evidence, sign: int, *, work_only: bool = False) -> str:
    """The part outside attention that moved furthest that way."""
    parts = [part for part in (OWN_WORK if work_only else evidence.change_ms) if part != "attention"]
    return max(parts, key=lambda part: sign * evidence.change_ms[part])


def describe_culprit(evidence: Evidence, sign: int, *, work_only: bool = False) -> str:
    part = moved_part(evidence, sign, work_only=work_only)
    text = f"{label(part)} {'grew' if sign > 0 else 'shrank'} by {ms(sign * evidence.change_ms[part])}"
    more = "more" if sign > 0 else "fewer"
    if part in ("wait_sync", "wait_host", "copies") and (syncs := _extra_syncs(evidence, sign)):
        return f"{counted(sum(syncs.values()), f'{more} sync')} per step, at {' and '.join(syncs)}; {text}"
    if part in ("communication", "wait_communication"):
        return text + _why_communication_moved(evidence, sign)
    if part in OWN_WORK:
        return text + _leading_op(evidence, part, sign)
    launches = sign * extra_launches(evidence)
    if part == "wait_host" and launches > 0:
        return f"{text}, with {counted(launches, f'{more} launch', f'{more} launches')} per step"
    return text


def extra_launches(evidence: Evidence) -> float:
    """How many more the new run makes per step; 0 if that is few, or if a trace has no launch calls."""
    before, after = evidence.base.launches, evidence.new.launches
    if before is None or after is None or abs(after.count - before.count) <= FEWER_LAUNCHES_SHARE * before.count:
        return 0.0
    return after.count - before.count


def _extra_syncs(evidence: Evidence, sign: int) -> dict[str, float]:
    """The syncs whose count moved furthest that way, and by how much."""
    extra: defaultdict[str, float] = defaultdict(float)
    for direction, run in ((-sign, evidence.base), (sign, evidence.new)):
        for sync in run.syncs:
            extra[sync.name] += direction * sync.count
    if sum(extra.values()) < 1:
        return {}  # the same syncs under other names
    moved = sorted((name for name in sorted(extra) if extra[name] >= 1), key=lambda name: -extra[name])
    return {name: extra[name] for name in moved[:MAX_SYNCS]}


def _leading_op(evidence: Evidence, part: str, sign: int) -> str:
    """An op is summed over its shapes first: one shape can grow while the op as a whole does not."""
    rows = [op for op in evidence.ops if op.category == part and op.op != UNLISTED]
    by_op_ms: defaultdict[str, float] = defaultdict(float)
    for row in rows:
        by_op_ms[row.op] += sign * row.change_ms
    name, op_ms = max(by_op_ms.items(), key=lambda item: item[1], default=("", 0.0))
    # The rows that a report leaves out could hold as much of this op, or of another.
    if op_ms <= max(unlisted_ms(evidence.base), unlisted_ms(evidence.new)):
        return ""
    largest = max((row for row in rows if row.op == name), key=lambda row: sign * row.change_ms)
    if largest.shape not in ("", VARIOUS) and sign * largest.change_ms > MOST * op_ms:
        name, op_ms = f"{name} ({largest.shape})", sign * largest.change_ms
    return f", {'most in' if op_ms > MOST * sign * evidence.change_ms[part] else 'led by'} {name}"


def _why_communication_moved(evidence: Evidence, sign: int) -> str:
    slow, fast = (evidence.new, evidence.base) if sign > 0 else (evidence.base, evidence.new)
    if slow.straggler is not None and slow.straggler != fast.straggler:
        return f", as the ranks {'now' if sign > 0 else 'no longer'} wait for rank {slow.straggler}"
    moved_ms = sign * evidence.change_ms["communication"]
    before, after = evidence.before, evidence.after
    # Without the other ranks the waiting is unknown, and what seems transfer may be waiting.
    if before.waiting_ms is not None and after.waiting_ms is not None and before.transfer_ms and after.transfer_ms:
        if sign * (after.waiting_ms - before.waiting_ms) > MOST * moved_ms:
            return ", most in waiting for other ranks"
        if sign * (after.transfer_ms - before.transfer_ms) > MOST * moved_ms:
            return ", most in the transfers themselves"
    if _overlapped_ms(fast) - _overlapped_ms(slow) > MOST * moved_ms > 0:
        return f", as {'less' if sign > 0 else 'more'} of it is hidden behind other work"
    return ""


def _overlapped_ms(summary: Summary) -> float:
    of_ranks_ms = [rank.communication.overlapped_ms for rank in summary.ranks]
    return statistics.fmean(of_ranks_ms) if of_ranks_ms else summary.communication.overlapped_ms
