"""A matmul dimension that keeps the fast tensor-core kernels out."""

from dataclasses import dataclass

from traceattn.causes.cause import Absent, Cause, Words, WorkMatch
from traceattn.causes.pricing.matmuls import find_misaligned, pad_matmuls, size_in_half
from traceattn.cost.kinds import OpKind
from traceattn.cost.times import Precision
from traceattn.quantities import ms
from traceattn.replay.editable import EditableStep
from traceattn.replay.study import Study
from traceattn.trace.events import Mask

LEAST_MULTIPLE, ROUND_MULTIPLE = 8, 64  # a large dimension may as well be padded to whole tiles
ROUND_FROM = 1024


@dataclass(frozen=True, kw_only=True)
class Misaligned(WorkMatch):
    """`which` has the matmuls of the longest one's size."""

    longest: OpKind
    size: int
    all_sizes: dict[Precision, Mask]


class PadDims(Cause[Misaligned]):
    """The fast kernels need rows that are a multiple of 16 bytes long, which a vocabulary of 50,257 is not. Round it
    up to 50,304. The added logits would take part in the softmax, so cut them off before the loss and before
    sampling. With transformers, compute that loss yourself, as with Trainer's `compute_loss_func`."""

    name, code = "pad-dims", "misaligned-dims"
    after, excludes, opened_by = ("tf32",), ("compile",), ("bf16", "tf32")

    def detect(self, step: EditableStep) -> list[Misaligned] | Absent:
        work, by_precision = step.work, find_misaligned(step)
        misaligned = by_precision["half"] | by_precision["tf32"]
        longest = work.kind_of(work.longest(misaligned)) if misaligned.any() else None
        size = size_in_half(longest) if longest else None
        if longest is None or size is None:
            return Absent("no tensor-core matmul is known to have a misaligned dimension")
        which = misaligned & (work.of_ops(size_in_half) == size)
        return [Misaligned(work=work, which=which, longest=longest, size=size, all_sizes=by_precision)]

    def why_unpriced(self, step: EditableStep) -> str | None:
        return None if step.work.platform.is_nvidia else "it is predicted only for NVIDIA GPUs"

    def price(self, match: Misaligned, step: EditableStep) -> None:
        pad_matmuls(step, match.all_sizes)

    def describe(self, match: Misaligned, study: Study) -> Words:
        size, longest = match.size, match.longest
        rounded = size + -size % (ROUND_MULTIPLE if size >= ROUND_FROM else LEAST_MULTIPLE)
        all_ms = match.work.ms(match.all_sizes["half"] | match.all_sizes["tf32"])
        return Words(
            title=f"Pad the dimension {size} to {rounded}{match.place}",
            evidence=f"{longest.name} ({longest.inputs.describe()}) has the dimension {size}{match.place}. That is no "
            f"multiple of {LEAST_MULTIPLE}, which keeps the fast kernels out. Such matmuls take {ms(all_ms)}. "
            "If the dimension counts classes, the added logits would take part in the softmax. Cut them off before the "
            "loss and before sampling; with transformers, compute that loss yourself, as Trainer's compute_loss_func "
            "does.",
            lines=(
                f"nn.Linear(..., {rounded})  # for a transformers vocabulary: model.resize_token_embeddings({rounded})",
                f"logits = logits[..., :{size}]  # before the loss, to keep the added ones out of the softmax",
            ),
            where={"category": ("matmul",)},
        )
