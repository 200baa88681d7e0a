"""The sections on modules and on memory."""

from traceattn.quantities import figure, ms, number, percent
from traceattn.render.document import Block, Cell, Table, number_cell
from traceattn.report.records import Memory, Summary
from traceattn.timeline.module_tree import short_path
from traceattn.trace.remedies import remedies_for

MAX_TYPES = 12
MAX_TREE_ROWS = 40
MAX_HOLDERS = 8
_PHASE_LABELS = {"earlier": "older than the trace (weights, optimizer state)", "optimizer": "from the optimizer"}


def megabytes(size_mb: float) -> str:
    return f"{figure(size_mb)} MB"


def layer_rows(summary: Summary) -> Table:
    return Table(
        ["layer", "time", "attention"],
        [[one.layer, number_cell(one.device_ms, ms), number_cell(one.attention_ms, ms)] for one in summary.layers],
    )


def module_blocks(summary: Summary) -> list[Block]:
    if not summary.modules or summary.module_coverage is None:
        return [_why_no_modules(summary)]
    blocks: list[Block] = [
        f"{percent(summary.module_coverage)} of the forward and backward time lies in a known module. "
        "A module's time includes that of the modules that it calls, and its own time does not.",
        _type_rows(summary),
        _tree_rows(summary),
    ]
    if len(summary.modules) > MAX_TREE_ROWS:
        blocks.append("The tree shows the longest modules. The JSON report and `report.modules` have all of them.")
    return blocks


def _why_no_modules(summary: Summary) -> str:
    environment = summary.environment
    has_lines = any(op.source for op in summary.ops)
    absent = "modules" if has_lines else "modules or lines"
    if "traceattn" not in environment.versions and "with_stack" not in environment.profiler_options:
        return f"The trace has no {absent}. {remedies_for(environment.versions).modules}"
    if has_lines:
        return "No module is known: the step's work ran outside any nn.Module, or in compiled code that hides them."
    return (
        "No module or line is known. `traceattn record` learns them in one extra step, which needs a script that "
        "runs long enough, and ops that it can follow."
    )


def _type_rows(summary: Summary) -> Table:
    by_own_time = sorted(summary.module_types, key=lambda one: -one.own_ms)
    return Table(
        ["class", "modules", "own time", "time"],
        [
            [one.type, number_cell(one.count, number), number_cell(one.own_ms, ms), number_cell(one.device_ms, ms)]
            for one in by_own_time[:MAX_TYPES]
        ],
    )


def _tree_rows(summary: Summary) -> Table:
    # A module takes at least as long as any under it, so the longest still form a tree.
    longest = set(sorted(summary.modules, key=lambda one: -one.device_ms)[:MAX_TREE_ROWS])
    rows: list[list[Cell | str]] = []
    paths_above = [""]
    for one in summary.modules:
        del paths_above[one.depth + 1 :]
        name = one.module.removeprefix(f"{paths_above[-1]}.")
        paths_above.append(one.module)
        if one in longest:
            count = f" ×{one.count}" if one.count > 1 else ""
            label = Cell(f"{'· ' * one.depth}{name}{count}", path=one.module + count)
            times = [number_cell(time_ms, ms) for time_ms in (one.device_ms, one.backward_ms)]
            rows.append([label, "" if name.startswith(one.type) else one.type, *times, one.source or ""])
    return Table(["module", "class", "time", "backward", "line"], rows)


def memory_blocks(summary: Summary) -> list[Block]:
    memory = summary.memory
    if memory.peak_mb is None:
        remedy = remedies_for(summary.environment.versions).memory
        return [f"The trace has no memory events, so the peak memory is unknown. {remedy}"]
    peak = f"Tensors take {megabytes(memory.peak_mb)} at the peak"
    if memory.peak_at_ms is None:
        return [f"{peak}. To see what holds it, use `traceattn record --memory`."]
    within = "".join(f", in {part}" for part in (memory.peak_op, _location(memory)) if part)
    sentences = [f"{peak}, {ms(memory.peak_at_ms)} into the traced step ({memory.peak_phase}{within})."]
    if memory.peak_is_partial:
        sentences.append("On the CPU the profiler leaves out older tensors, such as the weights.")
    if memory.attention_mb and memory.peak_without_attention_mb is not None:
        sentences.append(
            f"Attention allocated {megabytes(memory.attention_mb)} of that, "
            f"and without its tensors the peak would be {megabytes(memory.peak_without_attention_mb)}."
        )
    by_phase: list[list[Cell | str]] = [
        [_PHASE_LABELS.get(phase, f"from the {phase} pass"), number_cell(size_mb, megabytes)]
        for phase, size_mb in memory.by_phase_mb.items()
        if size_mb
    ]
    return [" ".join(sentences), Table(["alive at the peak", "size"], by_phase), _holder_rows(memory)]


def _location(memory: Memory) -> str:
    return " at ".join(part for part in (memory.peak_module, memory.peak_source) if part)


def _holder_rows(memory: Memory) -> Table:
    return Table(
        ["allocated by", "phase", "size", "in attention", "mostly in", "line"],
        [
            [
                Cell(short_path(one.module), full=one.module) if one.module else one.op or "outside any op",
                one.phase,
                number_cell(one.size_mb, megabytes),
                number_cell(one.attention_mb, megabytes),
                (one.op or "") if one.module else "",
                one.source or "",
            ]
            for one in memory.holders[:MAX_HOLDERS]
        ],
    )
