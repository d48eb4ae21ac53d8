"""Watch a rank's Engines, write down what they do, and end the script when its run is over."""

from __future__ import annotations

import math
import os
import pickle
import signal
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from distcore.errors import ConfigError
from distcore.findings import Finding
from distcore.interfaces.rehearsal import Framework
from distcore.rehearsal.script import Script
from distcore.rehearsal.verification import replay
from distcore.rehearsal.verification.trace import Request, Samples, Step, StepKey, Trace, Weight, Weights
from distcore.training.engine import Engine
from distcore.training.micro_batches import MicroBatch
from distcore.training.observer import EngineObserver

AnyEngine = Engine[Any, Any, Any]
#: A job's first steps in fp16 are usually skipped while its loss scale comes down, and would prove nothing.
_FIRST_LOSS_SCALE = 2.0**8


@dataclass
class _Watched:
    engine: AnyEngine
    index: int
    framework: Framework
    strategy: Any
    #: This rank's samples in the step that is under way, if the Engine runs its passes.
    samples: Samples | None = None


class Recorder(EngineObserver):
    """Every rank sees the same events in the same order, so that it may call an Engine's collectives."""

    def __init__(self, request: Request, script: Script, file: Path) -> None:
        self._request = request
        self._script = script
        self._file = file
        self._trace = Trace()
        self._engine_count = 0
        #: The Engines whose Strategy has not ended yet.
        self._watched: dict[AnyEngine, _Watched] = {}
        self._steps_taken: Counter[int] = Counter()
        self._was_signalled = False

    def after_build(self, engine: AnyEngine) -> None:
        if engine.optimizer is None:
            return
        strategy: Any = engine.strategy
        framework = strategy.framework()
        if framework is None:
            message = f"the backend {strategy.name} cannot be verified"
            raise ConfigError(Finding.error("no-rehearsal", "backend", message, "its Strategy needs a framework()"))
        watched = _Watched(engine, self._engine_count, framework, strategy)
        self._watched[engine] = watched
        self._engine_count += 1
        self._trace.backend = strategy.name
        self._trace.data_rank = strategy.data_rank
        if strategy.plan.precision != "fp32":
            self._trace.precision = strategy.plan.precision
        scale = engine._backend.losses.scale
        scale.value = min(scale.value, _FIRST_LOSS_SCALE)
        strategy._before_teardown.callback(self._release, watched)
        self._take_first_weights(watched)
        if self._request.batches and self._request.is_one_process:
            replay.replay_in(engine, watched.index, Path(self._request.batches))

    def after_load(self, engine: AnyEngine, path: str) -> None:
        if engine not in self._watched or self._trace.steps:
            return
        if engine.steps:
            self._trace.resumed.append(_absolute(path))
        self._take_first_weights(self._watched[engine])

    def before_passes(self, engine: AnyEngine, micro_batches: Sequence[MicroBatch]) -> None:
        from distcore.rehearsal.verification.summaries import summarise

        watched = self._watched[engine]
        self._end_if_resumed()
        if not self._steps_taken[watched.index]:  # the script may have set the weights since it made the Engine
            self._take_first_weights(watched)
        summary_of = partial(summarise, is_tensor=engine._backend.is_tensor, to_numpy=watched.framework.to_numpy)
        watched.samples = sum((summary_of(micro.values) for micro in micro_batches if not micro.is_filler), Samples())
        if not engine._handouts:
            self._trace.sources.add("script")
        elif any(handout.note.outlook for handout in engine._handouts):
            self._trace.sources.add("stream")
        if self._request.batches and not self._request.is_one_process:
            replay.record(engine, StepKey(watched.index, engine.steps + 1), micro_batches, Path(self._request.batches))

    def after_step(self, engine: AnyEngine, loss: float) -> None:
        watched = self._watched[engine]
        self._end_if_resumed()
        key = StepKey(watched.index, engine.steps)
        norm = engine.grad_norm
        rate = engine._backend.learning_rate()
        self._trace.steps[key] = Step(
            loss=loss,
            grad_norm=math.nan if norm is None else norm,
            rate=math.nan if rate is None else rate,
            samples=watched.samples or Samples(),
        )
        if watched.samples is None or not engine.strategy.plan.batch.reseed:
            self._trace.is_reseeded = False
        watched.samples = None
        self._steps_taken[watched.index] += 1
        self._write()
        if key == self._request.last_step or self._steps_taken[watched.index] == self._request.steps:
            self._end()
        if key == self._request.signal_after:
            self._was_signalled = True
            os.kill(os.getpid(), signal.SIGTERM)

    def after_save(self, engine: AnyEngine, path: str) -> None:
        if self._trace.steps:
            self._trace.saved.append(_absolute(path))
            self._write()

    def close(self) -> None:
        """The script has ended by itself, perhaps without leaving its Strategy."""
        for watched in list(self._watched.values()):
            self._release(watched)
        self._write()

    def fail(self, error: BaseException) -> None:
        if not (self._was_signalled and isinstance(error, SystemExit)):  # a stopped job may exit with any code
            self._trace.failures = self._script.findings(error, "correct it; distcore run shows the whole traceback")
        self._write()

    def _take_first_weights(self, watched: _Watched) -> None:
        if self._request.signal_after or self._request.is_restart:
            return
        model = watched.engine.model
        weights = self._weights(watched)
        if self._request.perturbation and not weights.items() <= self._trace.first_weights.items():
            watched.framework.perturb(model, self._request.perturbation)
            weights = self._weights(watched)
        self._trace.first_weights |= weights
        self._trace.parameters |= {Weight(watched.index, name) for name in watched.framework.parameter_names(model)}

    def _release(self, watched: _Watched) -> None:
        """Take an Engine's last weights, while the ranks can still reach each other."""
        is_watched = self._watched.pop(watched.engine, None) is not None
        if is_watched and not watched.strategy.is_failing and not self._request.signal_after:
            self._trace.last_weights |= self._weights(watched)

    def _weights(self, watched: _Watched) -> Weights:
        from distcore.rehearsal.verification.summaries import fold

        return {
            Weight(watched.index, name): fold(watched.framework.to_numpy(value))
            for name, value in watched.engine.full_state().items()
            if watched.engine._backend.is_tensor(value)
        }

    def _end_if_resumed(self) -> None:
        if self._request.ends_if_resumed and self._trace.resumed:
            self._end()

    def _end(self) -> NoReturn:
        """End as a kill would: what the script does after its loop, such as publishing its model, must not happen."""
        self._trace.stopped_at = self._script.current_line()
        strategies = dict.fromkeys(watched.strategy for watched in self._watched.values())
        self.close()
        for strategy in reversed(strategies):
            strategy.teardown()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)

    def _write(self) -> None:
        draft = self._file.with_name(f"draft-{os.getpid()}")
        draft.write_bytes(pickle.dumps(self._trace))
        draft.replace(self._file)


def _absolute(path: str) -> str:
    return path if "://" in path else os.path.abspath(path)
