"""An environment that cannot record is named as the cause, and the script is not."""

import sys

import pytest

from traceattn import TraceError
from traceattn.recorder.requirements import read_failure, report_failure, require_version


@pytest.mark.parametrize("version", ["2.4.0", "2.4.0a0+f70bd71.nv24.06", "2.13.0+cpu", "3.0", "unknown"])
def test_a_torch_that_is_new_enough(version):
    assert require_version(version) is None


@pytest.mark.parametrize("arguments", ["record train.py", "try train.py", "demo", "bench"])
def test_an_older_torch_is_refused_before_anything_runs(command, tmp_path, monkeypatch, arguments):
    for name, text in {
        "old/torch/__init__.py": "raise SystemExit('imported')",
        "old/torch-2.3.1.dist-info/METADATA": "Name: torch\nVersion: 2.3.1+cu121\n",
        "train.py": "import torch",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "old"), prepend=":")
    (line,) = command(*arguments.split(), status=2).stderr.splitlines()
    assert f"need torch 2.4 or later, and {sys.prefix}" in line
    assert "has 2.3.1+cu121" in line


@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        (ModuleNotFoundError("No module named 'msgspec'", name="msgspec"), "not at fault. Install traceattn"),
        (ModuleNotFoundError("No module named 'torch._x'", name="torch._x"), "not at fault. Please report"),
        (AttributeError("no _x"), "not at fault. Please report"),
        (TraceError("Upgrade it."), "Upgrade it."),
    ],
)
def test_a_failure_to_load_reaches_traceattn(tmp_path, error, remedy):
    assert read_failure(tmp_path) is None
    report_failure(error, str(tmp_path), leave=False)
    assert remedy in read_failure(tmp_path)
    assert str(error) in read_failure(tmp_path)
