"""What the recorder learns in its extra step, and that learning it changes nothing."""

import json
import os
import sys
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

import traceattn
from traceattn.recorder.attribution.backward_graph import Node, forward_nodes_of
from traceattn.recorder.attribution.origins import match
from traceattn.trace.reader import read_trace

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from traceattn.recorder.attribution import extra_step as lesson  # noqa: E402
from traceattn.recorder.attribution.files import Owner, owner_and_name  # noqa: E402
from traceattn.recorder.attribution.graph_ops import NODES_MARKER, UNKNOWN_OP, read_capture, stored_graph  # noqa: E402
from traceattn.recorder.attribution.observer import Observed, observing  # noqa: E402
from traceattn.recorder.masks import mask_kind  # noqa: E402


def here():
    """The caller's line."""
    return f"test_learning.py:{sys._getframe(1).f_lineno}"


@pytest.fixture
def record(tmp_path):
    def run(step, **options):
        path = tmp_path / "trace.json"
        report = traceattn.record(step, path, skip=1, timed=0, warmup=1, active=2, overwrite=True, **options)
        return report, read_trace(str(path)).header.recording

    return run


def training(layers=2):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5)) for _ in range(layers)))
    optimizer, losses = torch.optim.AdamW(model.parameters()), []

    def step():
        loss = model(torch.randn(4, 8)).sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    return model, step, losses


def test_losses_weights_and_the_trace_function_are_as_without_a_recording(record):
    model, step, losses = training()
    tracer = sys.gettrace()
    record(step)
    assert sys.gettrace() is tracer
    plain_model, plain_step, plain_losses = training()
    for _ in losses:
        plain_step()
    assert losses == plain_losses
    assert all(map(torch.equal, model.parameters(), plain_model.parameters()))


def test_a_model_that_is_entered_by_another_method_keeps_its_paths(record):
    class Block(nn.Linear):
        def prepare(self):
            self.scale = 2

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList([Block(8, 8), Block(8, 8)])

        def loss(self, x):
            for block in self.blocks:
                x = checkpoint(block, x, use_reentrant=False)
            return x.square().sum()

    def step():
        model.blocks[0].prepare()
        model.loss(torch.ones(8)).backward()

    model = Model()
    report, _ = record(step)
    assert set(report.kernels.module.dropna()) == {"Model", "blocks.0", "blocks.1"}


def test_a_sleep_in_an_optimizers_closure_is_advice_on_the_cpu_and_not_the_optimizers_fault(record):
    model, lines = nn.Linear(8, 8), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def closure():  # as Lightning runs its training step
        lines.append(time.sleep(0.1) or here())
        model(torch.ones(8)).sum().backward()

    report, _ = record(lambda: optimizer.step(closure))
    (stall,) = [one for one in report.findings if one.code == "host-stall"]
    assert (stall.kind, lines[0] in stall.title, stall.gain > 0.5) == ("advice", True, True)
    assert "Optimizer" not in report.waits.nlargest(1, "duration_us").host_activity.item()


def test_nothing_is_compiled_again_and_no_marker_is_in_the_profiled_steps(record):
    graphs = []
    model = torch.compile(nn.Sequential(nn.Linear(8, 8)), backend=lambda graph, _: graphs.append(graph) or graph)
    report, _ = record(lambda: model(torch.ones(8)))
    assert len(graphs) == 1
    assert not report.kernels.kernel.str.contains("traceattn").any()


def test_the_optimizers_sizes_and_the_peak_are_stored(record):
    _, step, _ = training()
    _, recorded = record(step)
    (parameters,) = recorded.parameters
    assert (parameters.optimizer, parameters.dtype, parameters.tensors) == ("AdamW", "fp32", 4)
    assert (parameters.elements, parameters.state_bytes) == (144, 144 * 8)

    _, small = record(lambda: torch.ones(8).add_(1))
    kept = torch.ones(3_000_000, dtype=torch.uint8)
    _, large = record(lambda: kept.repeat(2))
    assert large.peak_memory_bytes - small.peak_memory_bytes == pytest.approx(9e6, rel=0.02)


def test_a_wrapped_optimizer_counts_once_and_by_the_inner_ones_name(tmp_path):
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, inner):
            self.inner, self.param_groups, self.state = inner, inner.param_groups, inner.state

        def step(self):
            self.inner.step()
            recording.step()

    weight = nn.Parameter(torch.ones(8))
    optimizer = Wrapper(torch.optim.SGD([weight]))
    with traceattn.recording(tmp_path / "t.json", skip=1, timed=0, warmup=1, active=1) as recording:
        while not recording.done:
            weight.sum().backward()
            optimizer.step()
    assert [one.optimizer for one in read_trace(str(tmp_path / "t.json")).header.recording.parameters] == ["SGD"]


@pytest.mark.skipif(torch.__version__ < "2.5", reason="it does not name its graphs")
def test_the_pieces_of_a_graph_that_is_compiled_under_ddp_keep_their_layers(record):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(600, 600, bias=False) for _ in range(4))

        def forward(self, x):
            for layer in self.layers:
                x = layer(x)
            return x

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        model = torch.compile(nn.parallel.DistributedDataParallel(Model(), bucket_cap_mb=2))
        kernels = record(lambda: model(torch.ones(4, 600)).sum().backward())[0].kernels
    finally:
        torch.distributed.destroy_process_group()
    matmuls, layers = kernels[kernels.kernel == "aten::mm"], [f"layers.{n}" for n in range(4)]
    assert list(matmuls[matmuls.phase == "forward"].module.unique()) == layers
    assert list(matmuls[matmuls.phase == "backward"].module.unique()) == layers[::-1]


def test_a_layer_that_is_run_again_keeps_its_path(record):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(2))

        def forward(self, x):
            for layer, reentrant in zip(self.layers, (True, False), strict=True):
                x = checkpoint(layer, x, use_reentrant=reentrant)
            return x.sum()

    model = Model()
    kernels = record(lambda: model(torch.ones(4, 8, requires_grad=True)).backward())[0].kernels
    for op in ("aten::addmm", "aten::mm"):
        found = kernels[(kernels.kernel == op) & (kernels.phase == "backward")]
        assert set(found.module) == {"layers.0.0", "layers.1.0"}


def test_two_models_are_told_apart(record):
    first, second = (nn.Sequential(nn.Linear(8, 8)) for _ in range(2))
    report, _ = record(lambda: second(first(torch.ones(8))))
    assert list(report.modules.module) == ["Sequential_0", "Sequential_0.0", "Sequential_1", "Sequential_1.0"]


def test_an_op_that_the_extra_step_did_not_run_is_unknown(record):
    steps, lines = [], {}

    def step():
        steps.append(None)
        x, lines["aten::ones"] = torch.ones(8), here()
        if len(steps) > 3:
            x.sin()
        _, lines["aten::cos"] = x.cos(), here()

    kernels = record(step)[0].kernels
    assert kernels[kernels.op == "aten::sin"].source.isna().all()
    assert "aten::sin" in set(kernels.op)
    for op, line in lines.items():
        assert set(kernels[kernels.op == op].source) == {line}


def test_a_pause_in_python_has_its_line(record):
    lines = []

    def step():
        x = torch.ones(8)
        lines.append(time.sleep(0.05) or here())
        x.cos()

    origins = record(step)[1].origins
    assert lines[0] in {origins.sites[site].source for site in origins.pause_sites}


def test_a_line_that_runs_the_whole_training_gives_way_to_the_librarys(tmp_path):
    library = {}
    code = "def fit(x, done):\n    for _ in range(5):\n        x.cos()\n        done()\n"
    exec(compile(code, "/home/someone/env/site-packages/fitting/loop.py", "exec"), library)
    with traceattn.recording(tmp_path / "t.json", skip=1, timed=0, warmup=1, active=2) as recording:
        library["fit"](torch.ones(8), recording.step)
    assert set(traceattn.load(tmp_path / "t.json").kernels.source) == {"fitting/loop.py:3"}
    assert "someone" not in (tmp_path / "t.json").read_text()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_process_that_is_forked_during_the_extra_step_is_not_traced():
    with lesson.ExtraStep().learning():
        if not (child := os.fork()):
            os._exit(0 if sys.gettrace() is None else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_a_failure_to_learn_costs_only_the_modules(record, monkeypatch, caplog):
    monkeypatch.setattr(lesson.ModuleCalls, "enter", None)
    report, recorded = record(training()[1])
    assert (recorded.origins, report.to_dict()["steps"]) == (None, 2)
    assert "will lack modules and lines" in caplog.text


@pytest.mark.parametrize(
    ("filename", "owner", "name"),
    [
        ("/home/someone/project/models/gpt.py", Owner.USER, "gpt.py"),
        ("/home/someone/env/lib/python3.12/site-packages/timm/layers/mlp.py", Owner.LIBRARY, "timm/layers/mlp.py"),
        (json.__file__, Owner.NOBODY, "__init__.py"),
        (torch.nn.functional.__file__, Owner.NOBODY, "functional.py"),
    ],
)
def test_whose_file_it_is(filename, owner, name):
    assert owner_and_name(filename) == (owner, name)


@given(st.text("abcd", max_size=30), st.text("abcd", max_size=30))
def test_partners_have_the_same_name_and_equal_steps_match_wholly(learned, seen):
    assert all(learned[at] == name for name, found in zip(seen, match(learned, seen), strict=True) for at in found)
    assert match(seen, seen) == [(at,) for at in range(len(seen))]


def test_a_loop_whose_length_varies_does_not_shift_the_layers_after_it():
    assert match("AeeAeeeZ", "AeeeAeeZ")[4:5] == [(3,)]
    assert all(set(found) <= {1, 2} for found in match("AeeAeeeZ", "AeeeAeeZ")[1:4])


def test_a_dropped_layer_leaves_in_doubt_which_one_ran():
    assert [sorted(found) for found in match("Eabab", "Eab")] == [[0], [1, 3], [2, 4]]


@pytest.mark.parametrize(
    "cached",
    [
        {1: ("m.py:1", "linear(x)"), 2: ("m.py:2", "gelu(x)")},
        {1: ("m.py:2", "linear(x)"), 2: ("m.py:3", "gelu(x)")},
        {1: ("old/m.py:7", "linear(input=x)"), 2: ("old/m.py:8", "gelu(x)")},
    ],
    ids=["freshly compiled", "cached before a line above was deleted", "cached before it was moved and reworded"],
)
def test_a_compiled_backward_graph_finds_its_layers_by_the_order_of_its_matmuls(cached):
    forward = [
        Node(f"{op}_{n}", f"m.py:{line}", family, f"forward, code: {op}(x)")
        for n in (0, 1)
        for op, line, family in _LAYER
    ]
    steps = [(2, "mul"), (1, "mm"), (1, "mm"), (2, "mul"), (1, "mm")]  # The first layer's input needs no gradient.
    text = "".join(
        f"  # File: {cached[line][0]} in forward, code: {cached[line][1]}\n"
        f'  n{at}: "f32[8]" = torch.ops.aten.{op}.default(a)\n'
        for at, (line, op) in enumerate(steps)
    )
    assert forward_nodes_of(forward, "", text) == {"n0": [3], "n1": [2], "n2": [2], "n3": [1], "n4": [0]}


_LAYER = [("linear", 1, "matmul"), ("gelu", 2, None)]
PAST = torch.ones(6, 6, dtype=torch.bool).tril()
RIGHT, LEFT = torch.arange(6) < 4, torch.arange(6) >= 2
DOCUMENT = torch.tensor([0, 0, 0, 1, 1, 1])


@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize(
    ("mask", "kind"),
    [
        (PAST, "causal"),
        (PAST.expand(2, 4, 6, 6), "causal"),
        (RIGHT.view(1, 1, 1, 6), "padding"),
        (torch.stack([PAST, PAST & RIGHT]), "padding"),
        (torch.stack([PAST, PAST & LEFT]), "padding"),
        (RIGHT & RIGHT[:, None], "padding"),
        (PAST.T, "neither"),
        (PAST.triu(-2), "neither"),
        (PAST & (DOCUMENT[:, None] == DOCUMENT), "neither"),
        (torch.ones(6, 6, dtype=torch.bool), "neither"),
    ],
)
def test_the_kind_of_a_mask(mask, kind, additive):
    if additive:
        mask = torch.where(mask, 0.0, torch.finfo(torch.float32).min)
    assert mask_kind(mask, 6, 6) == kind


def test_only_the_kind_of_a_mask_is_stored_and_a_bias_is_not_causal(record):
    q, sdpa = torch.ones(1, 2, 6, 8), nn.functional.scaled_dot_product_attention
    masks = (None, torch.where(PAST, 0.0, -torch.inf), torch.where(PAST, torch.rand(6, 6), -torch.inf))
    _, recorded = record(lambda: [sdpa(q, q, q, mask) for mask in masks])
    assert [call.mask for call in recorded.sdpa] == [None, "causal", "neither"]


@pytest.mark.skipif(torch.__version__ < "2.5", reason="its observer has no strides")
def test_the_observer_spells_arguments_as_the_profiler_does(tmp_path):
    x, observed = torch.randn(2, 2, 4, 8), []

    def work():
        y = nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True).to(torch.bfloat16)
        torch.cat([y, y]).view(4, -1).sum(0)

    with observing(observed):
        work()
    with torch.profiler.profile(record_shapes=True) as profile:
        work()
    profile.export_chrome_trace(str(tmp_path / "t.json"))
    events = read_trace(str(tmp_path / "t.json")).events
    for name in ("aten::scaled_dot_product_attention", "aten::cat", "aten::sum"):
        ours = next(one for one in observed if one.name == name)
        dims, types, values, strides = map(json.loads, ours.inputs)
        theirs = events.inputs_of(next(row for row in range(len(events)) if events.name_of(row) == name))
        assert (dims, types, strides) == (theirs.dims, theirs.types, theirs.strides)
        assert [value.removesuffix("0") for value in values] == [value.removesuffix("0") for value in theirs.values]


def test_a_graphs_kernels_go_to_its_ops_by_their_numbers():
    names = [0, "aten::t", "aten::mm", "aten::sum", 4, "aten::mul", "aten::add", 7]
    observed = [
        Observed(at, -1, name if isinstance(name, str) else f"{NODES_MARKER}{name}", 1, False, -1, 0, ())
        for at, name in enumerate(names)
    ]
    kernels = ["gemm", "splitKreduce_kernel", "Memset (Device)", "reduce_kernel", "a", "b", "c"]
    graph = stored_graph(read_capture(observed), kernels, [1], int)
    assert [graph.ops[op].name for op in graph.work_ops] == [*["aten::mm"] * 2, *["aten::sum"] * 2, *[UNKNOWN_OP] * 3]
