"""Attention that is written out as matmuls and a softmax."""

import ast

import msgspec
import numpy as np

from traceattn.attention.finder import CallKind
from traceattn.attention.shape import Shape
from traceattn.causes.cause import Absent, Cause, Words
from traceattn.causes.frameworks import recorded_calls
from traceattn.causes.patches import Change, Patch, UnpatchableError
from traceattn.causes.pricing.attention import (
    AttentionMatch,
    backend_rows,
    calls_where,
    default_backend,
    fuse,
    longest_kind,
    shape_now,
)
from traceattn.causes.source_files import CallNode
from traceattn.causes.sources import Sources
from traceattn.cost.kinds import OpKind
from traceattn.replay.editable import EditableStep
from traceattn.replay.study import Study
from traceattn.replay.work import StepWork
from traceattn.timeline.categories import Category
from traceattn.trace.events import Mask
from traceattn.trace.formats.recording import ScriptCall

_SLICING = r"(Select|Slice|Unbind|Split|Stack|Cat)Backward|^aten::(stack|cat)$"
HAND_WRITTEN = "hand-written"


class Sdpa(Cause[AttentionMatch]):
    """Attention is written by hand, so it keeps every score in memory. One call of `scaled_dot_product_attention`
    computes the same in a fused kernel. `nn.MultiheadAttention` runs by hand as long as it returns its weights, and
    transformers and timm have a switch."""

    name, code = "sdpa", "unfused-attention"
    lines = ('F.scaled_dot_product_attention(q, k, v, ...)  # in transformers: attn_implementation="sdpa"',)
    is_noted = True
    after = ("no-recompute", "bf16")

    def detect(self, step: EditableStep) -> list[AttentionMatch] | Absent:
        which = calls_where(step, lambda kind: kind.backend == HAND_WRITTEN)
        if not which.any():
            return Absent("no attention is written by hand")
        return [AttentionMatch(work=step.work, which=which, kind=longest_kind(step.work, which))]

    def price(self, match: AttentionMatch, step: EditableStep) -> None:
        def rewrite(kind: CallKind) -> tuple[Shape, str]:
            shape = shape_now(step, kind)
            if _builds_triangle(step.work, shape):
                shape = msgspec.structs.replace(shape, causal=True, masked=False)
            return shape, default_backend(step.work, shape)

        fuse(step, match.which, rewrite)
        _join_calls_by_head(step, match.which)
        _remove_work_on_scores(step, match)

    def describe(self, match: AttentionMatch, study: Study) -> Words:
        if _is_multihead_attention(match, study):
            title = "Stop nn.MultiheadAttention returning its weights"
            line = "self.attention(q, k, v, need_weights=False)"
            remedy = "nn.MultiheadAttention calls a fused kernel only if you pass need_weights=False."
        else:
            title = "Replace hand-written attention with SDPA"
            line = _line(match, study)
            remedy = "Call F.scaled_dot_product_attention (in nn.MultiheadAttention, pass need_weights=False)."
        return Words(
            title=f"{title}{match.place}",
            evidence=f"Attention is unfused (hand-written){match.place}: {match.time_text}. {remedy}",
            lines=(line,),
            table="attention",
            where=backend_rows(match),
        )

    def patch_plain(self, match: AttentionMatch, sources: Sources) -> Patch:
        changes: list[Change] = []
        for call in sources.own("multihead-attention"):
            if call.values.get("need_weights"):
                changes += _without_weights(sources, sources.node_of(call))
        for model in sources.noted("model"):
            if model.values.get("attn_implementation") == "eager":
                changes += _switch_transformers(sources, model)
            elif model.values.get("timm_unfused"):
                # Without `experimental`, timm's own switch leaves some of its models as they are.
                line = "timm.layers.set_fused_attn(True, experimental=True)"
                changes += sources.insert(sources.statement_of(model.stack[0]), line, before=True)
        if not changes:
            raise UnpatchableError(
                f"call F.scaled_dot_product_attention in place of the matmuls and softmax{match.place}"
            )
        return Patch(changes)


def _builds_triangle(work: StepWork, shape: Shape) -> bool:
    """Whether the step makes a causal mask for such scores, which is_causal=True then stands for."""

    def is_triangle(kind: OpKind) -> bool:
        is_square = kind.inputs.shape(0)[-2:] == (shape.q_len, shape.kv_len)
        return is_square and kind.name.rstrip("_") in ("aten::tril", "aten::triu")

    return bool(work.ops_where(is_triangle).any())


def _join_calls_by_head(step: EditableStep, which: Mask) -> None:
    """A loop over the heads becomes one call, and the slicing that fed it goes, with the gradients of those slices.

    matmul | head 0 | head 1 | ... | matmul       calls that no other matmul stands between are one loop
    """
    work = step.work
    stretch = np.cumsum(~which & ~work.is_streaming & (work.category != Category.OTHER))
    stretches, _ = np.unique([stretch[which], work.attention_call[which]], axis=1)
    numbers, calls = np.unique(stretches, return_counts=True)
    in_loop = np.isin(stretch, numbers[calls > 1])
    slicing = in_loop & ~which & work.is_streaming & work.under_op(_SLICING)
    step.remove(slicing)
    step.scale_host(slicing, 0)
    for number, heads in zip(numbers[calls > 1].tolist(), calls[calls > 1].tolist(), strict=True):
        step.scale_host(which & (stretch == number), 1 / heads)


def _remove_work_on_scores(step: EditableStep, match: AttentionMatch) -> None:
    """The mean over the heads that nn.MultiheadAttention returns. There are no scores left to read."""
    work, shape = step.work, match.kind.shape
    if shape.batch and shape.q_len and shape.kv_len:
        scores = shape.batch * shape.heads_in_batch * shape.q_len * shape.kv_len
        on_scores = work.ops_where(lambda kind: kind.inputs.shape(0)[-2:] == (shape.q_len, shape.kv_len))
        averages = work.ops_where(lambda kind: kind.name == "aten::mean" and len(kind.inputs.shape(0)) == 4)
        step.remove(on_scores & averages & (work.elements == scores) & ~match.which)


def _without_weights(sources: Sources, call: CallNode) -> list[Change]:
    """Only where the weights are plainly not used: `mha(...)[0]`, or a second name that nothing reads."""
    parent, is_unused = call.parent, False
    if isinstance(parent, ast.Subscript):
        is_unused = isinstance(parent.slice, ast.Constant) and parent.slice.value == 0
    elif isinstance(parent, ast.Assign) and isinstance(pair := parent.targets[0], ast.Tuple):
        names = (node for node in ast.walk(call.statement.function) if isinstance(node, ast.Name))
        read = {name.id for name in names if isinstance(name.ctx, ast.Load)}
        is_unused = isinstance(weights := pair.elts[-1], ast.Name) and weights.id not in read
    if not is_unused:
        raise UnpatchableError(f"the weights may be used at {call.statement.source}; if not, pass need_weights=False")
    return sources.set_arguments(
        call, ("query", "key", "value", "key_padding_mask", "need_weights"), need_weights="False"
    )


def _switch_transformers(sources: Sources, model: ScriptCall) -> list[Change]:
    if not model.values.get("supports_sdpa"):
        raise UnpatchableError(f"{model.name} has no SDPA in this version of transformers")
    if given := [call for file in sources.files() for call in file.calls() if call.argument("attn_implementation")]:
        return [change for call in given for change in sources.set_arguments(call, attn_implementation='"sdpa"')]
    statement, name = sources.assignment_of(model)
    return sources.insert(statement, f'{name}.set_attn_implementation("sdpa")')


def _is_multihead_attention(match: AttentionMatch, study: Study) -> bool:
    modules = study.modules
    types = np.unique(modules.work.type[match.work.window][match.which]).tolist()
    is_its_module = any(modules.types[at] == "MultiheadAttention" for at in types if at >= 0)
    return is_its_module or bool(len(study.timeline.frames.named("multi_head_attention_forward")))


def _line(match: AttentionMatch, study: Study) -> str:
    """In the terms of whoever wrote the attention."""
    library = match.location.library_source or ""
    models = [call.values for call in recorded_calls(study.timeline, "model")]
    is_set_to_eager = any(values.get("attn_implementation") == "eager" for values in models)
    lacks_sdpa = any(values.get("supports_sdpa") is False for values in models)
    if (library.startswith("transformers/") or is_set_to_eager) and not lacks_sdpa:
        return 'from_pretrained(..., attn_implementation="sdpa")  # if this model has it'
    if library.startswith("timm/"):
        return "timm.layers.set_fused_attn(True, experimental=True)  # before the model is made"
    return Sdpa.lines[0] if not match.location.source else "F.scaled_dot_product_attention(q, k, v, ...)"
