"""Values that are never printed, and ``${env:NAME}`` references that are read on the rank."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar, cast

from distcore.errors import ConfigError
from distcore.redact import MASK, hide_url_passwords

if TYPE_CHECKING:
    from pydantic_core import CoreSchema

T = TypeVar("T")
REFERENCE = re.compile(r"\$\{env:([A-Za-z_][A-Za-z0-9_]*)\}")


class Secret:
    """The type of an option such as a password. It prints as a mask, or as its ``${env:NAME}`` reference."""

    def __init__(self, value: str) -> None:
        self._value = value

    @property
    def is_reference(self) -> bool:
        """Whether it only names a variable, and so may be written into a job."""
        return REFERENCE.fullmatch(self._value) is not None

    def reveal(self) -> str:
        """The real text. Pass it to the framework, and nowhere else."""
        return expand(self._value)

    def __str__(self) -> str:
        return self._value if self.is_reference else MASK

    def __repr__(self) -> str:
        return f"Secret({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Secret) and other._value == self._value

    def __hash__(self) -> int:
        return hash(self._value)

    @classmethod
    def _read(cls, value: object) -> Secret:
        if not isinstance(value, str | Secret):
            raise ValueError("expected text; put the value in quotes")
        return value if isinstance(value, Secret) else cls(value)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: object, handler: object) -> CoreSchema:
        from pydantic_core import core_schema

        masked = core_schema.to_string_ser_schema(when_used="json-unless-none")
        return core_schema.no_info_plain_validator_function(cls._read, serialization=masked)

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: object, handler: object) -> dict[str, str]:
        return {"type": "string", "format": "password"}


class _MaskedUrl(str):
    """A URL with its password masked. ``expand`` restores it, since backends build ``native`` from ``describe()``."""

    original: str


def expand(value: T) -> T:
    """A copy of ``value`` with each ``${env:NAME}`` replaced, in text, lists, mappings and option models.

    Call it when you build ``native``. It also restores a URL's password that ``describe()`` masked. A Secret stays
    a Secret until you call its ``reveal()``.
    """
    result: Any = value
    if isinstance(value, str):
        result = REFERENCE.sub(_look_up, value.original if isinstance(value, _MaskedUrl) else value)
    elif isinstance(value, Mapping):
        result = {key: expand(item) for key, item in value.items()}
    elif isinstance(value, list | tuple):
        result = type(value)(expand(item) for item in value)
    elif hasattr(value, "model_copy"):
        expanded = {key: expand(old) for key, old in result}
        result = result.model_copy(update={key: expanded[key] for key, old in result if expanded[key] != old})
    return cast(T, result)


def _look_up(reference: re.Match[str]) -> str:
    name = reference[1]
    if name not in os.environ:
        message = f"an option refers to {reference[0]}, but {name} is not set"
        raise ConfigError.of("", message, f"export {name} where the ranks run", code="missing-variable")
    return os.environ[name]


def masked(value: object) -> Any:
    """``value`` as JSON data, with each Secret and each URL's password masked."""
    if isinstance(value, Mapping):
        return {key: masked(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [masked(item) for item in value]
    if isinstance(value, str):
        hidden = _MaskedUrl(hide_url_passwords(value))
        if hidden != value:
            hidden.original = value
            return hidden
    return str(value) if isinstance(value, Secret) else value


def secrets_in(key: str, value: Any) -> Iterator[tuple[str, Secret]]:
    """Each Secret in an options model or a mapping, with its dotted key. A URL with a password counts as one."""
    if isinstance(value, Secret):
        yield key, value
    elif isinstance(value, str) and hide_url_passwords(value) != value:
        yield key, Secret(value)
    elif isinstance(value, Mapping | list | tuple) or hasattr(value, "model_dump"):
        items = enumerate(value) if isinstance(value, list | tuple) else dict(value).items()
        for name, item in items:
            yield from secrets_in(f"{key}.{name}", item)
