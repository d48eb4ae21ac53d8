"""Every use of DeepSpeed's private API while training. Each module says why nothing public will do."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import deepspeed

import distcore

_TESTED = (0, 20)


def require_version() -> None:
    release = (deepspeed.__version_major__, deepspeed.__version_minor__)
    message = f"distcore is tested on DeepSpeed {_TESTED[0]}.{_TESTED[1]}, and this is {deepspeed.__version__}"
    if release < _TESTED:
        raise distcore.PluginError(f"{message}; upgrade it, or pass strategy.native to deepspeed.initialize")
    if release > _TESTED:
        warnings.warn(message, distcore.DistcoreWarning, stacklevel=2)


@contextmanager
def overriding(owner: object, name: str, value: object) -> Iterator[None]:
    """Replace an attribute of an instance or a module inside this block."""
    own = {name: vars(owner)[name]} if name in vars(owner) else {}
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name)
        vars(owner).update(own)
