"""One rehearsed rank, as a program: ``python -m distcore.rehearsal.rank FOLDER BACKEND SCRIPT [ARG...]``.

FOLDER/previous holds the pickled Rehearsal of the previous stage, or None. This rank's Rehearsal, or its findings, are
written to FOLDER/result.
"""

from __future__ import annotations

import gc
import os
import pickle
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from distcore.cluster.environment import ClusterEnvironment
from distcore.errors import ConfigError
from distcore.findings import Finding
from distcore.interfaces.registry import get_registry
from distcore.interfaces.rehearsal import Rehearsal
from distcore.interfaces.strategy import Strategy
from distcore.plan.resolved import Plan
from distcore.rehearsal import files
from distcore.rehearsal.own_loops import refuse_own_loops
from distcore.rehearsal.script import Script
from distcore.training.engine import Engine
from distcore.training.observer import EngineObserver, observers

#: The first step makes the optimizer's state, which the second holds beside its activations.
_STEPS = 2
#: How long to wait for a second Engine that trains less often than the first, as a GAN's generator may.
_MOST_STEPS = 12


class _Finished(BaseException):
    """Ends the script, past any ``except Exception`` in it."""


class _Director(EngineObserver):
    """Runs the script until every Engine that trains has taken its first steps."""

    def __init__(self, script: Script) -> None:
        self._script = script
        self.engines: list[Engine[Any, Any, Any]] = []
        self.stopped_at: tuple[str, int] | None = None

    def run_script(self) -> None:
        observers.append(self)
        try:
            self._script.run()
        except BaseException:
            if self.stopped_at is None:  # whatever a `finally` block then makes of being ended is no fault of its own
                raise

    def after_build(self, engine: Engine[Any, Any, Any]) -> None:
        self.engines.append(engine)

    def after_step(self, engine: Engine[Any, Any, Any], loss: float) -> None:
        counts = [other.steps for other in self.engines if other.optimizer is not None]
        if min(counts) >= _STEPS or max(counts) >= _MOST_STEPS:
            self.stopped_at = self.stopped_at or self._script.current_line()
            raise _Finished


def rehearse(backend: type[Strategy], script: Script, previous: Rehearsal | None) -> Rehearsal | list[Finding]:
    _refuse_other_backends(backend)
    refuse_own_loops(files.frameworks())
    director = _Director(script)
    try:
        rehearsal = backend.rehearse(director.run_script, previous)
    except (Exception, SystemExit) as error:
        return _findings_of(error, script, backend, has_engine=bool(director.engines))
    caveats = list(rehearsal.findings)
    if any(engine.optimizer is not None and engine.steps < _STEPS for engine in director.engines):
        message = "an Engine took fewer than two steps, so the peak may lack its optimizer's state"
        caveats.append(Finding.warning("rough-estimate", "", message, "give the script enough data for two steps"))
    return replace(rehearsal, stopped_at=director.stopped_at, findings=caveats)


def _refuse_other_backends(backend: type[Strategy]) -> None:
    """The script may name a backend itself, which would then train for real."""
    initialise = Strategy.__init__

    def checked(strategy: Strategy, plan: Plan, environment: ClusterEnvironment) -> None:
        if not isinstance(strategy, backend):
            message = f"the script uses the backend {strategy.name}, which cannot be rehearsed"
            raise ConfigError(Finding.error("no-rehearsal", "backend", message, f"use the backend {backend.name}"))
        initialise(strategy, plan, environment)

    Strategy.__init__ = checked  # type: ignore[method-assign, assignment]


def _findings_of(error: BaseException, script: Script, backend: type[Strategy], has_engine: bool) -> list[Finding]:
    """Blame the script only for an error that the rehearsal's stand-ins cannot have caused."""
    findings = script.findings(error, "the job would fail here too; correct it")
    first = findings[0]
    if first.code != "script-failed" or script.is_own_mistake(error, backend.frameworks):
        return findings
    if has_engine or script.imports("distcore"):
        hint = "the job itself may be fine, as a rehearsal has no values or device and is only for an Engine's script"
        return [replace(first, hint=hint)]
    message = f"only a script that trains with an Engine can be rehearsed, and this one got {first.message}"
    hint = "the job itself may be fine; to rehearse it, train with strategy.engine(...)"
    return [replace(first, code="no-steps", message=message, hint=hint)]


def main(folder: str, backend_name: str, *command: str) -> None:
    gc.set_threshold(100_000)  # imports and fake tensors make millions of objects, and few of them are garbage
    files.protect(folder, "1")
    backend = get_registry().find("strategies", backend_name)
    assert backend is not None
    result = rehearse(backend, Script(command), pickle.loads(Path(folder, "previous").read_bytes()))
    Path(folder, "result").write_bytes(pickle.dumps(result))
    os._exit(0)  # the script's threads and exit handlers belong to a job that has not run


if __name__ == "__main__":
    main(*sys.argv[1:])
