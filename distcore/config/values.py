"""Readers for single values as people write them. Each raises ValueError with what it expected."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

from distcore.findings import did_you_mean
from distcore.redact import hide_passwords

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
_LARGEST = 2**63 - 1
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def shown(value: object) -> str:
    """A value for an error message. Containers are only named, since they may hold secrets."""
    if isinstance(value, Mapping):
        return "a mapping"
    if isinstance(value, list | tuple):
        return "a list"
    if isinstance(value, bool) or value is None:
        return {True: "true", False: "false", None: "null"}[value]
    if isinstance(value, int) and abs(value) > _LARGEST:
        return "a huge number"
    text = repr(hide_passwords(value) if isinstance(value, str) else value)
    return text if len(text) <= 60 else f"{text[:60]}..."


def kind_of(value: object) -> str:
    """Like ``shown``, but never quotes text. Text in place of a section is a typo, and may hold a secret."""
    return "text" if isinstance(value, str) else shown(value)


def as_boolean(value: object) -> bool:
    """Read a boolean, or ``true``, ``yes``, ``on``, ``false``, ``no`` or ``off`` in any case."""
    if isinstance(value, bool | str):
        word = str(value).strip().lower()
        if word in _BOOLEANS:
            return _BOOLEANS[word]
    raise ValueError(f"expected true or false, got {shown(value)}")


def as_number(value: object) -> float:
    """Read a finite number, or text that spells one. A boolean is not a number."""
    try:
        number = float(value)  # type: ignore[arg-type]
        if math.isfinite(number) and not isinstance(value, bool):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(f"expected a number, got {shown(value)}")


def as_integer(value: object) -> int:
    """Read a whole number: ``4``, ``"4"`` or ``4.0``, but not ``true`` or ``1.5``."""
    number = value
    if (isinstance(value, str) and re.fullmatch(r"\s*[-+]?[0-9]{1,19}\s*", value)) or (
        isinstance(value, float) and value.is_integer()
    ):
        number = int(value)
    elif hasattr(value, "__index__") and not isinstance(value, bool):
        number = value.__index__()
    if type(number) is int and abs(number) <= _LARGEST:
        return number
    raise ValueError(f"expected a whole number, got {shown(value)}")


@dataclass(frozen=True)
class Kind(Generic[T_co]):
    """The type of a config key: how to read it, how to say it in a hint, and its JSON Schema."""

    read: Callable[[Any], T_co]
    expected: str
    schema: Mapping[str, object]


def integer(minimum: int, maximum: int | None = None) -> Kind[int]:
    expected = "a positive integer" if maximum is None else f"an integer from {minimum} to {maximum}"

    def read(value: object) -> int:
        number = as_integer(value)
        if not minimum <= number <= (maximum or _LARGEST):
            raise ValueError(f"expected {expected}, got {shown(value)}")
        return number

    return Kind(read, expected, {"type": "integer", "minimum": minimum} | ({"maximum": maximum} if maximum else {}))


def or_auto(kind: Kind[int], auto: T) -> Kind[int | T]:
    def read(value: object) -> int | T:
        return auto if isinstance(value, str) and value.strip().lower() == "auto" else kind.read(value)

    return Kind(read, f"{kind.expected}, or auto", {"anyOf": [kind.schema, {"const": "auto"}]})


def choice(spellings: Mapping[str, str]) -> Kind[str]:
    """One of the keys of ``spellings``, whose values list other ways to write it."""
    meanings = {word: name for name, others in spellings.items() for word in (name, *others.split())}

    def read(value: object) -> str:
        word = (value if isinstance(value, str) else shown(value)).strip().lower()
        if word not in meanings:
            raise ValueError(f"{shown(value)} is not known; {did_you_mean(word, spellings)}")
        return meanings[word]

    return Kind(read, f"one of {', '.join(spellings)}", {"enum": list(meanings)})


def _read_name(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"expected a name, got {shown(value)}")
    return value.strip().lower()


def _read_positive(value: object) -> float:
    number = as_number(value)
    if number <= 0:
        raise ValueError(f"expected a positive number, got {shown(value)}")
    return number


AUTO: Literal["auto"] = "auto"
POSITIVE = integer(1)
POSITIVE_OR_AUTO: Kind[int | Literal["auto"]] = or_auto(POSITIVE, AUTO)
POSITIVE_OR_UNSET = or_auto(POSITIVE, None)
BOOLEAN = Kind(as_boolean, "true or false", {"type": "boolean"})
NAME = Kind(_read_name, "a name", {"type": "string"})
SECONDS = Kind(_read_positive, "a positive number of seconds", {"type": "number", "exclusiveMinimum": 0})
NORM = Kind(_read_positive, "a positive number, or null for no clipping", {"type": "number", "exclusiveMinimum": 0})
