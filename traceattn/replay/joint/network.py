"""What waits for what in a job, as a network of moments. Each moment is the latest of some earlier ones plus a delay.

The network is laid out once. A replay then only works out the delays, and takes the links in order.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from graphlib import CycleError
from itertools import count

import numpy as np

from traceattn.replay.costs import Costs
from traceattn.replay.joint.links import Link, Links
from traceattn.replay.joint.rank_steps import RankSteps, Stop
from traceattn.replay.simulation import run_times_ns
from traceattn.replay.turns import NO_RUN, Run
from traceattn.trace.events import Floats

STEADY_NS = 1.0  # two repeats whose lengths differ by less are the same

# The kinds of delay, in the order in which `rank_delays_ns` gives them.
_KINDS = ("none", "host_total", "run", "issued_end", "work", "minus_work", "at", "minus_at", "call")


class DeadlockError(Exception):
    """The ranks would wait for one another for ever, so their collectives cannot have met like this."""


def rank_delays_ns(member: RankSteps, costs: Costs, host_transfer_share: float) -> list[Floats]:
    order = member.plan.order
    run_ns, issued_end_ns = run_times_ns(order, costs)
    work_ns = costs.duration_ns[order.run_first]
    call_ns = member.matched.transfer_ns * host_transfer_share
    once = [np.zeros(1), np.array([costs.host_total_ns])]
    return [*once, run_ns, issued_end_ns, work_ns, -work_ns, costs.block_at_ns, -costs.block_at_ns, call_ns]


def _delay_counts(member: RankSteps) -> list[int]:
    runs, blocks = len(member.plan.order.run_first), len(member.stop)
    return [1, 1, runs, runs, runs, runs, blocks, blocks, len(member.matched.calls)]


class Network:
    def __init__(self, members: Sequence[RankSteps]) -> None:
        layout = _Layout()
        for member in members:
            _RankLayout(layout, member).lay_out()
        try:
            self._links = Links(layout.links, layout.new_moment())
        except CycleError:
            raise DeadlockError from None
        self._openings, self._closings = np.array(layout.carried).T

    def length_ns(self, delays_ns: Floats, repeats: int) -> float:
        """How long the plans take when they are run so many times in a row."""
        state_ns: Floats = np.zeros(len(self._openings))
        last_growth_ns: Floats = np.full(len(state_ns), math.nan)
        for left in reversed(range(repeats)):
            after_ns = self._links.times_ns(delays_ns, self._openings, state_ns)[self._closings]
            growth_ns, state_ns = after_ns - state_ns, after_ns
            latest = state_ns.argmax()
            # Once each repeat is like the last, and nothing is catching up with the latest, the rest need not be run.
            is_steady = (np.abs(growth_ns - last_growth_ns) < STEADY_NS).all()
            if is_steady and growth_ns[latest] > growth_ns.max() - STEADY_NS:
                return float(state_ns[latest] + left * growth_ns[latest])
            last_growth_ns = growth_ns
        return float(state_ns.max())


class _Layout:
    """The network while it is built."""

    def __init__(self) -> None:
        self.new_moment = count().__next__
        self.links: defaultdict[int, list[Link]] = defaultdict(list)  # to each moment
        self.meeting: defaultdict[int, int] = defaultdict(self.new_moment)  # the moment when all have arrived
        self.carried: list[tuple[int, int]] = []  # a moment that opens a repeat, and that of the last which it is
        self.delays = 0

    def latest_of(self, *links: Link) -> int:
        moment = self.new_moment()
        self.links[moment] += links
        return moment


class _RankLayout:
    """Follows one rank's turns as `simulation.simulate` does, and notes the links instead of the times."""

    def __init__(self, layout: _Layout, member: RankSteps) -> None:
        self.layout, self.member = layout, member
        offsets = np.cumsum([layout.delays, *_delay_counts(member)]).tolist()
        layout.delays = offsets.pop()
        self.first = dict(zip(_KINDS, offsets, strict=True))  # the first delay of each kind
        self.meetings_of: defaultdict[int, list[int]] = defaultdict(list)
        matched = member.matched
        for call, meeting in zip(matched.attending_call.tolist(), matched.attended_meeting.tolist(), strict=True):
            self.meetings_of[call].append(meeting)

        self.held = layout.new_moment()  # how far the host is behind its own clock
        self.queue_opening: dict[tuple[str, int], int] = {}  # of each stream, and each thread that runs collectives
        self.queue_end: dict[tuple[str, int], int] = {}
        self.run_end: dict[int, int] = {}
        self.call_end: defaultdict[int, int] = defaultdict(layout.new_moment)

    def lay_out(self) -> None:
        host_opening, first = self.held, self.first
        for turn in self.member.plan.order.turns:
            if isinstance(turn, Run):
                self._run(turn)
                continue
            stop, call = self.member.stop[turn.block], int(self.member.call_of_block[turn.block])
            if stop == Stop.STARTS_CALL:
                self._host_call(call, turn.block)
                continue
            awaited = self.call_end[call] if stop == Stop.WAITS_FOR_CALL else self.run_end.get(turn.awaited_run)
            if awaited is not None:
                self.held = self.layout.latest_of((self.held, first["none"]), (awaited, first["minus_at"] + turn.block))
        self.layout.carried.append((host_opening, self.layout.latest_of((self.held, first["host_total"]))))
        self.layout.carried += [(opening, self.queue_end[queue]) for queue, opening in self.queue_opening.items()]

    def _free(self, queue: tuple[str, int]) -> int:
        if queue not in self.queue_end:
            self.queue_opening[queue] = self.queue_end[queue] = self.layout.new_moment()
        return self.queue_end[queue]

    def _run(self, turn: Run) -> None:
        first, run, queue = self.first, turn.number, ("stream", turn.stream)
        links = [(self._free(queue), first["run"] + run), (self.held, first["issued_end"] + run)]
        if turn.awaited_run != NO_RUN:
            links.append((self.run_end[turn.awaited_run], first["run"] + run))
        end = self.layout.latest_of(*links)
        call = self.member.call_of_work.get(int(self.member.plan.order.run_first[run]))
        if call is not None:
            arrival = self.layout.latest_of((end, first["minus_work"] + run))
            end = self._meet(call, arrival, first["work"] + run)
        self.run_end[run] = self.queue_end[queue] = end

    def _host_call(self, call: int, block: int) -> None:
        first, queue = self.first, ("thread", int(self.member.matched.calls.lane[call]))
        arrival = self.layout.latest_of((self._free(queue), first["none"]), (self.held, first["at"] + block))
        self.queue_end[queue] = self._meet(call, arrival, first["call"] + call)

    def _meet(self, call: int, arrival: int, transfer: int) -> int:
        """The call's end. Its transfer begins once all that it waits for have arrived."""
        layout, end = self.layout, self.call_end[call]
        layout.links[end].append((arrival, transfer))
        for meeting in self.meetings_of[call]:
            layout.links[layout.meeting[meeting]].append((arrival, self.first["none"]))
            if self.member.matched.waits_for_others[call]:
                layout.links[end].append((layout.meeting[meeting], transfer))
        return end
