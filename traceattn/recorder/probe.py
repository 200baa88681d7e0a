"""Learns what a trace lacks: why SDPA chose its backend, Flex's block density, and varlen lengths.

It listens below the level at which torch.compile guards, and passes every call on unchanged. A torch function or
dispatch mode would be simpler, but would recompile the model and switch off fast paths, and so change the results.
"""

import math
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from typing import Any

import torch

from traceattn.recorder import dispatch
from traceattn.recorder.attribution.call_log import LOG, caller_of
from traceattn.recorder.attribution.ops import OUR_OWN_WORK
from traceattn.recorder.attribution.script_calls import end_timed_steps
from traceattn.recorder.attribution.sizes import dtype_name
from traceattn.recorder.device import is_capturing
from traceattn.recorder.masks import mask_kind, mask_pattern
from traceattn.recorder.patching import wrapped
from traceattn.trace.formats.recording import FlexCall, MaskPattern, SdpaCall, VarlenCall

MOST_CALLS = 256  # decoding makes a new shape for every token


def _listener(listen: Callable[..., None]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        # Where torch.compile leaves a part of the model uncompiled, it compiles each Python function that is called.
        @torch._disable_dynamo
        def call(*args: Any, **kwargs: Any) -> Any:
            listen(*args, **kwargs)
            return original(*args, **kwargs)

        return call

    return wrap


def _is_real(tensor: object) -> bool:
    """Not one of the compiler's stand-ins, nor a wrapper such as DTensor, whose ops we must not set off."""
    return type(tensor) in (torch.Tensor, torch.nn.Parameter)


class Probe:
    """Listens to one step that is neither timed nor profiled, since it is slow and waits for the device."""

    def __init__(self) -> None:
        self.sdpa: list[SdpaCall] = []
        self.flex: list[FlexCall] = []
        self._seen: set[tuple[object, ...]] = set()

    @contextmanager
    def listening(self) -> Iterator[None]:
        op = torch.ops.aten.scaled_dot_product_attention.default

        def composite(*args: Any, **kwargs: Any) -> Any:
            return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)

        end_timed_steps()
        with ExitStack() as stack:
            library = torch.library.Library("aten", "IMPL")
            stack.callback(library._destroy)
            # Inference mode skips the autograd keys. All four come after autocast.
            for key in ("AutogradCPU", "AutogradCUDA", "CPU", "CUDA"):
                if not torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key):
                    library.impl("scaled_dot_product_attention", _listener(self._on_sdpa)(composite), key)
            if inductor := sys.modules.get("torch._inductor.runtime.triton_heuristics"):
                stack.enter_context(wrapped(inductor.CachingAutotuner, "run", _listener(self._on_triton_launch)))
            yield

    def _on_sdpa(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_mask: torch.Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **kwargs: Any,
    ) -> None:
        tensors = [query, key, value, *([] if attn_mask is None else [attn_mask])]
        if not all(map(_is_real, tensors)) or query.is_nested or len(self._seen) >= MOST_CALLS:
            return
        layouts = tuple((t.shape, t.stride(), t.dtype, t.requires_grad) for t in tensors)
        args = (query, key, value, attn_mask, dropout_p, is_causal)
        chosen = dispatch.chosen(*args, **kwargs)
        enabled = dispatch.enabled(query.is_cuda)
        # Layers with the same shapes can differ in their masks, as where some have a sliding window.
        mask, pattern = self._read_mask(attn_mask, query.shape[-2], key.shape[-2])
        self._note_caller(attn_mask, mask, pattern)
        if (signature := (layouts, dropout_p, is_causal, chosen, enabled, mask, pattern)) in self._seen:
            return
        self._seen.add(signature)
        reasons = {name: dispatch.refusal(name, *args, **kwargs) for name in dispatch.SDPA_BACKENDS}
        call = SdpaCall(
            query=tuple(query.shape),
            key=tuple(key.shape),
            dtype=dtype_name(query.dtype),
            causal=is_causal,
            masked=attn_mask is not None,
            enabled=enabled,
            refused={name: reason for name, reason in reasons.items() if reason},
            chosen=chosen,
            mask=mask,
            pattern=pattern,
        )
        if call not in self.sdpa:
            self.sdpa.append(call)

    @staticmethod
    def _note_caller(attn_mask: torch.Tensor | None, mask_kind: str | None, pattern: MaskPattern | None) -> None:
        if torch._C._current_graph_task_id() == -1:
            values = LOG.note("sdpa", "", caller_of(sys._getframe())).values
            seen = "none" if attn_mask is None else mask_kind or "unknown"
            values["mask"] = seen if values.get("mask", seen) == seen else "mixed"
            window = f"{pattern.left},{pattern.right}" if pattern and pattern.name == "window" else None
            values["window"] = window if values.get("window", window) == window else None
            values["strided"] = bool(values.get("strided") or (attn_mask is not None and attn_mask.stride(-1) != 1))

    @staticmethod
    def _read_mask(mask: torch.Tensor | None, q_len: int, kv_len: int) -> tuple[str | None, MaskPattern | None]:
        if mask is None or is_capturing() or mask.is_meta:
            return None, None
        kind = None
        try:
            with torch.profiler.record_function(OUR_OWN_WORK):
                kind = mask_kind(mask, q_len, kv_len)
                return kind, mask_pattern(mask, q_len, kv_len)
        except torch.cuda.OutOfMemoryError:
            return kind, None

    def _on_triton_launch(self, kernel: Any, *args: Any, **_: Any) -> None:
        """Inside a compiled model, the arguments of Flex's kernel are the only place where the block mask shows."""
        named = dict(zip(getattr(kernel, "triton_meta", {}).get("signature", ()), args, strict=False))
        if not all(_is_real(named.get(f"arg_{name}")) for name in ("LSE", "KV_NUM_BLKS", "KV_IDX")):
            return
        if is_capturing() or len(self.flex) >= MOST_CALLS:
            return
        with torch.profiler.record_function(OUR_OWN_WORK):
            call = flex_call(named, _constants(kernel))
        if call and call not in self.flex:
            self.flex.append(call)


def _constants(kernel: Any) -> Mapping[str, Any]:
    """Older versions of torch have a template's constants only in its source."""
    if constants := kernel.inductor_meta.get("config_args"):
        return constants
    source = getattr(kernel.fn, "src", "")
    return {name: int(value) for name, value in re.findall(r"(\w+) ?: tl\.constexpr = (\d+)$", source, re.M)}


def flex_call(arguments: Mapping[str, Any], constants: Mapping[str, Any]) -> FlexCall | None:
    """Read a launch of Flex's kernel, or give None where its shapes are in doubt.

    Inputs that share a buffer, as after a fused QKV projection, arrive as that one buffer under the last of their
    names. So the query's shape comes from the log-sum-exp, which is always B, H, S.
    """
    lse, given_key = arguments["arg_LSE"], arguments.get("arg_K")
    head_dim, block = constants.get("QK_HEAD_DIM"), constants.get("SPARSE_KV_BLOCK_SIZE")
    if lse.dim() != 3 or not head_dim or not block:
        return None
    batch, heads, q_len = lse.shape
    kv_heads = heads // constants.get("GQA_SHARED_HEADS", 1)
    if given_key is not None and given_key.dim() == 4 and given_key.shape[1::2] == (kv_heads, head_dim):
        key = tuple(given_key.shape)
    elif "arg_Q" not in arguments:  # One projection made the queries and the keys, so from the same tokens.
        key = (batch, kv_heads, q_len, head_dim)
    else:
        return None
    partial, full = arguments["arg_KV_NUM_BLKS"], arguments.get("arg_FULL_KV_NUM_BLKS")
    kept = int(partial.sum()) + (int(full.sum()) if full is not None and full.shape == partial.shape else 0)
    blocks = partial.numel() * math.ceil(key[2] / block)
    return FlexCall((batch, heads, q_len, head_dim), key, min(1.0, kept / blocks))


class VarlenWatch:
    """Holds on to the offsets of varlen calls, to read them later.

    Lengths differ from step to step, so those of another step would give wrong FLOPs. Keeping a reference launches
    nothing and waits for nothing, and so can be done in the profiled steps themselves.
    """

    def __init__(self) -> None:
        self._held: dict[tuple[int, ...], Sequence[torch.Tensor]] = {}

    @contextmanager
    def listening(self) -> Iterator[None]:
        with ExitStack() as stack:
            if (flash := sys.modules.get("flash_attn_2_cuda")) and "varlen_fwd" in vars(flash):
                stack.enter_context(wrapped(flash, "varlen_fwd", _listener(lambda *args: self._hold(args[4:6]))))
            op = getattr(sys.modules.get("torch.nn.attention.varlen"), "_varlen_attn", None)
            kernels = getattr(op, "_backend_fns", {})
            stack.callback(kernels.update, dict(kernels))
            for device, kernel in list(kernels.items()):
                kernels[device] = _listener(lambda *args, **_: self._hold(args[3:5]))(kernel)
            yield

    def calls(self) -> tuple[VarlenCall, ...]:
        """The distinct calls; none if the offsets of any were overwritten since, as the rest would then mislead."""
        if any(_identity(offsets) != identity for identity, offsets in self._held.items()):
            return ()
        calls = (
            VarlenCall(*(tuple(end - start for start, end in pairwise(side.tolist())) for side in offsets))
            for offsets in self._held.values()
        )
        return tuple(dict.fromkeys(calls))

    def _hold(self, offsets: Sequence[torch.Tensor]) -> None:
        if len(offsets) == 2 and all(map(_is_real, offsets)):
            self._held[_identity(offsets)] = offsets


def _identity(tensors: Sequence[torch.Tensor]) -> tuple[int, ...]:
    return tuple(part for t in tensors for part in (id(t), 0 if t.is_inference() else t._version))
