"""PyTorch Lightning and Fabric strategies, for distcore."""

import os
import sys
from typing import TYPE_CHECKING

import distcore

__all__ = ["LightningStrategy"]

if TYPE_CHECKING:
    from distcore_lightning.strategy import LightningStrategy
else:
    __getattr__ = distcore.lazy_exports(__name__, LightningStrategy="strategy")


@distcore.hookimpl
def distcore_strategies() -> list[type[distcore.Strategy]]:
    from distcore_lightning.strategy import LightningStrategy

    return [LightningStrategy]


@distcore.hookimpl
def distcore_environments() -> list[type[distcore.ClusterEnvironment]]:
    from distcore_lightning.environment import LightningRank

    return [LightningRank]


@distcore.hookimpl
def distcore_after_fork() -> None:
    """Lightning reads its rank once, at import, so every preloaded rank would run the code that is for rank 0."""
    if "lightning_fabric" in sys.modules or "lightning.fabric" in sys.modules:
        from distcore_lightning.internals import replace

        replace(
            sys.modules["lightning_utilities.core.rank_zero"].rank_zero_only, "rank", int(os.environ.get("RANK", 0))
        )
