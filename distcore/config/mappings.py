"""Copy, merge and search the nested mappings that a config is made of."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from distcore.config.secret import Secret
from distcore.config.section import Section
from distcore.errors import ConfigError

MAX_DEPTH = 64
MAX_VALUES = 500_000


@dataclass(frozen=True)
class Unquoted:
    """A number, boolean or null with its spelling. Only its key can tell whether ``1.10`` is a number or text."""

    text: str
    value: float | bool | None


def plain(value: object) -> Any:
    """A copy of ``value`` made of dicts, lists and scalars. The size limits stop cycles and YAML alias bombs."""
    budget = MAX_VALUES

    def copy(item: object, depth: int) -> object:
        nonlocal budget
        budget -= 1
        if depth > MAX_DEPTH or budget < 0:
            raise too_complex(f"nests deeper than {MAX_DEPTH} levels" if budget >= 0 else "expands to too many values")
        if type(item) in (str, int, float, bool):
            return item
        if isinstance(item, Unquoted):
            return item.value
        if isinstance(item, Section):
            return item.to_dict()
        if hasattr(item, "model_dump"):
            item = item.model_dump(exclude_unset=True, by_alias=True)
        elif hasattr(item, "tolist"):  # a NumPy number or array
            item = item.tolist()
        if isinstance(item, Mapping):
            return {str(key): copy(inner, depth + 1) for key, inner in item.items()}
        if isinstance(item, Sequence) and not isinstance(item, str | bytes):
            return [copy(inner, depth + 1) for inner in item]
        if isinstance(item, os.PathLike):
            return os.fspath(item)
        if hasattr(item, "isoformat"):  # TOML reads an unquoted 12:00:00 as a time of day
            return item.isoformat()
        return item._value if isinstance(item, Secret) else item

    return copy(value, 0)


def too_complex(problem: str) -> ConfigError:
    hint = f"a config has at most {MAX_DEPTH} levels and {MAX_VALUES:,} values, aliases expanded"
    return ConfigError.of("", f"the config {problem}", hint, code="too-complex")


def is_null(value: object) -> bool:
    return value is None or (isinstance(value, Unquoted) and value.value is None)


def merge(base: Mapping[str, Any], over: Mapping[str, Any], *, null_removes: bool = False) -> dict[str, Any]:
    """Nested mappings are merged; any other value of ``over`` replaces that of ``base``."""
    merged = dict(base)
    for name, value in over.items():
        if isinstance(value, Mapping) and isinstance(merged.get(name), Mapping):
            merged[name] = merge(merged[name], value, null_removes=null_removes)
        elif null_removes and name in merged and is_null(value):
            del merged[name]
        else:
            merged[name] = value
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


def leaves(values: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    """Each value that is not itself a mapping, with its dotted key."""
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def look_up(values: object, dotted: str) -> object:
    for part in dotted.split("."):
        values = values.get(part) if isinstance(values, Mapping) else None
    return values
