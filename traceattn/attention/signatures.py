"""Reading a call's shape from the recorded arguments of an op."""

import math
from dataclasses import dataclass
from typing import Literal

from traceattn.attention.shape import AttentionMask, Shape
from traceattn.trace.inputs import Inputs

Phase = Literal["forward", "backward"]
Layout = Literal["BHSD", "BSHD", "paged", "flex"]
FLOAT_DTYPES = ("fp16", "bf16", "fp32", "fp64", "fp8")
FLEX_BLOCK = 128


@dataclass(frozen=True)
class Op:
    """A host op, and the positions of its arguments."""

    name: str  # a regular expression for the whole name
    # BHSD, or BSHD (T,H,D when cu_seqlens is given); paged: only the query tells anything; flex: see `_flex_shape`.
    layout: Layout | None = None
    phase: Phase = "forward"
    qkv: tuple[int, int, int] | None = None  # repeats a position for packed tensors; by default 0-2, or 1-3 backward
    qv: int | None = None  # MLA's second query, which is multiplied with v and added to the scores
    causal: int | None = None  # a flag, or the efficient backend's mask type
    mask: int | None = None
    dropout: int | None = None
    scale: int | None = None
    cu_seqlens: int | None = None
    max_lengths: tuple[int, int] | None = None
    window: int | None = None  # of a pair of integers, or of one list
    arguments: int | None = None  # tells apart the versions of an op
    only_with_flag: bool = False  # likewise: this version has True or False at `causal`
    bottom_right: bool = False
    hides_mask: bool = False  # a window or a mask function can be passed in a form that the profiler does not record


def read_shape(op: Op, inputs: Inputs) -> Shape | None:
    if op.layout is None or op.arguments not in (None, len(inputs.dims)):
        return None
    if op.only_with_flag and inputs.flag(op.causal) is None:
        return None
    if op.layout == "flex":
        return _flex_shape(inputs)
    positions = op.qkv or ((0, 1, 2) if op.phase == "forward" else (1, 2, 3))
    q, k, v = (_unpacked(inputs.shape(position), positions.count(position) > 1) for position in positions)
    if min(len(q), len(k), len(v)) < 2 or 0 in (*q, *k, *v):
        return None
    sizes = _sizes(op, inputs, q, k)
    if sizes is None:
        return None
    mask_type = inputs.number(op.causal)
    strides = tuple(inputs.stride(position) for position in positions)
    return Shape(
        **sizes,
        head_dim=q[-1] + sum(inputs.shape(op.qv)[-1:]),
        v_head_dim=v[-1] if op.layout != "paged" else None,
        dtype=inputs.dtype(positions[0]),
        causal=inputs.flag(op.causal) if mask_type is None else mask_type > 0,
        causal_bottom_right=op.bottom_right or mask_type == 2,
        masked=None if op.mask is None else bool(inputs.shape(op.mask)),
        dropout=inputs.number(op.dropout),
        window=_window(op, inputs),
        sparse=op.hides_mask,
        rank=len(q),
        last_dim_contiguous=all(stride[-1] == 1 for stride in strides) if all(strides) else None,
        strides=strides if all(strides) else None,
        scale=inputs.number(op.scale),
        mask=_mask(op, inputs),
    )


def _mask(op: Op, inputs: Inputs) -> AttentionMask | None:
    if not (dims := inputs.shape(op.mask)):
        return None
    return AttentionMask(dims=dims, strides=inputs.stride(op.mask), dtype=inputs.dtype(op.mask))


def _unpacked(shape: tuple[int, ...], packed: bool) -> tuple[int, ...]:
    return shape[:-3] + shape[-2:] if packed else shape


def _sizes(op: Op, inputs: Inputs, q: tuple[int, ...], k: tuple[int, ...]) -> dict | None:
    if op.layout == "BHSD":
        heads, kv_heads = (q[-3], k[-3]) if min(len(q), len(k)) >= 4 else (None, None)
        batch = math.prod(q[:-2] if heads is None else q[:-3])
        return {"batch": batch, "heads": heads, "kv_heads": kv_heads, "q_len": q[-2], "kv_len": k[-2]}
    if min(len(q), len(k)) < 3:
        return None
    both: dict[str, int | None] = {"heads": q[-2], "kv_heads": k[-2]}
    if op.layout == "paged":
        return {"heads": q[-2], "q_tokens": math.prod(q[:-2])}
    offsets = inputs.shape(op.cu_seqlens)
    if len(q) == 4 and len(k) == 4 and not offsets:
        # A key batch of another size is a paged cache, whose length says nothing about the sequences.
        return both | {"batch": q[0], "q_len": q[1], "kv_len": k[1] if k[0] == q[0] else None}
    if len(q) > 4:
        return None
    lengths = (inputs.number(position) for position in op.max_lengths or (None, None))
    q_len, kv_len = (int(length) if length and length >= 1 else None for length in lengths)
    return both | {
        "batch": offsets[0] - 1 if offsets and offsets[0] > 1 else None,
        "q_len": q_len,
        "kv_len": kv_len,
        "q_tokens": math.prod(q[:-2]),
        "kv_tokens": math.prod(k[:-2]) if len(k) == len(q) else None,
    }


def _window(op: Op, inputs: Inputs) -> tuple[int, int] | None:
    if op.window is None:
        return None
    listed = [*inputs.numbers(op.window)]
    left, right = listed if len(listed) == 2 else (inputs.number(op.window), inputs.number(op.window + 1))
    sides = (-1 if left is None else int(left), -1 if right is None else int(right))
    return sides if sides[0] >= 0 or sides[1] > 0 else None


def _flex_shape(inputs: Inputs) -> Shape | None:
    """Inductor passes each buffer once, so q, k and v cut from one projection appear as that one tensor."""
    slots = [(inputs.shape(position), inputs.dtype(position), position) for position in range(len(inputs.dims))]
    tensors = [
        (shape, dtype, position) for shape, dtype, position in slots if len(shape) == 4 and dtype in FLOAT_DTYPES
    ]
    if not tensors or 0 in tensors[-1][0]:
        return None
    (batch, heads, q_len, head_dim), dtype, _ = tensors[0]
    kv_heads: int | None
    kv_len: int | None
    if [position for _, _, position in tensors[:3]] == [0, 1, 2]:
        (_, kv_heads, kv_len, _), v_head_dim = tensors[1][0], tensors[2][0][3]
    else:
        # Only the output is whole. The block table is as wide as the keys are long.
        (batch, heads, q_len, head_dim), dtype, _ = tensors[-1]
        blocks = next((shape for shape, kind, _ in slots if len(shape) == 4 and kind == "int32"), None)
        square = blocks is not None and blocks[2] == blocks[3] == math.ceil(q_len / FLEX_BLOCK)
        kv_heads, kv_len, v_head_dim = None, q_len if square else None, head_dim
    return Shape(
        batch=batch, heads=heads, kv_heads=kv_heads, q_len=q_len, kv_len=kv_len,
        head_dim=head_dim, v_head_dim=v_head_dim, dtype=dtype, sparse=True, rank=4,
    )  # fmt: skip


def flex_phase(inputs: Inputs) -> Phase | None:
    """Before torch 2.10 a FlexAttention kernel has a generic name, and only its arguments give it away."""
    slots = [(inputs.shape(position), inputs.dtype(position)) for position in range(len(inputs.dims))]
    tables = [position for position, (shape, dtype) in enumerate(slots) if dtype == "int32" and len(shape) in (3, 4)]
    row_statistics = any(len(shape) in (3, 4) and dtype == "fp32" for shape, dtype in slots)
    if len(tables) < 2 or not row_statistics or _flex_shape(inputs) is None:
        return None
    # Backward also takes the transposed block tables, and the gradients before them.
    return "backward" if len(tables) > 4 or tables[0] >= 7 else "forward"
