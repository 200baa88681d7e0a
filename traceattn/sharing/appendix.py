"""What a bug report needs beside the figures."""

from collections.abc import Sequence
from dataclasses import dataclass

from traceattn.errors import TraceError
from traceattn.replay.study import Study
from traceattn.sharing.repro.script import write_script


@dataclass(frozen=True)
class Appendix:
    script: str | None = None  # the reproducer
    why_no_script: str | None = None
    lacks_versions: bool = False


def appendix_of(studies: Sequence[Study]) -> Appendix:
    """Of a report's one trace or a comparison's two. A saved report has none."""
    if not studies:
        return Appendix()
    lacks_versions = any("torch" not in study.timeline.trace.header.versions for study in studies)
    if not any(study.attention.kinds for study in studies):
        return Appendix(lacks_versions=lacks_versions)
    try:
        return Appendix(script=write_script(studies), lacks_versions=lacks_versions)
    except TraceError as error:
        return Appendix(why_no_script=str(error), lacks_versions=lacks_versions)
