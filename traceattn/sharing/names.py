"""Scrubbing each kind of name, so that the analysis still reads from it what it did before."""

import re
from collections.abc import Callable

from traceattn.attention.kernel_names import role_of
from traceattn.attention.regions import known_ops
from traceattn.cost.families import family_of
from traceattn.cost.kernels import traits_of
from traceattn.sharing.neutral import NeutralNames, is_known_range
from traceattn.sharing.scrubber import Scrubber
from traceattn.timeline.host_names import LOADER_RANGE
from traceattn.timeline.stacks import MODULE_PREFIX, Owner, parse_frame, read_frame
from traceattn.trace.events import Kind
from traceattn.trace.privacy import without_random_words

# Names that torch and CUDA make up wholly. A user called Max or Adam must not change `aten::max` or the optimizer.
_TORCHS_OWN = re.compile(
    r"(aten|c10d|prims)::\w+|(autograd::engine::evaluate_function: )?(Max|Min|Sum|Mean|Cat)\w*Backward\d"
    r"|(Optimizer\.\w+#)?(Fused|N|R|Sparse)?Adam(W|ax)?(\.\w+)?|(cu|cuda|hip)[A-Z]\w+"
)
_MODULE_FRAME = re.compile(rf"{re.escape(MODULE_PREFIX)}(?P<type>.*?)(?P<number>_\d{{1,9}})?", re.DOTALL)
_SOURCE = re.compile(r"(?P<file>.*?)(?P<line>:\d{1,9})?", re.DOTALL)
_LOADING = "data loading"  # matches LOADER_RANGE
MAX_FOLDERS = 20  # between a package and its file


class Names:
    def __init__(self, scrubber: Scrubber, neutral: NeutralNames | None) -> None:
        self.scrubber, self._neutral = scrubber, neutral
        self.left_in: set[str] = set()  # names of torch's that hold a word which is also a user's or a host's name

    def of_event(self, kind: Kind, name: str) -> str:
        if module := _MODULE_FRAME.fullmatch(name):
            return f"{MODULE_PREFIX}{self.module_class(module['type'])}{module['number'] or ''}"
        if kind == Kind.FRAME:
            return self._frame(name)
        if kind == Kind.OP:
            return self.plain(self._renamed(name, NeutralNames.op))
        return self.range(name) if kind == Kind.ANNOTATION else self.plain(name)

    def plain(self, name: str) -> str:
        """Of a kernel, or anything else that needs no neutral name or has got it."""
        name = self.scrubber.without_locations(name)
        if not self.scrubber.names_someone(name):
            return name
        if _TORCHS_OWN.fullmatch(name) or _meaning(name) != _meaning(self.scrubber.with_identities_hidden(name)):
            self.left_in.add(name)
            return name
        return self.scrubber.without_identities(name)

    def range(self, name: str) -> str:
        new = self.plain(self._renamed(name, NeutralNames.range))
        if not is_known_range(name) and (hidden := without_random_words(new)) != new:
            self.scrubber.note("words that look like keys", name)
            new = hidden
        is_no_longer_loading = re.search(LOADER_RANGE, name) and not re.search(LOADER_RANGE, new)
        return f"{_LOADING}: {new}" if is_no_longer_loading else new

    def optimizer(self, name: str) -> str:
        return self.plain(self._renamed(name, NeutralNames.optimizer))

    def module_class(self, name: str) -> str:
        return self.scrubber(self._renamed(name, NeutralNames.module_class))

    def module_path(self, path: str) -> str:
        return self.scrubber(self._renamed(path, NeutralNames.module_path))

    def source(self, source: str | None) -> str | None:
        """As `train.py:42`, or a library's `package/file.py:42`."""
        if source is None or not (parts := _SOURCE.fullmatch(source)):
            return None
        file = self.scrubber.without_locations(parts["file"], keep_relative_paths=True)
        return (self.scrubber.without_identities(file) if "/" in file else self._own_file(file)) + (parts["line"] or "")

    def _own_file(self, name: str) -> str:
        return self.scrubber(self._renamed(name, NeutralNames.file))

    def _frame(self, name: str) -> str:
        frame = parse_frame(name)
        if frame is None:
            return self.scrubber(name)
        file, function = _shortest_telling_path(frame.file), frame.function
        if file.removeprefix("./") != frame.file:
            self.scrubber.note("paths or their folders", name)
        if read_frame(name)[0] == Owner.USER:
            folder, slash, own = file.rpartition("/")
            file = folder + slash + self._own_file(own)
            function = self._renamed(function, NeutralNames.function)
        else:
            file = self.scrubber.without_identities(self.scrubber.without_locations(file, keep_relative_paths=True))
        return f"{file}({frame.line}): {self.scrubber(function)}"

    def _renamed(self, name: str, stand_in: Callable[[NeutralNames, str], str]) -> str:
        neutral = stand_in(self._neutral, name) if self._neutral else name
        if neutral != name:
            self.scrubber.note("your own words for ranges, classes, files and functions", name)
        return neutral


def _meaning(name: str) -> tuple:
    return role_of(name), traits_of(name), known_ops(name), family_of(name)


def _shortest_telling_path(path: str) -> str:
    """The least of a frame's path that still tells the user's code from a library's and from torch's."""
    parts = re.sub(r"(?<=torchinductor_)[^/\\]*", "", path).replace("\\", "/").split("/")

    def reading(file: str) -> tuple:
        return read_frame(f"{file}(1): "), file.startswith("torch/")

    wanted = reading(path)
    # With `./`, a user's file is not taken for the standard library's of the same name.
    tails = ["/".join(parts[-count:]) for count in range(2, min(len(parts), MAX_FOLDERS) + 1)]
    candidates = [parts[-1], f"./{parts[-1]}", *tails]
    same_source = [file for file in candidates if reading(file)[0] == wanted[0]]
    return next((file for file in same_source if reading(file) == wanted), next(iter(same_source), parts[-1]))
