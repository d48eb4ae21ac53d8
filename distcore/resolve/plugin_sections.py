"""Validate the plugins' sections of a config against their own models."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, get_args

from distcore.config.job import Config
from distcore.config.values import kind_of, shown
from distcore.errors import ConfigError, PluginError
from distcore.findings import Finding, did_you_mean
from distcore.interfaces.first_party import first_party, install_hint
from distcore.interfaces.lazy import LazyOptions
from distcore.interfaces.plugins import Plugins
from distcore.interfaces.strategy import Strategy

if TYPE_CHECKING:
    from pydantic import BaseModel, ValidationError
    from pydantic.fields import FieldInfo

_CORE_SECTIONS = ("parallel", "batch", "resources")


class Sections(Mapping[str, Any]):
    """Validated Options by section. A backend's default Options are built only when they are first read.

    Importing pydantic would double the time that ``distcore run`` needs to start a job.
    """

    def __init__(self) -> None:
        self.options: dict[str, BaseModel | None] = {}
        self.postponed: dict[str, type[Strategy]] = {}

    def __getitem__(self, name: str) -> Any:
        if name in self.postponed:
            self.options[name], problems = _validate(name, self.postponed[name].Options, {})
            if problems:
                raise ConfigError(problems)
            del self.postponed[name]
        return self.options[name]

    def __contains__(self, name: object) -> bool:
        return name in self.options

    def __iter__(self) -> Iterator[str]:
        return iter(self.options)

    def __len__(self) -> int:
        return len(self.options)

    def __repr__(self) -> str:
        return repr(dict(self))

    def __reduce__(self) -> tuple[object, ...]:
        return dict, (dict(self),)  # a Plan in a checkpoint must not depend on this private class


def validate_sections(
    plugins: Plugins, config: Config, backend: type[Strategy] | None, target: str | None = None
) -> tuple[Sections, list[Finding]]:
    """The Options of every section that is in use, and what is wrong with any section."""
    sections = Sections()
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
            findings.append(_section_without_plugin(plugins, name))
        elif as_backend and backend and name not in (backend.name, *backend.extra_sections):
            if values:
                message = f"this section is ignored, since the backend is {backend.name}"
                findings.append(Finding.warning("unused-section", name, message, f"remove it, or use --backend {name}"))
        elif backend and owner is backend and values == {} and _has_lazy_options(backend):
            sections.options[name] = None
            sections.postponed[name] = backend
        else:
            options, problems = _validate(name, owner.Options, values)
            findings += problems
            if not problems:
                sections.options[name] = options
    return sections, findings


def _has_lazy_options(backend: type[Strategy]) -> bool:
    return isinstance(inspect.getattr_static(backend, "Options"), LazyOptions)


def _section_without_plugin(plugins: Plugins, name: str) -> Finding:
    if name in first_party() and not plugins.is_installed(name):
        message = f"this section is not checked, since distcore-{name} is not installed"
        return Finding.warning("unused-section", name, message, install_hint(name))
    parents = [section for section in _CORE_SECTIONS if name in Config._keys[section].default._spellings()]
    owners = [cls.name for cls in (*plugins.classes("strategies"), *plugins.classes("targets"))]
    hint = (
        f"did you mean '{parents[0]}.{name}'?"
        if parents
        else did_you_mean(name, {*Config._keys, *owners, *first_party()} - {name})
    )
    return Finding.error("unknown-key", name, "unknown key", hint)


def _validate(name: str, model: type[BaseModel] | None, values: object) -> tuple[BaseModel | None, list[Finding]]:
    if not isinstance(values, Mapping):
        message = f"expected a mapping of keys, got {kind_of(values)}"
        return None, [Finding.error("invalid-value", name, message, f"indent its keys under '{name}:'")]
    if model is None:
        return None, [
            Finding.error("unknown-key", f"{name}.{key}", f"{name} has no options", "remove it") for key in values
        ]
    from pydantic import ValidationError

    # A plain BaseModel drops unknown keys, and no setting may be dropped.
    unknown_keys = [
        key for key in values if model.model_config.get("extra", "ignore") == "ignore" and key not in _fields(model)
    ]
    findings = [_unknown_key(name, model, (key,)) for key in unknown_keys]
    try:
        return model.model_validate(values), findings
    except ValidationError as error:
        by_key = {finding.key: finding for finding in reversed([*_findings_from(name, model, values, error)])}
        return None, findings + list(reversed(by_key.values()))


def _findings_from(name: str, model: type[BaseModel], values: Any, error: ValidationError) -> Iterator[Finding]:
    for problem in error.errors():
        if problem["type"] == "extra_forbidden":
            yield _unknown_key(name, model, problem["loc"])
            continue
        path = [name]
        inner = values
        for part in problem["loc"]:  # a union adds its members' names to the location, and those are not keys
            if isinstance(inner, Mapping) and part in inner:
                path = [*path, str(part)]
                inner = inner[part]
            elif isinstance(inner, list) and isinstance(part, int):
                path = [*path, str(part)]
                inner = inner[part] if part < len(inner) else None
        if problem["type"] == "missing":
            key = ".".join([*path, str(problem["loc"][-1])])
            yield Finding.error("missing-key", key, "this key is required", f"set {key}")
            continue
        message = re.sub(r"^(Value error|Assertion failed), ", "", problem["msg"]).replace(
            "Input should be", "expected"
        )
        if re.match(r"(int|float|bool|literal|greater|less|enum)", problem["type"]):  # a Secret fails none of these
            message += f", got {shown(problem['input'])}"
        hint = "put the value in quotes" if problem["type"] == "string_type" else f"correct {'.'.join(path)}"
        yield Finding.error("invalid-value", ".".join(path), message, hint)


def _unknown_key(name: str, model: type[BaseModel], location: tuple[str | int, ...]) -> Finding:
    for part in location[:-1]:
        field = _fields(model).get(str(part))
        if field:
            model = next(_models_in(field.annotation), model)
    key = ".".join(map(str, (name, *location)))
    return Finding.error("unknown-key", key, "unknown key", did_you_mean(str(location[-1]), _fields(model)))


def _fields(model: type[BaseModel]) -> dict[str, FieldInfo]:
    return {field.alias or name: field for name, field in model.model_fields.items()}


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if hasattr(annotation, "model_fields"):
        yield annotation
    for argument in get_args(annotation):
        yield from _models_in(argument)
