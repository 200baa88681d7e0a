"""Writing files so that nothing is lost: no input is replaced, and a failure never leaves half a file."""

import os
import re
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from traceattn.errors import TraceError

MEMBER_SEPARATOR = "#"  # bug.zip#base.json.gz names one trace of an archive
MAX_STEM_CHARS = 50  # of a partial file's name, so that it stays within the 255 bytes that a name may have
_CHECKSUM_LINE = re.compile(r"^(?:#|<!--) traceattn checksum ([0-9a-f]{8}).*\n?", re.MULTILINE)

AnyPath = str | os.PathLike[str]


def home_expanded(path: AnyPath) -> Path:
    """Unlike `Path.expanduser`, this does not raise for ~nosuchuser, which a file may well be called."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def split_member(location: str) -> tuple[str, str]:
    """The file that holds `location`, and the member of that archive; empty for the whole file."""
    if MEMBER_SEPARATOR not in location or os.path.exists(location):  # noqa: PTH110  # Path's raises for odd names
        return location, ""
    for separator in re.finditer(MEMBER_SEPARATOR, location):
        archive = location[: separator.start()]
        if os.path.isfile(archive) or ("://" in archive and archive.lower().endswith(".zip")):  # noqa: PTH113
            return archive, location[separator.end() :]
    return location, ""


def refuse_to_replace(output: AnyPath, inputs: Iterable[AnyPath]) -> None:
    """Raise if `output` is one of the `inputs` under any name or link, or is the archive that holds one."""
    for one in inputs:
        held_in, _ = split_member(str(home_expanded(os.fspath(one).removeprefix("file://"))))
        with suppress(OSError, ValueError):  # what does not exist cannot be lost
            if home_expanded(output).is_file() and home_expanded(output).samefile(held_in):
                raise TraceError(f"{output}: is a trace or another input, and would be lost. Write to another path.")


def refuse_unwritable(path: Path) -> None:
    """Raise now what writing would raise after the work."""
    if os.path.exists(path) and not os.path.isfile(path):  # noqa: PTH110, PTH113  # a device or a pipe
        return
    folder = next(filter(os.path.exists, Path(os.path.realpath(path)).parents))
    if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
        raise TraceError(
            f"{path}: cannot be written ({folder} is no folder that you may write to). Choose another path."
        )


def with_checksum(text: str, comment: str) -> str:
    """Ends a file that people may edit with a line that tells whether they have. `comment` is as `# {}`."""
    return text + comment.format(f"traceattn checksum {_checksum(text)}") + "\n"


def matches_checksum(text: str) -> bool | None:
    """Whether the text is as `with_checksum` returned it; None if it has no checksum."""
    lines = list(_CHECKSUM_LINE.finditer(text))
    if not lines:
        return None
    last = lines[-1]  # a report in Markdown also holds that of its reproducer
    return last.end() == len(text) and last[1] == _checksum(text[: last.start()])


def _checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode(errors='replace')):08x}"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder. A failure to write there, as on a full disk, is named as that."""
    try:
        with tempfile.TemporaryDirectory(prefix="traceattn-") as name:
            yield Path(name)
    except OSError as error:
        raise TraceError(
            f"a temporary file cannot be written ({error.strerror or error}). Free some space, or set TMPDIR."
        ) from error


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` only once the block has finished."""
    try:
        if path.exists() and not (path.is_file() or path.is_dir()):
            # Renaming over a device or a pipe, such as /dev/stdout, would destroy it.
            with path.open("wb") as file:
                yield file
            return
        target = Path(os.path.realpath(path))
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".{target.name[:MAX_STEM_CHARS]}.{os.urandom(4).hex()}.partial")
        try:
            with partial.open("xb") as file:
                yield file
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise TraceError(f"{path}: cannot be written ({error.strerror or error}). Choose another path.") from error
