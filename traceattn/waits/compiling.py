"""The kinds of compilation that can keep the device waiting, each with its remedy."""

import numpy as np
from msgspec import Struct

from traceattn.timeline import host_names
from traceattn.timeline.intervals import Intervals
from traceattn.timeline.model import Timeline
from traceattn.waits.threads import Threads

# On an H100 a new attention plan took 50 to 60 ms, and a call that found its plan under 1 ms.
PLAN_BUILDING_NS = 10_000_000

_CUDNN_ATTENTION = r"^aten::_(scaled_dot_product_)?cudnn_attention|^FusedAttnFunc"
_CUDNN_CONVOLUTION = r"^aten::((cudnn|miopen)_convolution|convolution_backward)"


class CompileKind(Struct, frozen=True):
    what: str  # completes "The step waits 9 ms for ..."
    title: str
    remedy: str
    yields_to_graphs: bool = False  # it is the same in every step, so a CUDA graph removes it


ATTENTION_PLANS = CompileKind(
    "cuDNN, which builds an attention plan for each new shape",
    "Pad to a few fixed lengths, as cuDNN plans attention anew for each",
    "Pad the lengths to a few fixed sizes, or use the flash backend, which needs no plan: "
    "torch.backends.cuda.enable_cudnn_sdp(False).",
)
CONVOLUTION_PLANS = CompileKind(
    "the choice of a convolution algorithm for each new shape",
    "Keep input sizes fixed, as each new one needs a convolution plan",
    "Keep the inputs to a few fixed sizes, and turn torch.backends.cudnn.benchmark off if they must vary.",
)
COMPILATION = CompileKind(
    "torch.compile to compile",
    "Stop torch.compile from recompiling",
    "TORCH_LOGS=recompiles says why it does. Mark the dimensions that vary with torch._dynamo.mark_dynamic.",
)
GRAPH_RECORDING = CompileKind(
    "CUDA graphs to be recorded",
    "Keep shapes fixed, as each new one records another CUDA graph",
    "Pad the inputs to a few fixed shapes, and warm up on each.",
)
GUARDS = CompileKind(
    "torch.compile to check its guards",
    "Compile in fewer pieces, as each checks its guards in every step",
    "Remove graph breaks, which TORCH_LOGS=graph_breaks lists.",
    yields_to_graphs=True,
)
FIRST_CALLS = CompileKind(
    "kernels that are loaded at their first call",
    "Warm up on every shape, as new kernels are still being loaded",
    "Warm up for longer, and on every shape that the training meets.",
)


def find_compiling(timeline: Timeline, threads: Threads, silences: Intervals) -> dict[CompileKind, Intervals]:
    """When the host was at each kind; where two overlap, the first has the time.

    `silences` are the stretches without any event that neither a CUDA call nor the profiler explains.
    """
    loading = (
        threads.calls.named(host_names.KERNEL_LOADING).intervals()
        | timeline.overhead.named(host_names.KERNEL_LOADING).intervals()
    )
    recording = threads.labelled(host_names.GRAPH_RECORDING)
    return {
        ATTENTION_PLANS: _plan_building(timeline, threads, silences, _CUDNN_ATTENTION),
        CONVOLUTION_PLANS: _plan_building(timeline, threads, silences, _CUDNN_CONVOLUTION),
        GRAPH_RECORDING: recording | threads.calls.named(host_names.GRAPH_RECORDING).intervals(),
        COMPILATION: threads.labelled(host_names.COMPILATION),
        GUARDS: threads.labelled(host_names.GUARDS),
        FIRST_CALLS: loading | timeline.warmup.first_calls,
    }


def _plan_building(timeline: Timeline, threads: Threads, silences: Intervals, ops: str) -> Intervals:
    """cuDNN leaves no event of its own. Its op only falls silent for long, where it is otherwise brief."""
    rows = threads.ops.named(ops).row if timeline.mode == "device" else np.zeros(0, np.int64)
    start_ns, end_ns = timeline.events.start_ns[rows], timeline.events.end_ns[rows]
    builds = silences.overlap(start_ns, end_ns) > PLAN_BUILDING_NS
    return Intervals.union(start_ns[builds], end_ns[builds])
