"""The sections on a job's ranks and collectives."""

from traceattn.quantities import counted, figure, ms, number, size
from traceattn.render.document import Block, Cell, Table, number_cell
from traceattn.replay.job import Collective, Rank
from traceattn.report.records import Summary

MAX_COLLECTIVES = 12
_LIMITS = {"waiting": "waiting", "small-messages": "small messages", "slow-link": "slow link", "bandwidth": "bandwidth"}


def brief_ranks(summary: Summary) -> list[Block]:
    """A sentence, however many ranks there are. None where the advice on a straggler says it all."""
    is_advised = any(finding.code == "straggler" and finding.kind == "advice" for finding in summary.findings)
    if not summary.ranks or is_advised:
        return []
    if summary.straggler is not None:
        return [f"Rank {summary.straggler} is late: {summary.straggler_cause}."]
    transfer_ms, waiting_ms = summary.communication.transfer_ms, summary.communication.waiting_ms
    if transfer_ms is None:
        return [f"{counted(len(summary.ranks), 'rank')}, with no collectives in their traces."]
    if waiting_ms is None:
        return [f"{counted(len(summary.ranks), 'rank')}, whose collectives could not be matched."]
    return [f"Per rank and step, collectives take {ms(transfer_ms)} of transfer and {ms(waiting_ms)} of waiting."]


def rank_rows(summary: Summary) -> Table:
    headers = ["rank", "traced step", "busy", "attention", "host wait", "data wait", "comm. exposed", "waiting", ""]
    return Table(headers, [_rank_row(rank, summary.straggler) for rank in summary.ranks])


def _rank_row(rank: Rank, straggler: int | None) -> list[Cell | str]:
    times_ms = (
        rank.step_ms,
        rank.device_busy_ms,
        rank.attention_ms,
        rank.budget_ms["wait_host"],
        rank.budget_ms["wait_data"],
        rank.communication.exposed_ms,
        rank.communication.waiting_ms,
    )
    remark = "straggler" if rank.rank == straggler else "" if rank.complete else "incomplete"
    return [number_cell(rank.rank, "{:.0f}".format), *(number_cell(time_ms, ms) for time_ms in times_ms), remark]


def collective_blocks(summary: Summary) -> list[Block]:
    shown, others = summary.collectives[:MAX_COLLECTIVES], summary.collectives[MAX_COLLECTIVES:]
    headers = ["collective", "ranks", "calls", "size", "transfer", "waiting", "bus GB/s", "late rank", "limit"]
    blocks: list[Block] = [Table(headers, [_collective_row(row) for row in shown])]
    if shown and len(summary.ranks) > 1 and any(row.waiting_ms is not None for row in shown):
        blocks.append("Calls and times are per step, and means over the ranks.")
    if others:
        blocks.append(f"And {counted(len(others), 'shorter row')}, in the JSON report.")
    if any(row.transfer_is_upper_bound for row in shown):
        blocks.append(
            "≤ marks a transfer that includes the waiting for ranks that are missing or could not be matched."
        )
    return blocks


def _collective_row(row: Collective) -> list[Cell | str]:
    at_most, at_least = ("≤ ", "≥ ") if row.transfer_is_upper_bound else ("", "")
    return [
        f"{row.name} {row.dtype}" if row.dtype else row.name,
        number_cell(row.group_size, "{:.0f}".format),
        number_cell(row.count, number),
        number_cell(row.bytes, size),
        number_cell(row.transfer_ms, lambda time_ms: at_most + ms(time_ms)),
        number_cell(row.waiting_ms, ms),
        number_cell(row.bus_gb_per_s, lambda rate: at_least + figure(rate)),
        "" if row.late_rank is None else Cell(str(row.late_rank), row.late_rank),
        _LIMITS[row.limit] if row.limit else "",
    ]
