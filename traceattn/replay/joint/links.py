"""The times of moments, each of which is the latest of some earlier ones plus a delay."""

import math
from collections.abc import Mapping, Sequence
from graphlib import TopologicalSorter
from typing import NamedTuple

import numpy as np

from traceattn.trace.events import Floats, Indexes

WIDE_LEVEL = 16  # links; one pass through numpy costs about as much as this many in a Python loop

Link = tuple[int, int]  # the earlier moment, and the index of the delay after it


class _Level(NamedTuple):
    """Moments that depend only on those of earlier levels."""

    moments: Indexes
    links: slice
    sources: Indexes  # of each link
    first_links: Indexes  # of each moment, within the level


class Links:
    """Raises `graphlib.CycleError` if a moment depends on itself."""

    def __init__(self, links_to: Mapping[int, Sequence[Link]], moments: int) -> None:
        self._moments = moments
        levels = _in_levels(links_to)
        in_order = [(moment, *link) for level in levels for moment in level for link in links_to[moment]]
        moment, source, self._delay = np.array(in_order).T
        self._levels: list[_Level] = []
        self._one_by_one: tuple[list[int], list[int]] = ([], [])
        if len(in_order) < WIDE_LEVEL * len(levels):
            self._one_by_one = moment.tolist(), source.tolist()
            return
        first = 0
        for level in levels:
            edges = np.cumsum([0, *(len(links_to[one]) for one in level)])
            links = slice(first, first + int(edges[-1]))
            self._levels.append(_Level(np.array(level), links, source[links].copy(), edges[:-1]))
            first = links.stop

    def times_ns(self, delays_ns: Floats, given: Indexes, given_ns: Floats) -> Floats:
        """Of all moments, from those of the `given` ones."""
        time_ns, link_ns = np.full(self._moments, -math.inf), delays_ns[self._delay]
        time_ns[given] = given_ns
        if not self._levels:
            return np.array(self._follow_one_by_one(time_ns.tolist(), link_ns.tolist()))
        for moments, links, sources, first_links in self._levels:
            time_ns[moments] = np.maximum.reduceat(time_ns[sources] + link_ns[links], first_links)
        return time_ns

    def _follow_one_by_one(self, time_ns: list[float], link_ns: list[float]) -> list[float]:
        for moment, source, delay_ns in zip(*self._one_by_one, link_ns, strict=True):
            if (reached_ns := time_ns[source] + delay_ns) > time_ns[moment]:
                time_ns[moment] = reached_ns
        return time_ns


def _in_levels(links_to: Mapping[int, Sequence[Link]]) -> list[list[int]]:
    sorter = TopologicalSorter({moment: [source for source, _ in links] for moment, links in links_to.items()})
    sorter.prepare()
    levels = []
    while ready := sorter.get_ready():
        sorter.done(*ready)
        levels.append([moment for moment in ready if moment in links_to])
    return [level for level in levels if level]
