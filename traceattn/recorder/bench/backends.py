"""How each backend is called. Layouts are converted here, before anything is timed."""

import importlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate
from typing import Any

import torch
from torch.nn.attention import sdpa_kernel

from traceattn.recorder import dispatch
from traceattn.recorder.bench.inputs import Group
from traceattn.recorder.bench.names import BACKENDS
from traceattn.trace.formats.benchmark import Problem

Tensors = Sequence[torch.Tensor]
FLASH_MODULES = {
    2: ("flash_attn.flash_attn_interface",),
    3: ("flash_attn_interface", "flash_attn_3.flash_attn_interface"),
    4: ("flash_attn.cute.interface",),
}
# Versions 2 and 3 are compiled against the installed torch, which pip's isolated build does not see.
FLASH_INSTALL = {
    2: "`pip install packaging psutil ninja wheel && pip install flash-attn --no-build-isolation`",
    3: "`pip install . --no-build-isolation` in the folder hopper of flash-attention's source",
    4: "`pip install --pre flash-attn-4`",
}
MOST_COMPILED_SHAPES = 10_000
SDPA_GROUPS_HEADS = torch.__version__ >= "2.5"  # has enable_gqa
sdpa = torch.nn.functional.scaled_dot_product_attention


class CannotRun(Exception):
    """The message is the reason."""


@dataclass(frozen=True)
class Plan:
    """One pass over a problem: each function is called with its inputs."""

    calls: Sequence[tuple[Callable[..., Any], Tensors]]
    to_groups: Callable[[Tensors], Tensors] = list  # the outputs as one B, H, S, D tensor per group
    settings: Callable[[], AbstractContextManager[object]] = nullcontext


Planner = Callable[[Problem, Sequence[Group]], Plan]


def planner(name: str) -> Planner:
    if name.startswith("flash-attn-"):
        version, _, form = name.removeprefix("flash-attn-").partition("-")
        return partial({"": _flash, "packed": _flash_packed, "varlen": _flash_varlen}[form], int(version))
    special: dict[str, Planner] = {"sdpa-compiled": _sdpa_compiled, "sdpa-varlen": _sdpa_varlen, "flex": _flex}
    return special.get(name) or partial(_sdpa, name)


def custom_planner(attend: Callable[..., Any]) -> Planner:
    return lambda problem, groups: Plan([(attend, group) for group in groups], settings=_compiler_settings)


def suited(problem: Problem, device: torch.device) -> list[str]:
    """The backends to run when none are named."""
    if device.type != "cuda":
        # The compiled ones run on a CPU if named, but need a C++ compiler and half a minute each.
        return ["sdpa-default", "sdpa-flash", "sdpa-math"]
    absent = tuple(f"flash-attn-{version}" for version in FLASH_MODULES if isinstance(_flash_module(version), str))
    names = [name for name in BACKENDS if not name.startswith(absent) and name != "flash-attn-4-packed"]
    return [name for name in names if problem.lengths or not name.endswith("-varlen")]


@contextmanager
def _compiler_settings() -> Iterator[None]:
    dynamo, functorch = (importlib.import_module(f"torch.{name}.config") for name in ("_dynamo", "_functorch"))
    # After eight shapes torch.compile would fall back to eager, and we would time that under its name.
    limits = dynamo.patch(cache_size_limit=MOST_COMPILED_SHAPES, accumulated_cache_size_limit=MOST_COMPILED_SHAPES)
    # A backward that reuses its saved tensors cannot be run twice.
    with limits, functorch.patch(donated_buffer=False) if hasattr(functorch, "donated_buffer") else nullcontext():
        yield


def _mask(problem: Problem, group: Group) -> torch.Tensor:
    keep = torch.ones(group.q.shape[2], group.k.shape[2], dtype=torch.bool, device=group.q.device)
    return keep.tril() if problem.causal else keep


def _grouped(problem: Problem) -> dict[str, Any]:
    return {"enable_gqa": True} if problem.kv_heads != problem.heads else {}


def _sdpa_arguments(problem: Problem, group: Group) -> dict[str, Any]:
    masking = {"attn_mask": _mask(problem, group)} if problem.mask else {"is_causal": problem.causal}
    return {**masking, "dropout_p": problem.dropout, **(_grouped(problem) if SDPA_GROUPS_HEADS else {})}


def _as_sdpa_takes(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Tensors:
    if SDPA_GROUPS_HEADS or q.shape[1] == k.shape[1]:
        return q, k, v
    return q, *(tensor.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for tensor in (k, v))


def _sdpa_repeating_heads(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **arguments: Any) -> torch.Tensor:
    """As a model must before torch 2.5. It pays for the copies in every call, so they are timed."""
    return sdpa(*_as_sdpa_takes(q, k, v), **arguments)


def _sdpa_function(problem: Problem) -> Callable[..., torch.Tensor]:
    return sdpa if SDPA_GROUPS_HEADS or problem.kv_heads == problem.heads else _sdpa_repeating_heads


def _refuse_dropout(problem: Problem) -> None:
    if problem.dropout:
        raise CannotRun("It takes no dropout.")


def _sdpa(name: str, problem: Problem, groups: Sequence[Group]) -> Plan:
    calls = [(partial(_sdpa_function(problem), **_sdpa_arguments(problem, group)), group) for group in groups]
    if name == "sdpa-default":
        return Plan(calls)
    for call, group in calls:
        if reason := dispatch.refusal(name, *_as_sdpa_takes(*group), **call.keywords):
            raise CannotRun(reason)
    return Plan(calls, settings=partial(sdpa_kernel, dispatch.SDPA_BACKENDS[name]))


def _forward_to(attend: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Compiled in place of `attend`, whose own cache of compiled shapes is the user's."""
    return attend(*args, **kwargs)


@cache
def _compiled() -> Callable[..., Any]:
    return torch.compile(_forward_to, dynamic=False, fullgraph=True)


def _sdpa_compiled(problem: Problem, groups: Sequence[Group]) -> Plan:
    attend = partial(_compiled(), _sdpa_function(problem))
    calls = [(partial(attend, **_sdpa_arguments(problem, group)), group) for group in groups]
    return Plan(calls, settings=_compiler_settings)


def _causal(batch: torch.Tensor, head: torch.Tensor, row: torch.Tensor, column: torch.Tensor) -> torch.Tensor:
    return row >= column


def _flex(problem: Problem, groups: Sequence[Group]) -> Plan:
    _refuse_dropout(problem)
    flex = _torch_module("flex_attention", since="2.5")

    def block_mask(group: Group) -> object:
        if not (problem.mask or problem.causal):
            return None
        keep = _mask(problem, group) if problem.mask else None
        rule = _causal if keep is None else lambda batch, head, row, column: keep[row, column]
        return flex.create_block_mask(rule, None, None, group.q.shape[2], group.k.shape[2], device=group.q.device)

    attend = partial(_compiled(), flex.flex_attention, **_grouped(problem))
    return Plan([(partial(attend, block_mask=block_mask(g)), g) for g in groups], settings=_compiler_settings)


def _torch_module(name: str, since: str) -> Any:
    try:
        return importlib.import_module(f"torch.nn.attention.{name}")
    except ImportError as error:
        raise CannotRun(f"It needs torch {since} or later.") from error


def _check_flash_rules(problem: Problem, groups: Sequence[Group]) -> None:
    if not groups[0].q.is_cuda:
        raise CannotRun("It needs a CUDA GPU.")
    if problem.mask:
        raise CannotRun("It takes no mask tensor.")
    if problem.causal and problem.q_len != problem.kv_len and not problem.lengths:
        raise CannotRun("With unequal lengths it aligns the causal mask bottom right, and SDPA top left.")


def _swapped(tensors: Tensors) -> Tensors:
    """Between B, H, S, D and B, S, H, D."""
    return [tensor.transpose(1, 2) for tensor in tensors]


class _Concatenated:
    """All sequences end to end, in T, H, D."""

    def __init__(self, groups: Sequence[Group]) -> None:
        self.qkv = [torch.cat([t.flatten(0, 1) for t in _swapped(side)]) for side in zip(*groups, strict=True)]
        sides = [[group[side].shape[2] for group in groups for _ in range(len(group.q))] for side in (0, 1)]
        self.offsets = [torch.tensor([0, *accumulate(s)], dtype=torch.int32, device=groups[0].q.device) for s in sides]
        self.longest = [max(lengths) for lengths in sides]
        self._shapes = [(len(group.q), group.q.shape[2]) for group in groups]

    def to_groups(self, outputs: Tensors) -> Tensors:
        pieces = outputs[0].split([batch * length for batch, length in self._shapes])
        return _swapped([piece.unflatten(0, shape) for piece, shape in zip(pieces, self._shapes, strict=True)])


def _sdpa_varlen(problem: Problem, groups: Sequence[Group]) -> Plan:
    _check_flash_rules(problem, groups)
    _refuse_dropout(problem)
    varlen_attn = _torch_module("varlen", since="2.10").varlen_attn
    accepted = inspect.signature(varlen_attn).parameters
    options = _grouped(problem) if "enable_gqa" in accepted else {}
    if problem.causal:
        options.update({"is_causal": True} if "is_causal" in accepted else {"window_size": (-1, 0)})
    joined = _Concatenated(groups)
    sizes = (*joined.offsets, *joined.longest)
    return Plan([(lambda *qkv: varlen_attn(*qkv, *sizes, **options), joined.qkv)], joined.to_groups)


@cache
def _flash_module(version: int) -> Any:
    """The package's interface, or the reason why there is none."""
    reason = f"flash-attn {version} is not installed. Run {FLASH_INSTALL[version]}."
    for name in FLASH_MODULES[version]:
        try:
            return importlib.import_module(name)
        except Exception as error:  # A build for another torch can fail in any way.
            if not (isinstance(error, ModuleNotFoundError) and name.startswith(error.name or "")):
                reason = f"flash-attn {version} cannot be imported: {error}"
    return reason


def _flash_interface(version: int, problem: Problem, groups: Sequence[Group]) -> Any:
    _check_flash_rules(problem, groups)
    if isinstance(module := _flash_module(version), str):
        raise CannotRun(module)
    if version > 2:
        _refuse_dropout(problem)
    return module


def _flash_options(problem: Problem) -> dict[str, Any]:
    return {"causal": problem.causal, "dropout_p": problem.dropout} if problem.dropout else {"causal": problem.causal}


def _packable(groups: Sequence[Group]) -> bool:
    return all(group.q.shape == group.k.shape for group in groups)


def _flash(version: int, problem: Problem, groups: Sequence[Group]) -> Plan:
    attend = partial(_flash_interface(version, problem, groups).flash_attn_func, **_flash_options(problem))
    return Plan([(attend, [t.contiguous() for t in _swapped(group)]) for group in groups], _swapped)


def _flash_packed(version: int, problem: Problem, groups: Sequence[Group]) -> Plan:
    packed = getattr(_flash_interface(version, problem, groups), "flash_attn_qkvpacked_func", None)
    if packed is None:
        raise CannotRun(f"flash-attn {version} has no packed form.")
    if not _packable(groups):
        raise CannotRun("Packing needs the same heads and length for queries and keys.")
    attend = partial(packed, **_flash_options(problem))
    return Plan([(attend, [torch.stack(_swapped(g), dim=2)]) for g in groups], _swapped)


def _flash_varlen(version: int, problem: Problem, groups: Sequence[Group]) -> Plan:
    interface = _flash_interface(version, problem, groups)
    joined = _Concatenated(groups)
    (q_offsets, k_offsets), (q_longest, k_longest) = joined.offsets, joined.longest
    if _packable(groups) and (packed := getattr(interface, "flash_attn_varlen_qkvpacked_func", None)):
        attend = partial(packed, cu_seqlens=q_offsets, max_seqlen=q_longest, **_flash_options(problem))
        return Plan([(attend, [torch.stack(joined.qkv, dim=1)])], joined.to_groups)
    options = {"cu_seqlens_q": q_offsets, "cu_seqlens_k": k_offsets, **_flash_options(problem)}
    if "max_seqlen_q" in inspect.signature(interface.flash_attn_varlen_func).parameters:  # not in early version 4
        options.update(max_seqlen_q=q_longest, max_seqlen_k=k_longest)
    return Plan([(partial(interface.flash_attn_varlen_func, **options), joined.qkv)], joined.to_groups)
