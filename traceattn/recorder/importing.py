"""Runs code when a module is first imported, without importing it ourselves.

It runs in whichever Python the script starts, so it cannot count on a library being installed there.
"""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_actions: dict[str, list[Callable[[], None]]] = {}


def after_import(name: str, action: Callable[[], None]) -> None:
    """Call `action` as soon as the module `name` has been imported, or at once if it is loaded already."""
    if name in sys.modules:
        action()
        return
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    _actions.setdefault(name, []).append(action)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _actions:
            return None
        actions = _actions.pop(name)  # so that the search passes over this finder
        try:
            spec = importlib.util.find_spec(name)
        finally:
            _actions[name] = actions
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        spec: Any = module.__spec__
        module.__loader__ = spec.loader = self._loader
        self._loader.exec_module(module)
        for action in _actions.pop(spec.name, ()):
            action()
