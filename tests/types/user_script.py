"""What a type checker must see in a user's script. mypy reads this file in ``./nox -s types``; nothing runs it.

Each ``type: ignore`` marks a mistake that mypy must catch, since strict mode reports one that is not needed.
"""

from typing_extensions import assert_type

import distcore
from distcore_deepspeed.strategy import DeepSpeedStrategy
from distcore_lightning import LightningStrategy
from distcore_mindspore import MindSporeStrategy
from distcore_paddle import PaddleStrategy
from distcore_torch.torch_strategy import TorchStrategy


def backends_by_name(name: str) -> None:
    assert_type(distcore.get_strategy("lightning"), LightningStrategy)
    assert_type(distcore.get_strategy(backend="deepspeed", config="job.yaml"), DeepSpeedStrategy)
    assert_type(distcore.get_strategy("paddle", {"precision": "bf16"}), PaddleStrategy)
    assert_type(distcore.get_strategy("mindspore"), MindSporeStrategy)
    assert_type(distcore.get_strategy(name), distcore.Strategy)
    assert_type(distcore.get_strategy(), distcore.Strategy)
    with distcore.get_strategy("torch") as strategy:
        assert_type(strategy, TorchStrategy)
        strategy.trainer_kwargs()  # type: ignore[attr-defined]


class AcmeOptions(distcore.Options):
    bucket_size: int = 25


class AcmeStrategy(TorchStrategy):
    name = "acme"


def a_third_partys_backend(plan: distcore.Plan[AcmeOptions]) -> None:
    assert_type(distcore.get_strategy(AcmeStrategy), AcmeStrategy)
    assert_type(plan.options.bucket_size, int)
    print(plan.options.bucket_sise)  # type: ignore[attr-defined]


def degrees(plan: distcore.Plan, config: distcore.Config) -> None:
    assert_type(plan.parallel.data_parallel, int)
    assert_type(plan.parallel.shard_size, int)
    assert_type(plan.parallel.model_parallel, int)
    range(config.parallel.data_parallel)  # type: ignore[arg-type]  # it may still be "auto"
