"""An output replaces only a result as traceattn wrote it, unless it is forced."""

import json
import zipfile

import pytest
from paper import simulate

import traceattn
from traceattn import TraceError
from traceattn.api.outputs import refuse_to_replace_foreign
from traceattn.api.sharing import reproducer

NOTE = "Ask about this on Monday.\n"
FOREIGN = {
    "checkpoint": b"PK\x03\x04\x80\x02ctorch._utils\n\xff",
    "notebook": json.dumps({"cells": [{"source": ["traceattn.load('t.json')"]}], "nbformat": 4}, indent=1).encode(),
    "readme": b"# My model\n\nProfiled with traceattn.\n",
    "bold readme": b"**My model**\n\nfast \xc2\xb7 small\n\n<details>\n</details>\n",
    "configuration": json.dumps({"schema": 1, "verdict": "keep"}, indent=2).encode(),
    "page": b"<!DOCTYPE html>\n<html><head><title>traceattn report</title></head></html>\n",
    "script": b'"""Written by traceattn. And by me."""\nimport torch\n',
    "trace": b'{"traceEvents": [{"ph": "X"}]}',
    "blank line": b"\n",
}


def is_refused(path, text):
    path.write_bytes(text.encode())
    try:
        refuse_to_replace_foreign(path)
    except TraceError:
        return True
    return False


@pytest.fixture(scope="module")
def written(loaded, sample):
    """By today's code."""
    base, new, other = map(loaded, ("sdpa_s128", "flex_s128", "sdpa_default"))
    results = [loaded("launch_blocking"), traceattn.compare(base, new), traceattn.compare(base, new, other)]
    texts = {"repro.py": reproducer([str(sample("sdpa_default"))], None), "report.html": base.render("html")}
    for result in results:
        name = type(result).__name__
        texts |= {f"{name}.txt": result.render(), f"{name}_details.txt": result.render(details=True)}
        texts |= {f"{name}.md": result.render("markdown"), f"{name}.json": result.render("json")}
    return texts


@pytest.fixture(scope="module")
def released(root):
    """Every kind of result as the first release wrote it. Its page is without plotly, to keep it small."""
    with zipfile.ZipFile(root / "tests/formats/results_v1.zip") as archive:
        return {f"released {name}": archive.read(name).decode() for name in archive.namelist()}


def test_every_result_may_be_replaced(written, released, tmp_path):
    texts = written | released | {"empty": ""}
    assert [name for name, text in texts.items() if is_refused(tmp_path / "out", text)] == []


@pytest.mark.parametrize("edit", [NOTE + "{}", "{}" + NOTE, "{}\n" + NOTE, NOTE + "\n{}"])
def test_a_result_among_other_text_may_not(written, released, tmp_path, edit):
    texts = written | released
    assert [name for name, text in texts.items() if not is_refused(tmp_path / "out", edit.format(text))] == []


def test_an_edit_inside_a_reproducer_or_markdown_is_kept(written, tmp_path):
    assert is_refused(tmp_path / "out", written["repro.py"].replace("CALLS = 3, 15", "CALLS = 3, 99"))
    assert is_refused(tmp_path / "out", written["Report.md"].replace("#### Budget", f"{NOTE}\n#### Budget"))


@pytest.mark.parametrize("content", FOREIGN.values(), ids=FOREIGN)
def test_saving_replaces_a_users_file_only_if_told_to(tmp_path, content):
    report, path = simulate([("attention", 20, 100)]).load(), tmp_path / "report.txt"
    path.write_bytes(content)
    (tmp_path / "link.txt").symlink_to(path)
    for output in (path, tmp_path, tmp_path / "link.txt"):
        with pytest.raises(TraceError, match=r"would be lost.*overwrite=True"):
            report.save(output)
    assert path.read_bytes() == content
    assert report.save(path, overwrite=True).read_text(encoding="utf-8") == report.render()
    assert json.loads(report.save(path, format="json").read_text())["verdict"] == report.verdict


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ("report missing.json -o ckpt.pt", "ckpt.pt"),
        ("compare missing.json other.json -o . --format json", "comparison.json"),
        ("compare missing.json other.json third.json -o .", "ranking.txt"),
        ("bench --like missing.json -o .", "benchmark.txt"),
        ("repro missing.json -o train.py", "train.py"),
        ("repro missing.json -o .", "repro.py"),
        ("record --report README.md missing.py", "README.md"),
        ("try --report . missing.py", "trial.txt"),
        ("demo --compare math flash --report .", "comparison.txt"),
    ],
)
def test_each_command_refuses_before_it_starts(command, tmp_path, arguments, name):
    """The inputs are missing, so any work would end in another message."""
    (tmp_path / name).write_text(NOTE)
    (line,) = command(*arguments.split(), status=2).stderr.splitlines()
    assert f"{name}: would be lost" in line
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: NOTE}


def test_a_path_that_cannot_be_written_is_refused_before_the_work(command, tmp_path):
    (tmp_path / "file").write_text(NOTE)
    assert "cannot be written" in command("record", "--report", "file/r.html", "missing.py", status=2).stderr


@pytest.mark.parametrize(("name", "start"), [("report", "Attention"), ("repro", '"""Runs')])
def test_force_replaces_any_file_but_an_input(command, tmp_path, name, start):
    trace = simulate([("attention", 20, 100)]).save(tmp_path / "run" / "t.json")
    before = trace.read_bytes()
    (tmp_path / "notes").write_text(NOTE)
    command(name, "run", "-o", "notes", "--force")
    assert (tmp_path / "notes").read_text(encoding="utf-8").startswith(start)
    assert "would be lost" in command(name, "run", "-o", "run/t.json", "--force", status=2).stderr
    assert trace.read_bytes() == before


def test_the_force_of_a_recording_serves_its_report_too(command, tmp_path):
    (tmp_path / "notes").write_text(NOTE)
    assert "would be lost" not in command("record", "--force", "--report", "notes", "missing.py", status=2).stderr
