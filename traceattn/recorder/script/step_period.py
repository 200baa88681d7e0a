"""Finds the period in a series of calls."""

from collections import Counter
from collections.abc import Hashable

MOST_CALLS_PER_STEP = 20
MOST_PARAMETER_GROUPS = 200  # two for each layer of a deep model, as layer-wise learning rates make


class Cycle:
    """A step is over once every member (optimizer or model) has been called since the last step.

    So two optimizers make one step, as do five updates of a critic and one of its generator.
    """

    def __init__(self) -> None:
        self.changes = 0  # of the members, and so of what a step is
        self._members: set[Hashable] = set()
        self._calls: Counter[Hashable] = Counter()

    def ends_step(self, member: Hashable) -> bool:
        self._calls[member] += 1
        if member not in self._members:
            # Starting afresh here makes steps end after the last member, and not the first.
            self.changes += bool(self._members)
            self._members.add(member)
        elif len(self._calls) < len(self._members):
            if self._calls[member] <= MOST_CALLS_PER_STEP:
                return False
            # The others belonged to an earlier phase of the script.
            self.changes += 1
            self._members = set(self._calls)
        self._calls.clear()
        return True


class Updates:
    """Finds the steps among optimizer calls. Calls with no pass of the model between them belong to one step.

    DeepSpeed's ZeRO calls its optimizer once for each parameter group. The second call after a pass is then a member
    of the cycle in its own right, so that the step ends after it:

        pass  call 1  call 2 | pass  call 1  call 2 |
    """

    def __init__(self) -> None:
        self.cycle = Cycle()
        self.has_seen_pass = False
        self._calls_since_pass: Counter[Hashable] = Counter()
        self._pass_since_step = False

    def add_pass(self) -> None:
        self.has_seen_pass = self._pass_since_step = True
        self._calls_since_pass.clear()

    def ends_step(self, optimizer: Hashable) -> bool:
        if self._calls_since_pass[optimizer] >= MOST_PARAMETER_GROUPS and self.has_seen_pass:
            self.has_seen_pass = False  # The passes that we saw belonged to an earlier phase of the script.
        if not self.has_seen_pass:  # The gradients come from somewhere that we cannot see.
            return self.cycle.ends_step((optimizer, 1))
        self._calls_since_pass[optimizer] += 1
        ends = self.cycle.ends_step((optimizer, self._calls_since_pass[optimizer])) and self._pass_since_step
        if ends:
            self._pass_since_step = False
        return ends
