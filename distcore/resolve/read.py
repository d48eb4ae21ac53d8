"""Merge files, mappings and flags into one Config, and remember where each key came from."""

from __future__ import annotations

import contextlib
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from distcore.config.job import Config
from distcore.config.mappings import Unquoted, is_null, leaves, merge, nest, plain
from distcore.config.parallel import ParallelConfig
from distcore.errors import ConfigError, PluginError
from distcore.findings import Finding
from distcore.interfaces.plugins import Plugins
from distcore.resolve.foreign import find_format, translate
from distcore.resolve.syntax import NAMING_RULE, parse_file, parse_text, parse_value
from distcore.resolve.syntax.document import Document

JOB_CONFIG = "DISTCORE_CONFIG"
ConfigLike = Config | Mapping[str, Any] | str | os.PathLike[str]
#: YAML's ``key:`` with nothing after it.
_BLANK = Unquoted("", None)


@dataclass
class _Layer:
    """One file, mapping or set of flags."""

    file: str | None
    lines: Mapping[str, int] = field(default_factory=dict)
    #: How the file spells each of our keys, if it is another tool's file or uses an alias.
    origins: dict[str, str] = field(default_factory=dict)
    values: dict[str, object] = field(default_factory=dict)

    def locate(self, finding: Finding) -> Finding:
        key = finding.key
        message = finding.message
        ours = next((part for part in _with_parents(key) if part in self.origins), None)
        if ours is not None:
            key = (self.origins[ours] + key.removeprefix(ours)).lstrip(".")
            if key and key.rpartition(".")[2] not in message:
                message += f" (written as {key})"
        line = next((self.lines[part] for part in _with_parents(key) if part in self.lines), None)
        return replace(finding, message=message, file=finding.file or self.file, line=finding.line or line)

    def depth_of(self, key: str) -> int:
        """How many parts of the dotted key this layer sets."""
        values: object = self.values
        for depth, part in enumerate(key.split(".")):
            if not isinstance(values, dict) or part not in values:
                return depth
            values = values[part]
        return key.count(".") + 1


@dataclass
class Source:
    """A merged config, the problems found while reading it, and the layers that it was merged from."""

    config: Config
    findings: list[Finding]
    layers: list[_Layer]

    def located(self, findings: Iterable[Finding]) -> list[Finding]:
        """Give each finding of a later check the file and line of the last layer that set its key."""
        already_located = set(self.findings)
        return [finding if finding in already_located else self._locate(finding) for finding in findings]

    def _locate(self, finding: Finding) -> Finding:
        owners = [layer for layer in reversed(self.layers) if layer.file or layer.depth_of(finding.key)]
        return max(owners, key=lambda layer: layer.depth_of(finding.key)).locate(finding) if owners else finding


def job_config() -> list[ConfigLike | Document]:
    """The config in DISTCORE_CONFIG: a path, or the JSON itself in a submitted job."""
    value = os.environ.get(JOB_CONFIG, "").strip()
    if not value.startswith("{"):
        if _is_content(value):
            message = "this is neither a file's path nor JSON"
            hint = "JSON starts with {; remove any quotes around it"
            raise ConfigError(replace(Finding.error("unreadable-file", "", message, hint), file=JOB_CONFIG))
        return [value] if value else []
    try:
        return [parse_text(value, "json")]
    except ConfigError as error:
        raise ConfigError(replace(finding, file=JOB_CONFIG) for finding in error.findings) from None


def parse_settings(settings: Iterable[str]) -> dict[str, object]:
    """``--set KEY=VALUE`` flags as dotted keys for ``read``, in the order in which they apply."""
    values: dict[str, object] = {}
    for setting in settings:
        key, equals, text = setting.partition("=")
        key = key.strip()
        if not equals or not all(key.split(".")):
            start = re.sub(r"(?s)[^\w.-].*", "...", key)[:60]  # the rest may be a password
            hint = "write, for example, --set parallel.zero_stage=2"
            raise ConfigError.of("", f"--set needs KEY=VALUE, got {start!r}", hint, code="invalid-flag")
        try:
            value = text if key.startswith("env.") and text != "null" else parse_value(text)
        except ConfigError as error:
            raise ConfigError(replace(finding, key=key, line=None) for finding in error.findings) from None
        values |= merge({key: values.pop(key, None)}, {key: value})
    return values


def read(
    plugins: Plugins, inputs: Sequence[ConfigLike | Document], flags: Mapping[str, object] | None = None
) -> Source:
    """Merge ``inputs`` in order, and ``flags`` over them. Raises ConfigError if an input cannot be read at all."""
    layers = []
    findings = []
    for item in inputs:
        path = os.fspath(item) if isinstance(item, str | os.PathLike) else None
        layer = _Layer("(text)" if path and _is_content(path) else path)
        try:
            findings += _fill_layer(layer, _document(item), plugins)
        except ConfigError as error:
            raise ConfigError([*findings, *map(layer.locate, error.findings)]) from None
        layers.append(layer)
    if flags:
        # In `--set parallel=null --set parallel.zero_stage=2`, the reset must apply before the second flag hides it.
        parents = {parent for key in flags for parent in _with_parents(key)[1:]}
        layers += [_Layer(None, values=nest({key: None})) for key in flags if key in parents and is_null(flags[key])]
        layers.append(_Layer(None))
        findings += _keep_valid_values(layers[-1], flags)
    merged: dict[str, object] = {}
    for layer in layers:
        merged = merge(merged, layer.values, null_removes=True)
    merged |= {name: _conform_section(plugins, name, merged[name]) for name in merged if name not in Config._keys}
    return Source(Config._parse(merged)[0], findings, layers)


def _is_content(path: str) -> bool:
    """Whether a config's own text was given in place of its path. It must not be printed as a file's name."""
    return bool(re.search(r"""\n|["']\s*:|: | = |\{.*[:=]""", path[:4096])) and not os.path.exists(path)


def _document(item: ConfigLike | Document) -> Document:
    if isinstance(item, Document):
        return item
    if isinstance(item, str | os.PathLike):
        return parse_file(os.fspath(item))
    return Document({"parallel": plain(item)} if isinstance(item, ParallelConfig) else plain(item))


def _fill_layer(layer: _Layer, document: Document, plugins: Plugins) -> list[Finding]:
    data = document.data
    layer.lines = document.lines
    if data is None:
        hint = "check that it was saved; write {} if the defaults are what you want"
        return [layer.locate(Finding.warning("empty-file", "", "the file is empty, so it sets nothing", hint))]
    if not isinstance(data, dict):
        message = f"a config is a mapping of keys to values, not {'a list' if isinstance(data, list) else 'one value'}"
        hint = "write lines such as 'backend: NAME'" + (f" ({NAMING_RULE})" if layer.file else "")
        raise ConfigError.of("", message, hint, code="unrecognised-format")
    format_ = find_format(data, plugins, is_file=layer.file is not None)
    severity = Finding.warning if format_ and format_.allows_repeated_keys else Finding.error
    findings = [
        replace(severity("repeated-key", key, "this key is given twice", "keep one"), file=layer.file, line=line)
        for key, line in document.repeats
    ]
    if format_ is None:
        findings += map(layer.locate, _dotted_repeats(data, is_file=layer.file is not None))
        return findings + _keep_valid_values(layer, document.written)
    translation = translate(format_, data)
    findings += map(layer.locate, translation.findings)
    layer.origins = dict(translation.origins)
    return findings + _keep_valid_values(layer, plain(translation.values))


def _dotted_repeats(data: Mapping[str, object], is_file: bool) -> Iterator[Finding]:
    """Keys given both as ``a.b`` and under ``a``. Programs override a mapping that way, so there it is a warning."""
    severity = Finding.error if is_file else Finding.warning
    if any("." in key for key in data):
        counts = Counter(key for key, _ in leaves(data))
        scalars = {key for key, value in leaves(data) if value is not None}
        for key, count in counts.items():
            if count > 1 or any(parent in scalars for parent in _with_parents(key)[1:] if parent in data):
                yield severity("repeated-key", key, "this key is given twice, dotted and nested", "keep one")


def _keep_valid_values(layer: _Layer, written: Mapping[str, object]) -> list[Finding]:
    """Store the layer's valid values with aliases resolved, so that a later layer overrides a key by either name."""
    # A section whose keys are all commented out changes nothing. Only a null that is spelt out resets one.
    written = nest({name: {} if value == _BLANK and _is_section(name) else value for name, value in written.items()})
    variables = written.get("env")
    if isinstance(variables, Mapping):
        variables = {name: _variable(value) for name, value in variables.items()}
        written["env"] = variables
    config, findings = Config._parse(written)
    layer.values = config.to_dict()
    # Nulls must last until the layers are merged, and the plugins' values until their types are known.
    layer.values |= {name: written[name] for name in config.sections}
    layer.values |= {name: None for name, value in written.items() if is_null(value)}
    if isinstance(variables, Mapping):
        layer.values["env"] = {**config.env, **{name: None for name, value in variables.items() if value is None}}
    findings = [layer.locate(finding) for finding in findings]
    aliases = {key.alias: key.name for key in config.parallel._keys.values()} | {"optimizer_shard": "zero_stage"}
    for alias, name in aliases.items():
        if f"parallel.{alias}" in layer.lines and f"parallel.{name}" not in layer.lines:
            layer.origins.setdefault(f"parallel.{name}", f"parallel.{alias}")
    return findings


def _is_section(name: str) -> bool:
    return Config._keys[name].kind.read is dict if name in Config._keys else "." not in name


def _variable(value: object) -> object:
    """The text that was typed. A blank could mean empty or unset, so it becomes a list, which validation refuses."""
    if not isinstance(value, Unquoted):
        return value
    if value == _BLANK:
        return []
    return None if value.value is None else value.text


def _conform_section(plugins: Plugins, name: str, values: object) -> object:
    if not values:
        return values
    with contextlib.suppress(PluginError):  # validate_sections reports it
        owner = plugins.find("strategies", name) or plugins.find("targets", name)
        if owner:
            from distcore.resolve.as_typed import conform

            return conform(values, owner.Options)
    return values


def _with_parents(key: str) -> list[str]:
    """``a.b.c``, ``a.b`` and ``a``."""
    parts = key.split(".", 64)
    return [".".join(parts[:length]) for length in range(len(parts), 0, -1)]
