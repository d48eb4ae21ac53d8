"""Validate a request against botocore's model of the API. botocore itself checks no maximum, pattern or choice."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

import distcore

if TYPE_CHECKING:
    from botocore.model import Shape

_TYPES: dict[str, tuple[tuple[type, ...], str]] = {
    "structure": ((dict,), "a mapping"),
    "map": ((dict,), "a mapping"),
    "list": ((list,), "a list"),
    "string": ((str,), "text"),
    "boolean": ((bool,), "true or false"),
    **dict.fromkeys(("integer", "long"), ((int,), "a whole number")),
    **dict.fromkeys(("float", "double"), ((int, float), "a number")),
}
# The model's patterns are Java's. They use these classes only between brackets.
_JAVA_CLASSES = {r"\p{L}": r"\w", r"\p{N}": r"\d", r"\p{Z}": " ", r"\p{Alnum}": "a-zA-Z0-9"}


def violations(request: dict[str, object]) -> list[distcore.Finding]:
    """Each finding's key is the field's dotted path. No value is quoted, since ``Environment`` may hold a secret."""
    return list(_check(request, _request_shape(), ""))


@functools.cache
def _request_shape() -> Shape:
    import botocore.session

    model = botocore.session.Session().get_service_model("sagemaker")
    return model.operation_model("CreateTrainingJob").input_shape


def _check(value: object, shape: Shape, path: str) -> Iterator[distcore.Finding]:
    problem = _problem(value, shape)
    if problem:
        yield distcore.Finding.error("invalid-value", path, f"SageMaker's {path} {problem[0]}", problem[1])
    elif isinstance(value, list) and shape.type_name == "list":
        for index, item in enumerate(value):
            yield from _check(item, shape.member, f"{path}.{index}")
    elif isinstance(value, dict) and shape.type_name == "map":
        for name, item in value.items():
            yield from _check(name, shape.key, f"{path}.{name}")
            yield from _check(item, shape.value, f"{path}.{name}")
    elif isinstance(value, dict) and shape.type_name == "structure":
        for name in dict.fromkeys([*shape.required_members, *value]):
            key = f"{path}.{name}".lstrip(".")
            if name not in value:
                yield distcore.Finding.error("missing-key", key, f"SageMaker's {path} needs {name}", "set it")
            elif name not in shape.members:
                hint = distcore.did_you_mean(name, shape.members)
                yield distcore.Finding.error("unknown-key", key, f"CreateTrainingJob has no {key}", hint)
            else:
                yield from _check(value[name], shape.members[name], key)


def _problem(value: object, shape: Shape) -> tuple[str, str] | None:
    types, expected = _TYPES.get(shape.type_name, ((type(value),), ""))
    if type(value) not in types:
        return f"must be {expected}", "put the value in quotes" if str in types else "correct it"
    limits = shape.metadata
    size, what = (len(value), "a length") if isinstance(value, str | list | dict) else (value, "a value")
    if "min" in limits and size < limits["min"]:
        return f"must have {what} of at least {limits['min']}, not {size}", "correct it"
    if "max" in limits and size > limits["max"]:
        return f"must have {what} of at most {limits['max']}, not {size}", "correct it"
    if "enum" in limits and value not in limits["enum"]:
        close = distcore.did_you_mean(str(value), limits["enum"])
        return "has no such choice", f"{close[:200]} (for a new one, upgrade botocore)"
    if "pattern" in limits and not _matches(limits["pattern"], str(value)):
        return f"must match {limits['pattern']}", "correct it"
    return None


def _matches(pattern: str, text: str) -> bool:
    for java, python in _JAVA_CLASSES.items():
        pattern = pattern.replace(java, python)
    try:
        return re.fullmatch(pattern, text) is not None
    except re.error:  # Java syntax that Python lacks; the service applies the pattern anyway
        return True
