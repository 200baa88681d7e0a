"""The sections on attention."""

from collections.abc import Sequence

from traceattn.attention.kernel_names import short_name
from traceattn.quantities import figure, microseconds, ms, number, percent
from traceattn.render.document import Block, Cell, Items, Table, kernel_cell, number_cell
from traceattn.render.sections.ops import mfu_sentence
from traceattn.report.records import Call, Summary

_EVIDENCE = {
    "ops": "op ancestry",
    "chain": "a matmul-softmax-matmul chain",
    "shapes": "the shape of the scores in compiled code",
    "range": "your range",
    "kernel-names": "kernel names",
}


def _phase(call: Call) -> str:
    return "recomputed" if call.recomputed else call.phase


def _rate(call: Call) -> Cell:
    if call.gb_per_s:
        return Cell(f"{figure(call.gb_per_s)} GB/s", call.gb_per_s)
    if call.tflops is None and call.tflops_low is not None and call.tflops_high is not None:
        return Cell(f"{figure(call.tflops_low)} to {figure(call.tflops_high)}", call.tflops_low)
    return number_cell(call.tflops, figure)


def call_rows(calls: Sequence[Call]) -> Table:
    rows: list[list[Cell | str]] = [
        [
            call.backend,
            call.shape.describe(),
            _phase(call),
            number_cell(call.count, number),
            number_cell(call.device_ms, ms),
            _rate(call),
            number_cell(call.share_of_bandwidth or call.share_of_peak, percent),
        ]
        for call in calls
    ]
    return Table(["backend", "shape (B, H, S, D)", "phase", "calls", "time", "TFLOP/s", "of peak"], rows)


def attention_blocks(calls: Sequence[Call], total: int) -> list[Block]:
    kernels = {short_name(call.kernel): call.kernel for call in calls if call.kernel and call.fused}
    evidence = ", ".join(dict.fromkeys(_EVIDENCE.get(call.evidence, call.evidence) for call in calls))
    more = f" The longest {len(calls)} of {total} rows." if total > len(calls) else ""
    return [
        call_rows(calls),
        Table(["kernel"], [[kernel_cell(name)] for name in kernels.values()]),
        f"Found by {evidence}.{more}" if calls else "",
    ]


def per_call_table(calls: Sequence[Call]) -> Table:
    return Table(
        ["backend", "shape", "phase", "device", "host, traced", "host, estimated true", "launch delay"],
        [
            [
                call.backend,
                call.shape.describe(),
                _phase(call),
                *(
                    number_cell(value, microseconds)
                    for value in (
                        call.device_us_per_call,
                        call.host_us_per_call,
                        call.true_host_us_per_call,
                        call.launch_delay_us,
                    )
                ),
            ]
            for call in calls
            if call.launch_delay_us is not None
        ],
    )


def efficiency_blocks(summary: Summary, shown: Sequence[Call]) -> list[Block]:
    calls = [call for call in shown if call.tflops and call.model_tflops and not call.gb_per_s]
    rows: list[list[Cell | str]] = [
        [
            call.backend,
            call.shape.describe(),
            _phase(call),
            *(number_cell(value, figure) for value in (call.tflops, call.model_tflops, call.peak_tflops)),
        ]
        for call in calls
    ]
    whole = mfu_sentence(summary)
    conventions = (
        "FlashAttention's count halves causal calls and takes backward as 2.5x forward; the model count does not "
        "halve, and takes 2x."
    )
    return [
        Table(["backend", "shape", "phase", "TFLOP/s, FlashAttention", "TFLOP/s, model", "dense peak"], rows),
        f"{conventions} {whole}".rstrip() if rows else whole if summary.mfu.tflops else "",
    ]


def why_this_kernel(calls: Sequence[Call]) -> Items:
    """Each reason names the calls that it is about, as a backend may run one call and refuse another."""
    names_by_reason: dict[tuple[str, str], list[str]] = {}
    explained = {f"{call.backend} on {call.shape.describe()}": call for call in calls if call.alternatives}
    for name, call in explained.items():
        for option in call.alternatives:
            reason = f"({'recorded' if option.recorded else 'inferred'}): {option.reason.rstrip('.')}."
            reason += f" To use it, {option.remedy}." if option.remedy else ""
            names_by_reason.setdefault((option.backend, reason), []).append(name)
    return Items(
        [f"For {' and '.join(names)}, not {backend} {reason}" for (backend, reason), names in names_by_reason.items()]
    )
