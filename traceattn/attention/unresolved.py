"""Signs that the attention found is not the attention that ran."""

import re

import numpy as np

from traceattn.attention.kernel_names import is_look_alike, role_of, without_parameters
from traceattn.attention.linear import linear_attention_work
from traceattn.timeline.categories import Category
from traceattn.timeline.model import Timeline
from traceattn.trace.events import Ints, Kind, Mask
from traceattn.trace.header import UNTRACED_GRAPH

_SOFTMAX = r"(?i)^(?!.*(log_?softmax|backward|OnlineSoftmax|topk|gating|softmax_warp_forward<[^>]*, true, )).*soft_?max"
_SUGGESTIVE = re.compile(r"(?i)att(n|ention)|fmha|sdpa|flash_(fwd|bwd)|^_(fwd|bwd)_kernel$")
_OTHER_WORK = r"(?i)moe|expert|embedding|fbgemm|quant|scan|mamba|sort|topk|sampl"
_OPS_OF_OTHER_WORK = r"^(aten|fbgemm|torchvision)::"
_POINTWISE = r"^triton_(poi|per|red)_"


def unresolved_work(timeline: Timeline, category: Ints) -> Mask:
    """The work that suggests attention and was not counted as such. `category` has attention filled in."""
    events, rows = timeline.events, timeline.work.row
    if timeline.mode != "device":
        return np.zeros(len(rows), bool)
    loose = (category != Category.ATTENTION) & (events.kind[rows] == Kind.KERNEL)
    pointwise = events.named(rows, _POINTWISE)
    # Inductor names a pointwise kernel after the ops near it, which shows attention only where none was found.
    suggestive = events.map_names(rows, _is_suggestive, bool) & ~(pointwise & (category == Category.ATTENTION).any())
    return loose & (suggestive | _softmax_between_matmuls(timeline, category))


def unexplained_work(timeline: Timeline, category: Ints) -> Mask:
    """Kernels of which neither the name nor the op says what they do, so that they could be attention."""
    events, rows, op = timeline.events, timeline.work.row, timeline.work_op
    unexplained = (category == Category.OTHER) & (events.kind[rows] == Kind.KERNEL)
    unexplained[unexplained] = ~events.map_names(rows[unexplained], _says_otherwise, bool)
    by_op = unexplained & (op >= 0)
    unexplained[by_op] = ~events.named(op[by_op], _OPS_OF_OTHER_WORK)
    return unexplained & ~linear_attention_work(timeline, category)


def repeated_work(timeline: Timeline, is_attention: Mask) -> Mask:
    """Attention kernels that share their launch with the one before. Only a graph's launch starts more than one."""
    events, work = timeline.events, timeline.work
    repeated = np.zeros(len(work), bool)
    repeated[1:] = is_attention[1:] & (np.diff(work.launch) == 0) & (np.diff(events.name[work.row]) == 0)
    repeated[repeated] = events.named(work.launch[repeated], "Launch(Cooperative)?Kernel")
    return repeated


def _says_otherwise(name: str) -> bool:
    return is_look_alike(name) or re.search(_OTHER_WORK, without_parameters(name)) is not None


def _is_suggestive(name: str) -> bool:
    if name == UNTRACED_GRAPH:
        return True
    head = without_parameters(name).split("<")[0]
    if re.match(_POINTWISE, name):
        return _SUGGESTIVE.search(head) is not None
    return role_of(name) is None and _SUGGESTIVE.search(head) is not None and not is_look_alike(name)


def _softmax_between_matmuls(timeline: Timeline, category: Ints) -> Mask:
    """Only where no aten op launched it: there, the search for chains has already had its say."""
    events, rows = timeline.events, timeline.work.row
    softmax = events.named(rows, _SOFTMAX)
    softmax[softmax] &= ~(events.named(timeline.work_op[softmax], "^aten::") & (timeline.work_op[softmax] >= 0))
    # Inductor also names a kernel after a softmax that it only feeds. Once shapes have found the real ones, trust them.
    compiled = softmax & events.named(rows, _POINTWISE) & (timeline.work_op >= 0)
    if (category[compiled] == Category.ATTENTION).any():
        softmax &= ~compiled
    selects = events.named(rows, r"(?i)topk|sort|argmax|nll_loss|cross_entropy")
    landmarks = np.flatnonzero(softmax | selects | ~np.isin(category, [Category.ELEMENTWISE, Category.COPIES]))
    is_matmul = category[landmarks] == Category.MATMUL
    between = np.zeros(len(rows), bool)
    between[landmarks[1:-1]] = is_matmul[:-2] & is_matmul[2:]
    return softmax & between
