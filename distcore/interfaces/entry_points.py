"""Find entry points as ``importlib.metadata`` does, without the tenth of a launch's time that importing it takes.

These classes have the part of its interface that the registry uses, so the registry accepts either kind.
"""

from __future__ import annotations

import functools
import importlib
import os
import re
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import PathFinder
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from importlib import metadata

_ENTRY = re.compile(r"(?P<name>[^#;].*?)\s*=\s*(?P<module>[^:\s\[]*)\s*(:\s*(?P<attr>[\w.]+))?")


class Distribution(NamedTuple):
    #: Its ``.dist-info`` or ``.egg-info`` folder.
    folder: str

    def read_text(self, filename: str) -> str | None:
        try:
            with open(os.path.join(self.folder, filename), encoding="utf-8", errors="replace") as file:
                return file.read()
        except OSError:
            return None


class EntryPoint(NamedTuple):
    name: str
    module: str
    attr: str | None
    dist: Distribution

    def load(self) -> object:
        attributes = self.attr.split(".") if self.attr else []
        return functools.reduce(getattr, attributes, importlib.import_module(self.module))


def entry_points(group: str) -> Sequence[EntryPoint | metadata.EntryPoint]:
    """The group's entry points. Archives, eggs and custom finders are left to the standard library."""
    has_archive = any(os.path.isfile(entry) or str(entry).endswith(".egg") for entry in sys.path)
    if has_archive or any(each is not PathFinder and hasattr(each, "find_distributions") for each in sys.meta_path):
        from importlib import metadata

        return list(metadata.entry_points(group=group))
    return [point for distribution in _distributions() for point in _read_group(distribution, group)]


def _distributions() -> list[Distribution]:
    """Of several distributions with one name, the first on ``sys.path`` hides the rest."""
    by_name: dict[str, Distribution] = {}
    for folder in sys.path:
        try:
            entries = os.listdir(folder or ".")
        except OSError:
            continue
        for entry in entries:
            if entry.lower().endswith((".dist-info", ".egg-info")):
                name = re.sub(r"[_.]+", "_", entry.rpartition(".")[0].partition("-")[0]).lower()
                by_name.setdefault(name, Distribution(os.path.join(folder, entry)))
    return list(by_name.values())


def _read_group(distribution: Distribution, group: str) -> Iterator[EntryPoint]:
    section = None
    for line in map(str.strip, (distribution.read_text("entry_points.txt") or "").splitlines()):
        if line.startswith("["):
            section = line.strip("[]")
        elif section == group and (entry := _ENTRY.match(line)):
            yield EntryPoint(entry["name"], entry["module"], entry["attr"], distribution)
