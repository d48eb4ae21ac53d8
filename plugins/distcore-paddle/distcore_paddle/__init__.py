"""PaddlePaddle fleet: collective and parameter-server training, for distcore."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

import distcore

if TYPE_CHECKING:
    from distcore_paddle.parameter_server.trainer import Trainer
    from distcore_paddle.strategy import PaddleStrategy
else:
    __getattr__ = distcore.lazy_exports(__name__, PaddleStrategy="strategy", Trainer="parameter_server.trainer")

__all__ = ["PaddleStrategy", "Trainer"]


@distcore.hookimpl
def distcore_strategies() -> list[type[distcore.Strategy]]:
    from distcore_paddle.strategy import PaddleStrategy

    return [PaddleStrategy]


@distcore.hookimpl
def distcore_parallel_configs() -> list[type[distcore.ParallelConfig]]:
    from distcore_paddle.parallel import PaddleParallelConfig

    return [PaddleParallelConfig]


@distcore.hookimpl
def distcore_environments() -> list[type[distcore.ClusterEnvironment]]:
    from distcore_paddle.environment import PaddleLaunch

    return [PaddleLaunch]


@distcore.hookimpl
def distcore_formats() -> list[type[distcore.Format]]:
    from distcore_paddle.paddlerec import PaddleRec

    return [PaddleRec]


@distcore.hookimpl
def distcore_before_fork() -> list[distcore.Finding]:
    if "paddle" not in sys.modules:
        return []
    from distcore_paddle.workarounds import preload

    return preload.refusals()


@distcore.hookimpl
def distcore_after_fork() -> None:
    if "paddle" in sys.modules:
        from distcore_paddle.workarounds import preload

        preload.reset_after_fork()
