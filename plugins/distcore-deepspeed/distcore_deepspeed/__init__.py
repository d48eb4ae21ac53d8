"""DeepSpeed ZeRO, offload and pipelines, for distcore."""

import sys
from typing import TYPE_CHECKING

import distcore

__all__ = [
    "PRESETS",
    "DeepSpeedBackend",
    "DeepSpeedStrategy",
    "ZeroGuard",
    "build_config",
    "check_config",
    "forget_groups",
    "hide_secrets",
    "prepare_runtime",
    "refuse_unsafe_resume",
]

if TYPE_CHECKING:
    from distcore_deepspeed.config.build import PRESETS, build_config
    from distcore_deepspeed.config.checks import check_config
    from distcore_deepspeed.config.secrets import hide_secrets
    from distcore_deepspeed.engine.zero import DeepSpeedBackend
    from distcore_deepspeed.guard.guard import ZeroGuard
    from distcore_deepspeed.runtime import forget_groups, prepare_runtime, refuse_unsafe_resume
    from distcore_deepspeed.strategy import DeepSpeedStrategy
else:
    __getattr__ = distcore.lazy_exports(
        __name__,
        PRESETS="config.build",
        DeepSpeedBackend="engine.zero",
        DeepSpeedStrategy="strategy",
        ZeroGuard="guard.guard",
        build_config="config.build",
        check_config="config.checks",
        forget_groups="runtime",
        hide_secrets="config.secrets",
        prepare_runtime="runtime",
        refuse_unsafe_resume="runtime",
    )


@distcore.hookimpl
def distcore_strategies() -> list[type[distcore.Strategy]]:
    from distcore_deepspeed.strategy import DeepSpeedStrategy

    return [DeepSpeedStrategy]


@distcore.hookimpl
def distcore_formats() -> list[type[distcore.Format]]:
    from distcore_deepspeed.config.format import DeepSpeedJson

    return [DeepSpeedJson]


@distcore.hookimpl
def distcore_environments() -> list[type[distcore.ClusterEnvironment]]:
    from distcore_deepspeed.environment import DeepSpeedLauncher

    return [DeepSpeedLauncher]


@distcore.hookimpl
def distcore_check_script(plan: distcore.Plan, script: str) -> list[distcore.Finding]:
    if plan.backend != "deepspeed":
        return []
    from distcore_deepspeed.strategy import DeepSpeedStrategy

    return DeepSpeedStrategy.check_engine_script(plan, script)


@distcore.hookimpl
def distcore_after_fork() -> None:
    if "deepspeed" in sys.modules:
        from distcore_deepspeed.runtime import guard_builds

        guard_builds()
