"""Notice a launch of several ranks that no environment has read, in which each rank would otherwise train alone.

The variables that reveal such a launch are listed in first_party.json for our plugins, and in rank_signs.json for
other launchers.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping, Sequence

from distcore.config.values import shown
from distcore.interfaces.first_party import first_party, install_hint
from distcore.interfaces.plugins import Plugins


def for_missing_plugins(plugins: Plugins, environ: Mapping[str, str]) -> Iterator[str]:
    """A message for each sign of a launcher whose plugin is not installed, or is broken."""
    failures = plugins.failures()
    for plugin, signs in first_party().items():
        if plugin in failures or not plugins.is_installed(plugin):
            for variable in _signs_of_several_ranks(signs, environ):
                fix = failures.get(plugin) or install_hint(plugin)
                yield f"{variable} shows a job of several processes that no plugin can read; {fix}"


def for_other_launchers(environ: Mapping[str, str]) -> Iterator[str]:
    """A message for each sign of a launcher that has no plugin, or that has set too few of its variables."""
    with open(os.path.join(os.path.dirname(__file__), "rank_signs.json"), encoding="utf-8") as file:
        signs = json.load(file)
    for variable in _signs_of_several_ranks(signs, environ):
        yield (
            f"{variable}={shown(environ[variable])} shows a job of several processes that distcore cannot read; "
            "set RANK, WORLD_SIZE, LOCAL_RANK, MASTER_ADDR and MASTER_PORT for each process"
        )


def _signs_of_several_ranks(signs: Mapping[str, Sequence[str]], environ: Mapping[str, str]) -> Iterator[str]:
    for variable in signs.get("world_variables", ()):
        value = environ.get(variable, "").strip()  # a count, or a JSON list of hosts
        if value not in ("", "0", "1") and (not value.startswith("[") or "," in value):
            yield variable
    yield from (name for name in signs.get("rank_variables", ()) if environ.get(name, "").strip() not in ("", "0"))
