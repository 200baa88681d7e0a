"""For each fix that `try` can apply: what rules it out in the baseline, and how a trace shows that it took effect."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from traceattn.causes.known.fused_optimizer import UNSAFE_UNDER_SCALER
from traceattn.report.records import Call
from traceattn.trials.inputs import NOT_ALL_CAUSAL
from traceattn.trials.signs import Signs

_NO_GPU = "it needs a CUDA GPU"


@dataclass(frozen=True)
class Effect:
    ruled_out: Callable[[Signs], str | None]  # by the baseline. It must be certain, as the fix is then not run.
    shown: Callable[[Signs, Signs], bool]  # by the baseline and the trial
    needs_gpu: bool = False
    caveat: Callable[[Signs], str | None] = lambda new: None  # what to know of a measured row, from the trial
    # Why it could corrupt this training, even in a run whose losses agree, and beside any other fix.
    harm: Callable[[Signs], str | None] = lambda base: None
    rounds: Literal["model", "weights", "nothing"] = "model"  # whose arithmetic it may change
    changes_loading: bool = False


def _calls(signs: Signs, which: Callable[[Call], object]) -> float:
    return sum(call.count for call in signs.attention if which(call))


def _fewer_calls(which: Callable[[Call], object], if_none: str) -> Effect:
    return Effect(
        ruled_out=lambda base: None if _calls(base, which) else if_none,
        shown=lambda base, new: _calls(new, which) < _calls(base, which),
    )


def _causal_masks() -> Effect:
    fewer_masks = _fewer_calls(lambda call: call.shape.masked, "no SDPA call is given a mask")
    return replace(fewer_masks, harm=lambda base: NOT_ALL_CAUSAL if base.has_only_other_masks else None)


def _backend(backend: str, name: str) -> Effect:
    def ruled_out(base: Signs) -> str | None:
        others = [call for call in base.attention if runs_elsewhere(call)]
        if not others:
            return f"SDPA runs on {name} already" if _calls(base, runs_there) else "the step makes no SDPA call"
        refusals = [
            one.reason
            for call in others
            for one in call.alternatives
            if one.backend == backend and one.status == "ruled-out" and one.recorded
        ]
        return f"{name} refuses these calls: {refusals[0]}" if len(refusals) == len(others) else None

    def runs_there(call: Call) -> bool:
        return call.backend == backend

    def runs_elsewhere(call: Call) -> bool:
        return call.backend.startswith("sdpa-") and not runs_there(call)

    def caveat(new: Signs) -> str | None:
        remedy = "list the other backends after it, with set_priority=True"
        return f"{name} refused some calls, so {remedy}" if _calls(new, runs_elsewhere) else None

    return Effect(
        ruled_out, lambda base, new: _calls(new, runs_there) > _calls(base, runs_there), needs_gpu=True, caveat=caveat
    )


def _nothing_in_fp32(base: Signs) -> str | None:
    return None if "fp32" in base.products or None in base.products else "no matmul or convolution runs in fp32"


def _no_channels_first(base: Signs) -> str | None:
    if base.channels_first_convolutions:
        return None
    return "the convolutions are channels-last already" if base.channels_last_convolutions else "there is no Conv2d"


def _nothing_to_fuse(base: Signs) -> str | None:
    if not base.optimizer_steps:
        return "the step has no optimizer"
    return "the optimizer is fused already" if base.fused_updates and base.optimizer_steps <= 1 else None


def _nothing_recomputed(base: Signs) -> str | None:
    # Compiled code can recompute under other ops' names.
    return None if base.recomputed_ops or base.compiled_graphs else "the backward pass recomputes nothing"


EFFECTS = {
    "sdpa": _fewer_calls(
        lambda call: not call.fused and not call.backend.startswith("sdpa-"), "no attention is written by hand"
    ),
    "is-causal": _causal_masks(),
    "contiguous-mask": _fewer_calls(lambda call: call.backend == "sdpa-math", "no SDPA call falls to the math backend"),
    "cudnn": _backend("sdpa-cudnn", "cuDNN"),
    "flash": _backend("sdpa-flash", "flash"),
    "tf32": Effect(_nothing_in_fp32, lambda base, new: new.product_kernels != base.product_kernels, needs_gpu=True),
    "bf16": Effect(_nothing_in_fp32, lambda base, new: new.products.get("bf16", 0) > base.products.get("bf16", 0)),
    "channels-last": Effect(
        _no_channels_first, lambda base, new: new.channels_last_convolutions > base.channels_last_convolutions
    ),
    "compile": Effect(lambda base: None, lambda base, new: new.compiled_graphs not in (0, base.compiled_graphs)),
    "graphs": Effect(
        lambda base: None,
        lambda base, new: new.graph_launches > base.graph_launches,
        needs_gpu=True,
        caveat=lambda new: "the prediction is for the whole step in one CUDA graph, but this captures only the model",
    ),
    "fused-optimizer": Effect(
        _nothing_to_fuse,
        lambda base, new: new.fused_updates > base.fused_updates,
        harm=lambda base: UNSAFE_UNDER_SCALER if base.has_scaled_momentum else None,
        rounds="weights",
    ),
    "no-recompute": Effect(
        _nothing_recomputed,
        lambda base, new: sum(new.products.values()) < sum(base.products.values()),
        rounds="nothing",
    ),
    "no-data-wait": Effect(
        lambda base: None if base.uses_loader else "the step reads no torch DataLoader",
        lambda base, new: new.uses_loader_workers,
        rounds="nothing",
        changes_loading=True,
    ),
}


def why_ruled_out(fix: str, base: Signs) -> str | None:
    effect = EFFECTS[fix]
    if effect.needs_gpu and not base.on_gpu:
        return _NO_GPU
    return effect.ruled_out(base) if base.shows_ops else None
