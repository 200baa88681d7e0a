"""Makes large traces from a sample, by repeating its steps."""

import lzma
import re
from pathlib import Path

import numpy as np

SAMPLES = Path(__file__).parent.parent / "sample_traces"

# The whole numbers that must move with each copy. 0 is no id, and stays.
_MOVED = re.compile(rb'("ts": ?|"(?:correlation|id|External id|Sequence number)": ?|ProfilerStep#)([1-9]\d*)')


def write_tiled(sample: str, target: Path, megabytes: float, rank: int = 0) -> Path:
    """The text is kept as the profiler wrote it, since its layout decides how fast it reads."""
    text = lzma.decompress((SAMPLES / f"{sample}.json.xz").read_bytes())
    opening, closing = text.index(b"[", text.index(b'"traceEvents"')) + 1, text.rindex(b"]")
    pieces = _MOVED.split(text[opening:closing].rstrip())
    keys, numbers = np.array(pieces[1::3]), np.array(list(map(int, pieces[2::3])))
    is_time, is_step = np.char.startswith(keys, b'"ts"'), keys == b"ProfilerStep#"
    strides = np.full(len(numbers), numbers[~is_time].max() + 1)
    for kind in (is_time, is_step):
        strides[kind] = np.ptp(numbers[kind]) + 1
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.open("wb") as file:
        file.write(re.sub(rb'"rank": ?0', b'"rank": %d' % rank, text[:opening]))
        for copy in range(max(1, round(megabytes * 1e6 / len(text)))):
            pieces[2::3] = [b"%d" % number for number in (numbers + copy * strides).tolist()]
            file.write(b"," * bool(copy) + b"".join(pieces))
        file.write(text[closing:])
    return target
