"""What a cause is made of. docs/development.md shows how to add one."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, Generic, Literal, TypeVar

from traceattn.causes.frameworks import Framework
from traceattn.causes.patches import Patch, UnpatchableError
from traceattn.causes.sources import Sources
from traceattn.quantities import counted, ms
from traceattn.replay.editable import EditableStep
from traceattn.replay.scenarios import Scenario
from traceattn.replay.study import Study
from traceattn.replay.work import StepWork
from traceattn.timeline.modules import Location
from traceattn.trace.events import Mask

Filter = dict[str, tuple[str | bool, ...]]  # the values that some columns of a DataFrame must have


@dataclass(frozen=True, kw_only=True)
class Match:
    """One place where a cause shows. A cause adds the rows and the figures that its other steps need, and no prose."""

    is_advised: bool = True  # False where it can be predicted on request, but is too small or probably wrong
    is_only_a_note: bool = False  # it would gain, but only by hiding a wait that has another cause
    is_worth_a_note: bool = True  # where it is no advice
    is_largest_wait: bool = False  # it is then advice even if the waiting may be the profiler's doing

    @property
    def location(self) -> Location:
        return Location()


@dataclass(frozen=True, kw_only=True)
class WorkMatch(Match):
    """A match that is some of the step's work."""

    work: StepWork
    which: Mask

    @cached_property
    def location(self) -> Location:
        return self.work.location(self.which)

    @property
    def time_ms(self) -> float:
        return self.work.ms(self.which)

    @property
    def launches(self) -> float:
        return int(self.which.sum()) / self.work.steps

    @property
    def place(self) -> str:
        """Such as ", in lm_head (train.py:42)", or nothing where the trace does not say."""
        return f", in {self.location.text}" if self.location.text else ""

    @property
    def time_text(self) -> str:
        in_launches = f" in {counted(self.launches, 'launch', 'launches')} per step"
        return ms(self.time_ms) + ("" if self.work.platform.is_cpu else in_launches)


@dataclass(frozen=True)
class Absent:
    reason: str  # completes "bf16 changes nothing, as ..."


@dataclass(frozen=True, kw_only=True)
class Words:
    title: str  # an imperative of up to 80 characters that names the place; it is all that the first screen shows
    evidence: str  # whole sentences, with the measurement and the remedy
    lines: tuple[str, ...] = ()  # code that makes the change
    in_any_framework: bool = False  # the lines hold even where the framework has an argument for the usual case
    code: str | None = None  # of the finding, where it is not the cause's usual one
    table: str = "kernels"  # the DataFrame that holds the rows behind it
    where: Filter = field(default_factory=dict)


M = TypeVar("M", bound=Match)


class Cause(ABC, Generic[M]):
    """A subclass's docstring is its entry in the manual."""

    name: ClassVar[str]  # in advice, in `--what-if` and in `try --fix`
    code: ClassVar[str]  # of its finding
    cost: ClassVar[str | None] = None  # what the fix costs, such as precision or memory
    lines: ClassVar[tuple[str, ...]] = ()  # code that makes the change in a plain loop

    # The same change as arguments of a framework. They give its line in the report, and its patch.
    arguments: ClassVar[dict[Framework, dict[str, str]]] = {}
    needs_rewrite: ClassVar[bool] = False  # its advice follows that of the fixes which need a line or an argument
    # What a trial must check, besides the losses, and whose arithmetic the fix may change.
    rounds: ClassVar[Literal["model", "weights", "nothing"]] = "model"
    changes_loading: ClassVar[bool] = False
    drops_masks: ClassVar[bool] = False
    compiles: ClassVar[bool] = False

    # A cause that no one change cures is no fix. It is priced by `price`, or else as these parts made so much faster.
    is_fix: ClassVar[bool] = True
    speedups: ClassVar[dict[str, float]] = {}

    removes_waiting: ClassVar[bool] = False  # which a cold step says nothing about
    needs_all_ranks: ClassVar[bool] = False  # it can be predicted only by replaying a job's ranks together
    may_be_the_profilers: ClassVar[bool] = False  # without a true step, only its least gain counts
    is_noted: ClassVar[bool] = False  # it is worth a note even where it would gain little
    saves_only_memory: ClassVar[bool] = False  # it is always a note, whose words say what it saves

    # Relations to other causes, by their names.
    after: ClassVar[tuple[str, ...]] = ()  # it acts on what those leave of the step
    excludes: ClassVar[tuple[str, ...]] = ()  # those do the same job, so that the gains do not add up
    explains: ClassVar[tuple[str, ...]] = ()  # where it is advised, those are its symptoms, and are hidden
    opened_by: ClassVar[tuple[str, ...]] = ()  # it may gain nothing now, and much after one of those
    comes_first: ClassVar[bool] = False  # it distorts every other prediction

    @abstractmethod
    def detect(self, step: EditableStep) -> list[M] | Absent:
        """Where it shows in the step as the earlier fixes leave it, the largest first."""

    def price(self, match: M, step: EditableStep) -> None:
        """Edits the step as the fix would."""

    @abstractmethod
    def describe(self, match: M, study: Study) -> Words: ...

    def patch(self, match: M, sources: Sources) -> Patch:
        """Raises UnpatchableError if no edit of the user's files or arguments makes the change."""
        if arguments := self.arguments.get(sources.framework):
            return Patch(sources.set_in_framework(arguments))
        return self.patch_plain(match, sources)

    def patch_plain(self, match: M, sources: Sources) -> Patch:
        """Where the framework has no argument for it."""
        raise UnpatchableError("it needs an edit" + (f" in {match.location.text}" if match.location.text else ""))

    def why_unpriced(self, step: EditableStep) -> str | None:
        """Why the trace cannot say what the fix would do, though the user could make it."""
        return None

    def follows(self, other: "Cause", edited: EditableStep) -> bool:
        """Whether the advice on `other`, which leads to `edited`, goes before this one's whatever the gains."""
        return False

    @property
    def scenario(self) -> Scenario:
        return Scenario(self.speedups) if self.speedups else Scenario(fixes=(self.name,))
