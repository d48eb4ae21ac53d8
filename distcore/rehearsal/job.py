"""Rehearse one rank of each kind in a job, each in a process of its own."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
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
from distcore.resolve.read import JOB_CONFIG, job_config

_SECONDS_FOR_A_RANK = 1800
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
    files: Sequence[str]
    flags: Settings = field(default_factory=dict)

    def plan(self, changes: Settings) -> Plan:
        """Raises ConfigError as ``distcore check`` would report it."""
        return examine(self.files or job_config(), merge(nest(self.flags), nest(changes))).require_plan()

    def rehearse(self, changes: Settings) -> Outcome:
        """Raises ConfigError with the findings of the config, or of the first rank that fails."""
        plan = self.plan(changes)
        backend = _backend_for(plan)
        ranks = {0: self._run(backend, plan, 0, None)}
        for rank in ranks[0].plan.layout.groups("pipeline")[0][1:]:
            ranks[rank] = self._run(backend, plan, rank, ranks[max(ranks)])
        warnings = [*plan.warnings, *(finding for rank in ranks.values() for finding in rank.findings)]
        return Outcome(ranks, list(dict.fromkeys(warnings)))

    def _run(self, backend: type[Strategy], plan: Plan, rank: int, previous: Rehearsal | None) -> Rehearsal:
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as output:
            file = Path(folder, "rehearsal")
            file.write_bytes(pickle.dumps(previous))
            process = subprocess.Popen(
                [sys.executable, "-m", "distcore.rehearsal.rank", file, backend.name, *self.command],
                env={**os.environ, **plan.env, **_variables(plan, rank)},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            try:
                ending = f"exited with code {process.wait(_SECONDS_FOR_A_RANK)}"
            except subprocess.TimeoutExpired:
                ending = f"had not finished its first steps after {_SECONDS_FOR_A_RANK} s"
            finally:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)  # its data loader's workers too
                process.wait()
            answer = file.with_suffix(".result")
            result = pickle.loads(answer.read_bytes()) if answer.exists() and not process.returncode else None
            output.seek(max(output.seek(0, os.SEEK_END) - 2000, 0))
            last_output = output.read().decode(errors="replace").strip()
        if result is None:
            raise ConfigError(Finding.error("script-failed", "", f"rank {rank} {ending}:\n{last_output}"))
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
    able = [each for each in backends if any("rehearse" in vars(base) for base in each.__mro__ if base is not Strategy)]
    chosen: list[type[Strategy]] = [each for each in able if plan.backend in (None, each.name)]
    if len(chosen) == 1:
        return chosen[0]
    message = f"the backend {plan.backend} cannot be rehearsed" if plan.backend else "no backend is named"
    hint = (
        f"pass --backend {' or '.join(each.name for each in able)}" if able else "install a backend that can rehearse"
    )
    raise ConfigError(Finding.error("no-rehearsal", "backend", message, hint))
