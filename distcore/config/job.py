"""A job's description, as its author wrote it."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from distcore.config.batch import BatchConfig
from distcore.config.mappings import plain
from distcore.config.parallel import ParallelConfig
from distcore.config.section import Key, S, Section
from distcore.config.values import NAME, NORM, POSITIVE_OR_UNSET, SECONDS, Kind, as_integer, choice, kind_of, shown
from distcore.errors import ConfigError
from distcore.findings import Finding

FORMAT_VERSION = 1
_PRECISION = choice(
    {"fp32": "32 32-true float32", "bf16": "bf16-mixed bfloat16", "fp16": "16 16-mixed fp16-mixed float16"}
)
_ACCELERATOR = choice({"auto": "", "cpu": "", "gpu": "cuda", "npu": "ascend", "xpu": ""})
_SET_BY_LAUNCHERS = {"RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}


def _read_version(value: object) -> int:
    if as_integer(value) != FORMAT_VERSION:
        raise ValueError(f"this distcore reads format version {FORMAT_VERSION}, not {shown(value)}; upgrade distcore")
    return FORMAT_VERSION


def _nested(section: type[S], doc: str) -> Key[S]:
    return Key(Kind(dict, "a mapping", {"type": "object"}), section(), doc)


class Resources(Section):
    """The ``resources`` section. In a Plan, a count that is unknown or differs between nodes is None."""

    _prefix = "resources."

    nodes = Key[int | None](POSITIVE_OR_UNSET, None, "Machines in the job.")
    procs_per_node = Key[int | None](POSITIVE_OR_UNSET, None, "Workers on each machine.")
    accelerator = Key(_ACCELERATOR, "auto", "The kind of device; auto: the best that the framework finds.")


class Config(Section):
    """A job's description, as its author wrote it.

    Build one from keywords, as in ``Config(precision="bf16", batch={"global_size": 64})``. A keyword that is not one of
    the core's keys is a plugin's section.
    """

    version = Key(Kind(_read_version, "1", {"const": FORMAT_VERSION}), FORMAT_VERSION, "The version of this format.")
    backend = Key[str | None](NAME, None, "The backend's plugin, which trains the model.")
    strategy = Key[str | None](NAME, None, "One of the backend's presets.")
    parallel: Key[ParallelConfig] = _nested(ParallelConfig, "How the model is split over ranks.")
    batch: Key[BatchConfig] = _nested(BatchConfig, "Batch sizes; one missing term is solved.")
    precision = Key(_PRECISION, "fp32", "The type to compute in; bf16 and fp16 are mixed precision.")
    gradient_clipping = Key[float | None](NORM, None, "The largest global gradient norm.")
    collective_timeout = Key[float | None](
        SECONDS, None, "Seconds that a collective may wait for the other ranks; null: the backend's default."
    )
    resources: Key[Resources] = _nested(Resources, "The machines and devices.")
    env = Key[Mapping[str, str]](
        Kind(
            dict,
            "a mapping",
            {"type": "object", "additionalProperties": {"type": ["string", "number", "boolean", "null"]}},
        ),
        {},
        "Variables for every process.",
    )

    @property
    def sections(self) -> Mapping[str, Any]:
        """The plugins' sections as they were written. ``Plan.sections`` has them validated."""
        return MappingProxyType({name: value for name, value in self.to_dict().items() if name not in self._keys})

    def to_json(self) -> str:
        """The given keys as one line of ASCII, with the format's version. It includes literal secrets."""
        return json.dumps({"version": FORMAT_VERSION, "backend": None} | self.to_dict(), separators=(",", ":"))

    def _set_key(self, name: str, value: object) -> list[Finding]:
        try:
            value = plain(value)
        except ConfigError as error:
            return error.findings
        if name not in self._keys:
            self._given[name] = {} if value is None else value
            return []
        if self._keys[name].kind.read is not dict:
            means_none = name in ("strategy", "gradient_clipping") and str(value).strip().lower() in ("none", "")
            return super()._set_key(name, None if means_none else value)
        if value is None:
            return []
        if not isinstance(value, dict):
            message = f"expected a mapping of keys, got {kind_of(value)}"
            lines = "lines of the form 'NAME: value'" if name == "env" else "its keys"
            return [Finding.error("invalid-value", name, message, f"indent {lines} under '{name}:'")]
        parse = _parse_variables if name == "env" else self._keys[name].default._parse
        self._given[name], findings = parse(value)
        return findings

    def _conflicts(self) -> list[Finding]:
        return self.parallel._conflicts()

    def _values(self) -> dict[str, object]:
        return super()._values() | {"sections": self.sections}


def _parse_variables(values: Mapping[str, object]) -> tuple[dict[str, str], list[Finding]]:
    variables = {}
    findings = []
    for name, value in values.items():
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            name = re.sub(r"(?s)([:=]).+", r"\1...", name)  # NAME=VALUE in place of NAME: VALUE
            problem = "not a variable's name"
            hint = "use letters, digits and underscores"
        elif value is None:
            continue
        elif name in _SET_BY_LAUNCHERS:
            problem = "the launcher sets this variable"
            hint = "use resources, or --main-address and --main-port"
        elif not isinstance(value, str | int | float) or re.search("[\0\ud800-\udfff]", str(value)):
            problem = "expected text or a number"
            hint = 'quote the value; "" is an empty one, and null unsets it'
        else:
            variables[name] = str(value).lower() if isinstance(value, bool) else str(value)
            continue
        findings.append(Finding.error("invalid-value", f"env.{name}", problem, hint))
    return variables, findings
