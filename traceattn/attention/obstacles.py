"""The rules by which torch refuses a fused SDPA backend, after its sdp_utils.cpp from 2.2 to 2.14."""

import re
from collections.abc import Iterator

import msgspec

from traceattn.attention.shape import Shape
from traceattn.trace.header import Device

Version = tuple[int, int]

CUDNN, FLASH, EFFICIENT = FUSED_BACKENDS = ("sdpa-cudnn", "sdpa-flash", "sdpa-efficient")
CUDNN_DROPOUT_STEPS = 16
CUDNN_HEAD_DIM, FLASH_HEAD_DIM, ROCM_HEAD_DIM = 128, 256, 512
_HALF = ("fp16", "bf16")
_SMALL_SHARED_MEMORY = ((8, 6), (8, 7), (8, 9), (12, 0), (12, 1))  # too little for flash's widest backward tiles


class Obstacle(msgspec.Struct, frozen=True):
    """A rule that a call breaks."""

    code: str  # gpu, rank, qkv-stride, mask-stride, dtype, mask, mask-shape, mask-grad, head-dim, unequal-lengths,
    # grouped-heads, dropout, single-key; refused, where only torch's own words say why; or unknown
    reason: str
    remedy: str | None = None
    certain: bool = True  # False where it depends on something that the trace does not state, such as a version


class Platform(msgspec.Struct, frozen=True):
    """Where a call ran. A version is None where the trace does not state it."""

    device: Device
    torch: Version | None = None
    cudnn: Version | None = None
    training: bool = True

    @classmethod
    def of(cls, device: Device, versions: dict[str, str], *, training: bool) -> "Platform":
        return cls(device, _version(versions.get("torch")), _version(versions.get("cudnn")), training)

    @property
    def is_cpu(self) -> bool:
        return self.device.name == "CPU"

    @property
    def is_nvidia(self) -> bool:
        return self.device.compute_capability is not None

    @property
    def is_hopper_or_blackwell(self) -> bool:
        """The data-centre chips, sm90 and sm10x, for which cuDNN has kernels of their own."""
        return self.device.compute_capability is not None and self.device.compute_capability[0] in (9, 10)

    def torch_before(self, version: Version) -> bool | None:
        return None if self.torch is None else self.torch < version


def _version(text: str | None) -> Version | None:
    numbers = re.match(r"(\d{1,4})\.(\d{1,4})", text) if text else None
    return (int(numbers[1]), int(numbers[2])) if numbers else None


def obstacles_to(backend: str, shape: Shape, platform: Platform) -> tuple[Obstacle, ...]:
    """Each rule of a fused backend that a dense call on a GPU breaks, or may break."""
    own_rules = {FLASH: _flash_rules, EFFICIENT: _efficient_rules, CUDNN: _cudnn_rules}[backend]
    return (*_common_rules(backend, shape, platform), *own_rules(shape, platform))


def _if(applies: bool | None, code: str, reason: str, remedy: str | None) -> Iterator[Obstacle]:
    """A rule that only some versions have. `applies` is None where the version is unknown."""
    if applies is not False:
        yield Obstacle(code, reason if applies else f"it may refuse the call: {reason}", remedy, bool(applies))


def _common_rules(backend: str, shape: Shape, platform: Platform) -> Iterator[Obstacle]:
    capability = platform.device.compute_capability
    if capability and capability < (8, 0):
        gpu = f"an Ampere GPU or later, and this is sm{capability[0]}{capability[1]}"
        if backend != EFFICIENT:
            yield Obstacle("gpu", f"it needs {gpu}")
        elif shape.dtype == "bf16":
            yield Obstacle("dtype", f"bf16 needs {gpu}", "use fp16")
    reshape = "reshape to (batch, heads, length, head dim)"
    if shape.rank == 3:
        yield from _if(platform.torch_before((2, 14)), "rank", "before torch 2.14 it takes no 3-D tensors", reshape)
    elif shape.rank not in (None, 4):
        yield Obstacle("rank", f"it needs 4-D tensors, and these have {shape.rank} dimensions", reshape)
    if shape.last_dim_contiguous is False:
        yield Obstacle("qkv-stride", "it needs stride 1 in the last dimension", "make q, k and v contiguous")
    if backend != FLASH and shape.mask and shape.mask.last_dim_contiguous is False:
        reason = f"it needs stride 1 in the mask's last dimension, and this mask has {shape.mask.strides[-1]}"
        yield Obstacle("mask-stride", reason, "call .contiguous() on the mask")
    if shape.dtype and shape.dtype not in _HALF and (backend, shape.dtype) != (EFFICIENT, "fp32"):
        yield Obstacle("dtype", f"it does not take {shape.dtype}", "run attention in bf16 or fp16 (torch.autocast)")


def _flash_rules(shape: Shape, platform: Platform) -> Iterator[Obstacle]:
    if shape.masked:
        yield Obstacle("mask", "it takes no attn_mask", _instead_of_mask(shape))
    if shape.causal and shape.q_len != shape.kv_len and not shape.causal_bottom_right:
        reason = "it takes is_causal only with equal lengths"
        yield Obstacle("unequal-lengths", reason, "use torch.nn.attention.bias.causal_lower_right")
    if shape.head_dim is None:
        return
    if shape.v_head_dim not in (None, shape.head_dim):
        yield Obstacle("head-dim", "it needs one head dim for q, k and v", f"pad v to {shape.head_dim}")
    yield from _head_dim_limit(shape.head_dim, platform)
    is_cramped = platform.training and platform.device.compute_capability in _SMALL_SHARED_MEMORY
    if is_cramped and 192 < shape.head_dim <= (FLASH_HEAD_DIM if shape.dropout else 224):
        dropout = " and dropout" if shape.head_dim > 224 else ""
        reason = f"on this GPU it cannot train with head dim {shape.head_dim}{dropout}"
        yield Obstacle("head-dim", reason, "use a head dim of 192 or less")


def _instead_of_mask(shape: Shape) -> str | None:
    kind = shape.mask.kind if shape.mask else None
    if kind == "causal":
        return "pass is_causal=True and no mask"
    if kind == "padding" or (shape.mask and shape.mask.is_same_for_all_queries):
        return "pack the batch for varlen attention"
    if shape.mask and not shape.mask.may_be_causal:
        return None
    return "pass is_causal=True if the mask is causal, or pack the batch for varlen attention if it is padding"


def _head_dim_limit(head_dim: int, platform: Platform) -> Iterator[Obstacle]:
    limit, remedy = FLASH_HEAD_DIM if platform.is_nvidia else ROCM_HEAD_DIM, "use more and smaller heads"
    if head_dim > limit:
        yield Obstacle("head-dim", f"head dim {head_dim} is above its {limit}", remedy)
    elif head_dim > FLASH_HEAD_DIM:  # AOTriton 0.9 raised ROCm's limit
        reason = f"before torch 2.7 it takes no head dim above {FLASH_HEAD_DIM}"
        yield from _if(platform.torch_before((2, 7)), "head-dim", reason, remedy)


def _alignment(shape: Shape) -> Iterator[Obstacle]:
    multiple = 4 if shape.dtype == "fp32" else 8
    if odd := next((size for size in (shape.head_dim, shape.v_head_dim) if size and size % multiple), None):
        reason = f"it needs a head dim that is a multiple of {multiple}"
        yield Obstacle("head-dim", reason, f"pad the head dim to {odd + -odd % multiple}")


def _efficient_rules(shape: Shape, platform: Platform) -> Iterator[Obstacle]:
    yield from _alignment(shape)
    if not platform.is_nvidia and shape.head_dim:
        yield from _head_dim_limit(shape.head_dim, platform)
    if shape.kv_heads not in (None, shape.heads):
        reason, remedy = "it takes no grouped-query heads", "repeat k and v to the query's head count"
        if platform.is_nvidia:
            yield from _if(platform.torch_before((2, 14)), "grouped-heads", f"before torch 2.14 {reason}", remedy)
        else:
            yield Obstacle("grouped-heads", reason, remedy)


def _cudnn_rules(shape: Shape, platform: Platform) -> Iterator[Obstacle]:
    yield from _alignment(shape)
    yield from _cudnn_head_dims(shape, platform)
    yield from _cudnn_dropout(shape, platform)
    if shape.kv_len == 1:
        yield Obstacle("single-key", "it does not take a single key")
    if shape.mask and len(shape.mask.dims) not in (2, 4):
        yield Obstacle("mask-shape", "it needs a mask of 2 or 4 dimensions", "unsqueeze the mask to 4 dimensions")
    # The trace does not say what requires grad, but a bias for each head is usually learned.
    if shape.mask and shape.mask.is_bias_per_head and platform.training:
        yield from _if(None, "mask-grad", "it takes no bias that is being trained", None)


def _cudnn_head_dims(shape: Shape, platform: Platform) -> Iterator[Obstacle]:
    if shape.head_dim is None or shape.v_head_dim is None:
        return
    dims = (shape.head_dim, shape.v_head_dim)
    if max(dims) <= CUDNN_HEAD_DIM:
        return
    remedy = f"use a head dim of {CUDNN_HEAD_DIM} or less"
    has_backward = dims in ((192, 128), (256, 256))
    if not platform.is_hopper_or_blackwell or max(dims) > 256 or (platform.training and not has_backward):
        yield Obstacle("head-dim", f"head dim {max(dims)} is too large for it on this GPU", remedy)
        return
    needed = (9, 11) if dims == (192, 128) else (9, 23)
    too_old = None if platform.cudnn is None else platform.cudnn < needed
    yield from _if(too_old, "head-dim", f"head dim {max(dims)} needs cuDNN {needed[0]}.{needed[1]} or later", remedy)


def _cudnn_dropout(shape: Shape, platform: Platform) -> Iterator[Obstacle]:
    if not shape.dropout:
        return
    if platform.cudnn and (9, 11) <= platform.cudnn <= (9, 13):
        yield Obstacle("dropout", "cuDNN 9.11 to 9.13 takes no dropout", "upgrade cuDNN")
    if shape.q_len == 1:
        yield Obstacle("dropout", "it takes no dropout with a single query")
    steps = shape.dropout * CUDNN_DROPOUT_STEPS
    if steps != round(steps):
        applies = None if platform.torch is None else platform.torch >= (2, 12)
        reason = f"from torch 2.12 it needs a dropout that is a multiple of 1/16, and this is {shape.dropout:g}"
        yield from _if(applies, "dropout", reason, f"use a dropout of {max(round(steps), 1) / CUDNN_DROPOUT_STEPS:g}")
