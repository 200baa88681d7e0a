"""The layout of a report."""

from collections.abc import Sequence
from dataclasses import replace

from traceattn.attention.kernel_names import short_name
from traceattn.causes.finding import BEST_COMBINATION
from traceattn.quantities import counted, figure, megabytes, ms, percent, significant
from traceattn.render.document import Block, Document, Section, Table, findings_list, sections
from traceattn.render.sections.attention import (
    attention_blocks,
    call_rows,
    efficiency_blocks,
    per_call_table,
    why_this_kernel,
)
from traceattn.render.sections.budget import FIRST_PARTS, budget_table, host_blocks
from traceattn.render.sections.catalogue import catalogue_sections
from traceattn.render.sections.fixes import fixes_section, predictions_table
from traceattn.render.sections.job import brief_ranks, collective_blocks, rank_rows
from traceattn.render.sections.modules import layer_rows, memory_blocks, module_blocks
from traceattn.render.sections.ops import kernel_rows, roofline_blocks
from traceattn.render.sections.sizes import sizes_blocks
from traceattn.report.catalogue import Catalogue
from traceattn.report.outlook import Outlook
from traceattn.report.records import Call, Memory, Summary, Throughput

MAX_CALLS = 8
FIRST_CALLS = 3
# Notes that say what the figures are about.
_ON_FIRST_SCREEN = ("left-out-steps", "inference-steps", "linear-attention", "several-gpus")


def report_document(
    summary: Summary, asked: int = 0, catalogue: Catalogue | None = None, outlook: Outlook | None = None
) -> Document:
    """The first `asked` predictions are the user's own."""
    notes = [one for one in summary.findings if one.kind == "note" and one.code != BEST_COMBINATION]
    longest = summary.attention.calls
    calls = _forward_first(longest[:MAX_CALLS])
    return Document(
        title=f"traceattn report: {summary.source}",
        verdict=summary.verdict,
        context=_context(summary),
        doubts=[finding.text for finding in summary.findings if finding.kind == "doubt"],
        last_line=_last_line(summary),
        sections=sections(
            Section("", [one.text for one in notes if one.code in _ON_FIRST_SCREEN], 0),
            Section("Ranks", [rank_rows(summary)], 0, brief=brief_ranks(summary)),
            Section("Budget", [budget_table(summary)], 0, brief=[budget_table(summary, FIRST_PARTS)]),
            Section("Attention", attention_blocks(calls, len(longest)), 0, brief=_brief_attention(longest)),
            Section("What if", [predictions_table(summary.what_if[:asked])], 0),
            fixes_section("Fixes", summary.findings, summary.what_if, step_is_true=summary.step.is_true),
            Section("Other sizes", sizes_blocks(outlook), 1),
            Section("Host and device per attention call", [per_call_table(calls)], 1),
            Section("Efficiency", efficiency_blocks(summary, calls), 1),
            Section("Why this kernel", [why_this_kernel(calls)], 1),
            Section("Largest ops outside attention", roofline_blocks(summary), 1),
            Section("Collectives", collective_blocks(summary), 1),
            Section("Notes", [findings_list([one for one in notes if one.code not in _ON_FIRST_SCREEN])], 1),
            Section("Predictions", [predictions_table(summary.what_if[asked:])]),
            Section("More attention calls", attention_blocks(longest[MAX_CALLS:], 0)),
            *catalogue_sections(summary, catalogue),
            Section(
                "Largest unclassified kernels",
                [kernel_rows(summary.unclassified)],
                1 if summary.budget_ms["other"] > 0.05 * summary.step_ms.traced else 2,
            ),
            Section("Launches and waits", host_blocks(summary)),
            Section("Modules", module_blocks(summary)),
            Section("Memory", memory_blocks(summary)),
            Section("Layers", [layer_rows(summary)]),
            Section("Environment", [_environment(summary)]),
        ),
    )


def _forward_first(calls: Sequence[Call]) -> list[Call]:
    """In their order, but with each forward pass above its backward."""
    shapes = [(call.backend, call.shape.describe()) for call in calls]
    return sorted(
        calls, key=lambda call: (shapes.index((call.backend, call.shape.describe())), call.phase != "forward")
    )


def _brief_attention(longest: Sequence[Call]) -> list[Block]:
    """The longest shapes, each with all its phases, and the main kernel."""
    by_shape: dict[tuple[str, str], list[Call]] = {}
    for call in _forward_first(longest):
        by_shape.setdefault((call.backend, call.shape.describe()), []).append(call)
    shown: list[Call] = []
    for calls in by_shape.values():
        if shown and len(shown) + len(calls) > FIRST_CALLS:
            break
        shown += calls
    kernels = [f"Kernel: {short_name(call.kernel)}." for call in shown[:1] if call.kernel and call.fused]
    more = [f"{counted(len(longest) - len(shown), 'more row')} under --details."] if len(longest) > len(shown) else []
    rows = call_rows(shown)
    return [replace(rows, headers=["", *rows.headers[1:]]), " ".join([*kernels, *more])]


def _last_line(summary: Summary) -> str:
    details = "Add --details for the evidence and all else."
    if any(finding.fix for finding in summary.findings if finding.kind == "advice"):
        return f"Get a measured patch with `traceattn try train.py`. {details}"
    return details


def _context(summary: Summary) -> str:
    times = summary.step_ms
    step = f"{ms(times.traced)} per step under the profiler" if times.true is None else f"{ms(times.true)} per step"
    bound = {"unknown": "bound unknown", "mixed": "partly device-bound"}.get(summary.bound, f"{summary.bound}-bound")
    busy_includes_waiting = summary.bound in ("communication", "transfer") or (
        summary.bound == "mixed" and any(finding.code == "exposed-transfer" for finding in summary.findings)
    )
    if summary.busy_share is not None and not busy_includes_waiting:
        bound += f", {percent(summary.busy_share)} busy" + (" in the trace" if times.true is None else "")
    rank = [f"rank {summary.environment.rank} of {len(summary.ranks)} read"] if summary.ranks else []
    return " · ".join(
        [
            summary.environment.device,
            *rank,
            step,
            *_throughput(summary.throughput),
            *_peak_memory(summary.memory),
            "op time" if summary.time_basis == "op" else bound,
        ]
    )


def _throughput(throughput: Throughput) -> list[str]:
    if throughput.tokens_per_s:
        return [f"{figure(significant(throughput.tokens_per_s, 3))} tokens/s"]
    return [f"{figure(significant(throughput.samples_per_s, 3))} samples/s"] if throughput.samples_per_s else []


def _peak_memory(memory: Memory) -> list[str]:
    if not memory.peak_mb or memory.peak_is_partial:
        return []
    of_what = f"of {megabytes(memory.capacity_mb)}" if memory.capacity_mb else "at the peak"
    return [f"{megabytes(memory.peak_mb)} {of_what}"]


def _environment(summary: Summary) -> Table:
    environment = summary.environment
    rows = {
        "device": environment.device,
        "peak from": environment.peak_source,
        "rank": environment.world_size and f"{environment.rank} of {environment.world_size}",
        "profiler options": ", ".join(environment.profiler_options),
        "steps": summary.steps,
        "traced step": ms(summary.step_ms.traced),
        "true step": summary.step_ms.true_source,
    } | {name: version for name, version in environment.versions.items() if name != "gpu"}
    return Table(["", "value"], [[name, str(value)] for name, value in rows.items() if value])
