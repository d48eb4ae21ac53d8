"""The base of the core's config sections.

Plugins describe their options with pydantic. The core's twenty keys do without it, because importing it would
double the time that ``distcore run`` needs to start a job.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import FrozenInstanceError, dataclass
from types import MappingProxyType
from typing import Any, ClassVar, Generic, TypeVar, cast

from distcore.config.values import Kind, shown
from distcore.errors import ConfigError
from distcore.findings import Finding, did_you_mean

T = TypeVar("T")
S = TypeVar("S", bound="Section")


@dataclass
class Key(Generic[T]):
    """Declares one key of a section, and is the attribute that reads it."""

    kind: Kind[object]
    default: T
    doc: str
    #: Another name that the key may be given under.
    alias: str | None = None

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, section: Section | None, owner: type) -> T:
        if section is None:
            return self.default
        value = section._given.get(self.name)
        if value is None:
            value = section._default(self)
        return cast(T, MappingProxyType(value) if isinstance(value, dict) else value)


class Section:
    """Frozen settings that remember which of them were given. A null means the default."""

    _prefix: ClassVar[str] = ""
    _keys: ClassVar[dict[str, Key[Any]]] = {}
    _given: dict[str, Any]

    def __init_subclass__(cls) -> None:
        cls._keys = cls._keys | {name: key for name, key in vars(cls).items() if isinstance(key, Key)}

    def __init__(self, /, **values: object) -> None:
        section, findings = self._parse(values)
        findings = findings or section._conflicts()
        if findings:
            raise ConfigError(findings)
        object.__setattr__(self, "_given", section._given)

    @classmethod
    def _parse(cls: type[S], values: Mapping[str, object]) -> tuple[S, list[Finding]]:
        """Return a section of the valid keys, with aliases resolved, and a finding for each invalid key."""
        section = cls.__new__(cls)
        findings = []
        object.__setattr__(section, "_given", {})
        for name, value in values.items():
            findings += section._set_key(str(name), value)
        return section, findings

    def _set_key(self, name: str, value: object) -> list[Finding]:
        dotted = self._prefix + name
        key = next((key for key in self._keys.values() if name in (key.name, key.alias)), None)
        if key is None:
            return [Finding.error("unknown-key", dotted, "unknown key", did_you_mean(name, self._spellings()))]
        try:
            value = None if value is None else key.kind.read(value)
        except ValueError as error:
            return [Finding.error("invalid-value", dotted, str(error), f"set {name} to {key.kind.expected}")]
        earlier = self._given.setdefault(key.name, value)
        if earlier != value:
            message = f"{key.name} and {key.alias} are one setting, given as {shown(earlier)} and {shown(value)}"
            return [Finding.error("conflicting-keys", dotted, message, "remove one of them")]
        return []

    @classmethod
    def _spellings(cls) -> list[str]:
        return [name for key in cls._keys.values() for name in (key.name, key.alias) if name]

    def _default(self, key: Key[Any]) -> object:
        return key.default

    def _conflicts(self) -> list[Finding]:
        """Keys that contradict each other. This is checked only after every file and flag is merged."""
        return []

    def to_dict(self) -> dict[str, Any]:
        """The keys that were given, as plain data. Each section, such as ``parallel``, has this method too."""
        return {name: _plain(value) for name, value in self._given.items()}

    def replace(self: S, /, **changes: object) -> S:
        """A validated copy with some keys changed. Each section has this method too."""
        replaced = self._parse(changes)[0]._given
        return type(self)(**{name: value for name, value in self._given.items() if name not in replaced} | changes)

    def __setattr__(self, name: str, value: object) -> None:
        raise FrozenInstanceError(f"{type(self).__name__} is frozen; use replace({name}=...)")

    def __delattr__(self, name: str) -> None:
        raise FrozenInstanceError(f"{type(self).__name__} is frozen")

    def _values(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in self._keys}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Section) and self._values() == other._values()

    def __hash__(self) -> int:
        return hash(tuple(value for value in self._values().values() if not isinstance(value, Mapping)))

    def __repr__(self) -> str:
        given = (f"{name}={value!r}" for name, value in self._given.items() if name in self._keys and name != "env")
        return f"{type(self).__name__}({', '.join(given)})"


def _plain(value: object) -> object:
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    return value.to_dict() if isinstance(value, Section) else value
