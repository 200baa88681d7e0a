"""What an attention mask hides. Reading a mask waits for the device, so this is not for timed steps."""

import torch
from msgspec.structs import replace

from traceattn.trace.formats.recording import MASK_BLOCK, MaskPattern

# Models that avoid -inf add this or less, after which exp() is zero even in fp32. BERT's -10000 is -9984 in bf16.
HIDING_BIAS = -9984.0


def is_plain_mask(mask: object) -> bool:
    """`causal_lower_right` and its like are tensors only in name."""
    return isinstance(mask, torch.Tensor) and not hasattr(mask, "variant")


def is_causal_mask(mask: torch.Tensor, q_len: int, kv_len: int) -> bool:
    """Whether `is_causal=True` in the mask's place gives the same result."""
    return mask_kind(mask, q_len, kv_len) == "causal"


def mask_kind(mask: torch.Tensor, q_len: int, kv_len: int) -> str:
    """`causal`, `padding` (some keys are hidden from all queries, perhaps along with the future) or `neither`."""
    visible = _visible(mask)
    if visible is None or visible.shape[-2] not in (1, q_len) or visible.shape[-1] not in (1, kv_len):
        return "neither"
    past = torch.ones(q_len, kv_len, dtype=torch.bool, device=mask.device).tril_()
    if bool((visible == past).all()):
        return "causal"
    # Libraries differ on what a padded query sees: nothing, everything or the real keys. So only real ones count.
    last_query = visible[..., -1:, :]
    real_keys = torch.where(last_query.any(-1, keepdim=True), last_query, visible.any(-2, keepdim=True))
    if bool(real_keys.all()):
        return "neither"
    if bool((visible == real_keys).all()):
        return "padding"
    if q_len != kv_len:
        return "neither"
    # A sliding window also hides early keys from the last query, but its early queries see them.
    sees_no_padding = ~(visible & ~real_keys).any(-1, keepdim=True)
    padded_query_fits = sees_no_padding | visible.all(-1, keepdim=True)
    is_real_query = real_keys.transpose(-1, -2)
    for expected in (real_keys, real_keys & past):
        real_query_fits = (visible == expected).all(-1, keepdim=True)
        if bool(torch.where(is_real_query, real_query_fits, padded_query_fits).all()):
            return "padding"
    return "neither"


def _visible(mask: torch.Tensor) -> torch.Tensor | None:
    """Which scores count, or None for a bias that does more than hide."""
    if mask.requires_grad:
        return None
    # An expanded mask repeats itself for each batch or head, and one copy is enough.
    mask = torch.atleast_2d(mask[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in mask.stride())])
    if mask.dtype == torch.bool:
        return mask
    visible = mask == 0
    return visible if bool((visible | (mask <= HIDING_BIAS)).all()) else None


def mask_pattern(mask: torch.Tensor, q_len: int, kv_len: int) -> MaskPattern | None:
    """None for a bias, and for a mask that is the same for all queries."""
    visible = _visible(mask)
    if visible is None or visible.shape[-2:] != (q_len, kv_len) or not visible.numel():
        return None
    other = MaskPattern("other", _block_density(visible))
    if q_len != kv_len:
        return other
    # In each of the known patterns a query sees one unbroken run of keys, from `first` to `last`.
    as_numbers, query = visible.view(torch.uint8), torch.arange(q_len, device=mask.device)
    first, last = as_numbers.argmax(-1), kv_len - 1 - as_numbers.flip(-1).argmax(-1)
    if not _all(as_numbers.sum(-1, dtype=torch.int32) == last - first + 1):
        return other
    left, right = int((query - first).max()), int((last - query).max())
    is_window = _all(first == (query - left).clamp(min=0)) and _all(last == (query + right).clamp(max=kv_len - 1))
    if is_window and min(left, right) >= 0:
        return replace(other, name="window", left=left, right=right) if left < kv_len - 1 else other
    if _all(first == 0) and _all(last == torch.maximum(query, last[..., :1])):
        return replace(other, name="prefix")
    begins = first == query
    if not _all(begins | (first == first.roll(1, -1))):
        return other
    if _all(last == query):
        return replace(other, name="documents", right=0)
    ends = begins.roll(-1, -1)
    return replace(other, name="documents") if _all(last == torch.where(ends, query, last.roll(-1, -1))) else other


def _all(truths: torch.Tensor) -> bool:
    return bool(truths.all())


def _block_density(visible: torch.Tensor) -> float:
    """The share of FlexAttention's blocks in which any score counts."""
    rows, columns = visible.shape[-2:]
    padded = torch.nn.functional.pad(visible, (0, -columns % MASK_BLOCK, 0, -rows % MASK_BLOCK))
    blocks = padded.unflatten(-1, (-1, MASK_BLOCK)).any(-1).unflatten(-2, (-1, MASK_BLOCK)).any(-2)
    return round(int(blocks.sum()) / blocks.numel(), 4)
