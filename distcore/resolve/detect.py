"""Work out which launcher or cluster started this process, from its environment variables."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from distcore.cluster.builtin import RankVariables
from distcore.cluster.environment import PRIORITY_LAUNCHER, PRIORITY_VARIABLES, ClusterEnvironment
from distcore.cluster.network import LOOPBACK
from distcore.errors import DetectionError, DistcoreError, PluginError
from distcore.interfaces.first_party import not_found_hint
from distcore.interfaces.plugins import Plugins
from distcore.resolve import unread_ranks

FORCE = "DISTCORE_ENVIRONMENT"
#: What an outer environment may supply where the chosen one does not know it. It never supplies a rank.
_INHERITED = ("main_address", "main_port", "job_id", "restart_count", "network_interface")


@dataclass
class Detection:
    """The environment that this process runs in, and what the user should know about that choice."""

    environment: ClusterEnvironment
    warnings: list[str]
    #: For each other environment, why it was not chosen.
    others: dict[str, str]


@dataclass
class _Attempt:
    """What one environment's ``detect`` returned or raised."""

    cls: type[ClusterEnvironment]
    found: ClusterEnvironment | None = None
    error: DistcoreError | None = None
    warnings: list[str] = field(default_factory=list)


def detect(plugins: Plugins, environ: Mapping[str, str], name: str | None = None) -> Detection:
    """Find the innermost launcher whose variables are complete, and fill in its unknown values from outer ones."""
    forced = (name or environ.get(FORCE, "")).strip().lower()
    if forced and plugins.find("environments", forced) is None:
        raise DetectionError(f"there is no environment {forced!r}; {not_found_hint(plugins, 'environments', forced)}")
    classes = sorted(plugins.classes("environments"), key=lambda cls: (cls.name != forced, -cls.priority, cls.name))
    attempts = [_attempt(cls, environ, is_forced=cls.name == forced) for cls in classes]
    if forced and not (attempts[0].found or attempts[0].error):
        reasons = "; ".join(attempts[0].warnings) or "its variables are not set"
        raise DetectionError(f"{'the caller' if name else FORCE} asks for the environment {forced!r}, but {reasons}")
    position = 0 if forced else _choose(attempts)
    chosen = attempts[position]
    if chosen.found is None:
        raise chosen.error or DetectionError("no environment was found")
    plugins.find("environments", chosen.cls.name)  # raises if two plugins claim the name

    # An outer environment's variables are often stale, so its warnings do not concern the user.
    messages = [warning for attempt in attempts[: position + 1] for warning in attempt.warnings]
    outer = [other.found for other in attempts if other.found and other.cls.priority < chosen.cls.priority]
    if not forced:
        messages += _check_for_unread_ranks(plugins, environ, chosen.found)
        messages += _contradictions(chosen.found, attempts)
        outer = [other.found for other in attempts[:position] if other.found] + outer
    others = {other.cls.name: _why_not(other, chosen, bool(forced)) for other in attempts if other is not chosen}
    return Detection(_inherit(chosen.found, outer), messages, others)


def _attempt(cls: type[ClusterEnvironment], environ: Mapping[str, str], is_forced: bool) -> _Attempt:
    attempt = _Attempt(cls)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            attempt.found = (cls.detect_forced if is_forced else cls.detect)(environ)
        except DistcoreError as error:
            attempt.error = error
        except Exception as error:
            problem = f"the environment {cls.name!r} ({cls.__module__}) raised {type(error).__name__}: {error}"
            if is_forced:
                raise PluginError(problem) from error
            attempt.warnings.append(f"{problem}; it is skipped")
    attempt.warnings += [str(warning.message) for warning in caught]
    return attempt


def _choose(attempts: list[_Attempt]) -> int:
    """The index of the first environment that is present, unless this process is a rank that was started inside it."""
    present = [index for index, attempt in enumerate(attempts) if attempt.found or attempt.error]
    first = attempts[present[0]].found
    for index in present[1:]:
        other = attempts[index].found
        if first and other and _is_rank_inside(other, first):
            return index
    return present[0]


def _is_rank_inside(inner: ClusterEnvironment, outer: ClusterEnvironment) -> bool:
    """Prefer a launched rank to a shell or pod, and a worker to the task that started it.

    Neither applies if both environments read the same variable.
    """
    if not inner.creates_processes_externally or inner.sources.get("global_rank") in outer.sources.values():
        return False
    if not outer.creates_processes_externally:
        return True
    # A batch script may export RANK and WORLD_SIZE once for all of its tasks, but has no LOCAL_RANK to export.
    is_started_by_task = outer.world_size == 1 or "local_rank" in inner.sources
    return _is_under_task(inner, outer) and inner.world_size > outer.world_size and is_started_by_task


def _is_under_task(inner: ClusterEnvironment, outer: ClusterEnvironment) -> bool:
    """Whether a scheduler's or MPI's task also has RANK and WORLD_SIZE."""
    is_task = outer.creates_processes_externally and PRIORITY_VARIABLES < outer.priority < PRIORITY_LAUNCHER
    return is_task and isinstance(inner, RankVariables) and "RANK" not in outer.sources.values()


def _contradictions(chosen: ClusterEnvironment, attempts: list[_Attempt]) -> list[str]:
    return [
        f"RANK={other.global_rank} and WORLD_SIZE={other.world_size} are ignored, since {chosen.name} makes this "
        f"process rank {chosen.global_rank} of {chosen.world_size}; unset them, or set {FORCE}=variables to use them"
        for other in (attempt.found for attempt in attempts)
        if other and _is_under_task(other, chosen) and other.world_size != chosen.world_size
    ]


def _check_for_unread_ranks(plugins: Plugins, environ: Mapping[str, str], chosen: ClusterEnvironment) -> list[str]:
    """Raise if this process would train alone by mistake. Return warnings if its rank may merely be wrong."""
    is_rank = chosen.creates_processes_externally
    is_alone = not is_rank or (chosen.world_size == 1 and PRIORITY_VARIABLES < chosen.priority < PRIORITY_LAUNCHER)
    if not is_alone and chosen.priority > PRIORITY_VARIABLES:
        return []
    problems = list(unread_ranks.for_missing_plugins(plugins, environ))
    if is_alone:
        problem = next(iter(problems or unread_ranks.for_other_launchers(environ)), None)
        if problem:
            raise DetectionError(f"{problem}; or set {FORCE}=local to train alone")
    failures = [f"using the environment {chosen.name!r}, while {failure}" for failure in plugins.failures().values()]
    return failures + problems


def _inherit(environment: ClusterEnvironment, outer: list[ClusterEnvironment]) -> ClusterEnvironment:
    for other in outer:
        for attribute in _INHERITED:
            value = getattr(other, attribute)
            if value and not getattr(environment, attribute):
                sources = {**environment.sources, attribute: other.sources.get(attribute, other.name)}
                environment = replace(environment, sources=sources, **{attribute: value})
    if environment.main_address is None and environment.num_nodes == 1:
        environment = replace(environment, main_address=LOOPBACK)
    return environment


def _why_not(attempt: _Attempt, chosen: _Attempt, is_forced: bool) -> str:
    if attempt.found is None:
        return str(attempt.error or "; ".join(attempt.warnings) or "its variables are not set")
    if is_forced:
        return f"{chosen.cls.name} was asked for by name"
    if attempt.cls.priority > chosen.cls.priority and not attempt.found.creates_processes_externally:
        return "it is not a rank"
    return f"{chosen.cls.name} is the inner launcher"
