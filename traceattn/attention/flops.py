"""The arithmetic and the memory traffic of one attention call."""

from collections.abc import Sequence

from msgspec import Struct

from traceattn.attention.shape import Shape
from traceattn.attention.signatures import FLEX_BLOCK, Phase
from traceattn.trace.formats.recording import Recorded
from traceattn.trace.inputs import ELEMENT_BYTES

DECODE_MAX_QUERIES = 4


class Range(Struct, frozen=True):
    low: float
    high: float

    @property
    def exact(self) -> float | None:
        return self.low if self.low == self.high else None

    def __add__(self, other: "Range") -> "Range":
        return Range(self.low + other.low, self.high + other.high)

    def __mul__(self, factor: float) -> "Range":
        return Range(self.low * factor, self.high * factor)


class Flops(Struct, frozen=True):
    kernel: Range  # as in the FlashAttention papers: masked scores are not counted, and backward recomputes them
    model: Range  # as in MFU: the whole square, and backward twice forward


def count_flops(shape: Shape, phase: Phase, *, fused: bool = True, recording: Recorded | None = None) -> Flops | None:
    """None where the sizes are unknown."""
    if not shape.head_dim or not shape.v_head_dim:
        return None
    if shape.is_varlen:
        scores = _varlen_scores(shape, recording)
    elif shape.batch and shape.q_len and shape.kv_len:
        scores = _dense_scores(shape, (shape.batch, shape.q_len, shape.kv_len), fused, recording)
    else:
        scores = None
    if scores is None:
        return None
    visible, square = (count * 2 * shape.heads_in_batch for count in scores)
    if phase == "forward":
        return Flops(visible * (shape.head_dim + shape.v_head_dim), square * (shape.head_dim + shape.v_head_dim))
    return Flops(
        visible * (3 * shape.head_dim + 2 * shape.v_head_dim), square * 2 * (shape.head_dim + shape.v_head_dim)
    )


def visible_scores(shape: Shape, q_len: float, kv_len: float, *, causal: bool) -> float:
    """The area of the band that the mask and the window leave. An area, so that a causal square is exactly half."""
    left, right = shape.window or (-1, -1)
    right = 0 if causal else right
    diagonal = kv_len - q_len if shape.causal_bottom_right or shape.window else 0

    def below(offset: float) -> float:
        """The area where key <= query + offset."""

        def ramp(x: float) -> float:
            return max(x, 0) ** 2 / 2

        return ramp(q_len + offset) - ramp(offset) - ramp(q_len + offset - kv_len) + ramp(offset - kv_len)

    return (q_len * kv_len if right < 0 else below(diagonal + right)) - (0 if left < 0 else below(diagonal - left))


def _over_pairs(shape: Shape, pairs: Sequence[tuple[float, float, float]], *, fused: bool) -> tuple[Range, Range]:
    """Visible and all scores of (count, query length, key length) groups of sequences."""
    # An unfused call computes every score, whatever its mask.
    either = (True, False) if shape.causal is None and fused and not shape.sparse else (bool(shape.causal),)
    visible = [sum(n * visible_scores(shape, q, k, causal=causal) for n, q, k in pairs) for causal in either]
    square = sum(n * q * k for n, q, k in pairs)
    least = min(sum(n * q * min(k, FLEX_BLOCK) / 2 for n, q, k in pairs), *visible) if shape.sparse else min(visible)
    return Range(least, max(visible)), Range(square, square)


def _dense_scores(
    shape: Shape, sizes: tuple[int, int, int], fused: bool, recording: Recorded | None
) -> tuple[Range, Range]:
    visible, square = _over_pairs(shape, [sizes], fused=fused)
    query = (shape.batch, shape.heads, shape.q_len, shape.head_dim)
    densities = [
        call.density
        for call in (recording.flex if recording else ())
        if call.query == query and call.key[-2:-1] == (shape.kv_len,)
    ]
    if shape.sparse and densities:
        visible = Range(square.low * min(densities), square.low * max(densities))
    return visible, square


def _varlen_scores(shape: Shape, recording: Recorded | None) -> tuple[Range, Range] | None:
    wanted = (shape.batch, shape.q_tokens, shape.kv_tokens)
    recorded = [
        [(1.0, float(q), float(k)) for q, k in zip(call.query_lengths, call.key_lengths, strict=False)]
        for call in (recording.varlen if recording else ())
        if (len(call.query_lengths), sum(call.query_lengths), sum(call.key_lengths)) == wanted
    ]
    candidates = recorded or _extreme_lengths(shape)
    if not candidates:
        return None
    counts = [_over_pairs(shape, pairs, fused=True) for pairs in candidates]
    visible, square = (
        Range(min(r.low for r in ranges), max(r.high for r in ranges)) for ranges in zip(*counts, strict=True)
    )
    return visible, square


def _extreme_lengths(shape: Shape) -> list[list[tuple[float, float, float]]]:
    """The lengths that give the least and the most work: all equal, and as many as possible at the maximum."""
    if not (shape.batch and shape.q_tokens and shape.kv_tokens):
        return []
    tokens = shape.q_tokens
    if shape.kv_tokens != tokens:
        return [[(1, tokens, 1)], [(1, tokens, shape.kv_len or shape.kv_tokens)]] if not shape.causal else []
    longest = min(shape.q_len or tokens, tokens)
    mean, (full, rest) = tokens / shape.batch, divmod(tokens, longest)
    return [[(shape.batch, mean, mean)], [(full, longest, longest), (1, rest, rest)]]


def decode_bytes(shape: Shape) -> int | None:
    """The keys and values that a decoding call must read, which is what limits it. None for any other call."""
    if shape.is_varlen or not (shape.q_len and shape.kv_len and shape.q_len <= DECODE_MAX_QUERIES < shape.kv_len):
        return None
    if not (shape.batch and shape.head_dim and shape.v_head_dim and shape.dtype in ELEMENT_BYTES):
        return None
    vectors = shape.batch * (shape.kv_heads or shape.heads_in_batch) * shape.kv_len
    return vectors * (shape.head_dim + shape.v_head_dim) * ELEMENT_BYTES[shape.dtype]
