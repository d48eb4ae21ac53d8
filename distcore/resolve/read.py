"""Files, mappings and flags in; one Config out, with the place that each key came from."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from distcore.config.job import Config, merge, nest, plain
from distcore.config.parallel import ParallelConfig
from distcore.errors import ConfigError, DistcoreError
from distcore.findings import Finding, did_you_mean
from distcore.interfaces.first_party import first_party, install_hint, missing_plugins
from distcore.interfaces.format import Format, Translation
from distcore.interfaces.hookspecs import Plugins
from distcore.resolve.syntax import parse_file, parse_text, parse_value
from distcore.resolve.syntax.document import Document

JOB_CONFIG = "DISTCORE_CONFIG"
ConfigLike = Config | Mapping[str, Any] | str | os.PathLike[str]


@dataclass
class _Layer:
    """One file, mapping or set of flags."""

    file: str | None
    lines: Mapping[str, int] = field(default_factory=dict)
    #: For a foreign file, or an alias, the key as the file spells it.
    origins: dict[str, str] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)

    def locate(self, finding: Finding) -> Finding:
        key, message = finding.key, finding.message
        if (ours := next((part for part in _ancestry(key) if part in self.origins), None)) is not None:
            key = (self.origins[ours] + key.removeprefix(ours)).lstrip(".")
            if key and key.rpartition(".")[2] not in message:
                message += f" (written as {key})"
        line = next((self.lines[part] for part in _ancestry(key) if part in self.lines), None)
        return replace(finding, message=message, file=finding.file or self.file, line=finding.line or line)

    def depth_of(self, key: str) -> int:
        """How many parts of the dotted key this layer gives."""
        values: Any = self.values
        for depth, part in enumerate(key.split(".")):
            if not isinstance(values, dict) or part not in values:
                return depth
            values = values[part]
        return key.count(".") + 1


@dataclass
class Source:
    """A merged config, and what was wrong with its parts."""

    config: Config
    findings: list[Finding]
    layers: list[_Layer]

    def located(self, findings: Iterable[Finding]) -> list[Finding]:
        """Give each later finding the file and line of the layer that set its key last."""
        placed = set(self.findings)
        return [finding if finding in placed else self._locate(finding) for finding in findings]

    def _locate(self, finding: Finding) -> Finding:
        owners = [layer for layer in reversed(self.layers) if layer.file or layer.depth_of(finding.key)]
        return max(owners, key=lambda layer: layer.depth_of(finding.key)).locate(finding) if owners else finding


def job_config() -> list[ConfigLike | Document]:
    """What DISTCORE_CONFIG names: a path, or JSON itself where a cluster's job carries its config along."""
    value = os.environ.get(JOB_CONFIG, "").strip()
    if not value.startswith("{"):
        return [value] if value else []
    try:
        return [parse_text(value)]
    except ConfigError as error:
        raise ConfigError(replace(finding, file=JOB_CONFIG) for finding in error.findings) from None


def parse_settings(settings: Iterable[str]) -> dict[str, Any]:
    """``--set KEY=VALUE`` flags as a nested mapping."""
    values: dict[str, Any] = {}
    for setting in settings:
        key, equals, text = setting.partition("=")
        if not equals or not all(key.strip().split(".")):
            hint = "write, for example, --set parallel.zero_stage=2"
            raise ConfigError(Finding.error("invalid-flag", "", f"--set needs KEY=VALUE, got {key[:60]!r}", hint))
        try:
            value = text if key.startswith("env.") else parse_value(text)
        except ConfigError as error:
            raise ConfigError(replace(finding, key=key, line=None) for finding in error.findings) from None
        values = merge(values, nest({key.strip(): value}))
    return values


def read(plugins: Plugins, inputs: Sequence[ConfigLike | Document], flags: Mapping[str, Any] | None = None) -> Source:
    """Merge ``inputs`` in order, and ``flags`` over them. Raises ConfigError where one cannot be read at all."""
    layers, findings = [], []
    for item in inputs:
        layer = _Layer(os.fspath(item) if isinstance(item, str | os.PathLike) else None)
        try:
            findings += _fill(layer, _document(item), plugins)
        except ConfigError as error:
            raise ConfigError([*findings, *map(layer.locate, error.findings)]) from None
        layers.append(layer)
    if flags:
        layers.append(_Layer(None))
        findings += _normalise(layers[-1], flags)
    merged: dict[str, Any] = {}
    for layer in layers:
        merged = merge(merged, layer.values)
    return Source(Config._parse(merged)[0], findings, layers)


def _document(item: ConfigLike | Document) -> Document:
    if isinstance(item, Document):
        return item
    if isinstance(item, str | os.PathLike):
        return parse_file(os.fspath(item))
    return Document({"parallel": plain(item)} if isinstance(item, ParallelConfig) else plain(item))


def _fill(layer: _Layer, document: Document, plugins: Plugins) -> list[Finding]:
    data, layer.lines = document.data, document.lines
    if not isinstance(data, dict):
        message = f"a config is a mapping of keys to values, not {'a list' if isinstance(data, list) else 'one value'}"
        raise ConfigError(Finding.error("unrecognised-format", "", message, "write lines such as 'backend: NAME'"))
    format_ = _recognise(data, plugins, is_file=layer.file is not None)
    severity = Finding.warning if format_ and format_.allows_repeated_keys else Finding.error
    findings = [
        replace(severity("repeated-key", key, "this key is given twice", "keep one"), file=layer.file, line=line)
        for key, line in document.repeats
    ]
    if format_ is not None:
        translation = _translate(format_, data)
        findings += map(layer.locate, translation.findings)
        data, layer.origins = plain(translation.values), dict(translation.origins)
    return findings + _normalise(layer, data)


def _normalise(layer: _Layer, data: Mapping[str, Any]) -> list[Finding]:
    """Keep the layer's valid values under their main names, so that a later layer's alias overrides them too."""
    data = nest(data)
    config, findings = Config._parse(data)
    findings = [layer.locate(finding) for finding in findings]
    layer.values = config.to_dict()
    aliases = {key.alias: key.name for key in config.parallel._keys.values()} | {"optimizer_shard": "zero_stage"}
    for alias, name in aliases.items():
        if f"parallel.{alias}" in layer.lines and f"parallel.{name}" not in layer.lines:
            layer.origins.setdefault(f"parallel.{name}", f"parallel.{alias}")
    return findings


def _recognise(data: dict[str, Any], plugins: Plugins, is_file: bool) -> Format | None:
    """The foreign format of ``data``; None where it is distcore's own."""
    names = {key.partition(".")[0] for key in data}
    if "backend" in names or not names:
        return None
    claims = [
        format_ for format_ in (cls() for cls in plugins.classes("formats")) if _guarded(format_, "recognises", data)
    ]
    if len(claims) > 1:
        message = f"this reads as each of the formats {', '.join(format_.name for format_ in claims)}"
        raise ConfigError(Finding.error("ambiguous-format", "", message, "keep each tool's keys in a file of its own"))
    if claims:
        return claims[0]  # type: ignore[no-any-return]
    hints = [install_hint(name) for name, keys in missing_plugins(plugins, "file_keys").items() if names & set(keys)]
    if not hints and is_file and not _resembles_ours(names, plugins):
        hints = [f"distcore's own keys are {', '.join(Config._keys)}", *plugins.failures().values()]
    if hints:
        message = f"no installed plugin recognises this config, whose keys include {', '.join(list(data)[:4])[:200]}"
        raise ConfigError(Finding.error("unrecognised-format", "", message, "; ".join(hints)))
    return None


def _resembles_ours(names: set[str], plugins: Plugins) -> bool:
    """Whether these keys are better met with a did-you-mean than with "unrecognised"."""
    ours = {*Config._keys, *first_party()} - {"version"}
    if names & ours or names == {"version"}:
        return True
    ours |= {*Config.parallel._spellings(), *Config.batch._spellings(), *Config.resources._spellings()}
    ours |= {cls.name for cls in (*plugins.classes("strategies"), *plugins.classes("targets"))}
    return len(names) < 10 and all(did_you_mean(name, ours).startswith("did") for name in names - {"version"})


def _guarded(format_: Format, method: str, data: dict[str, Any]) -> Any:
    try:
        return getattr(format_, method)(data)
    except DistcoreError:
        raise
    except Exception as error:
        if method == "recognises":
            return False
        message = f"the format {format_.name!r} failed: {type(error).__name__}: {error}"
        raise ConfigError(Finding.error("plugin-failed", "", message, "report this to the plugin's author")) from error


def _translate(format_: Format, data: dict[str, Any]) -> Translation:
    result = _guarded(format_, "read", data)
    return result if isinstance(result, Translation) else Translation(values=result[0], findings=result[1])


def _ancestry(key: str) -> list[str]:
    parts = key.split(".")
    return [".".join(parts[:length]) for length in range(len(parts), 0, -1)]
