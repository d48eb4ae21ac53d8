"""Change DeepSpeed only where it is as we tested it.

Python lets anyone assign an attribute that nothing reads, so a patch of a renamed name would be ignored in silence, and
the job would train wrongly. Every patch therefore goes through this module, which raises instead.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import deepspeed

import distcore

TESTED_RELEASE = "0.20"
ALLOW_UNTESTED = "DISTCORE_ALLOW_UNTESTED_DEEPSPEED"
_INSTALL = f"pip install 'deepspeed=={TESTED_RELEASE}.*'"


def require_tested_release() -> None:
    """Refuse another minor release, in which a name may still exist and mean something else."""
    if deepspeed.__version__.split(".")[:2] == TESTED_RELEASE.split("."):
        return
    if os.environ.get(ALLOW_UNTESTED) != "1":
        raise distcore.PluginError(
            f"distcore corrects DeepSpeed's internals, and is tested on {TESTED_RELEASE}, but this is "
            f"{deepspeed.__version__}; run {_INSTALL}, or set {ALLOW_UNTESTED}=1 and check with `distcore verify`"
        )


def require(owner: object, name: str) -> Any:
    """An attribute that distcore depends on."""
    if not hasattr(owner, name):
        owner_name = getattr(owner, "__name__", type(owner).__name__)
        raise distcore.PluginError(
            f"DeepSpeed {deepspeed.__version__} has no {owner_name}.{name}, which distcore depends on; run {_INSTALL}"
        )
    return getattr(owner, name)


def replace(owner: object, name: str, value: object) -> Any:
    """Set an attribute that exists, and return what it was."""
    original = require(owner, name)
    setattr(owner, name, value)
    return original


@contextmanager
def overriding(owner: object, name: str, value: object) -> Iterator[None]:
    """Replace an attribute of an instance or a module inside this block."""
    is_inherited = name not in vars(owner)
    original = replace(owner, name, value)
    try:
        yield
    finally:
        if is_inherited:
            delattr(owner, name)
        else:
            setattr(owner, name, original)


def do_nothing(*arguments: object, **keywords: object) -> None:
    """Stands in for a function that is switched off."""
