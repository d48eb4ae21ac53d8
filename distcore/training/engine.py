"""What a training script calls."""

from __future__ import annotations

import math
import os
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic, Literal, SupportsFloat, TypeVar, overload

from distcore.errors import ConfigError, DistcoreError
from distcore.supervision import rank
from distcore.training import randomness
from distcore.training.backend import Backend, Model, Optimizer, Tensor
from distcore.training.batching import readings
from distcore.training.batching.division import Division
from distcore.training.batching.items import Item
from distcore.training.batching.readings import Handout
from distcore.training.buffers import KeptBuffers
from distcore.training.checkpoint.checkpoints import Checkpoints
from distcore.training.data.reader import Batches, DataReader
from distcore.training.data.request import at_least
from distcore.training.evaluation import Evaluation
from distcore.training.lockstep import Passes
from distcore.training.loop import Settings, Training, Vote
from distcore.training.metrics import Metrics, StepTimer
from distcore.training.micro_batches import MicroBatch
from distcore.training.observer import observers
from distcore.training.randomness import PassSeeds, Seeds
from distcore.training.self_check.check import SelfCheck
from distcore.training.sums import LoggedValues, LossSums, sum_groups
from distcore.training.updates import UpdateLog

T = TypeVar("T")


class Engine(Generic[Model, Optimizer, Tensor]):
    """A model and its optimizer, laid out over the ranks. ``strategy.engine()`` makes one.

    Its type parameters are the framework's model, optimizer and tensor. Call its methods on every rank.
    """

    def __init__(
        self,
        backend: Backend[Model, Optimizer, Tensor],
        model: Model | Callable[[], Model],
        make_optimizer: Callable[[Model], Any] | None = None,
    ) -> None:
        if not callable(model):
            raise ConfigError.of("model", f"got {type(model).__name__}", "pass a model, or a function that makes one")
        if make_optimizer is not None and not callable(make_optimizer):
            message = "expected a function, since sharding replaces the parameters"
            raise ConfigError.of(
                "make_optimizer", message, "pass a function that takes the model and makes its optimizer"
            )
        #: The Strategy that made this Engine.
        self.strategy = backend.strategy
        #: The number of steps so far, including skipped ones and those before a checkpoint.
        self.steps = 0
        self._backend = backend
        self._timer = StepTimer()
        self._updates = UpdateLog(self.strategy)
        self._logged = LoggedValues()
        self._division = Division(self.strategy.plan, self.strategy.data_rank or 0)
        self._passes = Passes(backend, self._division)
        self._save_vote = Vote()
        #: The folders that ``train`` has resumed from.
        self._resumed_from: set[str] = set()
        #: The loader's batches that the step under way trains on, and the script's own backward passes in it.
        self._handouts: list[Handout] = []
        self._backward_calls = 0
        #: The calls of ``predict`` since the last step.
        self._predictions = 0
        self._is_in_step = False
        with rank.activity("building the model"):
            backend.build(model, make_optimizer)
        self._check = SelfCheck(backend)
        self._buffers = KeptBuffers(backend)
        self._buffers.restart()
        self._checkpoints = Checkpoints(backend)
        generators = backend.random_generators()
        run_seed = self.strategy.broadcast(randomness.run_seed_from(generators))
        seeds = Seeds(tuple(generators.values()) if self.strategy.plan.batch.reseed else (), run_seed)
        self._data = DataReader(backend, self._division, self._timer, seeds)
        for observer in observers:
            observer.after_build(self)

    @property
    def model(self) -> Model:
        """The script's own model, under its own names."""
        return self._backend.model

    @property
    def optimizers(self) -> list[Optimizer]:
        """Every optimizer that ``make_optimizer`` returned. An Engine that is for inference only has none."""
        return self._backend.optimizers

    @property
    def schedulers(self) -> list[Any]:
        """Every learning rate scheduler that ``make_optimizer`` returned."""
        return self._backend.schedulers

    @property
    def optimizer(self) -> Optimizer | None:
        """The optimizer, or the first of ``optimizers``; None in an Engine that is for inference only."""
        return self._backend.optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer) -> None:
        self._backend.optimizer = optimizer

    @property
    def scheduler(self) -> Any:
        """The learning rate scheduler, or the first of ``schedulers``; None where there is none."""
        return self._backend.scheduler

    @scheduler.setter
    def scheduler(self, scheduler: object) -> None:
        self._backend.scheduler = scheduler

    @property
    def self_check(self) -> bool:
        """Whether the Engine checks its ranks' weights and inputs after its first steps, and before each save."""
        return self._check.is_on

    @self_check.setter
    def self_check(self, is_on: bool) -> None:
        self._check.is_on = is_on and self._backend.checks_itself and self._backend.has_values

    @property
    def native(self) -> Any:
        """The framework's own training object where it has one, such as DeepSpeed's engine; otherwise None."""
        return self._backend.native

    @property
    def grad_norm(self) -> float | None:
        """The global norm of the last step's gradient, before clipping. If it is not finite, that step was skipped."""
        return self._updates.last_norm()

    @property
    def metrics(self) -> Metrics:
        """The speed of the recent steps, and the peak memory. Reading it is no collective."""
        return self._timer.metrics(self._backend.peak_memory())

    def train(
        self,
        dataset: object,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        checkpoints: str | os.PathLike[str] | None = None,
        save_every: int | None = None,
        keep: int = 2,
        log: Callable[..., object] | None = None,
        progress: bool = True,
        trusted: bool = False,
        **options: Any,
    ) -> Training:
        """The whole training loop, which yields a ``Step`` after each update. Each micro-batch is collated by itself.

        Args:
            dataset: Anything that ``batches`` takes.
            epochs: End after so many epochs in all. With neither this nor ``steps``, it trains for one more.
            steps: End after so many steps in all, if that comes first.
            checkpoints: A folder to resume from and to save in. On a stop signal, it saves and ends the script.
            save_every: The steps between saves; by default, it saves every 30 minutes. It also saves at the end.
            keep: The number of saves to keep.
            log: Called on the main rank after each step, as ``log(values, step=number)``.
            progress: Whether the main rank shows a bar, or prints a line every 30 seconds.
            trusted: As in ``load``.
            **options: Those of ``batches``.
        """
        self._require_optimizer("train()")
        settings = Settings.checked(epochs, steps, checkpoints, save_every, keep, log, progress)
        request = self._data.request(dataset, options)
        if checkpoints is not None and os.fspath(checkpoints) not in self._resumed_from:
            self.load(checkpoints, missing_ok=True, trusted=trusted)
            self._resumed_from.add(os.fspath(checkpoints))
        return Training(self, request, settings)

    def batches(
        self, dataset: object, *, epochs: int = 1, shuffle: bool = True, seed: int = 0, **options: Any
    ) -> Iterator[Any]:
        """This data rank's share of each global batch, from the position that training has reached.

        Args:
            dataset: One that can be indexed, of which every rank has the whole; or a stream.
            epochs: The epochs that this call covers. They follow those of earlier calls.
            shuffle: Whether each epoch of an indexed dataset has an order of its own.
            seed: The seed of those orders.
            **options: ``epoch``, the one that this call starts at; ``sampler``, which gives indices into the whole
                dataset; ``drop_last``; ``split_stream``, for a stream that is the same on every rank;
                ``exact_resume=False``, to accept a resume that may repeat or skip samples; ``batch_size=None``, for a
                stream of whole batches; and the loader's own, such as ``collate_fn`` and ``num_workers``.
        """
        request = self._data.request(dataset, {"shuffle": shuffle, "seed": seed, **options})
        return Batches(self._data, request, at_least(0, "epochs", epochs))

    def log(self, **values: SupportsFloat) -> None:
        """Report numbers, which ``train`` passes to its ``log`` function.

        Args:
            **values: Numbers, or tensors of one number. Inside ``loss_fn``, each is averaged over the samples of the
                step on all ranks. Elsewhere, the main rank's value is reported as it is.
        """
        scalars = {name: self._as_number(name, value) for name, value in values.items()}
        if self._backend.losses.running is None:
            self._logged.values |= {name: float(value) for name, value in scalars.items()}
        else:
            self._backend.losses.log(scalars)

    def _as_number(self, name: str, value: Any) -> SupportsFloat:
        backend: Backend[Any, Any, Any] = self._backend
        if math.prod(getattr(value, "shape", ())) != 1 or not isinstance(value, SupportsFloat):
            raise ConfigError.of(name, f"log() got {type(value).__name__}, which is not one number", "log its mean")
        number: SupportsFloat = backend.as_scalar(backend.detach(value)) if backend.is_tensor(value) else float(value)
        return number

    # A step

    def step(self, *batch: object) -> float:
        """Train on this data rank's share of a global batch, and return the global loss.

        Args:
            *batch: The arguments that follow the model in a call of ``loss_fn``.
        """
        self._require_optimizer("step()")
        self._timer.begin_step()
        self._handouts = self.strategy._readings.choose(batch)
        self._passes.prefers_unpacking = len(batch) != 1
        notes = [handout.note for handout in self._handouts]
        parts = self._passes.of_share(batch, notes[0] if notes else None)
        return self._train_on(self._passes.with_fillers(parts, any(note.has_empty_shares for note in notes)))

    def _step_on(self, item: Item, handout: Handout) -> float:
        """A step of ``train``, whose micro-batches come straight from the loader."""
        self._timer.begin_step()
        self._handouts = [handout]
        return self._train_on(self._passes.with_fillers(self._passes.of_item(item), item.note.has_empty_shares))

    def _train_on(self, micro_batches: Sequence[MicroBatch]) -> float:
        for observer in observers:
            observer.before_passes(self, micro_batches)
        seeds = self._data.seeds.within(f"step {self.steps}")
        self._backend.seeds = PassSeeds(seeds)
        self._check.before_passes(micro_batches, self.steps + 1)
        if not self._is_in_step:
            self._buffers.before_passes()
        with self._in_step(), seeds.remembered():
            self._backend.run_micro_batches(micro_batches, is_training=True)
        return self._finish_step()

    @contextmanager
    def _in_step(self) -> Iterator[None]:
        """Begin a step unless one has begun, and abandon it on a failure, after which a script may go on."""
        try:
            if not self._is_in_step:
                self._begin_step()
            yield
        except BaseException:
            self._backend.losses.discard()
            self._is_in_step = False
            raise

    def _begin_step(self) -> None:
        self._is_in_step = True
        self._backward_calls = 0
        if self._backend.is_in_eval_mode():
            self._backend.warn_once(
                "the model is being trained in eval mode, so dropout is off and batch normalisation's statistics are "
                f"fixed; call engine.model.{self._backend.train_mode_method}() unless you intend that"
            )
        self._backend.begin_step()

    def _finish_step(self) -> float:
        backend = self._backend
        losses = backend.losses
        self._is_in_step = False
        self._updates.last_norm()  # a skipped update must take back its scheduler step before the next is made

        # The step's one exchange carries everything on which the ranks must agree.
        own_sums = LossSums()
        own_logged = losses.take(into=own_sums)
        loss_numbers, votes, outlooks, logged_numbers = sum_groups(
            backend.sum_step,
            own_sums.numbers(),
            [self.strategy._stop_vote.cast(), float(self._save_vote.own)],
            readings.outlook_numbers(self._handouts),
            self._logged.numbers(own_logged),
        )
        copies = backend.ranks_per_loss
        sums = LossSums(*(number / copies for number in loss_numbers))
        sums.require_exact()
        losses.checks_divisors = False
        self.strategy._stop_vote.record(votes[0])
        self._save_vote.result = bool(votes[1])
        self._logged.add_means(self.strategy, own_logged, logged_numbers)

        # The losses were divided by the weight that was expected, and the real one is known only now.
        correction = losses.expected / sums.divisor if sums.weight else 0.0
        with self._check.updating():
            norm = backend.apply_gradients(correction / losses.scale.value)
        self._buffers.after_update(norm)
        if losses.scale.is_dynamic:
            losses.scale.update(is_finite=math.isfinite(norm))
        if 0 < sums.weight < math.inf:
            losses.expected = sums.weight

        self.steps += 1
        self._predictions = 0
        readings.mark_trained(self._handouts, outlooks, passes=max(self._backward_calls, 1))
        self._timer.end_step(sums.samples, sums.weight)
        rank.report_progress(self.steps)
        was_applied = self._updates.add(self.steps, norm)
        if was_applied and backend.scheduler is not None:
            backend.step_scheduler()
        self._check.after_step(self.steps, norm)
        loss = sums.loss(of_no_weight=0.0)
        for observer in observers:
            observer.after_step(self, loss)
        return loss

    def autocast(self) -> AbstractContextManager[object]:
        """The context for a forward pass of the script's own, in the config's precision."""
        self._buffers.before_own_forward()
        return self._backend.autocast()

    def backward(self, loss: Tensor | tuple[Tensor, Tensor | float]) -> None:
        """Add a loss's gradient. The next ``update`` averages over the calls and the ranks.

        Args:
            loss: A mean, or ``(sum, weight)``.
        """
        self._require_optimizer("backward()")
        if self.strategy.plan.parallel.pipeline_stage > 1:
            raise DistcoreError("with parallel.pipeline_stage, the schedule runs backward; use step()")
        self._timer.begin_step()
        # The ranks' shares of an epoch's last batch may differ, and may be empty.
        self._handouts = self.strategy._readings.choose(())
        share = self._handouts[0].note.forms[0].rows if len(self._handouts) == 1 else 1
        with self._in_step():
            self._backward_calls += 1
            self._backend.add_gradients(self._backend.losses.count(loss, share=share))

    def update(self) -> float:
        """Clip and apply the gradients that ``backward`` has added, step the scheduler, and return the global loss."""
        if not self._is_in_step:
            raise DistcoreError("update() has no gradient to apply; call backward(loss) first")
        return self._finish_step()

    # Evaluating

    def evaluate(self, batches: Iterable[object]) -> float:
        """The global loss in eval mode; NaN where no rank has a batch.

        Args:
            batches: This data rank's batches. Each rank may have any number.
        """
        seeds = self._data.seeds.within(f"evaluation {self.steps}")
        with self._between_steps("evaluate()", "evaluating"):
            return Evaluation(self._backend, self._division, seeds, self._passes.prefers_unpacking).evaluate(batches)

    @overload
    def predict(self, batches: Iterable[object], function: None = None, *, gather: bool = False) -> list[Any]: ...

    @overload
    def predict(self, batches: Iterable[object], function: Callable[..., T], *, gather: bool = False) -> list[T]: ...

    def predict(
        self, batches: Iterable[object], function: Callable[..., object] | None = None, *, gather: bool = False
    ) -> list[Any]:
        """A result for each batch, in eval mode. From ``batches``, there is one for each micro-batch.

        Args:
            batches: This data rank's batches. Each rank may have any number.
            function: Takes ``(model, *batch)``. By default the result is the model's output.
            gather: Whether every rank gets all the results, in host memory and in the dataset's order.
        """
        self._predictions += 1  # a script that samples from its model twice wants two samples
        seeds = self._data.seeds.within(f"prediction {self.steps}/{self._predictions}")
        with self._between_steps("predict()", "evaluating"):
            return Evaluation(self._backend, self._division, seeds).predict(batches, function, gather)

    # Checkpoints

    def save(
        self,
        path: str | os.PathLike[str],
        extra: object = None,
        *,
        keep: int | None = None,
        wait: bool = True,
        overwrite: bool = False,
    ) -> None:
        """Add a save to the checkpoint at ``path``. A kill at any moment leaves the earlier ones whole.

        Args:
            path: A folder that all ranks share, or a URL such as ``s3://bucket/run``.
            extra: A value of the script's own, which ``load`` returns on this rank.
            keep: How many saves to keep. By default as many as the folder last kept, or 2.
            wait: With False, return once the state is copied. The next save, a load, or leaving the strategy's
                ``with`` block waits for the writing, and raises its error.
            overwrite: Replace saves that this Engine has neither written nor resumed from. Without it they are
                kept, this save is put beside them, and an error says where.
        """
        keep = None if keep is None else at_least(1, "keep", keep)
        with self._between_steps("save()", "saving"), self._backend.handling_state():
            self._check.before_saving(self.steps)
            record = {
                "grad_norm": self.grad_norm,  # first, since learning of a skipped update changes the scheduler
                "extra": extra,
                "scheduler": None if self.scheduler is None else self._backend.scheduler_state(),
                "weight": self._backend.losses.expected,
                "random": {
                    name: generator.get_state() for name, generator in self._backend.random_generators().items()
                },
                "data": {self.strategy.data_rank: self._data.state()},
                "seed": self._data.seeds.family,
            }
            self._checkpoints.save(path, self.steps, record, keep, wait, overwrite)
        for observer in observers:
            observer.after_save(self, os.fspath(path))

    def load(
        self,
        path: str | os.PathLike[str],
        missing_ok: bool = False,
        *,
        merge: Callable[[list[Any]], Any] | None = None,
        only: Literal["model"] | None = None,
        trusted: bool = False,
    ) -> Any:
        """Resume from the newest whole save at ``path``, and return this rank's ``extra``.

        Args:
            path: What ``save`` was given, or the folder of one save in it.
            missing_ok: Return None where nothing has been saved yet, after checking that the ranks can save there.
            merge: Under another layout, makes one ``extra`` from the list of the ranks', if those differ.
            only: With ``"model"``, take just the weights, to start a new run from them. None is returned.
            trusted: Read values that are more than data, which can run any code.
        """
        if only not in (None, "model"):
            raise ConfigError.of("only", f"got {only!r}", "pass only='model', or leave it out to resume")
        with rank.activity("loading"), self._timer.paused(), self._backend.handling_state():
            save = self._checkpoints.find(path, missing_ok, will_save=missing_ok and only is None)
            if save is None:
                return None
            self._updates.last_norm()
            if only == "model":
                self._checkpoints.load_model(save, trusted)
                self._note_new_weights()
                return None
            record = self._checkpoints.resume(save, merge, trusted)
        self.steps = save.manifest["steps"]
        self._note_new_weights()
        self._updates.restart(record["grad_norm"])
        self._backend.losses.expected = record["weight"]
        self._backend.losses.checks_divisors = False
        unpickler = pickle.Unpickler if trusted else self._backend.unpickler
        self._data.restore(
            record.get("data", {}), save.manifest["parallel"]["data_parallel"], record["extra"], unpickler
        )
        self._data.seeds = replace(self._data.seeds, family=record.get("seed", self._data.seeds.family))
        self._predictions = 0
        seed = f"{self.steps}/{self.strategy.data_rank}"
        randomness.restore(self._backend.random_generators(), record["random"], record.get("unshared", ()), seed)
        for observer in observers:
            observer.after_load(self, os.fspath(path))
        return record["extra"]

    def full_state(self) -> dict[str, Any]:
        """The whole model's state on the CPU under its own names, on the main rank; empty on the others."""
        with self._backend.handling_state():
            return self._backend.full_state()

    def export(self, path: str | os.PathLike[str], dtype: object = None) -> Path | str:
        """Write the weights in the framework's usual format, and return their file, or the folder of their files.

        Args:
            path: A file, a folder or a URL. For a URL, what is returned is one too.
            dtype: The type for the floating-point weights, such as ``"bfloat16"``. By default each keeps its own.
        """
        with rank.activity("exporting"), self._timer.paused(), self._backend.handling_state():
            self._check.before_saving(self.steps)
            return self._checkpoints.export(path, dtype)

    def _note_new_weights(self) -> None:
        self._check.restart()
        self._buffers.restart()

    def _wait_for_save(self) -> None:
        with rank.activity("saving"):
            self._checkpoints.wait()

    def _require_optimizer(self, method: str) -> None:
        if self.optimizer is None:
            raise DistcoreError(f"{method} needs an optimizer, and this engine is for inference; pass make_optimizer")

    @contextmanager
    def _between_steps(self, method: str, activity: str) -> Iterator[None]:
        if self._is_in_step:
            raise DistcoreError(f"{method} was called between backward() and update(); update first")
        with rank.activity(activity), self._timer.paused():
            yield
