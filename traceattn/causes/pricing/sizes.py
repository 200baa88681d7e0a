"""The time of each piece of work at another batch or length, or on another GPU."""

import math
from dataclasses import replace

import msgspec
import numpy as np

from traceattn.attention.finder import CallKind
from traceattn.attention.flops import count_flops
from traceattn.attention.obstacles import CUDNN, FUSED_BACKENDS, obstacles_to
from traceattn.attention.shape import Shape
from traceattn.causes.pricing.attention import preferred_backend, shape_now
from traceattn.cost.families import PRODUCTS
from traceattn.cost.growth import Growth, has_own_length
from traceattn.cost.kernels import dtype_in_name, ran_on_tf32, traits_of
from traceattn.cost.kinds import HALF_DTYPES, OpKind
from traceattn.cost.passes import RECURRENT
from traceattn.cost.times import FusedAttention, Gpu, Op, Precision, as_measured, cost
from traceattn.replay.constants import Spread
from traceattn.replay.editable import EditableStep
from traceattn.replay.plan import HostPart
from traceattn.replay.work import StepWork
from traceattn.timeline.categories import Category
from traceattn.timeline.grouping import number_alike
from traceattn.timeline.intervals import pick, total_by
from traceattn.trace.events import Floats, Mask
from traceattn.trace.inputs import ELEMENT_BYTES

# How far all new times may be off together. benchmarks/README.md has the measurements.
DOUBT_PER_DOUBLING = 0.04  # of an op's time at another size
SAME_CHIP_DOUBT = 0.05  # on a GPU that differs only in its memory, as H100 and H200 do
OTHER_CHIP_DOUBT = 0.35  # on any other, of matmuls and memory-bound ops, which were checked only op by op
OTHER_KERNEL_DOUBT = 0.8  # there, of attention, convolutions and ops whose FLOPs and bytes are unknown
OTHER_MAKER_DOUBT = 1.2  # between NVIDIA and AMD, of all ops
# An op without a model is taken for one that reaches this share of its category's limit.
UNMODELLED_SHARE_OF_LIMIT = 0.8
MERGED_HOST_SHARE = Spread(1, 0.88, 1.12)  # the passes that stay are traced in few steps, and differ by about so much
_ARITHMETIC = (Category.ATTENTION, Category.MATMUL, Category.CONVOLUTION)


def resize_work(step: EditableStep) -> None:
    """Comes after all fixes, so that it acts on the ops that they leave."""
    work, size = step.work, step.size
    old = Gpu(work.peak, work.platform)
    new = old.replaced_by(size.gpu) if size.gpu else old
    resized = _ratios(step, old, old) if size.changes_shapes else np.ones(len(work))
    ratio = _ratios(step, old, new) if size.gpu else resized
    doubt = DOUBT_PER_DOUBLING * np.abs(np.log2(resized))
    if size.gpu:
        doubt = np.hypot(doubt, _gpu_doubt(work, old, new))
    step.device_ns *= ratio * np.array([np.ones(len(work)), 1 / (1 + doubt), 1 + doubt])
    step.scale_host(work.under_op(RECURRENT), size.length)  # such a layer launches kernels for each position
    if size.merged != 1:
        _merge_passes(step)
        if work.platform.is_cpu:  # there the time between the ops is not tied to any of them
            between_ops = step.edit.remaining("wait_host") * float(step.host_share[0].mean())
            step.edit = replace(step.edit, parts={**step.edit.parts, "wait_host": between_ops})
    if size.batch != 1:
        loading = step.edit.remaining_host(HostPart.DATA) * size.batch
        step.edit = replace(step.edit, host={**step.edit.host, HostPart.DATA: loading})


def _gpu_doubt(work: StepWork, old: Gpu, new: Gpu) -> Floats:
    if old.is_same_chip(new):
        doubt = np.full(len(work), SAME_CHIP_DOUBT)
    elif old.peak and new.peak and old.peak.is_amd != new.peak.is_amd:
        doubt = np.full(len(work), OTHER_MAKER_DOUBT)
    else:
        has_own_kernels = np.isin(work.category, (Category.ATTENTION, Category.CONVOLUTION))
        doubt = np.where(has_own_kernels | np.isnan(work.of_ops(_moved_bytes)), OTHER_KERNEL_DOUBT, OTHER_CHIP_DOUBT)
    return np.where(_leaves_device(work), 0, doubt)


def _moved_bytes(kind: OpKind) -> float | None:
    return kind.bytes


def _leaves_device(work: StepWork) -> Mask:
    return (work.category == Category.COMMUNICATION) | work.kernels_named("HtoD|DtoH|PtoP")


def _ratios(step: EditableStep, old: Gpu, new: Gpu) -> Floats:
    """cost(new) / cost(old) for each piece of work. Like calls are worked out once, from their mean time."""
    work, size, attention = step.work, step.size, step.study.attention
    growth = work.growth if size.changes_shapes else np.zeros((len(work), 2), int)
    is_fused = attention.work_where(lambda kind: kind.fused)[work.window] | step.made_fused
    attention_kind = np.where(is_fused, pick(attention.call_kind, work.attention_call), -1)
    op_kind = np.where(is_fused, -1, pick(step.study.roofline.call_kind, work.call))
    kernel = np.where(is_fused | (op_kind >= 0), -1, work.timeline.events.name[work.work.row])
    is_recurrent = work.under_op(RECURRENT)
    shapes = np.where(kernel >= 0, work.timeline.events.inputs[work.work.row], -1)  # on the CPU, the work is ops
    flags = step.made_half * 1 + step.made_tf32 * 2 + is_recurrent * 4
    # A call's kernels are priced together, by the one that grows most.
    call = np.where(op_kind >= 0, work.call, work.call.max(initial=0) + 1 + np.arange(len(work)))
    first_of_call, call = np.unique(call, return_index=True, return_inverse=True)[1:]
    call_growth = np.zeros((len(first_of_call), 2), int)
    np.maximum.at(call_growth, call, growth)
    keys = (attention_kind, op_kind, kernel, shapes, flags)
    first, group = number_alike(*(key[first_of_call] for key in keys), *call_growth.T)
    calls = np.maximum(total_by(group, total_by(call, step.remains, len(group)) > 0, len(first)), 1)
    mean_ns = total_by(group[call], step.device_ns[0], len(first)) / calls
    kernels = total_by(group[call], step.remains, len(first)) / calls

    ratios = np.ones(len(first))
    for number in np.flatnonzero(mean_ns > 0).tolist():
        at, grown = int(first_of_call[first[number]]), Growth(*call_growth[first[number]].tolist())
        if is_fused[at]:
            ratios[number] = _attention_ratio(step, attention.kinds[attention_kind[at]], at, old, new)
            continue
        factor = grown.factor(size.pass_batch, 1 if is_recurrent[at] else size.length)
        op, fixed_bytes = _op_of(step, at, mean_ns[number], old)
        op = as_measured(op, mean_ns[number], kernels[number], old)
        after = replace(
            op,
            moved_bytes=fixed_bytes + (op.moved_bytes - fixed_bytes) * factor,
            flops=op.flops * factor,
            cycles=op.cycles * factor,
        )
        before_ns, after_ns = cost(op, old), cost(after, new)
        ratios[number] = after_ns / before_ns if before_ns and after_ns else factor
    ratio = ratios[group[call]] * np.where(is_recurrent, size.length, 1)
    # The links are taken to stay as they are, and so are the collectives, which mostly carry gradients.
    copied = size.pass_batch ** growth[:, 0] * size.length ** growth[:, 1]
    return np.where(work.category == Category.COMMUNICATION, 1, np.where(_leaves_device(work), copied, ratio))


def _op_of(step: EditableStep, at: int, measured_ns: float, gpu: Gpu) -> tuple[Op, float]:
    """The op as the fixes have left it, and those of its bytes that are a weight's."""
    work, kind = step.work, step.work.kind_of(at)
    precision = _precision(step, at, kind)
    if kind is None or kind.bytes is None:
        if work.own_category[at] in _ARITHMETIC:
            flops = measured_ns * UNMODELLED_SHARE_OF_LIMIT * (gpu.flops_per_ns(precision) or 0)
            return Op(flops=flops, precision=precision), 0
        return Op(measured_ns * UNMODELLED_SHARE_OF_LIMIT * (gpu.bytes_per_ns or 0)), 0
    narrowing = 0.5 if step.made_half[at] else 1
    if kind.family not in PRODUCTS:
        return Op(kind.bytes * narrowing), 0
    weight_bytes = _weight_elements(work, kind) * ELEMENT_BYTES.get(kind.dtype or "", 0)
    return Op(kind.bytes * narrowing, kind.flops or 0, precision), min(weight_bytes, kind.bytes) * narrowing


def _precision(step: EditableStep, at: int, kind: OpKind | None) -> Precision:
    work = step.work
    dtype = kind.dtype if kind else None
    if step.made_half[at] or dtype in HALF_DTYPES:
        return "half"
    if dtype in ("fp8", "fp4", "int8"):
        return "fp8"
    kernel = work.timeline.events.name_of(work.work.row[at])
    if dtype not in ("fp32", "fp64") and dtype_in_name(kernel) in ("narrow", None):
        return "half"
    is_on_tf32 = kind.tf32 if kind and kind.tf32 is not None else ran_on_tf32(traits_of(kernel))
    return "tf32" if step.made_tf32[at] or is_on_tf32 else "fp32"


def _weight_elements(work: StepWork, kind: OpKind) -> int:
    if kind.family == "convolution":
        return math.prod(kind.inputs.shape(2 if "backward" in kind.name else 1))
    size, growths = kind.matmul, work.study.growths
    if size is None or growths is None:
        return 0
    matrices = ((size.k, size.n), (size.m, size.n))  # the weight, or its gradient
    return next((size.batch * math.prod(shape) for shape in matrices if growths.is_weight(shape)), 0)


def _attention_ratio(step: EditableStep, kind: CallKind, at: int, old: Gpu, new: Gpu) -> float:
    shape = shape_now(step, kind)
    backend = preferred_backend(old.platform, shape) if step.made_fused[at] else kind.backend
    after = _resized(shape, step)
    before_ns = cost(FusedAttention(shape, kind.phase, backend), old)
    after_ns = cost(FusedAttention(after, kind.phase, backend_on(new, old, backend, shape)), new)
    if before_ns and after_ns:
        return after_ns / before_ns
    before_flops, after_flops = count_flops(shape, kind.phase), count_flops(after, kind.phase)
    ratio = step.size.pass_batch * step.size.length**2
    if before_flops and after_flops and before_flops.kernel.high:
        ratio = after_flops.kernel.high / before_flops.kernel.high
    precision: Precision = "fp32" if shape.dtype == "fp32" else "half"
    return (
        ratio * (old.flops_per_ns(precision) or 1) / (new.flops_per_ns(precision) or old.flops_per_ns(precision) or 1)
    )


def backend_on(new: Gpu, old: Gpu, backend: str, shape: Shape) -> str:
    """torch's own choice changes with the GPU. One that the user made stays, if the GPU has it."""
    if new is old:
        return backend
    shape = msgspec.structs.replace(shape, dtype="fp16") if shape.dtype == "bf16" else shape
    if backend not in FUSED_BACKENDS:
        lacks_flash = any(one.code == "gpu" for one in obstacles_to(CUDNN, shape, new.platform))
        return preferred_backend(new.platform, shape) if lacks_flash else backend
    was_chosen_by_torch = backend == preferred_backend(old.platform, shape)
    is_refused = any(one.certain for one in obstacles_to(backend, shape, new.platform))
    return preferred_backend(new.platform, shape) if was_chosen_by_torch or is_refused else backend


def _resized(shape: Shape, step: EditableStep) -> Shape:
    size = step.size
    if not size.changes_shapes:
        return shape
    is_whole = any(has_own_length(shape, batch.samples) for batch in set(step.study.passes.batches))
    batch, length = (size.pass_batch, size.length) if is_whole else (size.pass_batch * size.length, 1)
    factors = {
        "batch": batch,
        "q_len": length,
        "kv_len": length,
        "q_tokens": batch * length,
        "kv_tokens": batch * length,
    }
    sizes = {name: getattr(shape, name) for name in factors}
    return msgspec.structs.replace(
        shape, **{name: max(round(old * factors[name]), 1) for name, old in sizes.items() if old}
    )


def _merge_passes(step: EditableStep) -> None:
    """The first passes of a step take over the samples of the others. Smaller ones are each run several times."""
    work, merged = step.work, step.size.merged
    passes, is_collective = step.study.passes, work.category == Category.COMMUNICATION
    if merged < 1:
        in_pass = (passes.at(work.work.launch_ns) >= 0) & ~is_collective
        step.device_ns[:, in_pass] /= merged
        step.scale_host(in_pass, 1 / merged)
        return
    goes = passes.go_when_merged(work.work.launch_ns, merged)
    if not (is_collective & ~goes & (passes.at(work.work.launch_ns) >= 0)).any():
        goes &= ~is_collective  # only the last pass reduces the gradients
    step.remove(goes)
    step.scale_host(goes, 0)
    step.drops_sync |= goes
    step.scale_host(~goes, MERGED_HOST_SHARE)
