"""Modules, lines and memory in traces that can be checked on paper."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from paper import BACKWARD_THREAD, FLASH_FORWARD, GEMM, HOST, MAIN_THREAD, ORIGIN_US, POINTWISE, Paper

import traceattn
from traceattn.timeline.module_tree import ModuleTree, short_path
from traceattn.timeline.stacks import Owner, read_frame
from traceattn.trace.formats.recording import Module


def two_blocks(paper, around_block=lambda *_: None):
    """Each block's matmul takes 100 µs forward and 200 µs backward. The loss, outside the model, takes 50."""
    for n in (0, 1):
        at = 20 + 40 * n
        around_block(n, at)
        paper.span("cpu_op", "aten::mm", at + 10, 10, **{"Sequence number": n, "External id": 10 + n})
        paper.launch(GEMM, at + 12, 100 + 100 * n, 100)
        paper.node("MmBackward0", 200 - 40 * n, 20, n)
        paper.launch(GEMM, 205 - 40 * n, 600 - 200 * n, 200, thread=BACKWARD_THREAD)
    paper.span("cpu_op", "aten::sum", 130, 10, **{"External id": 12}).launch(POINTWISE, 132, 300, 50)
    return paper.step(0, 1000)


def with_stacks():
    paper = Paper()

    def frames(n, at):
        paper.span("python_function", f"nn.Module: Block_{n}", at, 30)
        paper.span("python_function", "/home/someone/gpt/model.py(7): forward", at + 1, 28)
        paper.span("python_function", f"nn.Module: Linear_{n}", at + 2, 26)
        paper.span("python_function", "torch/nn/modules/linear.py(124): forward", at + 3, 24)

    paper.span("python_function", "nn.Module: Gpt_0", 10, 100)
    return two_blocks(paper, frames)


ORIGINS = {
    "modules": [
        ["Gpt", "Gpt", -1],
        ["h.0", "Block", 0],
        ["h.0.up", "Linear", 1],
        ["h.1", "Block", 0],
        ["h.1.up", "Linear", 3],
    ],
    "sites": [[2, "model.py:9"], [4, "model.py:9"], [-1, "train.py:30"]],
    "op_ids": [10, 11, 12],
    "op_sites": [0, 1, 2],
}


def recorded(origins=ORIGINS):
    return two_blocks(Paper(traceattn={"version": 1, "origins": origins}))


@pytest.mark.parametrize(
    ("paper", "paths", "source"),
    [(with_stacks, ["Block_0.Linear", "Block_1.Linear"], "model.py:7"), (recorded, ["h.0.up", "h.1.up"], "model.py:9")],
)
def test_backward_has_the_module_and_line_of_its_forward_op(paper, paths, source):
    report = paper().load()
    matmuls, figures = report.kernels[report.kernels.category == "matmul"], report.to_dict()
    assert list(matmuls.module) == [*paths, *paths[::-1]]
    assert (set(matmuls.source), set(matmuls.module_type)) == ({source}, {"Linear"})
    assert figures["module_coverage"] == pytest.approx(600 / 650)
    types = {row["type"]: (row["count"], row["device_ms"], row["own_ms"]) for row in figures["module_types"]}
    assert types == {"Gpt": (1, 0.6, 0), "Block": (2, 0.6, 0), "Linear": (2, 0.6, 0.6)}
    assert [(row["depth"], row["count"], row["backward_ms"]) for row in figures["modules"]] == [
        (0, 1, 0.4),
        (1, 2, 0.4),
        (2, 2, 0.4),
    ]
    assert list(report.modules.device_ms) == [0.6, 0.3, 0.3, 0.3, 0.3]
    assert list(report.plot("modules").data[0].x) == [0.6, 0, 0]
    assert "someone" not in report.render("json")


def test_some_work_is_named_by_the_narrowest_module_that_holds_most_of_it():
    modules = recorded().load()._study.modules
    assert modules.of_work([0, 4]).text == "h.0.up (model.py:9)"
    assert modules.of_work([0, 1, 2]).text == "h.*.up (model.py:9)"
    assert modules.of_work([2]).text == "train.py:30"


def test_without_stacks_or_a_recording_all_is_unknown():
    report = two_blocks(Paper()).load()
    figures = report.to_dict()
    assert (figures["module_types"], figures["module_coverage"], figures["memory"]["peak_mb"]) == ([], None, None)
    assert report.kernels[["module", "source"]].isna().all().all()
    assert report.modules.empty
    assert report.memory.empty


@pytest.mark.parametrize(
    "damage",
    [
        {"op_sites": [0]},
        {"op_sites": [99, -7, 1 << 70]},
        {"sites": [[99, "a.py:1"], [-5, None], [1 << 70]]},
        {"modules": [["a", "A", 1], ["b", "B", 0]]},
    ],
)
def test_damaged_origins_give_unknowns(damage):
    report = recorded(ORIGINS | damage).load()
    assert report.kernels.module.isna().all()
    assert report.render(details=True)


@pytest.mark.parametrize(
    ("frame", "owner", "source"),
    [
        ("models/gpt.py(12): forward", Owner.USER, "gpt.py:12"),
        (r"C:\Users\someone\gpt.py(12): forward", Owner.USER, "gpt.py:12"),
        ("/home/someone/env/lib/python3.11/site-packages/rare/net.py(3): f", Owner.LIBRARY, "rare/net.py:3"),
        ("transformers/activations.py(5): forward", Owner.LIBRARY, "transformers/activations.py:5"),
        ("contextlib.py(132): __enter__", Owner.NOBODY, None),
        ("<built-in function linear>", Owner.NOBODY, None),
    ],
)
def test_whose_frame_it_is(frame, owner, source):
    assert read_frame(frame) == (owner, source)


def test_a_long_path_keeps_its_end():
    assert short_path("model.layers.*.mlp") == "model.layers.*.mlp"
    assert short_path("model.language_model.layers.*.self_attn.q_proj") == "…layers.*.self_attn.q_proj"


def test_only_repeats_are_folded():
    modules = [("Net", "Net", -1), ("ln_1", "Norm", 0), ("ln_2", "Norm", 0), ("h.0", "Block", 0), ("h.1", "Block", 0)]
    modules += [("h.0.mlp", "Mlp", 3), ("h.1.mlp", "Mlp", 4), ("h.2", "MoeBlock", 0)]
    folded, _ = ModuleTree([Module(*one) for one in modules]).folded
    assert folded.paths == ["Net", "ln_1", "ln_2", "h.*", "h.*.mlp", "h.2"]


@given(st.lists(st.tuples(st.sampled_from("AB"), st.integers(-1, 8), st.integers(0, 9)), min_size=1, max_size=12))
def test_no_time_is_lost_or_counted_twice_in_a_tree(rows):
    tree = ModuleTree([Module(f"m.{at}", kind, parent) for at, (kind, parent, _) in enumerate(rows)])
    own = np.array([time for *_, time in rows], float)
    assert tree.with_children(own)[tree.parent < 0].sum() == own.sum()
    assert tree.by_type(own).max() <= own.sum()
    assert sorted(tree.reading_order) == list(range(len(rows)))


def with_memory(device_type=1):
    """On 100 MB of older tensors, attention keeps 30 and a matmul 20. Backward adds 5, and later the optimizer 40."""
    paper, total = Paper(), [100]

    def memory(at, address, size_mb, thread=MAIN_THREAD):
        total[0] += size_mb
        sizes = {"Bytes": size_mb * 10**6, "Total Allocated": total[0] * 10**6}
        args = {"Addr": address, "Device Type": device_type, "Device Id": 0, **sizes}
        paper.events.append(
            {"ph": "i", "name": "[memory]", "pid": HOST, "tid": thread, "ts": ORIGIN_US + at, "args": args}
        )

    paper.sdpa(10, 100, 50).op("aten::mm", 30, 10, sequence=1).launch(GEMM, 34, 150, 50)
    paper.node("MmBackward0", 60, 20, 1).launch(GEMM, 65, 200, 50, thread=BACKWARD_THREAD)
    paper.range("Optimizer.step#AdamW.step", 100, 50).op("aten::add", 110, 20).launch(POINTWISE, 120, 250, 10)
    for event in [(11, 1, 7), (12, 1, -7), (13, 1, 30), (31, 2, 20), (62, 3, 5, BACKWARD_THREAD)]:
        memory(*event)
    for event in [(90, 1, -30), (91, 2, -20), (112, 1, 40)]:
        memory(*event)
    return paper.step(0, 300)


def test_the_peak_of_memory_and_what_holds_it():
    report = with_memory().load()
    memory = report.to_dict()["memory"]
    assert (memory["peak_mb"], memory["peak_at_ms"], memory["peak_phase"]) == (155, 0.062, "backward")
    assert memory["by_phase_mb"] == {"forward": 50, "backward": 5, "optimizer": 0, "earlier": 100}
    assert (memory["attention_mb"], memory["peak_without_attention_mb"]) == (30, 145)  # It moves to the optimizer.
    holders = [(one["op"], one["size_mb"], one["attention_mb"]) for one in memory["holders"]]
    assert holders == [("aten::scaled_dot_product_attention", 30, 30), ("aten::mm", 20, 0), (None, 5, 0)]
    assert list(report.memory[report.memory.holds_peak_memory].size_mb) == [30, 20, 5]
    assert report.memory.phase.iloc[-1] == "optimizer"
    assert max(report.plot("memory").data[0].y) == 155


def test_the_hosts_memory_is_not_taken_for_the_gpus():
    assert with_memory(device_type=0).figures()["memory"]["peak_mb"] is None


def test_a_recorded_peak_alone_leaves_attentions_part_unknown():
    memory = two_blocks(Paper(traceattn={"version": 1, "peak_memory_bytes": 5_000_000})).figures()["memory"]
    assert (memory["peak_mb"], memory["attention_mb"], memory["holders"]) == (5, None, [])


def replayed(work_ops=(0, 1, 4)):
    inputs = [json.dumps([[2, 4, 128, 64]] * 3), json.dumps(["c10::BFloat16"] * 3)]
    ops = [
        ["aten::scaled_dot_product_attention", -1, 0, False, -1, 0, inputs],
        ["aten::mm", -1, 1, False, 5, 0, []],
        ["autograd::engine::evaluate_function: MmBackward0", -1, -1, False, 5, 1, []],
        ["MmBackward0", 2, -1, False, 5, 1, []],
        ["aten::mm", 3, -1, False, -1, 0, []],
    ]
    graph = {"ops": ops, "work_ops": work_ops, "launch_ids": [1001, 1002]}
    paper = Paper(traceattn={"version": 1, "origins": ORIGINS, "graphs": [graph]})
    for at in (0, 1000):
        paper.call("cudaGraphLaunch", at + 10, 20).step(at, 1000)
        paper.work(FLASH_FORWARD, at + 50, 100).work(GEMM, at + 150, 100).work(GEMM, at + 250, 200)
    return paper.load()


def test_a_replayed_graph_has_the_ops_shapes_and_modules_of_its_capture():
    report = replayed()
    kernels = report.kernels
    assert list(kernels.op) == ["aten::scaled_dot_product_attention", "aten::mm", "aten::mm"] * 2
    assert list(kernels.phase) == ["forward", "forward", "backward"] * 2
    assert list(kernels.module) == ["h.0.up", "h.1.up", "h.1.up"] * 2
    assert list(report.attention.q_len) == [128]
    assert report.to_dict()["launches"]["graph_launches"] == 1


@pytest.mark.parametrize("work_ops", [(0, 1), (0, 1, 9)])
def test_a_capture_that_does_not_fit_its_replay_is_not_used(work_ops):
    assert replayed(work_ops).kernels.op.isna().all()


def test_the_command_shows_the_modules_of_a_real_trace_with_stacks(command, sample):
    figures = json.loads(command("report", sample("eager_gpt"), "--format", "json").stdout)
    assert figures["module_coverage"] > 0.9
    top = sum(row["device_ms"] for row in figures["modules"] if row["depth"] == 0)
    assert sum(row["own_ms"] for row in figures["module_types"]) == pytest.approx(top)
    assert "own time" in traceattn.load(sample("eager_gpt")).render(details=True)
