"""Which module called which, and the path of each."""

import re
from collections.abc import Iterable

from torch import fx, nn

from traceattn.trace.formats.recording import Module

# Wrappers that only pass the call on. The user thinks of the model inside them.
_WRAPPERS = ("OptimizedModule", "DistributedDataParallel", "FullyShardedDataParallel", "CheckpointWrapper")
_WRAPPER_ATTRIBUTE = re.compile(r"\.?\b_(orig_mod|fsdp_wrapped_module|checkpoint_wrapped_module)\b")


class ModuleCalls:
    """A numbered entry for each distinct pair of caller and module. -1 stands for no module."""

    def __init__(self) -> None:
        self.instances: list[nn.Module] = []
        self.parents: list[int] = []
        self._entries: dict[tuple[int, int], int] = {}
        self._first_entry: dict[int, int] = {}

    def enter(self, parent: int, module: nn.Module) -> int:
        # Under DDP, torch.compile runs its graph in pieces, each of which is a module of its own making.
        is_compilers = type(module).__module__.startswith("torch._dynamo") or isinstance(module, fx.GraphModule)
        # The `kernels` package makes modules of transformers' plain functions, such as the rotary embedding.
        is_function = type(module).__qualname__ == "_create_func_module.<locals>.Func"
        is_wrapper = type(module).__name__ in _WRAPPERS or is_function
        if is_wrapper or (parent >= 0 and (is_compilers or self.instances[parent] is module)):
            return parent
        if parent < 0 and id(module) in self._first_entry:  # Checkpointing runs a layer again, with none around it.
            return self._first_entry[id(module)]
        if (parent, id(module)) not in self._entries:
            self._entries[parent, id(module)] = len(self.parents)
            first = self._first_entry.get(id(module))
            if first is None or self.parents[first] < 0:  # Its place in a model says more than a call on its own.
                self._first_entry[id(module)] = len(self.parents)
            self.instances.append(module)
            self.parents.append(parent)
        return self._entries[parent, id(module)]

    def adopt(self, other: "ModuleCalls", entry: int) -> int:
        """Our entry for one of `other`."""
        ours = -1
        for theirs in reversed(other.lineage(entry)):
            ours = self.enter(ours, other.instances[theirs])
        return ours

    def lineage(self, entry: int) -> list[int]:
        """The entry and all that are around it, innermost first."""
        entries = []
        while entry >= 0:
            entries.append(entry)
            entry = self.parents[entry]
        return entries

    def around_all(self, entries: Iterable[int]) -> int:
        first, *others = map(self.lineage, set(entries))
        return next((entry for entry in first if all(entry in other for other in others)), -1)

    def records(self) -> tuple[Module, ...]:
        roots = [entry for entry, parent in enumerate(self.parents) if parent < 0]
        root_names = _told_apart([_class_name(self.instances[entry]) for entry in roots])
        paths = dict(zip(roots, root_names, strict=True))
        # One model's own name would only lengthen each path, unless that would then begin with a bare number.
        has_one_model = len(set(roots) & set(self.parents)) == 1
        names_inside: dict[int, dict[int, str]] = {}
        for entry, parent in enumerate(self.parents):
            if parent < 0:
                continue
            owner, name = parent, _class_name(self.instances[entry])  # for a module that is nobody's attribute
            for around in self.lineage(parent):
                if around not in names_inside:
                    names_inside[around] = {id(one): path for path, one in self.instances[around].named_modules()}
                if found := names_inside[around].get(id(self.instances[entry])):
                    owner, name = around, _WRAPPER_ATTRIBUTE.sub("", found).lstrip(".") or name
                    break
            stands_alone = has_one_model and self.parents[owner] < 0 and not name[0].isdigit()
            paths[entry] = name if stands_alone else f"{paths[owner]}.{name}"
        return tuple(
            Module(paths[entry], _class_name(self.instances[entry]), parent)
            for entry, parent in enumerate(self.parents)
        )


def _class_name(module: nn.Module) -> str:
    """FSDP2 gives each sharded module a new class, named after the user's."""
    kind = type(module)
    is_sharded = any(base.__name__ == "FSDPModule" for base in kind.__bases__)
    return kind.__name__.removeprefix("FSDP") if is_sharded else kind.__name__


def _told_apart(names: list[str]) -> list[str]:
    return [f"{name}_{names[:at].count(name)}" if names.count(name) > 1 else name for at, name in enumerate(names)]
