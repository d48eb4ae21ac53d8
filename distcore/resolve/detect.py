"""Choose among the environments that the variables show."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from distcore.cluster.environment import PRIORITY_VARIABLES, ClusterEnvironment
from distcore.cluster.network import LOOPBACK
from distcore.errors import DetectionError, DistcoreError, PluginError
from distcore.interfaces.first_party import first_party, install_hint, not_found_hint
from distcore.interfaces.hookspecs import Plugins

FORCE = "DISTCORE_ENVIRONMENT"
_FROM_OUTSIDE = ("main_address", "main_port", "job_id", "restart_count", "network_interface")


@dataclass
class Detection:
    environment: ClusterEnvironment
    warnings: list[str]
    #: Why each other environment lost.
    others: dict[str, str]


@dataclass
class _Attempt:
    cls: type[ClusterEnvironment]
    reading: ClusterEnvironment | None = None
    error: DistcoreError | None = None
    warnings: list[str] = field(default_factory=list)


def detect(plugins: Plugins, environ: Mapping[str, str], name: str | None = None) -> Detection:
    """The innermost complete launcher, with what it leaves unknown filled in from those around it."""
    forced = (name or environ.get(FORCE, "")).strip().lower()
    if forced and plugins.find("environments", forced) is None:
        raise DetectionError(f"there is no environment {forced!r}; {not_found_hint(plugins, 'environments', forced)}")
    classes = sorted(plugins.classes("environments"), key=lambda cls: (cls.name != forced, -cls.priority, cls.name))
    attempts = [_attempt(cls, environ, is_forced=cls.name == forced) for cls in classes]
    if forced and not (attempts[0].reading or attempts[0].error):
        reasons = "; ".join(attempts[0].warnings) or "its variables are not set"
        raise DetectionError(f"{'the caller' if name else FORCE} asks for the environment {forced!r}, but {reasons}")
    position = 0 if forced else _winner(attempts)
    winner = attempts[position]
    if winner.reading is None:
        raise winner.error or DetectionError("no environment was found")
    plugins.find("environments", winner.cls.name)  # raises where two plugins claim the name

    # An outer environment's variables are often stale, so what it finds wrong with them does not concern the user.
    notes = [warning for attempt in attempts[: position + 1] for warning in attempt.warnings]
    if not forced and (winner.cls.priority <= PRIORITY_VARIABLES or not winner.reading.creates_processes_externally):
        notes += _unread_signs(plugins, environ, winner.reading)
    outer = [other.reading for other in attempts if other.reading and other.cls.priority < winner.cls.priority]
    if not forced:
        outer = [other.reading for other in attempts[:position] if other.reading] + outer
    others = {other.cls.name: _why_not(other, winner, bool(forced)) for other in attempts if other is not winner}
    return Detection(_fill_in(winner.reading, outer), notes, others)


def _attempt(cls: type[ClusterEnvironment], environ: Mapping[str, str], is_forced: bool) -> _Attempt:
    attempt = _Attempt(cls)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            attempt.reading = (cls.detect_forced if is_forced else cls.detect)(environ)
        except DistcoreError as error:
            attempt.error = error
        except Exception as error:
            problem = f"the environment {cls.name!r} ({cls.__module__}) raised {type(error).__name__}: {error}"
            if is_forced:
                raise PluginError(problem) from error
            attempt.warnings.append(f"{problem}; it is skipped")
    attempt.warnings += [str(warning.message) for warning in caught]
    return attempt


def _winner(attempts: list[_Attempt]) -> int:
    """The first that is present. A place yields to a rank, unless it has read that rank's variable as its own."""
    present = [index for index, attempt in enumerate(attempts) if attempt.reading or attempt.error]
    first = attempts[present[0]].reading
    if first is not None and not first.creates_processes_externally:
        for index in present[1:]:
            other = attempts[index].reading
            is_rank = other is not None and other.creates_processes_externally
            if other and is_rank and other.sources.get("global_rank") not in first.sources.values():
                return index
    return present[0]


def _unread_signs(plugins: Plugins, environ: Mapping[str, str], fallback: ClusterEnvironment) -> list[str]:
    """Guard against training alone, or with the wrong rank, for want of a working plugin."""
    failures = plugins.failures()
    notes = [f"using the environment {fallback.name!r}, while {failure}" for failure in failures.values()]
    for plugin, facts in first_party().items():
        if plugins.is_installed(plugin) and plugin not in failures:
            continue
        for variable in facts.get("world_variables", ()):
            value = environ.get(variable, "").strip()  # a count, or a JSON list of hosts
            if value not in ("", "0", "1") and (not value.startswith("[") or "," in value):
                fix = failures.get(plugin) or install_hint(plugin)
                problem = f"{variable} shows a job of several processes that no plugin can read; {fix}"
                if not fallback.creates_processes_externally:
                    raise DetectionError(f"{problem}; or set {FORCE}=local to train alone")
                notes.append(problem)
    return notes


def _fill_in(reading: ClusterEnvironment, outer: list[ClusterEnvironment]) -> ClusterEnvironment:
    for other in outer:
        for attribute in _FROM_OUTSIDE:
            if not getattr(reading, attribute) and (value := getattr(other, attribute)):
                sources = {**reading.sources, attribute: other.sources.get(attribute, other.name)}
                reading = replace(reading, sources=sources, **{attribute: value})
    if reading.main_address is None and reading.num_nodes == 1:
        reading = replace(reading, main_address=LOOPBACK)
    return reading


def _why_not(attempt: _Attempt, winner: _Attempt, is_forced: bool) -> str:
    if attempt.reading is None:
        return str(attempt.error or "; ".join(attempt.warnings) or "its variables are not set")
    if is_forced:
        return f"{winner.cls.name} was asked for by name"
    return f"{winner.cls.name} is further in" if attempt.cls.priority <= winner.cls.priority else "it is not a rank"
