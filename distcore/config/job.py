"""A job's description, as its author gave it."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from distcore.config.batch import BatchConfig
from distcore.config.parallel import ParallelConfig
from distcore.config.secret import Secret
from distcore.config.section import Key, Section
from distcore.config.values import NAME, NORM, POSITIVE_OR_UNSET, SECONDS, Kind, as_integer, choice, shown
from distcore.errors import ConfigError
from distcore.findings import Finding

FORMAT_VERSION = 1
MAX_DEPTH = 64
MAX_VALUES = 500_000
_PRECISION = choice(
    {"fp32": "32 32-true float32", "bf16": "bf16-mixed bfloat16", "fp16": "16 16-mixed fp16-mixed float16"}
)
_ACCELERATOR = choice({"auto": "", "cpu": "", "gpu": "cuda", "npu": "ascend", "xpu": ""})
_SET_BY_LAUNCHERS = {"RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}


def _read_version(value: object) -> int:
    if as_integer(value) != FORMAT_VERSION:
        raise ValueError(f"this distcore reads format version {FORMAT_VERSION}, not {shown(value)}; upgrade distcore")
    return FORMAT_VERSION


def _nested(section: type[Section], doc: str) -> Key[Any]:
    return Key(Kind(dict, "a mapping", {"type": "object"}), section(), doc)


class Resources(Section):
    """The ``resources`` section. In a Plan, a count that is unknown or differs between nodes is None."""

    _prefix = "resources."

    nodes = Key[int | None](POSITIVE_OR_UNSET, None, "Machines in the job.")
    procs_per_node = Key[int | None](POSITIVE_OR_UNSET, None, "Workers on each machine.")
    accelerator = Key(_ACCELERATOR, "auto", "The kind of device; auto: the best that the framework finds.")


class Config(Section):
    """A job's description. A keyword that is not one of the core's keys is a plugin's section."""

    version = Key(Kind(_read_version, "1", {"const": FORMAT_VERSION}), FORMAT_VERSION, "The version of this format.")
    backend = Key[str | None](NAME, None, "The plugin that trains.")
    strategy = Key[str | None](NAME, None, "One of the backend's presets.")
    parallel: Key[ParallelConfig] = _nested(ParallelConfig, "How the model is split over ranks.")
    batch: Key[BatchConfig] = _nested(BatchConfig, "Batch sizes; one missing term is solved.")
    precision = Key(_PRECISION, "fp32", "bf16 and fp16 are mixed precision.")
    gradient_clipping = Key[float | None](NORM, None, "The largest global gradient norm; null: no clipping.")
    collective_timeout = Key[float | None](
        SECONDS, None, "Seconds that a collective may wait for the other ranks; null: the backend's default."
    )
    resources: Key[Resources] = _nested(Resources, "The machines and devices.")
    env = Key[Mapping[str, str]](
        Kind(dict, "a mapping", {"type": "object", "additionalProperties": {"type": ["string", "number", "boolean"]}}),
        {},
        "Variables for every process.",
    )

    @property
    def sections(self) -> Mapping[str, Any]:
        """The plugins' sections as written. A Plan has them validated."""
        return MappingProxyType({name: value for name, value in self.to_dict().items() if name not in self._keys})

    def to_json(self) -> str:
        """The given keys as one line of ASCII, with the format's version. Literal secrets are in it."""
        return json.dumps({"version": FORMAT_VERSION, "backend": None} | self.to_dict(), separators=(",", ":"))

    def _take(self, name: str, value: Any) -> list[Finding]:
        try:
            value = plain(value)
        except ConfigError as error:
            return error.findings
        if name not in self._keys:
            self._given[name] = {} if value is None else value
            return []
        if self._keys[name].kind.read is not dict:
            is_nothing = name in ("strategy", "gradient_clipping") and str(value).strip().lower() in ("none", "")
            return super()._take(name, None if is_nothing else value)
        if value is None:
            return []
        if not isinstance(value, dict):
            message = f"expected a mapping of keys, got {shown(value) if name != 'env' else 'something else'}"
            return [Finding.error("invalid-value", name, message, f"indent its keys under '{name}:'")]
        parse = _parse_variables if name == "env" else self._keys[name].default._parse
        self._given[name], findings = parse(value)
        return findings

    def _conflicts(self) -> list[Finding]:
        return self.parallel._conflicts()

    def _values(self) -> dict[str, Any]:
        return super()._values() | {"sections": self.sections}


def _parse_variables(values: dict[str, Any]) -> tuple[dict[str, str], list[Finding]]:
    variables, findings = {}, []
    for name, value in values.items():
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            problem, hint = "not a variable's name", "use letters, digits and underscores"
        elif name in _SET_BY_LAUNCHERS:
            problem, hint = "the launcher sets this variable", "use resources, or --main-address and --main-port"
        elif not isinstance(value, str | int | float) or re.search("[\0\ud800-\udfff]", str(value)):
            problem, hint = "expected text or a number", 'put the value in quotes; "" is an empty one'
        else:
            variables[name] = str(value).lower() if isinstance(value, bool) else str(value)
            continue
        findings.append(Finding.error("invalid-value", f"env.{name}", problem, hint))
    return variables, findings


def plain(value: Any) -> Any:
    """A copy of ``value`` made of dicts, lists and scalars, within the limits that stop cycles and alias bombs."""
    budget = MAX_VALUES

    def copy(item: Any, depth: int) -> Any:
        nonlocal budget
        budget -= 1
        if depth > MAX_DEPTH or budget < 0:
            raise too_complex(f"nests deeper than {MAX_DEPTH} levels" if budget >= 0 else "expands to too many values")
        if isinstance(item, Section):
            return item.to_dict()
        if hasattr(item, "model_dump"):
            item = item.model_dump(exclude_unset=True, by_alias=True)
        if isinstance(item, Mapping):
            return {str(key): copy(inner, depth + 1) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [copy(inner, depth + 1) for inner in item]
        if isinstance(item, os.PathLike):
            return os.fspath(item)
        if hasattr(item, "isoformat"):  # TOML reads an unquoted 12:00:00 as a time of day
            return item.isoformat()
        return item._value if isinstance(item, Secret) else item

    return copy(value, 0)


def too_complex(problem: str) -> ConfigError:
    hint = f"a config has at most {MAX_DEPTH} levels and {MAX_VALUES:,} values, aliases expanded"
    return ConfigError(Finding.error("too-complex", "", f"the config {problem}", hint))


def merge(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """Nested mappings are merged; any other value of ``over`` replaces that of ``base``."""
    merged = dict(base)
    for name, value in over.items():
        both_nest = isinstance(value, Mapping) and isinstance(merged.get(name), Mapping)
        merged[name] = merge(merged[name], value) if both_nest else value
    return merged


def nest(values: Mapping[str, Any]) -> dict[str, Any]:
    """Turn top-level dotted keys into nested mappings."""
    nested: dict[str, Any] = {}
    for dotted, value in values.items():
        name, *inner = dotted.split(".", MAX_DEPTH)
        for part in reversed(inner):
            value = {part: value}
        nested[name] = merge(nested, {name: value})[name] if name in nested else value
    return nested


def look_up(values: Any, dotted: str) -> Any:
    for part in dotted.split("."):
        values = values.get(part) if isinstance(values, Mapping) else None
    return values
