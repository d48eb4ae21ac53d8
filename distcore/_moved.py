"""Modules under the names that they were released with, which programs import and stored pickles refer to."""

import sys

_MOVED = {
    "batch": "config.batch",
    "environment": "cluster.environment",
    "format": "interfaces.format",
    "hookspecs": "interfaces.hookspecs",
    "launchers": "cluster.builtin",
    "layout": "plan.layout",
    "network": "cluster.network",
    "parallel": "config.parallel",
    "registry": "interfaces.registry",
    "secret": "config.secret",
    "strategy": "interfaces.strategy",
    "target": "interfaces.target",
    "values": "config.values",
}


def add_released_names() -> None:
    """``import distcore`` has loaded each of these modules by now, so the aliases cost nothing."""
    for old, new in _MOVED.items():
        module = sys.modules[f"distcore.{old}"] = sys.modules[f"distcore.{new}"]
        setattr(sys.modules["distcore"], old, module)
