"""The module and the source line of each piece of work, and of any moment on the host."""

from functools import cached_property

import numpy as np
from msgspec import Struct

from traceattn.timeline.graphs import CapturedOps
from traceattn.timeline.intervals import pick, total_by
from traceattn.timeline.launches import lookup
from traceattn.timeline.model import Timeline
from traceattn.timeline.module_tree import ModuleTree, short_path
from traceattn.timeline.spans import Spans
from traceattn.timeline.stacks import Stacks
from traceattn.trace.events import Floats, Indexes, Ints, Kind, Mask, Nanoseconds
from traceattn.trace.formats.recording import Origins, Site

MOST = 2 / 3  # of some time. At a half, a name would stand for work of which as much lies elsewhere.


class Where(Struct, frozen=True):
    """An entry for each of some places. All are indexes into the tables of `Modules`, and -1 where unknown."""

    module: Indexes  # into `paths`
    type: Indexes  # into `types`
    source: Indexes  # into `sources`: the user's own line, or else a library's
    library_source: Indexes  # into `sources`: the line inside a library that the user's line led to

    def take(self, which: Ints | Mask) -> "Where":
        return Where(self.module[which], self.type[which], self.source[which], self.library_source[which])


class Location(Struct, frozen=True):
    """Where most of some time lies. A part is None if no one answer holds for most of it."""

    module: str | None = None  # a path, a folded one such as `layers.*.mlp`, or a class
    source: str | None = None
    library_source: str | None = None

    @property
    def text(self) -> str | None:
        """As in `lm_head (train.py:42)`."""
        module = self.module and short_path(self.module)
        return f"{module} ({self.source})" if module and self.source else module or self.source


class _RecordedSites:
    """The site of any place on the host, from what the recorder learned."""

    def __init__(self, timeline: Timeline, origins: Origins) -> None:
        self.modules = origins.modules
        self._sites = list(origins.sites)
        self._ops = timeline.ops
        self._labelled, self._site_of_labelled = self._listed(origins.op_ids, origins.op_sites, timeline.captured)
        self._after_pause, self._site_of_pause = self._listed(origins.pause_ids, origins.pause_sites)

    def _listed(
        self, ids: tuple[int, ...], sites: tuple[int, ...], captured: CapturedOps | None = None
    ) -> tuple[Spans, Indexes]:
        try:
            known_ids, known_sites = np.array([ids, sites], np.int64)
        except (ValueError, OverflowError):  # lists of unequal length, or numbers that no recorder writes
            known_ids = known_sites = np.zeros(0, np.int64)
        entry = lookup(known_ids, self._ops.events.external_id[self._ops.row])
        is_listed, site = entry >= 0, pick(known_sites, entry)
        if captured:
            entry = lookup(captured.rows, self._ops.row)
            is_listed, site = is_listed | (entry >= 0), np.where(entry >= 0, pick(captured.site, entry), site)
        site = site[is_listed]
        return self._ops.take(is_listed), np.where((site >= 0) & (site < len(self._sites)), site, -1)

    def sites_at(self, places: Ints) -> tuple[list[Site], Indexes]:
        site = pick(self._site_of_labelled, self._labelled.innermost(places))
        between_ops = np.flatnonzero(~self._ops.encloses(places))
        next_op = np.searchsorted(self._ops.start, places[between_ops])
        next_start = np.append(self._ops.start, -1)[next_op]
        site[between_ops] = pick(self._site_of_pause, lookup(self._after_pause.start, next_start))
        return self._sites, site


class Modules:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        recording = timeline.trace.header.recording
        self._reader: _RecordedSites | Stacks | None = None
        if recording and recording.origins and recording.origins.sites:
            self._reader = _RecordedSites(timeline, recording.origins)
        elif (timeline.events.kind == Kind.FRAME).any():
            self._reader = Stacks(timeline.frames)
        self.are_known = self._reader is not None  # False: every index is -1
        self.tree = ModuleTree(self._reader.modules if self._reader else ())
        self.paths: list[str] = self.tree.paths
        self.types: list[str] = self.tree.types
        self.sources: list[str] = []  # grows as places are asked for
        self._source_numbers: dict[str, int] = {}

    @cached_property
    def work(self) -> Where:
        """For each piece of `timeline.work`."""
        return self.at(self._timeline.work.place)

    def at(self, places: Ints) -> Where:
        """A place in the backward pass has the module and the line of the forward op whose gradient it computes."""
        if self._reader is None:
            return Where(*[np.full(len(places), -1)] * 4)
        origin = self._timeline.autograd.origin_at(places)
        sites, site = self._reader.sites_at(np.append(places, np.maximum(origin, 0)))
        columns = np.array([*map(self._indexes_of, sites), (-1, -1, -1)], np.int64)
        own, forward = np.split(columns[site], 2)
        # Recomputed ops and compiled kernels run inside a node, but have a module of their own.
        follows_forward = (origin >= 0) & (own[:, 0] < 0)
        module, source, library_source = np.where(follows_forward[:, None], forward, own).T
        return Where(module, pick(self.tree.type, module), source, library_source)

    def _indexes_of(self, site: Site) -> tuple[int, int, int]:
        module = site.module if 0 <= site.module < len(self.tree) else -1
        return module, self._source_number(site.source), self._source_number(site.library_source)

    def _source_number(self, source: str | None) -> int:
        if source is None:
            return -1
        if source not in self._source_numbers:
            self._source_numbers[source] = len(self.sources)
            self.sources.append(source)
        return self._source_numbers[source]

    def of_work(self, which: Ints | Mask) -> Location:
        """Where most of the time of these pieces of `timeline.work` lies."""
        if not self.are_known:
            return Location()
        work = self._timeline.work
        return self.locate(self.work.take(which), work.end_ns[which] - work.start_ns[which])

    def of_places(self, places: Ints, weights: Nanoseconds | Floats | None = None) -> Location:
        """Where most of these places on the host lie, by their weights or else by their number."""
        return self.locate(self.at(places), np.ones(len(places)) if weights is None else weights)

    def locate(self, where: Where, weights: Nanoseconds | Floats) -> Location:
        if not self.are_known or not weights.sum() > 0:
            return Location()
        shares = weights / weights.sum()
        source, library_source = (
            _holder_of_most(self.sources, _shares_by(index, shares, len(self.sources)))
            for index in (where.source, where.library_source)
        )
        return Location(
            self._module_with_most(_shares_by(where.module, shares, len(self.tree))), source, library_source
        )

    def _module_with_most(self, own: Floats) -> str | None:
        """The narrowest name that covers most of the time: one module, its repeats, their class or their caller."""
        if path := _holder_of_most(self.paths, own):
            return path
        folded, entry = self.tree.folded
        by_entry = total_by(entry, own, len(folded))
        if path := _holder_of_most(folded.paths, by_entry):
            return path
        # Of the wider names, the one that covers least else.
        all_work = _shares_by(self.work.module, self._timeline.work.duration_ns, len(self.tree))
        names = [*self.types, *self.paths, *folded.paths][::-1]
        covered, width = (
            np.concatenate(
                [
                    total_by(self.tree.type, amounts, len(self.types)),
                    self.tree.with_children(amounts),
                    folded.with_children(total_by(entry, amounts, len(folded))),
                ]
            )[::-1]
            for amounts in (own, all_work)
        )
        candidates = np.flatnonzero(covered >= MOST)
        return names[candidates[np.argmin(width[candidates])]] if len(candidates) else None


def _shares_by(index: Indexes, shares: Nanoseconds | Floats, size: int) -> Floats:
    return total_by(index[index >= 0], shares[index >= 0], size)


def _holder_of_most(names: list[str], shares: Floats) -> str | None:
    return names[int(shares.argmax())] if shares.max(initial=0) >= MOST else None
