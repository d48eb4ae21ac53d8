"""The SageMaker SDK's ``distribution`` dict: read it, and turn it into the training toolkit's hyperparameters."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypedDict, cast

import distcore
from distcore_sagemaker.model_parallel import read_parameters

Finding = distcore.Finding

PROCESSES_PER_HOST = "sagemaker_mpi_num_of_processes_per_host"
_ENABLING_HYPERPARAMETERS = {
    "pytorchxla": "sagemaker_pytorch_xla_multi_worker_enabled",
    "parameter_server": "sagemaker_parameter_server_enabled",
    "mpi": "sagemaker_mpi_enabled",
    "multi_worker_mirrored_strategy": "sagemaker_multi_worker_mirrored_strategy_enabled",
}
_STRATEGIES = (
    *_ENABLING_HYPERPARAMETERS,
    "smdistributed.dataparallel",
    "smdistributed.modelparallel",
    "torch_distributed",
)
_IMAGE_WITHOUT_SMDISTRIBUTED = "2.0.1-gpu-py310-cu121"


class StrategySettings(TypedDict, total=False):
    """The settings of one strategy of a ``distribution`` dict."""

    enabled: bool
    processes_per_host: int | None
    custom_mpi_options: str
    parameters: Mapping[str, object]


class Distribution(TypedDict, total=False):
    """A ``distribution`` dict that has been validated."""

    mpi: StrategySettings
    parameter_server: StrategySettings
    pytorchxla: StrategySettings
    multi_worker_mirrored_strategy: StrategySettings
    torch_distributed: StrategySettings
    smdistributed: dict[str, StrategySettings]
    instance_groups: list[str] | None


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("expected text")
    return value


def _count(value: object) -> int | None:
    """For the SDK, null and 0 leave the count to the host."""
    if value is not None and distcore.as_integer(value) < 0:
        raise ValueError(f"expected a positive integer, got {value}")
    return None if value is None else distcore.as_integer(value)


def _group_names(value: object) -> list[str] | None:
    """Replace InstanceGroup objects with their names, as an estimator does."""
    if value is None:
        return None
    if not isinstance(value, list | tuple):
        raise ValueError("expected a list of the groups' names")
    return [_text(getattr(group, "instance_group_name", group)) for group in value]


#: A function that reads one value, or the shape of each key of a mapping.
_Shape = Callable[[object], object] | Mapping[str, "_Shape"]
_ENABLED: Mapping[str, _Shape] = {"enabled": distcore.as_boolean}
_SHAPE: _Shape = {
    "mpi": {**_ENABLED, "processes_per_host": _count, "custom_mpi_options": _text},
    "parameter_server": _ENABLED,
    "pytorchxla": _ENABLED,
    "multi_worker_mirrored_strategy": _ENABLED,
    "torch_distributed": _ENABLED,
    "smdistributed": {
        "dataparallel": {**_ENABLED, "custom_mpi_options": _text},
        "modelparallel": {**_ENABLED, "parameters": lambda value: value},  # read only where it is enabled
    },
    "instance_groups": _group_names,
}


def distribution_hyperparameters(
    distribution: Mapping[str, object],
    *,
    instance_type: str | None = None,
    instance_groups: Iterable[object] | None = None,
    image_uri: str | None = None,
) -> dict[str, Any]:
    """The hyperparameters with which the SageMaker SDK asks a container for ``distribution``, not yet JSON-encoded.

    Args:
        distribution: The dict that an estimator takes.
        instance_type: The hosts' type, such as ``ml.p4d.24xlarge``.
        instance_groups: The SDK's InstanceGroup objects, or mappings with ``InstanceType`` or ``instance_type``.
        image_uri: The job's image, since ``smdistributed`` does not run on every one.

    Raises:
        ConfigError: For what the SDK refuses, an unknown key, or a value of the wrong type.
    """
    values, findings = read_distribution(distribution)
    types = [instance_type] if instance_type is not None else [_type_of(group) for group in instance_groups or ()]
    findings = findings or list(check_hardware(values, types, image_uri))
    if findings:
        raise distcore.ConfigError(findings)
    result = {
        name: is_enabled(values, strategy) for strategy, name in _ENABLING_HYPERPARAMETERS.items() if strategy in values
    }
    return result | _strategy_settings(values, instance_type)


def read_distribution(distribution: object) -> tuple[Distribution, list[Finding]]:
    """A copy with its values in their proper types, and the errors that do not depend on the hardware."""
    findings: list[Finding] = []
    values = cast(Distribution, _read(distribution, _SHAPE, "", findings))
    if not findings and is_enabled(values, "smdistributed.modelparallel"):
        section = values["smdistributed"]["modelparallel"]
        section["parameters"], problems = read_parameters(section.get("parameters", {}))
        findings += with_key_prefix("smdistributed.modelparallel.parameters", problems)
    return values, findings or list(_conflicts(values))


def is_enabled(values: Mapping[str, object], strategy: str) -> bool:
    """``strategy`` may be dotted, as in ``smdistributed.dataparallel``."""
    value: object = values
    for name in (*strategy.split("."), "enabled"):
        value = value.get(name) if isinstance(value, Mapping) else None
    return bool(value)


def enabled_strategies(values: Distribution) -> list[str]:
    return [strategy for strategy in _STRATEGIES if is_enabled(values, strategy)]


def with_key_prefix(key: str, findings: Iterable[Finding]) -> list[Finding]:
    return [replace(finding, key=f"{key}.{finding.key}".strip(".")) for finding in findings]


def check_hardware(values: Distribution, instance_types: Iterable[object], image: object) -> Iterator[Finding]:
    """Like the SDK, this looks for the key ``smdistributed``, whether or not anything in it is enabled."""
    if "smdistributed" not in values or is_enabled(values, "torch_distributed"):
        return
    hint = "add torch_distributed: {enabled: true}, or remove smdistributed"
    if _IMAGE_WITHOUT_SMDISTRIBUTED in _default_of(image):
        message = f"without torch_distributed, smdistributed is incompatible with the image {image}"
        yield Finding.error("unsupported-image", "smdistributed", message, hint)
    if any("p5.48xlarge" in _default_of(name) for name in instance_types):
        message = "without torch_distributed, smdistributed does not support p5 instances"
        yield Finding.error("unsupported-instance", "smdistributed", message, hint)


def _default_of(value: object) -> str:
    """If the value is a parameter of a SageMaker pipeline, use its default."""
    return str(getattr(value, "default_value", value))


def _type_of(group: object) -> object:
    if isinstance(group, Mapping):
        name = group.get("InstanceType", group.get("instance_type"))
    else:
        name = getattr(group, "instance_type", None)
    if name is None:
        hint = "pass the SDK's InstanceGroup objects, or mappings with InstanceType"
        raise distcore.ConfigError(Finding.error("invalid-value", "instance_groups", "a group has no type", hint))
    return name


def _read(value: object, shape: _Shape, key: str, findings: list[Finding]) -> object:
    if not isinstance(shape, Mapping):
        try:
            return shape(value)
        except ValueError as error:
            findings.append(Finding.error("invalid-value", key, str(error), f"correct {key}"))
            return None
    if not isinstance(value, Mapping):
        inner = '{"enabled": true}' if "enabled" in shape else f'{{"{next(iter(shape))}": {{"enabled": true}}}}'
        example = f'{{"{key.rpartition(".")[2]}": {inner}}}' if key else inner
        message = f"{key or 'a distribution'} must be a mapping, not {_describe(value)}"
        findings.append(Finding.error("invalid-value", key, message, f"write {example}"))
        return {}
    values = {}
    for name, item in value.items():
        inner_key = f"{key}.{name}".lstrip(".")
        if name in shape:
            values[name] = _read(item, shape[name], inner_key, findings)
        elif inner_key == "pytorchddp":
            message = "pytorchddp is the PyTorch estimator's older name for smdistributed.dataparallel"
            findings.append(Finding.error("unknown-key", inner_key, message, "write that, or torch_distributed"))
        else:
            findings.append(
                Finding.error("unknown-key", inner_key, "unknown key", distcore.did_you_mean(str(name), shape))
            )
    return values


def _describe(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return "nothing" if value is None else type(value).__name__


def _conflicts(values: Distribution) -> Iterator[Finding]:
    if is_enabled(values, "multi_worker_mirrored_strategy"):
        for other in (name for name in ("smdistributed", "parameter_server") if name in values):
            message = f"multi_worker_mirrored_strategy cannot go with {other}"
            yield Finding.error("conflicting-keys", other, message, "remove one of them")
    launchers = ("mpi", "smdistributed.dataparallel", "torch_distributed")
    if values.get("instance_groups") and not any(is_enabled(values, strategy) for strategy in launchers):
        message = "instance groups are named, but no distribution strategy that can use them is enabled"
        hint = f"enable one of {', '.join(launchers)}, or remove instance_groups"
        yield Finding.error("groups-without-strategy", "instance_groups", message, hint)


def _strategy_settings(values: Distribution, instance_type: str | None) -> dict[str, object]:
    result: dict[str, object] = {}
    if "instance_groups" in values:
        result["sagemaker_distribution_instance_groups"] = values["instance_groups"]
    if "mpi" in values:
        result["sagemaker_mpi_custom_mpi_options"] = values["mpi"].get("custom_mpi_options", "")
        count = values["mpi"].get("processes_per_host")
        if count:
            result[PROCESSES_PER_HOST] = count
    library = values.get("smdistributed")
    if library is not None:
        is_data_parallel = is_enabled(library, "dataparallel")
        result["sagemaker_distributed_dataparallel_enabled"] = is_data_parallel
        result["sagemaker_instance_type"] = instance_type
        if is_data_parallel:
            options = library["dataparallel"].get("custom_mpi_options", "")
            result["sagemaker_distributed_dataparallel_custom_mpi_options"] = options
        if is_enabled(library, "modelparallel") and library["modelparallel"]["parameters"]:
            result["mp_parameters"] = library["modelparallel"]["parameters"]
    if is_enabled(values, "torch_distributed"):
        result["sagemaker_torch_distributed_enabled"] = True
    return result
