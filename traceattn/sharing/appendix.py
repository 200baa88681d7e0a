"""What a bug report needs beside the figures."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from traceattn.errors import TraceError
from traceattn.replay.study import Study
from traceattn.report.ops import top_kernels
from traceattn.report.records import KernelTime
from traceattn.sharing.repro.script import write_script
from traceattn.trace.formats.recording import Recorded


@dataclass(frozen=True)
class RunFacts:
    versions: dict[str, str]  # with the device
    settings: dict[str, str]  # the process's switches, and how the script set up its trainer, loaders and so on
    kernels: tuple[KernelTime, ...]  # the longest
    attention_kernels: tuple[KernelTime, ...]


@dataclass(frozen=True)
class Appendix:
    runs: tuple[RunFacts, ...] = ()  # a report's one, or a comparison's base and new
    script: str | None = None  # the reproducer
    why_no_script: str | None = None

    @property
    def lacks_versions(self) -> bool:
        return any("torch" not in run.versions for run in self.runs)


def appendix_of(studies: Sequence[Study]) -> Appendix:
    """Of a report's one trace or a comparison's two. A saved report has none."""
    appendix = Appendix(tuple(map(_facts, studies)))
    if not any(study.attention.kinds for study in studies):
        return appendix
    try:
        return replace(appendix, script=write_script(studies))
    except TraceError as error:
        return replace(appendix, why_no_script=str(error))


def _facts(study: Study) -> RunFacts:
    timeline, header = study.timeline, study.timeline.trace.header
    return RunFacts(
        versions={"device": timeline.device.name}
        | {name: one for name, one in header.versions.items() if name != "gpu"},
        settings=_settings(header.recording) if header.recording else {},
        kernels=top_kernels(study, np.ones(len(timeline.work), bool)),
        attention_kernels=top_kernels(study, study.attention.work_call >= 0),
    )


def _settings(recording: Recorded) -> dict[str, str]:
    """Where several calls of a kind differ, as two loaders may, a setting lists their values."""
    values = {name: [str(value)] for name, value in recording.settings.items()}
    for call in recording.calls:
        for name, value in call.values.items():
            values.setdefault(f"{call.kind}: {name}", []).append(str(value))
    return {name: ", ".join(dict.fromkeys(own)) for name, own in values.items()}
