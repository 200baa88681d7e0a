"""The layout of a report."""

from collections.abc import Sequence

from traceattn.analysis.results import Call, Finding, KernelTime, OpTime, Prediction, Summary
from traceattn.analysis.wording import counted, figure, gain, gain_range, label, ms, number, percent
from traceattn.attention.kernel_names import short_name
from traceattn.render.document import UNKNOWN, Block, Cell, Document, Items, Section, Table, number_cell, sections

MAX_NEXT = 3
MAX_CALLS = 8
MAX_OPS = 6
LEAST_SHARE = 0.002  # smaller parts of the budget are summed into one row

_EVIDENCE = {
    "ops": "op ancestry",
    "chain": "a matmul-softmax-matmul chain",
    "range": "your range",
    "kernel-names": "kernel names",
}


def report_document(summary: Summary, asked: int = 0) -> Document:
    """The first `asked` predictions are the user's own."""
    advice = [finding for finding in summary.findings if finding.kind == "advice"]
    notes = advice[MAX_NEXT:] + [finding for finding in summary.findings if finding.kind == "note"]
    longest, ops = summary.attention.calls, summary.ops
    # The longest rows, each forward pass above its backward.
    shapes = [(call.backend, call.shape.describe()) for call in longest]
    calls = sorted(
        longest[:MAX_CALLS],
        key=lambda call: (shapes.index((call.backend, call.shape.describe())), call.phase != "forward"),
    )
    return Document(
        title=f"traceattn report: {summary.source}",
        verdict=summary.verdict,
        context=_context(summary),
        doubts=[finding.text for finding in summary.findings if finding.kind == "doubt"],
        sections=sections(
            Section("Ranks", [_ranks(summary)], 0),
            Section("Budget", [_budget(summary)], 0),
            Section("Attention", _attention(calls, len(longest)), 0),
            Section("What if", [_predictions(summary.what_if[:asked])], 0),
            Section("Next", [Items([finding.text for finding in advice[:MAX_NEXT]], numbered=True)], 0),
            Section("Host and device per attention call", [_per_call(calls)], 1),
            Section("Efficiency", _efficiency(summary, calls), 1),
            Section("Why this kernel", [_why(calls)], 1),
            Section("Largest ops outside attention", [_ops(ops[:MAX_OPS])], 1),
            Section("Notes", [findings_list(notes)], 1),
            Section("Predictions", [_predictions(summary.what_if[asked:])]),
            Section("More attention calls", _attention(longest[MAX_CALLS:], 0)),
            Section("Largest kernels", [_kernels(summary.kernels)]),
            Section(
                "Largest unclassified kernels",
                [_kernels(summary.unclassified)],
                1 if summary.budget_ms["other"] > 0.05 * summary.step_ms.traced else 2,
            ),
            Section("Launches and waits", _host(summary)),
            Section("Layers", [_layers(summary)]),
            Section("Environment", [_environment(summary)]),
        ),
    )


def findings_list(findings: Sequence[Finding]) -> Items:
    return Items([finding.text for finding in findings])


def kernel_cell(name: str | None) -> Cell:
    return Cell(short_name(name), full=name) if name else Cell("")


def _context(summary: Summary) -> str:
    times = summary.step_ms
    step = f"{ms(times.traced)} per step under the profiler"
    if times.true is not None:
        step = f"{ms(times.true)} per step ({ms(times.traced)} under the profiler)"
    bound = {"unknown": "bound unknown", "mixed": "partly device-bound"}.get(summary.bound, f"{summary.bound}-bound")
    if summary.busy_share is not None:
        bound += f", {percent(summary.busy_share)} busy" + " in the trace" * (times.true is None)
    rank = [f"rank {summary.environment.rank} of {len(summary.ranks)} read"] if summary.ranks else []
    return " · ".join(
        [
            summary.environment.device,
            *rank,
            counted(summary.steps, "step"),
            step,
            "op time" if summary.time_basis == "op" else bound,
        ]
    )


def _budget(summary: Summary) -> Table:
    traced_ms, true_ms = summary.budget_ms, summary.true_budget_ms
    budgets = [true_ms, traced_ms] if true_ms else [traced_ms]
    shown_ms, whole_ms = budgets[0], sum(budgets[0].values()) or 1
    large = [part for part in shown_ms if any(budget[part] > LEAST_SHARE * sum(budget.values()) for budget in budgets)]
    large += ["attention"] * bool(
        summary.attention.calls and summary.attention.forward_ms is not None and "attention" not in large
    )
    rows = [
        (
            "outside ops" if part == "wait_host" and summary.time_basis == "op" else label(part),
            [budget[part] for budget in budgets],
        )
        for part in shown_ms
        if part in large
    ]
    rest_ms = [sum(part_ms for part, part_ms in budget.items() if part not in large) for budget in budgets]
    rows += [("the rest", rest_ms)] * any(rest_ms)
    longest_ms = max((times_ms[0] for _, times_ms in rows), default=0) or 1
    body: list[list[Cell | str]] = [
        [
            name,
            number_cell(times_ms[0], ms),
            number_cell(times_ms[0] / whole_ms, percent),
            Cell("", bar=times_ms[0] / longest_ms),
            *(number_cell(t, ms) for t in times_ms[1:]),
        ]
        for name, times_ms in rows
    ]
    first = "no profiler" if true_ms else "op time" if summary.time_basis == "op" else "traced"
    return Table(["part", first, "share", "", "traced"][: 3 + len(budgets)], body)


def _phase(call: Call) -> str:
    return "recomputed" if call.recomputed else call.phase


def _rate(call: Call) -> Cell:
    if call.gb_per_s:
        return Cell(f"{figure(call.gb_per_s)} GB/s", call.gb_per_s)
    if call.tflops is None and call.tflops_low is not None and call.tflops_high is not None:
        return Cell(f"{figure(call.tflops_low)} to {figure(call.tflops_high)}", call.tflops_low)
    return number_cell(call.tflops, figure)


def _attention(calls: Sequence[Call], total: int) -> list[Block]:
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
    kernels = {short_name(call.kernel): call.kernel for call in calls if call.kernel and call.fused}
    evidence = ", ".join(dict.fromkeys(_EVIDENCE.get(call.evidence, call.evidence) for call in calls))
    more = f" The longest {len(calls)} of {total} rows." * (total > len(calls))
    return [
        Table(["backend", "shape (B, H, S, D)", "phase", "calls", "time", "TFLOP/s", "of peak"], rows),
        Table(["kernel"], [[kernel_cell(name)] for name in kernels.values()]),
        f"Found by {evidence}.{more}" * bool(calls),
    ]


def _microseconds(value: float) -> str:
    return f"{figure(value)} µs"


def _per_call(calls: Sequence[Call]) -> Table:
    return Table(
        ["backend", "phase", "device", "host, traced", "host, estimated true", "launch delay"],
        [
            [
                call.backend,
                _phase(call),
                *(
                    number_cell(value, _microseconds)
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


def _efficiency(summary: Summary, shown: Sequence[Call]) -> list[Block]:
    calls = [call for call in shown if call.tflops and call.model_tflops and not call.gb_per_s]
    rows: list[list[Cell | str]] = [
        [
            call.backend,
            _phase(call),
            *(number_cell(value, figure) for value in (call.tflops, call.model_tflops, call.peak_tflops)),
        ]
        for call in calls
    ]
    mfu = summary.mfu
    whole = f"Whole-step MFU is unknown: {mfu.note}." * (summary.time_basis == "device")
    if mfu.tflops is not None:
        share = f", {percent(mfu.share_of_peak)} of peak" if mfu.share_of_peak else ""
        whole = f"Whole-step MFU: {figure(mfu.tflops)} model TFLOP/s{share}{f' ({mfu.note})' * bool(mfu.note)}."
    conventions = (
        "FlashAttention's count halves causal calls and takes backward as 2.5x forward; the model count does not "
        "halve, and takes 2x."
    )
    return [
        Table(["backend", "phase", "TFLOP/s, FlashAttention", "TFLOP/s, model", "dense peak"], rows),
        f"{conventions} {whole}" if rows else whole * bool(mfu.tflops),
    ]


def _why(calls: Sequence[Call]) -> Items:
    texts = [
        f"Not {option.backend} ({'recorded' if option.recorded else 'inferred'}): {option.reason.rstrip('.')}."
        + (f" To use it, {option.remedy}." if option.remedy else "")
        for call in calls
        for option in call.alternatives
    ]
    return Items(list(dict.fromkeys(texts)))


def _predictions(predictions: Sequence[Prediction]) -> Table:
    rows: list[list[Cell | str]] = []
    for one in predictions:
        if one.step_low_ms is None or one.step_high_ms is None or one.gain is None:
            rows.append([one.scenario, UNKNOWN, "", "", one.note or ""])
            continue
        gained = gain(one.gain) if one.gain >= 0 else percent(one.gain)
        gained = gain_range(one.gain_low or 0, one.gain_high or 0) if one.note and one.gain >= 0 else gained
        rows.append(
            [
                one.scenario,
                number_cell(one.step_ms, ms),
                f"{figure(one.step_low_ms)} to {ms(one.step_high_ms)}",
                Cell(gained, one.gain),
                one.note or "",
            ]
        )
    return Table(["scenario", "step", "range", "gain", "note"], rows)


def _ops(ops: Sequence[OpTime]) -> Table:
    return Table(
        ["op", "shapes", "category", "time"],
        [
            [
                Cell(op.op[:60], full=op.op if len(op.op) > 60 else None),
                op.shape,
                op.category,
                number_cell(op.device_ms, ms),
            ]
            for op in ops
        ],
    )


def _kernels(kernels: Sequence[KernelTime]) -> Table:
    return Table(
        ["kernel", "category", "count", "time"],
        [
            [kernel_cell(one.kernel), one.category, number_cell(one.count, number), number_cell(one.device_ms, ms)]
            for one in kernels
        ],
    )


def _host(summary: Summary) -> list[Block]:
    if not (launches := summary.launches):
        return []
    graphs = f" ({number(launches.graph_launches)} of graphs)" * bool(launches.graph_launches)
    full = f", {ms(launches.queue_full_ms)} of it held up by a full queue, which is no overhead" * bool(
        launches.queue_full_ms
    )
    phases = ", ".join(f"{phase} {ms(wait_ms)}" for phase, wait_ms in summary.host_wait_by_phase_ms.items())
    return [
        f"In the trace: {counted(launches.count, 'launch', 'launches')} per step{graphs} take the host "
        f"{ms(launches.host_ms)}{full}. The median one waits "
        f"{_microseconds(launches.median_delay_us)} to start, behind {number(launches.median_queue_depth)} others "
        f"(at most {launches.max_queue_depth:,}). "
        f"Waiting for the host by phase: {phases}.",
        Table(
            ["waiting for the launch of", "phase", "time"],
            [[wait.op, wait.phase, number_cell(wait.wait_ms, ms)] for wait in summary.host_waits[:MAX_OPS]],
        ),
        Table(
            ["sync", "in", "count", "host blocked", "GPU idle after"],
            [
                [
                    sync.name,
                    sync.source or "",
                    number_cell(sync.count, number),
                    number_cell(sync.blocked_ms, ms),
                    number_cell(sync.wait_ms, ms),
                ]
                for sync in summary.syncs
            ],
        ),
    ]


def _layers(summary: Summary) -> Table:
    return Table(
        ["layer", "time", "attention"],
        [[one.layer, number_cell(one.device_ms, ms), number_cell(one.attention_ms, ms)] for one in summary.layers],
    )


def _ranks(summary: Summary) -> Table:
    return Table(
        ["rank", "traced step", "busy", "attention", "host wait", "data wait", "comm. exposed", "overlapped", ""],
        [
            [
                number_cell(rank.rank, "{:.0f}".format),
                *(
                    number_cell(value, ms)
                    for value in (
                        rank.step_ms,
                        rank.device_busy_ms,
                        rank.attention_ms,
                        rank.budget_ms["wait_host"],
                        rank.budget_ms["wait_data"],
                    )
                ),
                *(
                    number_cell(value, ms)
                    for value in (rank.communication.exposed_ms, rank.communication.overlapped_ms)
                ),
                "straggler" if rank.rank == summary.straggler else "" if rank.complete else "incomplete",
            ]
            for rank in summary.ranks
        ],
    )


def _environment(summary: Summary) -> Table:
    environment = summary.environment
    rows = {
        "device": environment.device,
        "peak from": environment.peak_source,
        "rank": environment.world_size and f"{environment.rank} of {environment.world_size}",
        "profiler options": ", ".join(environment.profiler_options),
        "true step": summary.step_ms.true_source,
    } | {name: version for name, version in environment.versions.items() if name != "gpu"}
    return Table(["", "value"], [[name, str(value)] for name, value in rows.items() if value])
