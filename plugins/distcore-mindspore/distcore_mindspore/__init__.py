"""MindSpore data-parallel and auto-parallel training, for distcore."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

import distcore

if TYPE_CHECKING:
    from distcore_mindspore.strategy import MindSporeStrategy
else:
    __getattr__ = distcore.lazy_exports(__name__, MindSporeStrategy="strategy")

__all__ = ["MindSporeStrategy"]


@distcore.hookimpl
def distcore_strategies() -> list[type[distcore.Strategy]]:
    from distcore_mindspore.strategy import MindSporeStrategy

    return [MindSporeStrategy]


@distcore.hookimpl
def distcore_parallel_configs() -> list[type[distcore.ParallelConfig]]:
    from distcore_mindspore.parallel import MindSporeParallelConfig

    return [MindSporeParallelConfig]


@distcore.hookimpl
def distcore_environments() -> list[type[distcore.ClusterEnvironment]]:
    from distcore_mindspore.cluster.msrun import Msrun

    return [Msrun]


@distcore.hookimpl
def distcore_formats() -> list[type[distcore.Format]]:
    from distcore_mindspore.mindformers import MindFormers

    return [MindFormers]


@distcore.hookimpl
def distcore_before_fork() -> list[distcore.Finding]:
    if "mindspore" not in sys.modules:
        return []
    from distcore_mindspore.runtime.device import fork_hazards

    return fork_hazards()


@distcore.hookimpl
def distcore_after_fork() -> None:
    if "mindspore" in sys.modules:
        from distcore_mindspore.runtime.device import reset_after_fork

        reset_after_fork()
