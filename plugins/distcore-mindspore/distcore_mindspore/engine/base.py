"""The Backend for one process and for data parallel."""

# MindSpore builds its lists of exports at run time, so mypy cannot see its operators.
# mypy: disable-error-code="attr-defined"

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, Literal, SupportsFloat

import mindspore
from mindspore import Parameter, Tensor, nn, ops
from mindspore.nn.learning_rate_schedule import LearningRateSchedule

import distcore
from distcore_mindspore.cluster import collectives
from distcore_mindspore.engine import (
    checkpoint,
    exporting,
    loaders,
    precision,
    randomness,
    reductions,
    schedulers,
    update,
    values,
)
from distcore_mindspore.engine.dropout import SeededDropout
from distcore_mindspore.engine.execution import Execution
from distcore_mindspore.engine.surprises import batch_norm_warning, is_batch_norm
from distcore_mindspore.runtime.tensors import StableMemory

#: From the model to an optimizer, or to ``(optimizer, scheduler)``.
MakeOptimizer = Callable[[nn.Cell], object]
#: The default ``ignore_index`` of MindSpore's cross entropy.
_IGNORED_LABEL = -100


class MindSporeBackend(distcore.Backend[nn.Cell, nn.Cell, Tensor]):
    """Every rank holds the whole model. The gradients are averaged once a step, after its last micro-batch."""

    strategy: distcore.Strategy
    train_mode_method = "set_train"
    checks_itself = True
    steps_several_optimizers = True
    _statistics: Mapping[str, Tensor] | None = None
    unpickler = checkpoint.Unpickler
    export_suffixes = exporting.SUFFIXES

    loaders = loaders.MindSporeLoaders()

    def build(self, model: nn.Cell | Callable[[], nn.Cell], make_optimizer: MakeOptimizer | None) -> None:
        self.model = model if isinstance(model, nn.Cell) else model()
        if not isinstance(self.model, nn.Cell):
            raise distcore.ConfigError.of("model", f"it returned {type(self.model).__name__}", "return an nn.Cell")
        for name, parameter in self.model.parameters_and_names():
            if parameter.layerwise_parallel:
                message = f"{name} is layerwise_parallel, and the Engine keeps the same weights on every rank"
                raise distcore.ConfigError.of("model", message, "use prepare(), or remove that mark")
        self.model.init_parameters_data()
        precision.keep_master_weights(self.model, self.strategy.plan.precision)
        if make_optimizer is not None:
            self._create_optimizer(make_optimizer)
            # Unlike other frameworks' models, a new cell is in eval mode.
            if not any(cell.training for _, cell in self.model.cells_and_names()):
                self.model.set_train()
        tensors = checkpoint.model_tensors(self.model, self._trained_parameters())
        collectives.copy_from_main(self.strategy, tensors)
        # The compiler takes the precision from the cell itself, and not from the function that calls it.
        self._execution = Execution(precision.in_precision(self.model, self.strategy.plan.precision))
        state = checkpoint.tensors_by_part(self.model, self.optimizers)
        self._memory = StableMemory(tensor for part in state.values() for tensor in part.values())
        self.losses.scale = distcore.LossScale(is_dynamic=self.strategy.plan.precision == "fp16")
        self._dropout = SeededDropout(self.model) if self.strategy.plan.batch.reseed else None
        self._inspector = distcore.LossInspector(reductions.Graph())
        self._watching = reductions.watching(self._inspector)
        self._gradients: list[Tensor] = []
        self._reducer: nn.DistributedGradReducer | None = None

    def _create_optimizer(self, make_optimizer: MakeOptimizer) -> None:
        made = make_optimizer(self.model)
        if isinstance(made, tuple | list) and any(isinstance(part, LearningRateSchedule) for part in made):
            hint = "pass it to the optimizer as its learning_rate, and return only the optimizer"
            raise distcore.ConfigError.of("make_optimizer", "a LearningRateSchedule has no step()", hint)
        self.set_optimizers(made, lambda part: isinstance(part, nn.Cell) and hasattr(part, "parameters"))
        seen: set[int] = set()
        for parameter in self._trained_parameters():
            if id(parameter) in seen:
                raise distcore.ConfigError.of("make_optimizer", f"{parameter.name} is in two optimizers", "leave one")
            seen.add(id(parameter))
        for scheduler in self.schedulers:
            scheduled = getattr(scheduler, "optimizer", None)
            if isinstance(scheduled, nn.Cell) and not any(scheduled is optimizer for optimizer in self.optimizers):
                message = f"it returned {type(scheduler).__name__}, but not the optimizer that it drives"
                raise distcore.ConfigError.of("make_optimizer", message, "return every optimizer with the schedulers")

    def _trained_parameters(self) -> tuple[Parameter, ...]:
        return tuple(parameter for optimizer in self.optimizers for parameter in optimizer.parameters)

    # Tensors

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, Tensor)

    def as_scalar(self, value: Tensor | float) -> Tensor:
        scalar = value if isinstance(value, Tensor) else Tensor(value)
        scalar = scalar.reshape(()) if scalar.ndim else scalar  # each operator lengthens the backward pass
        return scalar if scalar.dtype in (mindspore.float32, mindspore.float64) else scalar.float()

    def detach(self, tensor: Tensor) -> Tensor:
        detached: Tensor = ops.stop_gradient(tensor)
        return detached

    def to_host(self, tensor: Tensor) -> Tensor:
        return Tensor(tensor.asnumpy().copy(), tensor.dtype)

    # Training

    @property
    def needs_fillers(self) -> bool:
        return False

    def is_in_eval_mode(self) -> bool:
        return not any(cell.training for _, cell in self.model.cells_and_names())

    def begin_step(self) -> None:
        self._gradients = []
        plan = self.strategy.plan
        warning = batch_norm_warning(self.model, plan.layout.size("data") * plan.micro_batches_per_step)
        if warning:
            self.warn_once(warning)

    def run_micro_batches(self, micro_batches: Sequence[distcore.MicroBatch], is_training: bool) -> None:
        seeded_dropout = self._dropout.applied() if self._dropout else nullcontext()
        with seeded_dropout, self._execution.running(), self._memory.restored(), self._watching.applied():
            # A rank with no samples still takes part in the average, for which it needs no pass.
            for micro in micro_batches:
                if not micro.is_filler:
                    self._run_pass(micro, is_training)

    def _run_pass(self, micro: distcore.MicroBatch, is_training: bool) -> None:
        forward = precision.in_precision(lambda: self.losses.of(self.model, micro), self.strategy.plan.precision)
        if not is_training:
            forward()
            return
        self._has_no_labels = False
        gradients = mindspore.grad(forward, None, self._trained_parameters())()
        if self._has_no_labels:  # its mean is NaN, and so are its gradients
            return
        if self._gradients:
            gradients = [total + more for total, more in zip(self._gradients, gradients, strict=True)]
        self._gradients = list(gradients)

    def call_function(self, function: Callable[..., object], model: object, micro: distcore.MicroBatch) -> object:
        def call(*arguments: object) -> object:
            if self._dropout:
                self._dropout.begin_pass()
            return function(*arguments)

        self._inspector.forget()
        return super().call_function(call, model, micro)

    def inspect_mean(self, loss: Tensor, micro: distcore.MicroBatch) -> distcore.Mean:
        def count_padding() -> int:
            tensors = self.tensors_in(micro.values)
            labels = [tensor for tensor in tensors if tensor.dtype in (mindspore.int32, mindspore.int64)]
            return sum(int((tensor.asnumpy() == _IGNORED_LABEL).sum()) for tensor in labels)

        mean = self._inspector.inspect_mean(loss, micro.rows, self.strategy.plan.batch.micro_size, count_padding)
        self._has_no_labels = mean.divisor == 0
        return mean

    def reduction_of(self, loss: Tensor) -> Literal["mean", "sum"] | None:
        return self._inspector.reduction_of(loss)

    def add_gradients(self, loss: Tensor) -> None:
        raise distcore.DistcoreError(
            "MindSpore differentiates a function, not a loss that has been computed already; "
            "pass loss_fn when you make the engine, and use step() in place of backward() and update()"
        )

    def apply_gradients(self, scale: float) -> float:
        gradients = self._gradients
        self._gradients = []
        with self._execution.eager(), self._memory.restored():
            averaged = self._average(gradients or [ops.zeros_like(param) for param in self._trained_parameters()])
            norm = scale * update.global_norm_as_float(averaged)
            if self.note_gradient and math.isfinite(norm):
                self._note_gradients(averaged, scale, norm)
            update.apply_update(self._step_optimizers, averaged, scale, norm, self.strategy.plan.gradient_clipping)
        return norm

    def _step_optimizers(self, gradients: update.Gradients) -> None:
        remaining = iter(gradients)
        for optimizer in self.optimizers:
            optimizer(tuple(itertools.islice(remaining, len(optimizer.parameters))))

    def _note_gradients(self, gradients: Sequence[Tensor], scale: float, norm: float) -> None:
        assert self.note_gradient is not None
        limit = self.strategy.plan.gradient_clipping
        if limit is not None and norm > limit:
            scale *= limit / norm
        rates = [rate for optimizer in self.optimizers for rate in values.rates_of(optimizer)]
        for (name, _, parameter), gradient, rate in zip(self.weight_parts(), gradients, rates, strict=True):
            self.note_gradient(name, parameter, ops.mul(gradient, scale), rate)

    def weight_parts(self) -> list[tuple[str, str, Tensor]]:
        trained = self._trained_parameters()
        names = {id(tensor): name for name, tensor in checkpoint.model_tensors(self.model, trained).items()}
        return [(names[id(parameter)], "every rank", parameter) for parameter in trained]

    def value_chunks(self, tensor: Tensor) -> Iterable[Any]:
        return values.chunks_of(tensor)

    def keep_buffers(self) -> None:
        with self._execution.eager():
            self._statistics = {name: tensor.copy() for name, tensor in values.statistics_of(self.model).items()}

    def restore_buffers(self, norm: SupportsFloat) -> None:
        if self._statistics and not math.isfinite(norm):
            with self._execution.eager():
                values.restore_statistics(self.model, self._statistics)
        self._statistics = None

    def _average(self, gradients: Sequence[Tensor]) -> tuple[Tensor, ...]:
        if not collectives.has_peers(self.strategy):
            return tuple(gradients)
        if self._reducer is None or len(self._reducer.allreduce_filter) != len(gradients):
            ranks = self.strategy.plan.world_size
            group = collectives.world_group()
            self._reducer = nn.DistributedGradReducer(self._trained_parameters(), mean=True, degree=ranks, group=group)
        return tuple(self._reducer(tuple(gradients)))

    def step_scheduler(self) -> None:
        with self._execution.eager():
            for scheduler in self.schedulers:
                schedulers.step(scheduler)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        cells = dict(self.model.cells_and_names())
        # Each rank has gathered statistics of its own. Rank 0's are the ones that are saved and exported.
        statistics = dict(self.model.named_buffers())
        for name, cell in cells.items():
            if is_batch_norm(cell):
                statistics |= {key: value for key, value in cell.parameters_and_names(name) if not value.requires_grad}
        collectives.copy_from_main(self.strategy, statistics)
        modes = [(cell, cell.training, cell.phase) for cell in cells.values()]
        self.model.set_train(False)
        try:
            yield  # outside mindspore.grad, nothing is recorded
        finally:
            for cell, was_training, phase in modes:
                cell.add_flags(training=was_training).phase = phase

    def peak_memory(self) -> int:
        if mindspore.get_context("device_target") == "CPU":
            return super().peak_memory()
        return int(mindspore.runtime.max_memory_allocated())

    # Checkpoints

    def background_ranks(self) -> distcore.SideChannel | None:
        has_only_pretended_peers = self.strategy.plan.world_size > 1 and not collectives.has_peers(self.strategy)
        return None if has_only_pretended_peers else distcore.SideChannel.of(self.strategy)

    def save_state(self, save: distcore.NewSave) -> None:
        with self.together("save the state"):
            if self.strategy.is_main:
                checkpoint.write(save, self.model, self.optimizers, self.losses.scale)

    def load_state(self, save: distcore.OpenSave) -> None:
        with self.together(f"load {save}"):
            checkpoint.read(save, self.model, self.optimizers, self.losses.scale)

    def optimizer_settings(self) -> Mapping[str, object]:
        return checkpoint.optimizer_settings(self.model, self.optimizers)

    def non_finite_weights(self) -> list[str]:
        return checkpoint.non_finite({parameter.name: parameter for parameter in self._trained_parameters()})

    def full_state(self) -> dict[str, Any]:
        if not self.strategy.is_main:
            return {}
        return {
            name: Parameter(self.to_host(value), name, requires_grad=False) if isinstance(value, Tensor) else value
            for name, value in self.model.state_dict().items()
        }

    def export_weights(self, export: distcore.Export) -> Path:
        written = export.path
        with self.together(f"export {export.destination}"):
            if self.strategy.is_main:
                written = exporting.write_model(self.model, export)
        return written

    def scheduler_state(self) -> object:
        states = [schedulers.state_of(scheduler) for scheduler in self.schedulers]
        return states if len(states) > 1 else states[0]

    def restore_scheduler(self, state: Any) -> None:
        states = state if len(self.schedulers) > 1 else [state]
        for scheduler, saved in zip(self.schedulers, states, strict=True):
            schedulers.restore(scheduler, saved)

    def random_generators(self) -> Mapping[str, distcore.RandomGenerator]:
        return {**super().random_generators(), **randomness.generators()}

    def learning_rate(self) -> float | None:
        optimizer: Any = self.optimizer
        rate = optimizer.param_groups[0]["lr"] if hasattr(optimizer, "param_groups") else optimizer.get_lr()
        return float(rate[0] if isinstance(rate, tuple) else rate)
