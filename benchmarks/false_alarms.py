"""How often `try` calls a fix faster or slower on a script that nothing can help. It runs on the CPU.

    python benchmarks/false_alarms.py [--busy] [--trials N]

The fixes touch only a tiny model beside a large matmul. A row that is not measured does not count. It exits 1 at one
false row in 20.
"""

import argparse
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import traceattn

FIXES = ("fused-optimizer", "no-recompute", "sdpa")
MOST_FALSE_SHARE = 1 / 20
LONGEST_SPELL_S = 6.0  # about as long as a run, so that one run can meet a spell that the next one misses
SCRIPT = """\
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.attention = nn.Conv2d(2, 2, 1), nn.MultiheadAttention(4, 1)

    def forward(self, x):
        x = checkpoint(self.convolution, x, use_reentrant=False).reshape(-1, 1, 4)
        return self.attention(x, x, x)[0].square().mean()


torch.set_num_threads(1)
model, ballast = Net(), torch.randn(1200, 1200)
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(1000):
    ballast @ ballast
    model(torch.randn(1, 2, 4, 4)).backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def disturb(seed: int) -> None:
    """Works and rests in spells of random lengths, as other jobs on a shared machine do."""
    spells = random.Random(seed)
    while True:
        until_s = time.monotonic() + spells.uniform(0, LONGEST_SPELL_S)
        while time.monotonic() < until_s:
            bytes(bytearray(10**7))
        time.sleep(spells.uniform(0, LONGEST_SPELL_S / 2))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--busy", action="store_true", help="Run one disturbing process more than there are cores.")
    parser.add_argument("--trials", type=int, default=10)
    options = parser.parse_args()
    for seed in range(len(os.sched_getaffinity(0)) + 1 if options.busy else 0):
        multiprocessing.Process(target=disturb, args=(seed,), daemon=True).start()
    statuses, patches = Counter(), 0
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "train.py")).write_text(SCRIPT)
        for _ in range(options.trials):
            result = traceattn.trial(script, fix=FIXES, progress=None)
            rows = result.to_dict()["trials"]
            statuses.update(row["status"] if row["settled"] else "unsure" for row in rows)
            patches += result.patch is not None
            print(dict(statuses), file=sys.stderr, flush=True)
    false = statuses["faster"] + statuses["slower"]
    measured = false + statuses["same"] + statuses["unsure"]
    print("| CPU | Rows | `same` | Unsure | `faster` or `slower` | Patches |\n|---|--:|--:|--:|--:|--:|")
    cells = ["Busy" if options.busy else "Quiet", measured, statuses["same"], statuses["unsure"], false, patches]
    print(f"| {' | '.join(map(str, cells))} |")
    return int(false >= MOST_FALSE_SHARE * measured)


if __name__ == "__main__":
    sys.exit(main())
