"""Logits over the whole vocabulary, held for all tokens at once."""

import math
from dataclasses import dataclass, replace

import numpy as np

from traceattn.causes.cause import Absent, Cause, Words, WorkMatch
from traceattn.causes.patches import Patch, UnpatchableError
from traceattn.causes.pricing.memory import hold_elements, predict_memory
from traceattn.causes.sources import Sources
from traceattn.cost.kinds import OpKind
from traceattn.quantities import ms, percent, share_of, size
from traceattn.replay.constants import Spread
from traceattn.replay.editable import EditableStep
from traceattn.replay.lifetimes import traced_peak_bytes
from traceattn.replay.memory import EditableMemory
from traceattn.replay.study import Study
from traceattn.timeline.categories import FORWARD
from traceattn.trace.events import Mask
from traceattn.trace.inputs import ELEMENT_BYTES

LEAST_VOCABULARY = 4096  # chosen: classifiers of images have fewer classes, and tokenizers more
NOTABLE_SHARE = 0.2  # of the peak of memory or of the step's work
CHUNKS = 8  # of the loop that is advised
# Each chunk casts the head's weight and reads it, writes its gradient, casts that and adds it up in fp32.
BYTES_PER_WEIGHT_AND_CHUNK = 24
_TENSOR_ARGUMENTS = 3


@dataclass(frozen=True, kw_only=True)
class Logits(WorkMatch):
    tokens: int
    vocabulary: int
    width: int  # of the head's input
    head: Mask  # the matmuls among `which`


class ChunkedLoss(Cause[Logits]):
    """The logits are a tensor of tokens by vocabulary, of which the loss and its gradient make several copies.
    Computing the head and the loss for a part of the tokens at a time saves that memory. It is not faster, and small
    chunks are much slower: Liger's made one step 3.4 times as long. `torch.compile` saves some of both."""

    name, code, cost = "chunked-loss", "large-logits", "time"
    lines = (
        f"parts = zip(hidden.flatten(0, 1).chunk({CHUNKS}), targets.flatten().chunk({CHUNKS}))",
        'part_loss = lambda h, t: F.cross_entropy(head(h).float(), t, reduction="sum")',
        "loss = sum(checkpoint(part_loss, h, t, use_reentrant=False) for h, t in parts) / (targets != -100).sum()",
    )
    saves_only_memory = True
    after = ("bf16", "pad-dims")

    def detect(self, step: EditableStep) -> list[Logits] | Absent:
        work = step.work
        classes = work.of_ops(_classes) if not work.platform.is_cpu else np.zeros(len(work))
        if not (classes >= LEAST_VOCABULARY).any():
            return Absent("no uncompiled loss on a GPU takes logits over a large vocabulary")
        softmax = work.longest(classes >= LEAST_VOCABULARY)
        vocabulary = int(classes[softmax])
        which = work.in_model & work.ops_where(lambda kind: _is_on_logits(kind, vocabulary))
        head = which & work.ops_where(_is_matmul)
        forward_heads = np.flatnonzero(head & (work.phase == FORWARD))
        kind = work.kind_of(int(forward_heads[0])) if len(forward_heads) else None
        if kind is None or kind.matmul is None:
            return Absent("the logits do not come from one matmul")
        tokens = int(work.elements[softmax]) // vocabulary
        if 2 * tokens < (step.study.passes.samples or 0) * (step.study.passes.length or 0):
            return Absent("the loss takes only a part of the tokens at a time")
        match = Logits(work=work, which=which, tokens=tokens, vocabulary=vocabulary, width=kind.matmul.k, head=head)
        peak_bytes = traced_peak_bytes(step.study) or math.inf
        least_held_bytes = 3 * tokens * vocabulary * ELEMENT_BYTES["fp32"]  # the log-softmax and two gradients
        shares = (share_of(match.time_ms, work.ms(np.ones(len(work), bool))), least_held_bytes / peak_bytes)
        return [replace(match, is_advised=max(shares) >= NOTABLE_SHARE)]

    def price(self, match: Logits, step: EditableStep) -> None:
        """The loop runs its forward pass twice. At best nothing is lost, and at worst the chunks are Liger's."""
        work, weights = step.work, match.vocabulary * match.width
        forward = match.which & (work.phase == FORWARD)
        step.scale(forward, Spread(2, 1, 2))
        step.scale_host(match.which, Spread(CHUNKS, 1, CHUNKS))
        most_chunks = max(min(2 ** math.ceil(math.log2(match.vocabulary / match.width)), match.tokens), CHUNKS)
        chunk_ns = work.streaming_ns(weights * BYTES_PER_WEIGHT_AND_CHUNK * work.share_of_call)
        step.lengthen(forward & match.head, chunk_ns, Spread(CHUNKS - 1, 0, most_chunks))

        def edit(memory: EditableMemory) -> None:
            blocks, is_logits = memory.blocks, _logit_blocks(match)
            memory.scale(is_logits, 1 / CHUNKS)
            if (in_step := is_logits & np.isfinite(blocks.born)).any():
                # The gradient that is being added up, beside that of the chunk.
                first, last = blocks.born[in_step].min(), blocks.born[in_step].max()
                memory.add(weights * ELEMENT_BYTES["fp32"], first, last + 1)

        step.memory_edits.append(edit)

    def describe(self, match: Logits, study: Study) -> Words:
        work = match.work
        step = EditableStep(work)
        self.price(match, step)
        before_bytes, after_bytes = traced_peak_bytes(study), predict_memory(step).peak_bytes
        memory = f"Each copy in fp32 takes {size(match.tokens * match.vocabulary * ELEMENT_BYTES['fp32'])}."
        outcome = "saves most of that"
        if work.lifetimes is not None and before_bytes and after_bytes:
            held_bytes = float(work.lifetimes.size_bytes[work.lifetimes.alive_at_peak & _logit_blocks(match)].sum())
            outcome = f"would bring the peak to {size(after_bytes)}"
            if held_bytes:
                memory = f"They hold {size(held_bytes)} of the peak of {size(before_bytes)}."
        share = percent(share_of(match.time_ms, work.ms(np.ones(len(work), bool))))
        return Words(
            title=f"Compute the loss in chunks, to save the logits' memory{match.place}",
            evidence=f"The logits, {match.tokens:,} tokens by {match.vocabulary:,}, take {ms(match.time_ms)}, which "
            f"is {share} of the GPU's work: {ms(work.ms(match.head))} in the head's matmuls, and the rest in the loss "
            f"and its casts. {memory} A loss in {CHUNKS} chunks {outcome}. It is not faster, and small chunks can make "
            "the step several times as long.",
            lines=self.lines,
            table="ops",
        )

    def patch(self, match: Logits, sources: Sources) -> Patch:
        raise UnpatchableError(
            f"the head and the loss must move into one function{match.place}, after which nothing can read the logits"
        )


def _classes(kind: OpKind) -> float | None:
    shape, axis = kind.inputs.shape(0), kind.inputs.number(1)
    if kind.name != "aten::_log_softmax" or axis is None or not -len(shape) <= axis < len(shape):
        return None
    return shape[int(axis)]


def _is_matmul(kind: OpKind) -> bool:
    return kind.matmul is not None


def _is_on_logits(kind: OpKind, vocabulary: int) -> bool:
    """The head's weight and the embedding have the vocabulary as a dimension too."""
    if kind.matmul:
        return vocabulary in (kind.matmul.m, kind.matmul.n, kind.matmul.k)
    shapes = [shape for shape in map(kind.inputs.shape, range(_TENSOR_ARGUMENTS)) if len(shape) > 1]
    return any(vocabulary in shape[1:] for shape in shapes)


def _logit_blocks(match: Logits) -> Mask:
    blocks, growths = match.work.lifetimes, match.work.study.growths
    assert blocks is not None
    is_logits = hold_elements(blocks.size_bytes, match.tokens * match.vocabulary, (2, 4))
    if growths:  # the head's weight or its gradient may be just as large
        at = np.flatnonzero(is_logits)
        found = growths.of_allocations(blocks.place[at], blocks.time_ns[at], blocks.size_bytes[at].astype(np.int64))
        is_logits[at] = [any(growth) for growth in found]
    return is_logits
