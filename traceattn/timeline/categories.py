"""What kind of work a kernel does, by its op or else its name, and in which phase of the step."""

import re
from enum import IntEnum

import numpy as np

from traceattn.timeline.collectives import is_communication
from traceattn.timeline.model import Timeline
from traceattn.timeline.steps import OPTIMIZER_KERNEL, OPTIMIZER_STEP
from traceattn.trace.events import Indexes, Ints, Kind, Mask


class Category(IntEnum):
    """Where work overlaps, the time goes to the lowest: communication counts only where nothing hides it."""

    ATTENTION = 0  # assigned later, by the package that knows it
    MATMUL = 1
    CONVOLUTION = 2
    NORM = 3
    ELEMENTWISE = 4
    OPTIMIZER = 5
    OTHER = 6
    COPIES = 7
    COMMUNICATION = 8

    @property
    def label(self) -> str:
        return self.name.lower()


# A pattern must not match inside another word: `fbgemm` and `gemma` hold `gemm`, and `Properties` holds `rope`.
_NORM = r"(layer|batch|group|instance|rms)_?norm|\bbn_(fw|bw)|GammaBeta|RowwiseMoments|\bln_(fwd|bwd)"
_MATMUL = (
    r"(?i)(?<!fb)gem[mv](?-i:(?!a))|nvjet|^Cijk_|matmul|splitKreduce|^b?mm_|^triton_tem_|cublas|fused_moe|wvSplitK"
    r"|(?<![a-z])marlin"
)
_CONVOLUTION = (
    r"(?i)conv(olve|olution|\dd|_)|winograd|n(ch|hw)[wc]To|_scudnn_|^(naive_conv|igemm_|miopenSp3)"
    # Outside cuDNN, dgrad and wgrad are also the names of a linear layer's two gradients.
    r"|(cudnn|xmma|cutlass_tensorop).*(?-i:(?<![a-z])(fprop|[dw]grad)|Fprop|[DW]grad)"
)
_COPY = r"direct_copy_kernel|CatArray|_copy_kernel|copyBuffer|fillBuffer|^mem(cpy|set)"
_ELEMENTWISE = (
    r"(?i)at::native|elementwise|softmax|reduce_kernel|(?<![a-z])cub::|act_and_mul|rotary|gelu|silu"
    r"|(?-i:(?<![A-Za-z])rope|Rope|RoPE)(?!rt)"
)

_BY_OP = (
    (Category.COMMUNICATION, r"^(c10d|_c10d_functional)::"),
    (Category.OPTIMIZER, r"^aten::(_fused_(adam|sgd|adagrad)|_amp_|_foreach_(?!copy))"),
    (Category.MATMUL, r"^aten::((add)?mm|b(add)?b?mm|addbmm|(add)?mv|dot|matmul|linear|_\w+_mm|_addmm_activation)_?$"),
    (Category.CONVOLUTION, r"^aten::\w*conv(olution|\d|_)"),
    (Category.NORM, rf"^aten::\w*({_NORM})"),
    (Category.COPIES, r"^aten::(copy_|_to_copy|to|clone|contiguous|cat|_?local_scalar_dense|_foreach_copy_)$"),
)
# The first rule that matches is taken. Collectives are told from these by `collectives.is_communication`.
_BY_KERNEL = (
    (Category.OPTIMIZER, OPTIMIZER_KERNEL),
    (Category.NORM, r"^triton_(per|red)_.*(layer|rms|batch|group)_norm"),
    (Category.ELEMENTWISE, r"^triton_(poi|per|red|for)_"),  # named after every op that they took part of
    (Category.CONVOLUTION, _CONVOLUTION),
    (Category.MATMUL, _MATMUL),
    (Category.NORM, f"(?i){_NORM}"),
    (Category.COPIES, _COPY),
    (Category.ELEMENTWISE, _ELEMENTWISE),
)


def _first_match(rules: tuple[tuple[Category, str], ...], name: str) -> int:
    return next((category for category, pattern in rules if re.search(pattern, name)), Category.OTHER)


def categorise(timeline: Timeline) -> Ints:
    """The category of each piece of work."""
    events, work = timeline.events, timeline.work
    if timeline.mode == "cpu":
        op = work.row
        category = np.where(events.named(op, "^aten::|^triton_|^cpp_fused"), Category.ELEMENTWISE, Category.OTHER)
    else:
        op = timeline.ops.row_at(work.place)
        category = events.map_names(work.row, lambda name: _first_match(_BY_KERNEL, name))
        category[events.kind[work.row] != Kind.KERNEL] = Category.COPIES
        category[is_communication(timeline)] = Category.COMMUNICATION
    category = category.astype(np.int8)
    free = category != Category.COMMUNICATION
    under_op = np.flatnonzero(free & (op >= 0))
    by_op = events.map_names(op[under_op], lambda name: _first_match(_BY_OP, name))
    category[under_op] = np.where(by_op != Category.OTHER, by_op, category[under_op])
    in_optimizer = timeline.annotations.named(OPTIMIZER_STEP).outermost().encloses(work.place) & ~_in_closure(timeline)
    category[free & in_optimizer] = Category.OPTIMIZER
    return category


def _in_closure(timeline: Timeline) -> Mask:
    """Lightning and L-BFGS run forward and backward inside `Optimizer.step`; only what follows is the optimizer's."""
    events, work = timeline.events, timeline.work
    rows = timeline.annotations.named(OPTIMIZER_STEP).outermost().row
    start_ns, end_ns = np.sort(events.start_ns[rows]), np.sort(events.end_ns[rows])
    backward_end_ns = np.append(np.iinfo(np.int64).min, np.sort(events.end_ns[timeline.autograd.engine.row]))
    last_backward_ns = backward_end_ns[np.searchsorted(backward_end_ns, end_ns, "right") - 1]
    if not len(rows):
        return np.zeros(len(work), bool)
    return work.launch_ns < last_backward_ns[np.searchsorted(start_ns, work.launch_ns, "right") - 1]


PHASES = ("forward", "backward", "optimizer")
FORWARD, BACKWARD, OPTIMIZER = range(len(PHASES))


def work_phases(timeline: Timeline, category: Ints, known_backward: Mask) -> Indexes:
    """Without autograd events, all but the optimizer and what is known to be backward counts as forward."""
    is_backward = timeline.autograd.is_backward(timeline.work.place) | known_backward
    phase = np.where(is_backward, BACKWARD, FORWARD)
    return np.where(category == Category.OPTIMIZER, OPTIMIZER, phase).astype(np.int8)
