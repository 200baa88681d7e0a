"""Findings about the attention calls."""

import re
from collections.abc import Callable

from traceattn.attention.compiled import builds_causal_mask
from traceattn.attention.kernel_names import short_name
from traceattn.attention.linear import linear_attention_work
from traceattn.attention.unresolved import repeated_work, unexplained_work
from traceattn.causes.cause import Filter
from traceattn.causes.finding import Finding, FindingKind
from traceattn.quantities import figure, ms, percent, share_of
from traceattn.replay.study import Study
from traceattn.report.attention import total_device_ms
from traceattn.report.ops import top_kernels
from traceattn.report.records import Call, Summary
from traceattn.trace.header import UNTRACED_GRAPH

COPIES_SHARE = 0.1  # of a fused call's time
UNCLASSIFIED_SHARE = 0.1  # of the device's busy time: if that were attention, the verdict would change


def calls_where(summary: Summary, test: Callable[[Call], object]) -> list[Call]:
    return [call for call in summary.attention.calls if test(call)]


def rows_of(calls: list[Call]) -> Filter:
    return {"backend": tuple(dict.fromkeys(call.backend for call in calls))}


def _note(code: str, text: str, calls: list[Call], kind: FindingKind = "note") -> Finding:
    return Finding(code=code, text=text, kind=kind, table="attention", where=rows_of(calls))


def no_attention(study: Study, summary: Summary) -> Finding | None:
    if summary.attention.calls or study.unresolved.any() or study.is_incomplete:
        return None
    text = (
        "No attention op, kernel or matmul-softmax-matmul chain ran. If a kernel or range of yours is attention, "
        "name it with --attention-kernel or --attention-range."
    )
    return Finding(code="no-attention", text=text, kind="note", table="kernels")


def linear_attention(study: Study, _: Summary) -> Finding | None:
    timeline = study.timeline
    is_linear = linear_attention_work(timeline, study.category)
    if not (linear_ns := float(timeline.work.duration_ns[is_linear].sum())):
        return None
    share = percent(share_of(linear_ns, float(timeline.work.duration_ns.sum())))
    whole = "op time" if timeline.mode == "cpu" else "GPU's work"
    kernels = tuple(one.kernel for one in top_kernels(study, is_linear))
    text = (
        f"Linear attention (a delta rule or a scan) takes {ms(timeline.per_step_ms(linear_ns))}, {share} of the "
        f"{whole}{f', led by {short_name(kernels[0])}' if kernels else ''}. It is not counted as attention."
    )
    return Finding(code="linear-attention", text=text, kind="note", table="kernels", where={"kernel": kernels})


def unmatched_rule(study: Study, _: Summary) -> Finding | None:
    rules, timeline = study.settings.rules, study.timeline
    unmatched = [pattern for pattern in rules.kernels if not timeline.events.named(timeline.work.row, pattern).any()]
    unmatched += [name for name in rules.ranges if not len(timeline.annotations.named(rf"\A{re.escape(name)}\Z"))]
    if not unmatched:
        return None
    text = f"No kernel or range matches {', '.join(map(repr, unmatched))}, so that added nothing. Check the spelling."
    return Finding(code="unmatched-rule", text=text, kind="doubt", table="kernels")


def attention_unresolved(study: Study, summary: Summary) -> Finding | None:
    if not study.unresolved.any():
        return None
    signs = top_kernels(study, study.unresolved)
    outcome = f"so attention's time is {'a lower bound' if summary.attention.calls else 'unknown'}"
    text = (
        f"{short_name(signs[0].kernel)} suggests attention that cannot be separated from the work around it, "
        f"{outcome}. Record with record_shapes=True and without CUDA graphs, or name it with --attention-kernel or "
        "--attention-range."
    )
    if graphs := next((sign for sign in signs if sign.kernel == UNTRACED_GRAPH), None):
        text = (
            f"CUDA graphs take {ms(graphs.device_ms)}, and the kernels in them were not traced, {outcome}. Give nsys "
            "`--cuda-graph-trace=node`."
        )
    return Finding(
        code="attention-unresolved",
        text=text,
        kind="doubt",
        table="kernels",
        where={"kernel": tuple(sign.kernel for sign in signs)},
    )


def unclassified_kernel(study: Study, summary: Summary) -> Finding | None:
    if summary.time_basis != "device" or study.unresolved.any():
        return None
    largest = next(iter(top_kernels(study, unexplained_work(study.timeline, study.category))), None)
    attention_ms = total_device_ms(summary.attention.calls)
    if largest is None or largest.device_ms < max(UNCLASSIFIED_SHARE * study.busy_ms, attention_ms):
        return None
    found = f"more than attention's {ms(attention_ms)}" if attention_ms else "while no attention was found"
    text = (
        f"{short_name(largest.kernel)} takes {ms(largest.device_ms)}, {found}, and nothing says what it does. "
        "If it is attention, name it with --attention-kernel."
    )
    where: Filter = {"kernel": (largest.kernel,)}
    return Finding(code="unclassified-kernel", text=text, kind="doubt", table="kernels", where=where)


def repeated_kernels(study: Study, summary: Summary) -> Finding | None:
    """Exact copies are dropped on reading. Of two that differ in time or stream, nothing says which is right."""
    if not (repeats := top_kernels(study, repeated_work(study.timeline, study.attention.work_call >= 0))):
        return None
    text = (
        f"{short_name(repeats[0].kernel)} is listed more than once for a single launch, which adds "
        f"{ms(sum(kernel.device_ms for kernel in repeats))} to attention and lowers its TFLOP/s. Use the file as the "
        "profiler wrote it, or record again."
    )
    return _note("repeated-kernels", text, list(summary.attention.calls), "doubt")


def compiled_mask(study: Study, summary: Summary) -> Finding | None:
    def has_built_mask(call: Call) -> bool:
        mask = call.shape.mask
        return call.fused and mask is not None and mask.may_be_causal and builds_causal_mask(study.timeline, mask.dims)

    if not (calls := calls_where(summary, has_built_mask)):
        return None
    text = (
        f"The compiled graph builds a causal mask and passes it to {calls[0].backend} as a tensor, so these calls "
        f"({ms(total_device_ms(calls))}) compute twice the scores that is_causal=True would. Compiling has probably "
        "turned causal calls into masked ones: transformers cannot check a batch for padding or packing while it is "
        "being compiled. Compile each layer with layer.compile(), and not the whole model."
    )
    return _note("compiled-mask", text, calls)


def swapped_layout(_: Study, summary: Summary) -> Finding | None:
    calls = calls_where(summary, lambda call: call.shape.looks_swapped)
    if not calls or not (heads := calls[0].shape.heads) or not (length := calls[0].shape.q_len):
        return None
    wanted = (
        "(batch, heads, length, head dim)"
        if calls[0].backend.startswith(("sdpa", "flex"))
        else "(batch, length, heads, head dim)"
    )
    text = (
        f"{calls[0].backend} saw {heads:,} heads of length {length}: heads and length look swapped, as it takes "
        f"{wanted}. It then does {heads / length:,.0f} times less work than meant and gives a wrong result. "
        "Transpose dimensions 1 and 2."
    )
    return _note("swapped-layout", text, calls, "doubt")


def above_peak(_: Study, summary: Summary) -> Finding | None:
    found = [
        (call, call.tflops_low, call.peak_tflops)
        for call in summary.attention.calls
        if call.tflops_low and call.peak_tflops and call.tflops_low > call.peak_tflops
    ]
    if not found:
        return None
    first, tflops, peak_tflops = found[0]
    text = (
        f"{first.backend} seems to reach {figure(tflops)} TFLOP/s, above the peak of {figure(peak_tflops)}. "
        "Either it skips work that its arguments do not show, or the peak is wrong."
    )
    return _note("above-peak", text, [call for call, _, _ in found], "doubt")


def padded_head_dim(_: Study, summary: Summary) -> Finding | None:
    found = [
        (call, own, padded)
        for call in summary.attention.calls
        if (own := call.shape.head_dim) and (padded := call.shape.kernel_head_dim) and padded > own
    ]
    if not found:
        return None
    own, padded = found[0][1:]
    text = (
        f"Head dim {own} runs in a kernel for {padded}, so {percent(1 - own / padded)} of its arithmetic is padding. "
        f"A head dim of {padded} would cost about the same."
    )
    return _note("padded-head-dim", text, [call for call, _, _ in found])


def copies_in_attention(_: Study, summary: Summary) -> Finding | None:
    calls = calls_where(summary, lambda call: call.fused and call.copies_ms > COPIES_SHARE * total_device_ms([call]))
    if not calls or summary.time_basis != "device":
        return None
    text = (
        f"{ms(sum(call.copies_ms for call in calls))} of {calls[0].backend}'s {ms(total_device_ms(calls))} are "
        "copies and casts. Give it q, k, v and the mask in the dtype and layout that the kernel takes."
    )
    return _note("copies-in-attention", text, calls)


def mixed_backends(_: Study, summary: Summary) -> Finding | None:
    calls = list(summary.attention.calls)
    backends = list(dict.fromkeys(call.backend for call in calls))
    if len(backends) < 2:
        return None
    each = ", ".join(
        f"{backend} {ms(total_device_ms([call for call in calls if call.backend == backend]))}" for backend in backends
    )
    first, again = (
        {call.backend for call in calls if call.phase == "forward" and call.recomputed == flag}
        for flag in (False, True)
    )
    why = (
        " Checkpointing recomputes outside the sdpa_kernel block that chose the first: put the block inside the "
        "checkpointed function."
        if again - first
        else ""
    )
    return _note("mixed-backends", f"Several backends ran: {each}.{why}", calls)


def unknown_peak(study: Study, summary: Summary) -> Finding | None:
    if summary.time_basis != "device" or not (
        calls := calls_where(summary, lambda call: call.tflops_low and call.shape.dtype and not call.peak_tflops)
    ):
        return None
    text = (
        f"The {calls[0].shape.dtype} peak of {summary.environment.device} is not known, so there is no share "
        "of it. Give it with --peak-tflops."
    )
    return _note("unknown-peak", text, calls)


def inexact_flops(study: Study, summary: Summary) -> Finding | None:
    if not (calls := calls_where(summary, lambda call: call.tflops_low and call.tflops is None)):
        return None
    call, recorded = calls[0], study.timeline.trace.header.recording is not None
    if call.backend == "flash-attn-4" and call.shape.sparse:
        why = "the profiler records neither FlashAttention-4's window nor its mask_mod. Without them, the top is right"
    elif call.shape.is_varlen:
        remedy = "The recorder could not read them" if recorded else "`traceattn record` stores them"
        why = f"the trace does not hold the lengths of the sequences. {remedy}"
    else:
        why = "the trace does not hold how many scores the mask skips"
        if call.backend == "flex" and recorded:
            why += ". The recorder could not read the block mask, as happens with older versions of torch"
        elif call.backend == "flex":
            why += ". `traceattn record` stores that"
    return _note("inexact-flops", f"TFLOP/s is a range, as {why}.", calls)


RULES = (
    no_attention, linear_attention, unmatched_rule, attention_unresolved, unclassified_kernel, repeated_kernels,
    swapped_layout, above_peak, compiled_mask, mixed_backends, padded_head_dim, copies_in_attention, unknown_peak,
    inexact_flops,
)  # fmt: skip
