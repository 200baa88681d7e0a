"""What the scratch layer held back, and the line that tells the user. It loads on every system."""

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

MOST_NAMED_PLACES = 3


@dataclass(frozen=True)
class HeldBack:
    written_bytes: Mapping[str, int] = field(default_factory=dict)  # by path
    deleted: frozenset[str] = frozenset()
    remotes: frozenset[str] = frozenset()  # trackers, and pushes to a hub

    def __or__(self, other: "HeldBack") -> "HeldBack":
        written_bytes = {**self.written_bytes, **other.written_bytes}
        return HeldBack(written_bytes, self.deleted | other.deleted, self.remotes | other.remotes)

    def sentence(self) -> str:
        from rich.filesize import decimal

        parts = []
        if count := len(self.written_bytes):
            parts.append(f"{count} written file{'s' * (count > 1)} ({decimal(sum(self.written_bytes.values()))})")
        if count := len(self.deleted):
            parts.append(f"{count} deletion{'s' * (count > 1)}")
        on_disk = [f"{' and '.join(parts)} in {self._places()}"] if parts else []
        if not on_disk and not self.remotes:
            return "The script wrote no file, so nothing was held back"
        held = "; ".join([*on_disk, *sorted(self.remotes)])
        return f"Held back {held}. Your files are unchanged; --allow-writes lets the script write"

    def _places(self) -> str:
        counts = Counter(map(_place_of, sorted((*self.written_bytes, *self.deleted))))
        named = [place for place, _ in counts.most_common(MOST_NAMED_PLACES)]
        return ", ".join(named) + (f" and {len(counts) - len(named)} more" if len(counts) > len(named) else "")


def _place_of(path: str) -> str:
    """Its first part below the working folder; for a path outside, its folder."""
    if not Path(path).is_relative_to(Path.cwd()):
        return os.path.join(Path(path).parent, "")
    first, *rest = Path(path).relative_to(Path.cwd()).parts or (".",)
    return first + "/" * bool(rest)
