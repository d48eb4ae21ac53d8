"""PyTorch process groups, device meshes and one training loop for every layout, for distcore."""

import sys
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import distcore

__all__ = [
    "Backend",
    "EngineStrategy",
    "ModelSource",
    "Parts",
    "ProcessGroupStrategy",
    "StoredTensor",
    "TorchBackend",
    "TorchStrategy",
    "attend",
    "compile_unit",
    "require_same_update",
]

if TYPE_CHECKING:
    from distcore_torch.engine.base import Backend
    from distcore_torch.engine.torch_backend import TorchBackend
    from distcore_torch.engine_strategy import EngineStrategy
    from distcore_torch.layout.compiling import compile_unit
    from distcore_torch.layout.parts import ModelSource, Parts
    from distcore_torch.optimizers.trial import require_same_update
    from distcore_torch.sequences import attend
    from distcore_torch.stored import StoredTensor
    from distcore_torch.strategy.group import ProcessGroupStrategy
    from distcore_torch.torch_strategy import TorchStrategy
else:
    __getattr__ = distcore.lazy_exports(
        __name__,
        Backend="engine.base",
        EngineStrategy="engine_strategy",
        ModelSource="layout.parts",
        Parts="layout.parts",
        ProcessGroupStrategy="strategy.group",
        StoredTensor="stored",
        TorchBackend="engine.torch_backend",
        TorchStrategy="torch_strategy",
        attend="sequences",
        compile_unit="layout.compiling",
        require_same_update="optimizers.trial",
    )


@distcore.hookimpl
def distcore_strategies() -> list[type[distcore.Strategy]]:
    from distcore_torch.torch_strategy import TorchStrategy

    return [TorchStrategy]


@distcore.hookimpl
def distcore_parallel_configs() -> list[type[distcore.ParallelConfig]]:
    from distcore_torch.parallel import TorchParallelConfig

    return [TorchParallelConfig]


@distcore.hookimpl
def distcore_formats() -> list[type[distcore.Format]]:
    from distcore_torch.accelerate import AccelerateYaml

    return [AccelerateYaml]


@distcore.hookimpl(specname="distcore_check_script")
def warn_of_ignored_settings(
    plan: distcore.Plan, script: str, arguments: Sequence[str], flag_keys: Collection[str]
) -> list[distcore.Finding]:
    from distcore_torch.accelerate.overrides import check_script

    return check_script(plan, script, arguments, flag_keys)


@distcore.hookimpl
def distcore_before_fork() -> list[distcore.Finding]:
    if "torch" not in sys.modules:
        return []
    from distcore_torch.strategy.fork import obstacles

    return list(obstacles())


@distcore.hookimpl
def distcore_after_fork() -> None:
    if "torch" in sys.modules:
        from distcore_torch.strategy.fork import reset_after_fork

        reset_after_fork()
