"""The cost models against torch itself: its recorded arguments, its outputs' sizes and its own FLOP counter."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from traceattn.cost.families import TABLE
from traceattn.cost.kernels import Kernels, Trait
from traceattn.cost.kinds import describe_call
from traceattn.trace.inputs import Inputs

torch = pytest.importorskip("torch")
aten = torch.ops.aten
NAMES = [name for row in TABLE for name in row.names.split()]


def bf16(*shape):
    return torch.rand(shape).bfloat16()


def fp32(*shape):
    return torch.rand(shape)


def indexes(*shape):
    return torch.zeros(shape, dtype=torch.int64)


def convolution(image, weight, *, stride=1, padding=0, dilation=1, transposed=False, extra=0, groups=1):
    return image, weight, None, [stride], [padding], [dilation], transposed, [extra], groups


IMAGE, POOLED, ROWS = fp32(2, 8, 12, 12), fp32(2, 8, 6, 6), bf16(64, 512)
# Each call reads all of its tensors once, apart from small ones such as a norm's weights.
CALLS = [
    ("mm", bf16(8, 16), bf16(16, 24)),
    ("addmm", bf16(24), bf16(8, 16), bf16(16, 24)),
    ("bmm", bf16(3, 8, 16), bf16(3, 16, 24)),
    ("baddbmm", bf16(3, 8, 24), bf16(3, 8, 16), bf16(3, 16, 24)),
    ("convolution", *convolution(IMAGE, fp32(4, 8, 3, 3), stride=2, padding=1)),
    ("convolution", *convolution(IMAGE, fp32(8, 1, 3, 3), dilation=2, groups=8)),
    ("convolution", *convolution(IMAGE, fp32(8, 3, 4, 4), stride=2, padding=1, transposed=True, extra=1, groups=2)),
    ("convolution", *convolution(fp32(2, 8, 30), fp32(4, 8, 5))),
    ("convolution_backward", fp32(2, 4, 6, 6), *convolution(IMAGE, fp32(4, 8, 3, 3), stride=2, padding=1),
     [True, True, False]),
    ("add", ROWS, fp32(64, 1)),
    ("add_", fp32(64, 512), ROWS),
    ("mul", ROWS, torch.tensor(2.0, dtype=torch.float64)),
    ("pow", 2.0, ROWS),
    ("gt", ROWS, 0.5),
    ("where", ROWS > 0.5, ROWS, bf16(1, 512)),
    ("gelu_backward", ROWS, bf16(64, 512)),
    ("native_dropout", ROWS, 0.1, True),
    ("glu", ROWS),
    ("copy_", fp32(64, 512), ROWS),
    ("flip", ROWS, [0]),
    ("sum", ROWS, [-1]),
    ("mean", IMAGE, [2, 3], True),
    ("max", ROWS, 0),
    ("argmax", ROWS, -2),
    ("var_mean", fp32(64, 512), [0]),
    ("linalg_vector_norm", ROWS, 2, [0]),
    ("topk", ROWS, 4, -1),
    ("sort", ROWS),
    ("cumsum", ROWS, 0),
    ("_softmax", ROWS, -1, False),
    ("_log_softmax_backward_data", ROWS, bf16(64, 512), -1, torch.bfloat16),
    ("native_layer_norm", ROWS, [512], bf16(512), bf16(512), 1e-5),
    ("native_layer_norm_backward", fp32(256, 256), fp32(256, 256), [256], fp32(256, 1), fp32(256, 1), fp32(256),
     fp32(256), [True, True, True]),
    ("native_group_norm", IMAGE, fp32(8), fp32(8), 2, 8, 144, 2, 1e-5),
    ("native_batch_norm", IMAGE, fp32(8), fp32(8), None, None, True, 0.1, 1e-5),
    ("mse_loss", fp32(64, 512), fp32(64, 512), 0),
    ("max_pool2d_with_indices", IMAGE, [3, 3], [2, 2], [1, 1]),
    ("max_pool2d_with_indices_backward", POOLED, IMAGE, [3, 3], [2, 2], [1, 1], [1, 1], False, indexes(2, 8, 6, 6)),
    ("avg_pool2d", IMAGE, [2, 2]),
    ("_adaptive_avg_pool2d", IMAGE, [3, 3]),
    ("upsample_nearest2d", IMAGE, [24, 24], None, None),
    ("upsample_bilinear2d_backward", IMAGE, [12, 12], [2, 8, 6, 6], False),
    ("index_select", ROWS, 0, indexes(10)),
    ("gather", ROWS, 1, indexes(64, 3)),
]  # fmt: skip
READS_A_PART = {"index_select", "gather", "copy_", "max_pool2d_with_indices_backward"}


def size_bytes(values):
    values = values if isinstance(values, tuple | list) else [values]
    return sum(value.nbytes for value in values if isinstance(value, torch.Tensor))


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """The kind of each of CALLS, from what the profiler records of it, with its output."""
    with torch.profiler.profile(record_shapes=True) as profile:
        outputs = [getattr(aten, name)(*arguments) for name, *arguments in CALLS]
    path = tmp_path_factory.mktemp("models") / "trace.json"
    profile.export_chrome_trace(str(path))
    ops = [event for event in json.loads(path.read_text())["traceEvents"] if event.get("cat") == "cpu_op"]
    kinds, busy_until = [], 0
    for op in sorted(ops, key=lambda op: (op["ts"], -op["dur"])):
        if op["ts"] >= busy_until and op["name"] == f"aten::{CALLS[len(kinds)][0]}":
            busy_until = op["ts"] + op["dur"]
            keys = ("Input Dims", "Input type", "Concrete Inputs", "Input Strides")
            kinds.append(describe_call(op["name"], Inputs(*(op["args"][key] for key in keys)), Kernels(Trait(0))))
    return list(zip(kinds, outputs, strict=True))


@pytest.mark.parametrize("number", range(len(CALLS)), ids=[name for name, *_ in CALLS])
def test_bytes_are_those_of_the_real_tensors(recorded, number):
    (name, *arguments), (kind, output) = CALLS[number], recorded[number]
    assert kind.written_bytes == pytest.approx(size_bytes(output), rel=0.02)
    if name not in READS_A_PART:
        assert kind.read_bytes == pytest.approx(size_bytes(arguments), rel=0.04)


def test_flops_are_those_that_torch_counts(recorded):
    from torch.utils.flop_counter import FlopCounterMode

    products = [(call, kind) for call, (kind, _) in zip(CALLS, recorded, strict=True) if kind.family == "matmul"]
    products += [(call, kind) for call, (kind, _) in zip(CALLS, recorded, strict=True) if kind.family == "convolution"]
    assert len(products) == 9
    for (name, *arguments), kind in products:
        with FlopCounterMode(display=False) as counter:
            getattr(aten, name)(*arguments)
        assert kind.flops == counter.get_total_flops(), name


def test_every_name_in_the_table_is_one_of_torch_and_stands_once():
    assert [name for name in NAMES if not hasattr(aten, name) and not hasattr(aten, f"{name}_")] == []
    assert len(set(NAMES)) == len(NAMES)


@pytest.mark.parametrize(
    ("name", "argument", "position"),
    [
        ("_scaled_mm", "out_dtype", 6),
        ("_scaled_mm_v2", "out_dtype", 9),
        ("_grouped_mm", "offs", 2),
        ("_grouped_mm", "out_dtype", 4),
        ("_scaled_grouped_mm", "offs", 4),
        ("_scaled_grouped_mm", "out_dtype", 7),
        ("_scaled_grouped_mm_v2", "offs", 8),
        ("_scaled_grouped_mm_v2", "out_dtype", 10),
        ("_embedding_bag_dense_backward", "num_weights", 5),
        ("_fused_adamw_", "amsgrad", 11),
        ("_fused_sgd_", "momentum", 4),
        ("elu_backward", "self_or_result", 5),
    ],
)
def test_arguments_that_need_a_gpu_stand_where_the_table_expects(name, argument, position):
    assert getattr(aten, name).default._schema.arguments[position].name == argument


EXTENTS = st.sampled_from([0, 1, 2, 7, 2**39, 2**70, -1])
SLOTS = st.tuples(
    st.lists(EXTENTS, max_size=5) | st.lists(st.lists(EXTENTS, max_size=2), max_size=2) | st.just([2**39] * 12),
    st.sampled_from(["float", "c10::BFloat16", "long int", "bool", "Scalar", "TensorList", "", None, [1]]),
    st.sampled_from(
        ["", "0", "-1", "2", "15", "True", "False", "[0]", "[1, 1]", "[True, True, True]", "nan", "1e-320"]
    ),
    st.lists(EXTENTS, max_size=5),
)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(SLOTS, max_size=12))
def test_any_arguments_give_a_possible_cost_or_none(slots):
    inputs = Inputs(*([slot[part] for slot in slots] for part in range(4)))
    names = [f"aten::{row.names.split()[0]}" for row in TABLE] + ["triton_poi_fused_add_0", "triton_tem_fused_mm_0"]
    for name in names:
        kind = describe_call(name, inputs, Kernels(Trait.FP32, 100, 65536))
        assert all(amount is None or 0 <= amount < 2**64 for amount in (kind.flops, kind.bytes))
