"""Notes what no trace holds: where the script builds things, how it set them up, and the process's switches.

What happens once is noted by wrappers. What happens in every step is noted only in the extra step, which is not timed,
by the line tracer. So the timed steps pay nothing, and torch.compile meets no wrapper of ours.
"""

import functools
import gc
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch.nn.modules import module as modules

from traceattn.processes import all_usable_cores
from traceattn.recorder.attribution.call_log import LOG, Caller, Values, caller_of
from traceattn.recorder.attribution.dataset_lines import DatasetLines
from traceattn.recorder.attribution.full_collections import FullCollections
from traceattn.recorder.attribution.graph_breaks import graph_breaks
from traceattn.recorder.importing import after_import
from traceattn.recorder.patching import wrapped
from traceattn.trace.formats.recording import GC_RANGE

TRAINING_ARGUMENTS = (
    "bf16", "fp16", "tf32", "torch_compile", "gradient_checkpointing", "optim", "dataloader_num_workers",
    "dataloader_pin_memory", "per_device_train_batch_size", "gradient_accumulation_steps", "logging_nan_inf_filter",
    "ddp_find_unused_parameters", "full_determinism", "torch_empty_cache_steps", "use_liger_kernel",
    "activation_checkpointing",
)  # fmt: skip
_LIGHTNING_TRAINER = ("precision", "gradient_clip_val", "accumulate_grad_batches")
_LOADER = ("num_workers", "pin_memory", "batch_size", "persistent_workers")
_BACKENDS = {"cudnn-benchmark": "benchmark", "cudnn-deterministic": "deterministic"}
_IN_EVERY_STEP = ("gc", "empty-cache")
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")  # of a container: microseconds of running in each period, and the period

_hooks: ExitStack | None = None
_built_at: dict[int, tuple[type, Caller]] = {}  # by the id of a module
_dataset_lines: DatasetLines | None = None
_collections = FullCollections()
_steps = 0


@contextmanager
def noting_calls() -> Iterator[None]:
    """It may be entered again while it is in force."""
    global _hooks, _steps, _dataset_lines, _collections
    if _hooks is not None:
        yield
        return
    LOG.forget()
    with ExitStack() as hooks:
        _hooks, _steps, _dataset_lines, _collections = hooks, 0, DatasetLines(), FullCollections()
        LOG.gatherers = [_dataset_lines.stop, _collections.calls, graph_breaks]
        try:
            _wrap_torch(hooks)
            _wrap_frameworks()
            hooks.enter_context(_dataset_lines.watching())
            hooks.enter_context(_collections.watching())
            yield
        finally:
            _hooks = None
            _built_at.clear()


def count_step() -> None:
    """What the script collected or freed before its first step is part of its set-up."""
    global _steps
    if not _steps:
        LOG.forget(*_IN_EVERY_STEP)
    _steps += 1
    _collections.count_step()


def end_timed_steps() -> None:
    """The datasets are then sampled until the calls are next read."""
    _collections.stop()
    if _hooks is not None and _dataset_lines is not None:
        _dataset_lines.start()


def _cores() -> int:
    with suppress(OSError, ValueError):  # there is no such limit
        quota_us, period_us = map(int, _CPU_QUOTA.read_text().split())
        return min(all_usable_cores(), math.ceil(quota_us / period_us))
    return all_usable_cores()


def settings() -> Values:
    local_ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    found: Values = {
        "anomaly_detection": torch.is_anomaly_enabled(),
        "deterministic_algorithms": torch.are_deterministic_algorithms_enabled(),
        "automatic_gc": gc.isenabled(),
        "threads": torch.get_num_threads(),
        "cores": _cores(),
        "local_ranks": int(local_ranks) if local_ranks.isdecimal() else 1,
    }
    if torch.cuda.is_initialized():
        found["cudnn_benchmark"] = torch.backends.cudnn.benchmark
        found["cudnn_deterministic"] = torch.backends.cudnn.deterministic
        found["launch_blocking"] = os.environ.get("CUDA_LAUNCH_BLOCKING") == "1"
        with suppress(RuntimeError):  # torch refuses to say if its old and new switches were mixed
            found["matmul_precision"] = torch.get_float32_matmul_precision()
    return found


def _plain(subject: object, names: tuple[str, ...]) -> Values:
    values = {name: getattr(subject, name, None) for name in names if hasattr(subject, name)}
    values = {name: getattr(value, "value", value) for name, value in values.items()}  # of an enum
    return {name: value for name, value in values.items() if value is None or type(value) in (bool, int, float, str)}


def _after(note: Callable[..., object]) -> Callable[[Any], Any]:
    """Calls `note` with the arguments of each call that succeeds. No fault of ours may reach the script."""

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def noted(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if not torch.compiler.is_compiling():
                with suppress(Exception):
                    note(*args, **kwargs)
            return result

        return noted

    return wrap


def _built(kind: str, read: Callable[[Any], Values], *, later: bool = False) -> Callable[[Any], Any]:
    def note(subject: object, /, *_: object, **__: object) -> None:
        entry = LOG.note(kind, type(subject).__name__, caller_of(sys._getframe(), subject), **read(subject))
        if later:
            entry.read_later = lambda: read(subject)

    return _after(note)


def _switch(kind: str, is_on: Callable[[], object]) -> Callable[[Any], Any]:
    """torch's compiler sets each switch to the value that it has, which must not count as the script's doing."""

    def note(*_: object, **__: object) -> None:
        if (caller := caller_of(sys._getframe())).library != "torch" and caller.frames and not _is_compiler():
            LOG.note(kind, "", caller, on=bool(is_on()))

    return _after(note)


def _is_compiler() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and not str(frame.f_globals.get("__name__")).startswith("torch._dynamo.convert_frame"):
        frame = frame.f_back
    return frame is not None


def _timed(kind: str, range_name: str | None = None) -> Callable[[Any], Any]:
    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def timed(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return original(*args, **kwargs)
            if str(sys._getframe(1).f_globals.get("__name__")).startswith(("traceattn.", "torch.")):
                return original(*args, **kwargs)
            start_ns, is_profiled = time.perf_counter_ns(), torch.autograd._profiler_enabled()
            with torch.profiler.record_function(range_name) if range_name and is_profiled else nullcontext():
                result = original(*args, **kwargs)
            _add_time(kind, caller_of(sys._getframe()), (time.perf_counter_ns() - start_ns) / 1e6)
            return result

        return timed

    return wrap


def _as_asked(collect: Callable[..., int]) -> Callable[..., int]:
    @functools.wraps(collect)
    def asked(*args: Any, **kwargs: Any) -> int:
        _collections.is_asked = True
        try:
            return collect(*args, **kwargs)
        finally:
            _collections.is_asked = False

    return asked


def _add_time(kind: str, caller: Caller, time_ms: float) -> None:
    entry = LOG.note(kind, "", caller)
    calls, total_ms = int(entry.values.get("calls") or 0) + 1, float(entry.values.get("total_ms") or 0) + time_ms
    entry.values |= {"calls": calls, "total_ms": total_ms}
    entry.read_later = lambda: {"steps": _steps}


def _wrap_torch(hooks: ExitStack) -> None:
    loader, ddp = torch.utils.data.DataLoader, torch.nn.parallel.DistributedDataParallel
    anomaly = _built("anomaly", lambda _: {"on": torch.is_anomaly_enabled()})
    wrappers: list[tuple[object, str, Callable[[Any], Any]]] = [
        (torch.optim.Optimizer, "__init__", _built("optimizer", lambda one: {"fused": one.defaults.get("fused")})),
        (loader, "__init__", _built("loader", _loader_values)),
        (ddp, "__init__", _built("ddp", lambda one: _plain(one, ("find_unused_parameters",)))),
        (torch.autograd.set_detect_anomaly, "__init__", anomaly),
        (torch.autograd.detect_anomaly, "__enter__", anomaly),
        (torch, "use_deterministic_algorithms", _switch("deterministic", torch.are_deterministic_algorithms_enabled)),
        (torch, "set_float32_matmul_precision", _switch("matmul-precision", _allows_tf32)),
        (gc, "collect", _as_asked),
        (gc, "collect", _timed("gc", GC_RANGE)),
        (torch.cuda, "empty_cache", _timed("empty-cache")),
    ]
    for kind, name in _BACKENDS.items():
        switch = vars(type(torch.backends.cudnn))[name]
        wrappers.append((switch, "setter", functools.partial(_noting_assignment, kind)))
    for wrapper in wrappers:
        hooks.enter_context(wrapped(*wrapper))
    hooks.callback(modules.register_module_module_registration_hook(_note_module).remove)
    hooks.callback(modules.register_module_parameter_registration_hook(_note_module).remove)


def _allows_tf32() -> bool:
    return torch.get_float32_matmul_precision() != "highest"


def _noting_assignment(kind: str, setter: Callable[[bool], None]) -> Callable[[bool], None]:
    def noted(value: bool) -> None:
        setter(value)
        if (caller := caller_of(sys._getframe(2))).library != "torch":  # past this, and torch's `__set__`
            LOG.note(kind, "", caller, on=bool(value))

    return noted


def _loader_values(loader: Any) -> Values:
    is_iterable = isinstance(loader.dataset, torch.utils.data.IterableDataset)
    return _plain(loader, _LOADER) | {"iterable": is_iterable, "dataset": type(loader.dataset).__name__}


def _note_module(module: torch.nn.Module, *_: object) -> None:
    if not torch.compiler.is_compiling() and _built_at.get(id(module), (None,))[0] is not type(module):
        _built_at[id(module)] = type(module), caller_of(sys._getframe(), module)


def built_at(module: torch.nn.Module) -> Caller | None:
    """None for one that was copied, loaded whole, or made before we came."""
    kind, caller = _built_at.get(id(module), (None, None))
    return caller if kind is type(module) else None


def _wrap_frameworks() -> None:
    arguments = _built("trainer", lambda one: _plain(one, TRAINING_ARGUMENTS), later=True)
    lightning = _built("lightning", lambda one: _plain(one, _LIGHTNING_TRAINER))
    accelerator = _built("accelerate", lambda one: _plain(one, ("mixed_precision",)))
    checkpointing = _built("checkpointing-switch", lambda _: {})
    for module, owner, method, wrap in (
        ("transformers.training_args", "TrainingArguments", "__post_init__", arguments),
        ("transformers.modeling_utils", "PreTrainedModel", "gradient_checkpointing_enable", checkpointing),
        ("transformers.modeling_utils", "PreTrainedModel", "activation_checkpointing_enable", checkpointing),
        ("lightning.pytorch.trainer.trainer", "Trainer", "__init__", lightning),
        ("pytorch_lightning.trainer.trainer", "Trainer", "__init__", lightning),
        ("accelerate.accelerator", "Accelerator", "__init__", accelerator),
    ):
        after_import(module, functools.partial(_wrap_method, _hooks, module, owner, method, wrap))


def _wrap_method(hooks: ExitStack | None, module: str, owner: str, method: str, wrap: Callable[[Any], Any]) -> None:
    if hooks is not None and hooks is _hooks:
        with suppress(AttributeError, KeyError):  # another version of the library
            hooks.enter_context(wrapped(getattr(sys.modules[module], owner), method, wrap))
