"""What the names of host events say about them: loading data, compiling, starting up, serving, the profiler."""

import re

# A word begins after anything but a letter, so that `encode_target_batch` holds no `get_batch`.
_WORD_START = r"(?<![a-z])"
_WORD_END = r"(?![a-z])"

LOADER_RANGE = (
    rf"(?i)^enumerate\(DataLoader\)|{_WORD_START}(train|training|val|eval)?data[ _-]?load(er|ing)?{_WORD_END}"
    rf"|{_WORD_START}(get|next|load|(pre)?fetch)[ _-]?(next_?|train_?)?(batch(es)?|data){_WORD_END}"
    r"(?![ _-]?(size|norm|dim|idx|index|ptr|type|parallel|log|loss))"
)
LOADER_FRAME = r"dataloader\.py\(\d+\): __next__$"

GUARDS = r"^TorchDynamo Cache Lookup"
COMPILATION = r"\(dynamo_timed\)$|(?<![a-z])compile_inner|^(entire_frame|backend|inductor)_compile"
GRAPH_RECORDING = r"^CUDAGraph.*record|GraphInstantiate"
KERNEL_LOADING = r"Lazy Function Loading|Module Loading|Driver Compiler|^(cu|hip)(Module|Library)Load"
# What CUDA, cuBLAS, cuDNN and torch do once, when they are first used.
LIBRARY_START = (
    r"^Runtime Triggered Module Loading|^(cu|cuda|hip)(Init$|CtxCreate|DevicePrimaryCtxRetain|StreamCreate)"
    r"|^(cuda|hip)DeviceGetStreamPriorityRange"
)

ALLOCATOR_CALL = (
    r"^(cuda|hip)(Malloc|Free|Host(Alloc|Malloc|Register))(?!Async)|^cuMem(Alloc|Free|Create|Map|Unmap|SetAccess)"
)
HOST_COLLECTIVE = r"^(gloo|mpi):|^c10d::(barrier|monitored_barrier)|::wait_tensor$"
PROFILER_WORK = r"Buffer (Request|Flush)|Instrumentation"  # among the `overhead` events
PROFILER_STEP = r"^ProfilerStep#\d{1,15}$"


_VLLM = r"^execute_(?:\d+_)?context_(?P<prefills>\d+)\(.*\)_generation_(?P<decodes>\d+)\("
_OLD_VLLM = r"^execute_new_(?P<new>\d+)_cached_(?P<cached>\d+)"
_SGLANG = r"^step\[(?P<mode>[A-Za-z_0-9]+) bs=\d+"
SERVING_STEP = "|".join((_VLLM, _OLD_VLLM, _SGLANG))

_SGLANG_MODES = {"extend": "prefill", "target_verify": "verify", "draft_extend": "draft", "draft_extend_v2": "draft"}


def serving_phase(name: str) -> str:
    """`prefill`, `decode`, `mixed`, or another of the engine's modes, for a name that matches SERVING_STEP."""
    found = re.search(SERVING_STEP, name)
    if found is None:
        raise ValueError(f"{name!r} marks no step")
    if mode := found["mode"]:
        return _SGLANG_MODES.get(mode.lower(), mode.lower())
    if found["new"] is not None:
        # A cached request may be a later chunk of a prefill, so it does not prove decode.
        return _phase(_is_some(found["new"]), _is_some(found["cached"]), "cached")
    return _phase(_is_some(found["prefills"]), _is_some(found["decodes"]), "decode")


def _is_some(digits: str) -> bool:
    return bool(digits.strip("0"))


def _phase(has_prefill: bool, has_others: bool, others: str) -> str:
    if has_prefill:
        return "mixed" if has_others else "prefill"
    return others if has_others else "idle"
