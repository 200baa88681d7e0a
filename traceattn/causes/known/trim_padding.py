"""Batches that are padded beyond their longest sequence."""

import math
import statistics
from dataclasses import dataclass, replace

from traceattn.causes.cause import Absent, Cause, Match, Words
from traceattn.causes.sizing import second_lengths
from traceattn.quantities import percent
from traceattn.replay.constants import Spread
from traceattn.replay.editable import EditableStep
from traceattn.replay.study import Study
from traceattn.trace.formats.recording import PaddedBatch

# Of the length. Padding to a multiple of 8 or 64 is done on purpose, and stays below this at usual lengths.
LEAST_TRIMMED_SHARE = 0.15
# Lengths are rounded up to a multiple, so that there are few shapes. The coarse one is for lengths of 512 or more.
FINE_MULTIPLE, COARSE_MULTIPLE, LEAST_COARSE_LENGTH = 8, 64, 512
_LINE = 'tokenizer(texts, padding="longest", pad_to_multiple_of={})  # for each batch, in collate_fn'


@dataclass(frozen=True, kw_only=True)
class Padded(Match):
    length: int
    longest: float  # the mean over the batches
    multiple: int
    trimmed: float  # the mean length afterwards
    mean: float  # of all sequences
    rows: int  # in a batch


class TrimPadding(Cause[Padded]):
    """Every batch is padded to one length, which its longest sequence does not reach. The recorder counts that in one
    step, from the attention mask, the embedding's padding token or the ignored targets. Pad each batch to its longest
    sequence. Shapes then vary, so a compiled model and cuDNN's attention build new plans: round up to a multiple of
    64 to keep them few."""

    name, code, cost = "trim-padding", "padding", "shapes that vary"
    lines = (_LINE.format(COARSE_MULTIPLE),)

    def detect(self, step: EditableStep) -> list[Padded] | Absent:
        batches = _padded_batches(step.study)
        if not batches:
            return Absent("no padding was counted; only a recording can show it")
        length, longest = batches[0].length, statistics.fmean(max(batch.real_lengths) for batch in batches)
        multiple = COARSE_MULTIPLE if length >= LEAST_COARSE_LENGTH else FINE_MULTIPLE
        trimmed = statistics.fmean(math.ceil(max(batch.real_lengths) / multiple) * multiple for batch in batches)
        if not 1 <= trimmed <= (1 - LEAST_TRIMMED_SHARE) * length:
            return Absent("the batches are hardly longer than their longest sequences")
        mean = statistics.fmean(real for batch in batches for real in batch.real_lengths)
        rows = len(batches[0].real_lengths)
        return [Padded(length=length, longest=longest, multiple=multiple, trimmed=trimmed, mean=mean, rows=rows)]

    def why_unpriced(self, step: EditableStep) -> str | None:
        has_two = _padded_batches(step.study) and second_lengths(step.study)
        return "the model has two lengths, and the trace does not say which ops follow which" if has_two else None

    def price(self, match: Padded, step: EditableStep) -> None:
        step.size = replace(step.size, length=step.size.length * match.trimmed / match.length)
        # Other batches have other longest sequences. Of n even draws, the largest varies by about 2 / n of itself.
        doubt = min(2 / (match.rows + 1) * (1 - match.mean / match.longest) * 2, 0.5)
        step.scale(step.work.growth[:, 1] > 0, Spread(1, 1 - doubt, min(1 + doubt, match.length / match.trimmed)))

    def describe(self, match: Padded, study: Study) -> Words:
        padding, left = 1 - match.mean / match.length, 1 - match.mean / match.longest
        return Words(
            title=f"Pad each batch to its longest sequence, {match.longest:,.0f} tokens, not to {match.length:,}",
            evidence=f"{percent(padding)} of the tokens of one step were padding: the batch had a length of "
            f"{match.length:,}, and its longest sequence {match.longest:,.0f}. Pad each batch to its longest. That "
            f"leaves {percent(left)} padding, which grouping by length or packing would remove.",
            lines=(_LINE.format(match.multiple),),
            table="steps",
        )


def _padded_batches(study: Study) -> list[PaddedBatch]:
    """Those of the model's input. Where the lengths vary already, each batch has its own."""
    recording = study.timeline.trace.header.recording
    if recording is None or not recording.padding or len(lengths := {one.length for one in study.passes.batches}) != 1:
        return []
    return [batch for batch in recording.padding if batch.length in lengths and batch.real_lengths]
