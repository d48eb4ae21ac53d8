"""Find the script's copy of Lightning: it is published twice, and each copy refuses the other's objects."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from types import ModuleType

import distcore

TRAINER = ("pytorch_lightning", "lightning.pytorch")
FABRIC = ("lightning_fabric", "lightning.fabric")


def choose(packages: Sequence[str], named: str | None = None) -> str:
    """Return ``named``; else the only imported package; else the one that the caller uses; else any installed."""
    if named is not None:
        if named not in packages:
            message = f"there is no package {named!r}"
            hint = distcore.did_you_mean(named, packages)
            raise distcore.ConfigError(distcore.Finding.error("invalid-value", "package", message, hint))
        return named
    standalone, unified = packages
    by_root = {"pytorch_lightning": standalone, "lightning_fabric": standalone, "lightning": unified}
    imported = {package for root, package in by_root.items() if root in sys.modules}
    if len(imported) == 1:
        return imported.pop()
    # Nothing plainer than reading the callers' frames works here: `strategy.native` takes no argument, libraries import
    # either copy, and a Trainer checks the strategy's class before it calls any of its methods.
    for frame, _ in traceback.walk_stack(sys._getframe()):
        imports = [name for name in frame.f_code.co_names if name in by_root or name.startswith("lightning.")]
        for modules in (_module_names(frame.f_locals.values()), _module_names(frame.f_globals.values()), imports):
            roots = {module.partition(".")[0] for module in modules}
            used = {by_root[root] for root in roots & by_root.keys()}
            if len(used) == 1:
                return used.pop()
    return unified if find_spec(standalone) is None and find_spec("lightning") is not None else standalone


def fabric_of(package: str) -> str:
    """The Fabric in the same copy of Lightning, which has the utilities that its Trainer uses too."""
    return "lightning.fabric" if package.startswith("lightning.") else "lightning_fabric"


def _module_names(values: Iterable[object]) -> list[str]:
    """The modules among ``values``, and those that define the classes among them or their bases."""
    names = []
    for value in list(values):
        if issubclass(type(value), ModuleType):  # isinstance() would make a lazy module import itself
            names.append(str(vars(value).get("__name__")))
        elif issubclass(type(value), type):
            names += [str(base.__module__) for base in getattr(value, "__mro__", ())]
    return names
