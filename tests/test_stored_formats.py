"""What users stored with an earlier version opens whole."""

import json
import lzma
from pathlib import Path

import msgspec
import pytest

import traceattn
from traceattn.report.records import SCHEMA
from traceattn.trace.formats.recording import FORMAT_VERSION
from traceattn.trace.reader import read_trace

FORMATS = Path(__file__).with_name("formats")


def holds(found, stored):
    """Whether all that was stored is there. Later versions may add keys."""
    if isinstance(stored, dict):
        return all(key in found and holds(found[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(found) == len(stored) and all(map(holds, found, stored))
    return found == stored


def test_every_version_has_a_file():
    for kind, latest in (("recording", FORMAT_VERSION), ("report", SCHEMA)):
        assert all(list(FORMATS.glob(f"{kind}_v{version}_*")) for version in range(1, latest + 1))


@pytest.mark.parametrize("path", sorted(FORMATS.glob("recording_*")), ids=lambda path: path.name)
def test_a_recording(path):
    stored = json.loads(lzma.decompress(path.read_bytes()))["traceattn"]
    assert holds(json.loads(msgspec.json.encode(read_trace(str(path)).header.recording)), stored)
    assert traceattn.load(path).to_dict()["step_ms"]["true_samples"] == stored["step_ms"]


@pytest.mark.parametrize("path", sorted(FORMATS.glob("report_*")), ids=lambda path: path.name)
def test_a_saved_report(path):
    stored, report = json.loads(lzma.decompress(path.read_bytes())), traceattn.load(path)
    assert holds(report.to_dict(), stored)
    assert stored["verdict"][:20] in report.render("html")
    assert traceattn.compare(report, path).to_dict()["step_change_ms"] == 0
    with pytest.raises(traceattn.TraceError, match="holds figures but no events"):
        report.kernels  # noqa: B018


def test_a_report_from_a_newer_version_is_refused(loaded, tmp_path):
    (tmp_path / "r.json").write_text(json.dumps(loaded("sdpa_default").to_dict() | {"schema": SCHEMA + 1}))
    with pytest.raises(traceattn.TraceError, match="newer traceattn"):
        traceattn.load(tmp_path / "r.json")
