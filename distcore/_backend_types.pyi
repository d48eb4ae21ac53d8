"""``get_strategy`` as type checkers see it. This is a stub, so the core imports no plugin at run time.

A plugin that is not installed is ``Any`` here.
"""

from typing import Literal, TypeVar, overload

from distcore.cluster.environment import ClusterEnvironment
from distcore.interfaces.strategy import Strategy
from distcore.resolve.read import ConfigLike
from distcore_deepspeed.strategy import DeepSpeedStrategy
from distcore_lightning.strategy import LightningStrategy
from distcore_mindspore.strategy import MindSporeStrategy
from distcore_paddle.strategy import PaddleStrategy
from distcore_torch.torch_strategy import TorchStrategy

_StrategyT = TypeVar("_StrategyT", bound=Strategy)

@overload
def get_strategy(
    backend: Literal["lightning"], config: ConfigLike | None = None, *, environment: ClusterEnvironment | None = None
) -> LightningStrategy: ...
@overload
def get_strategy(
    backend: Literal["torch"], config: ConfigLike | None = None, *, environment: ClusterEnvironment | None = None
) -> TorchStrategy: ...
@overload
def get_strategy(
    backend: Literal["deepspeed"], config: ConfigLike | None = None, *, environment: ClusterEnvironment | None = None
) -> DeepSpeedStrategy: ...
@overload
def get_strategy(
    backend: Literal["paddle"], config: ConfigLike | None = None, *, environment: ClusterEnvironment | None = None
) -> PaddleStrategy: ...
@overload
def get_strategy(
    backend: Literal["mindspore"], config: ConfigLike | None = None, *, environment: ClusterEnvironment | None = None
) -> MindSporeStrategy: ...
@overload
def get_strategy(
    backend: type[_StrategyT], config: ConfigLike | None = None, *, environment: ClusterEnvironment | None = None
) -> _StrategyT: ...
@overload
def get_strategy(
    backend: str | None = None, config: ConfigLike | None = None, *, environment: ClusterEnvironment | None = None
) -> Strategy: ...
