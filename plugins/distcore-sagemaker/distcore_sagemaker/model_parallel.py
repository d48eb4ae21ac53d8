"""The SDK's rules for ``smdistributed.modelparallel.parameters``. The library checks any other keys itself."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator, Mapping

import distcore

Finding = distcore.Finding
Rule = tuple[str, Callable[[object], bool]]

_LARGEST_FILE = 2**20


def _one_of(*choices: str) -> Rule:
    return f"one of {', '.join(choices)}", lambda value: value in choices


_POSITIVE: Rule = ("a positive integer", lambda value: isinstance(value, int) and value > 0)
_BOOLEAN: Rule = ("true or false", lambda value: value in (True, False))
_RULES: dict[str, Rule] = {
    "pipeline": _one_of("simple", "interleaved", "_only_forward"),
    "placement_strategy": _one_of("spread", "cluster"),
    "optimize": _one_of("speed", "memory"),
    **dict.fromkeys(("microbatches", "partitions", "active_microbatches"), _POSITIVE),
    **dict.fromkeys(("auto_partition", "contiguous", "load_partition", "horovod", "ddp"), _BOOLEAN),
    "deterministic_server": _BOOLEAN,
    "partition_file": ("a path", lambda value: isinstance(value, str)),
    "default_partition": ("a number", lambda value: isinstance(value, int | float)),
    "memory_weight": ("a number from 0 to 1", lambda value: isinstance(value, int | float) and 0 <= value <= 1),
    "ddp_port": ("a port", lambda value: isinstance(value, int) and value >= 0),
}
_NEEDS = {"default_partition": "partitions", "ddp_port": "ddp", "ddp_dist_backend": "ddp"}


def read_parameters(value: object) -> tuple[dict[str, object], list[Finding]]:
    """``value`` is a mapping, or the path of a JSON file that holds one."""
    if isinstance(value, str | os.PathLike):
        value = _load(value)
    if not isinstance(value, Mapping):
        message = "expected a mapping, or the path of a JSON file that holds one"
        return {}, [Finding.error("invalid-value", "", message, "write the parameters here")]
    findings = [
        Finding.error("invalid-value", name, f"expected {expected}", f"correct {name}")
        for name, (expected, is_valid) in _RULES.items()
        if name in value and not is_valid(value[name])
    ]
    return dict(value), findings or list(_conflicts(value))


def _load(path: str | os.PathLike[str]) -> object:
    try:
        if os.path.isfile(path) and os.path.getsize(path) <= _LARGEST_FILE:
            with open(path, "rb") as file:
                return json.load(file)
    except (OSError, ValueError, RecursionError):
        pass
    return None


def _conflicts(values: Mapping[str, object]) -> Iterator[Finding]:
    for name, needed in _NEEDS.items():
        if name in values and needed not in values:
            yield Finding.error("missing-key", needed, f"{name} needs {needed}", f"set {needed}")
    if values.get("auto_partition") is False and "default_partition" not in values:
        yield Finding.error("missing-key", "default_partition", "auto_partition is false", "set default_partition")
    default = values.get("default_partition")
    count = values.get("partitions")
    if isinstance(default, int | float) and isinstance(count, int) and default >= count:
        message = f"default_partition ({default}) is not below partitions ({count})"
        yield Finding.error("invalid-value", "default_partition", message, "partitions count from 0")
    if values.get("horovod") and values.get("ddp"):
        yield Finding.error("conflicting-keys", "horovod", "horovod and ddp are both enabled", "disable one")
