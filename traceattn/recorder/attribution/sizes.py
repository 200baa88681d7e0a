"""Sizes that the profiler drops: those of an optimizer's parameters, and the peak of memory."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from types import FrameType
from typing import Any

import torch
from torch._C._profiler import _EventType

from traceattn.recorder.attribution.ops import walk
from traceattn.recorder.device import DTYPES, gpus_in_use
from traceattn.trace.formats.recording import ParameterSet


def dtype_name(dtype: torch.dtype) -> str:
    return next((name for name, one in DTYPES.items() if one == dtype), str(dtype).removeprefix("torch."))


class Optimizers:
    """Notes what each optimizer updates, when its `step` returns."""

    def __init__(self) -> None:
        self.sets: list[ParameterSet] = []
        self._counted: set[int] = set()  # Frameworks wrap an optimizer in another with the same parameters.
        self._called: set[int] = set()  # A wrapper's step can be running already, and would return first.

    def on_step(self, frame: FrameType, event: str) -> None:
        optimizer: Any = frame.f_locals.get("self")
        if not issubclass(type(optimizer), torch.optim.Optimizer):
            return
        if event == "call":
            self._called.add(id(optimizer))
        if event == "call" or id(optimizer) not in self._called:
            return
        by_dtype = defaultdict(list)
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None and id(parameter) not in self._counted:
                    self._counted.add(id(parameter))
                    by_dtype[parameter.dtype].append(parameter)
        self.sets += [
            ParameterSet(
                optimizer=type(optimizer).__name__,
                dtype=dtype_name(dtype),
                tensors=len(parameters),
                elements=sum(_local(parameter).numel() for parameter in parameters),
                state_bytes=sum(_state_bytes(optimizer, parameter) for parameter in parameters),
            )
            for dtype, parameters in by_dtype.items()
        ]


def _local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a DTensor."""
    return getattr(tensor, "_local_tensor", tensor)


def _state_bytes(optimizer: Any, parameter: torch.Tensor) -> int:
    state = optimizer.state.get(parameter)
    tensors = [_local(one) for one in state.values() if torch.is_tensor(one)] if isinstance(state, dict) else []
    return sum(one.numel() * one.element_size() for one in tensors if one.dim() and one.device == parameter.device)


def _allocations(roots: list[Any]) -> list[Any]:
    found = [event for event in walk(roots) if event.tag == _EventType.Allocation]
    return [event.extra_fields for event in sorted(found, key=lambda event: event.start_time_ns)]


def gpu_peak_bytes(roots: list[Any]) -> int | None:
    """From a profile's memory events, which leaves torch's own peak statistics to the script."""
    return max((one.total_allocated for one in _allocations(roots) if one.device.type != "cpu"), default=None)


def lifetime_peak_bytes() -> int | None:
    return max((torch.cuda.max_memory_allocated(index) for index in gpus_in_use()), default=None)


def cpu_peak_bytes(roots: list[Any], live_objects: Iterable[Any]) -> int:
    """torch keeps no total for the CPU. So this is the step's own peak, and the older tensors that outlive the step."""
    alive: dict[int, int] = {}
    total_bytes = peak_bytes = 0
    for one in _allocations(roots):
        total_bytes += one.alloc_size if one.alloc_size > 0 else -alive.pop(one.ptr, 0)
        if one.alloc_size > 0:
            alive[one.ptr] = one.alloc_size
        peak_bytes = max(peak_bytes, total_bytes)
    older = {}
    for tensor in live_objects:
        if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_cpu:
            with suppress(RuntimeError):  # Sparse tensors and the compiler's stand-ins have no memory to ask for.
                older[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
    return peak_bytes + sum(size for address, size in older.items() if address not in alive)
