"""The sections on what to change."""

from collections.abc import Sequence

import msgspec

from traceattn.causes.finding import BEST_COMBINATION, Finding
from traceattn.quantities import megabytes, ms, speedup, speedup_range
from traceattn.render.document import UNKNOWN, Cell, Section, Table, number_cell
from traceattn.replay.prediction import Prediction

FIRST_FIXES = 3
_PER = {"step": "", "gpu-work": " of GPU work", "sample": " per sample", "token": " per token"}


def fixes_section(
    title: str, findings: Sequence[Finding], predictions: Sequence[Prediction], *, step_is_true: bool
) -> Section:
    """The advice among the findings, best first, and the best combination of fixes.

    Without a true step there is only a range of speed-ups, since one figure would be that of a profiled step.
    """
    if not step_is_true:
        predictions = [msgspec.structs.replace(one, step_ms=None) for one in predictions]
    whole, brief = (_fixes_table(findings, predictions, brief=brief) for brief in (False, True))
    return Section(title, [whole], 0, brief=[brief])


def _fixes_table(findings: Sequence[Finding], predictions: Sequence[Prediction], *, brief: bool) -> Table:
    by_scenario: dict[str | None, Prediction] = {one.scenario: one for one in predictions}
    advice = [finding for finding in findings if finding.kind == "advice"]
    numbered = [(f"{place}. ", one) for place, one in enumerate(advice[:FIRST_FIXES] if brief else advice, 1)]
    shown = {finding.scenario for _, finding in numbered}
    numbered += [("", one) for one in findings if one.code == BEST_COMBINATION and one.scenario not in shown]
    rows: list[list[Cell | str]] = []
    for place, (number, finding) in enumerate(numbered):
        figures = _outcome(by_scenario.get(finding.scenario))
        rows.append([_advice_cell(number, finding, brief, is_first=place == 0), *figures])
    of_gpu_work = any(one.gain_of == "gpu-work" for one in predictions)
    return Table(["", "step", "speed-up" + (_PER["gpu-work"] if of_gpu_work else ""), "memory"], rows)


def _advice_cell(number: str, finding: Finding, brief: bool, *, is_first: bool) -> Cell:
    if finding.title is None:
        return Cell(number + finding.code, remark=finding.text)
    lines = list(finding.lines)
    if brief and lines and finding.cost:
        lines[-1] += f"{';' if '# ' in lines[-1] else '  #'} costs {finding.cost}"
    needs_text = not brief or (is_first and not lines)
    name = f"{finding.fix}: " if finding.fix else ""
    return Cell(number + name + finding.title, code="\n".join(lines), remark=finding.text if needs_text else None)


def _outcome(prediction: Prediction | None, per: str = "") -> list[Cell]:
    """The step, the speed-up with its range, and the peak of memory."""
    if prediction is None:
        return [Cell(UNKNOWN)] * 3
    peak_mb = prediction.peak_memory_mb
    overflow = ", does not fit" if prediction.fits is False else ""
    memory = Cell(UNKNOWN) if peak_mb is None else Cell(megabytes(peak_mb) + overflow, peak_mb)
    if prediction.gain is None or prediction.gain_low is None or prediction.gain_high is None:
        return [Cell(UNKNOWN), Cell(UNKNOWN), memory]
    low, high = (speedup(one).removesuffix("x") for one in (prediction.gain_low, prediction.gain_high))
    text = speedup(prediction.gain) + per + ("" if low == high else f" ({low}–{high})")
    if prediction.step_ms is None and prediction.gain_of == "step":
        text = speedup_range(prediction.gain_low, prediction.gain_high)
    return [number_cell(prediction.step_ms, ms), Cell(text, prediction.gain), memory]


def predictions_table(predictions: Sequence[Prediction]) -> Table:
    rows: list[list[Cell | str]] = [
        [one.scenario, *_outcome(one, _PER[one.gain_of]), one.note or ""] for one in predictions
    ]
    return Table(["", "step", "speed-up", "memory", "note"], rows)
