"""A problem's tensors, and the answer that every backend should give for them."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch

from traceattn.errors import TraceError
from traceattn.recorder.device import DTYPES
from traceattn.trace.formats.benchmark import Problem

# Several times what rounding gives, and far below the error of a wrong mask, scale or layout. fp32 allows for TF32.
TOLERANCES = {"fp16": 4e-3, "bf16": 2e-2, "fp32": 2e-3}
SCORES_AT_ONCE = 2**26


class Group(NamedTuple):
    """The sequences of one length, in B, H, S, D."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor


def check_problem(problem: Problem) -> None:
    for name in ("batch", "heads", "kv_heads", "q_len", "kv_len", "head_dim"):
        if getattr(problem, name) < 1:
            raise TraceError(f"{name} must be at least 1, not {getattr(problem, name)}.")
    if any(length < 1 for length in problem.lengths):
        raise TraceError(f"Every length must be at least 1, not {min(problem.lengths)}.")
    if problem.heads % problem.kv_heads:
        raise TraceError(f"{problem.heads} heads cannot share {problem.kv_heads} key heads. Choose a divisor.")
    if problem.dtype not in TOLERANCES:
        raise TraceError(f"The dtype must be one of {', '.join(TOLERANCES)}, not {problem.dtype!r}.")


def make_groups(problem: Problem, device: torch.device) -> list[Group]:
    """The same values every time, drawn without touching the caller's random state."""
    generator = torch.Generator(device).manual_seed(0)

    def random(batch: int, heads: int, length: int) -> torch.Tensor:
        # Laid out as a model's projections leave them. From any other layout, flash's backward first makes copies.
        shape = (batch, length, heads, problem.head_dim)
        return torch.randn(shape, generator=generator, device=device, dtype=DTYPES[problem.dtype]).transpose(1, 2)

    sizes = [(count, length, length) for length, count in Counter(problem.lengths).items()]
    return [
        Group(random(batch, problem.heads, q_len), *(random(batch, problem.kv_heads, kv_len) for _ in range(2)))
        for batch, q_len, kv_len in sizes or [(problem.batch, problem.q_len, problem.kv_len)]
    ]


def relative_error(outputs: Sequence[torch.Tensor], groups: Sequence[Group], causal: bool) -> float:
    """Against plain softmax(QKᵀ)V in float32, computed in pieces so that long sequences fit in memory."""
    wrong = total = torch.zeros((), dtype=torch.float64, device=groups[0].q.device)
    for output, (q, k, v) in zip(outputs, groups, strict=True):
        batch, heads, q_len, head_dim = q.shape
        kv_len = k.shape[2]
        rows = min(q_len, max(1, SCORES_AT_ONCE // kv_len))
        at_once = max(1, SCORES_AT_ONCE // (max(rows, head_dim) * max(kv_len, head_dim)))
        for pairs in torch.arange(batch * heads, device=q.device).split(at_once):
            sample, head = pairs // heads, pairs % heads
            keys, values = (t[sample, head // (heads // k.shape[1])].float() for t in (k, v))
            for row in range(0, q_len, rows):
                scores = q[sample, head, row : row + rows].float() @ keys.mT * head_dim**-0.5
                if causal:
                    scores.masked_fill_(torch.ones_like(scores[0], dtype=torch.bool).triu(row + 1), float("-inf"))
                expected = scores.softmax(dim=-1) @ values
                wrong = wrong + (output.detach()[sample, head, row : row + rows].float() - expected).square().sum()
                total = total + expected.square().sum()
    return float((wrong / total).sqrt())
