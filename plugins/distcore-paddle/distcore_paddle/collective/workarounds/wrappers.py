"""What is inside fleet's wrapped models and optimizers, and guards on their state. Paddle 3.0 to 3.3."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.distributed.fleet.meta_parallel.meta_parallel_base import MetaParallelBase
from paddle.optimizer import Optimizer

import distcore
from distcore_paddle.workarounds import require

_FIX = "save and load one file for each rank, or use strategy.engine(), whose save() loads in any layout"


def inner_model(model: nn.Layer) -> nn.Layer:
    return model._layers if isinstance(model, paddle.DataParallel | MetaParallelBase) else model


def inner_optimizer(optimizer: Any) -> Any:
    while "_inner_opt" in vars(optimizer):
        optimizer = optimizer._inner_opt
    return optimizer


def shards_of(optimizer: Optimizer) -> dict[int, list[Tensor]] | None:
    """The parameters that each rank of the sharding group updates; None if fleet has not sharded the optimizer."""
    return getattr(optimizer, "_rank2params", None)


def guard_sharded_state(optimizer: Any, shard_rank: int) -> None:
    """Make a sharded optimizer warn that its state is partial, and refuse another rank's.

    Given another rank's state, fleet's sharded optimizer silently discards it and starts afresh.
    """
    require(optimizer, "_rank2params")
    require(optimizer, "_inner_opt")
    shards = shards_of(optimizer) or {}
    get_state = optimizer.state_dict
    set_state = optimizer.set_state_dict

    def has_state(state: Mapping[str, object], parameters: Iterable[Tensor]) -> bool:
        prefixes = tuple(f"{parameter.name}_" for parameter in parameters)
        return any(key.startswith(prefixes) for key in state)

    def state_dict() -> Any:
        state = get_state()
        if shard_rank == 0 and has_state(state, shards[0]):
            message = f"the optimizer is sharded, so state_dict() holds only this rank's part; {_FIX}"
            warnings.warn(message, distcore.DistcoreWarning, stacklevel=2)
        return state

    def set_state_dict(state_dict: Mapping[str, object]) -> None:
        has_accumulators = bool(state_dict.keys() - {"LR_Scheduler", "master_weights"})
        trainable = [parameter for parameter in shards[shard_rank] if not parameter.stop_gradient]
        if has_accumulators and trainable and not has_state(state_dict, shards[shard_rank]):
            raise distcore.DistcoreError(
                f"this optimizer state has nothing for {trainable[0].name}, which sharding rank {shard_rank} updates, "
                f"so it is from another rank or another model; {_FIX}"
            )
        set_state(state_dict)

    optimizer.state_dict = state_dict
    optimizer.set_state_dict = set_state_dict


def guard_stage_state(model: Any) -> None:
    """Make a pipeline stage refuse another stage's weights.

    Given another stage's weights, a pipeline only warns, and keeps its initial ones.
    """
    set_state = model.set_state_dict

    def set_state_dict(state_dict: Mapping[str, object], *arguments: object, **keywords: object) -> Any:
        own = list(model.state_dict())
        if own and not any(name in state_dict for name in own):
            raise distcore.DistcoreError(f"these weights lack {own[0]} and the rest of this pipeline stage; {_FIX}")
        return set_state(state_dict, *arguments, **keywords)

    model.set_state_dict = set_state_dict
