"""Why the step changed as it did. The first reason is the main one."""

import math

from traceattn.comparison import batches, pairing, sides, throughput, workload
from traceattn.comparison.culprits import describe_culprit, extra_launches, moved_part
from traceattn.comparison.evidence import Evidence
from traceattn.comparison.records import Reason
from traceattn.quantities import WAITING_FOR, counted, figure, label, ms, percent, share_of, speedup, times
from traceattn.replay.scenarios import Scenario
from traceattn.waits.parts import WAITS_OF_BOUND, WORK_PARTS, Part

SMALL_SHARE = 1 / 3
NOTABLE_SHARE = 0.02  # of the step: twice what the work of two reruns differs by
BYSTANDER_SHARE = 0.25  # of the step's change; an attention that moved by less does not explain it
FREE_ATTENTION = Scenario({"attention": math.inf})


def find_reasons(evidence: Evidence) -> tuple[Reason, ...]:
    if evidence.likeness == "different":
        return (_different_workload(evidence),)
    of_attention = _attention_reason(evidence)
    reasons = [of_attention]
    if of_attention.code != "lost-elsewhere":
        elsewhere = _change_elsewhere(evidence)
        if elsewhere and _leads_elsewhere(evidence, of_attention):
            reasons.insert(0, elsewhere)
        elif elsewhere and not (of_attention.code == "faster" and moved_part(evidence, -1) == "wait_host"):
            reasons.append(elsewhere)
    if not evidence.noise.significant:
        reasons.append(Reason(code="within-noise", text=evidence.noise.text))
    return tuple(reasons)


def _different_workload(evidence: Evidence) -> Reason:
    base, new = evidence.base, evidence.new
    before, after = pairing.shapes(base), pairing.shapes(new)
    has_sizes = workload.has_sizes(base) and workload.has_sizes(new)
    if not has_sizes and workload.matmuls_differ(base, new):
        what = "their matmuls and convolutions have other shapes"
    elif not has_sizes and (ratio := workload.resizing(base, new)):
        what = (
            f"the same kernels outside attention take {times(ratio)} as long, as with another batch or length "
            "(the traces lack the shapes that would say)"
        )
    elif has_sizes and before != after:
        what = f"attention's batch, heads, length and head dim went from {before} to {after}"
    elif workload.trains(base) != workload.trains(new):
        what = f"only the {'base' if workload.trains(base) else 'new'} run has a backward pass"
    else:
        calls = [sum(call.count for call in batches.forward_calls(run)) for run in (base, new)]
        what = f"a step went from {counted(calls[0], 'attention call')} to {counted(calls[1], 'attention call')}"
    outcome = "Their times cannot be compared."
    steps_ms = (evidence.before.step_ms, evidence.after.step_ms)
    if found := throughput.rates(base, new, steps_ms):
        outcome = throughput.rates_text(found, evidence.noise.margin_ms / max(steps_ms))
    text = f"The runs do not do the same work: {what}. {outcome}"
    return Reason(code="different-workload", text=text)


def _attention_reason(evidence: Evidence) -> Reason:
    """What became of attention, and of the time that it saved."""
    if evidence.attention_ms is None:
        text = "Attention's time is unknown in one of the runs, so its part in the change is too."
        return Reason(code="attention-unknown", text=text)
    before_ms, after_ms = evidence.attention_ms
    if not before_ms and not after_ms:
        return Reason(code="no-attention", text="Neither run has attention.")
    if evidence.ran_same_kernels:
        text = (
            f"The same attention kernels ran in both ({pairing.backends(evidence.base)}), at the same speed. If a "
            "backend was switched, the switch did not take effect."
        )
        return Reason(code="same-kernel", text=text)
    if after_ms > before_ms and not evidence.attention_is_level:
        return _attention_slower(evidence, after_ms - before_ms)

    saved_ms, shorter_ms = before_ms - after_ms, -evidence.step_change_ms
    shows_little = shorter_ms < saved_ms / 2
    if (shows_little or not evidence.noise.significant) and _waited_as_before(evidence):
        return _bound_by_waiting(evidence)
    if _won_by_launches(evidence, saved_ms):
        text = (
            "Fewer launches made the step shorter, not faster kernels: the host issues "
            f"{counted(-extra_launches(evidence), 'launch', 'launches')} fewer per step, and the GPU's waiting for it "
            f"fell by {ms(-evidence.change_ms['wait_host'])}."
        )
        return Reason(code="faster", text=text)
    if evidence.attention_is_level:
        text = f"Other attention kernels ran, but they are level: {ms(before_ms)} against {ms(after_ms)}."
        return Reason(code="same-speed", text=text + _host_cost(evidence))
    if shows_little:
        return _lost_elsewhere(evidence, saved_ms)
    if before_ms < SMALL_SHARE * evidence.before.step_ms:
        return _small_share(evidence, before_ms)
    text = (
        f"It worked: attention was {percent(min(share_of(before_ms, evidence.before.step_ms), 1))} of the step and "
        f"saved {ms(saved_ms)}, and the step is {ms(shorter_ms)} shorter."
    )
    return Reason(code="faster", text=text)


def _attention_slower(evidence: Evidence, longer_ms: float) -> Reason:
    base, new = evidence.base, evidence.new
    causes = [
        f"{one.what} {one.base} became {one.new}"
        for one in pairing.differences(base, new)
        if one.what in ("backend", "mask", "dtype", "GPU") and "unknown" not in (one.base, one.new)
    ]
    was_causal = any(call.shape.causal for call in base.attention.calls)
    if was_causal and any(finding.code == "compiled-mask" for finding in new.findings):
        causes = ["compiling turned the causal calls into masked ones"]
    if new.attention.recomputed_ms and not base.attention.recomputed_ms:
        causes.append("it is now recomputed in backward")
    text = f"Attention takes {ms(longer_ms)} longer in the new run" + (f": {'; '.join(causes)}." if causes else ".")
    return Reason(code="attention-slower", text=text + _host_cost(evidence))


def _waits_of_bound(evidence: Evidence) -> set[Part]:
    """The parts that make up the base run's bound; none if that is the device."""
    return set(WAITS_OF_BOUND.get(evidence.base.bound, ()))


def _waited_as_before(evidence: Evidence) -> bool:
    """Whether the base run's waiting explains a step that is no shorter. A new kind of delay is another story."""
    waits = _waits_of_bound(evidence)
    is_longer = evidence.noise.significant and evidence.step_change_ms > 0
    return moved_part(evidence, 1) in waits - {"wait_compile"} if is_longer else bool(waits)


def _bound_by_waiting(evidence: Evidence) -> Reason:
    base = evidence.base
    step_ms, budget_ms = sides.shown_budget(base, evidence.basis)
    waiting_ms = sum(part_ms for part, part_ms in budget_ms.items() if part in _waits_of_bound(evidence))
    gpu = "the GPU" if base.straggler is None else f"the GPU of rank {base.straggler}, which sets the pace,"
    whom = "communication" if base.bound == "communication" else WAITING_FOR[base.bound]
    text = (
        f"The step is {base.bound}-bound: {gpu} waited for {whom} for {percent(share_of(waiting_ms, step_ms))} of the "
        "base step, so faster kernels only make it wait longer."
    )
    return Reason(code=f"{base.bound}-bound", text=text + _host_cost(evidence))


def _won_by_launches(evidence: Evidence, saved_ms: float) -> bool:
    shorter_ms = -evidence.step_change_ms
    if evidence.attention_is_level and not evidence.noise.significant:
        return False
    is_beyond_attention = shorter_ms > max(2 * saved_ms, 0)
    return is_beyond_attention and extra_launches(evidence) < 0 and moved_part(evidence, -1) == "wait_host"


def _small_share(evidence: Evidence, before_ms: float) -> Reason:
    budget_ms, work_ms = evidence.after.budget_ms, evidence.before.work_ms
    parts = [part for part in WORK_PARTS if part != "attention" and budget_ms[part]]
    rest = sorted(parts, key=lambda part: -budget_ms[part])[:2]
    listed = " and ".join(f"{label(part)} ({ms(budget_ms[part])})" for part in rest)
    text = f"Attention was only {percent(share_of(before_ms, evidence.before.step_ms))} of the step"
    if evidence.basis == "traced" and work_ms:
        text = f"Attention was only {percent(before_ms / work_ms)} of the GPU's work"
    text += _ceiling(evidence)
    others = f" The largest other {'parts are' if len(rest) > 1 else 'part is'} {listed}." if rest else ""
    return Reason(code="small-share", text=f"{text}.{others}")


def _ceiling(evidence: Evidence) -> str:
    """What the base run's report predicts for a free attention, unless the new run has already beaten that."""
    free = next((one for one in evidence.base.what_if if one.scenario == FREE_ATTENTION.text and one.step_ms), None)
    most = None if free is None else free.gain if evidence.basis == "true" else free.gain_high
    measured = share_of(-evidence.step_change_ms, evidence.after.step_ms)
    if most is None or (evidence.noise.significant and measured > most):
        return ""
    at_most = "" if evidence.basis == "true" else "at most "
    return f", so even a free attention would make it {at_most}{speedup(most)} as fast"


def _host_cost(evidence: Evidence) -> str:
    """Where a call costs the host more than the device, a timer around it measures the host."""
    if evidence.base.bound != "host" or not evidence.calls:
        return ""
    pair = evidence.calls[0]
    if not (pair.base_device_us and pair.new_device_us and pair.base_host_us and pair.new_host_us):
        return ""
    if pair.base_host_us < pair.base_device_us:
        return ""
    return (
        f" A {pair.phase} call takes {figure(pair.base_device_us)} then {figure(pair.new_device_us)} µs on the device, "
        f"but {figure(pair.base_host_us)} then {figure(pair.new_host_us)} µs on the host under the profiler: launch "
        "cost, not the kernel, sets the pace."
    )


def _lost_elsewhere(evidence: Evidence, saved_ms: float) -> Reason:
    lost_ms = saved_ms + evidence.step_change_ms
    text = f"Attention saved {ms(saved_ms)}, but {ms(lost_ms)} went elsewhere: {describe_culprit(evidence, 1)}."
    if lost_ms <= evidence.noise.margin_ms:
        text += " That is within the noise, so it may not be real."
    return Reason(code="lost-elsewhere", text=text)


def _change_elsewhere(evidence: Evidence) -> Reason | None:
    """Of the step if that changed beyond noise, or else of the GPU's work, which a noisy step can hide."""
    noise = evidence.noise
    subject, change_ms, work_only = "the step", evidence.change_elsewhere_ms, False
    if not noise.significant or abs(change_ms) <= noise.margin_ms:
        subject, change_ms, work_only = "the GPU's work", evidence.work_change_elsewhere_ms, True
        if noise.work_margin_ms is None or abs(change_ms) <= noise.work_margin_ms:
            return None
    sign = 1 if change_ms > 0 else -1
    text = (
        f"Outside attention, {subject} got {ms(abs(change_ms))} {'longer' if sign > 0 else 'shorter'}: "
        f"{describe_culprit(evidence, sign, work_only=work_only)}."
    )
    return Reason(code="lost-elsewhere" if sign > 0 else "gained-elsewhere", text=text)


def _leads_elsewhere(evidence: Evidence, of_attention: Reason) -> bool:
    """Whether what changed outside attention is the main story."""
    if evidence.attention_ms is None:
        return False
    if evidence.attention_is_level:
        if of_attention.code == "faster" or (_host_cost(evidence) and not evidence.ran_same_kernels):
            return False  # the kernels are level, but the cost of calling them changed
        # A GPU that mostly waits can do a little more or less without a trace in the step.
        work_share = share_of(abs(evidence.work_change_elsewhere_ms), evidence.before.step_ms)
        return evidence.noise.significant or work_share > NOTABLE_SHARE
    if of_attention.code == "attention-slower" and _is_bystander(evidence):
        return True
    work_change_ms = evidence.work_change_elsewhere_ms
    moves_with_step = evidence.noise.significant and work_change_ms * evidence.step_change_ms > 0
    is_larger = abs(work_change_ms) > max(abs(evidence.change_ms["attention"]), abs(evidence.step_change_ms) / 2)
    return moves_with_step and is_larger


def _is_bystander(evidence: Evidence) -> bool:
    """Whether a slower attention has little to do with the step's change. Another backend may also cost the host."""
    if not evidence.noise.significant:
        return False
    has_same_backends = sides.backends_of(evidence.base) == sides.backends_of(evidence.new)
    is_small = evidence.change_ms["attention"] < BYSTANDER_SHARE * evidence.step_change_ms
    return evidence.step_change_ms < 0 or (has_same_backends and is_small)
