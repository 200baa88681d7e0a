"""Reading one export. It also holds the command, its output and its environment, none of which is taken."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from traceattn.errors import TraceError
from traceattn.files import scratch_folder
from traceattn.trace.events import Events
from traceattn.trace.header import NSIGHT, Device, Header
from traceattn.trace.nsight.database import DAMAGED, NOT_AN_EXPORT, Export, opened
from traceattn.trace.nsight.tables import read_events
from traceattn.trace.source import Source

_VERSION = re.compile(r"\d{1,6}(\.\d{1,6}){0,4}")
# The entries that name the host or the user, which `share` then removes wherever else they stand.
_IDENTITY = re.compile(r"EXPORT_(HOST|USER)|Hostname|DEVICE_DISPLAY_NAME|PROCESS_\d+:USER_NAME")
_METADATA_TABLES = ("META_DATA_EXPORT", "META_DATA_CAPTURE", "TARGET_INFO_SYSTEM_ENV")


def read_export(source: Source) -> tuple[Events, Header]:
    with _local_file(source) as path, opened(path) as export:
        if not export.is_nsight:
            raise TraceError(NOT_AN_EXPORT)
        events = read_events(export)
        return events, _header(export, has_shapes=len(events.input_texts) > 1)


@contextmanager
def _local_file(source: Source) -> Iterator[Path]:
    """SQLite reads only a plain local file, so any other is first copied to a temporary one."""
    if source.plain_path:
        yield source.plain_path
        return
    with scratch_folder() as folder:
        copy = folder / "export.sqlite"
        with copy.open("wb") as file:
            file.writelines(source.chunks())
        if source.damage:
            raise TraceError(DAMAGED.format("it cannot be decompressed to its end"))
        yield copy


def _header(export: Export, *, has_shapes: bool) -> Header:
    exported = dict(export.rows("META_DATA_EXPORT", [], ["name", "value"]))
    version = _VERSION.match(exported.get("EXPORT_PRODUCT_VERSION", ""))
    entries = (entry for table in _METADATA_TABLES for entry in export.rows(table, [], ["name", "value"]))
    (began_ns,) = next(export.rows("TARGET_INFO_SESSION_START_TIME", ["utcEpochNs"]), (0,))
    return Header(
        devices=_devices(export),
        base_time_ns=began_ns if 0 < began_ns < 1 << 62 else 0,
        options=("record_shapes",) if has_shapes else (),
        versions={NSIGHT: version[0] if version else "unknown"},
        identities=tuple(value for name, value in entries if _IDENTITY.fullmatch(name)),
    )


def _devices(export: Export) -> dict[str, Device]:
    """By the number that CUDA gives each, which CUDA_VISIBLE_DEVICES makes differ from the table's own."""
    gpus = {
        gpu: Device(name, (major, max(minor, 0)) if major > 0 else None, memory_bytes if memory_bytes > 0 else None)
        for gpu, major, minor, memory_bytes, name in export.rows(
            "TARGET_INFO_GPU", ["id", "computeMajor", "computeMinor", "totalMemory"], ["name"]
        )
    }
    numbers = export.rows("TARGET_INFO_CUDA_DEVICE", ["cudaId", "gpuId"])
    if by_number := {str(number): gpus[gpu] for number, gpu in numbers if gpu in gpus}:
        return by_number
    are_alike = len({device.name for device in gpus.values()}) == 1
    return {str(gpu): device for gpu, device in gpus.items()} if are_alike else {}
