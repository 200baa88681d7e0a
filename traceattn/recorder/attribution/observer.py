"""Records the host's ops without the profiler, after whose first use a process launches kernels more slowly for good.

torch's execution trace observer lists the same ops and arguments, though without times.
"""

import json
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.autograd import profiler, profiler_legacy

from traceattn.recorder.attribution.tolerance import without_torch_warnings

_USER_SCOPE = 7
_SCALARS = ("Int", "Double", "Bool")


class Observed(NamedTuple):
    id: int  # grows with the time at which it began
    parent_id: int
    name: str
    thread: int
    is_range: bool
    sequence: int
    forward_thread: int
    inputs: tuple[str, ...]  # as a trace has them: the JSON texts of dims, types, values and strides


@contextmanager
def observing(observed: list[Observed]) -> Iterator[None]:
    """Fills `observed` at the end, in the order in which the ops began."""
    with tempfile.TemporaryDirectory(prefix="traceattn-") as scratch, without_torch_warnings():
        path = Path(scratch) / "ops.json"
        with ExitStack() as stack:
            observer = torch.profiler.ExecutionTraceObserver()
            observer.register_callback(str(path))
            stack.callback(observer.unregister_callback)
            # Markers and Triton's launches announce themselves only to a profiler. The old one leaves CUDA alone.
            stack.enter_context(profiler_legacy.profile())
            profiler._run_on_profiler_start()
            stack.callback(profiler._run_on_profiler_stop)
            observer.start()
            stack.callback(observer.stop)
            yield
        nodes = json.loads(path.read_text(errors="replace"), strict=False)["nodes"]
    observed += sorted(_read(node) for node in nodes if not node["name"].startswith(("[pytorch|", "## process_group")))


def _read(node: dict[str, Any]) -> Observed:
    attributes, inputs = {one["name"]: one["value"] for one in node["attrs"]}, node["inputs"]
    strides = inputs.get("strides", [[] for _ in inputs["types"]])
    slots = [_slot(*parts) for parts in zip(inputs["types"], inputs["shapes"], inputs["values"], strides, strict=True)]
    return Observed(
        id=node["id"],
        parent_id=node["ctrl_deps"],
        name=node["name"],
        thread=attributes["tid"],
        is_range=attributes["scope"] == _USER_SCOPE,
        sequence=attributes["seq_id"],
        forward_thread=attributes["fw_tid"],
        inputs=tuple(map(json.dumps, zip(*slots, strict=True))),
    )


def _slot(kind: str, shape: list[Any], value: Any, stride: list[Any]) -> tuple[list[Any], str, str, list[Any]]:
    """One argument's dims, type, value and strides, in the profiler's spelling."""
    if kind.startswith("Tensor(") and "uninitialized" not in kind:
        return shape, kind.removeprefix("Tensor(").removesuffix(")"), "", stride
    if kind.startswith("GenericList[Tensor("):
        return shape, "TensorList", "", stride
    if kind in _SCALARS:
        return [], "Scalar", str(value), []
    if kind.startswith(("GenericList[]", *(f"GenericList[{scalar}" for scalar in _SCALARS))):
        return [], "ScalarList", str(value), []
    return [], "", "", []
