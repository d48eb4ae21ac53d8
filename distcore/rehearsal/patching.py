"""Change libraries that a script may never import, without importing them for it."""

from __future__ import annotations

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

#: The import system's own modules, whose functions stay the real ones.
_BUILT_IN = ("posix", "_io")
#: In some versions of Python, the classes of these modules hold functions of ``os``.
_WITH_ACCESSORS = ("pathlib", "glob")


def after_import(name: str, patch: Callable[[ModuleType], None]) -> None:
    """Call ``patch`` with the module of this name: now if it has been imported, and otherwise as soon as it is."""
    if name in sys.modules:
        patch(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Watcher(name, patch))


def replace_everywhere(replacements: Mapping[Any, Callable[..., Any]], but_not_in: str) -> None:
    """Swap functions in every module outside ``but_not_in``, since ``from os import remove`` copies one."""
    by_id = {id(old): new for old, new in replacements.items()}
    for name, module in list(sys.modules.items()):
        if name in _BUILT_IN or name.startswith(but_not_in) or not issubclass(type(module), ModuleType):
            continue
        namespace = object.__getattribute__(module, "__dict__")  # vars() would load a lazy module
        for attribute, value in list(namespace.items()):
            if id(value) in by_id:
                namespace[attribute] = by_id[id(value)]
            elif name in _WITH_ACCESSORS and isinstance(value, type):
                _replace_in_class(value, by_id)


def _replace_in_class(cls: type, by_id: Mapping[int, Callable[..., Any]]) -> None:
    for attribute, value in list(vars(cls).items()):
        function = value.__func__ if isinstance(value, staticmethod) else value
        if id(function) in by_id:
            setattr(cls, attribute, staticmethod(by_id[id(function)]))


class _Watcher(importlib.abc.MetaPathFinder):
    """Leaves the search for a module to the other finders, and wraps the loader that they find."""

    def __init__(self, name: str, patch: Callable[[ModuleType], None]) -> None:
        self._name = name
        self._patch = patch
        self._is_searching = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _PatchingLoader(spec.loader, self._patch)
        return spec


class _PatchingLoader(importlib.abc.Loader):
    def __init__(self, loader: importlib.abc.Loader, patch: Callable[[ModuleType], None]) -> None:
        self._loader = loader
        self._patch = patch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        self._patch(module)
