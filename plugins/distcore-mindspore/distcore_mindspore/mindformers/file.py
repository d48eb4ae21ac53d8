"""Reads a MindFormers file's keys by type, and collects the translated values and the findings."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import distcore

T = TypeVar("T")
MODEL = "model.model_config"
_PRECISIONS = {"bfloat16": "bf16", "bf16": "bf16", "float16": "fp16", "fp16": "fp16", "float32": "fp32", "fp32": "fp32"}
_ACCELERATORS = {"ascend": "npu", "gpu": "gpu", "cpu": "cpu"}


def positive(value: object) -> int:
    number = distcore.as_integer(value)
    if number < 1:
        raise ValueError(f"expected a positive integer, got {number}")
    return number


def one_of(meanings: Mapping[str, T]) -> Callable[[object], T]:
    """A function that looks a value up in ``meanings``, ignoring case."""
    by_lowercase = {name.lower(): meaning for name, meaning in meanings.items()}

    def read(value: object) -> T:
        word = str(value).strip().lower() if isinstance(value, str | int) else "this"
        if word not in by_lowercase:
            raise ValueError(f"expected one of {', '.join(meanings)}, not {word[:60]}")
        return by_lowercase[word]

    return read


class File:
    def __init__(self, data: Mapping[str, Any]) -> None:
        self._data = data
        self._values: dict[str, Any] = {"backend": "mindspore"}
        self._origins: dict[str, str] = {}
        self._findings: list[distcore.Finding] = []
        self._unreadable: set[str] = set()

    def raw(self, key: str) -> Any:
        value: Any = self._data
        for part in key.split("."):
            value = value.get(part) if isinstance(value, Mapping) else None
        return value

    def get(self, key: str, read: Callable[[Any], T], default: T) -> T:
        """The value, or ``default`` where it is absent. One that cannot be read is an error, reported once."""
        value = self.raw(key)
        if value is None:
            return default
        try:
            return read(value)
        except ValueError as error:
            if key not in self._unreadable:
                self._unreadable.add(key)
                self.error("invalid-value", key, str(error), f"correct {key}")
            return default

    def count(self, key: str) -> int:
        return self.get(key, positive, 1)

    def flag(self, key: str, default: bool = False) -> bool:
        return self.get(key, distcore.as_boolean, default)

    def is_readable(self, *keys: str) -> bool:
        """Whether these values are valid. A check on an invalid one would only add a second, misleading error."""
        return not self._unreadable.intersection(keys)

    def section(self, key: str, known: Collection[str] | None = None) -> Mapping[str, Any]:
        """The mapping at ``key``. Given ``known``, any other key in it is an error, as it is to MindFormers."""
        value = self.raw(key)
        if value is not None and not isinstance(value, Mapping):
            self.error("invalid-value", key, "expected a mapping of keys", f"indent its keys under '{key}:'")
        if not isinstance(value, Mapping):
            return {}
        for name in value:
            if known is not None and name not in known:
                self.error("unknown-key", f"{key}.{name}", "unknown key", distcore.did_you_mean(name, known))
        return value

    def set(self, key: str, value: Any, origin: str) -> None:
        """Give distcore's ``key`` a value that came from the file's key ``origin``."""
        if value is not None:
            self._values[key] = value
            self._origins[key] = origin

    def error(self, code: str, key: str, message: str, hint: str) -> None:
        self._findings.append(distcore.Finding.error(code, key, message, hint))

    def warn(self, code: str, key: str, message: str, hint: str) -> None:
        self._findings.append(distcore.Finding.warning(code, key, message, hint))

    def warn_if_overridden(self, key: str, given: object, used: object, reason: str) -> None:
        """Warn where MindFormers would replace the file's value with another."""
        if self.raw(key) is not None and given != used:
            name = key.rpartition(".")[2]
            was = str(given).lower()
            now = str(used).lower()
            message = f"{name} is {was}, but MindFormers uses {now}: {reason}"
            self.warn("overridden-value", key, message, f"set {name} to {now}, or remove it")

    def warn_not_applied(self, keys: list[str]) -> None:
        """List the distribution settings that the plan does not have."""
        if keys:
            message = f"MindFormers applies these itself, and the plan leaves them out: {', '.join(keys)}"
            self.warn("unapplied-setting", keys[0], message, "with a model of your own, apply them in the model")

    def set_device_and_precision(self, dtype_key: str) -> None:
        self.section("context")
        target = "context.device_target"
        self.set("resources.accelerator", self.get(target, one_of(_ACCELERATORS), None), target)
        self.set("precision", self.get(dtype_key, one_of(_PRECISIONS), None), dtype_key)

    def translation(self) -> distcore.Translation:
        return distcore.Translation(values=self._values, findings=self._findings, origins=self._origins)
