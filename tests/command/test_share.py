import gzip
import json
import zipfile

import pytest
from paper import simulate

import traceattn
from traceattn.api import sharing


def trace_in(archive):
    return json.loads(gzip.decompress(zipfile.ZipFile(archive).read("trace.json.gz")))


@pytest.mark.parametrize("name", ["eager_gpt", "gpt_loader", "fa2_varlen"])
def test_the_archive_gives_the_same_figures(command, sample, loaded, tmp_path, name):
    command("share", sample(name))
    shared, original = json.loads(command("report", "bug.zip", "--format", "json").stdout), loaded(name).to_dict()
    for key in ("verdict", "step_ms", "budget_ms", "true_budget_ms", "attention", "what_if", "layers", "syncs"):
        assert shared[key] == original[key], key
    assert set(zipfile.ZipFile(tmp_path / "bug.zip").namelist()) >= {"report.md", "report.html", "removed.txt"}


def test_attention_is_marked_on_a_track_of_its_own(loaded, tmp_path):
    sharing.share([loaded("sdpa_default")], tmp_path / "bug.zip")
    events = trace_in(tmp_path / "bug.zip")["traceEvents"]
    (track,) = [event["tid"] for event in events if event["ph"] == "M" and event["args"]["name"] == "attention"]
    marks = [event["name"] for event in events if event["ph"] == "X" and event["tid"] == track]
    assert sorted(marks) == ["sdpa-cudnn backward"] * 3 + ["sdpa-cudnn forward"] * 3


def test_names_paths_and_foreign_metadata_are_removed(command, tmp_path):
    paper = simulate(
        [("attention", 20, 100), ("item", 10, 0)],
        traceName="/home/someuser/logs/t.json",
        host_name="node17.cluster.example",
        experiment={"token": "secret-token"},
    )
    paper.range("load /home/someuser/private/set.bin on node17", 1, 5)
    paper.span("python_function", r"C:\Users\otheruser\private\train.py(3): step", 0, 140)
    paper.range(r"open C:\Users\Third Account\private\set.bin", 7, 2)
    paper.events[0]["args"]["note"] = "secret-token"
    done = command("share", paper.save(tmp_path / "someuser.json"))
    archive = zipfile.ZipFile(tmp_path / "bug.zip")
    everything = json.dumps(trace_in(tmp_path / "bug.zip")) + done.stdout
    everything += archive.read("report.md").decode() + archive.read("report.html").decode().split("<script>")[0]
    assert [
        word for word in ("someuser", "otheruser", "Account", "node17", "private", "secret-token") if word in everything
    ] == []
    assert "train.py(3): step" in everything
    assert "experiment" in done.stdout
    assert "already exists" in command("share", "someuser.json", status=2).stderr


def test_a_trace_that_is_too_large_keeps_its_first_steps_unchanged(loaded, tmp_path, monkeypatch):
    monkeypatch.setattr(sharing, "TRACES_BYTES", 80_000)
    removed = sharing.share([loaded("gpt_mask")], tmp_path / "bug.zip")
    kept = traceattn.load(tmp_path / "bug.zip").steps
    assert len(kept) < 3
    assert "of 3" in removed
    assert kept.equals(loaded("gpt_mask").steps[: len(kept)])


def test_two_traces_make_a_comparison(command, sample):
    pair = sample("sdpa_s128"), sample("flex_s128")
    command("share", *pair)
    assert command("compare", "bug.zip").stdout == command("compare", *pair).stdout
