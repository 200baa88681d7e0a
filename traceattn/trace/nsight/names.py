"""From Nsight Systems' spelling of kernels, calls and NVTX ranges to torch.profiler's, which the analysis reads."""

import re
from collections.abc import Collection

from traceattn.trace.events import ENGINE_PREFIX, Kind

# Nsight's demangler writes a template's numbers with casts, as `(int)128` and `(bool)1`.
_CAST = re.compile(r"\((bool|int|long|unsigned int|unsigned long)\)(-?\d+)")
_LITERAL_SUFFIXES = {"int": "", "long": "l", "unsigned int": "u", "unsigned long": "ul"}
_API_VERSION = re.compile(r"(_v\d{1,6}|_pt(sz|ds)){1,3}$")  # as in `cudaLaunchKernel_v7000`

# emit_nvtx labels ops and `record_function` ranges alike, so only their names tell them apart.
_OP = re.compile(
    rf"(?!FSDP::)[\w.]+::[\w:.<>]+$|{ENGINE_PREFIX}|torch::|record_param_comms$|detach_?$|triton_|cpp_fused"
    r"|Torch-Compiled Region|TorchDynamo Cache Lookup|CompiledFunction|Pregraph bytecode|AOTDispatcher Runtime"
)
# Libraries mark their own calls. Those ranges are none of the user's, and only repeat what the kernels say.
_LIBRARY_RANGE = re.compile(r"nccl[A-Z]|cublas|cudnn[A-Z]|cub::|thrust::")
_NUMBERED_STEP = re.compile(r"(?i)(?:train(?:ing)?[ _]?)?(?:step|iter|iteration)[ _#:=-]{0,3}(\d{1,15})")


def kernel_name(demangled: str) -> str:
    def literal(cast: re.Match[str]) -> str:
        if cast[1] == "bool":
            return "false" if cast[2] == "0" else "true"
        return cast[2] + _LITERAL_SUFFIXES[cast[1]]

    return _CAST.sub(literal, demangled).replace("<unnamed>", "(anonymous namespace)")


def call_name(versioned: str) -> str:
    return _API_VERSION.sub("", versioned)


def split_label(label: str) -> tuple[str, int, str, bool]:
    """The name, sequence number and sizes in `aten::mm, seq = 7, op_id = 42, sizes = [[8, 4]], input_op_ids = [...]`,
    and whether it has any such field, which shows that torch made the range. Each is optional."""
    if " = " not in label:
        return label, -1, "", False
    name, _, sizes = label.partition(", input_op_ids = [")[0].partition(", sizes = [")
    before, found, op_id = name.rpartition(", op_id = ")
    if found and op_id.isdecimal():
        name = before
    before, found, sequence = name.rpartition(", seq = ")
    if found and sequence.isdecimal() and len(sequence) < 19:
        return before, int(sequence), sizes and "[" + sizes, True
    return name, -1, sizes and "[" + sizes, name != label


def range_kind(name: str, *, is_by_torch: bool, has_sequence: bool) -> Kind:
    if not is_by_torch:
        return Kind.OTHER if _LIBRARY_RANGE.match(name) else Kind.ANNOTATION
    return Kind.OP if has_sequence or _OP.match(name) else Kind.ANNOTATION


def step_markers(range_names: Collection[str]) -> dict[str, str]:
    """Ranges such as `iteration 7`, each with the name that torch.profiler gives a step."""
    if any(name.startswith("ProfilerStep#") for name in range_names):
        return {}
    return {name: f"ProfilerStep#{step[1]}" for name in range_names if (step := _NUMBERED_STEP.fullmatch(name))}
