"""A mask that hides most of the scores, which are computed all the same."""

import ast
import math
import statistics
from dataclasses import dataclass
from functools import partial

import msgspec
import numpy as np

from traceattn.attention.dispatch import MATH, recorded_calls
from traceattn.attention.finder import CallKind
from traceattn.attention.obstacles import CUDNN, FUSED_BACKENDS
from traceattn.causes.cause import Absent, Cause, Words
from traceattn.causes.patches import Change, Patch, UnpatchableError
from traceattn.causes.pricing.attention import (
    SDPA_PARAMETERS,
    AttentionMatch,
    backend_rows,
    calls_where,
    longest_kind,
    per_work,
    shape_now,
)
from traceattn.causes.pricing.memory import drop_scores
from traceattn.causes.source_files import CallNode
from traceattn.causes.sources import Sources
from traceattn.cost.times import attention_ns
from traceattn.quantities import ms, percent
from traceattn.replay.constants import Spread
from traceattn.replay.editable import EditableStep
from traceattn.replay.study import Study
from traceattn.trace.formats.recording import MASK_BLOCK, MaskPattern

# Against cuDNN on the same blocks. Each row of blocks also costs as much as three more, to start and to apply the mask
# at its edges. From a causal model, a causal loop and a sliding window on an H200.
FLEX_SLOWDOWN, BLOCKS_PER_ROW = 1.25, 3
FLEX_SPREAD = Spread(1, 0.8, 1.5)
FLEX_HOST_SHARE = Spread(2, 1, 5)  # a compiled call checks its guards; chosen
MOST_DENSITY = 0.7  # chosen: with more, the blocks that are skipped hardly pay for a slower kernel
UNSEEN_DENSITY = Spread(0.25, 0, 1)  # where the recorder did not read the mask
LEAST_LENGTH = 4 * MASK_BLOCK
LONG = 16 * MASK_BLOCK  # from here on, even an unread mask is worth advice

_WINDOW_HELPERS = (
    "from torch.nn.attention.flex_attention import create_block_mask, flex_attention",
    "compiled_flex_attention = torch.compile(flex_attention)",
    """@functools.cache
def window_block_mask(left, right, length, device):
    def is_visible(batch, head, q, k):
        return (q - k <= left) & (k - q <= right)
    return create_block_mask(is_visible, None, None, length, length, device)""",
    """def window_attention(q, k, v, left, right, **options):
    block_mask = window_block_mask(left, right, q.size(-2), q.device)
    return compiled_flex_attention(q.to(v.dtype), k.to(v.dtype), v, block_mask=block_mask, **options)""",
)


@dataclass(frozen=True, kw_only=True)
class SparseMask(AttentionMatch):
    pattern: MaskPattern | None  # the sparsest that the recorder saw in the longest calls


class Flex(Cause[SparseMask]):
    """Given a mask as a tensor, SDPA computes every score and then hides some. FlexAttention skips each block of 128
    by 128 that is wholly hidden. The recorder reads the mask, counts those blocks, and recognises sliding windows,
    packed documents and prefixes. For any other trace the range runs from no gain to the best case. FlexAttention has
    no dropout. `try` patches a window, but only if you name the fix, since the mask was read in one step."""

    name, code, cost = "flex", "sparse-mask", "compiling at the start"
    lines = ("torch.compile(flex_attention)(q, k, v, block_mask=create_block_mask(mask_mod, None, None, S, S))",)
    is_noted = True
    after, excludes = ("bf16", "contiguous-mask"), ("is-causal", "contiguous-mask", "cudnn", "flash")

    def detect(self, step: EditableStep) -> list[SparseMask] | Absent:
        which = calls_where(step, lambda kind: _may_be_sparse(step, kind))
        if not which.any():
            return Absent("no long SDPA call without dropout has a mask that may hide most blocks")
        kind = longest_kind(step.work, which)
        pattern = min(_patterns(step, kind), key=lambda one: one.density, default=None)
        mask = shape_now(step, kind).mask
        is_likely = bool(pattern or (mask and mask.kind == "neither" and (kind.shape.q_len or 0) >= LONG))
        return [SparseMask(work=step.work, which=which, kind=kind, pattern=pattern, is_only_a_note=not is_likely)]

    def why_unpriced(self, step: EditableStep) -> str | None:
        return None if step.work.peak else "it is predicted only for a GPU whose peaks are known"

    def price(self, match: SparseMask, step: EditableStep) -> None:
        work, which = step.work, match.which
        main = which & np.isin(np.arange(work.window.start, work.window.stop), work.study.attention.call_main)
        before_ns = work.attention_totals(step.device_ns[0])[main]
        step.remove(which)
        for row, spread in enumerate(FLEX_SPREAD):
            new_ns = per_work(work, main, partial(_flex_ns, step, row=row))[main] * spread
            # Nobody would keep the change for a mask that turns out to be dense.
            step.device_ns[row, main] = new_ns if match.pattern else np.fmin(new_ns, before_ns)
        step.device_ns[:, main] = np.where(np.isnan(step.device_ns[:, main]), before_ns, step.device_ns[:, main])
        unfused = which & calls_where(step, lambda kind: not kind.fused)
        step.scale_host(main & ~unfused, FLEX_HOST_SHARE)
        if unfused.any():
            drop_scores(step, unfused)
        step.made_fused |= which

    def describe(self, match: SparseMask, study: Study) -> Words:
        pattern, length = match.pattern, match.kind.shape.q_len
        where = f" at {match.location.source}" if match.location.source else ""
        evidence = f"{match.kind.backend} is given a mask as a tensor{match.place}, so it computes every score "
        evidence += f"({ms(match.time_ms)}). "
        if pattern is None:
            title = f"If the mask{where} hides most blocks, use FlexAttention"
            evidence += (
                "FlexAttention skips the blocks that a mask hides, as a window or packed documents do. This trace does "
                "not say how many those are, so the best case is that of a narrow window. A new recording counts them."
            )
        else:
            what = _pattern_text(pattern)
            title = f"Use FlexAttention for the {what}{where}"
            evidence += (
                f"In the step that the recorder read, the {what} hid {percent(1 - pattern.density)} of the blocks of "
                f"{length:,} tokens wholly, and FlexAttention skips those."
            )
            if pattern.name == "documents":
                evidence += " So does torch.nn.attention.varlen.varlen_attn, given the documents' offsets."
        return Words(
            title=title,
            evidence=evidence,
            lines=block_mask_lines(pattern) if pattern else self.lines,
            table="attention",
            where=backend_rows(match),
        )

    def patch_plain(self, match: SparseMask, sources: Sources) -> Patch:
        if not sources.on_gpu:
            raise UnpatchableError("FlexAttention has no backward pass on a CPU")
        changes: list[Change] = []
        for call in sources.own("sdpa"):
            if window := call.values.get("window"):
                node = sources.node_of(call)
                for code in _WINDOW_HELPERS:
                    changes += sources.insert(node.file.last_import(), code)
                changes += sources.replace(node, _window_call(node, str(window)))
        if not changes:
            raise UnpatchableError(f"no line of the script passes a fixed window, so change the call{match.place}")
        return Patch(changes, "the mask was read in one step, and later ones may have padding or another window")


def _patterns(step: EditableStep, kind: CallKind) -> list[MaskPattern]:
    calls = recorded_calls(kind.shape, step.timeline.trace.header.recording)
    return [call.pattern for call in calls if call.pattern and 0 <= call.pattern.density <= 1]


def _may_be_sparse(step: EditableStep, kind: CallKind) -> bool:
    shape = shape_now(step, kind)
    mask, is_long = shape.mask, min(shape.q_len or 0, shape.kv_len or 0) >= LEAST_LENGTH
    if kind.backend not in (*FUSED_BACKENDS, MATH) or not shape.masked or shape.dropout or not is_long:
        return False
    if mask and mask.kind == "causal":
        return False
    if patterns := _patterns(step, kind):
        return statistics.fmean(one.density for one in patterns) <= MOST_DENSITY
    return mask is None or not (mask.is_same_for_all_queries or mask.is_bias_per_head or mask.kind == "padding")


def _flex_ns(step: EditableStep, kind: CallKind, row: int) -> float | None:
    """One call in the likeliest, the best or the worst case. Layers of one shape may have different masks."""
    shape, work = shape_now(step, kind), step.work
    densities = [one.density for one in _patterns(step, kind)]
    seen = Spread(statistics.fmean(densities), min(densities), max(densities)) if densities else UNSEEN_DENSITY
    blocks = math.ceil((shape.kv_len or 0) / MASK_BLOCK)
    dense = msgspec.structs.replace(shape, masked=False, mask=None, causal=False)
    dense_ns = attention_ns(dense, kind.phase, CUDNN, work.peak, work.platform)
    return dense_ns and dense_ns * FLEX_SLOWDOWN * (max(seen[row] * blocks, 1) + BLOCKS_PER_ROW) / blocks


def _pattern_text(pattern: MaskPattern) -> str:
    if pattern.name == "window":
        return f"window of {(pattern.left or 0) + (pattern.right or 0) + 1:,} keys"
    return {"documents": "mask of packed documents", "prefix": "mask with a prefix"}.get(pattern.name, "sparse mask")


def block_mask_lines(pattern: MaskPattern) -> tuple[str, ...]:
    batch, condition = "None", "mask[q, k]"
    if pattern.name == "prefix":
        batch, condition = "B", "(k <= q) | (k < prefix_length[b])"
    elif pattern.name == "window":
        condition = f"(q - k <= {pattern.left}) & (k - q <= {pattern.right})"
    elif pattern.name == "documents":
        batch, condition = "B", "(document[b, q] == document[b, k])" + (" & (k <= q)" if pattern.right == 0 else "")
    return (
        f"block_mask = create_block_mask(lambda b, h, q, k: {condition}, {batch}, None, S, S)  # once for each mask",
        "torch.compile(flex_attention)(q, k, v, block_mask=block_mask)",
    )


def _window_call(call: CallNode, window: str) -> str:
    tensors = [call.argument(name, at) for at, name in enumerate(SDPA_PARAMETERS[:3])]
    is_plain = not any(isinstance(one, ast.Starred) for one in call.node.args)
    is_plain &= all(one.arg for one in call.node.keywords)
    if call.name != "scaled_dot_product_attention" or None in tensors or not is_plain:
        raise UnpatchableError(f"the arguments at {call.statement.source} are not spelled out, so change it by hand")
    options = [call.file.code(one) for one in call.node.keywords if one.arg in ("scale", "enable_gqa")]
    arguments = [*(call.file.code(one) for one in tensors if one), *window.split(","), *options]
    return f"window_attention({', '.join(arguments)})"
