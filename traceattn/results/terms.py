"""The words that results are made of. Each is a promise, so add to them but never rename one."""

from typing import Literal, get_args

Bound = Literal["device", "mixed", "host", "input", "communication", "transfer", "unknown"]

# A doubt undermines the verdict, advice is something to change, and a note is neither. They are shown in this order.
FindingKind = Literal["doubt", "advice", "note"]
FINDING_KINDS: tuple[FindingKind, ...] = get_args(FindingKind)

# The parts of a step. Work comes in the order of `timeline.categories.Category`.
WorkPart = Literal[
    "attention", "matmul", "convolution", "norm", "elementwise", "optimizer", "other", "copies", "communication"
]
WaitPart = Literal[
    "wait_host",
    "wait_sync",
    "wait_data",
    "wait_compile",
    "wait_allocator",
    "wait_communication",
    "kernel_gaps",
    "unknown",
]
Part = Literal[WorkPart, WaitPart]
WORK_PARTS: tuple[Part, ...] = get_args(WorkPart)
CAUSES: tuple[Part, ...] = get_args(WaitPart)
PARTS = (*WORK_PARTS, *CAUSES)

# The fixes that change the step's work. The replay's own switches, such as `no-sync`, are fixes too.
WORK_FIXES = (
    "sdpa", "is-causal", "contiguous-mask", "cudnn", "flash", "tf32", "bf16", "pad-dims", "channels-last", "compile",
    "fused-optimizer", "no-recompute",
)  # fmt: skip

Budget = dict[Part, float]  # milliseconds per step
