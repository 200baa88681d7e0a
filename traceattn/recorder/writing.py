"""Turns a finished profile into a trace file."""

import gzip
import json
import lzma
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO

from traceattn.errors import TraceError
from traceattn.files import atomic_write, scratch_folder

CHUNK_BYTES = 1 << 20
TAIL_BYTES = 64


def write_trace(profile: Any, path: Path, keys: Mapping[str, object], renamed: Mapping[str, str]) -> None:
    """Export `profile` with `keys` at the top of the file, and the events named in `renamed` under new names."""
    with scratch_folder() as scratch:
        exported = scratch / "trace.json"
        profile.export_chrome_trace(str(exported))
        _check_export(exported)
        with exported.open("rb") as source, atomic_write(path) as file, compressor(file, path) as target:
            _copy(source, target, keys, {**renamed, str(exported): path.name})


def _check_export(exported: Path) -> None:
    """When the disk is full Kineto raises nothing, and leaves no file or half of one."""
    if exported.exists():
        with exported.open("rb") as file:
            file.seek(max(0, exported.stat().st_size - TAIL_BYTES))
            if file.read().rstrip().endswith(b"}"):
                return
    raise TraceError(
        f"torch could not export the whole profile to {exported.parent.parent}. Free some space there, or set TMPDIR."
    )


def compressor(file: BinaryIO, path: Path) -> AbstractContextManager[Any]:
    """Compress as the suffix of `path` says, at levels that do not hold up the training for long."""
    suffix = path.suffix.lower()
    if suffix == ".gz":
        return gzip.GzipFile(filename="", mode="wb", fileobj=file, compresslevel=4, mtime=0)
    if suffix == ".xz":
        return lzma.LZMAFile(file, "wb", preset=2)
    if suffix == ".zst":
        import zstandard

        return zstandard.ZstdCompressor().stream_writer(file, closefd=False)
    return nullcontext(file)


def _copy(source: BinaryIO, target: BinaryIO, keys: Mapping[str, object], renamed: Mapping[str, str]) -> None:
    replacements = [(json.dumps(old).encode(), json.dumps(new).encode()) for old, new in renamed.items()]
    # HTA finds the rank by matching `"rank": N`, space included, so these keys are not written compactly.
    added = "".join(f"\n  {json.dumps(key)}: {json.dumps(value)}," for key, value in keys.items()).encode()
    # Chunks end with a line, so that no name is cut in two.
    while chunk := source.read(CHUNK_BYTES) + source.readline():
        for old, new in replacements:
            chunk = chunk.replace(old, new)
        if added:
            chunk, added = chunk.replace(b"{", b"{" + added, 1), b""
        target.write(chunk)
