"""The report on a watched run."""

# ruff: noqa: SLF001  # it hands on to a report of its own base class

from typing import Any

import msgspec

from traceattn.api.report import Report, _Findings
from traceattn.api.result import to_json
from traceattn.causes.finding import Finding
from traceattn.errors import TraceError
from traceattn.render.document import Document
from traceattn.render.run import run_document
from traceattn.report.records import SCHEMA
from traceattn.runs.records import Run
from traceattn.trace.privacy import showable_summary


def no_trace_error(run: Run) -> TraceError:
    return TraceError(
        f"{run.source}: this needs a trace, and the run has none. `traceattn snap` takes one while it runs."
    )


class WatchedRun(Report):
    """The whole `run`, and in all else the report on its latest trace. Get one from `traceattn.load`."""

    def __init__(self, run: Run, trace: Report | None) -> None:
        self._advisor = self._study = None
        self._files = ()
        vars(self).update(vars(trace) if trace else {})
        self._trace = trace
        self.run = showable_summary(run)

    @property
    def _summary(self) -> Any:
        if self._trace is None:
            raise no_trace_error(self.run)
        return self._showable

    @_summary.setter
    def _summary(self, summary: Any) -> None:
        self._showable = showable_summary(summary)

    @property
    def verdict(self) -> str:
        return self.run.verdict

    @property
    def step_ms(self) -> float:
        """That of the latest trace, or without one the mean of the run."""
        return super().step_ms if self._trace or self.run.step_ms is None else self.run.step_ms

    @property
    def findings(self) -> tuple[Finding, ...]:
        """Those of the run, and then those of its latest trace."""
        return _Findings((*self.run.findings, *(self._trace.findings if self._trace else ())))

    def plot(self, kind: str = "run", *, step: int = 0) -> Any:
        """A plotly figure: the step over the whole `run`, `run-memory`, or any plot of the latest trace."""
        from traceattn.render.figures.run import growth_figure, step_figure

        if kind in ("run", "run-memory"):
            return step_figure(self.run) if kind == "run" else growth_figure(self.run)
        return super().plot(kind, step=step)

    def _document(self) -> Document:
        return run_document(self.run, self._trace._document() if self._trace else None)

    def _detailed_document(self) -> Document:
        return run_document(self.run, self._trace._detailed_document() if self._trace else None)

    def _page_document(self) -> Document:
        return run_document(self.run, self._trace._page_document() if self._trace else None)

    def _figures(self) -> list[Any]:
        own = [self.plot(kind) for kind, rows in (("run", self.run.windows), ("run-memory", self.run.memory)) if rows]
        return own + (self._trace._figures() if self._trace else [])

    def _json(self) -> bytes:
        run = self.run
        alone = {"schema": SCHEMA, "source": run.source, "verdict": run.verdict, "findings": ()}
        return to_json((msgspec.json.decode(self._trace._json()) if self._trace else alone) | {"run": run})
