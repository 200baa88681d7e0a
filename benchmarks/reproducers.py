"""Do the reproducers of the sample traces run the same kernels as their traces, and as fast? Needs an H100 (SXM).

python benchmarks/reproducers.py [TRACE ...]
"""

import io
import re
import sys
from contextlib import redirect_stdout, suppress
from pathlib import Path

from traceattn.api.sharing import reproducer

SAMPLES = Path(__file__).resolve().parent.parent / "sample_traces"
NAMES = (
    "vit_b512_flash",
    "sdpa_s8192_causal_flash",
    "vit_b512_cudnn",
    "sdpa_default",
    "gpt_efficient",
    "vit_b8_math",
    "gpt_mask",
)
TOLERANCE = 0.10
_PASS = re.compile(r"(forward|backward): .* \(([\d.]+)x\)\n +(the same|not the) kernel")


def run(script: str) -> str:
    """In this process, so that torch is imported once. Returns what it printed."""
    with redirect_stdout(io.StringIO()) as printed, suppress(SystemExit):
        exec(script, {"__name__": "__main__"})
    return printed.getvalue()


def is_faithful(printed: str) -> bool:
    passes = _PASS.findall(printed)
    is_close = all(abs(float(ratio) - 1) <= TOLERANCE and kernel == "the same" for _, ratio, kernel in passes)
    return bool(passes) and is_close and "cannot run" not in printed and "no kernels" not in printed


def main() -> int:
    missed = []
    for trace in sys.argv[1:] or [str(SAMPLES / f"{name}.json.xz") for name in NAMES]:
        printed = run(reproducer([trace], None))
        print(f"=== {Path(trace).name}\n{printed}")
        if not is_faithful(printed):
            missed.append(Path(trace).name)
    print(f"Missed: {', '.join(missed)}" if missed else f"All ran their trace's kernels within {TOLERANCE:.0%}.")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
