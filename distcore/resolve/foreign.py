"""Recognise another tool's config file, and have its plugin translate it."""

from __future__ import annotations

from collections.abc import Mapping

from distcore.config.job import Config
from distcore.errors import ConfigError, DistcoreError
from distcore.findings import did_you_mean
from distcore.interfaces.first_party import first_party, install_hint, missing_plugins
from distcore.interfaces.format import Format, Translation
from distcore.interfaces.plugins import Plugins
from distcore.redact import hide_passwords


def find_format(data: Mapping[str, object], plugins: Plugins, is_file: bool) -> Format | None:
    """The format that recognises ``data``, or None if it is distcore's own."""
    names = {key.partition(".")[0] for key in data}
    if "backend" in names or not names:
        return None
    formats: list[Format] = [cls() for cls in plugins.classes("formats")]
    matches = [format_ for format_ in formats if _recognises(format_, data)]
    if len(matches) > 1:
        message = f"this config matches several formats: {', '.join(format_.name for format_ in matches)}"
        raise ConfigError.of("", message, "keep each tool's keys in a file of its own", code="ambiguous-format")
    if matches:
        return matches[0]
    hints = [install_hint(name) for name, keys in missing_plugins(plugins, "file_keys").items() if names & set(keys)]
    if not hints and is_file and not _resembles_ours(names, plugins):
        hints = [f"distcore's own keys are {', '.join(Config._keys)}", *plugins.failures().values()]
    if hints:
        examples = ", ".join(map(hide_passwords, list(data)[:4]))[:200]
        message = f"no installed plugin recognises this config, whose keys include {examples}"
        raise ConfigError.of("", message, "; ".join(hints), code="unrecognised-format")
    return None


def translate(format_: Format, data: Mapping[str, object]) -> Translation:
    """Have a plugin turn another tool's file into distcore's keys."""
    try:
        result = format_.read(data)
    except DistcoreError:
        raise
    except Exception as error:
        message = f"the format {format_.name!r} failed: {type(error).__name__}: {error}"
        raise ConfigError.of("", message, "report this to the plugin's author", code="plugin-failed") from error
    return result if isinstance(result, Translation) else Translation(values=result[0], findings=result[1])


def _recognises(format_: Format, data: Mapping[str, object]) -> bool:
    try:
        return format_.recognises(data)
    except DistcoreError:
        raise
    except Exception:  # one broken format must not make every other file unreadable
        return False


def _resembles_ours(names: set[str], plugins: Plugins) -> bool:
    """Whether the names look like distcore's keys, perhaps misspelt. "Did you mean" is then the better error."""
    ours = {*Config._keys, *first_party()} - {"version"}
    if names & ours or names == {"version"}:
        return True
    ours |= {*Config.parallel._spellings(), *Config.batch._spellings(), *Config.resources._spellings()}
    ours |= {cls.name for cls in (*plugins.classes("strategies"), *plugins.classes("targets"))}
    return len(names) < 10 and all(did_you_mean(name, ours).startswith("did") for name in names - {"version"})
