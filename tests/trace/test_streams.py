"""Compressed streams that are damaged, and reading in several processes."""

import gzip
import json
import os
import random
import zipfile
import zlib

import pytest
import zstandard
from paper import codes, simulate

import traceattn
from traceattn import TraceError
from traceattn.trace import inflating, parallel, reader, source
from traceattn.trace import scanner as repair
from traceattn.trace.events import COLUMNS

PAPER = simulate([("attention", 20, 100), ("matmul", 20, 300), ("pointwise", 20, 30), ("item", 10, 0)] * 50)
CLEAN = PAPER.text().encode()
SHORTER = simulate([("attention", 21, 103), ("matmul", 22, 307), ("item", 11, 0)] * 45).text().encode()
MEMORY = {"Bytes": 512, "Addr": 4096, "Total Allocated": 1024, "Device Type": 1, "Device Id": 0}


@pytest.fixture(params=["fast", "standard"])
def load(request, tmp_path, monkeypatch):
    if request.param == "standard":
        monkeypatch.setattr(inflating, "zlib", zlib)

    def load_bytes(content):
        (tmp_path / "t.json.gz").write_bytes(content)
        return traceattn.load(tmp_path / "t.json.gz").to_dict()

    return load_bytes


@pytest.fixture
def read(tmp_path):
    def read_events(*added):
        (tmp_path / "t.json").write_text(json.dumps([*added, *PAPER.events[:50], *added]))
        return reader.read_trace(str(tmp_path / "t.json"))

    return read_events


@pytest.mark.parametrize("written_share", [0.3, 0.6, 0.9, 1])
def test_gzip_streams_written_over_one_another(load, written_share):
    first, second = gzip.compress(CLEAN), gzip.compress(SHORTER)
    second = second[: int(len(second) * written_share)]
    with pytest.raises(TraceError, match="written over one another"):
        load(second + first[len(second) :])


@pytest.mark.parametrize("after", [b"\n", b"\0" * 100, b"-- end of attachment --\n", gzip.compress(b"")], ids=len)
def test_bytes_after_a_whole_stream_cost_nothing(load, after):
    figures = load(gzip.compress(CLEAN) + after)
    assert figures["budget_ms"] == PAPER.figures()["budget_ms"]
    assert "truncated" not in codes(figures)


@pytest.mark.parametrize("padding", [b"", b"\0" * 4096], ids=len)
def test_a_stream_that_only_ends_early_is_cut_off(load, padding):
    content = gzip.compress(CLEAN)
    assert codes(load(content[: len(content) * 3 // 4] + padding))[0] == "truncated"


def test_the_legacy_format_is_named(load):
    event = {"name": "aten::mm", "ph": "X", "ts": 1.5, "dur": 2, "tid": 1, "pid": "CPU functions", "args": {}}
    with pytest.raises(TraceError, match=r"legacy format of torch\.autograd\.profiler"):
        load(json.dumps([event]).encode())


def test_a_hopeless_file_is_not_mended_event_by_event(tmp_path, monkeypatch):
    mended, mend = [], repair.mend_tokens
    monkeypatch.setattr(repair, "mend_tokens", lambda text: mended.append(text) or mend(text))
    (tmp_path / "t.json").write_text("[" + ",".join(['{"ph": "X", "name" "a", "ts": 1}'] * 25_000) + "]")
    with pytest.raises(TraceError, match="beyond repair"):
        traceattn.load(tmp_path / "t.json")
    assert len(mended) < 1000


def test_the_directory_of_a_large_archive_is_not_read_for_each_member(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "many.zip", "w") as archive:
        for rank in range(200):
            archive.writestr(f"rank{rank}.json", str(rank))
    opened, zip_file = [], zipfile.ZipFile
    monkeypatch.setattr(zipfile, "ZipFile", lambda file: opened.append(file) or zip_file(file))
    for rank in range(200):
        with source.Source(f"{tmp_path}/many.zip#rank{rank}.json") as member:
            assert b"".join(member.chunks()) == b"%d" % rank
    assert len(opened) == 2


@pytest.mark.parametrize("field", ["name", "ts", "pid", "tid", "args"])
def test_other_instants_may_hold_anything(read, field):
    odd_values = [None, 1.5, "x", [1], {"Bytes": "many"}, True]
    trace = read(*({"ph": "i", "name": "mark", "ts": 1, "args": {}} | {field: value} for value in odd_values))
    assert (len(trace.events), len(trace.events.allocations), trace.repairs) == (50, 0, ())


@pytest.mark.parametrize(
    "odd", [{"Bytes": 512.0}, {"Bytes": "512"}, {"Addr": "0x1000"}, {"Device Id": None}, {"Total Reserved": [{}]}]
)
def test_a_memory_event_may_spell_its_numbers_otherwise(read, odd):
    trace = read({"ph": "i", "name": "[memory]", "ts": "7.5", "args": MEMORY | odd})
    assert trace.events.allocations[["time_ns", "size_bytes", "address"]].tolist() == [(7500, 512, 4096)] * 2
    assert trace.repairs == ()


@pytest.mark.parametrize("odd", [{"ts": None}, {"args": []}, {"args": MEMORY | {"Bytes": "many"}}])
def test_an_unusable_memory_event_is_noted_and_costs_nothing_else(read, odd):
    event = {"ph": "i", "name": "[memory]", "ts": 7, "args": MEMORY}
    trace = read(event, event | odd)
    assert (len(trace.events), len(trace.events.allocations), trace.unreadable_events) == (50, 2, 0)
    assert trace.repairs == ("memory events without a time or size were dropped (2)",)


def assert_same(one, other):
    assert all((getattr(one.events, name) == getattr(other.events, name)).all() for name in [*COLUMNS, "allocations"])
    for table in ("names", "lanes", "input_texts", "extra_texts"):
        assert getattr(one.events, table) == getattr(other.events, table)
    assert (one.header, one.truncated, one.repairs) == (other.header, other.truncated, other.repairs)


def with_memory_events():
    dice = random.Random(0)
    instants = [{"ph": "i", "name": "[memory]", "ts": n, "tid": dice.randrange(9), "args": MEMORY} for n in range(300)]
    return json.dumps(dice.sample([*PAPER.events, *instants], len(PAPER.events) + len(instants))).encode()


@pytest.mark.parametrize("pack", [bytes, gzip.compress, zstandard.compress])
@pytest.mark.parametrize(
    ("text", "is_shared"),
    [
        (with_memory_events(), True),
        (CLEAN.replace(b'"aten::gelu"', rb'"C:\x "y""'), True),
        (CLEAN[:-5000], True),
        (CLEAN.replace(b'"args": {}', b'"args": {"x": [%s]}' % b",".join([b'{"ph": "X"}'] * 30)), False),
    ],
    ids=["whole", "mended", "cut off", "cut inside an event"],
)
def test_several_processes_read_what_one_does(tmp_path, monkeypatch, pack, text, is_shared):
    path = str(tmp_path / "t.json")
    (tmp_path / "t.json").write_bytes(pack(text))
    monkeypatch.setattr(parallel, "PART_BYTES", 1000)
    monkeypatch.setattr(source, "CHUNK_BYTES", 8000)
    assert_same(reader.read_trace(path), reader.read_trace(path, workers=3))
    assert (parallel.read_in_parallel(path, 2, None) is not None) == is_shared


def test_reading_can_start_early_and_survives_a_workers_death(tmp_path, monkeypatch):
    path = str(tmp_path / "t.json")
    (tmp_path / "t.json").write_bytes(CLEAN)
    alone, parent, read_share = reader.read_trace(path), os.getpid(), parallel._read_share
    monkeypatch.setattr(parallel, "EARLY_BYTES", 1000)
    monkeypatch.setattr(parallel.processes, "usable_cores", lambda: 2)
    with parallel.reading_early([path]):
        assert len(parallel.read_in_parallel(path, 1, None)[1]) == 2
    monkeypatch.setattr(
        parallel, "_read_share", lambda *given: read_share(*given) if os.getpid() == parent else os._exit(9)
    )
    with parallel.reading_early([path]):
        assert_same(alone, reader.read_trace(path))


def test_workers_may_be_spawned(tmp_path, monkeypatch):
    (tmp_path / "t.json").write_bytes(CLEAN)
    monkeypatch.setattr(parallel, "PART_BYTES", 1000)
    monkeypatch.setattr(parallel.processes, "start_method", lambda: "spawn")
    assert len(parallel.read_in_parallel(str(tmp_path / "t.json"), 2, None)[1]) == 2


def test_a_version_that_was_saved_as_a_float(load):
    assert load(b'{"cupti_version": 26.0,' + CLEAN[1:])["environment"]["versions"]["cupti"] == "26"
