"""What an attention mask hides. Reading a mask waits for the device, so this is not for timed steps."""

import torch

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
