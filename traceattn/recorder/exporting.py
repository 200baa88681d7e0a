"""Gets the trace out of a profile that the user ran."""

import gzip
import io
import os
import shutil
from pathlib import Path
from typing import Any

import torch

from traceattn.errors import TraceError
from traceattn.files import scratch_folder
from traceattn.recorder.writing import write_trace

_GZIP_MAGIC = b"\x1f\x8b"


def export_profile(profile: Any, path: Path) -> None:
    """Write the last finished cycle of a `torch.profiler.profile` to `path`, compressed as its suffix says."""
    if _results(profile) is None:
        if torch.autograd._profiler_enabled():
            raise TraceError("The profile is still running. Load it after its `with` block, or in on_trace_ready.")
        raise TraceError("The profile has recorded nothing. Run it, for enough steps to reach its active phase.")
    try:
        _make_export_repeatable(profile)
    except RuntimeError as error:
        raise TraceError(
            f"torch exports a profile only once, and refused this one ({str(error).splitlines()[0]}). "
            "Load the file that export_chrome_trace or on_trace_ready wrote."
        ) from error
    write_trace(profile, path, {}, {})


def _results(profile: Any) -> object:
    """Those of the last finished cycle; None if there is none."""
    return getattr(getattr(profile, "profiler", None), "kineto_results", None)


def _make_export_repeatable(profile: Any) -> None:
    """Keep torch's one export, and serve later ones from it: the user's own as well as ours."""
    results = _results(profile)
    if getattr(vars(profile).get("export_chrome_trace"), "results", None) is results:
        return
    gzipped = _export_once(profile)

    def export(path: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        if _results(profile) is not results:  # A later cycle has finished since.
            type(profile).export_chrome_trace(profile, path, *args, **kwargs)
        elif os.fspath(path).endswith(".gz"):
            Path(path).write_bytes(gzipped)
        else:
            with gzip.open(io.BytesIO(gzipped)) as source, Path(path).open("wb") as target:
                shutil.copyfileobj(source, target)

    vars(export)["results"] = results
    profile.export_chrome_trace = export


def _export_once(profile: Any) -> bytes:
    """The trace, gzipped.

    The cupti_monitor backend of torch 2.14 adds the device's events in the profile's own export, and drops them after
    it. It may write from another thread, and gzips whatever the name, adding `.gz` to it.
    """
    with scratch_folder() as scratch:
        type(profile).export_chrome_trace(profile, str(scratch / "trace.json"))
        if hasattr(profile, "wait_for_exports"):
            profile.wait_for_exports()
        exported = next((path for path in (scratch / "trace.json", scratch / "trace.json.gz") if path.exists()), None)
        if exported is None:
            raise RuntimeError("it wrote no file")
        with exported.open("rb") as source:
            if source.peek(len(_GZIP_MAGIC)).startswith(_GZIP_MAGIC):
                return source.read()
            kept = io.BytesIO()
            with gzip.GzipFile(fileobj=kept, mode="wb", compresslevel=1) as target:
                shutil.copyfileobj(source, target)
            return kept.getvalue()
