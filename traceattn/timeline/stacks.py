"""Modules and lines from the Python frames of a trace recorded with `with_stack=True`.

A frame's line is the one at which its function begins, and a module is named by its class and a number.
"""

import re
import sys
from collections import Counter, defaultdict
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from traceattn.timeline.intervals import pick
from traceattn.timeline.spans import Spans
from traceattn.trace.events import Indexes, Ints, Mask, numbering
from traceattn.trace.formats.recording import Module, Site

MODULE_PREFIX = "nn.Module: "
_FRAME = re.compile(r"(?P<file>.*?)\((?P<line>\d{1,9})\): (?P<function>.*)", re.DOTALL)
_INSTALLED = re.compile(r".*(?:(?:site|dist)-packages|lib/python[\d.]*)/")
# The profiler cuts `site-packages/` off a path, so that only the name tells a library from the user's own package.
_LIBRARIES = re.compile(
    r"(transformers|timm|torchvision|torchaudio|diffusers|peft|trl|accelerate|(pytorch_)?lightning\w*|deepspeed|apex"
    r"|megatron|transformer_engine|flash_attn\w*|xformers|liger_kernel|bitsandbytes|torchao|torchmetrics|einops|vllm"
    r"|sglang|datasets|tokenizers|numpy|scipy|pandas|PIL|sklearn|tqdm|wandb|tensorboard|composer|fairscale)/"
)
_PLUMBING = re.compile(
    r"(traceattn|triton|sympy|click|hydra|IPython|ipykernel|_pytest|pluggy)/|.*torchinductor_|typing_extensions"
    r"|torch/(_|nn/modules/module\.py|utils/_|profiler/|autograd/(profiler|grad_mode))"
)


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    @property
    def has_source(self) -> bool:
        """Unlike `<string>` or `<frozen importlib._bootstrap>`."""
        return self.file.endswith(".py") or self.file.startswith("<ipython-input")


def parse_frame(name: str) -> Frame | None:
    """Of a name such as `models/gpt.py(12): forward`. None for a built-in's or a module's."""
    parts = _FRAME.fullmatch(name)
    return Frame(parts["file"], int(parts["line"]), parts["function"]) if parts else None


class Owner(IntEnum):
    """Whose file a frame is in."""

    NOBODY = 0  # built-ins, the standard library, and code that only passes calls on
    TORCH = 1
    LIBRARY = 2
    USER = 3


def read_frame(name: str) -> tuple[Owner, str | None]:
    """The owner of a frame, and its source without the user's folders."""
    frame = parse_frame(name)
    if not frame or not frame.has_source:
        return Owner.NOBODY, None
    file, is_installed = _INSTALLED.subn("", frame.file.replace("\\", "/"))
    if _PLUMBING.match(file) or file.split("/")[0].removesuffix(".py") in sys.stdlib_module_names:
        return Owner.NOBODY, None
    if file.startswith("torch/"):
        return Owner.TORCH, f"{file}:{frame.line}"
    if is_installed or _LIBRARIES.match(file):
        return Owner.LIBRARY, f"{file}:{frame.line}"
    return Owner.USER, f"{file.rpartition('/')[2]}:{frame.line}"


class Stacks:
    """The site of any place on the host."""

    def __init__(self, frames: Spans) -> None:
        events = frames.events
        self._module_frames = frames.named(f"^{MODULE_PREFIX}")
        self.modules, self._module_of_frame = _read_modules(self._module_frames)
        owner = events.map_names(frames.row, lambda name: read_frame(name)[0])
        owner[_open_before_the_profile(frames)] = Owner.NOBODY
        self._frames_of = {one: frames.take(owner == one) for one in (Owner.USER, Owner.LIBRARY, Owner.TORCH)}
        self._names = events.names

    def sites_at(self, places: Ints) -> tuple[list[Site], Indexes]:
        """The distinct sites, and which of them each place has."""
        module = pick(self._module_of_frame, self._module_frames.innermost(places))
        user, library, torch = (pick(frames.events.name, frames.row_at(places)) for frames in self._frames_of.values())
        library = np.where(library >= 0, library, torch)
        size = len(self._names) + 1
        keys = ((module.astype(np.int64) + 1) * size + user + 1) * size + library + 1
        _, first, index = np.unique(keys, return_index=True, return_inverse=True)
        return [self._site(int(module[at]), int(user[at]), int(library[at])) for at in first.tolist()], index

    def _site(self, module: int, *frame_names: int) -> Site:
        user, library = (read_frame(self._names[name])[1] if name >= 0 else None for name in frame_names)
        return Site(module, user or library, library)


def _open_before_the_profile(frames: Spans) -> Mask:
    """Such frames carry the line that started the profiler, which is not where any op was called from."""
    is_open = np.zeros(len(frames), bool)
    for start in frames.named(r"^torch/.*profiler\.py\(\d+\): _?start_trace$").start.tolist():
        is_open |= (frames.start <= start) & (frames.end > start)
    return is_open


def _read_modules(frames: Spans) -> tuple[tuple[Module, ...], Indexes]:
    """A module for each distinct pair of caller and callee, and which of them each frame is."""
    events = frames.events
    name = events.name[frames.row].astype(np.int64)
    caller = pick(name, frames.parent)
    by_time = np.argsort(events.start_ns[frames.row], kind="stable")
    pairs = (name * (len(events.names) + 1) + caller + 1)[by_time]
    _, first, pair_by_time = np.unique(pairs, return_index=True, return_inverse=True)

    calls = numbering()  # of (parent, name)
    first_module_named: dict[int, int] = {}
    module_of_pair = np.zeros(len(first), np.int64)
    for pair in np.argsort(first).tolist():
        callee, by = int(name[by_time[first[pair]]]), int(caller[by_time[first[pair]]])
        if by < 0 and callee in first_module_named:  # Checkpointing runs a layer again, with no module around it.
            module_of_pair[pair] = first_module_named[callee]
        else:
            module_of_pair[pair] = calls[first_module_named.get(by, -1), callee]
            first_module_named.setdefault(callee, int(module_of_pair[pair]))

    module_of_frame = np.zeros(len(frames), np.int64)
    module_of_frame[by_time] = module_of_pair[pair_by_time]
    types = [re.sub(r"_\d+$", "", events.names[callee].removeprefix(MODULE_PREFIX)) for _, callee in calls]
    return _named([parent for parent, _ in calls], types), module_of_frame


def _named(parents: list[int], types: list[str]) -> tuple[Module, ...]:
    """Paths made of classes, numbered where a module calls several of one class: `Block_3.Attention.Linear_1`."""
    siblings = Counter(zip(parents, types, strict=True))
    seen: defaultdict[tuple[int, str], int] = defaultdict(int)
    has_one_model = len({parent for parent in parents if parent >= 0 and parents[parent] < 0}) == 1
    modules: list[Module] = []
    callers = set(parents)
    for index, (parent, kind) in enumerate(zip(parents, types, strict=True)):
        name = f"{kind}_{seen[parent, kind]}" if siblings[parent, kind] > 1 else kind
        seen[parent, kind] += 1
        # The model's own name would only lengthen each path, but a bare `Linear` would read as the whole class.
        stands_alone = parent < 0 or (has_one_model and parents[parent] < 0 and index in callers)
        modules.append(Module(name if stands_alone else f"{modules[parent].path}.{name}", kind, parent))
    return tuple(modules)
