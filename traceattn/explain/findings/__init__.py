"""What is worth telling the user. One finding is one function, and quotes the measurement that set it off."""

from traceattn.explain.findings import attention, data, job, waiting
from traceattn.explain.findings.fixing import cause_before_syncs, combine, fix_findings, mark_alternatives
from traceattn.explain.findings.transfers import exposed_transfer
from traceattn.explain.findings.unfixed import unfixed_findings
from traceattn.explain.study import Study
from traceattn.results.advice import Finding
from traceattn.results.report import Summary
from traceattn.results.terms import FINDING_KINDS


def find_all(study: Study, summary: Summary) -> tuple[Finding, ...]:
    """Doubts first, then advice by predicted gain, then notes."""
    rules = (*job.RULES, *data.RULES, *attention.RULES, *waiting.RULES, exposed_transfer)
    found = [finding for rule in rules if (finding := rule(study, summary))]
    fixed = fix_findings(study)
    found += [*fixed, *unfixed_findings(study, summary, fixed)]
    found.sort(key=_rank)
    doubts, advice, notes = ([finding for finding in found if finding.kind == kind] for kind in FINDING_KINDS)
    advice = _straggler_before_its_waiting(cause_before_syncs(study, advice))
    return (*doubts, *mark_alternatives(advice), *combine(study, advice), *notes)


def _rank(finding: Finding) -> tuple[bool, float]:
    """Blocking launches distort every other prediction, so they come first whatever their own gain."""
    return finding.code != "launch-blocking", 0 if finding.gain is None else -finding.gain


def _straggler_before_its_waiting(advice: list[Finding]) -> list[Finding]:
    """Exposed communication includes the waiting for a straggler, so it always seems to offer more than its cause."""
    codes = [finding.code for finding in advice]
    if "straggler" not in codes or "exposed-communication" not in codes[: codes.index("straggler")]:
        return advice
    ordered = list(advice)
    ordered.insert(codes.index("straggler"), ordered.pop(codes.index("exposed-communication")))
    return ordered
