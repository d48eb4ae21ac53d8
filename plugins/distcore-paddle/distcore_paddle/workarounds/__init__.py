"""Every use of Paddle's private API, each module with the reason for it."""

from __future__ import annotations

from typing import Any

import distcore

_SERVER_RELEASES = ("3.0.",)


def require_known_release(mode: str) -> None:
    """The sync and heter workarounds rewrite Paddle's programs, and on other releases could train wrongly."""
    import paddle

    if not paddle.__version__.startswith(_SERVER_RELEASES):
        message = f"{mode} crashes in Paddle as shipped, and distcore repairs it for 3.0, not {paddle.__version__}"
        hint = "install paddlepaddle 3.0.0 with protobuf<7, or use the strategy async or geo"
        raise distcore.ConfigError(distcore.Finding.error("unsupported-build", "strategy", message, hint))


def replace(owner: Any, name: str, value: Any) -> None:
    """Set a private name that exists, so that a release without it fails here and not silently."""
    import paddle

    if not hasattr(owner, name):
        raise distcore.PluginError(f"Paddle {paddle.__version__} has no {name}, which distcore sets; use 3.0 to 3.3")
    setattr(owner, name, value)


def has_gpubox() -> bool:
    """Paddle has no public probe for it."""
    from paddle.base import core

    return hasattr(core, "PSGPU") and bool(core._is_compiled_with_heterps())
