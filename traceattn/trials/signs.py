"""What a trace shows of the things that fixes change."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from traceattn.causes.known.fused_optimizer import has_scaled_momentum
from traceattn.replay.study import Study
from traceattn.report.records import Call, Summary
from traceattn.timeline.categories import Category
from traceattn.timeline.spans import Spans
from traceattn.trace.inputs import Inputs, parse_inputs

_PRODUCTS = r"^aten::(mm|addmm|bmm|baddbmm|_grouped_mm|convolution)$"
_ONLY_IN_FORWARD = r"^aten::(linear|addmm|convolution)$"
_FUSED_UPDATE = r"^aten::_fused_(adam|adamw|sgd)_"
_COMPILED_GRAPH = r"^(CompiledFunction|## Call CompiledFxGraph|triton_)"
_COMPILED_REGION = r"^Torch-Compiled Region"


@dataclass(frozen=True)
class Signs:
    """Counts are per step."""

    on_gpu: bool
    attention: tuple[Call, ...]  # forward calls
    mask_kinds: frozenset[str | None]  # of the SDPA calls with a mask, as the recorder's probe read them
    products: dict[str | None, float]  # matmuls and convolutions, by dtype
    product_kernels: frozenset[str]
    channels_first_convolutions: float
    channels_last_convolutions: float
    recomputed_ops: float
    compiled_graphs: float
    graph_launches: float
    optimizer_steps: float
    fused_updates: float
    has_scaled_momentum: bool
    weight_dtypes: frozenset[str]  # of what the optimizers update; empty if unknown
    uses_loader: bool
    uses_loader_workers: bool
    is_unsettled: bool

    @property
    def shows_ops(self) -> bool:
        """A CUDA graph replays kernels without their ops."""
        return not self.graph_launches

    @property
    def has_only_other_masks(self) -> bool:
        """Than causal ones, in the one step that the recorder read."""
        return bool(self.mask_kinds) and self.mask_kinds <= {"padding", "neither"}


def read_signs(study: Study, summary: Summary) -> Signs:
    timeline, events = study.timeline, study.timeline.events
    recording = timeline.trace.header.recording

    def per_step(*spans: Spans) -> float:
        return sum(map(len, spans)) / timeline.steps

    products: Counter[str | None] = Counter()
    for inputs, count in _distinct_inputs(study, _PRODUCTS):
        products[inputs.dtype(0)] += count
    convolutions: Counter[bool] = Counter()
    for inputs, count in _distinct_inputs(study, r"^aten::convolution$"):
        if len(inputs.shape(0)) == 4:
            convolutions[_is_channels_last(inputs, 0) or _is_channels_last(inputs, 1)] += count
    is_product = np.isin(study.own_category, (Category.MATMUL, Category.CONVOLUTION))
    kernel_names = np.unique(events.name[timeline.work.row[is_product]])
    forward_ops = timeline.ops.named(_ONLY_IN_FORWARD)
    loader_calls = timeline.annotations.named(r"^enumerate\(DataLoader\)")
    optimizer_steps = per_step(timeline.annotations.named(r"^Optimizer\.step#"))
    # A region can be Python alone, with no graph in it. But without a backward pass, older torch marks nothing else.
    compiled = _COMPILED_GRAPH if optimizer_steps else f"{_COMPILED_GRAPH}|{_COMPILED_REGION}"
    return Signs(
        on_gpu=timeline.mode != "cpu",
        attention=tuple(call for call in summary.attention.calls if call.phase == "forward"),
        mask_kinds=frozenset(call.mask for call in recording.sdpa if call.masked) if recording else frozenset(),
        products={dtype: count / timeline.steps for dtype, count in products.items()},
        product_kernels=frozenset(events.names[name] for name in kernel_names.tolist()),
        channels_first_convolutions=convolutions[False] / timeline.steps,
        channels_last_convolutions=convolutions[True] / timeline.steps,
        recomputed_ops=int(timeline.autograd.is_backward(forward_ops.start).sum()) / timeline.steps,
        compiled_graphs=per_step(timeline.ops.named(compiled), timeline.annotations.named(compiled)),
        graph_launches=per_step(timeline.calls.named("GraphLaunch")),
        optimizer_steps=optimizer_steps,
        fused_updates=per_step(timeline.ops.named(_FUSED_UPDATE)),
        has_scaled_momentum=has_scaled_momentum(timeline),
        weight_dtypes=frozenset(one.dtype for one in recording.parameters) if recording else frozenset(),
        uses_loader=bool(len(loader_calls) or (recording and recording.data_wait_ms)),
        uses_loader_workers=bool(len(loader_calls.named("MultiProcessing"))),
        is_unsettled=bool(recording and recording.unsettled),
    )


def _distinct_inputs(study: Study, op_pattern: str) -> list[tuple[Inputs, int]]:
    events = study.timeline.events
    texts, counts = np.unique(events.inputs[study.timeline.ops.named(op_pattern).row], return_counts=True)
    return [(parse_inputs(events.input_texts[text]), count) for text, count in zip(texts, counts.tolist(), strict=True)]


def _is_channels_last(inputs: Inputs, position: int) -> bool:
    """Whether the channels are next to each other. With one channel or one pixel, both layouts are the same."""
    shape, stride = inputs.shape(position), inputs.stride(position)
    return len(shape) == len(stride) == 4 and shape[1] > 1 and shape[2] * shape[3] > 1 and stride[1] == 1
