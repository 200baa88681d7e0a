"""Records the sample traces. Needs a GPU, and flash-attn 2 for the group `fa2`.

python sample_traces/make.py [-o DIR] [GROUP ...]
"""

import argparse
import gzip
import lzma
import re
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate
from pathlib import Path

import torch

from traceattn.recorder.demo.training import run_demo
from traceattn.recorder.demo.vit import only
from traceattn.recorder.options import Options
from traceattn.recorder.recorder import record_steps

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "benchmarks"))

from workloads import DEVICE, GptTraining, Step, loading, sdpa  # noqa: E402


def record(folder: Path, steps: dict[str, Step], *, stacks: bool = False) -> None:
    record_steps(steps, {name: folder / f"{name}.json.gz" for name in steps}, Options(timed=40, stacks=stacks))


def random(*shape: int, grad: bool = True) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE, requires_grad=grad)


def forward_and_backward(attend: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> Step:
    upstream = torch.randn_like(attend(*inputs))
    return lambda: torch.autograd.grad(attend(*inputs), inputs, upstream)


def vit(batch: int, backends: list[str], folder: Path) -> None:
    for backend, (path,) in run_demo(backends, batch, folder / f"demo{batch}", Options(timed=40)).items():
        path.rename(folder / f"vit_b{batch}_{backend}.json.gz")


def short(folder: Path) -> None:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    q, k, v = (random(4, 16, 128, 64, grad=False) for _ in range(3))
    causal = create_block_mask(lambda batch, head, row, column: row >= column, None, None, 128, 128, device=DEVICE)
    flex = torch.compile(flex_attention)

    def flex_loop() -> None:
        for _ in range(20):
            flex(q, k, v, block_mask=causal)

    def sdpa_loop() -> None:
        for _ in range(20):
            sdpa(q, k, v, is_causal=True)

    record(folder, {"flex_s128": flex_loop, "sdpa_s128": sdpa_loop})


def fa2(folder: Path) -> None:
    from flash_attn import flash_attn_qkvpacked_func, flash_attn_varlen_qkvpacked_func

    counts = {880: 8, 8040: 4}
    lengths = [length for length, count in counts.items() for _ in range(count)]
    offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=DEVICE)
    varlen = forward_and_backward(
        lambda qkv: flash_attn_varlen_qkvpacked_func(qkv, offsets, max(lengths)), random(sum(lengths), 3, 16, 72)
    )
    batches = [
        forward_and_backward(flash_attn_qkvpacked_func, random(count, length, 3, 16, 72))
        for length, count in counts.items()
    ]
    record(folder, {"fa2_varlen": varlen, "fa2_batched": lambda: [batch() for batch in batches]})


def kernels(folder: Path) -> None:
    def causal_flash(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        with only("flash"):
            return sdpa(q, k, v, is_causal=True)

    def step(attend: Callable[..., torch.Tensor], *shape: int) -> Step:
        return forward_and_backward(attend, *(random(*shape) for _ in range(3)))

    steps = {
        "sdpa_s8192_causal_flash": step(causal_flash, 2, 16, 8192, 128),
        "sdpa_default": step(sdpa, 8, 16, 2048, 128),
        "sdpa_swapped_layout": step(sdpa, 8, 2048, 16, 128),
    }
    record(folder, steps)


def eager_gpt(folder: Path) -> None:
    record(folder, {"eager_gpt": partial(GptTraining(4, 2048, layers=2).step, "eager")}, stacks=True)


def gpt(folder: Path) -> None:
    training = GptTraining(8, 4096, layers=2)
    steps = {
        "gpt_mask": partial(training.step, "mask"),
        "gpt_efficient": partial(training.step, "efficient"),
        "gpt_loader": loading(partial(training.step, "default"), training.tokens, delay_ms=50),
    }
    record(folder, steps)


GROUPS: dict[str, Callable[[Path], None]] = {
    "vit_b512": partial(vit, 512, ["flash", "cudnn"]),
    "vit_b8": partial(vit, 8, ["flash", "math"]),
    "short": short,
    "fa2": fa2,
    "kernels": kernels,
    "eager_gpt": eager_gpt,
    "gpt": gpt,
}


def publish(recorded: Path, folder: Path) -> None:
    """Compress a trace tightly, without the name and the paths of the machine."""
    text = gzip.decompress(recorded.read_bytes()).decode()
    text = re.sub(r'\s*"host_name": "[^"]*",', "", text)
    text = re.sub(r'("kernel_file": ")[^"]*/', r"\1", text)
    for prefix in (sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"), ROOT):
        text = text.replace(f"{prefix}/", "")
    (folder / recorded.with_suffix(".xz").name).write_bytes(lzma.compress(text.encode()))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-o", dest="folder", type=Path, default=ROOT / "sample_traces", metavar="DIR")
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(GROUPS))
    parser.add_argument("--here", action="store_true", help="record one group in this process, and leave it raw")
    args = parser.parse_args()
    if unknown := set(args.groups) - set(GROUPS):
        parser.error(f"unknown group: {', '.join(sorted(unknown))}")
    if args.here:
        GROUPS[args.groups[0]](args.folder)
        return 0
    args.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
        # A process for each group, since one that has been profiled stays slower.
        command = [sys.executable, __file__, "--here", "-o", scratch]
        failed = [group for group in args.groups or GROUPS if subprocess.run([*command, group], check=False).returncode]
        list(pool.map(partial(publish, folder=args.folder), Path(scratch).glob("*.json.gz")))
    if failed:
        print("Failed:", *failed, file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
