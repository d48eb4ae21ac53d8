"""End a script that trains without an Engine, which would otherwise run its whole job."""

from __future__ import annotations

import traceback
from functools import partial
from types import ModuleType

from distcore.errors import ConfigError
from distcore.findings import Finding
from distcore.interfaces.rehearsal import Framework
from distcore.rehearsal.patching import after_import
from distcore.training.engine import Engine
from distcore.training.observer import EngineObserver, observers

#: A script may fit something small of its own before it makes its Engine.
_MOST_UPDATES = 20


class _OwnLoopWatch(EngineObserver):
    def __init__(self) -> None:
        self._has_engine = False
        self._updates = 0

    def watch(self, framework: Framework, module: ModuleType) -> None:
        framework.on_update(self._count_update)

    def after_build(self, engine: object) -> None:
        self._has_engine = True

    def _count_update(self) -> None:
        if self._has_engine or _is_building_an_engine():
            return
        self._updates += 1
        if self._updates >= _MOST_UPDATES:
            message = "the script trains without an Engine, and only an Engine's steps can be rehearsed or verified"
            hint = "the job itself may be fine; to check it, train with strategy.engine(...)"
            raise ConfigError(Finding.error("no-steps", "", message, hint))


def _is_building_an_engine() -> bool:
    """An Engine tries its optimizer out as it is built."""
    return any(frame.f_code is Engine.__init__.__code__ for frame, _ in traceback.walk_stack(None))


def refuse_own_loops(frameworks: list[Framework]) -> None:
    watch = _OwnLoopWatch()
    observers.append(watch)
    for framework in frameworks:
        after_import(framework.module, partial(watch.watch, framework))
