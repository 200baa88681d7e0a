"""Which framework runs a training, so that a fix can be put in its terms."""

import re
from collections.abc import Mapping, Sequence
from typing import Literal

from traceattn.timeline.model import Timeline
from traceattn.trace.formats.recording import ScriptCall, Value

Framework = Literal["plain", "trainer", "lightning", "accelerate"]

# Trainer makes an Accelerator of its own, so it goes first.
_IN_ORDER: tuple[Framework, ...] = ("trainer", "lightning", "accelerate")
CLASS_NAMES = {"trainer": "TrainingArguments", "lightning": "Trainer", "accelerate": "Accelerator"}
_FRAMES: dict[Framework, str] = {
    "trainer": r"transformers/trainer\.py",
    "lightning": r"(lightning/pytorch|pytorch_lightning)/",
    "accelerate": r"accelerate/accelerator\.py",
}
_LIGHTNING_RANGE = r"^\[pl\]|^\[(Strategy|LightningModule)\]"


def framework_of_calls(calls: Sequence[ScriptCall]) -> Framework:
    """A script may parse TrainingArguments and run a loop of its own, so Trainer counts only if it calls the model."""
    callers = {call.library for call in calls if call.kind in ("forward", "backward")}
    kinds = {call.kind for call in calls} - ({"trainer"} if callers <= {None} and callers else set())
    return next((name for name in _IN_ORDER if name in kinds), "plain")


def framework_of(timeline: Timeline) -> Framework:
    """What the recorder saw, or else what the trace's frames, lines and ranges point to."""
    recording = timeline.trace.header.recording
    if recording and (framework := framework_of_calls(recording.calls)) != "plain":
        return framework
    if len(timeline.annotations.named(_LIGHTNING_RANGE)):
        return "lightning"
    sites = recording.origins.sites if recording and recording.origins else ()
    lines = "\n".join(f"{site.source} {site.library_source}" for site in sites)
    for name in _IN_ORDER:
        if len(timeline.frames.named(_FRAMES[name])) or re.search(_FRAMES[name], lines):
            return name
    return "plain"


def call_text(timeline: Timeline, framework: Framework, arguments: Mapping[str, str]) -> str:
    """Such as `SFTConfig(..., bf16=True)  # train.py:31`."""
    call = next(iter(recorded_calls(timeline, framework)), None)
    name = call.name if call and call.name.isidentifier() else CLASS_NAMES[framework]
    text = f"{name}(..., {', '.join(f'{name}={code}' for name, code in arguments.items())})"
    return f"{text}  # {call.source}" if call and call.source else text


def recorded_calls(timeline: Timeline, kind: str) -> list[ScriptCall]:
    recording = timeline.trace.header.recording
    return [call for call in recording.calls if call.kind == kind] if recording else []


def switched_on_by(timeline: Timeline, *kinds: str) -> list[ScriptCall]:
    """The calls that turned such a switch on, those in the user's own code first."""
    calls = [call for kind in kinds for call in recorded_calls(timeline, kind) if call.values.get("on") and call.source]
    return sorted(calls, key=lambda call: call.library is not None)


def calls_in_steps(calls: Sequence[ScriptCall]) -> list[ScriptCall]:
    """Of the calls that the recorder counts, those that recur, the costliest first. A single one may end an epoch."""
    return sorted((call for call in calls if call.number("calls") > 1), key=lambda call: -call.number("total_ms"))


def loader_workers(timeline: Timeline) -> float | None:
    """Of the loaders that the steps read. None where the recorder saw none."""
    read = {call.name for call in recorded_calls(timeline, "batch")}
    loaders = [call for call in recorded_calls(timeline, "loader") if call.values.get("dataset") in read]
    return max((call.number("num_workers") for call in loaders), default=None)


def is_on_in_passes(timeline: Timeline, switch: str) -> bool:
    """As the recorder found `anomaly` or `deterministic` when the backward pass began."""
    return any(call.values.get(switch) for call in recorded_calls(timeline, "backward"))


def recorded_setting(timeline: Timeline, name: str) -> Value:
    """None where the recorder did not note it."""
    recording = timeline.trace.header.recording
    return recording.settings.get(name) if recording else None
