"""Turns the spots of one step's ops into the stored origins of the profiled steps' ops."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from traceattn.recorder.attribution.compiled import CompiledCode
from traceattn.recorder.attribution.lines import LineTracer
from traceattn.recorder.attribution.module_calls import ModuleCalls
from traceattn.recorder.attribution.ops import LEAST_PAUSE_NS, Op, profiled_steps
from traceattn.recorder.attribution.spots import Spot
from traceattn.trace.formats.recording import Origins, Site

Partners = tuple[int, ...]  # none, one, or two between which the order cannot decide


def match(learned: Sequence[str], seen: Sequence[str]) -> list[Partners]:
    """For each name in `seen`, its possible positions in `learned`.

    Layers repeat, so a general diff would pair one layer's ops with the next one's. This gives no partner, or two
    possible ones, where the names do not settle it.
    """
    partners: list[Partners] = [()] * len(seen)
    pending = [(range(len(learned)), range(len(seen)))]
    while pending:
        ours, theirs = pending.pop()
        our_names, their_names = learned[ours.start : ours.stop], seen[theirs.start : theirs.stop]
        if our_names == their_names:
            partners[theirs.start : theirs.stop] = [(at,) for at in ours]
        elif anchor := _anchor(our_names, their_names):
            our_cuts = [at for at in ours if learned[at] == anchor]
            their_cuts = [at for at in theirs if seen[at] == anchor]
            for our_cut, their_cut in zip(our_cuts, their_cuts, strict=True):
                partners[their_cut] = (our_cut,)
            pending += zip(_between(ours, our_cuts), _between(theirs, their_cuts), strict=True)
        else:
            for direction in (1, -1):  # what the two have in common at the start, and at the end
                for our_at, their_at in zip(ours[::direction], theirs[::direction], strict=False):
                    if learned[our_at] != seen[their_at]:
                        break
                    partners[their_at] = tuple({*partners[their_at], our_at})
            _doubt_repeats(partners, learned, seen, ours, theirs)
    return partners


def _anchor(ours: Sequence[str], theirs: Sequence[str]) -> str | None:
    """The rarest name that both have equally often. A rare op, such as attention, marks the same places in both."""
    our_counts, their_counts = Counter(ours), Counter(theirs)
    shared = [name for name, count in our_counts.items() if their_counts[name] == count]
    return min(shared, key=our_counts.__getitem__, default=None)


def _between(positions: range, cuts: list[int]) -> list[range]:
    starts, stops = [positions.start, *(cut + 1 for cut in cuts)], [*cuts, positions.stop]
    return list(map(range, starts, stops))


def _doubt_repeats(
    partners: list[Partners], learned: Sequence[str], seen: Sequence[str], ours: range, theirs: range
) -> None:
    """If one step repeats a block more often, any repeat may be the extra one, so none has a sure partner."""
    if not any(len(partners[at]) > 1 for at in theirs):
        return
    first = {learned[at]: at for at in reversed(ours)}
    last = {learned[at]: at for at in ours}
    for at in theirs:
        if len(partners[at]) == 1 and len(theirs) > len(ours):
            partners[at] = tuple({first[seen[at]], last[seen[at]]})


UNKNOWN = Site()


def sites_of_spots(tracer: LineTracer, modules: ModuleCalls, live_objects: list[Any]) -> list[Site]:
    """By the number in a spot's marker, and with entries of `modules`."""
    compiled = CompiledCode(tracer.modules, live_objects)

    def site_of(spot: Spot) -> Site:
        # A line that runs the whole training, such as `trainer.train()`, tells no op from another.
        line = spot.library if spot.library and spot.user in (None, *tracer.resting) else spot.user
        module = modules.adopt(tracer.modules, spot.module)
        return Site(module, line.text if line else None, spot.library.text if spot.library else None)

    return [site_of(compiled.resolve(spot)) for spot in tracer.spots]


class LearnedStep:
    """The names of a step's ops in order, with the site of each and of any long pause before it."""

    def __init__(self, ops: list[Op], sites: list[Site], modules: ModuleCalls) -> None:
        self._modules = modules
        self._names = [op.name for op in ops]
        self._sites = [UNKNOWN if op.spot is None else sites[op.spot] for op in ops]
        self._pauses = [_pause_site(op, sites) for op in ops]

    def origins(self, profile: Any, numbers: dict[Site, int]) -> Origins:
        """`numbers` holds the sites that are in use already."""
        site_of_op: dict[int, Site] = {}
        listed, pauses = {}, {}
        for step in profiled_steps(profile, set(self._names)):
            for op, partners in zip(step, match(self._names, [op.name for op in step]), strict=True):
                site = site_of_op[op.id] = self._shared([self._sites[at] for at in partners])
                if site != (site_of_op.get(op.parent.id) if op.parent else UNKNOWN):
                    listed[op.id] = numbers.setdefault(site, len(numbers))
                if (pause := self._shared([self._pauses[at] for at in partners])) != UNKNOWN:
                    pauses[op.id] = numbers.setdefault(pause, len(numbers))
        return Origins(
            modules=self._modules.records(),
            sites=tuple(numbers),
            op_ids=tuple(listed),
            op_sites=tuple(listed.values()),
            pause_ids=tuple(pauses),
            pause_sites=tuple(pauses.values()),
        )

    def _shared(self, sites: Sequence[Site]) -> Site:
        """What is true of an op, whichever of these it is."""
        if len(sites) <= 1:
            return sites[0] if sites else UNKNOWN
        first, second = sites
        return Site(
            self._modules.around_all((first.module, second.module)),
            first.source if first.source == second.source else None,
            first.library_source if first.library_source == second.library_source else None,
        )


def _pause_site(op: Op, sites: list[Site]) -> Site:
    """The line that took more than half of a long pause, if there is one."""
    by_source: Counter[str | None] = Counter()
    for spot, time_ns in op.pause_ns.items():
        by_source[sites[spot].source] += time_ns
    if by_source.total() < LEAST_PAUSE_NS:
        return UNKNOWN
    source, time_ns = by_source.most_common(1)[0]
    if 2 * time_ns <= by_source.total():
        return UNKNOWN
    return next(sites[spot] for spot, _ in op.pause_ns.most_common() if sites[spot].source == source)
