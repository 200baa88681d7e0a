"""What fixes and other sizes do to the step's blocks of memory, and the peak that results."""

from typing import NamedTuple

import numpy as np

from traceattn.replay.editable import EditableStep
from traceattn.replay.lifetimes import traced_peak_bytes
from traceattn.replay.memory import MODELLED_DOUBT, RESIZING_DOUBT, EditableMemory, Peak, fits
from traceattn.replay.work import StepWork
from traceattn.timeline.grouping import number_alike
from traceattn.timeline.intervals import pick, total_by
from traceattn.timeline.launches import lookup
from traceattn.timeline.steps import OPTIMIZER_STEP
from traceattn.trace.events import Floats, Indexes, Mask

SAME_SIZE_SHARE = 0.02  # the allocator rounds sizes up, and targets may be shifted by a token
# Where lengths vary, the few steps of a trace have not seen the longest batch. Chosen, not measured.
VARYING_LENGTH_DOUBT = 0.5
# What compiling leaves of the fp32 tensors that memory-bound ops allocate: in a model that runs in 16 bits, where it is
# fitted to four language models, and in one that does not, where it is chosen.
COMPILED_WIDENED_SHARE, COMPILED_FP32_SHARE = 0.4, 0.5
_STAYS_FP32 = r"softmax|Softmax|nll_loss|NllLoss|cross_entropy"


class PredictedMemory(NamedTuple):
    peak_bytes: float | None
    fits: bool | None


def predict_memory(step: EditableStep) -> PredictedMemory:
    step = step.with_size(step.size.of_longest_batch)
    work, size = step.work, step.size
    traced_bytes = traced_peak_bytes(step.study)
    if traced_bytes is None:
        return PredictedMemory(None, None)
    peak = _edited_peak(step, traced_bytes) if step.memory_edits or size.changes_shapes else Peak(traced_bytes)
    if peak is None or work.platform.is_cpu:
        return PredictedMemory(peak and peak.size_bytes, None)
    own = work.timeline.device
    capacity_bytes = (size.gpu or own).memory_bytes
    has_run = peak.size_bytes <= traced_bytes and (
        size.gpu is None or (capacity_bytes or 0) >= (own.memory_bytes or np.inf)
    )
    if has_run and size.pass_batch <= 1 and size.length <= 1:
        return PredictedMemory(peak.size_bytes, True)
    in_job = (work.timeline.trace.header.world_size or 1) > 1
    return PredictedMemory(peak.size_bytes, fits(peak, capacity_bytes, in_job=in_job))


def _edited_peak(step: EditableStep, traced_bytes: float) -> Peak | None:
    work, size, passes = step.work, step.size, step.study.passes
    if work.lifetimes is None:
        return None
    memory = EditableMemory(work.lifetimes)
    for edit in step.memory_edits:
        edit(memory)
    if not memory.is_known:
        return None
    fixed_bytes = peak_bytes = memory.peak_bytes()
    if size.changes_shapes:
        peak_bytes = memory.peak_bytes(_growth(step)) + _more_input_bytes(step)
    more_doubt = MODELLED_DOUBT if work.lifetimes.is_modelled else 0
    doubt_bytes = (memory.doubt + more_doubt) * abs(fixed_bytes - traced_bytes) * max(peak_bytes / fixed_bytes, 1)
    doubt_bytes += (RESIZING_DOUBT + more_doubt) * abs(peak_bytes - fixed_bytes)
    if len({batch.length for batch in passes.batches}) > 1:
        doubt_bytes += VARYING_LENGTH_DOUBT * (peak_bytes - work.lifetimes.resident_bytes)
    return Peak(peak_bytes, doubt_bytes)


def _growth(step: EditableStep) -> Floats:
    size, blocks, powers = step.size, step.work.lifetimes, step.work.block_growth
    assert blocks is not None
    growth = size.pass_batch ** powers[:, 0] * size.length ** powers[:, 1]
    if size.merged > 1:
        is_older = np.isinf(blocks.born) | np.isinf(blocks.freed)
        growth[step.study.passes.go_when_merged(blocks.time_ns, size.merged) & ~is_older] = 0
    return growth


def _more_input_bytes(step: EditableStep) -> float:
    """A batch that was on the GPU before the step is none of its blocks."""
    blocks, input_bytes = step.work.lifetimes, step.study.passes.batches[0].input_bytes
    assert blocks is not None
    is_uploaded = step.work.kernels_named("HtoD") & (step.work.elements * 8 >= input_bytes)
    return 0.0 if is_uploaded.any() else input_bytes * (step.size.batch * step.size.length - 1)


def hold_elements(size_bytes: Floats, elements: Floats | float, item_bytes: tuple[int, ...]) -> Mask:
    """Whether each block is a tensor of so many elements, in a dtype of one of these widths."""
    return np.any([np.abs(size_bytes - elements * one) <= SAME_SIZE_SHARE * size_bytes for one in item_bytes], axis=0)


def made_by(work: StepWork, memory: EditableMemory, which: Mask) -> Mask:
    """The blocks that the ops of this work allocate. They may be of another step, so like ops stand for each other."""
    events, work_op = work.timeline.events, work.timeline.work_op[work.window]
    rows = np.append(work_op, work.timeline.top_ops.row_at(memory.blocks.place))
    is_backward = work.timeline.autograd.is_backward(np.append(work.work.place, memory.blocks.place))
    first, like = number_alike(pick(events.name, rows), pick(events.inputs, rows), is_backward.astype(int))
    of_work, of_blocks = like[: len(work)], like[len(work) :]
    is_mostly = 2 * total_by(of_work, which, len(first)) > total_by(of_work, None, len(first))
    return is_mostly[of_blocks] & (rows[len(work) :] >= 0)


def made_in(work: StepWork, memory: EditableMemory, pattern: str) -> Mask:
    """The blocks that are allocated inside an op of such a name."""
    return work.timeline.ops.named(pattern).encloses(memory.blocks.place)


def _attention_kinds(work: StepWork, memory: EditableMemory) -> Indexes:
    """For each block, the kind of the attention call that allocates it, or -1."""
    attention = work.study.attention
    row = work.timeline.places.spans(attention.host_rows).row_at(memory.blocks.place)
    return pick(attention.call_kind, pick(attention.host_call, lookup(attention.host_rows, row)))


def drop_scores(step: EditableStep, which: Mask) -> None:
    """Fused, the attention calls of this work never hold their scores."""
    work, attention = step.work, step.study.attention

    def edit(memory: EditableMemory) -> None:
        kind_of_block = _attention_kinds(work, memory)
        for number in np.unique(pick(attention.call_kind, work.attention_call[which])).tolist():
            shape = attention.kinds[number].shape
            if not (shape.batch and shape.q_len and shape.kv_len):
                memory.is_known = False
                return
            scores = shape.batch * shape.heads_in_batch * shape.q_len * shape.kv_len
            is_scores = hold_elements(memory.blocks.size_bytes, scores, (1, 2, 4))
            if shape.kv_len <= 4 * (shape.head_dim or 0):  # queries and values may then be just as large
                is_scores &= made_in(work, memory, "softmax|dropout|Softmax|Dropout|masked_fill")
            memory.scale((kind_of_block == number) & is_scores, 0)

    step.memory_edits.append(edit)


def drop_optimizer_buffers(step: EditableStep) -> None:
    """A fused update needs no temporary tensors."""

    def edit(memory: EditableMemory) -> None:
        blocks = memory.blocks
        in_update = step.timeline.annotations.named(OPTIMIZER_STEP).encloses(blocks.place)
        memory.scale(in_update & (step.study.passes.at(blocks.time_ns) < 0) & np.isfinite(blocks.freed), 0)

    step.memory_edits.append(edit)


def fuse_away_tensors(step: EditableStep, fusable: Mask) -> None:
    """The compiler keeps the results of matmuls and the residual stream, and computes most other tensors anew."""
    work, is_half = step.work, step.is_half
    is_mixed = 2 * work.ms(is_half & work.in_model & ~work.is_streaming) > work.ms(work.in_model & ~work.is_streaming)
    widened = fusable & ~is_half & ~work.under_op("^aten::(add_?|embedding)$")

    def edit(memory: EditableMemory) -> None:
        memory.scale(
            made_by(work, memory, widened) & ~work.is_gradient,
            COMPILED_WIDENED_SHARE if is_mixed else COMPILED_FP32_SHARE,
        )
        memory.doubt = 1.0  # it may save nothing

    step.memory_edits.append(edit)


def halve_activations(step: EditableStep, products: Mask) -> None:
    """Autocast: what now runs in 16 bits saves its tensors so, and each weight gains a copy in 16 bits."""
    work, made_half = step.work, step.made_half.copy()

    def edit(memory: EditableMemory) -> None:
        blocks = memory.blocks
        halved = made_by(work, memory, made_half)
        if not blocks.is_modelled:  # a norm's result stays in fp32, but what is saved is its cast
            halved |= made_in(work, memory, "^aten::(layer|group|rms)_norm$")
        halved &= ~made_in(work, memory, _STAYS_FP32) & ~work.is_gradient
        memory.scale(halved & ~_is_dropout_mask(work, memory), 0.5)
        in_forward = ~work.timeline.autograd.is_backward(blocks.place) & np.isfinite(blocks.born)
        of_products = made_by(work, memory, products) & work.is_gradient & np.isfinite(blocks.born)
        for block in np.flatnonzero(of_products).tolist() if in_forward.any() else ():
            memory.add(blocks.size_bytes[block] / 2, blocks.born[in_forward].min(), blocks.born[block])

    step.memory_edits.append(edit)


def _is_dropout_mask(work: StepWork, memory: EditableMemory) -> Mask:
    """It has one byte for each element, whatever the dtype."""
    events = work.timeline.events
    row = work.timeline.ops.named("^aten::native_dropout$").row_at(memory.blocks.place)
    elements = np.array([np.prod(events.inputs_of(one).shape(0)) if one >= 0 else 0 for one in row.tolist()])
    return hold_elements(memory.blocks.size_bytes, elements, (1,))
