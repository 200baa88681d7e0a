"""From what the user named to the trace files that it stands for."""

import glob
import io
import os
import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from pathlib import Path, PurePosixPath

from traceattn.errors import TraceError
from traceattn.trace.opening import Content, sniff
from traceattn.trace.source import MEMBER_SEPARATOR, TRACE_SUFFIXES, archive_members, filesystem, is_url

SMALL_MEMBER_BYTES = 1 << 20  # of an archive: such members are sniffed in memory
MAX_EXAMPLES = 3  # where no file is a trace, so many are read to say why
REMOTE_READERS = 16

_COMPRESSION = re.compile(r"(?i)(\.(gz|xz|zst))+$")
_NAMED_AS_TRACE = re.compile(r"(?i)rank|trace")

Sniffer = Callable[[Sequence[str]], Iterable[Content]]


def file_name(location: str) -> str:
    """Without folders, which can name the user, and without a URL's query, which can hold a token."""
    path = location.partition("?")[0] if is_url(location) else location
    return PurePosixPath(path.replace("\\", "/")).name or path


def without_compression(location: str) -> str:
    return _COMPRESSION.sub("", location)


def absolute(location: str) -> str:
    """The same file, for a process with another working directory."""
    return location if is_url(location) else str(Path(location).absolute())


def find_traces(*named: str) -> list[str]:
    """The traces of files, folders, globs, URLs or archives, with rank 10 after rank 9."""
    found = list(dict.fromkeys(location for one in named for location in _expand(one)))
    if len(named) > 1 and len(found) > 1:
        # A shell's glob names the other files of a folder too. But a broken file that was named is always reported.
        found = _choose([found], _sniff_files, keeps_broken=True)
    return found


def _expand(location: str) -> list[str]:
    if not location:
        raise TraceError("the path of the trace is empty.")
    # Unlike Path's, this leaves ~nosuchuser as it is, and a file may well have that name.
    location = location if is_url(location) else str(Path(os.path.expanduser(location)))  # noqa: PTH111
    try:
        found = _expand_url(location) if is_url(location) else _expand_path(location)
    except OSError as error:
        raise TraceError(f"{location}: it cannot be listed ({error.strerror or error}).") from error
    if found is None:
        return _expand_archive(location)
    if not found:
        raise TraceError(f"{location}: there is no trace here (.json, .gz, .xz, .zst or .sqlite). Check the path.")
    return found


def _expand_url(url: str) -> list[str] | None:
    remote, path = filesystem(url)
    if "*" in path:
        return _choose([list(map(remote.unstrip_protocol, remote.glob(path)))], _sniff_files)
    if not path.partition("?")[0].lower().endswith((*TRACE_SUFFIXES, ".zip")) and remote.isdir(path):
        return _choose(_by_depth(map(remote.unstrip_protocol, filter(_may_be_trace, remote.find(path)))), _sniff_files)
    return None


def _expand_path(text: str) -> list[str] | None:
    path = Path(text)
    if path.is_dir():
        archives = [one for one in path.iterdir() if one.suffix.lower() == ".zip"]
        found = _choose(_levels([path]), _sniff_files)
        return _expand_archive(str(archives[0])) if not found and len(archives) == 1 else found
    if not path.exists() and glob.has_magic(text):
        matches = list(map(Path, glob.glob(text, recursive=True)))  # noqa: PTH207
        files = [str(one) for one in matches if one.is_file()]
        return _choose(chain([files], _levels([one for one in matches if one.is_dir()])), _sniff_files)
    return None


def _levels(folders: list[Path]) -> Iterator[list[str]]:
    """The files that may be traces, one level of folders at a time. A link to a folder already seen is not followed."""
    seen: set[Path] = set()
    while folders:
        entries: list[Path] = []
        for folder in sorted(folders, key=Path.is_symlink):
            if folder.resolve() not in seen and os.access(folder, os.R_OK):
                entries += folder.iterdir()
                seen.add(folder.resolve())
        yield [str(one) for one in entries if _may_be_trace(one.name) and one.is_file()]
        folders = [one for one in entries if not one.name.startswith(".") and one.is_dir()]


def _expand_archive(location: str) -> list[str]:
    members = archive_members(location)
    if len(members) <= 1:
        return [location]
    if is_url(location):
        return _choose(_by_depth(members), _sniff_files)
    with zipfile.ZipFile(location) as archive:

        def sniff_member(member: str) -> Content:
            """Opening an archive reads its whole directory, which is too slow to do for each of many members."""
            entry = archive.getinfo(member.removeprefix(location + MEMBER_SEPARATOR))
            if entry.file_size <= SMALL_MEMBER_BYTES:
                with suppress(zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, NotImplementedError):
                    return sniff(member, io.BytesIO(archive.read(entry)))
                return Content.BROKEN
            return sniff(member)

        return _choose(_by_depth(members), lambda some: map(sniff_member, some))


def _may_be_trace(path: str) -> bool:
    return path.lower().endswith(TRACE_SUFFIXES) and not file_name(path).startswith(".")


def _by_depth(locations: Iterable[str]) -> list[list[str]]:
    levels = defaultdict(list)
    for location in locations:
        levels[len(re.findall(r"[/\\]", location))].append(location)
    return [levels[depth] for depth in sorted(levels)]


def _sniff_files(locations: Sequence[str]) -> Iterable[Content]:
    if not any(map(is_url, locations)):
        return map(_sniff_file, locations)
    with ThreadPoolExecutor(REMOTE_READERS) as pool:
        return list(pool.map(sniff, locations))


def _sniff_file(location: str) -> Content:
    """A pipe can be read only once, so it is taken on trust."""
    return Content.TRACE if Path(location).is_fifo() else sniff(location)


def _choose(levels: Iterable[list[str]], sniffer: Sniffer, *, keeps_broken: bool = False) -> list[str]:
    """The traces of the first level that has any: TensorBoard and torchtitan keep theirs some folders down.

    Where there is no trace at all, a few of the other files are returned, since reading them tells the user why.
    """
    others: list[tuple[Content, str]] = []
    for level in levels:
        level = sorted(level, key=_in_natural_order)
        content = dict(zip(level, sniffer(level), strict=True))
        traces = [one for one in level if content[one] == Content.TRACE]
        if not traces:
            others += [(content[one], one) for one in level]
            continue
        # A file that is named like the traces is a rank that went wrong, and must not go unmentioned.
        patterns = set(map(_name_pattern, traces))
        damaged = [
            one
            for one in level
            if _name_pattern(one) in patterns
            or (content[one] == Content.BROKEN and (keeps_broken or _NAMED_AS_TRACE.search(file_name(one))))
        ]
        return sorted(_without_copies([*traces, *damaged], content), key=_in_natural_order)
    likeliest = min((content for content, _ in others), default=None)
    return [one for content, one in others if content == likeliest][:MAX_EXAMPLES]


def _name_pattern(location: str) -> str:
    return re.sub(r"\d+", "0", without_compression(file_name(location)))


def _in_natural_order(location: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), location)


def _without_copies(locations: list[str], content: dict[str, Content]) -> list[str]:
    """One of each trace, though it may also be there compressed, or under a link such as `latest.json`."""

    def is_link(location: str) -> bool:
        return not is_url(location) and Path(location).is_symlink()

    kept: dict[str, str] = {}
    # The compressed one is preferred: a plain file beside it may be only half unpacked.
    for location in sorted(locations, key=lambda one: (content[one], is_link(one), -len(one))):
        kept.setdefault(without_compression(location if is_url(location) else os.path.realpath(location)), location)
    return list(kept.values())
