"""Notes the calls that every step makes: of the model, the backward pass, checkpointing and the like."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from traceattn.recorder.attribution.call_log import LOG, Values, caller_of
from traceattn.recorder.attribution.script_calls import built_at


class StepCalls:
    """Its `watchers` are for the line tracer of the extra step."""

    def __init__(self) -> None:
        self._outermost: FrameType | None = None

    @property
    def watchers(self) -> dict[str, Callable[[FrameType, str], None]]:
        return {
            "_wrapped_call_impl": self._on_module,
            "backward": _noting("backward", "torch.autograd"),
            "checkpoint": _noting("checkpoint", "torch.utils.checkpoint"),
            "sdpa_kernel": _noting("sdpa-kernel", "torch.nn.attention"),
            "__next__": _on_batch,
        }

    def _on_module(self, frame: FrameType, event: str) -> None:
        if event == "return":
            self._outermost = None if frame is self._outermost else self._outermost
            return
        module = frame.f_locals.get("self")
        # Checkpointing calls a model's layers again in the backward pass.
        if not isinstance(module, torch.nn.Module) or torch._C._current_graph_task_id() != -1:
            return
        if isinstance(module, torch.nn.MultiheadAttention):
            needs_weights = frame.f_locals["kwargs"].get("need_weights", len(frame.f_locals["args"]) < 5)
            LOG.note("multihead-attention", "", caller_of(frame, module), need_weights=bool(needs_weights))
        # Losses and transforms are modules too, but have no weights.
        if self._outermost is None and next(module.parameters(), None) is not None:
            self._outermost = frame
            LOG.note("forward", type(module).__name__, caller_of(frame, module), trains=torch.is_grad_enabled())
            _note_model(module)


def _note_model(module: torch.nn.Module) -> None:
    is_compiled = False
    while isinstance(module, torch.nn.parallel.DistributedDataParallel) or hasattr(module, "_orig_mod"):
        is_compiled |= "_orig_mod" in module._modules
        module = module._modules.get("_orig_mod") or module.module
    is_compiled |= hasattr(vars(module).get("_compiled_call_impl"), "_torchdynamo_orig_callable")
    if caller := built_at(module):
        LOG.note("model", type(module).__name__, caller, compiled=is_compiled, **_model_values(module))


def _model_values(model: Any) -> Values:
    values: Values = {"is_torchs_class": type(model).forward.__module__.startswith("torch.nn.modules.")}
    if (config := getattr(model, "config", None)) is not None and hasattr(config, "_attn_implementation"):
        values["attn_implementation"] = str(config._attn_implementation)
        values["supports_sdpa"] = bool(getattr(model, "_supports_sdpa", False))
        values["has_cache"] = hasattr(config, "get_text_config") and hasattr(config.get_text_config(), "use_cache")
    if "timm" in sys.modules:
        values["timm_unfused"] = any(vars(one).get("fused_attn") is False for one in model.modules())
    return values


def _noting(kind: str, package: str) -> Callable[[FrameType, str], None]:
    def watch(frame: FrameType, event: str) -> None:
        if event == "call" and frame.f_globals.get("__name__") == package and torch._C._current_graph_task_id() == -1:
            above = frame.f_back
            if above and above.f_globals.get("__name__") == "torch._tensor":
                above = above.f_back
            LOG.note(kind, "", caller_of(above), **(_switches() if kind == "backward" else {}))

    return watch


def _switches() -> Values:
    """A `with` may switch these on for the passes alone."""
    return {"anomaly": torch.is_anomaly_enabled(), "deterministic": torch.are_deterministic_algorithms_enabled()}


def _on_batch(frame: FrameType, event: str) -> None:
    if event == "call" and frame.f_globals.get("__name__") == "torch.utils.data.dataloader":
        iterator = frame.f_locals["self"]
        if hasattr(iterator, "_dataset"):
            LOG.note("batch", type(iterator._dataset).__name__, caller_of(frame, iterator))
