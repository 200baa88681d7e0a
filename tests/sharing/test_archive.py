import errno
import gzip
import json
import zipfile

import pytest
from paper import ORIGIN_US, Paper, simulate

import traceattn
from traceattn.api import sharing


def trace_in(archive):
    return json.loads(gzip.decompress(zipfile.ZipFile(archive).read("trace.json.gz")))


def figures(report):
    return report.to_dict() | {"source": None}


@pytest.mark.parametrize("name", ["eager_gpt", "gpt_loader", "fa2_varlen", "preprocess"])
def test_the_archive_gives_the_same_report(loaded, tmp_path, no_html, name):
    archive = sharing.share(loaded(name), output=tmp_path / "bug.zip")
    assert figures(traceattn.load(archive)) == figures(loaded(name))


def test_geometry_collectives_and_memory_are_kept(tmp_path, no_html):
    paper = simulate([("attention", 20, 100)])
    geometry = {"grid": [2, 3, 4], "block": [128, 1, 1], "registers per thread": 168, "shared memory": 49152}
    next(event for event in paper.events if event["cat"] == "kernel")["args"] |= geometry
    paper.launch("ncclDevKernel_AllReduce_Sum_f32_RING_LL", 30, 130, 10, stream=20)
    message = {"Collective name": "allreduce", "dtype": "Float", "In msg nelems": 64, "Out msg nelems": 64}
    paper.events[-1]["args"] |= message | {"Group size": 2, "Process Group Ranks": "[0, 1]"}
    allocation = {"Bytes": 4_000_000, "Addr": 64, "Total Allocated": 9_000_000, "Device Type": 1, "Device Id": 0}
    place = {key: paper.events[0][key] for key in ("pid", "tid")}
    paper.events.append({"ph": "i", "name": "[memory]", "ts": ORIGIN_US + 5, "args": allocation, **place})
    original = paper.load()
    archive = sharing.share(original, output=tmp_path / "bug.zip")
    shared = figures(traceattn.load(archive))
    assert shared == figures(original)
    assert (shared["memory"]["peak_mb"], shared["collectives"][0]["bytes"]) == (9, 256)
    assert any(geometry.items() <= event.get("args", {}).items() for event in trace_in(archive)["traceEvents"])


def test_the_ops_of_a_cuda_graph_stay_in_the_recording_alone(tmp_path, no_html):
    graph = {"ops": [["aten::mm"]], "work_ops": [0], "launch_ids": [1001]}
    paper = Paper(traceattn={"version": 1, "graphs": [graph]}).step(0, 100)
    original = paper.call("cudaGraphLaunch", 1, 10).work("gemm", 20, 50).load()
    archive = sharing.share(original, output=tmp_path / "bug.zip")
    assert "aten::mm" not in [event["name"] for event in trace_in(archive)["traceEvents"]]
    assert figures(traceattn.load(archive)) == figures(original)
    assert figures(original)["ops"][0]["op"] == "aten::mm"


def test_linear_attention_is_still_found_under_neutral_names(tmp_path, no_html):
    paper = Paper().step(0, 1000).sdpa(1, 10, 100)
    paper.span("python_function", "model.py(440): torch_chunk_gated_delta_rule", 20, 30)
    paper.span("python_function", "model.py(9): scan", 21, 20).op("aten::bmm", 22, 10).launch("gemm", 24, 110, 300)
    original = paper.op("ChunkGatedDeltaRuleFunction", 60, 10).launch("l2norm", 62, 410, 100).load()
    shared = traceattn.load(sharing.share(original, output=tmp_path, neutral_names=True))
    (note,) = [one["text"] for one in shared.to_dict()["findings"] if one["code"] == "linear-attention"]
    assert "0.40 ms" in note


def test_no_input_is_replaced(command, root, tmp_path):
    stored = (root / "tests/formats/shared_v1_two.zip").read_bytes()
    (tmp_path / "bug.zip").write_bytes(stored)
    assert "would be lost" in command("share", "bug.zip", "--force", status=2).stderr
    assert "would be lost" in command("repro", "bug.zip#new.json.gz", "-o", "bug.zip", status=2).stderr
    assert (tmp_path / "bug.zip").read_bytes() == stored


@pytest.mark.parametrize("failing", ["pathlib.Path.write_bytes", "zipfile.ZipFile.writestr"])
def test_a_full_disk_gives_a_message(loaded, tmp_path, monkeypatch, no_html, failing):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(failing, fail)
    with pytest.raises(traceattn.TraceError, match="No space left"):
        sharing.share(loaded("sdpa_default"), output=tmp_path / "bug.zip")
    assert not list(tmp_path.iterdir())


def test_archives_of_the_first_release_open(root, loaded):
    """These are as it wrote them, but for report.html, which is cut before its scripts to keep them small."""
    one, two = (root / f"tests/formats/shared_v1_{name}.zip" for name in ("one", "two"))
    for location, name in ((one, "sdpa_default"), (f"{two}#base.json.gz", "sdpa_s128"), (two, "flex_s128")):
        found, original = traceattn.load(location).to_dict(), loaded(name).to_dict()
        assert [found[key] == original[key] for key in ("step_ms", "budget_ms", "attention")] == [True] * 3


def test_attention_is_marked_on_a_track_of_its_own(loaded, tmp_path, no_html):
    sharing.share(loaded("sdpa_default"), output=tmp_path / "bug.zip")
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
    assert "3 metadata keys" in done.stdout
    assert set(archive.namelist()) == {"trace.json.gz", "report.md", "report.html", "removed.txt", "repro.py"}
    assert "already exists" in command("share", "someuser.json", status=2).stderr


def test_a_trace_that_is_too_large_keeps_its_first_steps_unchanged(loaded, tmp_path, monkeypatch, no_html):
    monkeypatch.setattr(sharing, "TRACES_BYTES", 100_000)
    removed = sharing.removed_from(sharing.share(loaded("gpt_mask"), output=tmp_path / "bug.zip"))
    kept = traceattn.load(tmp_path / "bug.zip").steps
    assert len(kept) < 3
    assert "of 3" in removed
    assert kept.equals(loaded("gpt_mask").steps[: len(kept)])


def test_two_traces_make_a_comparison(command, sample):
    pair = sample("sdpa_s128"), sample("flex_s128")
    command("share", *pair)
    assert command("compare", "bug.zip").stdout == command("compare", *pair).stdout
    assert "def new_1" in command("repro", "bug.zip").stdout
