"""Batches that are padded beyond their longest sequence."""

import ast
import math
import statistics
from dataclasses import dataclass, replace

from traceattn.causes.cause import Absent, Cause, Match, Words
from traceattn.causes.patches import Change, Patch, UnpatchableError
from traceattn.causes.sizing import second_lengths
from traceattn.causes.source_files import CallNode
from traceattn.causes.sources import Sources
from traceattn.quantities import percent
from traceattn.replay.constants import Spread
from traceattn.replay.editable import EditableStep
from traceattn.replay.study import Study
from traceattn.trace.formats.recording import PaddedBatch

# Of the length. Padding to a multiple of 8 or 64 is done on purpose, and stays below this at usual lengths.
LEAST_TRIMMED_SHARE = 0.15
# Lengths are rounded up to a multiple, so that there are few shapes. The coarse one is for lengths of 512 or more.
FINE_MULTIPLE, COARSE_MULTIPLE, LEAST_COARSE_LENGTH = 8, 64, 512
# How far the longest sequence of other batches may lie from that of the one counted. The largest of many draws varies
# by about the mean by which the top few exceed the next, and two of those cover most cases.
TOP_SEQUENCES, TAIL_SCALES, MOST_DOUBT = 8, 2, 0.5
_PADDING_COLLATORS = (
    "DataCollatorWithPadding", "DataCollatorForLanguageModeling", "DataCollatorForSeq2Seq",
    "DataCollatorForTokenClassification",
)  # fmt: skip
_LINE = 'tokenizer(texts, padding="longest", pad_to_multiple_of={})  # for each batch, in collate_fn'


@dataclass(frozen=True, kw_only=True)
class Padded(Match):
    length: int
    longest: float  # the mean over the batches
    multiple: int
    trimmed: float  # the mean length afterwards
    mean: float  # of all sequences
    doubt: float  # as a share of `longest`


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
        # A tokenizer refuses a multiple that does not divide the length at which it truncates.
        multiple = math.gcd(COARSE_MULTIPLE if length >= LEAST_COARSE_LENGTH else FINE_MULTIPLE, length)
        trimmed = statistics.fmean(math.ceil(max(batch.real_lengths) / multiple) * multiple for batch in batches)
        if not 1 <= trimmed <= (1 - LEAST_TRIMMED_SHARE) * length:
            return Absent("the batches are hardly longer than their longest sequences")
        mean = statistics.fmean(real for batch in batches for real in batch.real_lengths)
        doubt = min(statistics.fmean(map(_doubt_about_longest, batches)) / math.sqrt(len(batches)), MOST_DOUBT)
        return [Padded(length=length, longest=longest, multiple=multiple, trimmed=trimmed, mean=mean, doubt=doubt)]

    def why_unpriced(self, step: EditableStep) -> str | None:
        has_two = _padded_batches(step.study) and second_lengths(step.study)
        return "the model has two lengths, and the trace does not say which ops follow which" if has_two else None

    def price(self, match: Padded, step: EditableStep) -> None:
        share = match.trimmed / match.length
        step.size = replace(step.size, length=step.size.length * share, trimmed=share)
        step.scale(step.work.growth[:, 1] > 0, Spread(1, 1 - match.doubt, min(1 + match.doubt, 1 / share)))

    def describe(self, match: Padded, study: Study) -> Words:
        padding, left = 1 - match.mean / match.length, 1 - match.mean / match.longest
        return Words(
            title=f"Pad each batch to its longest sequence, {match.longest:,.0f} tokens, not to {match.length:,}",
            evidence=f"{percent(padding)} of the tokens of one step were padding: the batch had a length of "
            f"{match.length:,}, and its longest sequence {match.longest:,.0f}. Pad each batch to its longest. That "
            f"leaves {percent(left)} padding, which grouping by length or packing would remove. The peak of "
            "memory stays, as some batch may reach the full length.",
            lines=(_LINE.format(match.multiple),),
            table="steps",
        )

    def patch(self, match: Padded, sources: Sources) -> Patch:
        """Sequences that are tokenized one by one must come out of one length, unless a collator pads them."""
        calls = [call for file in sources.files() if "max_length" in file.text for call in file.calls()]
        fixed = [call for call in calls if getattr(call.argument("padding"), "value", None) == "max_length"]
        if not fixed:
            raise UnpatchableError('no call of the script has padding="max_length", so trim where it makes its batches')
        collators = [call for name in _PADDING_COLLATORS for call in sources.calls_named(name)]
        rounding = {"pad_to_multiple_of": str(match.multiple)}
        changes: list[Change] = []
        for call in fixed:
            if call in collators or _sees_whole_batches(call, sources):
                changes += sources.set_arguments(call, padding='"longest"', **rounding)
            elif collators or _trainer_pads(sources):
                changes += sources.set_arguments(call, padding="False")
                changes += [change for one in collators for change in sources.set_arguments(one, **rounding)]
            else:
                raise UnpatchableError(
                    f"{call.statement.source} pads before the batches are made, so take its padding out and give the "
                    "loader a collator that pads, such as DataCollatorWithPadding"
                )
        return Patch(changes)


def _doubt_about_longest(batch: PaddedBatch) -> float:
    *top, following = sorted(batch.real_lengths, reverse=True)[: TOP_SEQUENCES + 1]
    return TAIL_SCALES * (statistics.fmean(top) - following) / top[0] if any(top) else MOST_DOUBT


def _sees_whole_batches(call: CallNode, sources: Sources) -> bool:
    """It stands in a collate function, or in the loop that calls the model."""
    collating = [
        keyword.value
        for file in sources.files()
        for one in file.calls()
        for keyword in one.node.keywords
        if keyword.arg in ("collate_fn", "data_collator")
    ]
    nodes = {node for value in collating for node in ast.walk(value)}
    names = {getattr(node, "id", None) or getattr(node, "attr", None) for node in nodes} - {None}
    function = call.statement.function
    owner = call.file.parents[function] if getattr(function, "name", None) == "__call__" else function
    if call.node in nodes or getattr(owner, "name", None) in names:
        return True
    forwards = [sources.statement_of(place) for one in sources.noted("forward") for place in one.stack]
    loops = {one.node for at in forwards for one in at.within_function() if isinstance(one.node, ast.For | ast.While)}
    return any(one.node in loops for one in call.statement.within_function())


def _trainer_pads(sources: Sources) -> bool:
    """Given a tokenizer and no collator, it makes a DataCollatorWithPadding."""
    return any(
        (call.argument("processing_class") or call.argument("tokenizer")) and not call.argument("data_collator")
        for call in sources.calls_named("Trainer")
    )


def _padded_batches(study: Study) -> list[PaddedBatch]:
    """Those of the model's input. Where the lengths vary already, each batch has its own."""
    recording = study.timeline.trace.header.recording
    if recording is None or not recording.padding or len(lengths := {one.length for one in study.passes.batches}) != 1:
        return []
    return [batch for batch in recording.padding if batch.length in lengths and batch.real_lengths]
