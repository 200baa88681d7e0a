"""The doubts and notes of a report. Each is one function, and quotes the measurement that set it off."""

from traceattn.causes.advice import find_causes
from traceattn.causes.advisor import Advisor
from traceattn.causes.finding import Finding
from traceattn.report.notes import attention, headroom, job, script, trace
from traceattn.report.records import Summary


def find_all(advisor: Advisor, summary: Summary) -> tuple[Finding, ...]:
    """Doubts first, then the causes' advice, then notes."""
    study = advisor.study
    advice, small = find_causes(advisor)
    said = {finding.code for finding in (*advice, *small)}
    rules = (*job.RULES, *trace.RULES, *attention.RULES, *script.RULES)
    found = [*filter(None, (rule(study, summary) for rule in rules)), *small]
    found += [finding for rule in headroom.RULES if (finding := rule(study, summary)) and finding.code not in said]
    found.sort(key=lambda finding: -(finding.gain or 0))
    return (*(one for one in found if one.kind == "doubt"), *advice, *(one for one in found if one.kind == "note"))
