"""The whole script: what it repeats and what it cannot know, a function for each call, and the timing."""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files

from traceattn.cost.gpus import peak_of
from traceattn.errors import TraceError
from traceattn.files import with_checksum
from traceattn.quantities import counted
from traceattn.replay.study import Study
from traceattn.sharing.repro.attention import attention_case
from traceattn.sharing.repro.calls import main_calls
from traceattn.sharing.repro.case import CannotRebuildError, Case, Traced, checksum, literal
from traceattn.sharing.repro.ops import REBUILDABLE, op_cases

MAX_CASES = 3  # for each trace: enough for an encoder, a decoder and their cross-attention
_VERSIONED = ("python", "torch", "cuda", "cudnn", "flash-attn", "triton", "driver")
_VERSION = re.compile(r"[0-9]{1,6}(\.[0-9]{1,6}){0,3}(\+(cu|rocm)[0-9.]{1,8})?")
_NO_SHAPES = (
    "the trace has no shapes, so no call can be rebuilt. Record it with `traceattn record`, or with "
    "torch.profiler.profile(record_shapes=True)."
)
_OPENING = '''"""Runs {subject} of a profiled step alone, and prints the trace's time per call beside its own.

Written by traceattn. It needs only {packages}. A trace holds no values, so the tensors are random.
{clock}
"""

import json
import platform
import statistics
import sys
import tempfile
import time
import zlib
from collections import Counter
from pathlib import Path

import torch
import torch.nn.functional as F

DEVICE = {device}
WARM_UP_CALLS, CALLS = 3, 15
REST_S = 0.02  # between calls. Without it a long loop meets the GPU's power limit, which lowers its clock.'''
_GPU_CLOCK = "A call's time is the sum of its kernels' times, as in the trace: the host's launches are not in it."


@dataclass(frozen=True)
class _Variant:
    label: str  # empty for a single trace
    study: Study
    cases: list[Case]
    left_out: list[str]


def write_script(studies: Sequence[Study], op: str | None = None) -> str:
    """Of one trace, or of the two of a comparison. Raises TraceError if one has nothing that can be rebuilt."""
    op = op and op.removeprefix("aten::")
    if op is not None and op not in REBUILDABLE:
        raise TraceError(f"the op {op!r} cannot be rebuilt. These can: {', '.join(sorted(REBUILDABLE))}.")
    labels = ("base", "new") if len(studies) == 2 else ("",)
    variants = [_variant(label, study, op) for label, study in zip(labels, studies, strict=True)]
    packages = {case.package for variant in variants for case in variant.cases if case.package}
    on_cpu = all(study.timeline.mode == "cpu" for study in studies)
    opening = _OPENING.format(
        subject="one op" if op else "the attention calls",
        packages=" and ".join(["torch", *sorted(packages)]),
        clock="The trace is of a CPU, so this runs on the CPU too." if on_cpu else _GPU_CLOCK,
        device='"cpu"' if on_cpu else '"cuda" if torch.cuda.is_available() else "cpu"',
    )
    functions, main = [], ['print("Here:", versions())']
    for variant in variants:
        main.append(f'print("{variant.label.capitalize() or "Trace"}: {_environment(variant.study)}")')
    main.append("ran = [")
    for variant in variants:
        for number, case in enumerate(variant.cases, 1):
            name = f"{variant.label or 'call'}_{number}"
            functions.append(_function(name, case))
            main.append(f"    {_measurement(name, variant.label, case)},")
        main += [f"    # {line}" for line in variant.left_out]
    main += ["]", "sys.exit(0 if all(ran) else 1)"]
    harness = files(__package__).joinpath("harness.txt").read_text(encoding="utf-8").rstrip()
    parts = [opening, *functions, harness, f'if __name__ == "__main__":\n{_indented(main)}']
    return with_checksum("\n\n\n".join(parts) + "\n", "# {}")


def _variant(label: str, study: Study, op: str | None) -> _Variant:
    where = f"in the {label} trace, " if label else ""
    events = study.timeline.events
    if not any(text.strip(b"\x00") for text in events.input_texts):
        raise TraceError(where + _NO_SHAPES)
    try:
        cases, left_out = (op_cases(study, op), []) if op else _attention_cases(study)
    except CannotRebuildError as error:
        raise TraceError(f"{where}{f'aten::{op}' if op else 'attention'} cannot be rebuilt, since {error}.") from None
    if len(cases) > MAX_CASES:
        left_out.append(f"Left out: {counted(len(cases) - MAX_CASES, 'shorter kind')} of call.")
    return _Variant(label, study, cases[:MAX_CASES], left_out)


def _attention_cases(study: Study) -> tuple[list[Case], list[str]]:
    cases, reasons = [], []
    for call in main_calls(study):
        try:
            if not call.kind.shape.is_known:
                raise CannotRebuildError(
                    "no op shows its shapes. Record it with record_shapes=True and the CPU's activity, and without "
                    "CUDA graphs"
                )
            cases.append(attention_case(call, study.timeline.trace.header.recording))
        except CannotRebuildError as error:
            reasons.append(str(error))
    if not cases:
        raise CannotRebuildError(
            reasons[0] if reasons else "the trace has no forward call of it. --op picks another op"
        )
    return cases, [f"Left out: a call that cannot be rebuilt, since {reason}." for reason in dict.fromkeys(reasons)]


def _environment(study: Study) -> str:
    """The GPU by its row in our table, and the versions that are plain numbers."""
    header, peak = study.timeline.trace.header, peak_of(study.timeline.device.name)
    device = "CPU" if study.timeline.mode == "cpu" else "a GPU"
    if peak:
        device = " ".join(re.findall(r"[A-Za-z0-9]+", peak.pattern.partition("(")[0].partition("|")[0])) or device
    matches = {name: _VERSION.match(header.versions.get(name, "")) for name in _VERSIONED}
    return ", ".join([device, *([f"{name} {match[0]}" for name, match in matches.items() if match] or ["no versions"])])


def _function(name: str, case: Case) -> str:
    lines = [f'"""{case.title}; {counted(case.calls_per_step, "call")} per step."""']
    lines += [f"# The trace does not hold {unknown}." for unknown in case.unknowns]
    imports = [line for line in case.setup if line.startswith("from ")]
    lines += [*imports, ""] if imports else []
    if case.tf32 is not None:
        lines.append(f"torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = {literal(case.tf32)}")
    lines += [line for line in case.setup if line not in imports]
    lines += ["", "def call():", _indented(case.call), "", f"return call, [{', '.join(case.inputs)}]"]
    return f"def {name}():\n{_indented(lines)}"


def _measurement(name: str, label: str, case: Case) -> str:
    title = f"{label}: {case.title}" if label else case.title
    arguments = [f'"{title}"', name]
    if case.backward:
        arguments.append(literal(case.gradient_strides))
    if case.fell_back:
        arguments.append("fell_back=True")
    phases = {"forward": case.forward, "backward": case.backward}
    arguments += [f"{phase}={_figures(traced)}" for phase, traced in phases.items() if traced]
    return f"measure({', '.join(arguments)})"


def _figures(traced: Traced) -> str:
    time_us = None if traced.us_per_call is None else round(traced.us_per_call, 2)
    return literal((time_us, None if traced.kernel is None else checksum(traced.kernel)))


def _indented(lines: Sequence[str]) -> str:
    return textwrap.indent("\n".join(lines), "    ")
