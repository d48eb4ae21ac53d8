"""The loop that ``engine.train`` returns."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Protocol

from distcore.errors import ConfigError
from distcore.training.backend import AnyBackend
from distcore.training.batching.items import Item
from distcore.training.batching.readings import Handout
from distcore.training.data.reader import DataReader
from distcore.training.data.request import Request, at_least
from distcore.training.metrics import Metrics
from distcore.training.progress import Progress
from distcore.training.sums import LoggedValues

_SECONDS_BETWEEN_SAVES = 30 * 60
#: More epochs than any job will reach, for one that only ``steps`` ends.
_ENDLESS = 10**9


@dataclass(frozen=True)
class Step:
    """An update that ``engine.train`` has made."""

    #: The count of steps so far, including this one and those before a checkpoint.
    number: int
    #: The epoch that its batch belongs to, from 0.
    epoch: int
    #: The loss of its global batch.
    loss: float


@dataclass
class Vote:
    """A yes or no on which the ranks agree during the next step's exchange. One yes is enough."""

    own: bool = False
    result: bool = False


class Trainee(Protocol):
    """What the loop needs of an ``Engine``."""

    steps: int
    _backend: Any
    _data: DataReader
    _logged: LoggedValues
    _save_vote: Vote

    @property
    def grad_norm(self) -> float | None: ...

    @property
    def metrics(self) -> Metrics: ...

    def save(self, path: str | os.PathLike[str], *, keep: int, wait: bool) -> None: ...

    def _wait_for_save(self) -> None: ...

    def _step_on(self, item: Item, handout: Handout) -> float: ...


@dataclass(frozen=True, kw_only=True)
class Settings:
    """``Engine.train`` documents these."""

    epochs: int | None
    steps: int | None
    checkpoints: str | os.PathLike[str] | None
    save_every: int | None
    keep: int
    log: Callable[..., object] | None
    progress: bool

    @classmethod
    def checked(
        cls,
        epochs: int | None,
        steps: int | None,
        checkpoints: str | os.PathLike[str] | None,
        save_every: int | None,
        keep: int,
        log: Callable[..., object] | None,
        progress: bool,
    ) -> Settings:
        if save_every is not None and checkpoints is None:
            raise ConfigError.of("save_every", "there is no folder to save in", "pass checkpoints= too")
        if log is not None and not callable(log):
            raise ConfigError.of("log", f"got {type(log).__name__}", "pass a function that takes (values, step=)")
        return cls(
            epochs=None if epochs is None else at_least(0, "epochs", epochs),
            steps=None if steps is None else at_least(0, "steps", steps),
            checkpoints=checkpoints,
            save_every=None if save_every is None else at_least(1, "save_every", save_every),
            keep=at_least(1, "keep", keep),
            log=log,
            progress=progress,
        )


class Training:
    """Iterate over it to train. Its ``len`` is the number of steps that remain, where that is known."""

    def __init__(self, engine: Trainee, request: Request, settings: Settings) -> None:
        self._loop = _Loop(engine, request, settings)
        # The generator holds no reference to this object, so that a ``break`` closes it at once.
        self._steps = self._loop.run()

    def __iter__(self) -> Training:
        return self

    def __next__(self) -> Step:
        return next(self._steps)

    def __len__(self) -> int:
        if self._loop.last_step is None:
            raise TypeError("the number of steps in a stream is unknown; pass steps= alone")
        return max(self._loop.last_step - self._loop.engine.steps, 0)

    def __bool__(self) -> bool:
        return True


class _Loop:
    def __init__(self, engine: Trainee, request: Request, settings: Settings) -> None:
        self.engine = engine
        self._backend: AnyBackend = engine._backend
        self._strategy = self._backend.strategy
        self._request = request
        self._settings = settings
        self._progress: Progress | None = None
        self._saved_step = engine.steps
        self._next_save = time.monotonic() + _SECONDS_BETWEEN_SAVES
        epochs = settings.epochs
        if epochs is None:
            epochs = 1 if settings.steps is None else _ENDLESS
        is_total = settings.epochs is not None or settings.steps is not None
        self._call = engine._data.begin(request, epochs, whole=False, is_total=is_total)
        #: The step at which it will end, where that is known.
        self.last_step = self._find_last_step()

    def _find_last_step(self) -> int | None:
        call = self._call
        count = call.source.count(call.start, call.end_epoch)
        if count is None:
            return self._settings.steps if self._settings.epochs is None else None
        last_step = self.engine.steps + count
        return last_step if self._settings.steps is None else min(last_step, self._settings.steps)

    def run(self) -> Iterator[Step]:
        engine = self.engine
        if self._has_reached_last_step():
            return
        self._stop_if_signalled()
        if self._settings.progress and self._strategy.is_main:
            self._progress = Progress(engine.steps, self.last_step, lambda: engine.metrics)
        try:
            with closing(engine._data.read(self._call, self._request, whole=False)) as items:
                for item, reading in items:
                    # Only the main rank watches the clock, and the step's exchange tells the others.
                    engine._save_vote.own = self._strategy.is_main and time.monotonic() >= self._next_save
                    rate = self._backend.learning_rate() if self._is_logging else None
                    loss = engine._step_on(item, reading.unseen(item.note))
                    step = Step(engine.steps, item.note.epoch, loss)
                    try:
                        yield step
                    finally:  # what the script logs in the loop's body belongs to this step
                        self._report(step, rate)
                    if self._has_reached_last_step():
                        break
                    self._stop_if_signalled()
                    self._save_if_due()
            self._save(wait=True)
        finally:
            if self._progress is not None:
                self._progress.close()
            if self._settings.checkpoints is not None:
                self._strategy.stop_polling()

    def _has_reached_last_step(self) -> bool:
        return self._settings.steps is not None and self.engine.steps >= self._settings.steps

    @property
    def _is_logging(self) -> bool:
        return self._settings.log is not None and self._strategy.is_main

    def _report(self, step: Step, rate: float | None) -> None:
        values = {"loss": step.loss, **self.engine._logged.take()}
        if self._progress is not None:
            self._progress.update(step.number, values)
        if self._settings.log is not None and self._strategy.is_main:
            own = {
                "learning_rate": rate,
                "grad_norm": self.engine.grad_norm,
                "samples_per_second": self.engine.metrics.samples_per_second,
            }
            known = {name: value for name, value in own.items() if value is not None}
            self._settings.log(known | values, step=step.number)

    def _save_if_due(self) -> None:
        every = self._settings.save_every
        is_due = self.engine._save_vote.result if every is None else self.engine.steps % every == 0
        if is_due:
            self._save(wait=False)

    def _save(self, wait: bool) -> None:
        if self._settings.checkpoints is None:
            return
        if self.engine.steps != self._saved_step:
            self.engine.save(self._settings.checkpoints, keep=self._settings.keep, wait=wait)
        elif wait:
            self.engine._wait_for_save()
        self._saved_step = self.engine.steps
        self._next_save = time.monotonic() + _SECONDS_BETWEEN_SAVES

    def _stop_if_signalled(self) -> None:
        """End the script, since the code after the loop would take a half-trained model for a finished one."""
        checkpoints = self._settings.checkpoints
        if checkpoints is None or not self._strategy.should_stop():
            return
        if self.engine.steps == self.last_step:
            return
        self._save(wait=True)
        if self._progress is not None:
            self._progress.close()  # or the message would follow the bar on its line
        if self._strategy.is_main:
            where = os.fspath(checkpoints)
            print(
                f"distcore: stopped at step {self.engine.steps}; run it again to resume from {where}", file=sys.stderr
            )
        raise SystemExit(0)
