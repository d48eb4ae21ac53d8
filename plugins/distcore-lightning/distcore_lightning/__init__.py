"""PyTorch Lightning and Fabric strategies, for distcore."""

import distcore


@distcore.hookimpl
def distcore_strategies() -> list[type[distcore.Strategy]]:
    from distcore_lightning.strategy import LightningStrategy

    return [LightningStrategy]
