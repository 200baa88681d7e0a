"""Two summaries in, one explanation out."""

from collections import defaultdict
from collections.abc import Sequence

from traceattn.causes.finding import BEST_COMBINATION, Finding
from traceattn.comparison import pairing, sides
from traceattn.comparison.evidence import Evidence
from traceattn.comparison.ops import MAX_OP_CHANGES
from traceattn.comparison.reasons import find_reasons
from traceattn.comparison.records import Basis, CollectiveChange, ComparisonSummary, RankChange, Reason
from traceattn.comparison.throughput import faster_or_slower, rates
from traceattn.quantities import ms, share_of
from traceattn.replay.job import Collective
from traceattn.replay.prediction import Prediction
from traceattn.report.records import Memory, Summary


def headline(evidence: Evidence, main: Reason) -> str:
    """What attention did, what the step did, and why. Whichever of the two changed comes first."""
    if main.code == "different-workload":
        return main.text
    step = changed(evidence.before.step_ms, evidence.after.step_ms, level=not evidence.noise.significant)
    which = "step" if evidence.basis == "true" else "traced step"
    if not evidence.attention_ms or not all(evidence.attention_ms):
        return f"The {which} {step}. {main.text}"
    attention = changed(*evidence.attention_ms, level=evidence.attention_is_level)
    if evidence.attention_is_level and evidence.noise.significant:
        return f"The {which} {step}, though attention {attention}. {main.text}"
    return f"Attention {attention}, and the {which} {step}. {main.text}"


def changed(before_ms: float, after_ms: float, *, level: bool) -> str:
    figures = f"({ms(before_ms)} to {ms(after_ms)})"
    if level or not (before_ms and after_ms):
        return f"did not change beyond noise {figures}"
    return f"got {faster_or_slower(before_ms, after_ms)} {figures}"


def rank_changes(base: Summary, new: Summary) -> tuple[RankChange, ...]:
    after = {rank.rank: rank for rank in new.ranks}
    return tuple(
        RankChange(
            rank=rank.rank,
            base_attention_ms=rank.attention_ms,
            new_attention_ms=after[rank.rank].attention_ms,
            base_exposed_ms=rank.communication.exposed_ms,
            new_exposed_ms=after[rank.rank].communication.exposed_ms,
        )
        for rank in base.ranks
        if rank.rank in after
    )


def collective_changes(base: Summary, new: Summary) -> tuple[CollectiveChange, ...]:
    """By name, since a change of the buckets changes every message's size. Empty unless both runs list them."""
    before, after = base.collectives, new.collectives
    if not before or not after:
        return ()
    changes = []
    for name in dict.fromkeys(collective.name for collective in (*before, *after)):
        base_rows, new_rows = ([one for one in rows if one.name == name] for rows in (before, after))
        changes.append(
            CollectiveChange(
                name=name,
                base_transfer_ms=sum(one.transfer_ms for one in base_rows),
                new_transfer_ms=sum(one.transfer_ms for one in new_rows),
                base_waiting_ms=_waiting_ms(base_rows),
                new_waiting_ms=_waiting_ms(new_rows),
            )
        )
    return tuple(changes)


def _waiting_ms(rows: Sequence[Collective]) -> float | None:
    known_ms = [one.waiting_ms for one in rows if one.waiting_ms is not None]
    return sum(known_ms) if len(known_ms) == len(rows) else None


_LIKENESS_NOTES = {
    "repacked": "The runs hold the same sequences, padded or packed differently, so they count as the same work.",
    "sampled": "The lengths vary from step to step, and both runs could have drawn them from one distribution, so "
    "they count as the same work. Give both one seed to compare them more exactly.",
}


def compare_summaries(base: Summary, new: Summary) -> ComparisonSummary:
    return explain(Evidence(base, new, sides.common_basis((base, new))))


def explain(evidence: Evidence) -> ComparisonSummary:
    base, new, before, after = evidence.base, evidence.new, evidence.before, evidence.after
    reasons = find_reasons(evidence)
    attention_ms = evidence.attention_ms
    expected_ms = before.step_ms + evidence.change_ms["attention"]
    advice, predictions = advice_for(new)
    return ComparisonSummary(
        verdict=headline(evidence, reasons[0]),
        basis=evidence.basis,
        base=before,
        new=after,
        differences=pairing.differences(base, new),
        step_change_ms=evidence.step_change_ms,
        change_ms=evidence.change_ms,
        attention_speedup=attention_ms[0] / attention_ms[1] if attention_ms and all(attention_ms) else None,
        expected_step_speedup=before.step_ms / expected_ms if attention_ms and expected_ms > 0 else None,
        step_speedup=share_of(before.step_ms, after.step_ms),
        noise=evidence.noise,
        reasons=reasons,
        attention=evidence.calls,
        ops=evidence.ops[:MAX_OP_CHANGES],
        findings=(*doubts([("Base run", base), ("New run", new)], evidence.basis), *_notes(evidence)),
        next=advice,
        what_if=predictions,
        ranks=rank_changes(base, new),
        peak_memory_change_mb=_memory_change_mb(base.memory, new.memory),
        collectives=collective_changes(base, new),
        throughput=rates(base, new, (before.step_ms, after.step_ms)) if evidence.likeness == "different" else None,
    )


def advice_for(summary: Summary) -> tuple[tuple[Finding, ...], tuple[Prediction, ...]]:
    """What the table of fixes is made from."""
    advice = (one for one in summary.findings if one.kind == "advice" or one.code == BEST_COMBINATION)
    return tuple(advice), summary.what_if


def _memory_change_mb(before: Memory, after: Memory) -> float | None:
    """A peak that lacks the tensors older than its trace cannot be set against one that has them."""
    if before.peak_mb is None or after.peak_mb is None or before.peak_is_partial != after.peak_is_partial:
        return None
    return after.peak_mb - before.peak_mb


def doubts(runs: Sequence[tuple[str, Summary]], basis: Basis) -> tuple[Finding, ...]:
    """Each doubt once, after the names of the runs that it is about."""
    found = []
    if basis == "traced":
        text = (
            "These are traced steps: the profiler slows the host by a factor that varies from run to run. For true "
            f"ones, pass --step-ms for {'both' if len(runs) == 2 else 'all'}, or use `traceattn record`."
        )
        found.append(Finding(code="no-true-step", text=text, kind="doubt"))
    names: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for name, summary in runs:
        for finding in summary.findings:
            if finding.kind == "doubt" and finding.code != "no-true-step":
                names[finding.code, finding.text].append(name)
    everyone = "Both runs" if len(runs) == 2 else "All runs"
    for (code, text), whose in names.items():
        prefix = everyone if len(whose) == len(runs) else ", ".join(whose)
        found.append(Finding(code=code, text=f"{prefix}: {text}", kind="doubt"))
    return tuple(found)


def _notes(evidence: Evidence) -> list[Finding]:
    notes = []
    if text := _LIKENESS_NOTES.get(evidence.likeness):
        notes.append(Finding(code="same-work", text=text, kind="note"))
    if evidence.likeness == "unverified" and evidence.work_changed:
        text = (
            "Neither shapes nor a kernel that both runs have show that they hold the same batch. Record with "
            "record_shapes=True, and outside CUDA graphs."
        )
        notes.append(Finding(code="sizes-unknown", text=text, kind="doubt"))
    for name, run in (("base", evidence.base), ("new", evidence.new)):
        if text := pairing.why_tflops_differ(name, run, evidence.calls):
            notes.append(Finding(code="useful-flops", text=text, kind="note"))
    for name, job in (("Base", evidence.base), ("New", evidence.new)):
        if job.ranks:
            shown = (
                f"rank {job.environment.rank}; it has no straggler"
                if job.straggler is None
                else f"its straggler, rank {job.straggler}: {job.straggler_cause}"
            )
            text = (
                f"{name} run: a job of {len(job.ranks)} ranks. The step and its parts are means over them. The "
                f"calls and ops are those of {shown}."
            )
            notes.append(Finding(code="job", text=text, kind="note"))
    return notes
