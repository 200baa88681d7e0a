"""The tensors of an attention call, and the code that makes them."""

from dataclasses import dataclass
from itertools import accumulate

from traceattn.attention.shape import Shape
from traceattn.sharing.repro.calls import MainCall
from traceattn.sharing.repro.case import DTYPES, FLOATS, CannotRebuildError, Tensor, literal
from traceattn.trace.formats.recording import Recorded

MAX_SEQUENCES = 100_000  # in one call; beyond any real batch
_AUTOCAST_DTYPES = ("fp16", "bf16")
_SDPA_MASK = 3  # its position among the arguments


@dataclass(frozen=True)
class Operands:
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    dtype: str  # what the call computes in
    under_autocast: bool = False  # and it cast some of them, which is part of the call's time


def read_operands(call: MainCall, *, heads_first: bool) -> Operands:
    shape = call.kind.shape
    dtype = next((name for name in FLOATS if name == shape.dtype), None)
    if dtype is None:
        raise CannotRebuildError("its dtype is not recorded, or is none that the script can fill")
    mask = Tensor.checked(shape.mask.dims, shape.mask.strides, shape.mask.dtype) if shape.mask else None
    if call.sdpa_inputs is None or shape.is_varlen or not heads_first:
        q, k, v = _from_shape(shape, heads_first and not shape.is_varlen, has_own_layout=_has_own_layout(call))
        return Operands(q, k, v, mask, dtype)
    as_called, after_autocast = call.sdpa_inputs
    q, k, v = (Tensor.at(as_called, position) for position in range(3))
    if min(len(q.dims), len(k.dims), len(v.dims)) < 2 or {q.dtype, k.dtype, v.dtype} - set(FLOATS):
        raise CannotRebuildError("its recorded arguments are damaged")
    was_cast = {q.dtype, k.dtype, v.dtype} != {dtype} or as_called.dtype(_SDPA_MASK) != after_autocast.dtype(_SDPA_MASK)
    return Operands(q, k, v, mask, dtype, under_autocast=was_cast and dtype in _AUTOCAST_DTYPES)


def _has_own_layout(call: MainCall) -> bool:
    """Whether the recorded strides are in the order of the function that the script calls."""
    return not call.kind.backend.startswith("sdpa-") or call.kind.shape.is_varlen


def _from_shape(shape: Shape, heads_first: bool, *, has_own_layout: bool) -> list[Tensor]:
    # Inductor's arguments do not always show the keys.
    kv_heads = shape.heads if shape.kv_heads is None else shape.kv_heads
    sizes = (
        (shape.heads, shape.q_len, shape.q_tokens, shape.head_dim),
        (kv_heads, shape.kv_len, shape.kv_tokens, shape.head_dim),
        (kv_heads, shape.kv_len, shape.kv_tokens, shape.v_head_dim),
    )
    all_strides = shape.strides if shape.strides and has_own_layout else ((), (), ())
    tensors = []
    for (heads, length, tokens, head_dim), strides in zip(sizes, all_strides, strict=True):
        dims: tuple[int | None, ...] = (shape.batch, length, heads, head_dim)
        if shape.is_varlen:
            dims = (tokens, heads, head_dim)
        elif heads_first:
            dims = (shape.batch, length, head_dim) if heads is None else (shape.batch, heads, length, head_dim)
        is_packed = len(strides) == len(dims) + 1  # one tensor, with a dimension for q, k and v
        tensors.append(Tensor.checked(dims, strides[:-3] + strides[-2:] if is_packed else strides, shape.dtype))
    return tensors


def qkv_code(operands: Operands) -> tuple[list[str], list[str]]:
    """The lines, and what they assume."""
    tensors = {"q": operands.q, "k": operands.k, "v": operands.v}
    if (offsets := _offsets_in_one_projection(*tensors.values())) is None:
        unknowns = [] if operands.q.strides else ["the strides of q, k and v: here they are contiguous"]
        return [f"{name} = {tensor.code()}" for name, tensor in tensors.items()], unknowns
    whole = Tensor((offsets[-1] + operands.v.span,), None, operands.q.dtype)
    views = [
        f"{name} = qkv.as_strided({literal(tensor.dims)}, {literal(tensor.strides)}, {literal(offset)})"
        for (name, tensor), offset in zip(tensors.items(), offsets, strict=True)
    ]
    return [f"qkv = {whole.code()}  # The strides are those of three parts of one projection.", *views], []


def _offsets_in_one_projection(q: Tensor, k: Tensor, v: Tensor) -> list[int] | None:
    """A trace has no addresses, but where each token's q, k and v just fill its stride, they lie side by side."""
    if q.strides is None or q.strides[-1] != 1 or not q.strides == k.strides == v.strides:
        return None
    head_dim = q.dims[-1]
    if head_dim not in q.strides[:-1] or not q.dtype == k.dtype == v.dtype:
        return None
    heads_axis = q.strides.index(head_dim)
    widths = [tensor.dims[heads_axis] * head_dim for tensor in (q, k, v)]
    offsets = [0, *accumulate(widths[:2])]
    fits = max(q.span, offsets[1] + k.span) <= offsets[2] + v.span
    return offsets if sum(widths) in q.strides and fits else None


def mask_code(mask: Tensor | None, kind: str | None) -> tuple[list[str], list[str]]:
    """The lines, and what they assume. `kind` is the recorder's word for what the mask hides."""
    if mask is None:
        return [], []
    if mask.dtype not in ("bool", *FLOATS):
        raise CannotRebuildError("its mask has a dtype that SDPA does not take")
    is_bool = mask.dtype == "bool"
    # An expanded tensor cannot be written to, so its memory is filled first.
    strides = mask.strides or (1,) * len(mask.dims)
    stored = Tensor(
        tuple(size if stride else 1 for size, stride in zip(mask.dims, strides, strict=True)), mask.strides, mask.dtype
    )
    lines = [f"mask = {stored.code()}.fill_({'True' if is_bool else '0'})"]
    unknowns = []
    if kind == "causal" and len(mask.dims) >= 2:
        future = f"torch.ones({literal(stored.dims[-2:])}, dtype=torch.bool, device=DEVICE).triu(1)"
        lines.append(f"mask.masked_fill_({future}, {'False' if is_bool else '-torch.inf'})  # causal, as recorded")
    else:
        what = "which keys the padding mask hides" if kind == "padding" else "the contents of the mask"
        unknowns = [f"{what}: here it hides nothing"]
    if stored.dims != mask.dims:
        lines.append(f"mask = mask.expand({literal(mask.dims)})")
    return lines, unknowns


def sequence_offsets(shape: Shape, recording: Recorded | None) -> tuple[list[str], list[str]]:
    """The lines that make `q_lengths`, `q_offsets` and the same for k, and what they assume."""
    if not shape.batch or not shape.q_tokens or not shape.kv_tokens or shape.batch > MAX_SEQUENCES:
        raise CannotRebuildError("the trace does not hold its lengths")
    wanted = (shape.batch, shape.batch, shape.q_tokens, shape.kv_tokens)
    recorded = [
        (call.query_lengths, call.key_lengths)
        for call in (recording.varlen if recording else ())
        if (len(call.query_lengths), len(call.key_lengths), sum(call.query_lengths), sum(call.key_lengths)) == wanted
        and min(*call.query_lengths, *call.key_lengths) >= 0
    ]
    guessed = (_spread(shape.q_tokens, shape.batch, shape.q_len), _spread(shape.kv_tokens, shape.batch, shape.kv_len))
    lines = []
    for name, lengths in zip("qk", recorded[0] if recorded else guessed, strict=True):
        offsets = f"torch.tensor((0, *{name}_lengths), device=DEVICE).cumsum(0, dtype={DTYPES['int32']})"
        lines += [f"{name}_lengths = {literal(lengths)}", f"{name}_offsets = {offsets}"]
    return lines, [] if recorded else ["the lengths of the sequences: here all but the longest are equal"]


def _spread(tokens: int, sequences: int, longest: int | None) -> tuple[int, ...]:
    first = (longest,) if longest and sequences > 1 and tokens / sequences <= longest <= tokens else ()
    others = sequences - len(first)
    each, left_over = divmod(tokens - sum(first), others)
    return first + (each + 1,) * left_over + (each,) * (others - left_over)
