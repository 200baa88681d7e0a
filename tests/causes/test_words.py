"""What the causes say and refuse beyond their first case, and the notes on what the recorder saw."""

import collections

import pytest
from cause_cases import (
    CASES,
    CONTIGUOUS,
    ROWS,
    SQUARE,
    averaging,
    convolutions,
    loading,
    masked,
    matmul,
    nan_checks,
    noted,
    pausing,
    searching,
    small_kernels,
    uploading,
)
from paper import CUDNN_FORWARD, FLASH_FORWARD, GEMM, POINTWISE
from paper_scripts import patch_of, split_diff
from paper_steps import Step, advice, advised, repeated

from traceattn.causes.patches import UnpatchableError
from traceattn.trace.formats.recording import MaskPattern, ParameterSet, ScriptCall


def texts(step):
    return {finding.code: finding.text for finding in step.load().findings}


def test_anomaly_detection_is_named_by_its_line_and_hides_its_syncs():
    report = nan_checks().recorded(calls=(noted("anomaly", 3, on=True),)).load()
    assert advice(report, "no-anomaly").title == "Switch anomaly detection off, at train.py:3"
    assert advised(report)[0] == "no-anomaly" and "no-sync" not in advised(report)


@pytest.mark.parametrize("is_on", [True, False])
def test_anomaly_detection_that_tests_no_gradient_shows_in_a_recording(is_on):
    assert ("no-anomaly" in advised(matmul().recorded(calls=(noted("backward", 9, anomaly=is_on),)).load())) == is_on


def test_deterministic_mode_is_the_reason_that_cudnn_did_not_run():
    step = Step().sdpa(1450, FLASH_FORWARD).recorded(calls=(noted("backward", 9, deterministic=True),))
    report = step.load()
    assert advised(report) == ["no-deterministic"]
    assert report.what_if("no-deterministic").step_ms == pytest.approx(1, rel=0.02)


def test_cudnns_own_flag_shows_in_its_arguments():
    assert "no-deterministic" in advised(convolutions(deterministic=True).load())
    assert "on already" in convolutions().load().what_if("cudnn-benchmark").note


def test_a_collection_in_some_steps_is_noted_from_the_recorders_count():
    step = matmul().recorded(calls=(noted("gc", 12, calls=2, total_ms=400.0, steps=20),))
    assert "at train.py:12 takes 20.0 ms per step, in one call in 10 steps" in texts(step)["garbage-collection"]
    assert step.load().what_if("no-gc").step_ms is None


def test_a_stall_beside_a_collection_is_still_named():
    step = pausing("traceattn: gc.collect", 10_000)
    with step.range("logging"):
        step.pause(50_000)
    assert "host-stall" in texts(step.matmul(8192, 2000))


def test_the_search_stays_where_a_parameter_gets_no_gradient():
    step = searching().recorded(parameters=(ParameterSet("AdamW", "fp32", 5, 100),))
    assert "needs the search" in step.load().what_if("no-unused-search").note


def test_a_loop_that_reads_each_norm_is_advised_before_its_syncs():
    step = averaging([])
    for shape in [[768, 768], [768]] * 10:
        step.op("aten::linalg_vector_norm", shape, kernels=[(POINTWISE, 3)]).item()
    report = step.load()
    assert advised(report).index("foreach") < advised(report).index("no-sync")
    assert "_foreach_norm" in advice(report, "foreach").lines[0]


def test_a_mask_that_nobody_read_gains_nothing_at_worst():
    report = Step().sdpa(4000, CUDNN_FORWARD, SQUARE, ROWS).load()
    prediction = report.what_if("flex")
    assert advice(report, "flex").kind == "note"
    assert prediction.gain_high > 10 and prediction.gain_low < 2


@pytest.mark.parametrize(
    "step",
    [
        Step().sdpa(1000, CUDNN_FORWARD, SQUARE, ROWS, dropout=0.1),
        Step().sdpa(1000, CUDNN_FORWARD, [1, 16, 4096, 4096], CONTIGUOUS),  # a bias
        masked(MaskPattern("other", 0.52), "causal"),
    ],
)
def test_flex_is_not_offered_where_it_cannot_help(step):
    assert "sparse-mask" not in texts(step)


def test_documents_get_the_varlen_call_too():
    assert "varlen_attn" in texts(masked(MaskPattern("documents", 0.1, right=0)))["sparse-mask"]


def inside_library(file, before):
    def add(step):
        for op in ("embedding", "diff", "cumsum"):
            step.op(f"aten::{op}", kernels=[(POINTWISE, 2)])
        if file:
            with step.inside(f"/venv/site-packages/{file}(700): test", category="python_function"):
                step.op(before, kernels=[(POINTWISE, 2)]).item("aten::is_nonzero")
        else:
            step.op(before, kernels=[(POINTWISE, 2)]).item("aten::is_nonzero")
        step.pause(1000).op("aten::mm", kernels=[(GEMM, 3000)])

    return advice(repeated(add).load(), "no-sync")


@pytest.mark.parametrize(
    ("file", "before", "title", "line"),
    [
        (None, "aten::eq", "test for packed sequences inside transformers", "use_cache=True"),
        ("transformers/masking_utils.py", "aten::sum", "test for padding inside transformers", "attention_mask=None"),
        ("transformers/trainer.py", "aten::isnan", "loss for NaN inside Trainer", "logging_nan_inf_filter=False"),
    ],
)
def test_a_sync_inside_a_library_is_named_with_the_way_round(file, before, title, line):
    finding = inside_library(file, before)
    assert finding.title.endswith(title) and line in finding.lines[0]


def test_a_test_of_the_users_own_is_not_blamed_on_a_library():
    assert inside_library(None, "aten::isnan").title == "Remove the sync at a tensor used as a condition"


def loader(workers):
    return noted("loader", 2, dataset="Clips", num_workers=workers), noted("batch", 8, "Clips")


def test_the_datasets_slowest_line_is_named():
    slow = noted("dataset-line", 31, "decode", "av", share=0.8)
    finding = advice(loading(5000).recorded(calls=(*loader(4), slow), settings={"cores": 4}).load(), "no-data-wait")
    assert finding.title.startswith("Speed up decode at train.py:31")
    assert "4 workers, on 4 usable cores" in finding.text and "80% of its time in decode" in finding.text


def test_trainers_default_of_no_workers_is_named():
    assert "default of Trainer" in texts(loading(5000).recorded(calls=(*loader(0), noted("trainer", 1))))["data-wait"]


@pytest.mark.parametrize(("threads", "ranks", "is_noted"), [(16, 4, True), (16, 1, False), (2, 4, False)])
def test_threads_are_held_against_cores(threads, ranks, is_noted):
    settings = {"threads": threads, "cores": 16, "local_ranks": ranks}
    assert ("too-many-threads" in texts(small_kernels(5).recorded(settings=settings, calls=loader(2)))) == is_noted


@pytest.mark.parametrize(("threads", "is_noted"), [(1, True), (8, False)])
def test_one_thread_on_many_cores_is_noted_on_a_cpu(threads, is_noted):
    step = Step().recorded(settings={"threads": threads, "cores": 8, "local_ranks": 1})
    with step.inside("aten::mm"):
        step.pause(1000)
    assert ("too-few-threads" in texts(step)) == is_noted


@pytest.mark.parametrize(("collections", "is_noted"), [(1, False), (3, True)])
def test_pythons_own_collections_are_noted_if_they_recur(collections, is_noted):
    call = ScriptCall("automatic-gc", values={"calls": collections, "total_ms": 300.0, "steps": 10})
    assert ("automatic-gc" in texts(matmul().recorded(calls=(call,)))) == is_noted


def test_graph_breaks_are_listed_by_line():
    calls = (noted("graph-break", 14, reason="a print"), noted("graph-break", 20))
    assert "2 lines: train.py:14 (a print); train.py:20." in texts(matmul().recorded(calls=calls))["graph-breaks"]


def test_values_of_any_type_in_a_recording_do_no_harm():
    odd = dict.fromkeys(("calls", "total_ms", "steps", "share", "num_workers", "on", "reason"), "many")
    kinds = ("gc", "automatic-gc", "empty-cache", "dataset-line", "loader", "graph-break", "anomaly")
    settings = dict.fromkeys(("threads", "cores", "local_ranks"), "many")
    step = loading(5000).recorded(calls=tuple(noted(kind, 1, **odd) for kind in kinds), settings=settings)
    assert "data-wait" in texts(step)


def patched(fix, step, diff, tmp_path, **settings):
    before, _, notes = split_diff(diff)
    return patch_of(fix, step.load(), tmp_path, before, notes, settings)


@pytest.mark.parametrize(
    "body",
    ["mean.copy_(update(p))", "mean = mean * 0.9", "mean.add_(1 - p)", "total.add_(p)", "mean.mul_(schedule())"],
)
def test_a_loop_that_is_no_plain_arithmetic_is_left_alone(body, tmp_path):
    script = f"\n import torch\n for mean, p in zip(ema.parameters(), model.parameters()):\n     {body}\n"
    with pytest.raises(UnpatchableError, match="batch it by hand"):
        patched("foreach", averaging(), script, tmp_path)


def test_a_loop_over_a_state_dict_is_unsafe(tmp_path):
    script = "\n import torch\n for one in model.state_dict().values():\n     one.mul_(0.9)\n"
    assert "tied weights" in patched("foreach", averaging(), script, tmp_path)[1]


def test_a_line_that_downloads_too_keeps_blocking(tmp_path):
    step = uploading()
    with step.line(3):
        step.item()
    assert "non_blocking" not in patched("pin-memory", step, CASES["pin-memory"].script, tmp_path)[0]


def test_collecting_by_hand_is_unsafe_to_delete_where_python_does_not(tmp_path):
    case = CASES["no-gc"]
    assert "pile up" in patched("no-gc", case.fires(), case.script, tmp_path, automatic_gc=False)[1]


ACCUMULATING = """
 import torch
 for turn in {turns}:
     loss = model(x)  # @forward DistributedDataParallel
     loss.backward()  # @backward
     {rest}
"""


def test_the_last_turn_of_a_range_is_the_pass_that_all_reduces(tmp_path):
    script = ACCUMULATING.format(turns="range(passes)", rest="pass")
    text, _ = patched("accumulate-locally", CASES["accumulate-locally"].fires(), script, tmp_path)
    assert "with contextlib.nullcontext() if turn + 1 == passes else model.no_sync():" in text


@pytest.mark.parametrize(
    ("turns", "rest"),
    [
        ("loader", "seen += 1\n     if seen % 4 == 0: optimizer.step()"),  # the test is not yet true before the pass
        ("loader", "if is_due(): optimizer.step()"),
        ("range(passes)", "if done: break"),
    ],
)
def test_no_sync_is_not_added_where_the_last_pass_is_in_doubt(turns, rest, tmp_path):
    with pytest.raises(UnpatchableError, match="which pass is the last"):
        patched(
            "accumulate-locally",
            CASES["accumulate-locally"].fires(),
            ACCUMULATING.format(turns=turns, rest=rest),
            tmp_path,
        )


def test_a_small_block_counts_as_recomputed_only_where_the_recorder_saw_checkpointing():
    near_miss = CASES["no-recompute"].quiet
    assert "no-recompute" in advised(near_miss().recorded(calls=(noted("checkpoint", 3),)).load())


@pytest.mark.parametrize(
    ("values", "name"),
    [
        ({"gradient_checkpointing": True}, "gradient_checkpointing"),
        ({"gradient_checkpointing": True, "activation_checkpointing": True}, "activation_checkpointing"),
    ],
)
def test_trainers_checkpointing_goes_by_the_name_that_wins_in_its_version(values, name):
    report = CASES["no-recompute"].fires().recorded(calls=(noted("trainer", 3, **values),)).load()
    assert f"(..., {name}=False)" in advice(report, "no-recompute").lines[0]


def test_a_call_whose_column_is_unknown_is_found_inside_others(tmp_path):
    script = """
     from torch.utils.checkpoint import checkpoint
     y = head(checkpoint(block, x)) + tail(x)  # @checkpoint
    """
    assert "y = head(block(x)) + tail(x)" in patched("no-recompute", CASES["no-recompute"].fires(), script, tmp_path)[0]


def test_a_call_whose_column_is_unknown_is_found_after_a_semicolon(tmp_path):
    script = """
     model = Net(); optimizer = AdamW(model.parameters())  # @optimizer AdamW
    """
    text, _ = patched("fused-optimizer", CASES["fused-optimizer"].fires(), script, tmp_path)
    assert text.startswith("model = Net(); optimizer = AdamW(model.parameters(), fused=True)")


def test_the_scalers_check_is_told_from_a_logged_norm_though_clipping_comes_between():
    def add(step):
        step.matmul(8192, 3000).op("aten::_amp_foreach_non_finite_check_and_unscale_", kernels=[(POINTWISE, 10)])
        step.op("aten::_foreach_norm", kernels=[(POINTWISE, 10)] * 6).op(
            "aten::_foreach_mul_", kernels=[(POINTWISE, 10)]
        )
        step.item().item().adam().item()

    counts = collections.Counter()
    for sync in repeated(add).load().to_dict()["syncs"]:
        counts[sync["kind"]] += sync["count"]
    assert counts == {"grad-scaler": 1, "item": 2}


def test_the_lines_for_syncs_begin_with_the_worst():
    def add(step):
        for _ in range(4):
            step.matmul(8192, 500).item("aten::nonzero").pause(400)
        step.matmul(8192, 500).item()

    worst, other = advice(repeated(add).load(), "no-sync").lines
    assert worst.startswith("# aten::nonzero: Where a result's size") and "loss.detach()" in other
