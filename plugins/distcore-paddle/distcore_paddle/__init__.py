"""PaddlePaddle fleet: collective and parameter-server training, for distcore."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import distcore

if TYPE_CHECKING:
    from distcore_paddle.parameter_server.trainer import Trainer
    from distcore_paddle.strategy import PaddleStrategy

__all__ = ["PaddleStrategy", "Trainer"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'distcore_paddle' has no attribute {name!r}")
    from distcore_paddle import strategy
    from distcore_paddle.parameter_server import trainer

    return getattr(strategy if name == "PaddleStrategy" else trainer, name)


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

        preload.renew()
