"""Which attention calls are a trace's main ones, and what the trace says of each."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from traceattn.attention.finder import CallKind
from traceattn.attention.regions import known_ops
from traceattn.attention.rows import attention_rows
from traceattn.replay.study import Study
from traceattn.report.attention import CallTimes
from traceattn.sharing.repro.case import Traced
from traceattn.timeline.intervals import pick
from traceattn.trace.events import Indexes, Mask
from traceattn.trace.inputs import Inputs

SDPA_OP = r"^aten::(scaled_dot_product_attention|_scaled_dot_product_\w+_attention(_for_cpu)?)$"


@dataclass(frozen=True)
class MainCall:
    kind: CallKind
    calls_per_step: float
    forward: Traced
    backward: Traced | None
    sdpa_inputs: tuple[Inputs, Inputs] | None  # of the SDPA op as it was called, and as autocast passed it on
    backward_inputs: list[Inputs]  # of the ops of one backward pass, in their order
    tf32: bool | None


def main_calls(study: Study) -> list[MainCall]:
    """One for each forward row of the attention table, the longest with its backward pass first."""
    attention, times = study.attention, CallTimes(study)
    # A backward pass that is not linked to its forward pass has the same sizes, but knows less of the rest.
    alike: defaultdict[tuple, list[int]] = defaultdict(list)
    for number, kind in enumerate(attention.kinds):
        alike[_key(kind), kind.phase].append(number)

    def calls_like(kind: CallKind, phase: str) -> Indexes:
        numbers = alike[_key(kind), phase]
        exact = [number for number in numbers if attention.kinds[number].shape == kind.shape]
        return np.flatnonzero(np.isin(attention.call_kind, exact or numbers))

    rows = [row for row in attention_rows(attention) if row.kind.phase == "forward"]
    # Where sizes vary within a row, the kind that was called most often stands for it.
    kinds = {_key(kind): kind for kind in (max(row.kinds, key=row.kinds.__getitem__) for row in rows)}.values()
    found = [(kind, calls_like(kind, "forward"), calls_like(kind, "backward")) for kind in kinds]
    found.sort(key=lambda one: -np.nansum(times.device_ns[np.append(one[1], one[2])]))
    return [_main_call(study, times, *one) for one in found]


def _key(kind: CallKind) -> tuple:
    return kind.backend, kind.shape.describe()


def _main_call(study: Study, times: CallTimes, kind: CallKind, forward: Indexes, backward: Indexes) -> MainCall:
    timeline, attention = study.timeline, study.attention
    backward_ops = timeline.work_op[np.isin(attention.work_call, backward[:1])]
    return MainCall(
        kind=kind,
        calls_per_step=len(forward) / timeline.steps,
        forward=_traced(study, times, forward),
        backward=_traced(study, times, backward) if len(backward) else None,
        sdpa_inputs=_sdpa_inputs(study, int(forward[0])),
        backward_inputs=[timeline.events.inputs_of(row) for row in backward_ops[backward_ops >= 0].tolist()],
        tf32=ran_on_tf32(study, attention.work_call == forward[0]),
    )


def _traced(study: Study, times: CallTimes, calls: Indexes) -> Traced:
    timeline, device_ns, main = study.timeline, times.device_ns[calls], study.attention.call_main[calls]
    if np.isnan(device_ns).all():
        return Traced(None, None)
    names = timeline.events.name[timeline.work.row[main[main >= 0]]]
    return Traced(float(np.nanmean(device_ns)) / 1e3, timeline.events.names[np.bincount(names).argmax()])


def _sdpa_inputs(study: Study, call: int) -> tuple[Inputs, Inputs] | None:
    timeline, attention = study.timeline, study.attention
    events = timeline.events
    ops = timeline.ops.named(SDPA_OP)
    spans = timeline.places.spans(attention.host_rows[attention.host_call == call])
    rows = [row for row in ops.row[spans.encloses(ops.start)].tolist() if known_ops(events.name_of(row))]
    if not rows:
        return None
    of_the_same_op = [row for row in rows if events.name[row] == events.name[rows[0]]]
    return events.inputs_of(rows[0]), events.inputs_of(of_the_same_op[-1])


def ran_on_tf32(study: Study, work: Mask | Indexes) -> bool | None:
    """Whether this work's fp32 products did. None if it has none."""
    roofline = study.roofline
    kinds = np.unique(pick(roofline.call_kind, roofline.work_call[work]))
    answers = {roofline.kinds[kind].tf32 for kind in kinds[kinds >= 0].tolist()} - {None}
    return any(answers) if answers else None
