from dataclasses import replace
from functools import partial

import pytest

from traceattn.errors import TraceError
from traceattn.recorder.bench import BACKENDS, run_bench
from traceattn.trace.formats.benchmark import Problem

torch = pytest.importorskip("torch")

from traceattn.recorder.bench import backends, inputs  # noqa: E402

sdpa = torch.nn.functional.scaled_dot_product_attention
SMALL = Problem(batch=2, heads=4, kv_heads=4, q_len=24, kv_len=24, head_dim=16, dtype="fp32")
MIXED = replace(SMALL, batch=3, lengths=(24, 5, 24))


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def rows(problem, names=(), backward=False, **custom):
    return {m.backend: m for m in run_bench([problem], names, custom, backward=backward, repeats=2).measurements}


@pytest.mark.parametrize(
    "problem",
    [
        replace(SMALL, causal=True, kv_len=40),
        replace(SMALL, causal=True, mask=True, dtype="bf16"),
        replace(SMALL, kv_heads=2),
        replace(MIXED, causal=True),
    ],
)
def test_torchs_backends_match_the_reference_computed_in_pieces(problem, monkeypatch):
    monkeypatch.setattr(inputs, "SCORES_AT_ONCE", 200)
    state = torch.get_rng_state()
    result = rows(problem, None, backward=True)
    assert list(result) == ["sdpa-default", "sdpa-flash", "sdpa-math"]
    for row in result.values():
        assert row.correct, row
        assert (len(row.forward.device_ms), len(row.backward.host_ms), row.forward.event_ms) == (2, 2, ())
    assert torch.equal(state, torch.get_rng_state())


def test_wrong_answers_are_caught():
    result = rows(
        SMALL,
        right=sdpa,
        causal=partial(sdpa, is_causal=True),
        swapped=lambda *qkv: sdpa(*(t.transpose(1, 2) for t in qkv)).transpose(1, 2),
        nan=lambda q, k, v: q * float("nan"),
    )
    assert [row.correct for row in result.values()] == [True, False, False, False]


def test_a_failure_skips_only_its_row_or_phase():
    def hungry(q, k, v):
        raise torch.cuda.OutOfMemoryError("CUDA out of memory")

    result = rows(
        SMALL,
        ["sdpa-cudnn", "flash-attn-2-varlen", "sdpa-math"],
        backward=True,
        hungry=hungry,
        flat=lambda q, k, v: q.flatten(),
        forward_only=lambda *qkv: sdpa(*qkv).detach(),
    )
    assert result["sdpa-cudnn"].skipped == result["flash-attn-2-varlen"].skipped == "It needs a CUDA GPU."
    assert result["hungry"].skipped == "Out of memory."
    assert "(2, 4, 24, 16)" in result["flat"].skipped
    assert result["forward_only"].forward
    assert "grad" in result["forward_only"].backward_skipped
    assert result["sdpa-math"].backward


def test_dense_backends_make_one_call_per_length():
    shapes = set()
    rows(MIXED, spy=lambda q, k, v: shapes.add(tuple(q.shape)) or q)
    assert shapes == {(2, 4, 24, 16), (1, 4, 5, 16)}


def test_concatenating_sequences_can_be_undone():
    groups = inputs.make_groups(MIXED, torch.device("cpu"))
    joined = backends._Concatenated(groups)
    assert (joined.offsets[0].tolist(), joined.longest) == ([0, 24, 48, 53], [24, 24])
    assert all(torch.equal(back, group.q) for back, group in zip(joined.to_groups(joined.qkv), groups, strict=True))


def test_progress_counts_the_rows():
    seen = []
    run_bench([SMALL, MIXED], ["sdpa-math"], {}, backward=False, repeats=1, progress=lambda *a: seen.append(a[1:]))
    assert seen == [(0, 2), (1, 2), (2, 2)]


def test_every_name_has_a_planner_that_knows_the_cpu():
    names = [name for name in BACKENDS if name not in ("sdpa-compiled", "flex")]
    assert {name for name, row in rows(SMALL, names).items() if row.skipped != "It needs a CUDA GPU."} == {
        "sdpa-default",
        "sdpa-flash",
        "sdpa-math",
    }


@pytest.mark.parametrize(
    ("problem", "names", "message"),
    [
        (SMALL, ["fast"], "no backend named"),
        (replace(SMALL, kv_heads=3), [], "divisor"),
        (replace(SMALL, dtype="int8"), [], "dtype"),
    ],
)
def test_bad_requests_are_refused(problem, names, message):
    with pytest.raises(TraceError, match=message):
        rows(problem, names)


def test_dropout_is_timed_while_the_output_is_checked_without_it(monkeypatch):
    dropouts, state = [], torch.get_rng_state()
    monkeypatch.setattr(
        backends, "sdpa", lambda *qkv, **options: dropouts.append(options["dropout_p"]) or sdpa(*qkv, **options)
    )
    result = rows(replace(SMALL, dropout=0.1), ["sdpa-math", "flex"], backward=True)
    assert (result["sdpa-math"].correct, result["flex"].skipped) == (True, "It takes no dropout.")
    assert (dropouts[0], set(dropouts[1:])) == (0, {0.1})
    assert torch.equal(state, torch.get_rng_state())


def test_grouped_heads_run_where_sdpa_has_no_enable_gqa(monkeypatch):
    def old_sdpa(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False):
        return sdpa(q, k, v, attn_mask, dropout_p, is_causal)

    monkeypatch.setattr(backends, "sdpa", old_sdpa)
    monkeypatch.setattr(backends, "SDPA_GROUPS_HEADS", False)
    result = rows(replace(SMALL, kv_heads=2), None, backward=True)
    assert [(row.correct, row.backward_skipped) for row in result.values()] == [(True, None)] * 3


def test_a_missing_flash_attn_comes_with_the_command_that_builds_it(monkeypatch):
    monkeypatch.setitem(backends.FLASH_MODULES, 2, ("no_such_package.interface",))
    assert "pip install flash-attn --no-build-isolation" in backends._flash_module.__wrapped__(2)
