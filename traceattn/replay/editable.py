"""The step while fixes are applied to it, one after another."""

import copy
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from traceattn.cost.kinds import HALF_DTYPES
from traceattn.replay.constants import Spread
from traceattn.replay.edits import UNCHANGED, Edit, Edits, Pieces
from traceattn.replay.memory import EditableMemory
from traceattn.replay.plan import FIXED_PARTS
from traceattn.replay.scenarios import Size
from traceattn.replay.work import StepWork
from traceattn.timeline.intervals import Intervals
from traceattn.trace.events import Floats, Mask

CERTAIN = Spread(1, 1, 1)


class EditableStep:
    """Times have three rows, as a `Spread` has: the likeliest outcome, the best and the worst."""

    def __init__(self, work: StepWork, edit: Edit = UNCHANGED) -> None:
        self.work, self.study, self.timeline = work, work.study, work.timeline
        self.edit = edit  # what holds for all work of a kind, and for every rank
        self.applied: set[str] = set()  # the names of the fixes so far
        self.device_ns = np.tile(work.traced_ns, (len(CERTAIN), 1))
        self.host_share = np.ones_like(self.device_ns)
        self.pause_share = np.ones_like(self.device_ns)
        self.removed_pause_ns = 0  # in all traced steps, where there is no plan to take them from
        self.drops_sync = np.zeros(len(work), bool)
        self.made_half = np.zeros(len(work), bool)  # ran in fp32, and now does in 16 bits
        self.made_tf32 = np.zeros(len(work), bool)
        self.made_fused = np.zeros(len(work), bool)  # was part of unfused attention
        self.is_padded = False
        self.is_channels_last = False
        self.size = Size()  # it is priced last, on the ops that the fixes leave
        # Changes to the lifetimes of `work`'s blocks of memory. They run only for a prediction that is shown.
        self.memory_edits: list[Callable[[EditableMemory], None]] = []

    def with_size(self, size: Size) -> "EditableStep":
        """A view for asking about the memory at that size. It shares everything else, so it must not be edited."""
        view = copy.copy(self)
        view.size = size
        return view

    @property
    def remains(self) -> Mask:
        return self.device_ns[0] > 0

    @property
    def is_half(self) -> Mask:
        """Runs in 16 bits, as traced or after an earlier fix."""
        return self.work.ops_where(lambda kind: kind.dtype in HALF_DTYPES) | self.made_half

    def scale(self, which: Mask, share: Spread) -> None:
        self.device_ns[:, which] *= _column(share)

    def set(self, which: Mask, new_ns: Floats, spread: Spread, blind_share: Spread = CERTAIN) -> None:
        """Give work a new time, or `blind_share` of its present one where the new one is NaN."""
        known = which & ~np.isnan(new_ns)
        self.device_ns[:, known] = new_ns[known] * _column(spread)
        self.scale(which & ~known, blind_share)

    def shorten(self, which: Mask, new_ns: Floats, spread: Spread, blind_share: Spread = CERTAIN) -> None:
        """As `set`, for a change that cannot make anything slower."""
        before_ns = self.device_ns.copy()
        self.set(which, new_ns, spread, blind_share)
        np.minimum(self.device_ns, before_ns, out=self.device_ns)

    def lengthen(self, which: Mask, more_ns: Floats, spread: Spread = CERTAIN) -> None:
        """New kernels are added to the time of the work that they serve."""
        self.device_ns[:, which] += np.nan_to_num(more_ns[which]) * _column(spread)

    def remove(self, which: Mask) -> None:
        """The kernels go, but not the host's time before them."""
        self.device_ns[:, which] = 0

    def scale_host(self, which: Mask, share: Spread | float) -> None:
        self.host_share[:, which] *= _column(share) if isinstance(share, Spread) else share

    def drop_syncs(self, which: Mask) -> None:
        """`which` has an entry for each of the host's syncs."""
        host, window = self.work.study.host, self.work.window
        target = host.blocks.target[np.isin(host.syncs.of_block, np.flatnonzero(which))]
        self.drops_sync[target[(target >= window.start) & (target < window.stop)] - window.start] = True

    def remove_pauses(self, pauses: Intervals, share: Spread = CERTAIN) -> None:
        """Long host work, allocating or loading goes from these stretches of the host's time, or a share of it does."""
        plan = self.study.plan
        if plan is None:
            self.removed_pause_ns += round(pauses.total_ns * share.likeliest)
            return
        host_steps, last_step = self.timeline.host_steps, plan.first_step + plan.steps - 1
        edges_ns = np.concatenate(
            [host_steps.start_ns[[plan.first_step]], self.work.work.launch_ns, host_steps.end_ns[[last_step]]]
        )
        removed_ns = pauses.overlap(edges_ns[:-1], edges_ns[1:]).astype(float)
        elapsed_ns = np.column_stack([plan.work.host_elapsed_ns, plan.host_total_ns])[list(FIXED_PARTS)].sum(axis=0)
        paused_ns = np.diff(elapsed_ns, prepend=0)
        for amounts_ns in (removed_ns, paused_ns):
            amounts_ns[0] += amounts_ns[-1]  # steps repeat, so what follows the last launch leads up to the first
        gone = np.divide(removed_ns, paused_ns, out=np.zeros_like(paused_ns), where=paused_ns > 0)[:-1]
        self.pause_share = np.maximum(self.pause_share - gone * _column(share), 0)

    def edits(self) -> Edits:
        traced_ns = self.work.traced_ns
        shares = np.divide(self.device_ns, traced_ns, out=np.ones_like(self.device_ns), where=traced_ns > 0)
        if all((one == 1).all() for one in (shares, self.host_share, self.pause_share)) and not self.drops_sync.any():
            return Edits(self.edit, self.edit, self.edit)
        return Edits(
            *(
                replace(self.edit, pieces=Pieces(device, host, pause, self.drops_sync))
                for device, host, pause in zip(shares, self.host_share, self.pause_share, strict=True)
            )
        )


def _column(spread: Spread) -> Floats:
    return np.array(spread, float)[:, None]
