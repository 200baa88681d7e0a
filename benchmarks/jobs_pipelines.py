"""How well `attention=2` and `matmul=2` are predicted for simulated pipelines, which are run again with the change.

usage: python benchmarks/jobs_pipelines.py [--first SEED] [--count N] [--verbose]
"""

import argparse
import statistics
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from paper_jobs import load_job
from paper_pipelines import random_pipeline, run_pipeline, steady_step_ms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=60)
    parser.add_argument("--verbose", action="store_true", help="a line for each prediction")
    options = parser.parse_args()
    results = defaultdict(list)
    for seed in range(options.first, options.first + options.count):
        job = random_pipeline(seed)
        report = load_job(run_pipeline(job), step_ms=steady_step_ms(job))
        for part in ("attention", "matmul"):
            true_ms = steady_step_ms(replace(job, **{f"{part}_us": getattr(job, f"{part}_us") / 2}))
            predicted = report.what_if(f"{part}=2")
            error = predicted.step_ms / true_ms - 1
            width = (predicted.step_high_ms - predicted.step_low_ms) / true_ms
            holds = predicted.step_low_ms <= true_ms <= predicted.step_high_ms
            for group in (job.schedule, "all"):
                results[group].append((abs(error), width, holds))
            if options.verbose:
                print(f"{part}: off by {error:+.1%}, {width:.0%} wide, {'holds' if holds else 'misses'}: {job}")
    for group, rows in sorted(results.items()):
        errors, widths, holding = zip(*rows, strict=True)
        print(
            f"{group}: {len(rows)} predictions, off by {statistics.fmean(errors):.1%} in the mean and "
            f"{max(errors):.1%} at worst, ranges {statistics.fmean(widths):.0%} wide, {sum(holding)} hold"
        )


if __name__ == "__main__":
    main()
