"""Rates from the benchmark's measurements, and what each backend would do to a recorded step."""

import statistics
from collections.abc import Sequence

import msgspec

from traceattn.attention.flops import count_flops
from traceattn.attention.shape import Shape
from traceattn.attention.signatures import Phase
from traceattn.benchmark.records import BackendPrediction, BenchRow, BenchSummary, Skipped
from traceattn.causes.advisor import Advisor
from traceattn.causes.finding import Finding
from traceattn.cost.gpus import Peak, peak_of
from traceattn.errors import TraceError
from traceattn.quantities import duration, figure, ms, percent, share_of, significant, times
from traceattn.replay.scenarios import LEAST_SPEEDUP, Scenario
from traceattn.replay.study import Study
from traceattn.report.attention import total_device_ms
from traceattn.report.records import Call, Summary
from traceattn.trace.formats.benchmark import BenchRun, Measurement, PhaseTiming, Problem

MAX_PROBLEMS_FROM_TRACE = 6
LEVEL_SHARE = 0.03
LEAST_GAIN = 0.005  # less rounds to 0%


def _shapes(problem: Problem) -> list[Shape]:
    lengths = [(1, length, length) for length in problem.lengths] or [(problem.batch, problem.q_len, problem.kv_len)]
    return [
        Shape(
            batch=batch,
            heads=problem.heads,
            kv_heads=problem.kv_heads,
            q_len=q_len,
            kv_len=kv_len,
            head_dim=problem.head_dim,
            v_head_dim=problem.head_dim,
            dtype=problem.dtype,
            causal=problem.causal,
            masked=problem.mask,
        )
        for batch, q_len, kv_len in lengths
    ]


def _describe(problem: Problem) -> str:
    shape = _shapes(problem)[0]
    if problem.lengths:
        shape = msgspec.structs.replace(shape, batch=len(problem.lengths), q_tokens=sum(problem.lengths))
    return f"{shape.describe()} dropout {problem.dropout:g}" if problem.dropout else shape.describe()


def _row(measurement: Measurement, phase: Phase, timing: PhaseTiming, peak: Peak | None) -> BenchRow:
    problem = measurement.problem
    device_ms = statistics.median(timing.device_ms)
    counts = [flops for shape in _shapes(problem) if (flops := count_flops(shape, phase))]
    tflops, model_tflops = (
        (sum(getattr(flops, kind).low for flops in counts) / device_ms / 1e9 if device_ms else None)
        for kind in ("kernel", "model")
    )
    peak_tflops = peak.tflops(problem.dtype) if peak else None
    return BenchRow(
        backend=measurement.backend, phase=phase, shape=_describe(problem), batch=problem.batch, heads=problem.heads,
        kv_heads=problem.kv_heads, q_len=problem.q_len, kv_len=problem.kv_len, head_dim=problem.head_dim,
        dtype=problem.dtype, causal=problem.causal, masked=problem.mask,
        device_ms=device_ms,
        spread_ms=max(timing.device_ms) - min(timing.device_ms),
        host_ms=statistics.median(timing.host_ms) if timing.event_ms else None,
        event_ms=statistics.median(timing.event_ms) if timing.event_ms else None,
        tflops=tflops,
        model_tflops=model_tflops,
        share_of_peak=tflops / peak_tflops if tflops and peak_tflops else None,
        peak_memory_mb=None if measurement.peak_memory_bytes is None else measurement.peak_memory_bytes / 1e6,
        relative_error=measurement.relative_error,
        correct=measurement.correct,
        launches=timing.launches,
        kernel=timing.kernel,
    )  # fmt: skip


def _problem_of(call: Call) -> Problem | None:
    shape = call.shape
    if (
        shape.is_varlen
        or not (shape.batch and shape.q_len and shape.kv_len and shape.head_dim)
        or shape.dtype not in ("fp16", "bf16", "fp32")
    ):
        return None
    # Neither a sparse mask nor unequal head dims can be rebuilt from a shape.
    if (shape.sparse and call.backend != "flash-attn-4") or shape.window or shape.v_head_dim != shape.head_dim:
        return None
    heads = shape.heads_in_batch
    return Problem(
        shape.batch,
        heads,
        shape.kv_heads or heads,
        shape.q_len,
        shape.kv_len,
        shape.head_dim,
        shape.dtype,
        bool(shape.causal),
        bool(shape.masked),
        dropout=shape.dropout if shape.dropout and 0 < shape.dropout < 1 else 0.0,
    )


def problems_like(summary: Summary) -> list[Problem]:
    """The trace's attention calls, longest first."""
    problems = list(dict.fromkeys(filter(None, map(_problem_of, summary.attention.calls))))
    if not problems:
        raise TraceError(
            f"{summary.source}: it has no dense attention call with a known shape to imitate. Record with "
            "record_shapes=True, or give the shape by flags."
        )
    return problems[:MAX_PROBLEMS_FROM_TRACE]


def _predict_step(
    study: Study, summary: Summary, backend: str, rows: dict[tuple[Problem, str, str], BenchRow]
) -> BackendPrediction | None:
    calls, new_ms, extra_host_ms = summary.attention.calls, 0.0, 0.0
    for call in calls:
        problem, traced_ms = _problem_of(call), call.device_ms
        if traced_ms is None:
            return None
        if problem is None or not any(key[0] == problem for key in rows):
            new_ms += traced_ms
            continue
        row, own = rows.get((problem, backend, call.phase)), rows.get((problem, call.backend, call.phase))
        if row is None or row.correct is False:
            return None
        # A ratio to the traced backend's own row cancels what differs between the benchmark and training.
        new_ms += traced_ms * row.device_ms / own.device_ms if own and own.device_ms else row.device_ms * call.count
        if own and own.host_ms is not None and row.host_ms is not None:
            extra_host_ms += (row.host_ms - own.host_ms) * call.count
    old_ms = total_device_ms(calls)
    if not old_ms or not new_ms:
        return None
    fuses = not any(call.fused for call in calls) and backend != "sdpa-math"
    speedups = {"fused" if fuses else "attention": significant(max(old_ms / new_ms, LEAST_SPEEDUP), 4)}
    if study.predictor and study.step.is_true and extra_host_ms and not fuses:
        host_ms = study.predictor.dispatch_ms
        speedups["wait_host"] = significant(host_ms / max(host_ms + extra_host_ms, host_ms / 2), 4)
    return BackendPrediction(
        backend=backend, attention_ms=new_ms, prediction=Advisor(study).predict(Scenario(speedups))
    )


def summarise_bench(run: BenchRun, peak_tflops: float | None, like: tuple[Study, Summary] | None) -> BenchSummary:
    peak = peak_of(run.device, peak_tflops)
    rows: dict[tuple[Problem, str, str], BenchRow] = {}
    skipped = []
    for one in run.measurements:
        timings: dict[Phase, PhaseTiming | None] = {"forward": one.forward, "backward": one.backward}
        rows |= {
            (one.problem, one.backend, phase): _row(one, phase, timing, peak)
            for phase, timing in timings.items()
            if timing
        }
        if reason := one.skipped or (one.backward_skipped and f"backward: {one.backward_skipped}"):
            skipped.append(Skipped(backend=one.backend, shape=_describe(one.problem), reason=reason))
    findings = _findings(list(rows.values())) + _custom_without_dropout(run)
    predictions: list[BackendPrediction] = []
    if like and like[1].environment.device != run.device:
        text = (
            f"The trace is from {like[1].environment.device} and this benchmark ran on {run.device}, so no step is "
            "predicted. Run it on the same kind of device."
        )
        findings.append(Finding(code="other-device", text=text, kind="doubt"))
    elif like:
        candidates = (
            _predict_step(*like, backend, rows) for backend in dict.fromkeys(row.backend for row in rows.values())
        )
        timed = [(one.prediction.step_ms, one) for one in candidates if one and one.prediction.step_ms is not None]
        predictions = [one for _, one in sorted(timed, key=lambda pair: pair[0])]
    return BenchSummary(
        verdict=_step_verdict(predictions, like[1]) if predictions and like else _verdict(list(rows.values())),
        device=run.device,
        repeats=max((len(one.forward.device_ms) for one in run.measurements if one.forward), default=0),
        peak_source=peak.source if peak else None,
        rows=tuple(rows.values()),
        skipped=tuple(skipped),
        step_ms=like[1].step.ms if like else None,
        predictions=tuple(predictions),
        findings=tuple(findings),
        versions=run.versions,
    )


def _with_error(row: BenchRow) -> str:
    error = "not finite" if row.relative_error is None else f"relative error {row.relative_error:.2g}"
    return f"{row.backend} ({error})"


def _custom_without_dropout(run: BenchRun) -> list[Finding]:
    timed = (one for one in run.measurements if one.forward and one.problem.dropout)
    if not (names := list(dict.fromkeys(one.backend for one in timed if one.backend in run.custom))):
        return []
    text = f"The built-in backends ran with the trace's dropout. {', '.join(names)} was given only q, k and v."
    return [Finding(code="custom-without-dropout", text=text, kind="doubt")]


def _findings(rows: Sequence[BenchRow]) -> list[Finding]:
    findings = []
    if wrong := {row.backend: row for row in rows if row.correct is False}:
        each = ", ".join(map(_with_error, wrong.values()))
        findings.append(
            Finding(
                code="wrong-output",
                text=f"The output of {each} differs from the float32 reference, so its speed means nothing.",
                kind="doubt",
            )
        )
    if slow := list(dict.fromkeys(row.backend for row in rows if row.host_ms and row.host_ms > row.device_ms)):
        text = (
            f"With {', '.join(slow)}, a call takes the host longer than the device, so a timer around a loop of "
            "calls measures the host."
        )
        findings.append(Finding(code="launch-overhead", text=text, kind="note"))
    if swapped := next(
        (row for row in rows if Shape(heads=row.heads, q_len=row.q_len, kv_len=row.kv_len).looks_swapped), None
    ):
        findings.append(
            Finding(
                code="swapped-layout",
                text=f"{swapped.heads:,} heads of length {swapped.q_len}: heads and length look swapped.",
                kind="doubt",
            )
        )
    return findings


def _step_verdict(predictions: Sequence[BackendPrediction], summary: Summary) -> str:
    running = {call.backend for call in summary.attention.calls}
    # The default choice is one of the others under a second name.
    best = next((one for one in predictions if one.backend != "sdpa-default"), predictions[0])
    gain, step_ms = best.prediction.gain, best.prediction.step_ms
    if best.backend in running or gain is None or step_ms is None or gain < LEAST_GAIN:
        return f"No backend would make this step faster than {' + '.join(sorted(running))} does."
    traced = "" if summary.step_ms.true else ", under the profiler"
    return (
        f"{best.backend} would make this step {percent(gain)} faster ({ms(summary.step.ms)} to {ms(step_ms)}{traced})."
    )


def _verdict(rows: Sequence[BenchRow]) -> str:
    """Of the last problem, which in a sweep is the largest."""
    rows = [row for row in rows if row.correct is not False]
    if not rows:
        return "No backend gave a result that can be trusted."
    last = [row for row in rows if row.shape == rows[-1].shape]
    phases = {row.phase for row in last}
    by_backend = {row.backend: [one for one in last if one.backend == row.backend] for row in last}
    ranked = sorted(
        (sum(row.device_ms for row in own), backend) for backend, own in by_backend.items() if len(own) == len(phases)
    )
    # The default choice is usually one of the others under a second name.
    kernels = {backend: {row.kernel for row in own} for backend, own in by_backend.items()}
    is_double = list(kernels.values()).count(kernels.get("sdpa-default", set())) > 1
    (best_ms, best), *others = [entry for entry in ranked if not (is_double and entry[1] == "sdpa-default")] or ranked
    what = "forward and backward" if len(phases) == 2 else "forward"
    rate = sum(row.tflops * share_of(row.device_ms, best_ms) for row in by_backend[best] if row.tflops)
    verdict = f"At {last[0].shape}, {best} {'is fastest:' if others else 'takes'} {duration(best_ms)} {what}"
    verdict += f", {figure(rate)} TFLOP/s"
    if not others:
        return verdict + "."
    next_ms, runner_up = others[0]
    level = not best_ms or next_ms <= best_ms * (1 + LEVEL_SHARE)
    verdict += f"; {runner_up} {'is level with it' if level else f'takes {times(next_ms / best_ms)} as long'}."
    best_host_ms, next_host_ms = (
        sum(row.host_ms for row in by_backend[name] if row.host_ms) for name in (best, runner_up)
    )
    if best_host_ms > best_ms or next_host_ms > next_ms:
        verdict += (
            f" But the host takes {duration(best_host_ms)} and {duration(next_host_ms)} to issue them, and that is "
            "what a timer would measure."
        )
    return verdict
