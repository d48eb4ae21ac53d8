"""Rehearse one rank of each kind in a job, each in a process of its own."""

from __future__ import annotations

import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from distcore.api import examine
from distcore.config.mappings import merge, nest
from distcore.errors import ConfigError
from distcore.findings import Finding
from distcore.interfaces.registry import get_registry
from distcore.interfaces.rehearsal import Rehearsal
from distcore.interfaces.strategy import Strategy
from distcore.plan.resolved import Plan
from distcore.rehearsal import files
from distcore.rehearsal.processes import ended_badly, session, wait_for
from distcore.resolve.read import JOB_CONFIG, job_config

#: Dotted config keys and their values.
Settings = Mapping[str, object]


@dataclass(frozen=True)
class Outcome:
    """A job's rehearsal, by rank."""

    ranks: Mapping[int, Rehearsal]
    warnings: Sequence[Finding]

    @property
    def fullest(self) -> Rehearsal:
        return max(self.ranks.values(), key=lambda rank: rank.peak_bytes)

    @property
    def needed_bytes(self) -> int:
        return round(self.fullest.peak_bytes * self.fullest.headroom)


@dataclass(frozen=True)
class Job:
    """A script with its arguments, and the config that it would be launched with."""

    command: Sequence[str]
    config_files: Sequence[str]
    flags: Settings = field(default_factory=dict)

    def plan(self, changes: Settings) -> Plan:
        """Raises ConfigError as ``distcore check`` would report it."""
        return examine(self.config_files or job_config(), merge(nest(self.flags), nest(changes))).require_plan()

    def rehearse(self, changes: Settings) -> Outcome:
        """Raises ConfigError with the findings of the config, or of the first rank that fails."""
        plan = self.plan(changes)
        backend = _backend_for(plan)
        ranks = {0: self._run(backend, plan, 0, None)}
        for rank in ranks[0].plan.layout.groups("pipeline")[0][1:]:
            ranks[rank] = self._run(backend, plan, rank, ranks[max(ranks)])
        warnings = [*plan.warnings, *files.gaps(), *(finding for rank in ranks.values() for finding in rank.findings)]
        return Outcome(ranks, list(dict.fromkeys(warnings)))

    def _run(self, backend: type[Strategy], plan: Plan, rank: int, previous: Rehearsal | None) -> Rehearsal:
        with files.scratch_folder() as scratch:
            folder = Path(scratch)
            (folder / "previous").write_bytes(pickle.dumps(previous))
            arguments = [scratch, backend.name, *self.command]
            variables = {**plan.env, **_variables(plan, rank)}
            with (
                open(folder / "log", "wb") as log,
                session(f"{__package__}.rank", arguments, variables, log) as process,
            ):
                code = wait_for(process)
            if code != 0 or not (folder / "result").exists():
                raise ConfigError(ended_badly(f"rank {rank}", code, folder / "log"))
            result = pickle.loads((folder / "result").read_bytes())
        if not isinstance(result, Rehearsal):
            raise ConfigError(result)
        return result


def _variables(plan: Plan, rank: int) -> dict[str, str]:
    """Return the variables that a launcher would set for this rank. Nothing connects to the address."""
    procs = plan.resources.procs_per_node or plan.world_size
    numbers = {"RANK": rank, "LOCAL_RANK": rank % procs, "GROUP_RANK": rank // procs, "MASTER_PORT": 29500}
    numbers |= {"WORLD_SIZE": plan.world_size, "LOCAL_WORLD_SIZE": procs, "GROUP_WORLD_SIZE": plan.world_size // procs}
    texts = {"MASTER_ADDR": "127.0.0.1", "DISTCORE_ENVIRONMENT": "variables", JOB_CONFIG: plan.config.to_json()}
    return texts | {name: str(number) for name, number in numbers.items()}


def _backend_for(plan: Plan) -> type[Strategy]:
    """Return the config's backend. If only the script names it, assume the one backend that can rehearse."""
    backends = get_registry().classes("strategies")
    able = [backend for backend in backends if _can_rehearse(backend)]
    chosen: list[type[Strategy]] = [backend for backend in able if plan.backend in (None, backend.name)]
    if len(chosen) == 1:
        return chosen[0]
    message = f"the backend {plan.backend} cannot be rehearsed" if plan.backend else "no backend is named"
    names = " or ".join(backend.name for backend in able)
    hint = f"pass --backend {names}" if able else "install a backend that can rehearse"
    raise ConfigError(Finding.error("no-rehearsal", "backend", message, hint))


def _can_rehearse(backend: type[Strategy]) -> bool:
    return any("rehearse" in vars(base) for base in backend.__mro__ if base is not Strategy)
