"""`pad-dims`: a matmul dimension that keeps the fast tensor-core kernels out."""

from traceattn.explain.fixes.draft import Draft
from traceattn.explain.fixes.matmuls import Precision, matmul_ns, misaligned_size
from traceattn.explain.fixes.unit import Applied, Fix, NotApplicable, Outcome
from traceattn.kineto.events import Mask
from traceattn.kineto.inputs import ELEMENT_BYTES
from traceattn.replay.constants import MATMUL_SPREAD
from traceattn.results.wording import ms
from traceattn.timeline.categories import Category

LEAST_MULTIPLE, ROUND_MULTIPLE = 8, 64  # a large dimension may as well be padded to whole tiles
ROUND_FROM = 1024


def pad_matmuls(draft: Draft) -> Mask:
    """Returns the work that was misaligned."""
    work = draft.work
    half = draft.is_half
    tf32 = (work.ops_where(lambda kind: kind.tf32 is True) | draft.made_tf32) & ~half
    matmuls = (work.category == Category.MATMUL) & draft.remains
    padded = matmuls & False
    precisions: tuple[tuple[Precision, Mask, str], ...] = (("half", half, "bf16"), ("tf32", tf32, "fp32"))
    for precision, which, dtype in precisions:
        sizes = work.of_ops(lambda kind, item_bytes=ELEMENT_BYTES[dtype]: misaligned_size(kind, item_bytes))  # type: ignore[misc]
        if (misaligned := matmuls & which & (sizes > 0)).any():
            draft.shorten(misaligned, matmul_ns(work, precision, padded=True), MATMUL_SPREAD)
            padded |= misaligned
    draft.is_padded = True
    return padded


def _cut_logits(size: int | str) -> str:
    return f"logits = logits[..., :{size}]  # before the loss, to keep the added ones out of the softmax"


def _pad(draft: Draft) -> Outcome:
    work = draft.work
    if not work.platform.is_nvidia:
        return NotApplicable("it is predicted only for NVIDIA GPUs", effect_is_unknown=True)
    padded = pad_matmuls(draft)
    longest = work.kind_of(work.longest(padded)) if padded.any() else None
    size = misaligned_size(longest, ELEMENT_BYTES["bf16"]) if longest else None
    if longest is None or size is None:
        return NotApplicable("no tensor-core matmul is known to have a misaligned dimension")
    multiple = ROUND_MULTIPLE if size >= ROUND_FROM else LEAST_MULTIPLE
    rounded = size + -size % multiple
    of_this_size = padded & (work.of_ops(lambda kind: misaligned_size(kind, ELEMENT_BYTES["bf16"])) == size)
    place = work.place_text(of_this_size)
    return Applied(
        f"{longest.name} ({longest.inputs.describe()}) has the dimension {size}{place}. That is no multiple of "
        f"{LEAST_MULTIPLE}, which keeps the fast kernels out. Such matmuls take {ms(work.ms(padded))}. "
        "If the dimension counts classes, the added logits would take part in the softmax. Cut them off before the "
        "loss and before sampling; with transformers, compute that loss yourself, as Trainer's compute_loss_func does.",
        f"Pad the dimension {size} to {rounded}{place}",
        (
            f"nn.Linear(..., {rounded})  # for a transformers vocabulary: model.resize_token_embeddings({rounded})",
            _cut_logits(size),
        ),
        where={"category": ("matmul",)},
    )


PAD_DIMS = Fix(
    "pad-dims",
    "misaligned-dims",
    "Pad a matmul's dimension to a multiple of 8",
    (
        "model.resize_token_embeddings(pad_to_multiple_of=64)  # or round the layer's size up",
        _cut_logits("old_size"),
    ),
    _pad,
    needs_edit=True,
    alternatives=("compile",),
)
