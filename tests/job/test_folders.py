"""Folders and archives as people really have them."""

import gzip
import json
import lzma
import os
import zipfile
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import pytest
from paper import Paper, codes
from paper_jobs import InThisProcess, data_parallel, late, run_job, save_job

import traceattn
from traceattn.trace import source


def papers(**options):
    return run_job(data_parallel(2, late(1)), 2, **options)


def outline(location):
    figures = traceattn.load(location).to_dict()
    doubts = [one["code"] for one in figures["findings"] if one["code"] == "unreadable-rank"]
    return [(rank["rank"], rank["steps"]) for rank in figures["ranks"]], figures["straggler"], doubts


WHOLE = ([(0, 3), (1, 3)], 1, [])


@pytest.mark.parametrize("folder", [".", "run"])
def test_other_json_neither_hides_the_traces_nor_counts_as_one(tmp_path, folder):
    save_job(tmp_path / folder, papers())
    (tmp_path / "report.json").write_text(json.dumps(papers()[0].figures()))
    (tmp_path / "config.json").write_text('{"lr": 0.1}')
    (tmp_path / "losses.json").write_text('[{"step": 1, "loss": 2.5}]')
    (tmp_path / "rank0_metrics.json").write_text("[2.5, 2.4]")
    assert outline(tmp_path) == outline(f"{tmp_path}/**/*.json") == outline(list(tmp_path.rglob("*.json"))) == WHOLE


def test_an_old_report_is_not_passed_off_for_broken_traces(tmp_path):
    (tmp_path / "report.json").write_text(json.dumps(papers()[0].figures()))
    assert traceattn.load(tmp_path).to_dict()["steps"] == 3
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "rank0.json").write_text("")
    with pytest.raises(traceattn.TraceError, match="empty"):
        traceattn.load(tmp_path)


def test_a_compressed_copy_or_a_link_is_no_second_trace(tmp_path):
    first, second = save_job(tmp_path / "run", papers())
    first.with_suffix(".json.gz").write_bytes(gzip.compress(first.read_bytes()))
    (tmp_path / "run" / "latest.json").symlink_to(second)
    (tmp_path / "latest").symlink_to(tmp_path / "run")
    (tmp_path / "run" / "loop").symlink_to(tmp_path)
    assert outline(tmp_path) == outline(tmp_path / "latest") == outline(f"{tmp_path}/*/*.json*") == WHOLE


def test_an_archive_in_capitals(tmp_path):
    with zipfile.ZipFile(tmp_path / "UP.ZIP", "w") as archive:
        archive.writestr("CONFIG.JSON", "{}")
        for rank, paper in enumerate(papers()):
            archive.writestr(f"RUN/RANK{rank}.JSON", paper.text())
    assert outline(tmp_path / "UP.ZIP") == outline(tmp_path) == WHOLE


@pytest.mark.parametrize("content", [b"{}", b'{"traceEvents": []}', b"x", gzip.compress(b"[]", mtime=0)])
def test_an_archive_of_many_tiny_files_is_not_opened_for_each(tmp_path, monkeypatch, content):
    with zipfile.ZipFile(tmp_path / "many.zip", "w") as archive:
        for number in range(200):
            archive.writestr(f"rank{number}.json", content)
    opened, open_file = [], source._open
    monkeypatch.setattr(source, "_open", lambda location: opened.append(location) or open_file(location))
    with pytest.raises(traceattn.TraceError, match="no file here is a usable trace"):
        traceattn.load(tmp_path / "many.zip", executor=InThisProcess())
    assert len(opened) < 10


def test_the_home_of_an_unknown_user_is_a_missing_file(command):
    assert "no such file" in command("report", "~nosuchuser/trace.json", status=2).stderr


def test_torchtitans_iterations_are_cycles(tmp_path):
    for iteration in (10, 20):
        save_job(tmp_path / f"iteration_{iteration}", papers(offsets_us=[iteration * 10**6] * 2))
    assert outline(tmp_path) == outline(f"{tmp_path}/iteration_*") == ([(0, 6), (1, 6)], 1, [])


def test_a_front_end_is_no_rank(tmp_path):
    for rank, paper in enumerate(papers()):
        paper.save(tmp_path / f"host_{100 + rank}.17.pt.trace.json")
    Paper(process=9).op("aten::empty", 0, 150_000).save(tmp_path / "host_9.async_llm.17.pt.trace.json")
    assert outline(tmp_path) == WHOLE
    assert "not-a-rank" in codes(traceattn.load(tmp_path).to_dict())


def test_each_cycle_keeps_its_own_sequence_lengths(sample, tmp_path):
    trace = json.loads(lzma.decompress(sample("fa2_varlen").read_bytes()))
    (tmp_path / "cycle1.json").write_text(json.dumps(trace))
    assert traceattn.load(tmp_path).to_dict()["attention"]["calls"][0]["tflops"] is not None
    for event in trace["traceEvents"]:
        event["ts"] += 10**7
    for call in trace["traceattn"]["varlen"]:
        call["query_lengths"] = call["key_lengths"] = [8040, 8040, 8040, *[1675] * 8, 1680]
    (tmp_path / "cycle2.json").write_text(json.dumps(trace))
    assert traceattn.load(tmp_path).to_dict()["attention"]["calls"][0]["tflops"] is None


def test_workers_may_have_another_working_directory(tmp_path, monkeypatch):
    save_job(tmp_path / "job", papers())
    monkeypatch.chdir(tmp_path)
    with ProcessPoolExecutor(1, initializer=os.chdir, initargs=("/",)) as workers:
        assert traceattn.load("job", executor=workers).to_dict()["straggler"] == 1


@pytest.mark.parametrize(("name", "message"), [("rank{}.json", "one of 2,000 traces"), ("{:b}.json", "separate runs")])
def test_a_zip_of_thousands_of_scraps_is_refused_after_a_few(tmp_path, name, message):
    text, read = Paper().step(0, 100).sdpa(0, 10, 40).text(), []

    class OnDemand:
        def submit(self, function, *arguments):
            return SimpleNamespace(result=lambda: read.append(arguments) or function(*arguments))

    with zipfile.ZipFile(tmp_path / "many.zip", "w") as archive:
        for number in range(2000):
            archive.writestr(name.format(number).replace("10", "a" if "b" in name else "10"), text)
    with pytest.raises(traceattn.TraceError, match=message):
        traceattn.load(tmp_path / "many.zip", executor=OnDemand())
    assert len(read) < 40
