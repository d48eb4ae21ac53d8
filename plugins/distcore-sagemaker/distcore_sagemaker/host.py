"""The files in which SageMaker describes a host, and the variables that its toolkit would derive from them."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import distcore

#: The instance types on which the toolkit turns on the Elastic Fabric Adapter's RDMA, and the adapter itself.
RDMA_INSTANCES = {
    *("ml.p4d.24xlarge", "ml.p4de.24xlarge", "ml.p5.48xlarge", "ml.p5e.48xlarge", "ml.p6e-gb200.36xlarge"),
    "ml.trn1.32xlarge",
}
EFA_INSTANCES = {*RDMA_INSTANCES, "ml.g4dn.8xlarge", "ml.g4dn.12xlarge", "ml.g5.48xlarge", "ml.p3dn.24xlarge"}


def base_folder() -> Path:
    return Path(os.environ.get("SAGEMAKER_BASE_DIR", "/opt/ml"))


def read_config(base: Path, name: str) -> dict[str, Any]:
    path = base / "input" / "config" / f"{name}.json"
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError) as error:
        if name == "inputdataconfig" and isinstance(error, FileNotFoundError):  # a job without channels
            return {}
        raise distcore.LaunchError(f"cannot read {path}: {error}; this runs only in a SageMaker container") from None


def host_variables(base: Path, hyperparameters: Mapping[str, str]) -> dict[str, str]:
    """The toolkit's variables that describe the hosts and the job's folders, in the toolkit's own format."""
    resources = read_config(base, "resourceconfig")
    channels = sorted(read_config(base, "inputdataconfig"))
    groups = {group["instance_group_name"]: group for group in resources.get("instance_groups", [])}
    training_groups = json.loads(hyperparameters.get("sagemaker_distribution_instance_groups", "null"))
    values = {
        "HOSTS": resources["hosts"],
        "CURRENT_HOST": resources["current_host"],
        "CURRENT_INSTANCE_TYPE": resources.get("current_instance_type", "local"),
        "CURRENT_INSTANCE_GROUP": resources.get("current_group_name", "homogeneousCluster"),
        "INSTANCE_GROUPS": list(groups),
        "INSTANCE_GROUPS_DICT": groups,
        "DISTRIBUTION_INSTANCE_GROUPS": training_groups or [],
        "NETWORK_INTERFACE_NAME": resources.get("network_interface_name", "eth0"),
        "RESOURCE_CONFIG": resources,
        "NUM_GPUS": len(list(Path("/dev").glob("nvidia[0-9]*"))),
        "MODEL_DIR": str(base / "model"),
        "OUTPUT_DATA_DIR": str(base / "output" / "data"),
        "CHANNELS": channels,
        **{f"CHANNEL_{name.upper()}": str(base / "input" / "data" / name) for name in channels},
    }
    return {
        f"SM_{name}": value if isinstance(value, str) else json.dumps(value, sort_keys=True, separators=(",", ":"))
        for name, value in values.items()
    }


def network_defaults(base: Path) -> dict[str, str]:
    """The settings for NCCL that a job with its own entry point would otherwise lose."""
    resources = read_config(base, "resourceconfig")
    instance_type = resources.get("current_instance_type")
    return {
        "NCCL_SOCKET_IFNAME": resources.get("network_interface_name", "eth0"),
        # NCCL tells hosts apart by their names, which SageMaker does not set. AWS's images patch gethostname() for
        # this in the entry point that ours replaces.
        "NCCL_HOSTID": resources["current_host"],
        **({"FI_PROVIDER": "efa"} if instance_type in EFA_INSTANCES else {}),
        **({"FI_EFA_USE_DEVICE_RDMA": "1", "RDMAV_FORK_SAFE": "1"} if instance_type in RDMA_INSTANCES else {}),
    }
