"""What a kernel's name says: whose it is, its part in the call, and sometimes head dim, dtype and causality."""

import re
from functools import cache, lru_cache
from typing import Literal

from msgspec import Struct

from traceattn.attention.implementations import IMPLEMENTATIONS, LOOK_ALIKES, Implementation
from traceattn.attention.linear import LINEAR_KERNEL
from traceattn.attention.shape import Shape
from traceattn.attention.signatures import Phase

_LENGTH = re.compile(r"L?(\d{1,4})")


def is_mangled(name: str) -> bool:
    return name.startswith("_Z")


@lru_cache(maxsize=1024)
def demangled(name: str) -> str:
    """The name as it is if it cannot be read. The library stops at 4,096 characters, which is why it was chosen:
    a crafted name of 300 would otherwise expand to terabytes."""
    if not is_mangled(name) or not name.isascii():
        return name
    from multi_demangle import demangle_symbol  # type: ignore[import-untyped]

    return demangle_symbol(name.removesuffix(".kd"))


def qualified_name(mangled: str) -> str:
    """Of a name too long to demangle, what precedes its template arguments: `_ZN2ck6kernelI…` gives `ck::kernel`."""
    is_nested = mangled.startswith("_ZN")
    parts, position = [], len("_ZN" if is_nested else "_Z")
    while length := _LENGTH.match(mangled, position):
        position = length.end() + int(length[1])
        parts.append(mangled[length.end() : position])
        if not is_nested:
            break
    return "::".join(part for part in parts if not part.startswith("_GLOBAL__N")) or mangled


_ESCAPE_OR_SET = re.compile(r"\\.|\[[^\]]*\]")
_INNERMOST_GROUP = re.compile(r"\([^()]*\)")
_MAY_BE_ABSENT = re.compile(r".([?*]|\{[^}]*\})")


@cache
def required_words(pattern: str) -> tuple[str, ...]:
    """Whatever the pattern matches contains one of these: the longest plain run of each top-level alternative."""
    if pattern.startswith("(?i)"):
        return ("",)
    outline = _ESCAPE_OR_SET.sub(".", pattern)
    while "(" in outline:
        outline = _INNERMOST_GROUP.sub(".", outline)
    alternatives = _MAY_BE_ABSENT.sub(".", outline).split("|")
    return tuple(max(re.findall(r"[\w:]+", alternative), key=len, default="") for alternative in alternatives)


def may_match(pattern: str, name: str) -> bool:
    """False only if the pattern cannot occur in the name."""
    return any(map(name.__contains__, required_words(pattern)))


Part = Literal["main", "before", "after"]

MAX_NAME_CHARS = 4000  # all that matters comes early, and Kineto cuts at 8,192
SHORT_NAME_CHARS = 72

_PARTS: tuple[tuple[str, Phase, Part], ...] = (
    ("before_forward", "forward", "before"),
    ("after_forward", "forward", "after"),
    ("before_backward", "backward", "before"),
    ("after_backward", "backward", "after"),
    ("backward", "backward", "main"),
    ("forward", "forward", "main"),
)
_DTYPE_WORDS = (
    ("fp8", r"float_e[45]m[23]|QkvE4m3"),
    ("bf16", r"bfloat16|[_:]bf16|Bfloat16"),
    ("fp16", r"half_t|__half|_fp?16|Fp16"),
    ("fp32", r"_f32_|AttentionKernel<float"),
)
_WRAPPERS = r"(cutlass::(device_kernel|Kernel2?)|flash::enable_sm\w+|ck_tile::kentry)<(\d+, )*"


class Role(Struct, frozen=True):
    implementation: Implementation
    phase: Phase
    part: Part


def without_parameters(name: str) -> str:
    """Without the return type too. Either can mention attention where the kernel has nothing to do with it."""
    name = demangled(name[:MAX_NAME_CHARS]).removeprefix("void ").replace("(anonymous namespace)::", "")
    if name.startswith(("Memcpy", "Memset")) or not ("(" in name or "::type " in name):
        return name
    start = depth = parentheses = 0
    for mark in re.finditer(r"[<>()]|::type ", name):
        if mark[0] == "(" and depth == 0:
            return name[start : mark.start()] or name
        if mark[0] == "::type " and depth == 0:  # as in std::enable_if<…>::type kernel<…>(…)
            start = mark.end()
        parentheses += {"(": 1, ")": -1}.get(mark[0], 0)
        if parentheses == 0:  # within them, < and > can be comparisons
            depth += {"<": 1, ">": -1}.get(mark[0], 0)
    return name[start:] or name


def short_name(name: str) -> str:
    """Without templates, parameters and tuning suffixes. Generic kernels keep the functor that tells them apart."""
    bare = without_parameters(name)
    short = qualified_name(bare) if is_mangled(bare) else re.sub(_WRAPPERS, "", bare)
    # A wrapper around a plain name, as in `cutlass::Kernel2<cutlass_80_gemm>`, has left its closing bracket.
    short = (
        re.sub(r"(?<=\w)<.*|_knob_.*" + ("|>.*" if re.match(_WRAPPERS, bare) else ""), "", short, flags=re.S) or bare
    )
    if short.startswith("at::native::"):
        functor = re.search(r"\b(\w+(Functor\w*|_kernel_cuda|KernelImpl|_kernel_impl|Ops?))\b", bare.partition("<")[2])
        short = short.removeprefix("at::native::") + (f"<{functor[1]}>" if functor and "kernel" in short else "")
    return short if len(short) <= SHORT_NAME_CHARS else short[: SHORT_NAME_CHARS - 1] + "…"


_ROLES = [
    (pattern, Role(implementation, phase, part))
    for implementation in IMPLEMENTATIONS
    for field, phase, part in _PARTS
    if (pattern := getattr(implementation, field))
]


@lru_cache(maxsize=4096)
def role_of(name: str) -> Role | None:
    bare = without_parameters(name)
    return next((role for pattern, role in _ROLES if may_match(pattern, bare) and re.search(pattern, bare)), None)


def is_look_alike(name: str) -> bool:
    head = without_parameters(name).split("<")[0]
    return role_of(name) is None and re.search(f"{LOOK_ALIKES}|{LINEAR_KERNEL}", head) is not None


def template_arguments(name: str, template: str) -> list[str]:
    """The top-level arguments of the first template whose name matches. They nest, so commas alone do not split."""
    opening = re.search(rf"{template}<", name)
    if not opening:
        return []
    arguments, depth, start = [], 0, opening.end()
    for mark in re.finditer(r"[<>,]", name[:MAX_NAME_CHARS]):
        if mark.start() < opening.end():
            continue
        if depth == 0 and mark[0] in ",>":
            arguments.append(name[start : mark.start()].strip())
            start = mark.end()
            if mark[0] == ">":
                break
        depth += {"<": 1, ">": -1, ",": 0}[mark[0]]
    return arguments


def _flags(arguments: list[str], causal_at: int) -> tuple[bool | None, bool]:
    """The causal flag, and the sliding-window flag that follows it."""
    causal, local = ([*arguments[causal_at : causal_at + 2], "", ""])[:2]
    return {"true": True, "false": False}.get(causal), local == "true"


@lru_cache(maxsize=1024)
def shape_from_name(name: str) -> Shape:
    bare = without_parameters(name)
    if "cudnn" in bare:
        return Shape()  # says f16 for bf16 too
    causal: bool | None = None
    local = False
    head_dim = re.search(
        r"Flash_[fb]wd_kernel_traits<(\d+)|FMHA_kernel_traits<\d+, (\d+)|_hd(\d+)|_qkv_(\d+)|[\da-z]H(?:Qk)?(\d+)[A-Z]",
        bare,
    )
    if arguments := template_arguments(bare, "flash_fwd_splitkv_kernel"):
        causal, local = _flags(arguments, 1)
    elif arguments := template_arguments(bare, r"flash_(fwd|bwd_dq_dk_dv_loop\w*)_kernel"):
        causal, local = _flags(arguments, 2)
        local &= len(arguments) > 6  # before flash-attn 2.3 another flag stood there
    elif arguments := template_arguments(bare, r"fmha_(fwd|bwd_\w+)_loop\w*_kernel"):
        causal = _flags(arguments, 2)[0]
    elif arguments := template_arguments(bare, r"CollectiveMainloop[FB]wdSm90"):
        architecture = next((i for i, argument in enumerate(arguments) if "arch::" in argument), len(arguments))
        causal, local = _flags(arguments, architecture + 1)
        tile = [argument for argument in arguments if argument.startswith("cute::tuple")][-1:]
        head_dim = re.search(r"(\d+)> ?>$", tile[0]) if tile else None
    elif re.search(r"fmha(_fwd_hd|_bwd_hd|_v2|Sm\d)", bare):
        causal, local = "ausal" in bare, "liding" in bare
    return Shape(
        dtype=next((dtype for dtype, pattern in _DTYPE_WORDS if re.search(pattern, bare)), None),
        causal=None if local else causal,
        sparse=local,
        kernel_head_dim=int(next(filter(None, head_dim.groups()))[:6]) if head_dim else None,
    )
