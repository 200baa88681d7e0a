"""The code that makes one attention call again, for each backend that needs only torch or flash-attn."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from traceattn.attention.dispatch import MATH, recorded_calls
from traceattn.attention.shape import Shape
from traceattn.attention.signatures import FLEX_BLOCK
from traceattn.sharing.repro.calls import MainCall
from traceattn.sharing.repro.case import DTYPES, FLOATS, CannotRebuildError, Case, Tensor, literal
from traceattn.sharing.repro.operands import Operands, mask_code, qkv_code, read_operands, sequence_offsets
from traceattn.trace.formats.recording import Recorded

_SDPA_BACKENDS = {
    "sdpa-flash": "FLASH_ATTENTION",
    "sdpa-cudnn": "CUDNN_ATTENTION",
    "sdpa-efficient": "EFFICIENT_ATTENTION",
    "sdpa-math": "MATH",
    "sdpa-other": None,
}
_ON_THE_CPU_TOO = ("FLASH_ATTENTION", "MATH")
# The module, and its functions for equal and for varying lengths.
_FLASH_ATTN = {
    "flash-attn-1": ("flash_attn.flash_attn_interface", None, "flash_attn_unpadded_func"),
    "flash-attn-2": ("flash_attn", "flash_attn_func", "flash_attn_varlen_func"),
    "flash-attn-3": ("flash_attn_interface", "flash_attn_func", "flash_attn_varlen_func"),
    "flash-attn-4": ("flash_attn.cute", "flash_attn_func", "flash_attn_varlen_func"),
}
_TAKE_DROPOUT = ("flash-attn-1", "flash-attn-2")
_GRADIENTS_WANTED = 10  # the position of `grad_input_mask` in the efficient backend's backward op


@dataclass(frozen=True)
class _Code:
    call: list[str]
    setup: list[str] = field(default_factory=list)
    unknowns: list[str] = field(default_factory=list)
    more_inputs: tuple[str, ...] = ()


def attention_case(call: MainCall, recording: Recorded | None) -> Case:
    kind, shape = call.kind, call.kind.shape
    backend = next((name for name in _WRITERS if name == kind.backend), None)
    if backend is None:
        raise CannotRebuildError("it needs a package other than torch and flash-attn")
    operands = read_operands(call, heads_first=backend not in _FLASH_ATTN)
    code = _WRITERS[backend](call, operands, recording)
    setup, unknowns = qkv_code(operands)
    sizes = f"{literal(operands.q.dims)} {operands.dtype}{', causal' if shape.causal else ''}"
    return Case(
        title=f"{backend}, q {sizes}{', masked' if operands.mask else ''}",
        calls_per_step=call.calls_per_step,
        setup=setup + code.setup,
        call=code.call,
        forward=call.forward,
        backward=call.backward,
        inputs=["q", "k", "v", *code.more_inputs] if call.backward else [],
        gradient_strides=_gradient_strides(call, operands),
        unknowns=unknowns + code.unknowns,
        package="flash-attn" if backend in _FLASH_ATTN else None,
        tf32=call.tf32,
        fell_back=_fell_back(call, recording),
    )


def _fell_back(call: MainCall, recording: Recorded | None) -> bool:
    """Whether the math backend ran without being asked for, as far as is known."""
    recorded = recorded_calls(call.kind.shape, recording)
    return call.kind.backend == MATH and not (recorded and all(one.enabled == (MATH,) for one in recorded))


def _gradient_strides(call: MainCall, operands: Operands) -> tuple[int, ...] | None:
    """The gradient of the output is the first argument of the first op of the backward pass."""
    dims = (*operands.q.dims[:-1], operands.v.dims[-1])
    first = next((inputs for inputs in call.backward_inputs if inputs.shape(0) == dims), None)
    return Tensor.checked(dims, first.stride(0), operands.dtype).strides if first else None


def _dropout(shape: Shape) -> float:
    return shape.dropout if shape.dropout is not None and 0 <= shape.dropout <= 1 else 0.0


def _unknown_options(shape: Shape) -> list[str]:
    options = {"is_causal": shape.causal, "the dropout": shape.dropout}
    return [f"{name}: here it is off" for name, value in options.items() if value is None]


def _sdpa(call: MainCall, operands: Operands, recording: Recorded | None) -> _Code:
    shape = call.kind.shape
    if shape.is_varlen:
        return _sdpa_varlen(call, recording)
    setup, unknowns = mask_code(operands.mask, shape.mask.kind if shape.mask else None)
    # is_causal=True aligns the first query with the first key, which is other work where the lengths differ.
    is_lower_right = bool(shape.causal) and shape.causal_bottom_right and shape.q_len != shape.kv_len
    if is_lower_right and not operands.mask:
        lengths = literal((operands.q.dims[-2], operands.k.dims[-2]))
        setup += ["from torch.nn.attention.bias import causal_lower_right", f"mask = causal_lower_right{lengths}"]
    arguments = [
        "q, k, v",
        *(["attn_mask=mask"] if operands.mask or is_lower_right else []),
        f"dropout_p={literal(_dropout(shape))}",
        f"is_causal={literal(bool(shape.causal) and not is_lower_right)}",
        f"scale={literal(shape.scale)}",
        *(["enable_gqa=True"] if shape.heads != shape.kv_heads else []),
    ]
    contexts = [f"torch.autocast(DEVICE, {DTYPES[operands.dtype]})"] if operands.under_autocast else []
    if (member := _SDPA_BACKENDS[call.kind.backend]) and not _fell_back(call, recording):
        choice = f"SDPBackend.{member}"
        if member not in _ON_THE_CPU_TOO:
            choice += ' if DEVICE == "cuda" else SDPBackend.MATH'
        setup = ["from torch.nn.attention import SDPBackend, sdpa_kernel", *setup]
        contexts.insert(0, f"sdpa_kernel({choice})")
    line = f"return F.scaled_dot_product_attention({', '.join(arguments)})"
    is_learned = _has_learned_bias(call, operands)
    if is_learned and call.kind.backend == "sdpa-math":
        unknowns.append("whether the bias is learned: here it is, since it differs between heads")
    if call.kind.evidence == "shapes":
        unknowns.append("the kernels that torch.compile made of this call, and its mask: here it runs uncompiled")
    return _Code(
        [f"with {', '.join(contexts)}:", f"    {line}"] if contexts else [line],
        setup,
        unknowns + _unknown_options(shape),
        ("mask",) if is_learned else (),
    )


def _has_learned_bias(call: MainCall, operands: Operands) -> bool:
    mask = call.kind.shape.mask
    if mask is None or operands.mask is None or operands.mask.dtype not in FLOATS:
        return False
    if call.kind.backend == "sdpa-math":
        return mask.is_bias_per_head and mask.kind in (None, "neither")
    return any(inputs.flags(_GRADIENTS_WANTED)[3:] == (True,) for inputs in call.backward_inputs)


def _sdpa_varlen(call: MainCall, recording: Recorded | None) -> _Code:
    shape = call.kind.shape
    if call.kind.backend != "sdpa-flash":
        raise CannotRebuildError("only its flash backend can be asked for with varying lengths")
    setup, unknowns = sequence_offsets(shape, recording)
    options = f"{literal(_dropout(shape))}, {literal(bool(shape.causal))}, False, scale={literal(shape.scale)}"
    if shape.window:
        options += f", window_size_left={literal(shape.window[0])}, window_size_right={literal(shape.window[1])}"
    lengths = "q_offsets, k_offsets, max(q_lengths), max(k_lengths)"
    return _Code([f"return torch.ops.aten._flash_attention_forward(q, k, v, {lengths}, {options})[0]"], setup, unknowns)


def _flash_attn(call: MainCall, operands: Operands, recording: Recorded | None) -> _Code:
    backend, shape = call.kind.backend, call.kind.shape
    module, dense, varlen = _FLASH_ATTN[backend]
    function = varlen if shape.is_varlen else dense
    if function is None:
        raise CannotRebuildError("the trace does not hold its lengths")
    setup, arguments = [f"from {module} import {function}"], ["q, k, v"]
    unknowns: list[str] = []
    if shape.is_varlen:
        offsets, unknowns = sequence_offsets(shape, recording)
        setup += offsets
        arguments += ["cu_seqlens_q=q_offsets, cu_seqlens_k=k_offsets"]
        arguments += ["max_seqlen_q=max(q_lengths), max_seqlen_k=max(k_lengths)"]
    if backend in _TAKE_DROPOUT:
        arguments.append(f"dropout_p={literal(_dropout(shape))}")
    arguments += [f"softmax_scale={literal(shape.scale)}", f"causal={literal(bool(shape.causal))}"]
    if shape.scale is None:
        unknowns.append("a scale: here it is the default")
    if shape.window:
        arguments.append(f"window_size={literal(shape.window)}")
    elif shape.sparse:
        unknowns.append("its window or mask function, if it has one: here it has none")
    lines = [
        f"output = {function}({', '.join(arguments)})",
        "return output[0] if isinstance(output, tuple) else output",
    ]
    return _Code(lines, setup, unknowns)


def _flex(call: MainCall, operands: Operands, recording: Recorded | None) -> _Code:
    q, k = operands.q.dims, operands.k.dims
    if len(q) != 4 or len(k) != 4:
        raise CannotRebuildError("the trace does not hold all of its sizes")
    is_compiled = call.kind.backend == "flex"
    setup = [
        "from torch.nn.attention.flex_attention import create_block_mask, flex_attention",
        f"flex = {'torch.compile(flex_attention)' if is_compiled else 'flex_attention'}",
    ]
    density = next((one.density for one in (recording.flex if recording else ()) if one.query == q), None)
    blocks = math.ceil(k[2] / FLEX_BLOCK)
    kept = blocks if density is None else max(1, round(density * blocks))
    setup += [
        "# Put the real mask function here.",
        f"visible = lambda b, h, i, j: (i // {FLEX_BLOCK} - j // {FLEX_BLOCK}) % {literal(blocks)} < {literal(kept)}",
        f"block_mask = create_block_mask(visible, None, None, {literal(q[2])}, {literal(k[2])}, device=DEVICE)",
    ]
    stand_in = "no block is skipped" if density is None else "a band keeps about as many blocks as in the trace"
    return _Code(
        [f"return flex(q, k, v, block_mask=block_mask, enable_gqa={literal(q[1] != k[1])})"],
        setup,
        [f"the mask function and the score function: here {stand_in}, and no score is changed"],
    )


def _hand_written(call: MainCall, operands: Operands, recording: Recorded | None) -> _Code:
    shape, q, k = call.kind.shape, operands.q.dims, operands.k.dims
    if q[:-2] != k[:-2]:
        raise CannotRebuildError("the trace does not say how its heads were grouped")
    setup, lines = [], [f"scores = q @ k.transpose(-2, -1) * {literal(q[-1])} ** -0.5"]
    if shape.masked or shape.causal:
        setup = [f"hidden = torch.ones({literal((q[-2], k[-2]))}, dtype=torch.bool, device=DEVICE).triu(1)"]
        lines.append("scores = scores.masked_fill(hidden, -torch.inf)")
    lines.append(f"return F.dropout(scores.softmax(-1), {literal(_dropout(shape))}) @ v")
    mask = "a causal mask" if setup else "no mask"
    return _Code(lines, setup, [f"the model's own code: this is the usual form, with {mask}, and no casts or copies"])


_WRITERS: dict[str, Callable[[MainCall, Operands, Recorded | None], _Code]] = {
    **dict.fromkeys(_SDPA_BACKENDS, _sdpa),
    **dict.fromkeys(_FLASH_ATTN, _flash_attn),
    "flex": _flex,
    "flex-uncompiled": _flex,
    "hand-written": _hand_written,
}
