"""Where Python is at one moment of a step, inside compiled code too."""

from types import FrameType
from typing import Any, NamedTuple

from torch import fx

from traceattn.recorder.attribution.files import Line

_DDP_COMPILER = "torch._dynamo.backends.distributed"


class GraphName(NamedTuple):
    name: str  # the global under which the compiled function calls its graph
    # Under DDP a graph is compiled in a piece for each bucket of gradients.
    piece: int = 0
    pieces: int = 1


class Generated(NamedTuple):
    """A line of the code that Inductor wrote."""

    file: str
    number: int
    graph: GraphName | None
    forward: "Spot | None" = None  # in a backward pass, the spot at which its forward pass began


class Spot(NamedTuple):
    module: int = -1  # an entry of `ModuleCalls`
    user: Line | None = None
    library: Line | None = None  # inside the user's line
    generated: Generated | None = None


def graph_being_run(generated: FrameType) -> GraphName | None:
    """Which of dynamo's graphs a frame of generated code runs forward. None in a backward pass."""
    running_piece: Any = None
    pieces: list[Any] = []
    frame = generated.f_back
    while frame is not None and frame.f_code.co_name != "_engine_run_backward":
        if name := next((name for name in frame.f_code.co_names if name.startswith("__compiled_fn_")), None):
            if running_piece is None:
                return GraphName(name)
            return GraphName(name, pieces.index(running_piece), len(pieces)) if running_piece in pieces else None
        if frame.f_code.co_name == "forward":
            module = frame.f_locals.get("self")
            if frame.f_globals.get("__name__") == _DDP_COMPILER:
                running_piece = module
            elif isinstance(module, fx.GraphModule):
                pieces = list(module.children())
        frame = frame.f_back
    return None
