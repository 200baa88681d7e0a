"""The top-level keys around the events."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

import msgspec

from traceattn.errors import TraceError
from traceattn.trace.formats.recording import FORMAT_VERSION, KEY, Recorded
from traceattn.trace.limits import MAX_EVENT_BYTES
from traceattn.trace.scanner import TOO_LARGE

OVERWRITTEN = (
    "several traces were written over one another here, as when all ranks export to one path. "
    "Give each rank a file of its own and record again."
)
PROFILER_OPTIONS = ("record_shapes", "with_stack", "with_modules", "with_flops", "profile_memory")
NSIGHT = "nsight-systems"  # stands among the versions of a trace that it recorded
UNTRACED_GRAPH = "CUDA graph"  # the name of one whole replay, where Nsight Systems did not trace the kernels in it
EARLIER_LAUNCH = "launch before the capture"  # stands for the call that Nsight Systems began too late to see
VERSION_KEYS = {
    "nsight_systems_version": NSIGHT,
    "cuda_runtime_version": "cuda-runtime",
    "cuda_driver_version": "cuda-driver",
    "cupti_version": "cupti",
    "hip_runtime_version": "hip-runtime",
}
KEPT_KEYS = (
    "traceEvents",
    "schemaVersion",
    "deviceProperties",
    "distributedInfo",
    KEY,
    *PROFILER_OPTIONS,
    *VERSION_KEYS,
)
_USED_KEYS = (*KEPT_KEYS, "baseTimeNanoseconds", "host_name", "traceName")


@dataclass(frozen=True)
class Device:
    name: str = ""
    compute_capability: tuple[int, int] | None = None  # NVIDIA only: AMD's 9 does not mean Hopper
    memory_bytes: int | None = None


@dataclass(frozen=True)
class Header:
    devices: dict[str, Device] = field(default_factory=dict)  # by id
    rank: int | None = None
    world_size: int | None = None
    base_time_ns: int = 0
    options: tuple[str, ...] = ()
    versions: dict[str, str] = field(default_factory=dict)
    recording: Recorded | None = None
    keys: tuple[str, ...] = ()  # every top-level key
    identities: tuple[str, ...] = ()  # the values of those that name a host or a user
    trace_name: str = ""  # the path that it was written to
    repaired: bool = False

    @property
    def is_nsight(self) -> bool:
        return NSIGHT in self.versions


def parse_header(head: bytes, tail: bytes) -> Header:
    """`head` ends with the opening bracket of the events, and `tail` begins after the closing one."""
    text = (head + b"]" + tail).decode("utf-8", "replace")
    repaired = False
    try:
        top = json.loads(text, strict=False)
    except (ValueError, RecursionError):
        if re.search(rb'"traceEvents"\s*:\s*\[|"ph"\s*:\s*"[XMsfi]"|"traceName"\s*:(?s:.*)"traceName"\s*:', tail):
            raise TraceError(OVERWRITTEN) from None
        if len(tail) > MAX_EVENT_BYTES:
            raise TraceError(f"the text after its events {TOO_LARGE}") from None
        top, repaired = _salvage(text), True
    if not isinstance(top, dict):
        return Header()
    job = _of_type(top.get("distributedInfo"), dict) or {}
    recording = _recording(top.get(KEY))
    versions = {label: _version(top[key]) for key, label in VERSION_KEYS.items() if key in top}
    return Header(
        devices=_devices(top),
        rank=_count(job.get("rank")),
        world_size=_count(job.get("world_size")),
        base_time_ns=_count(top.get("baseTimeNanoseconds")) or 0,
        options=tuple(option for option in PROFILER_OPTIONS if top.get(option)),
        versions=versions | (recording.versions if recording else {}),
        recording=recording,
        keys=tuple(top),
        identities=tuple(
            value for key, value in top.items() if isinstance(value, str) and re.search("(?i)host|user", key)
        ),
        trace_name=_of_type(top.get("traceName"), str) or "",
        repaired=repaired,
    )


def _of_type(value: Any, kind: type) -> Any:
    return value if isinstance(value, kind) else None


def _version(value: Any) -> str:
    """Re-saving can turn 13000 into 13000.0."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)[:40]


def _count(value: Any) -> int | None:
    try:
        count = msgspec.convert(value, int, strict=False)
    except (msgspec.ValidationError, UnicodeError):
        return None
    return count if 0 <= count < 1 << 62 else None


def _salvage(text: str) -> dict[str, Any]:
    """The keys that matter, each parsed alone, so that a broken log line between them costs nothing."""
    found = {}
    for key in _USED_KEYS:
        if match := re.search(rf'"{key}"\s*:\s*', text):
            try:
                found[key] = json.JSONDecoder(strict=False).raw_decode(text, match.end())[0]
            except (ValueError, RecursionError):
                continue
    return found


def _devices(top: dict[str, Any]) -> dict[str, Device]:
    devices = {}
    for index, entry in enumerate(_of_type(top.get("deviceProperties"), list) or []):
        if isinstance(entry, dict):
            name = (_of_type(entry.get("name"), str) or "").encode("utf-8", "replace").decode()
            major, minor = _count(entry.get("computeMajor")), _count(entry.get("computeMinor"))
            nvidia = bool(name) and "AMD" not in name and "hip_runtime_version" not in top
            capability = (major, minor or 0) if nvidia and major else None
            devices[str(entry.get("id", index))] = Device(name, capability, _count(entry.get("totalGlobalMem")))
    return devices


def _recording(value: Any) -> Recorded | None:
    if not isinstance(value, dict):
        return None
    if (_count(value.get("version")) or 0) > FORMAT_VERSION:
        raise TraceError("it was recorded by a newer traceattn, in a format that this one cannot read. Upgrade.")
    try:
        recording = msgspec.convert(value, Recorded, strict=False)
    except (msgspec.ValidationError, UnicodeError):
        return None
    costs_ns = (recording.profiler_op_ns or 0, recording.profiler_launch_ns or 0)
    times = (*recording.step_ms, *recording.host_issue_ms, *recording.data_wait_ms, *costs_ns)
    sane = all(0 <= time < 1e9 for time in times) and all(0 <= call.density <= 1 for call in recording.flex)
    return recording if sane else None
