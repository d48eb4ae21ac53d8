"""Apply a backend's preset, and refuse the settings that the backend does not support."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from distcore.config.job import Config
from distcore.config.mappings import leaves, look_up, merge, nest
from distcore.findings import Finding, did_you_mean
from distcore.interfaces.strategy import Strategy

#: The top-level keys that a backend must list in ``supports``.
BACKEND_SETTINGS = ("precision", "gradient_clipping", "collective_timeout")


def apply_preset(backend: type[Strategy], config: Config, name: str) -> tuple[Config, list[Finding]]:
    """``config`` with the keys that the preset implies, and what is wrong with the two together."""
    if name in backend.unsupported_presets:
        message = f"the strategy {name!r} is unsupported by the backend {backend.name}"
        return config, [Finding.error("unsupported-preset", "strategy", message, backend.unsupported_presets[name])]
    if name not in backend.presets:
        message = f"the backend {backend.name} has no preset {name!r}"
        return config, [Finding.error("unknown-preset", "strategy", message, did_you_mean(name, backend.presets))]
    implied, mistakes = Config._parse(nest(backend.presets[name] if isinstance(backend.presets, Mapping) else {}))
    findings = [
        replace(mistake, message=f"in the preset {name!r} of the backend {backend.name}: {mistake.message}")
        for mistake in mistakes
    ]
    given = config.to_dict()
    for key, value in leaves(implied.to_dict()):
        explicit = look_up(given, key)
        if explicit not in (None, "auto", value):
            message = f"{key} is {explicit}, but the preset {name!r} means {value}"
            findings.append(Finding.error("preset-conflict", key, message, f"remove {key}, or choose another preset"))
    return Config._parse(merge(given, implied.to_dict()))[0], findings


def unsupported_settings(backend: type[Strategy], config: Config, given: Config) -> Iterator[Finding]:
    """Refuse each key that differs from its default, unless the backend applies it.

    ``config`` has the preset's keys, and ``given`` is what the user wrote.
    """
    for section in (config, config.parallel, config.batch):
        for name, key in section._keys.items():
            is_setting = name in BACKEND_SETTINGS if section is config else name != "data_parallel"
            neutral = (section._default(key), 1) if name in ("accumulation", "shard_size") else (section._default(key),)
            value = getattr(section, name)
            if is_setting and value not in neutral:
                dotted = section._prefix + name
                is_implied = look_up(given.to_dict(), dotted) is None
                yield from refuse_unless_supported(backend, dotted, value, config.strategy if is_implied else None)


def refuse_unless_supported(
    backend: type[Strategy], key: str, value: object, preset: str | None = None
) -> Iterator[Finding]:
    if key not in backend.supports and key.partition(".")[0] not in backend.supports:
        message = f"the backend {backend.name} does not support {key} (set to {value}"
        message += f" by the preset {preset!r})" if preset else ")"
        hint = f"remove {key}, or use another backend"
        if preset:
            hint = f"choose another preset, or have the plugin's author add {key} to its supports"
        yield Finding.error("unsupported-setting", key, message, hint)
