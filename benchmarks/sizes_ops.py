"""How well `cost(op, gpu)` holds on each GPU: python benchmarks/sizes_ops.py TRACE...

For each GPU and kind of op, it prints the measured time over the cost. An op that moves from one GPU to another is
mispredicted by about the quotient of the two GPUs' figures.
"""

import sys
from collections import defaultdict

import numpy as np

from traceattn.cost.times import Gpu, Op, attention_ns, cost
from traceattn.replay.settings import Settings
from traceattn.replay.study import Study
from traceattn.trace.reader import read_trace

LEAST_NS = 20_000  # shorter calls say more about the cache and the launch than about the GPU's limits


def calls(study):
    """Each kind of call: its group, and its measured and modelled time in all."""
    gpu, roofline, attention = Gpu(study.peak, study.attention_platform), study.roofline, study.attention
    counts = np.bincount(roofline.call_kind, minlength=len(roofline.kinds))
    for kind, rating, count in zip(roofline.kinds, roofline.ratings, counts, strict=True):
        if (rating.alone_ns or 0) < LEAST_NS or rating.least_ns is None or rating.caveat:
            continue
        group, op = "memory-bound", Op(kind.bytes)
        if kind.family in ("matmul", "convolution"):
            precision = {"fp32": "tf32" if kind.tf32 else "fp32", "fp8": "fp8"}.get(kind.dtype, "half")
            group, op = f"{kind.family}, {precision}", Op(kind.bytes, kind.flops, precision)
        yield group, rating.alone_ns * count, cost(op, gpu) * count
    for number, kind in enumerate(attention.kinds):
        modelled_ns = kind.fused and attention_ns(kind.shape, kind.phase, kind.backend, gpu.peak, gpu.platform)
        if modelled_ns and modelled_ns >= LEAST_NS:
            measured_ns = study.timeline.work.duration_ns[attention.work_kind == number].sum()
            yield "attention", measured_ns, modelled_ns * (attention.call_kind == number).sum()


def main(paths):
    groups = defaultdict(list)
    for path in paths:
        study = Study(read_trace(path), Settings())
        if study.peak and study.peak.bytes_per_ns:
            for group, *times_ns in calls(study):
                groups[group, study.timeline.device.name].append(times_ns)
    print("| ops | GPU | shapes | median | 10% to 90% | all together |", "|---" * 6 + "|", sep="\n")
    for (group, gpu), rows in sorted(groups.items()):
        measured_ns, modelled_ns = np.array(rows).T
        low, median, high = np.percentile(measured_ns / modelled_ns, [10, 50, 90])
        together = measured_ns.sum() / modelled_ns.sum()
        print(f"| {group} | {gpu} | {len(rows)} | {median:.2f} | {low:.2f} to {high:.2f} | {together:.2f} |")


if __name__ == "__main__":
    main(sys.argv[1:])
