"""Imports that wait until they are needed. Every command loads every plugin, so a plugin must be quick to import."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from pydantic import BaseModel


def lazy_exports(package: str, /, **modules: str) -> Callable[[str], object]:
    """A ``__getattr__`` for ``package`` that imports each name from its submodule, given as ``Name="submodule"``.

    Put the real imports under ``if TYPE_CHECKING:`` and this under ``else:``, so that type checkers see the names.
    """

    def find(name: str) -> object:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        value = getattr(importlib.import_module(f"{package}.{modules[name]}"), name)
        setattr(sys.modules[package], name, value)  # so that later uses are ordinary look-ups
        return value

    return find


def lazy_options(module: str, name: str) -> type[BaseModel]:
    """A value for the ``Options`` of a Strategy or Target that imports the model, and so pydantic, on first use.

    If a config has no section for the backend, that first use is when something reads ``plan.options``. So give
    every field a default.
    """
    return cast("type[BaseModel]", LazyOptions(module, name))


class LazyOptions:
    """The descriptor behind ``lazy_options``."""

    def __init__(self, module: str, name: str) -> None:
        self._module = module
        self._name = name

    def __get__(self, instance: object, owner: type) -> object:
        return getattr(importlib.import_module(self._module), self._name)
