"""The report on one trace, or on one job."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import msgspec

from traceattn.api.result import Result, data_frame
from traceattn.causes.advisor import Advisor
from traceattn.causes.finding import Finding
from traceattn.causes.registry import parse_scenario
from traceattn.errors import TraceError
from traceattn.render.document import Document
from traceattn.render.report import report_document
from traceattn.replay.job import Collective
from traceattn.replay.prediction import Prediction
from traceattn.replay.study import Study
from traceattn.report.catalogue import Catalogue, catalogue_of
from traceattn.report.outlook import Outlook, outlook_of
from traceattn.report.records import LayerTime, Summary
from traceattn.report.tables import ranks_table, struct_table
from traceattn.waits.parts import Budget

if TYPE_CHECKING:
    import pandas as pd

PLOTS = (
    "budget",
    "waiting",
    "timeline",
    "speedup",
    "calls",
    "efficiency",
    "roofline",
    "modules",
    "memory",
    "length",
    "batch",
)
_TABLES = ("steps", "attention", "calls", "kernels", "ops", "waits", "layers", "ranks", "collectives")


class _Findings(tuple[Finding, ...]):
    """A tuple's own text would run them together."""

    def __repr__(self) -> str:
        return "\n\n".join(map(repr, self)) or "()"


class Report(Result):
    """Get one from `traceattn.load` or `traceattn.record`. docs/python.md describes the DataFrames' columns."""

    def __init__(self, summary: Summary, advisor: Advisor | None, files: Sequence[tuple[int, str]] = ()) -> None:
        self._summary: Summary = summary
        self._advisor = advisor  # None in a report read back from JSON
        self._study = study = advisor.study if advisor else None
        self._studies = [study] if study else []
        self._files = files  # each rank with its location
        self._inputs = [location for _, location in files]
        self._scratch: object = None  # keeps a temporary trace for as long as the report lives

    @property
    def _events(self) -> Study:
        return self._predicting.study

    @property
    def _predicting(self) -> Advisor:
        if self._advisor is None:
            raise TraceError(
                f"{self._summary.source}: a saved report holds figures but no events. Load its trace for this."
            )
        return self._advisor

    @property
    def bound(self) -> str:
        """`device`, `mixed`, `host`, `input`, `communication`, `transfer` or `unknown`."""
        return self._summary.bound

    @property
    def step_ms(self) -> float:
        """The true step, or the traced one where that is unknown. `to_dict()["step_ms"]` has both."""
        return self._summary.step.ms

    @property
    def budget(self) -> Budget:
        """The milliseconds of each part of the step: without the profiler where that is known, and else as traced."""
        return dict(self._summary.true_budget_ms or self._summary.budget_ms)

    @property
    def peak_memory_mb(self) -> float | None:
        """Of the allocated tensors. None where the trace does not show it."""
        return self._summary.memory.peak_mb

    @property
    def fixes(self) -> tuple[Finding, ...]:
        """The findings that advise a fix, best first."""
        return _Findings(one for one in self.findings if one.kind == "advice" and one.fix)

    @property
    def findings(self) -> tuple[Finding, ...]:
        """Each has a `code` and a `text`: doubts first, then advice by predicted gain, then notes."""
        return _Findings(self._summary.findings)

    @cached_property
    def steps(self) -> "pd.DataFrame":
        """A row for each traced step, with its budget."""
        from traceattn.report.tables import steps_table

        return data_frame(steps_table(self._events))

    @cached_property
    def attention(self) -> "pd.DataFrame":
        """A row for each backend, shape and phase."""
        from traceattn.report.tables import attention_table

        return data_frame(attention_table(self._summary))

    @cached_property
    def calls(self) -> "pd.DataFrame":
        """A row for each single attention call."""
        from traceattn.report.tables import calls_table

        return data_frame(calls_table(self._events))

    @cached_property
    def kernels(self) -> "pd.DataFrame":
        """A row for each single kernel, copy and memset."""
        from traceattn.report.tables import kernels_table

        return data_frame(kernels_table(self._events))

    @cached_property
    def ops(self) -> "pd.DataFrame":
        """A row for each single op that the model or autograd called."""
        from traceattn.report.tables import ops_table

        return data_frame(ops_table(self._events))

    @cached_property
    def waits(self) -> "pd.DataFrame":
        """A row for each stretch in which the device was idle, with its cause."""
        from traceattn.report.tables import waits_table

        return data_frame(waits_table(self._events))

    @cached_property
    def layers(self) -> "pd.DataFrame":
        """A row for each layer; empty unless the trace has modules or annotations."""
        return data_frame(struct_table(self._summary.layers, LayerTime))

    @cached_property
    def modules(self) -> "pd.DataFrame":
        """A row for each module; empty unless the trace is a recording or has stacks."""
        from traceattn.report.tables import modules_table

        return data_frame(modules_table(self._events))

    @cached_property
    def memory(self) -> "pd.DataFrame":
        """A row for each allocation and each free; empty unless memory was recorded."""
        from traceattn.report.tables import memory_table

        return data_frame(memory_table(self._events))

    @cached_property
    def ranks(self) -> "pd.DataFrame":
        """A row for each rank; empty unless several were loaded."""
        return data_frame(ranks_table(self._summary))

    @cached_property
    def collectives(self) -> "pd.DataFrame":
        """A row for each name, group size and message size of the collectives."""
        return data_frame(struct_table(self._summary.collectives, Collective))

    def rows(self, finding: Finding | str) -> "pd.DataFrame":
        """The rows behind a finding, given itself or its code."""
        found = next((one for one in self.findings if finding in (one, one.code)), None)
        if found is None:
            raise TraceError(
                f"this report has no finding {finding!r}. It has: {', '.join(one.code for one in self.findings)}."
            )
        frame = getattr(self, found.table if found.table in _TABLES else "steps")
        for column, values in found.where.items():
            frame = frame[frame[column].isin(values)]
        return frame

    def what_if(self, *scenarios: str, **changes: float | str) -> Prediction:
        """Predict the step after all of these changes: `what_if(attention=2)`, `what_if("bf16", batch="2x")`."""
        text = ",".join([*scenarios, *(f"{name}={value}" for name, value in changes.items())])
        saved = next((one for one in self._summary.what_if if one.scenario == text), None)
        return saved or self._predicting.predict(parse_scenario(text))

    def plot(self, kind: str = "budget", *, step: int = 0) -> Any:
        """A plotly figure.

        `kind` is `budget`, `waiting`, `speedup`, `calls`, `efficiency`, `roofline`, `modules`, `length` or `batch`,
        or the `timeline` or `memory` of one `step`.
        """
        from traceattn.render.figures.attention import calls_figure, efficiency_figure
        from traceattn.render.figures.budget import budget_figure, naming_rank, speedup_figure, waiting_figure
        from traceattn.render.figures.modules import memory_figure, modules_figure
        from traceattn.render.figures.roofline import roofline_figure
        from traceattn.render.figures.sizes import batch_figure, length_figure
        from traceattn.render.figures.timeline import timeline_figure
        from traceattn.report.plot_data import speedup_curve, step_lanes
        from traceattn.report.roofline_plot import roofline_plot
        from traceattn.report.tables import memory_curve, steps_table

        makers: dict[str, Callable[[], Any]] = {
            "budget": lambda: budget_figure(self._summary, steps_table(self._study) if self._study else None),
            "timeline": lambda: timeline_figure(step_lanes(self._events, step), step),
            "speedup": lambda: speedup_figure(speedup_curve(self._predicting)),
            "waiting": lambda: waiting_figure(self._summary),
            "calls": lambda: calls_figure(self._summary),
            "efficiency": lambda: efficiency_figure(self._summary),
            "roofline": lambda: roofline_figure(roofline_plot(self._summary.ops, self._events.peak)),
            "modules": lambda: modules_figure(self._summary),
            "memory": lambda: memory_figure(memory_curve(self._events, step)),
            "length": lambda: length_figure(self._outlook),
            "batch": lambda: batch_figure(self._outlook),
        }
        if kind not in makers:
            raise TraceError(f"the plot {kind!r} is not known. Use one of: {', '.join(PLOTS)}.")
        figure = makers[kind]()
        return figure if kind in ("waiting", "speedup") else naming_rank(figure, self._summary)

    def require_backend(self, *backends: str) -> str:
        """A gate for CI. If it passes, it returns a sentence that says why.

        Raises:
            AssertionError: Another backend ran on some rank, or no attention did.
            TraceError: That cannot be judged, as when the trace is cut off.
        """
        from traceattn.comparison import gates

        return gates.require_backend(self._summary, backends)

    def to_hta(self) -> Any:
        """The same traces as a HolisticTraceAnalysis `TraceAnalysis`. Needs the `hta` extra."""
        from traceattn.api.handover import open_in_hta

        if not self._files:
            raise TraceError(f"{self._summary.source}: a saved report holds no trace to hand over. Load its trace.")
        return open_in_hta(self._files)

    @cached_property
    def _outlook(self) -> Outlook:
        return outlook_of(self._predicting)

    def _document(self) -> Document:
        return report_document(self._summary, self._summary.what_ifs_asked)

    def _detailed_document(self) -> Document:
        return self._whole_document(None)

    def _page_document(self) -> Document:
        return self._whole_document(catalogue_of(self._study) if self._study else None)

    def _whole_document(self, catalogue: Catalogue | None) -> Document:
        outlook = self._outlook if self._advisor else None
        return report_document(self._summary, self._summary.what_ifs_asked, catalogue, outlook)

    def _figures(self) -> list[Any]:
        from traceattn.render.figures.timeline import step_to_show

        kinds = PLOTS if self._study else ("budget", "waiting", "calls", "efficiency", "modules")
        figures = (self.plot(kind, step=step_to_show(self._summary)) for kind in kinds)
        return [figure for figure in figures if any(len(trace.x) for trace in figure.data)]


# As in `result`, the rest of the package reaches into a report through functions.


def study_of(report: Report) -> Study:
    """Raises TraceError for a report that was read back from JSON."""
    return report._events


def advisor_of(report: Report) -> Advisor:
    return report._predicting


def has_events(report: Report) -> bool:
    return report._study is not None


def add_note(report: Report, note: Finding) -> Report:
    report._summary = msgspec.structs.replace(report._summary, findings=(*report.findings, note))
    return report


def keep_alive(report: Report, scratch: object) -> None:
    """Keeps the temporary folder of a report's trace for as long as the report lives."""
    report._scratch = scratch
