"""The sections on the parts of a step, its launches and its waits."""

from traceattn.quantities import counted, label, microseconds, ms, number, percent
from traceattn.render.document import Block, Cell, Table, number_cell
from traceattn.report.records import Summary
from traceattn.report.shares import budget_rows
from traceattn.waits.parts import Part

FIRST_PARTS = 5


def budget_table(summary: Summary, most_parts: int | None = None) -> Table:
    rows: list[list[Cell | str]] = [
        [
            _name(row.part, summary),
            number_cell(row.best_ms, ms),
            number_cell(row.share_of_step, percent),
            Cell("", bar=row.share_of_longest),
            number_cell(row.traced_ms, ms) if summary.true_budget_ms else "",
        ]
        for row in budget_rows(summary, most_parts)
    ]
    basis = "no profiler" if summary.true_budget_ms else "op time" if summary.time_basis == "op" else "traced"
    return Table(["", basis, "share", "", f"of {ms(summary.step_ms.traced)} traced"], rows)


def _name(part: Part | None, summary: Summary) -> str:
    if part is None:
        return "the rest"
    return "outside ops" if part == "wait_host" and summary.time_basis == "op" else label(part)


MAX_HOST_WAITS = 6


def host_blocks(summary: Summary) -> list[Block]:
    if not (launches := summary.launches):
        return []
    graphs = f" ({number(launches.graph_launches)} of graphs)" if launches.graph_launches else ""
    full = ""
    if launches.queue_full_ms:
        full = f", {ms(launches.queue_full_ms)} of it held up by a full queue, which is no overhead"
    phases = ", ".join(f"{phase} {ms(wait_ms)}" for phase, wait_ms in summary.host_wait_by_phase_ms.items())
    return [
        f"In the trace: {counted(launches.count, 'launch', 'launches')} per step{graphs} take the host "
        f"{ms(launches.host_ms)}{full}. The median one waits "
        f"{microseconds(launches.median_delay_us)} to start, behind {number(launches.median_queue_depth)} others "
        f"(at most {launches.max_queue_depth:,}). "
        f"Waiting for the host by phase: {phases}.",
        Table(
            ["waiting for the launch of", "phase", "time"],
            [[wait.op, wait.phase, number_cell(wait.wait_ms, ms)] for wait in summary.host_waits[:MAX_HOST_WAITS]],
        ),
        Table(
            ["sync", "where", "count", "host blocked", "GPU idle after"],
            [
                [
                    sync.name,
                    sync.whereabouts or "",
                    number_cell(sync.count, number),
                    number_cell(sync.blocked_ms, ms),
                    number_cell(sync.wait_ms, ms),
                ]
                for sync in summary.syncs
            ],
        ),
    ]
