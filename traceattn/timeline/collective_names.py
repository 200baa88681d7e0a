"""How collectives are spelled in kernels, ops and annotations."""

import re

# Kernels that send tokens to the experts on other ranks, and bring them back.
_EXPERT_EXCHANGE = "|".join(
    (
        r"(deep_?|hybrid_|\b)ep::|(inter|intra)node(_ll)?(::|\d+)",  # DeepEP; its forks rename the outer namespace
        r"\b(dispatch|combine)Kernel<|a2a_(dispatch|combine)",  # pplx
        r"mori::moe::|(?-i:(?<![A-Za-z])Ep(Dispatch|Combine))",  # MoRI
        r"moe_comm::|moeA2A\w*(Dispatch|Combine)",  # TensorRT-LLM and FlashInfer
    )
)
# These may also stand among a kernel's templates and parameters.
_ANYWHERE = (
    r"msccl|oneccl|cross_device_reduce|nvshmem|symmetric_memory::|multimem_|userbuffers"
    r"|(?-i:(?<![A-Za-z])(all_?[rR]educe|ALL_?REDUCE)|All_?[rR]educe)"
)
_IN_OWN_NAME = (
    rf"{_EXPERT_EXCHANGE}|roc_?shmem|mori::shmem|quickreduce"
    r"|((?<![a-z])|(?-i:(?=[AR])))(all_?(to|2)_?all|all_?gather|reduce_?scatter)"
)
_UP_TO_TEMPLATES = r"(?:\(anonymous namespace\)|[^<(])*?"
# Inductor names its own kernels after the ops around them, such as all_reduce. DeepEP's layout kernel only counts.
_NO_COLLECTIVE = r"triton_|[^<(]*get_dispatch_layout"
_FUSED_MATMUL = r"[^<(]*(gemm|matmul)"
# Kernels that exchange data with other ranks, or wait for them.
COLLECTIVE_KERNEL = (
    rf"(?i)^(?!{_NO_COLLECTIVE})"
    rf"(?:(void )?[nr]ccl|.*?({_ANYWHERE})|(?!{_FUSED_MATMUL}){_UP_TO_TEMPLATES}({_IN_OWN_NAME}))"
)
DESCRIBING_OP = r"^record_param_comms$"  # it carries the group and the size
DEVICE_ANNOTATION = r"^[nrx]ccl:[^:]"  # around the launch
HOST_ANNOTATION = r"^(gloo|mpi):"  # the collective itself, on a thread of the host

COPY = "copy"  # moves data to or from another GPU with no part taken by that GPU's rank
SEND, RECEIVE, SEND_RECEIVE = "send", "recv", "send_recv"
POINT_TO_POINT = (SEND, RECEIVE, SEND_RECEIVE)
# No member can finish these before every other has begun.
ALL_WAIT = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier")
UNNAMED = "other"

# The first that matches names the collective. A barrier is run as an all-reduce, and userbuffers abbreviates.
_SPELLINGS = (
    ("barrier", r"barrier"),
    ("reduce_scatter", r"reduce_?scatter|userbuffers\w*_rs(_|\b)"),
    ("all_gather", r"all_?gather|userbuffers\w*_ag(_|\b)"),
    ("all_reduce", r"all_?reduce|cross_device_reduce|userbuffers\w*_sum"),
    ("all_to_all", rf"all_?(to|2)_?all|{_EXPERT_EXCHANGE}"),
    ("broadcast", r"broadcast"),
    (SEND_RECEIVE, r"sendrecv|userbuffers_pu(sh|ll)|(put|wait)_signal"),
    (SEND, r"(\b|_)send"),
    (RECEIVE, r"(\b|_)recv"),
    ("reduce", r"reduce"),
    ("gather", r"gather"),
    ("scatter", r"scatter"),
)

# Collectives spell their dtypes in one way, and the inputs of ops in another.
_DTYPES = (
    ("bf16", 2, r"bfloat16|bf16"),
    ("fp8", 1, r"float8|fp8"),
    ("fp16", 2, r"half|fp16"),
    ("fp32", 4, r"^float$|fp32"),
    ("fp64", 8, r"^double$|fp64"),
    ("int64", 8, r"^long( long)?( int)?$"),
    ("int32", 4, r"^int$"),
    ("int16", 2, r"^short( int)?$"),
    ("uint8", 1, r"^byte$|unsigned char"),
    ("int8", 1, r"^char$|^int8$"),
    ("bool", 1, r"^bool$"),
)


def collective_name(*spellings: str | None) -> str:
    """By the first of the spellings that says what it is."""
    for spelling in filter(None, spellings):
        for name, pattern in _SPELLINGS:
            if re.search(pattern, spelling, re.IGNORECASE):
                return name
    return UNNAMED


def element_type(spelling: str | None) -> tuple[str, int] | None:
    """Our name for a dtype, and the bytes of one element."""
    for name, element_bytes, pattern in _DTYPES:
        if spelling and re.search(pattern, spelling, re.IGNORECASE):
            return name, element_bytes
    return None
