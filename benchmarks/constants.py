"""Fits the constants of `cost(op, gpu)` and of the replay to recordings, and prints them beside those in the code.

    python benchmarks/constants.py TRACE...

The first table gives, for each GPU and kind of op, the measured time over the cost. Where that is far from 1, the
fitted share of the peak belongs in traceattn/cost/times.py. An op that moves from one GPU to another is mispredicted
by about the quotient of the two GPUs' figures. The second table is for traceattn/replay/constants.py.
"""

import sys
from collections import defaultdict

import numpy as np

from traceattn.cost import times
from traceattn.cost.times import Gpu, Op, attention_ns, cost
from traceattn.replay import constants
from traceattn.replay.costs import Pace
from traceattn.replay.settings import Settings
from traceattn.replay.study import Study
from traceattn.trace.reader import read_trace

LEAST_NS = 20_000  # shorter calls say more about the cache and the launch than about the GPU's limits
LEAST_WAITING_SHARE = 0.3  # of the true step. Only a step that the host limits shows the host's pace
SHARES = {
    "elementwise": times.STREAMING_SHARE_OF_BANDWIDTH,
    **{f"matmul, {precision}": share for precision, share in times.MATMUL_SHARE_OF_PEAK.items()},
}


def calls(study):
    """Each kind of call: its group, and its measured and modelled time in all."""
    gpu, roofline, attention = Gpu(study.peak, study.attention_platform), study.roofline, study.attention
    counts = np.bincount(roofline.call_kind, minlength=len(roofline.kinds))
    for kind, rating, count in zip(roofline.kinds, roofline.ratings, counts, strict=True):
        if (rating.alone_ns or 0) < LEAST_NS or rating.least_ns is None or rating.caveat:
            continue
        group, op = "elementwise" if kind.family in ("elementwise", "cast") else "other memory-bound", Op(kind.bytes)
        if kind.family in ("matmul", "convolution"):
            precision = {"fp32": "tf32" if kind.tf32 else "fp32", "fp8": "fp8"}.get(kind.dtype, "half")
            group, op = f"{kind.family}, {precision}", Op(kind.bytes, kind.flops, precision)
        yield group, rating.alone_ns * count, cost(op, gpu) * count
    for number, kind in enumerate(attention.kinds):
        modelled_ns = kind.fused and attention_ns(kind.shape, kind.phase, kind.backend, gpu.peak, gpu.platform)
        if modelled_ns and modelled_ns >= LEAST_NS:
            measured_ns = study.timeline.work.duration_ns[attention.work_kind == number].sum()
            yield "attention", measured_ns, modelled_ns * (attention.call_kind == number).sum()


def replay_figures(study):
    """What one trace says of each constant of the replay."""
    predictor = study.predictor
    gaps_ns = predictor.plan.work.gap_ns
    yield "FALLBACK_GAP_NS", np.median(gaps_ns[gaps_ns > 0])
    if study.step.is_true and study.bound == "host" and study.busy_ms < (1 - LEAST_WAITING_SHARE) * study.step.ms:
        shares = np.linspace(constants.FLOOR_DISPATCH_SHARE, 1, 81)
        errors_ms = [abs(predictor.unchanged_ms(Pace(share)) - study.step.ms) for share in shares]
        if min(errors_ms) < constants.REPLAY_ERROR * study.step.ms:
            yield "USUAL_DISPATCH_SHARE", shares[np.argmin(errors_ms)]


def main(paths):
    groups, figures = defaultdict(list), defaultdict(list)
    for path in paths:
        study = Study(read_trace(path), Settings())
        if study.peak and study.peak.bytes_per_ns:
            for group, *times_ns in calls(study):
                groups[group, study.timeline.device.name].append(times_ns)
        for name, value in replay_figures(study) if study.predictor else ():
            figures[name].append(value)
    print("| Ops | GPU | Shapes | Median | 10% to 90% | All together | Share of the peak | Fitted |")
    print("|---|---" + "|--:" * 6 + "|")
    for (group, gpu), rows in sorted(groups.items()):
        measured_ns, modelled_ns = np.array(rows).T
        low, median, high = np.percentile(measured_ns / modelled_ns, [10, 50, 90])
        together = measured_ns.sum() / modelled_ns.sum()
        shares = f"{SHARES[group]:.2f} | {SHARES[group] / median:.2f}" if group in SHARES else "|"
        print(f"| {group} | {gpu} | {len(rows)} | {median:.2f} | {low:.2f} to {high:.2f} | {together:.2f} | {shares} |")
    print("\n| Constant | In the code | Fitted | 10% to 90% | Traces |\n|---|--:|--:|--:|--:|")
    for name, values in figures.items():
        low, median, high = np.percentile(values, [10, 50, 90])
        print(f"| `{name}` | {getattr(constants, name)} | {median:.4g} | {low:.4g} to {high:.4g} | {len(values)} |")


if __name__ == "__main__":
    main(sys.argv[1:])
