"""Give each value the type that its key expects: ``1.10`` is a number for one option, and text for another."""

from __future__ import annotations

import os
import types
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from distcore.config.mappings import Unquoted, is_null
from distcore.config.secret import Secret


def conform(value: object, annotation: object) -> object:
    """``value`` with its spelling kept wherever ``annotation`` wants text, and without the nulls that it would refuse.

    Leaving a null out gives its key the default. Anything else that does not fit is left for validation to report.
    """
    allowed = _alternatives(annotation)
    if isinstance(value, Mapping):
        inner = {name: _type_of_key(allowed, name) for name in value}
        return {
            name: conform(item, inner[name])
            for name, item in value.items()
            if not is_null(item) or {Any, object, type(None)} & set(map(_outer_type, _alternatives(inner[name])))
        }
    if isinstance(value, list):
        return [conform(item, _type_of_item(allowed, index)) for index, item in enumerate(value)]
    if isinstance(value, Unquoted) and not is_null(value):
        is_boolean = isinstance(value.value, bool)
        classes = [alternative for alternative in map(_outer_type, allowed) if isinstance(alternative, type)]
        takes_text = any(issubclass(alternative, str | Secret | os.PathLike) for alternative in classes)
        if takes_text and not {Any, *((bool,) if is_boolean else (int, float))} & set(classes):
            return value.text
    return value


def _alternatives(annotation: object) -> list[Any]:
    """The members of a union, without ``Annotated``. A Literal stands for the types of its values."""
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is Annotated:
        return _alternatives(arguments[0])
    if origin in (Union, types.UnionType):
        return [alternative for argument in arguments for alternative in _alternatives(argument)]
    return [type(argument) for argument in arguments] if origin is Literal else [annotation]


def _outer_type(annotation: object) -> object:
    return get_origin(annotation) or annotation


def _type_of_key(allowed: Iterable[Any], name: str) -> object:
    for alternative in allowed:
        for field_name, field in getattr(alternative, "model_fields", {}).items():
            if name in (field_name, field.alias):
                return field.annotation
        if get_origin(alternative) in (dict, Mapping) and get_args(alternative):
            return get_args(alternative)[1]
    return Any


def _type_of_item(allowed: Iterable[object], index: int) -> object:
    for alternative in allowed:
        arguments = get_args(alternative)
        if arguments and get_origin(alternative) not in (dict, Mapping):
            return arguments[0] if arguments[-1] is Ellipsis else arguments[min(index, len(arguments) - 1)]
    return Any
