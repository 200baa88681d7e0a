import gzip
import io
import json
import lzma
import pickle
import random
import re
import zipfile

import pytest
import zstandard
from paper import codes, simulate

import traceattn
from traceattn import TraceError
from traceattn.trace import limits, reader

PAPER = simulate([("attention", 20, 100), ("matmul", 20, 300), ("pointwise", 20, 30), ("item", 10, 0)] * 150)
CLEAN = PAPER.text().encode()  # more than one chunk
GELU = b'"name": "aten::gelu"'


@pytest.fixture
def load(tmp_path):
    def load_bytes(content, name="trace.json"):
        (tmp_path / name).write_bytes(content)
        return traceattn.load(tmp_path / name, step_ms=66).to_dict()

    return load_bytes


@pytest.fixture(scope="module")
def expected():
    return PAPER.figures()


def zipped(content):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("logs/trace.json", content)
    return buffer.getvalue()


RESAVED = {
    "gzip": gzip.compress,
    "xz": lzma.compress,
    "zstd": zstandard.compress,
    "zip": zipped,
    "gzip in zip": lambda text: zipped(gzip.compress(text)),
    "gzip twice": lambda text: gzip.compress(gzip.compress(text)),
    "gzip members": lambda text: gzip.compress(text[:70_001]) + gzip.compress(text[70_001:]),
    "BOM and CRLF": lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"),
    "UTF-16": lambda text: text.decode().encode("utf-16"),
    "UTF-16 big-endian": lambda text: text.decode().encode("utf-16-be"),
    "one line, sorted keys": lambda text: json.dumps(json.loads(text), sort_keys=True, separators=(",", ":")).encode(),
    "bare array": lambda text: json.dumps(json.loads(text)["traceEvents"]).encode(),
    "times as strings": lambda text: re.sub(rb'"(ts|dur)": (\d+)', rb'"\1": "\2"', text),
    "objects in args": lambda text: text.replace(b'"args": {}', b'"args": {"x": [{"a": "},{"}, {"ph": "X"}]}'),
}
DAMAGED = {
    "backslashes": (GELU, rb'"name": "C:\Users\me\x.py"'),
    "bare quotes": (GELU, b'"name": "say "hi", twice"'),
    "newline": (GELU, b'"name": "two\nlines"'),
    "invalid UTF-8": (GELU, b'"name": "caf\xe9\xff"'),
    "control byte": (GELU, b'"name": "bell\x07"'),
    "bare tokens": (b'"args": {}', b'"args": {"a": inf, "b": -nan, "c": N/A, "d": 0x7f}'),
    "comma in an event": (b'"args": {}', b'"args": {"a": 1,},'),
}


@pytest.mark.parametrize("how", RESAVED)
def test_a_resaved_file_gives_the_same_figures(load, expected, how):
    assert load(RESAVED[how](CLEAN), "wrong.suffix.gz")["budget_ms"] == expected["budget_ms"]


@pytest.mark.parametrize("where", ["first", "last", "everywhere"])
@pytest.mark.parametrize("how", DAMAGED)
def test_a_damaged_event_is_mended_and_noted(load, expected, how, where):
    old, new = DAMAGED[how]
    pieces = {"first": CLEAN.split(old, 1), "last": CLEAN.rsplit(old, 1), "everywhere": CLEAN.split(old)}[where]
    figures = load(new.join(pieces))
    assert figures["budget_ms"] == expected["budget_ms"]
    assert "repaired" in codes(figures)


def test_broken_log_lines_lose_neither_events_nor_the_device(load, expected):
    figures = load(CLEAN.replace(b'"traceEvents"', b'"INFO": ["took "3" s\n"], "traceEvents"'))
    assert (figures["budget_ms"], figures["environment"]) == (expected["budget_ms"], expected["environment"])


@pytest.mark.parametrize(
    ("version", "step_ms", "true_ms"), [(1.0, 5, 5), ("1", "5.0", 5), (1, "nan", None), (1, None, None)]
)
def test_what_the_recorder_stored_is_used_or_said_to_be_damaged(version, step_ms, true_ms):
    figures = simulate([("matmul", 20, 300)], traceattn={"version": version, "step_ms": [step_ms]}).figures()
    assert figures["step_ms"]["true"] == true_ms
    assert ("repaired" in codes(figures)) == (true_ms is None)


@pytest.mark.parametrize("times", [{"ts": 0, "dur": 0}, {"ts": 0, "dur": 1.7e12}, {"dur": -5}])
def test_a_kernel_with_impossible_times_is_dropped(load, expected, times):
    kernel = next(event for event in PAPER.events if event["cat"] == "kernel")
    figures = load(json.dumps([*PAPER.events, kernel | times]).encode())
    assert figures["budget_ms"] == expected["budget_ms"]


@pytest.mark.parametrize("pack", [bytes, gzip.compress, lzma.compress, zstandard.compress])
def test_a_cut_off_file_is_flagged_and_gets_no_verdict(load, pack):
    content = pack(CLEAN)
    figures = load(content[: len(content) * 3 // 4])
    assert (codes(figures)[0], figures["bound"]) == ("truncated", "unknown")
    assert figures["attention"]["forward_ms"] > 0


class Trap:
    def __reduce__(self):
        return pytest.fail, ("The file was unpickled.",)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (gzip.compress(b""), "empty"),
        (b"<!DOCTYPE html><title>Sign in</title>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00", "Git LFS"),
        (b'{"learning_rate": 0.1}', "no traceEvents"),
        (b'{"traceEvents": []}', "no ops or kernels"),
        (b"NVIDIA Tegra Profiler Report 2.8", "Nsight"),
        (b"\n\x1a\x50\x01\x00\x02", "Perfetto"),
        (pickle.dumps({"segments": Trap()}), "memory snapshot"),
        (CLEAN[:-2] + b',"traceName": "a"}' + CLEAN[-5000:], "written over one another"),
        (b'{"traceEvents": [{"ph": "X", "args": {"a": ' + b"[" * 100_000, "nested"),
        (b'{"traceEvents": [{"name": "' + b"x" * (limits.MAX_EVENT_BYTES + (1 << 20)), "larger than 32 MB"),
        (zstandard.compress(b'{"traceEvents": [' + b'{"ph":"i"},' * 7_000_000), "expands"),
        (b'{"traceattn": {"version": 99},' + CLEAN[1:], "newer traceattn"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_trace_is_named(load, content, cause):
    with pytest.raises(TraceError, match=rf"trace\.json: .*{cause}"):
        load(content)


def test_times_keep_their_nanoseconds(tmp_path):
    event = '{"ph": "X", "cat": "cpu_op", "name": "a", "ts": %s, "dur": 0.001}'
    for text, start_ns in (("4503599627370.497", 4503599627370497), ("1735689600123456.789", 1735689600123456789)):
        (tmp_path / "t.json").write_text(f"[{event % text}]")
        events = reader.read_trace(str(tmp_path / "t.json")).events
        assert (events.start_ns[0], events.end_ns[0]) == (start_ns, start_ns + 1)


def mutate(text, dice):
    """Breaks the syntax, or keeps it and puts odd values into it."""
    values = [b"0", b"-1", b"1e308", b"9" * 30, b"null", b"[]", b"{}", b'""', b'"7"', b"true", b"0.5", b"[[0]]"]
    for _ in range(dice.choice([1, 3, 30, 300])):
        at, kind = dice.randrange(len(text)), dice.randrange(20)
        if kind == 0:
            text = text[:at] + text[at + dice.choice([1, 40, 4000]) :]
        elif kind == 1:
            text = text[:at] + dice.randbytes(dice.randrange(1, 5)) + text[at:]
        elif kind == 2:
            text = text[:at] + text[dice.randrange(len(text)) :][:2000] + text[at:]
        elif value := re.compile(rb'(?<=[:\[,] )(-?[\d.]+|"[^"]*"(?!:))').search(text, at):
            text = text[: value.start()] + dice.choice(values) + text[value.end() :]
    return text[: dice.randrange(len(text))] if dice.random() < 0.1 else text


@pytest.mark.parametrize("name", ["sdpa_default", "fa2_varlen", "flex_s128"])
def test_a_mutated_trace_gives_a_result_or_a_trace_error(tmp_path, sample, name):
    text, results = lzma.decompress(sample(name).read_bytes()), 0
    for seed in range(60):
        (tmp_path / f"{seed}.json").write_bytes(mutate(text, random.Random(seed)))
        try:
            report = traceattn.load(tmp_path / f"{seed}.json")
        except TraceError:
            continue
        figures, results = report.to_dict(), results + 1
        assert sum(figures["budget_ms"].values()) == pytest.approx(figures["step_ms"]["traced"]), seed
        assert report.verdict[:10] in report.render("markdown")
    assert results > 40
