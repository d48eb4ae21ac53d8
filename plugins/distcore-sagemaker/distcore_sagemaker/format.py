"""A bare ``distribution`` dict as a config."""

from __future__ import annotations

from collections.abc import Mapping

import distcore

_KEYS = {
    *("mpi", "parameter_server", "pytorchxla", "pytorchddp", "multi_worker_mirrored_strategy"),
    *("torch_distributed", "smdistributed", "instance_groups"),
}
_DISTCORE_KEYS = {"strategy", "parallel", "batch", "precision", "gradient_clipping", "resources", "env", "sagemaker"}


class DistributionFormat(distcore.Format):
    """The dict becomes ``sagemaker.distribution``, and MPI's processes per host become ``resources.procs_per_node``."""

    name = "sagemaker"

    def recognises(self, data: Mapping[str, object]) -> bool:
        # A file with a key such as "mpi" among many unrelated ones belongs to some other tool.
        return bool(data) and 2 * len(_KEYS & data.keys()) >= len(data) and not _DISTCORE_KEYS & data.keys()

    def read(self, data: Mapping[str, object]) -> distcore.Translation:
        from distcore_sagemaker.distribution import is_enabled, read_distribution

        distribution, findings = read_distribution(data)
        if findings:
            return distcore.Translation(values={}, findings=findings)
        values: dict[str, object] = {"sagemaker.distribution": distribution}
        origins = {"sagemaker.distribution": ""}
        count = distribution["mpi"].get("processes_per_host") if is_enabled(distribution, "mpi") else None
        if count:
            values["resources.procs_per_node"] = count
            origins["resources.procs_per_node"] = "mpi.processes_per_host"
        return distcore.Translation(values=values, origins=origins)
