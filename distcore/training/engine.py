"""The training loop that every backend shares."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast, overload

from distcore.config.values import as_integer
from distcore.errors import ConfigError, DistcoreError, LaunchError
from distcore.findings import Finding
from distcore.supervision import rank
from distcore.training import randomness
from distcore.training.backend import EngineHooks, Model, Optimizer, Tensor
from distcore.training.checkpoint import loading
from distcore.training.checkpoint.saving import Saver
from distcore.training.data.reader import DataReader
from distcore.training.lockstep import borrow, in_lockstep
from distcore.training.metrics import Metrics, StepTimer
from distcore.training.micro_batches import MicroBatch, count_rows, split
from distcore.training.updates import UpdateLog

if TYPE_CHECKING:
    from distcore.interfaces.strategy import Strategy

T = TypeVar("T")


class Engine(EngineHooks[Model, Optimizer, Tensor]):
    """A model and its optimizer, laid out over the ranks. ``strategy.engine()`` makes one.

    Its type parameters are the framework's model, optimizer and tensor. Call its methods on every rank.
    """

    def __init__(
        self,
        strategy: Strategy,
        model: Model | Callable[[], Model],
        make_optimizer: Callable[[Model], Any] | None = None,
        loss_fn: Callable[..., object] | None = None,
    ) -> None:
        if not strategy.is_set_up:
            raise LaunchError("an engine needs the other ranks; make it inside `with strategy:`")
        if not callable(model):
            hint = "pass a model, or a function that makes one"
            raise ConfigError(Finding.error("invalid-value", "model", f"got {type(model).__name__}", hint))
        if make_optimizer is not None and not callable(make_optimizer):
            message = "expected a function, since sharding replaces the parameters"
            hint = "pass a function that takes the model and makes its optimizer"
            raise ConfigError(Finding.error("invalid-value", "make_optimizer", message, hint))
        super().__init__(strategy, loss_fn)
        #: The number of steps so far, including skipped ones and those before a checkpoint.
        self.steps = 0
        self._timer = StepTimer()
        self._updates = UpdateLog(strategy)
        self._saver = Saver(strategy)
        self._data = DataReader(self, self._timer)
        self._step_argument_count: int | None = None
        with rank.activity("building the model"):
            self.build(model, make_optimizer)

    @property
    def grad_norm(self) -> float | None:
        """The global norm of the last step's gradient, before clipping. If it is not finite, that step was skipped."""
        return self._updates.last_norm()

    @grad_norm.setter
    def grad_norm(self, norm: float | None) -> None:
        self._updates.restart(norm)

    @property
    def metrics(self) -> Metrics:
        """The speed of the recent steps, and the peak memory. Reading it is no collective."""
        return self._timer.metrics(self.peak_memory())

    def batches(
        self, dataset: object, *, epochs: int = 1, shuffle: bool = True, seed: int = 0, **loader_options: Any
    ) -> Iterator[Any]:
        """This data rank's share of each global batch, from the position that training has reached."""
        return self._data.batches(dataset, _at_least(0, "epochs", epochs), shuffle, seed, loader_options)

    def step(self, *batch: object) -> float:
        """Train on this data rank's share of a global batch, and return the global loss."""
        self._require_optimizer("step()")
        self._timer.begin_step()
        plan = self.strategy.plan
        whole = MicroBatch(batch, count_rows(batch, self.is_tensor))
        count = (plan.batch.accumulation or 1) * plan.parallel.micro_batch_num
        if plan.batch.micro_size and whole.rows > plan.batch.micro_size * count:
            raise DistcoreError(
                f"step() got {whole.rows} samples, but a data rank's share of batch.global_size "
                f"({plan.batch.global_size}) is {plan.batch.micro_size * count}; pass that many, or change the config"
            )
        self._step_argument_count = len(batch)
        parts = split(whole, count, self.is_tensor)
        last = parts[-1] if parts else None
        if any(item.has_empty_shares for item in self._data.current_items()):
            last = borrow(self, last, lender=self.strategy.all_gather(bool(parts)).index(True))
        if last is None:
            raise DistcoreError("this rank's batch is empty; give each rank a sample, or use engine.batches()")
        fillers = count - len(parts) if self.needs_fillers else int(not parts)
        self.run_micro_batches([*parts, *[last.filler()] * fillers], is_training=True)
        return self._update_weights()

    def backward(self, loss: Tensor | tuple[Tensor, Tensor | float]) -> None:
        """Add the gradient of a mean, or of ``(sum, weight)``. The next update averages over calls and ranks."""
        self._require_optimizer("backward()")
        if self.strategy.plan.parallel.pipeline_stage > 1:
            raise DistcoreError("with parallel.pipeline_stage, the schedule runs backward; use step()")
        self._timer.begin_step()
        if len(items := self._data.current_items()) == 1 and not isinstance(loss, tuple | list):
            # The ranks' shares of an epoch's last batch may differ, and the mean of an empty share is NaN.
            rows = items[0].rows
            mean = cast(Any, loss)
            if not rows:
                self.add_gradients(self.losses.count(loss, MicroBatch((), 0, is_filler=True)))
                self.losses.count((self.as_scalar(0.0), 0))
                return
            loss = (cast(Any, self.as_scalar(mean)) * rows, rows) if self.is_tensor(mean) and not mean.ndim else loss
        self.add_gradients(self.losses.count(loss))

    def update(self) -> float:
        """Clip and apply the gradients that ``backward`` has added, step the scheduler, and return the global loss."""
        if not self.losses and self.strategy.plan.parallel.pipeline_stage == 1:
            raise DistcoreError("update() has no gradient to apply; call backward(loss) first")
        return self._update_weights()

    def _update_weights(self) -> float:
        self._updates.last_norm()  # a skipped update must take back its scheduler step before the next is made
        total, weight, samples, norm = self.finish_step()
        self.losses.expected = weight if 0 < weight < math.inf else self.losses.expected
        self.steps += 1
        self._data.mark_trained()
        self._timer.end_step(samples, weight)
        rank.report_progress(self.steps)
        if self._updates.add(self.steps, norm) and self.scheduler is not None:
            self.step_scheduler()
        return total / weight if weight else 0.0

    def evaluate(self, batches: Iterable[object]) -> float:
        """The global loss over every data rank's batches, of which each may have any number; NaN where none has."""
        sums = [0.0, 0.0]
        with self._between_steps("evaluate()", "evaluating"), self._data.from_the_start(), self.evaluating():
            micro_batches = itertools.chain.from_iterable(map(self._split_for_evaluation, batches))
            for one_pass in in_lockstep(self, micro_batches):
                self.run_micro_batches(one_pass, is_training=False)
                sums = [old + new for old, new in zip(sums, self.losses.take(), strict=False)]
                rank.report_progress()
            total, weight = self.sum_over_ranks(sums)
        return total / weight if weight else math.nan

    @overload
    def predict(self, batches: Iterable[object], function: None = None) -> list[Any]: ...

    @overload
    def predict(self, batches: Iterable[object], function: Callable[..., T]) -> list[T]: ...

    def predict(self, batches: Iterable[object], function: Callable[..., object] | None = None) -> list[Any]:
        """In eval mode, ``function(model, *batch)`` for each of this data rank's batches; by default, the output."""
        results: list[object] = []
        with (
            self._between_steps("predict()", "evaluating"),
            self._data.from_the_start(),
            self.evaluating(),
            self.losses._predicting(function or _model_output) as by_key,
        ):
            wholes = (self._as_arguments(batch, prefer_unpacking=True) for batch in batches)
            for one_pass in in_lockstep(self, (whole for whole in wholes if whole.rows)):
                self.run_micro_batches(one_pass, is_training=False)
                results += self._from_last_stage([by_key[micro.key] for micro in one_pass if _has(by_key, micro)])
                by_key.clear()
                rank.report_progress()
        return results

    def _from_last_stage(self, results: list[object]) -> list[object]:
        """In a pipeline only the last stage has the results, so it sends them to the other stages."""
        layout = self.strategy.plan.layout
        own_rank = self.strategy.environment.global_rank
        if layout.size("pipeline") == 1:
            return results
        sender = next(ranks[-1] for ranks in layout.groups("pipeline") if own_rank in ranks)
        return self.map_tensors(
            self.to_device, self.strategy.all_gather(self.map_tensors(self.to_host, results))[sender]
        )

    def _as_arguments(self, batch: Any, prefer_unpacking: bool) -> MicroBatch:
        """A tuple or a list is several arguments if the user's function takes that many."""
        is_unpacked = isinstance(batch, tuple | list) and self.losses._takes(len(batch))
        if is_unpacked and self.losses._takes(1):
            is_unpacked = prefer_unpacking or len(batch) == 1
        return MicroBatch(tuple(batch) if is_unpacked else (batch,), count_rows(batch, self.is_tensor))

    def _split_for_evaluation(self, batch: object) -> list[MicroBatch]:
        plan = self.strategy.plan
        whole = self._as_arguments(batch, prefer_unpacking=self._step_argument_count != 1)
        if plan.batch.micro_size:
            return split(whole, math.ceil(whole.rows / plan.batch.micro_size), self.is_tensor)
        return split(whole, (plan.batch.accumulation or 1) * plan.parallel.micro_batch_num, self.is_tensor)

    def save(self, path: str | os.PathLike[str], extra: object = None, *, keep: int = 1, wait: bool = True) -> None:
        """Add a save to the folder ``path``, and keep the newest ``keep``. A kill leaves the earlier ones whole.

        With ``wait=False`` it returns once the state is copied. The next save, a load, or leaving the strategy's
        ``with`` block waits for the writing, and raises its error.
        """
        keep = _at_least(1, "keep", keep)
        with self._between_steps("save()", "saving"):
            record = {
                "grad_norm": self.grad_norm,  # first, since learning of a skipped update changes the scheduler
                "extra": extra,
                "scheduler": None if self.scheduler is None else self.scheduler_state(),
                "weight": self.losses.expected,
                "random": {name: generator.get_state() for name, generator in self.random_generators().items()},
                "data": {self.strategy.data_rank: self._data.state()},
            }
            self._saver.save(self, Path(path), {"steps": self.steps, **self._class_names()}, record, keep, wait)

    def load(
        self, path: str | os.PathLike[str], missing_ok: bool = False, *, merge: Callable[[list[Any]], Any] | None = None
    ) -> Any:
        """Resume from ``path``, and return this rank's ``extra``; None where there is nothing and ``missing_ok``.

        Under another layout, extras that differ between ranks need ``merge``, from the list of them to one.
        """
        with rank.activity("loading"), self._timer.paused():
            self._saver.wait()
            if (save := loading.find(self, Path(path), missing_ok, self._saver.damaged)) is None:
                return None
            if self.optimizer is not None:
                loading.require_same_classes(save, self._class_names())
                loading.warn_of_another_batch_size(self, save)
            record = loading.read_record(self, save, merge)
            self._updates.last_norm()
            self.read_state(save.folder / "state", save.manifest)
            if self.scheduler is not None:
                self.restore_scheduler(record["scheduler"])
        self.steps = save.manifest["steps"]
        self.grad_norm = record["grad_norm"]
        self.losses.expected = record["weight"]
        self._data.restore(record.get("data", {}), save.manifest["parallel"]["data_parallel"])
        seed = f"{self.steps}/{self.strategy.data_rank}"
        randomness.restore(self.random_generators(), record["random"], record.get("unshared", ()), seed)
        return record["extra"]

    def export(self, path: str | os.PathLike[str]) -> Path:
        """Write the weights to ``path`` in the framework's usual format, and return what was written."""
        with rank.activity("exporting"), self._timer.paused():
            return self.write_export(Path(path))

    def _class_names(self) -> dict[str, str | None]:
        parts = {"optimizer": self.optimizer, "scheduler": self.scheduler}
        return {role: None if part is None else type(part).__name__ for role, part in parts.items()}

    @contextmanager
    def _between_steps(self, method: str, activity: str) -> Iterator[None]:
        if self.losses:
            raise DistcoreError(f"{method} was called between backward() and update(); update first")
        with rank.activity(activity), self._timer.paused():
            yield


def _has(results: Mapping[object, object], micro: MicroBatch) -> bool:
    return not micro.is_filler and micro.key in results


def _model_output(model: Callable[..., object], *batch: object) -> object:
    return model(**batch[0]) if len(batch) == 1 and isinstance(batch[0], Mapping) else model(*batch)


def _at_least(minimum: int, name: str, value: object) -> int:
    try:
        if (number := as_integer(value)) >= minimum:
            return number
    except ValueError:
        pass
    raise ConfigError(Finding.error("invalid-value", name, f"got {value!r}", f"pass a whole number, {minimum} or more"))
