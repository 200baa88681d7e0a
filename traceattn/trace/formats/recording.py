"""What the recorder learns beside the profile. It is stored in the trace under one top-level key.

This is a stored format: add optional fields freely, but never change the meaning of one without a new version.
"""

import msgspec

KEY = "traceattn"
FORMAT_VERSION = 1
MASK_BLOCK = 128  # queries and keys; FlexAttention's default
GC_RANGE = "traceattn: gc.collect"  # the recorder's, around a call that leaves no event of its own


class MaskPattern(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a mask leaves visible."""

    name: str  # window, documents (each sees only itself), prefix (seen by all, and the rest causal) or other
    density: float  # the share of the blocks of scores in which any is visible
    # How many keys a query sees before and after itself. None where the pattern has no such limit.
    left: int | None = None
    right: int | None = None


class SdpaCall(msgspec.Struct, frozen=True, omit_defaults=True):
    """One distinct `scaled_dot_product_attention` call, as the dispatcher saw it (so after autocast)."""

    query: tuple[int, ...]
    key: tuple[int, ...]
    dtype: str  # fp16, bf16, fp32, fp64
    causal: bool
    masked: bool
    enabled: tuple[str, ...]  # backend names such as sdpa-flash, in torch's order of preference
    refused: dict[str, str]  # backend name to torch's own reason; eligible backends are absent
    chosen: str | None = None  # the backend that torch picks for it
    # What the mask tensor hides: causal (exactly the future), padding (whole keys, perhaps along with the future) or
    # neither. The mask itself is never stored. None without a mask, or where it could not be read.
    mask: str | None = None
    pattern: MaskPattern | None = None


class VarlenCall(msgspec.Struct, frozen=True):
    """The lengths of the sequences packed into one variable-length call."""

    query_lengths: tuple[int, ...]
    key_lengths: tuple[int, ...]


class FlexCall(msgspec.Struct, frozen=True):
    """One distinct FlexAttention call."""

    query: tuple[int, ...]
    key: tuple[int, ...]
    density: float  # share of the score matrix in blocks that the block mask keeps; 1 with no mask


class ParameterSet(msgspec.Struct, frozen=True):
    """The parameters of one dtype that one optimizer updates. Of a sharded tensor, only this rank's part counts."""

    optimizer: str  # its class, as in the annotation `Optimizer.step#AdamW.step`
    dtype: str  # fp16, bf16, fp32, fp64
    tensors: int
    elements: int
    state_bytes: int = 0  # of the optimizer's state for them, where it is on the same device


class LeftOut(msgspec.Struct, frozen=True):
    """Steps that held other work than the usual step, and so count in no figure."""

    work: str  # evaluation, checkpoint, no-grad (other work without gradients that only some steps do) or prefill
    steps: int
    extra_ms: float | None = None  # what it added to each such step; None if it fell only among the profiled ones


class Module(msgspec.Struct, frozen=True, array_like=True):
    """A module, as called from one other module."""

    path: str  # as in `named_modules()`; the outermost module goes by its class
    type: str
    parent: int = -1  # the earlier entry that called it


class Site(msgspec.Struct, frozen=True, array_like=True):
    """Where an op was called from. A user's file has no folders, and a library's starts with its package."""

    module: int = -1  # index into `Origins.modules`
    source: str | None = None  # the user's own line, as `train.py:42`, or else a library's
    library_source: str | None = None  # the line inside a library that the user's line led to


class Origins(msgspec.Struct, frozen=True, omit_defaults=True):
    """The module and the line of the profiled ops. An op that is not listed has those of the op around it."""

    modules: tuple[Module, ...] = ()
    sites: tuple[Site, ...] = ()
    op_ids: tuple[int, ...] = ()  # `External id`
    op_sites: tuple[int, ...] = ()  # for each of those, an index into `sites`, or -1 for unknown
    # Ops before which the host ran Python for long, and the site at which it spent most of that pause.
    pause_ids: tuple[int, ...] = ()
    pause_sites: tuple[int, ...] = ()


class CapturedOp(msgspec.Struct, frozen=True, array_like=True):
    """An op that ran while a CUDA graph was captured."""

    name: str
    parent: int = -1  # the earlier op that it ran in
    site: int = -1  # index into `Origins.sites`
    is_range: bool = False  # of `record_function`
    # The next three are as a trace has them. The inputs are the JSON texts of dims, types, values and strides.
    sequence: int = -1
    forward_thread: int = 0
    inputs: tuple[str, ...] = ()


class Graph(msgspec.Struct, frozen=True):
    """A CUDA graph that the profiled steps replay."""

    ops: tuple[CapturedOp, ...]
    work_ops: tuple[int, ...]  # for each kernel, copy and memset of a replay in order, an index into `ops`
    launch_ids: tuple[int, ...]  # the `correlation` of each replay


Value = bool | int | float | str | None


def as_number(value: Value) -> float:
    return value if isinstance(value, int | float) and 0 <= value < 2**63 else 0


class Place(msgspec.Struct, frozen=True, array_like=True):
    """A call in the user's own code."""

    file: str
    line: int
    end: tuple[int, int] | None = None  # the line and the UTF-8 column after its closing bracket, from Python 3.11 on

    @property
    def text(self) -> str:
        return f"{self.file}:{self.line}"


class ScriptCall(msgspec.Struct, frozen=True, omit_defaults=True):
    """Where the script builds, switches or calls something that bears on its speed."""

    kind: str  # such as optimizer, loader, trainer or forward
    name: str = ""  # of the class or the function
    stack: tuple[Place, ...] = ()  # the innermost first. A trace has only that one, and its file has no folders
    library: str | None = None  # the package that made the call, if the user's code did not make it itself
    values: dict[str, Value] = {}

    @property
    def source(self) -> str | None:
        return self.stack[0].text if self.stack else None

    def number(self, name: str) -> float:
        """One of its values, or 0 where a file has something else in its place."""
        return as_number(self.values.get(name))


class StoredAllocations(msgspec.Struct, frozen=True):
    """The allocations and frees of one unprofiled step, in order, on the device that held most.

    Each is placed in a profiled step: after the start of an op, and so many further starts and ends on that thread.
    """

    before_bytes: int  # allocated when the step began; 0 on the CPU, where torch keeps no total
    sizes: tuple[int, ...]  # in bytes; negative for a free
    blocks: tuple[int, ...]  # an allocation and its free have one number
    op_ids: tuple[int, ...]  # `External id`, or -1 for unknown
    edges: tuple[int, ...]


class PaddedBatch(msgspec.Struct, frozen=True):
    """How much of a batch of sequences is real. The tokens themselves are never stored."""

    length: int  # with the padding
    real_lengths: tuple[int, ...]  # of each sequence


class Recorded(msgspec.Struct, frozen=True, omit_defaults=True):
    version: int
    # Consecutive unprofiled steps, with no wait added between them. Their mean is the true step time.
    step_ms: tuple[float, ...] = ()
    # For each of those steps, the host's time inside `next()` of a DataLoader. Empty if none was used.
    data_wait_ms: tuple[float, ...] = ()
    # Whether any such DataLoader reads an IterableDataset. None if none was used, or if this was not noted.
    iterable_dataset: bool | None = None
    # Those steps never settled: torch.compile was still at work, or a loader's stock of batches was still running down.
    unsettled: bool = False
    # The time until the host has issued each of a few unprofiled steps, the first of them to an idle device.
    # The least is the host's own cost, unless the step waits for the device.
    host_issue_ms: tuple[float, ...] = ()
    # What the profiler adds on this host, with this recording's options, to each op and to each launch.
    profiler_op_ns: float | None = None
    profiler_launch_ns: float | None = None
    # A profiler had already run in this process, which slows the host, before the steps were timed.
    tainted: bool = False
    # python, torch, cuda, cudnn, flash-attn, gpu and traceattn, where present.
    versions: dict[str, str] = {}
    sdpa: tuple[SdpaCall, ...] = ()
    # The distinct calls of the profiled steps themselves, since lengths change from step to step.
    varlen: tuple[VarlenCall, ...] = ()
    flex: tuple[FlexCall, ...] = ()
    parameters: tuple[ParameterSet, ...] = ()
    origins: Origins | None = None
    graphs: tuple[Graph, ...] = ()
    # The most that tensors held at once during one settled step, on the device that held most.
    peak_memory_bytes: int | None = None
    allocations: StoredAllocations | None = None
    # The distinct batches of one step, where a mask, a padding token or ignored targets show which tokens are real.
    padding: tuple[PaddedBatch, ...] = ()
    # What was kept out of the timed and the profiled steps.
    left_out: tuple[LeftOut, ...] = ()
    # Work that could not be kept out, since every step does it: evaluation, checkpoint.
    in_every_step: tuple[str, ...] = ()
    # The script has only this many steps, so the schedule was shortened to fit. None for a whole schedule.
    script_steps: int | None = None
    # What the steps of a text generation are: decode (one token each), prefill (a prompt each) or both.
    generation: str | None = None
    # What ended each step of an unedited script: optimizer, or module if it took no optimizer step.
    # None if the user marked the steps.
    steps_from: str | None = None
    # The process's switches that bear on speed, such as `anomaly_detection` and `threads`.
    settings: dict[str, Value] = {}
    calls: tuple[ScriptCall, ...] = ()
