"""The flags that a submitted job passes on to ``distcore run`` on each node."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import click
from click.core import ParameterSource

from distcore.errors import ConfigError
from distcore.findings import Finding, did_you_mean
from distcore.launch.flags import LAUNCHER_OPTIONS

FlagValue = str | os.PathLike[str] | float | Sequence[str] | None
_OPTIONS = {str(option.name): option for option in LAUNCHER_OPTIONS}


@dataclass(frozen=True)
class LauncherFlags:
    """The flags of ``distcore run`` that a submission has."""

    #: Only the flags that the user gave, so that a target may choose its own defaults for the others.
    given: Mapping[str, FlagValue]

    @classmethod
    def from_context(cls, context: click.Context) -> LauncherFlags:
        names = [name for name in _OPTIONS if context.get_parameter_source(name) is ParameterSource.COMMANDLINE]
        if "no_python" in names and ("module" in names or "preload" in names):
            raise click.UsageError("--no-python cannot go with -m or --preload, which are for Python")
        return cls({name: context.params[name] for name in names})

    @property
    def is_module(self) -> bool:
        return bool(self.given.get("module"))

    @property
    def is_program(self) -> bool:
        return bool(self.given.get("no_python"))

    @property
    def grace(self) -> float | None:
        grace = self.given.get("grace")
        return grace if isinstance(grace, float | int) else None

    def without(self, name: str) -> LauncherFlags:
        return LauncherFlags({other: value for other, value in self.given.items() if other != name})

    def words(self) -> list[str]:
        """Each flag as one word."""
        words = []
        for name, value in self.given.items():
            flag = next(spelling for spelling in _OPTIONS[name].opts if spelling.startswith("--"))
            if isinstance(value, list | tuple):
                words += [f"{flag}={item}" for item in value]
            elif value is not None and value is not False:
                words.append(flag if value is True else f"{flag}={value}")
        return words


def read_keywords(keywords: Mapping[str, FlagValue]) -> LauncherFlags:
    """Check the keywords of ``distcore.submit`` as the command line would."""
    if not keywords:
        return LauncherFlags({})
    for name, value in keywords.items():
        if name not in _OPTIONS:
            hint = did_you_mean(name, [*_OPTIONS, "config", "name", "snapshot", "allow_secrets"])
            raise TypeError(f"submit() has no keyword {name!r}; {hint}")
        if value is True and not _OPTIONS[name].is_flag:
            raise ConfigError(Finding.error("invalid-flag", name, "expected a value, got True", f"correct {name}"))
    parser = click.Command("submit", params=[*LAUNCHER_OPTIONS])
    try:
        return LauncherFlags.from_context(parser.make_context("submit", LauncherFlags(keywords).words()))
    except click.UsageError as error:
        raise ConfigError(Finding.error("invalid-flag", "", error.format_message(), "correct it")) from None
