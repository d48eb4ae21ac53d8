"""A bare ``distribution`` dict as a config."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import distcore

_KEYS = {
    *("mpi", "parameter_server", "pytorchxla", "pytorchddp", "multi_worker_mirrored_strategy"),
    *("torch_distributed", "smdistributed", "instance_groups"),
}
_DISTCORES = {"strategy", "parallel", "batch", "precision", "gradient_clipping", "resources", "env", "sagemaker"}


class DistributionFormat(distcore.Format):
    """It becomes ``sagemaker.distribution``, and MPI's processes per host become ``resources.procs_per_node``."""

    name = "sagemaker"

    def recognises(self, data: Mapping[str, Any]) -> bool:
        # A word like "mpi" among many others is some other tool's.
        return bool(data) and 2 * len(_KEYS & data.keys()) >= len(data) and not _DISTCORES & data.keys()

    def read(self, data: Mapping[str, Any]) -> distcore.Translation:
        from distcore_sagemaker.distribution import is_enabled, read_distribution

        distribution, findings = read_distribution(data)
        if findings:
            return distcore.Translation(values={}, findings=findings)
        values: dict[str, Any] = {"sagemaker.distribution": distribution}
        origins = {"sagemaker.distribution": ""}
        if is_enabled(distribution, "mpi") and (count := distribution["mpi"].get("processes_per_host")):
            values["resources.procs_per_node"], origins["resources.procs_per_node"] = count, "mpi.processes_per_host"
        return distcore.Translation(values=values, origins=origins)
