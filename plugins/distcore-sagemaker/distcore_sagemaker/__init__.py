"""SageMaker detection, distribution settings and training-job submission, for distcore."""

from __future__ import annotations

from typing import TYPE_CHECKING

import distcore

if TYPE_CHECKING:
    from distcore_sagemaker.distribution import distribution_hyperparameters
else:
    __getattr__ = distcore.lazy_exports(__name__, distribution_hyperparameters="distribution")

__all__ = ["distribution_hyperparameters"]


@distcore.hookimpl
def distcore_environments() -> list[type[distcore.ClusterEnvironment]]:
    from distcore_sagemaker.environment import SageMakerEnvironment

    return [SageMakerEnvironment]


@distcore.hookimpl
def distcore_formats() -> list[type[distcore.Format]]:
    from distcore_sagemaker.format import DistributionFormat

    return [DistributionFormat]


@distcore.hookimpl
def distcore_targets() -> list[type[distcore.Target]]:
    from distcore_sagemaker.target import SageMakerTarget

    return [SageMakerTarget]
