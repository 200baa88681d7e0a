"""Two summaries in, one explanation out."""

from collections import defaultdict
from collections.abc import Sequence

from traceattn.explain.comparing import pairing, sides
from traceattn.explain.comparing.evidence import Evidence
from traceattn.explain.comparing.headline import headline
from traceattn.explain.comparing.jobs import collective_changes, rank_changes
from traceattn.explain.comparing.ops import MAX_OP_CHANGES
from traceattn.explain.comparing.reasons import find_reasons
from traceattn.results.advice import BEST_COMBINATION, Finding, Prediction
from traceattn.results.comparison import Basis, ComparisonSummary
from traceattn.results.modules import Memory
from traceattn.results.report import Summary
from traceattn.results.units import share_of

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
