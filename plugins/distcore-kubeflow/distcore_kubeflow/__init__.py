"""Kubeflow detection and PyTorchJob, PaddleJob and TrainJob submission, for distcore."""

from __future__ import annotations

import distcore

__all__: list[str] = []


@distcore.hookimpl
def distcore_environments() -> list[type[distcore.ClusterEnvironment]]:
    from distcore_kubeflow.environment import KubeflowEnvironment

    return [KubeflowEnvironment]


@distcore.hookimpl
def distcore_targets() -> list[type[distcore.Target]]:
    from distcore_kubeflow.target import KubeflowTarget

    return [KubeflowTarget]
