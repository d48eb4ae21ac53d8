"""The entry point of a submitted job's containers: ``python -m distcore_sagemaker.container``.

SageMaker describes a job in files, and it is the training toolkit that turns them into SM_* variables. A container
with an entry point of its own gets no toolkit, so this does that part.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

import distcore
from distcore_sagemaker.payload import Payload

_TOOLKIT_ENTRY = "distcore_entry.py"


def main() -> NoReturn:
    base = _base()
    hyperparameters = _read(base, "hyperparameters")
    payload = Payload.from_hyperparameters(hyperparameters)
    if (base / "code").is_dir() and any((base / "code").iterdir()):
        os.chdir(base / "code")
    if payload.uses_toolkit:
        _start_toolkit(base / "code")
    variables = host_variables(base, hyperparameters)
    environ = {"NCCL_SOCKET_IFNAME": variables["SM_NETWORK_INTERFACE_NAME"], **os.environ, **variables}
    if distcore.get_environment("sagemaker", variables).role != "worker":
        _start_script(payload, [], environ)
    _become([sys.executable, *payload.arguments], {**environ, "DISTCORE_CONFIG": payload.config})


def run_script(directory: str) -> NoReturn:
    """In each process that the toolkit starts. It reads the job anew, since mpirun passes on few variables."""
    os.chdir(directory)
    _start_script(Payload.from_hyperparameters(_read(_base(), "hyperparameters")), sys.argv[1:], os.environ)


def host_variables(base: Path, hyperparameters: Mapping[str, str]) -> dict[str, str]:
    """Those of the toolkit's variables that describe the hosts and the job's folders, as it writes them."""
    resources, channels = _read(base, "resourceconfig"), sorted(_read(base, "inputdataconfig"))
    groups = {group["instance_group_name"]: group for group in resources.get("instance_groups", [])}
    chosen = json.loads(hyperparameters.get("sagemaker_distribution_instance_groups", "null"))
    values = {
        "HOSTS": resources["hosts"],
        "CURRENT_HOST": resources["current_host"],
        "CURRENT_INSTANCE_TYPE": resources.get("current_instance_type", "local"),
        "CURRENT_INSTANCE_GROUP": resources.get("current_group_name", "homogeneousCluster"),
        "INSTANCE_GROUPS": list(groups),
        "INSTANCE_GROUPS_DICT": groups,
        "DISTRIBUTION_INSTANCE_GROUPS": chosen or [],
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


def _base() -> Path:
    return Path(os.environ.get("SAGEMAKER_BASE_DIR", "/opt/ml"))


def _read(base: Path, name: str) -> Any:
    path = base / "input" / "config" / f"{name}.json"
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        if name == "inputdataconfig" and isinstance(error, FileNotFoundError):  # a job without channels
            return {}
        raise distcore.LaunchError(f"cannot read {path}: {error}; this runs only in a SageMaker container") from None


def _start_toolkit(code: Path) -> NoReturn:
    """The toolkit runs only a file in its code folder, and makes no argument but ``--name value``."""
    if find_spec("sagemaker_training") is None:
        raise distcore.LaunchError(
            "sagemaker.distribution asks for a launcher of the sagemaker-training toolkit, which the image lacks; "
            "install it there, or remove that strategy"
        )
    code.mkdir(exist_ok=True)
    (code / _TOOLKIT_ENTRY).write_text(
        f"from distcore_sagemaker.container import run_script\n\nrun_script({os.getcwd()!a})\n", encoding="ascii"
    )
    train = [sys.executable, "-c", "from sagemaker_training.trainer import train; train()"]
    _become(train, {**os.environ, "SAGEMAKER_PROGRAM": _TOOLKIT_ENTRY})


def _start_script(payload: Payload, extra: Sequence[str], environ: Mapping[str, str]) -> NoReturn:
    variables = distcore.Config(env=json.loads(payload.config).get("env")).env
    command = [*payload.script_command(sys.executable), *extra]
    _become(command, {**environ, **variables, "DISTCORE_CONFIG": payload.config})


def _become(command: Sequence[str], environ: Mapping[str, str]) -> NoReturn:
    """Replace this process, so that SageMaker's TERM reaches the job, and the job's exit code SageMaker."""
    try:
        os.execvpe(command[0], list(command), environ)
    except OSError as error:
        raise distcore.LaunchError(f"cannot start {command[0]}: {error.strerror}; is it in the image?") from None


if __name__ == "__main__":
    try:
        main()
    except distcore.DistcoreError as problem:
        sys.exit(f"distcore: error: {problem}")
