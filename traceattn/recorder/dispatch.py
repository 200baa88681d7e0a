"""Asks torch which SDPA backend it picks for some inputs, and why it refuses the others."""

import re
import warnings
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

SDPA_BACKENDS = {
    "sdpa-flash": SDPBackend.FLASH_ATTENTION,
    "sdpa-efficient": SDPBackend.EFFICIENT_ATTENTION,
    "sdpa-math": SDPBackend.MATH,
    "sdpa-cudnn": SDPBackend.CUDNN_ATTENTION,
}
_NAMES = {int(backend): name for name, backend in SDPA_BACKENDS.items()}
_ON_CPU = ("sdpa-flash", "sdpa-math")
# torch explains all backends in one series of warnings, under headings: "Flash attention kernel not used because:"
_HEADING = "not used because"
_SOURCE_LINE = re.compile(r"\s*\(Triggered internally at .*", re.DOTALL)


def chosen(*args: Any, **kwargs: Any) -> str | None:
    """The backend for these arguments of `scaled_dot_product_attention`, under the present settings."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return _NAMES.get(torch._fused_sdp_choice(*args, **kwargs))
        except RuntimeError:
            return None


def enabled(on_gpu: bool) -> tuple[str, ...]:
    """The backends that are switched on, most preferred first. torch settles the order at its first choice."""
    if not on_gpu:
        order = list(_ON_CPU)
    elif hasattr(torch._C, "_get_sdp_priority_order"):  # torch 2.6
        order = [_NAMES[number] for number in torch._C._get_sdp_priority_order() if number in _NAMES]
    else:
        order = list(SDPA_BACKENDS)
    switches = {
        "sdpa-flash": torch.backends.cuda.flash_sdp_enabled,
        "sdpa-efficient": torch.backends.cuda.mem_efficient_sdp_enabled,
        "sdpa-math": torch.backends.cuda.math_sdp_enabled,
        "sdpa-cudnn": torch.backends.cuda.cudnn_sdp_enabled,
    }
    return tuple(name for name in order if switches[name]())


def refusal(backend: str, query: torch.Tensor, *args: Any, **kwargs: Any) -> str | None:
    """Why `backend` cannot take these arguments even when it is switched on, or None if it can. Runs no kernel."""
    if not query.is_cuda and backend not in _ON_CPU:
        return "It needs a CUDA GPU."
    warned_always = torch.is_warn_always_enabled()
    torch.set_warn_always(True)  # Some reasons are otherwise given once per process.
    try:
        with warnings.catch_warnings(record=True) as caught, sdpa_kernel(SDPA_BACKENDS[backend]):
            warnings.simplefilter("always")
            try:
                torch._fused_sdp_choice(query, *args, **kwargs)
            except RuntimeError as error:
                return reason_in([str(warning.message) for warning in caught], backend) or str(error)
        return None
    finally:
        torch.set_warn_always(warned_always)


def reason_in(messages: list[str], backend: str) -> str:
    """The messages under the heading of one backend."""
    reasons, ours = [], False
    for message in messages:
        text = " ".join(_SOURCE_LINE.sub("", message).split())
        if _HEADING in text:
            ours = backend.removeprefix("sdpa-") in text.lower()
        elif ours and text not in reasons:
            reasons.append(text)
    return " ".join(reasons)
