"""Why SDPA ran the backend that it did. The trace records the winner and never the reason, so this is inference,
unless the recorder asked torch."""

import msgspec

from traceattn.attention.obstacles import CUDNN, EFFICIENT, FLASH, FUSED_BACKENDS, Obstacle, Platform, obstacles_to
from traceattn.attention.shape import Shape
from traceattn.trace.formats.recording import Recorded, SdpaCall

MATH = "sdpa-math"
_UNEXPLAINED = "nothing in the trace rules it out, so it was switched off or is later in this torch version's order"
_COMPILED_AWAY = Obstacle(
    "unknown", "torch.compile left no trace of SDPA's arguments", "record without torch.compile to see why", False
)


class Alternative(msgspec.Struct, frozen=True):
    """A backend that did not run."""

    backend: str
    status: str  # ruled-out, disabled, or eligible (nothing known rules it out)
    reason: str
    remedy: str | None  # None also where this backend is the slower one
    recorded: bool  # torch's own answer, and not an inference
    obstacles: tuple[Obstacle, ...] = ()

    def can_run_without(self, *codes: str) -> bool | None:
        """Whether it would take the call once these obstacles are gone. None where the trace cannot tell."""
        left = [obstacle for obstacle in self.obstacles if obstacle.code not in codes]
        if any(obstacle.certain for obstacle in left):
            return False
        return None if left else True


def is_faster(backend: str, than: str, platform: Platform) -> bool:
    """By the order that torch itself prefers where its cuDNN is recent."""
    order = (CUDNN, FLASH, EFFICIENT, MATH) if platform.is_hopper_or_blackwell else (FLASH, CUDNN, EFFICIENT, MATH)
    return order.index(backend) < order.index(than)


def recorded_calls(shape: Shape, recording: Recorded | None) -> list[SdpaCall]:
    """The calls of this shape that the recorder saw."""
    query = tuple(size for size in (shape.batch, shape.heads, shape.q_len, shape.head_dim) if size is not None)
    key = (query, (shape.kv_len,), shape.dtype, shape.causal, bool(shape.masked))
    calls = recording.sdpa if recording else ()
    return [call for call in calls if (call.query, call.key[-2:-1], call.dtype, call.causal, call.masked) == key]


def with_recorded_mask(shape: Shape, recording: Recorded | None) -> Shape:
    """With the kind of its mask, if the recorder saw just one kind in the calls of this shape."""
    kinds = {call.mask for call in recorded_calls(shape, recording)}
    if shape.mask is None or len(kinds) != 1:
        return shape
    return msgspec.structs.replace(shape, mask=msgspec.structs.replace(shape.mask, kind=kinds.pop()))


def alternatives(backend: str, shape: Shape, platform: Platform, recording: Recorded | None) -> tuple[Alternative, ...]:
    """For a dense SDPA call, what stood in the way of each other fused backend."""
    if backend not in (*FUSED_BACKENDS, MATH) or not shape.is_known or shape.is_varlen:
        return ()
    probes = recorded_calls(shape, recording)
    probe = next((call for call in probes if call.chosen == backend), probes[0] if probes else None)
    if platform.is_cpu:
        others: tuple[str, ...] = (FLASH,) if probe else ()  # the rules here are those of GPUs
    else:
        others = FUSED_BACKENDS if platform.is_nvidia else (FLASH, EFFICIENT)
    return tuple(_alternative(other, backend, shape, platform, probe) for other in others if other != backend)


def _alternative(other: str, ran: str, shape: Shape, platform: Platform, probe: SdpaCall | None) -> Alternative:
    obstacles = () if platform.is_cpu else obstacles_to(other, shape, platform)
    if ran == MATH and shape.masked is None and shape.causal is None:
        obstacles += (_COMPILED_AWAY,)
    if probe:
        obstacles = _as_torch_answered(obstacles, probe.refused.get(other))
    certain = [obstacle for obstacle in obstacles if obstacle.certain]
    reasons = [obstacle.reason for obstacle in certain or obstacles]
    if probe and other not in probe.enabled:
        status, reasons = "disabled", ["it was switched off", *reasons]
    elif certain:
        status = "ruled-out"
    elif probe:
        status, reasons = "eligible", [f"it could run, but torch prefers {ran} here"]
    else:
        status, reasons = "eligible", reasons or [_UNEXPLAINED]
    remedy = _remedy(other, obstacles) if is_faster(other, ran, platform) else None
    return Alternative(other, status, "; ".join(reasons), remedy, probe is not None, obstacles)


def _as_torch_answered(inferred: tuple[Obstacle, ...], refusal: str | None) -> tuple[Obstacle, ...]:
    """torch's answer settles whether there is an obstacle. It names at most one, and for some it gives no words."""
    if refusal is None:
        return ()
    if any(obstacle.certain for obstacle in inferred):
        return inferred
    return (Obstacle("refused", refusal), *inferred)


def _remedy(backend: str, obstacles: tuple[Obstacle, ...]) -> str | None:
    """None if an obstacle has no remedy, since removing the others would then change nothing."""
    if certain := [obstacle.remedy for obstacle in obstacles if obstacle.certain]:
        return "; ".join(dict.fromkeys(filter(None, certain))) if all(certain) else None
    member = backend.removeprefix("sdpa-").upper() + "_ATTENTION"
    fallbacks = "".join(f", and if torch refuses, {one.remedy}" for one in obstacles if one.remedy)
    return f"select it with torch.nn.attention.sdpa_kernel(SDPBackend.{member}){fallbacks}"
