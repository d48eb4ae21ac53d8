"""Validate the plugins' sections of a config against their own models."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any, get_args

from distcore.config.job import Config
from distcore.config.values import shown
from distcore.errors import PluginError
from distcore.findings import Finding, did_you_mean
from distcore.interfaces.first_party import first_party, install_hint
from distcore.interfaces.hookspecs import Plugins
from distcore.interfaces.strategy import Strategy

_CORE_SECTIONS = ("parallel", "batch", "resources")


def validate_sections(
    plugins: Plugins, config: Config, backend: type[Strategy] | None, target: str | None = None
) -> tuple[dict[str, Any], list[Finding]]:
    """The Options of every section that is in use, and what is wrong with any section."""
    sections: dict[str, Any] = {}
    findings: list[Finding] = []
    needed = [name for name in (backend and backend.name, target) if name]
    given = config.sections
    for name in dict.fromkeys([*needed, *given]):
        values = given.get(name, {})
        try:
            as_backend = plugins.find("strategies", name)
            owner = as_backend or plugins.find("targets", name)
        except PluginError as error:
            findings.append(
                Finding.warning("unused-section", name, f"this section is not checked: {error}", "repair it")
            )
            continue
        if owner is None:
            findings.append(_unowned(plugins, name))
        elif as_backend and backend and name not in (backend.name, *backend.extra_sections):
            if values:
                message = f"this section is ignored, since the backend is {backend.name}"
                findings.append(Finding.warning("unused-section", name, message, f"remove it, or use --backend {name}"))
        else:
            options, problems = _validate(name, owner.Options, values)
            findings += problems
            if not problems:
                sections[name] = options
    return sections, findings


def _unowned(plugins: Plugins, name: str) -> Finding:
    if name in first_party() and not plugins.is_installed(name):
        message = f"this section is not checked, since distcore-{name} is not installed"
        return Finding.warning("unused-section", name, message, install_hint(name))
    homes = [section for section in _CORE_SECTIONS if name in Config._keys[section].default._spellings()]
    owners = [cls.name for cls in (*plugins.classes("strategies"), *plugins.classes("targets"))]
    hint = (
        f"did you mean '{homes[0]}.{name}'?"
        if homes
        else did_you_mean(name, {*Config._keys, *owners, *first_party()} - {name})
    )
    return Finding.error("unknown-key", name, "unknown key", hint)


def _validate(name: str, model: Any, values: Any) -> tuple[Any, list[Finding]]:
    if not isinstance(values, Mapping):
        message = f"expected a mapping of keys, got {shown(values)}"
        return None, [Finding.error("invalid-value", name, message, f"indent its keys under '{name}:'")]
    if model is None:
        return None, [
            Finding.error("unknown-key", f"{name}.{key}", f"{name} has no options", "remove it") for key in values
        ]
    from pydantic import ValidationError

    # A plain BaseModel drops unknown keys, and no setting may be dropped.
    strays = [
        key for key in values if model.model_config.get("extra", "ignore") == "ignore" and key not in _fields(model)
    ]
    findings = [_unknown(name, model, (key,)) for key in strays]
    try:
        return model.model_validate(values), findings
    except ValidationError as error:
        by_key = {finding.key: finding for finding in reversed([*_translate(name, model, values, error)])}
        return None, findings + list(reversed(by_key.values()))


def _translate(name: str, model: Any, values: Any, error: Any) -> Iterator[Finding]:
    for problem in error.errors():
        if problem["type"] == "extra_forbidden":
            yield _unknown(name, model, problem["loc"])
            continue
        path, inner = [name], values
        for part in problem["loc"]:  # a union adds its members' names to the location, and those are not keys
            if (isinstance(inner, Mapping) and part in inner) or (isinstance(inner, list) and isinstance(part, int)):
                path, inner = (
                    [*path, str(part)],
                    inner[part] if isinstance(inner, Mapping) or part < len(inner) else None,
                )
        if problem["type"] == "missing":
            key = ".".join([*path, str(problem["loc"][-1])])
            yield Finding.error("missing-key", key, "this key is required", f"set {key}")
            continue
        message = re.sub(r"^(Value error|Assertion failed), ", "", problem["msg"]).replace(
            "Input should be", "expected"
        )
        if re.match(r"(int|float|bool|literal|greater|less|enum)", problem["type"]):  # never a secret's type
            message += f", got {shown(problem['input'])}"
        hint = "put the value in quotes" if problem["type"] == "string_type" else f"correct {'.'.join(path)}"
        yield Finding.error("invalid-value", ".".join(path), message, hint)


def _unknown(name: str, model: Any, location: tuple[Any, ...]) -> Finding:
    for part in location[:-1]:
        if field := _fields(model).get(part):
            model = next(_models_in(field.annotation), model)
    key = ".".join(map(str, (name, *location)))
    return Finding.error("unknown-key", key, "unknown key", did_you_mean(str(location[-1]), _fields(model)))


def _fields(model: Any) -> dict[str, Any]:
    return {field.alias or name: field for name, field in model.model_fields.items()}


def _models_in(annotation: Any) -> Iterator[Any]:
    if hasattr(annotation, "model_fields"):
        yield annotation
    for argument in get_args(annotation):
        yield from _models_in(argument)
