"""The sections on what to change."""

from collections.abc import Sequence

import msgspec

from traceattn.causes.finding import BEST_COMBINATION, Finding, predicted_gain
from traceattn.quantities import figure, ms
from traceattn.render.document import UNKNOWN, Cell, Section, Table, number_cell
from traceattn.replay.prediction import Prediction

FIRST_FIXES = 3


def fixes_section(
    title: str, findings: Sequence[Finding], predictions: Sequence[Prediction], *, step_is_true: bool
) -> Section:
    """The advice among the findings, best first, and the best combination of fixes.

    Without a true step there is only a range, since one predicted time would be that of a profiled step.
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
    rows: list[list[Cell | str]] = [
        [_advice_cell(number, finding, brief, is_first=place == 0), *_outcome(by_scenario.get(finding.scenario))]
        for place, (number, finding) in enumerate(numbered)
    ]
    if any(one.gain_of == "gpu-work" for one in predictions):
        return Table(["", "gain"], [[row[0], row[-1]] for row in rows])
    return Table(["", "step", "range, ms", "gain"], rows)


def _advice_cell(number: str, finding: Finding, brief: bool, *, is_first: bool) -> Cell:
    if finding.title is None:
        return Cell(number + finding.code, remark=finding.text)
    lines = list(finding.lines)
    if brief and lines and finding.cost:
        lines[-1] += f"  # costs {finding.cost}"
    needs_text = not brief or (is_first and not lines)
    return Cell(number + finding.title, code="\n".join(lines), remark=finding.text if needs_text else None)


def _outcome(prediction: Prediction | None) -> list[Cell]:
    if prediction is None or prediction.gain is None:
        return [Cell(UNKNOWN), Cell(""), Cell("")]
    gain = Cell(predicted_gain(prediction), prediction.gain)
    if prediction.step_low_ms is None or prediction.step_high_ms is None:
        return [Cell(UNKNOWN), Cell(""), gain]
    return [
        number_cell(prediction.step_ms, ms),
        Cell(f"{figure(prediction.step_low_ms)} to {figure(prediction.step_high_ms)}", prediction.step_low_ms),
        gain,
    ]


def predictions_table(predictions: Sequence[Prediction]) -> Table:
    rows: list[list[Cell | str]] = [[one.scenario, *_outcome(one), one.note or ""] for one in predictions]
    return Table(["", "step", "range, ms", "gain", "note"], rows)
