"""Guards for the uses of Paddle's private API, and the workarounds that both kinds of training need."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import distcore

_SERVER_RELEASES = ("3.0.",)


def require_known_release(mode: str) -> None:
    """The sync and heter workarounds rewrite Paddle's programs, and on other releases could train wrongly."""
    import paddle

    if not paddle.__version__.startswith(_SERVER_RELEASES):
        message = f"{mode} crashes in Paddle as shipped, and distcore repairs it for 3.0, not {paddle.__version__}"
        hint = "install paddlepaddle 3.0.0 with protobuf<7, or use the strategy async or geo"
        raise distcore.ConfigError.of("strategy", message, hint, code="unsupported-build")


def require(owner: object, name: str) -> None:
    """Raise unless this release of Paddle has an attribute that a workaround depends on."""
    import paddle

    if not hasattr(owner, name):
        raise distcore.PluginError(f"Paddle {paddle.__version__} has no {name}, which distcore needs; use 3.0 to 3.3")


def replace(owner: object, name: str, value: object) -> None:
    """Set an existing private attribute. A release that lacks it fails here, rather than ignoring it."""
    require(owner, name)
    setattr(owner, name, value)


def original(owner: object, name: str) -> Callable[..., Any]:
    """Paddle's own function, also where an earlier job of this process has wrapped it."""
    require(owner, name)
    function: Callable[..., Any] = inspect.unwrap(getattr(owner, name))
    return function


def has_gpubox() -> bool:
    """Whether this build can run gpubox, for which Paddle has no public check."""
    from paddle.base import core

    return hasattr(core, "PSGPU") and bool(vars(core)["_is_compiled_with_heterps"]())
