"""Finding which calls on different ranks are one collective.

The calls that may meet form a channel, such as one group's all-reduces of one size. Within a channel they match by
their id, or else by their order within the step.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from traceattn.job.clocks import Times, can_overlap
from traceattn.job.overlaps import Overlaps
from traceattn.job.pairing import pair_by_time
from traceattn.timeline.collective_names import ALL_WAIT, COPY, POINT_TO_POINT, SEND, SEND_RECEIVE
from traceattn.timeline.collectives import NO_ID, Calls, Message
from traceattn.trace.events import Indexes, Ints, Mask

_SAME_SIZE_ON_ALL = ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce")


class MismatchError(Exception):
    """The ranks' collectives contradict one another. The message says how."""


class Channel(NamedTuple):
    name: str
    group: str | None
    on_host: bool
    size_bytes: int | None = None
    ends: tuple[int, int] | None = None  # the sender and the receiver

    @property
    def is_stated(self) -> bool:
        """Whether the trace says who takes part. If not, that is inferred."""
        return self.ends is not None or (self.group is not None and self.name != SEND_RECEIVE)


@dataclass
class _Traffic:
    """What is seen of one channel."""

    calls_of_rank: defaultdict[int, list[Indexes]] = field(default_factory=lambda: defaultdict(list))
    listed_ranks: set[int] = field(default_factory=set)
    group_size: int | None = None


@dataclass(frozen=True)
class Meetings:
    """Calls are numbered through the ranks, in the order in which those were given."""

    # For each call.
    collective: Ints  # a number that it shares with its matches, or -1
    members: Ints  # how many calls have that number
    has_all_members: Mask
    # A pair for each meeting of each call. A collective is one meeting, but in a ring only neighbours meet.
    attending_call: Indexes
    attended_meeting: Ints
    overlaps: tuple[Overlaps, ...]  # calls that hold several messages, and so belong to no one collective
    unmatched: tuple[str, ...]  # why some calls whose members the trace does not state were left alone


def match_calls(calls: Mapping[int, Calls], step: Ints, world_size: int | None) -> Meetings:
    """`calls` are by rank, and of the same steps. `step` has that step's number for each call."""
    start_ns, end_ns, shared_id = (
        np.concatenate([getattr(own, column) for own in calls.values()])
        for column in ("start_ns", "end_ns", "shared_id")
    )
    matcher = _Matcher(Times(step, start_ns, end_ns), shared_id, set(calls), world_size)
    # Sends without peers come last, as the other collectives tell the offsets of the clocks.
    channels = dict(sorted(_channels(calls).items(), key=lambda item: item[0].name == SEND_RECEIVE))
    unmatched = []
    for is_stated in (True, False):
        has_stated_matches = matcher.has_matches
        for channel, traffic in channels.items():
            if channel.is_stated != is_stated:
                continue
            try:
                matcher.match(channel, traffic)
            except MismatchError as error:
                # A guess at the members that fails does not undo what the trace itself states.
                if not has_stated_matches:
                    raise
                unmatched.append(str(error))
    matcher.check_clocks()
    return matcher.meetings(tuple(unmatched))


def _channel_of(rank: int, message: Message) -> Channel:
    if message.name in POINT_TO_POINT:
        if message.peer is None:
            return Channel(SEND_RECEIVE, message.group, message.on_host)
        ends = (rank, message.peer) if message.name == SEND else (message.peer, rank)
        return Channel(SEND, message.group, message.on_host, ends=ends)
    size_bytes = message.size_bytes if message.name in _SAME_SIZE_ON_ALL else None
    return Channel(message.name, message.group, message.on_host, size_bytes)


def _channels(calls: Mapping[int, Calls]) -> dict[Channel, _Traffic]:
    channels: defaultdict[Channel, _Traffic] = defaultdict(_Traffic)
    first_call = 0
    for rank, own in calls.items():
        for message, of_message in own.by_message():
            if message.name == COPY:
                continue
            channel = _channel_of(rank, message)
            traffic = channels[channel]
            traffic.calls_of_rank[rank].append(first_call + of_message)
            traffic.group_size = 2 if channel.ends else message.group_size
            if channel.name != SEND_RECEIVE:
                traffic.listed_ranks.update(channel.ends or message.listed_ranks)
        first_call += len(own)
    return channels


class _Matcher:
    def __init__(self, times: Times, shared_id: Ints, ranks: set[int], world_size: int | None) -> None:
        self._times, self._shared_id, self._ranks = times, shared_id, ranks
        self._has_all_ranks = world_size is None or world_size <= len(ranks)
        # Tables of calls, with a row for each member.
        self._collectives: list[Indexes] = []
        self._meetings: list[Indexes] = []
        self._overlaps: list[Overlaps] = []
        self._ending_together: list[dict[int, Indexes]] = []  # of some collectives, each member's calls
        self._has_all_members = np.zeros(len(shared_id), bool)
        self._to_check: defaultdict[tuple[int, int], list[Indexes]] = defaultdict(list)  # by pair of ranks

    @property
    def has_matches(self) -> bool:
        return bool(self._meetings)

    def match(self, channel: Channel, traffic: _Traffic) -> None:
        calls = {rank: np.sort(np.concatenate(parts)) for rank, parts in traffic.calls_of_rank.items()}
        if absent := (traffic.listed_ranks & self._ranks) - calls.keys():
            raise MismatchError(f"rank {min(absent)} lacks the {channel.name} calls of rank {min(calls)}")
        is_whole = self._has_all_ranks if traffic.group_size is None else traffic.group_size <= len(calls)
        if channel.name == SEND_RECEIVE:
            self._match_without_peers(calls, is_whole)
        elif len(calls) > 1:
            self._match_in_order(channel, calls, is_whole)
        elif is_whole and traffic.group_size is None:
            raise MismatchError(f"no other rank has the {channel.name} calls of rank {min(calls)}")
        else:
            self._has_all_members[next(iter(calls.values()))] = is_whole

    def _match_without_peers(self, calls: dict[int, Indexes], is_whole: bool) -> None:
        if not is_whole:
            return  # the partner of any of them may be a rank that is missing
        shared = [[own[rank] for rank in calls] for own in self._ending_together if calls.keys() <= own.keys()]
        layout = pair_by_time(self._times, list(calls.values()), np.hstack(shared) if shared else None)
        if layout is None:
            raise MismatchError("their sends and receives name no peers, and do not finish in pairs")
        if isinstance(layout, Overlaps):
            self._overlaps.append(layout)
            self._meetings.append(layout.pairs)
            self._has_all_members[np.concatenate(list(calls.values()))] = True
        else:
            self._add(layout.collectives, layout.pairs, is_whole)

    def _match_in_order(self, channel: Channel, calls: dict[int, Indexes], is_whole: bool) -> None:
        # Each rank counts its sends and receives for itself, so their ids differ between the two ends.
        has_ids = channel.ends is None and all((self._shared_id[own] != NO_ID).all() for own in calls.values())
        label = self._shared_id if has_ids else self._times.step
        calls = {rank: own[np.argsort(label[own], kind="stable")] for rank, own in calls.items()}
        (first_rank, first), *others = calls.items()
        for rank, own in others:
            if len(own) != len(first):
                how_many = f"rank {first_rank} has {len(first)} and rank {rank} has {len(own)}"
                raise MismatchError(f"of one kind of {channel.name}, {how_many}")
            if not np.array_equal(label[own], label[first]):
                raise MismatchError(f"ranks {first_rank} and {rank} have different {channel.name} calls in their steps")
        if channel.name in ALL_WAIT and not has_ids:
            pairs = {(first_rank, rank): np.array([first, own]) for rank, own in others}
            if not channel.is_stated:
                # Checked at once too, so that a wrong guess at the members costs only this channel.
                for ranks, table in pairs.items():
                    self._check_pair(*ranks, table)
            for ranks, table in pairs.items():
                self._to_check[ranks].append(table)
        if channel.name in ALL_WAIT and not channel.on_host:
            self._ending_together.append(calls)
        table = np.array(list(calls.values()))
        self._add(table, table, is_whole)

    def _add(self, collectives: Indexes, meetings: Indexes, is_whole: bool) -> None:
        self._collectives.append(collectives)
        self._meetings.append(meetings)
        self._has_all_members[collectives] = is_whole

    def check_clocks(self) -> None:
        """Calls that match by order alone may be different collectives. Their times must agree too."""
        for (rank, other), tables in self._to_check.items():
            self._check_pair(rank, other, np.hstack(tables))

    def _check_pair(self, rank: int, other: int, pairs: Indexes) -> None:
        if not can_overlap(self._times.spans(pairs[0]), self._times.spans(pairs[1])):
            raise MismatchError(f"those of ranks {rank} and {other} did not run at the same times")

    def meetings(self, unmatched: tuple[str, ...]) -> Meetings:
        collective, members = np.full(len(self._shared_id), -1), np.zeros(len(self._shared_id), np.int64)
        call, number = _numbered_columns(self._collectives)
        collective[call], members[call] = number, np.bincount(number)[number]
        for overlaps in self._overlaps:
            members[overlaps.calls] = 2
        attending = _numbered_columns(self._meetings)
        return Meetings(collective, members, self._has_all_members, *attending, tuple(self._overlaps), unmatched)


def _numbered_columns(tables: list[Indexes]) -> tuple[Indexes, Ints]:
    """Every entry of the tables, and the number of its column among all of theirs."""
    entries: list[Indexes] = [np.zeros(0, np.int64)]
    columns, first_column = [np.zeros(0, np.int64)], 0
    for table in tables:
        entries.append(table.ravel())
        columns.append(np.tile(first_column + np.arange(table.shape[1]), len(table)))
        first_column += table.shape[1]
    return np.concatenate(entries), np.concatenate(columns)
