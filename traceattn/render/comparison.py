"""The layout of a comparison."""

from collections.abc import Sequence
from dataclasses import replace

from traceattn.comparison.records import CallPair, ComparisonSummary, OpChange, Run
from traceattn.comparison.waterfall import Waterfall, notable_ops, waterfall
from traceattn.quantities import counted, figure, ms, number, signed_ms, times
from traceattn.render.document import (
    UNKNOWN,
    Block,
    Cell,
    Document,
    Items,
    Section,
    Table,
    findings_list,
    number_cell,
    sections,
)
from traceattn.render.sections.fixes import fixes_section
from traceattn.render.sections.modules import megabytes

FIRST_SCREEN_LINES = 30
FIRST_PARTS = 2  # beside attention
FIRST_CALLS = 2
MAX_CALLS = 8
MAX_OPS = 6
MORE_OPS = 30
MAX_NAME_CHARS = 48
LAST_LINE = "Add --details for the evidence and all else."

# What the verdict's reader needs first. Kernels, versions and options follow from these, or seldom matter.
_MAIN_DIFFERENCES = ("backend", "shape", "dtype", "mask", "matmul dtype", "GPU", "ranks", "torch")


def comparison_document(result: ComparisonSummary) -> Document:
    others = Items([reason.text for reason in result.reasons[1:] if reason.text != result.noise.text])
    ops = notable_ops(result)
    overview = Section("", [others, _speedups(result), _differences(result)], 0, brief=[others, _brief(result)])
    steps = Section(
        "From the base step to the new one",
        [_waterfall(waterfall(result)), result.noise.text],
        0,
        brief=[_waterfall(waterfall(result, FIRST_PARTS))],
    )
    on_flops = [finding for finding in result.findings if finding.code == "useful-flops"]
    footnotes = [finding.text for finding in on_flops]
    attention = Section(
        "Attention",
        [_attention(result.attention[:MAX_CALLS]), *footnotes],
        0,
        brief=[_attention(result.attention[:FIRST_CALLS]), *footnotes],
    )
    notes = [finding for finding in result.findings if finding.kind != "doubt" and finding not in on_flops]
    document = Document(
        title=f"traceattn compare: {result.base.source} to {result.new.source}",
        verdict=result.verdict,
        context=_context(result),
        doubts=[finding.text for finding in result.findings if finding.kind == "doubt"],
        last_line=LAST_LINE,
        sections=sections(
            overview,
            steps,
            attention,
            fixes_section("Fixes for the new run", result.next, result.what_if, step_is_true=result.basis == "true"),
            Section("Host and device per attention call", [_per_call(result)], 1),
            Section("Largest changes outside attention", [_ops(ops[:MAX_OPS])], 1),
            Section("Ranks", [_ranks(result)], 1),
            Section(
                "Collectives, as means over the ranks" if result.ranks else "Collectives", [_collectives(result)], 1
            ),
            Section("Notes", [findings_list(notes)], 1),
            Section("More changes", [_ops(ops[MAX_OPS:MORE_OPS])]),
        ),
    )
    return fit_first_screen(document, spare=[attention.title, steps.title, overview.title])


def fit_first_screen(document: Document, spare: Sequence[str]) -> Document:
    """Moves the sections of these titles to the details, one after another, until the first screen fits."""
    from traceattn.render.terminal import to_text

    for title in spare:
        if to_text(document).count("\n") <= FIRST_SCREEN_LINES:
            break
        # A section without a title cannot be folded away, so there it is only the brief form that goes.
        moved = [
            section if section.title != title else replace(section, depth=1) if title else replace(section, brief=[])
            for section in document.sections
        ]
        document = replace(document, sections=moved)
    return document


def name_cell(name: str) -> Cell:
    return Cell(name) if len(name) <= MAX_NAME_CHARS else Cell(name[: MAX_NAME_CHARS - 1] + "…", full=name)


def _context(result: ComparisonSummary) -> str:
    parts = [f"{result.basis} step times", f"base {_steps(result.base)}", f"new {_steps(result.new)}"]
    if result.ranks:
        parts.append(f"means of {counted(len(result.ranks), 'rank')}")
    return " · ".join(parts)


def _steps(run: Run) -> str:
    spread = "" if run.spread_ms is None else f" ± {figure(run.spread_ms)}"
    return f"{ms(run.step_ms).removesuffix(' ms')}{spread} ms" + (
        f" over {counted(run.steps, 'step')}" if run.steps else ", as given"
    )


def _memory(result: ComparisonSummary) -> tuple[str, str] | None:
    before_mb, after_mb = result.base.peak_memory_mb, result.new.peak_memory_mb
    if before_mb is None or after_mb is None or result.peak_memory_change_mb is None:
        return None
    sign = "+" if result.peak_memory_change_mb > 0 else ""
    return megabytes(before_mb), f"{megabytes(after_mb)} ({sign}{megabytes(result.peak_memory_change_mb)})"


def _differences(result: ComparisonSummary) -> Block:
    rows = [[one.what, one.base, one.new] for one in result.differences]
    if memory := _memory(result):
        rows.append(["peak memory", *memory])
    same = "Backend, shapes, GPU, versions and profiler options are the same."
    return Table(["what differs", "base", "new"], rows) if rows else same


def _brief(result: ComparisonSummary) -> str:
    changes = [f"{one.what} {one.base} → {one.new}" for one in result.differences if one.what in _MAIN_DIFFERENCES]
    if memory := _memory(result):
        changes.append("peak memory {} → {}".format(*memory))
    return f"What differs: {' · '.join(changes)}" if changes else ""


def _speedups(result: ComparisonSummary) -> Table:
    figures = (result.attention_speedup, result.expected_step_speedup, result.step_speedup)
    return Table(
        ["attention speed-up", "step speed-up it should give", "step speed-up it gave"],
        [[number_cell(value, times) for value in figures]],
    )


def _waterfall(way: Waterfall) -> Table:
    rows: list[list[Cell | str]] = [
        [
            stage.name,
            number_cell(stage.base_ms, ms),
            number_cell(stage.new_ms, ms),
            number_cell(stage.change_ms, signed_ms),
            Cell("", bar=stage.size),
        ]
        for stage in (*way.parts, way.step)
    ]
    return Table(["", "base", "new", "change", ""], rows, ends_in_total=True)


def _both(before: float | None, after: float | None) -> Cell:
    if before is None and after is None:
        return Cell(UNKNOWN)
    text = " → ".join(UNKNOWN if value is None else figure(value) for value in (before, after))
    return Cell(text, before if after is None else after)


def _attention(pairs: Sequence[CallPair]) -> Table:
    return Table(
        ["", "shape (B, H, S, D)", "ms", "speed-up", "TFLOP/s"],
        [
            [
                pair.phase,
                name_cell(pair.shape),
                _both(pair.base_ms, pair.new_ms),
                number_cell(pair.speedup, times),
                _both(pair.base_tflops, pair.new_tflops),
            ]
            for pair in pairs
        ],
    )


def _per_call(result: ComparisonSummary) -> Table:
    return Table(
        ["phase", "shape", "device µs", "host µs, traced"],
        [
            [
                pair.phase,
                name_cell(pair.shape),
                _both(pair.base_device_us, pair.new_device_us),
                _both(pair.base_host_us, pair.new_host_us),
            ]
            for pair in result.attention[:MAX_CALLS]
        ],
    )


def _ops(ops: Sequence[OpChange]) -> Table:
    def counts(op: OpChange) -> str:
        return " → ".join(UNKNOWN if count is None else number(count) for count in (op.base_count, op.new_count))

    return Table(
        ["op", "shapes", "count", "change"],
        [[name_cell(op.op), name_cell(op.shape), counts(op), number_cell(op.change_ms, signed_ms)] for op in ops],
    )


def _ranks(result: ComparisonSummary) -> Table:
    return Table(
        ["rank", "attention ms", "exposed communication ms, traced"],
        [
            [
                Cell(str(one.rank), one.rank),
                _both(one.base_attention_ms, one.new_attention_ms),
                _both(one.base_exposed_ms, one.new_exposed_ms),
            ]
            for one in result.ranks
        ],
    )


def _collectives(result: ComparisonSummary) -> Table:
    return Table(
        ["collective", "transfer ms", "waiting ms, traced"],
        [
            [
                name_cell(one.name),
                _both(one.base_transfer_ms, one.new_transfer_ms),
                _both(one.base_waiting_ms, one.new_waiting_ms),
            ]
            for one in result.collectives
        ],
    )
