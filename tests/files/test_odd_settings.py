"""Options of odd types and sizes."""

import lzma
import re
from decimal import Decimal

import numpy as np
import pytest

import traceattn
from traceattn import TraceError


@pytest.mark.parametrize("step_ms", [np.float32(4), np.int64(4), np.array(4.0), Decimal(4)], ids=repr)
def test_any_kind_of_number_is_a_step_time(sample, step_ms):
    figures = traceattn.load(sample("sdpa_default"), step_ms=step_ms, peak_tflops=np.float32(500)).to_dict()
    assert (figures["step_ms"]["true"], figures["attention"]["calls"][0]["peak_tflops"]) == (4, 500)


@pytest.mark.parametrize("step_ms", [0, -1, np.nan, 1e308, 1e-308, 10**400, "4", True, np.ones(2)], ids=lambda _: "")
def test_what_is_no_step_time_is_refused(sample, step_ms):
    with pytest.raises(TraceError, match="the step time must"):
        traceattn.load(sample("sdpa_default"), step_ms=step_ms)


@pytest.mark.parametrize("factor", [1000, 0.001])
def test_a_step_time_in_the_wrong_unit_gets_a_doubt_and_no_gain(sample, loaded, factor):
    traced_ms = loaded("sdpa_default").to_dict()["step_ms"]["traced"]
    figures = traceattn.load(sample("sdpa_default"), step_ms=traced_ms * factor, what_if="no-sync").to_dict()
    assert "step-time-mismatch" in [one["code"] for one in figures["findings"] if one["kind"] == "doubt"]
    assert {one["gain"] for one in figures["what_if"] + figures["findings"]} == {None}
    assert re.fullmatch(r"Attention is \d+% of the GPU's work\.", figures["verdict"])


@pytest.mark.parametrize("pattern", ["a{99999999999}", "(" * 2000 + ")" * 2000, "("], ids=len)
def test_a_pattern_that_cannot_be_compiled(sample, pattern):
    with pytest.raises(TraceError, match="no regular expression"):
        traceattn.load(sample("sdpa_default"), attention_kernels=pattern)


@pytest.mark.parametrize("name", ["sdpa_default", "fa2_varlen", "flex_s128", "eager_gpt"])
def test_dims_far_beyond_any_memory(sample, tmp_path, name):
    def enlarged(dims):
        return re.sub(rb"\d+", b"%d" % 2**39, dims[0])

    text = lzma.decompress(sample(name).read_bytes())
    (tmp_path / "t.json").write_bytes(re.sub(rb'"Input Dims": ?\[[\[\]\d, ]*', enlarged, text))
    report = traceattn.load(tmp_path / "t.json")
    assert report.to_dict()["device_ms"] > 0
    other_sizes = re.compile(r"(?ms)^Other sizes\n.*?\n\n(?=\S)")  # which are predicted from the events
    saved = traceattn.load(report.save(tmp_path / "r.json"))
    assert saved.render(details=True) == other_sizes.sub("", report.render(details=True))
    assert len(report.ops) > 0
