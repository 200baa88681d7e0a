"""Which module calls which, and which modules are repeats of one another."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from traceattn.timeline.intervals import total_by
from traceattn.trace.events import Floats, Indexes, numbering
from traceattn.trace.formats.recording import Module

_INDEX = re.compile(r"(?<![^._])\d+(?![^.])")  # as in `layers.3` and `Block_3`
_ANY_NUMBER = re.compile(r"\d+(?![^.])")  # as in `denselayer3`, but also in `conv1`
# Up to four numbered siblings are often unlike one another: conv1 to conv3, or a ResNet's layer1 to layer4.
MOST_UNLIKE_SIBLINGS = 4
MOST_PATH_CHARS = 35  # in a sentence or a table of the terminal
MAX_DEPTH = 100  # no model nests so deep, but a damaged file could make us build ever longer paths


def short_path(path: str) -> str:
    """The last parts of a long path, which say the most."""
    kept = path
    while len(kept) > MOST_PATH_CHARS and "." in kept:
        kept = kept.partition(".")[2]
    return path if kept == path else f"…{kept.removeprefix('*.')}"


class ModuleTree:
    """Each module comes after the one that calls it."""

    def __init__(self, modules: Sequence[Module]) -> None:
        self.paths = [module.path for module in modules]
        parents: list[int] = []
        depths: list[int] = []
        for index, module in enumerate(modules):
            has_parent = 0 <= module.parent < index and depths[module.parent] < MAX_DEPTH
            parents.append(module.parent if has_parent else -1)
            depths.append(depths[module.parent] + 1 if has_parent else 0)
        self.parent: Indexes = np.array(parents, np.int64)
        self.depth: Indexes = np.array(depths, np.int64)
        type_numbers = numbering()
        self.type: Indexes = np.array([type_numbers[module.type] for module in modules], np.int64)
        self.types: list[str] = list(type_numbers)

    def __len__(self) -> int:
        return len(self.paths)

    def with_children(self, own: Floats) -> Floats:
        """Each module's amount along with those of all the modules under it."""
        total = own.copy()
        for index, parent in reversed(list(enumerate(self.parent.tolist()))):
            if parent >= 0:
                total[parent] += total[index]
        return total

    def by_type(self, own: Floats) -> Floats:
        """Each class's amount with its children. A module inside another of its class counts once."""
        types_around: list[frozenset[int]] = []
        types = self.type.tolist()
        for parent in self.parent.tolist():
            types_around.append(types_around[parent] | {types[parent]} if parent >= 0 else frozenset())
        is_outermost = np.array([kind not in around for kind, around in zip(types, types_around, strict=True)], bool)
        return total_by(self.type, self.with_children(own) * is_outermost, len(self.types))

    @cached_property
    def reading_order(self) -> Indexes:
        """Each module followed by those under it, and siblings in the order of their first calls."""
        lineage: list[tuple[int, ...]] = []
        for index, parent in enumerate(self.parent.tolist()):
            lineage.append((*lineage[parent], index) if parent >= 0 else (index,))
        return np.array(sorted(range(len(self)), key=lineage.__getitem__), np.int64)

    @cached_property
    def folded(self) -> tuple["ModuleTree", Indexes]:
        """The tree in which repeated layers are one entry, such as `layers.*.mlp`, and each module's place in it."""
        names = self._names_with_repeats_starred()
        entries = numbering()
        entry_of: list[int] = []
        paths: list[str] = []
        for index, parent in enumerate(self.parent.tolist()):
            is_inside = parent >= 0 and self.paths[index].startswith(f"{self.paths[parent]}.")
            paths.append(f"{paths[parent]}.{names[index]}" if is_inside else names[index])
            entry_of.append(
                entries[paths[index], self.types[self.type[index]], entry_of[parent] if parent >= 0 else -1]
            )
        return ModuleTree([Module(*entry) for entry in entries]), np.array(entry_of, np.int64)

    def _names_with_repeats_starred(self) -> list[str]:
        parents = self.parent.tolist()
        names = [
            path.removeprefix(f"{self.paths[parent]}.") if parent >= 0 else path
            for path, parent in zip(self.paths, parents, strict=True)
        ]
        alike: defaultdict[tuple[int, str, int], list[int]] = defaultdict(list)
        for index, name in enumerate(names):
            alike[parents[index], _ANY_NUMBER.sub("*", name), int(self.type[index])].append(index)
        callers = set(parents)
        for (_, starred, _), members in alike.items():
            are_blocks = len(members) > 1 and members[0] in callers and _INDEX.search(names[members[0]])
            if are_blocks or len(members) > MOST_UNLIKE_SIBLINGS:
                for index in members:
                    names[index] = starred
        return names
