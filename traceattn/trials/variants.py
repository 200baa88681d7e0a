"""The script with some fixes: its patched files, its command, and the diff between it and the user's."""

import difflib
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from traceattn.causes.patches import FileChange, Patch, SetOption, SetVariable
from traceattn.causes.sources import Sources
from traceattn.trials.records import JOINER

_NO_LAST_NEWLINE = b"\n\\ No newline at end of file\n"


@dataclass(frozen=True)
class Variant:
    command: tuple[str, ...]
    parts: Mapping[str, Patch] = field(default_factory=dict)  # by fix, in the order in which they were added
    originals: Mapping[str, bytes] = field(default_factory=dict)  # by real path, of the files that it changes
    patched: Mapping[str, bytes] = field(default_factory=dict)
    variables: Mapping[str, str] = field(default_factory=dict)
    changes_command: bool = False

    @property
    def name(self) -> str:
        return JOINER.join(self.parts) or "baseline"

    @property
    def root(self) -> Path:
        """The folder in which the diff applies: the working folder, unless a file lies outside it."""
        return Path(os.path.commonpath([Path.cwd().resolve(), *self.patched]))

    def diff(self) -> bytes:
        lines: list[bytes] = []
        for path, patched in self.patched.items():
            name = os.fsencode(Path(path).relative_to(self.root).as_posix()) + (b"\t" if " " in path else b"")
            old, new = (_lines(content) for content in (self.originals[path], patched))
            lines += difflib.diff_bytes(difflib.unified_diff, old, new, b"a/" + name, b"b/" + name)
        return b"".join(line if line.endswith(b"\n") else line + _NO_LAST_NEWLINE for line in lines)

    def diff_text(self) -> str | None:
        return self.diff().decode(errors="replace") or None

    def added_lines(self) -> tuple[str, ...]:
        lines = (self.diff_text() or "").splitlines()
        removed = {line[1:].strip() for line in lines if line.startswith("-")}  # a line that only moved is not new
        added = (line[1:].strip() for line in lines if line.startswith("+") and not line.startswith("+++ b/"))
        return tuple(line for line in added if line not in removed)

    def command_text(self) -> str | None:
        """None if it is the user's own."""
        if not self.changes_command:
            return None
        words = [f"{name}={value}" for name, value in self.variables.items()]
        return " ".join([*words, shlex.join([Path(self.command[0]).name, *self.command[1:]])])

    def original_source(self, source: str) -> str:
        """`file.py:LINE` of the patched script, as it is in the user's files."""
        name, _, line = source.rpartition(":")
        for path, patched in self.patched.items():
            if Path(path).name == name and line.isdecimal():
                old, new = ([one.strip() for one in _lines(content)] for content in (self.originals[path], patched))
                for _, old_start, old_stop, start, stop in difflib.SequenceMatcher(None, old, new, False).get_opcodes():
                    if start < int(line) <= stop:
                        return f"{name}:{max(min(old_start + int(line) - start, old_stop), 1)}"
        return source


def make_variant(command: Sequence[str], sources: Sources, parts: Mapping[str, Patch]) -> Variant:
    """Raises UnpatchableError if a change cannot be made."""
    from traceattn.trials.rewriting import rewrite  # LibCST takes a third of a second to import

    changes = [change for patch in parts.values() for change in patch.changes]
    by_file: dict[str, list[FileChange]] = {}
    words, variables = list(command), {}
    for change in changes:
        if isinstance(change, SetOption):
            words = _with_option(words, change)
        elif isinstance(change, SetVariable):
            variables[change.name] = change.value
        else:
            by_file.setdefault(change.file, []).append(change)
    originals = {path: sources.file(path).content for path in by_file}
    patched = {path: rewrite(Path(path).name, originals[path], own) for path, own in by_file.items()}
    patched = {path: content for path, content in patched.items() if content != originals[path]}
    return Variant(tuple(words), parts, originals, patched, variables, words != list(command) or bool(variables))


def _with_option(words: list[str], option: SetOption) -> list[str]:
    """A launcher's own options stand before the script, and may have the same names."""
    script = next((at for at, word in enumerate(words) if word.endswith(".py") or word == "-m"), 0)
    kept, skips_value = words[: script + 1], False
    for word in words[script + 1 :]:
        is_value, skips_value = skips_value and not word.startswith("--"), word in option.flags and option.takes_value
        if not is_value and word.partition("=")[0] not in option.flags:
            kept.append(word)
    return [*kept, *option.words]


def _lines(content: bytes) -> list[bytes]:
    """As git counts them: only a line feed ends a line."""
    *whole, rest = content.split(b"\n")
    return [line + b"\n" for line in whole] + ([rest] if rest else [])
