"""The hooks of a Backend that concern tensors, passes and data."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import paddle
from paddle import Tensor, nn
from paddle.distributed.fleet.meta_parallel import PipelineParallel
from paddle.optimizer import Optimizer

import distcore
from distcore_paddle.collective import group, layout, loaders, randomness, statistics
from distcore_paddle.collective.data_parallel import DataParallelGroups
from distcore_paddle.collective.workarounds import pipeline, reductions
from distcore_paddle.collective.workarounds.layer_internals import all_layers, own_tensors

#: The label that Paddle's cross entropy ignores by default.
_IGNORED_LABEL = -100


class BackendBase(distcore.Backend[nn.Layer, Optimizer, Tensor]):
    """The subclass builds the model, updates it and saves it."""

    strategy: distcore.Strategy
    loaders = loaders.PaddleLoaders()
    _groups: DataParallelGroups
    #: fleet's schedule, if the model is a pipeline of several stages.
    _pipeline: PipelineParallel | None = None
    #: Whether a forward pass contains collectives between data ranks, so that filler micro-batches must run.
    _runs_fillers = False
    #: The scaler of ``strategy.train_step`` in fp16. ``strategy.engine()`` uses ``losses.scale`` instead.
    _scaler: paddle.amp.GradScaler | None = None

    def __init__(self, strategy: distcore.Strategy, loss_fn: Callable[..., object] | None) -> None:
        super().__init__(strategy, loss_fn)
        self._device = paddle.get_device()
        self._inspector = reductions.inspector()
        #: Whether the last loss was a mean over nothing, whose gradient is NaN.
        self._has_no_labels = False

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, Tensor)

    def as_scalar(self, value: Tensor | float) -> Tensor:
        if not isinstance(value, Tensor):
            return paddle.full([], value, "float32")
        value = value.reshape([]) if value.ndim else value
        return value if value.dtype in (paddle.float32, paddle.float64) else value.astype("float32")

    def detach(self, tensor: Tensor) -> Tensor:
        return tensor.detach()

    def to_device(self, tensor: Tensor) -> Tensor:
        return tensor if self._device == "cpu" else tensor.to(self._device)

    def object_to_device(self, value: Any) -> object:
        return value if isinstance(value, nn.Layer) else value.to(self._device)

    def to_host(self, tensor: Tensor) -> Tensor:
        return tensor.cpu()

    def call_function(self, function: Callable[..., object], model: object, micro: distcore.MicroBatch) -> object:
        self._inspector.forget()
        return super().call_function(function, model, micro)

    def inspect_mean(self, loss: Tensor, micro: distcore.MicroBatch) -> distcore.Mean:
        def count_padding() -> int:
            batch = self.tensors_in(micro.values)
            labels = [tensor for tensor in batch if tensor.dtype in (paddle.int32, paddle.int64)]
            return sum(int(paddle.count_nonzero(tensor == _IGNORED_LABEL)) for tensor in labels)

        mean = self._inspector.inspect_mean(loss, micro.rows, self.strategy.plan.batch.micro_size, count_padding)
        self._has_no_labels = mean.divisor == 0
        return mean

    def reduction_of(self, loss: Tensor) -> Literal["mean", "sum"] | None:
        return self._inspector.reduction_of(loss)

    def is_in_eval_mode(self) -> bool:
        return not any(layer.training and own_tensors(layer)[0] for layer in all_layers(self.model))

    @property
    def needs_fillers(self) -> bool:
        return self._runs_fillers or self._pipeline is not None  # a pipeline's predictions are gathered in each pass

    def run_micro_batches(self, micro_batches: Sequence[distcore.MicroBatch], is_training: bool) -> None:
        """Data ranks communicate only in the update, so a rank that has less data can skip its filler micro-batches."""
        real = [micro for micro in micro_batches if self._runs_fillers or not micro.is_filler]
        if self._pipeline is None:
            return super().run_micro_batches(real, is_training)
        group.wait_for_slow_ranks()
        if real:
            with self.autocast():
                pipeline.run(
                    self._pipeline,
                    [micro.rows for micro in real],
                    lambda number: self.losses.inputs_for(self.model, real[number]),
                    lambda number, output: self.losses.of_output(self.model, output, real[number]),
                    lambda number, stage: self.seeds.in_stage(real[number].number, stage),
                    is_training,
                    self._scaler,
                )

    def add_gradients(self, loss: Tensor) -> None:
        is_left_out = self._has_no_labels and not self._runs_fillers
        self._has_no_labels = False
        self._inspector.forget()
        if not (loss.stop_gradient or is_left_out):  # a batch may have passed through frozen layers only
            loss.backward()

    def sum_over_ranks(self, values: Sequence[float]) -> Sequence[float]:
        group.wait_for_slow_ranks()
        return group.sum_over_ranks(values)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        # Evaluate the model that is saved and exported, which is the first data rank's. Every stage must wait, or none.
        if self._groups.size > 1 and (self._pipeline is not None or statistics.has_statistics(self.model)):
            group.wait_for_slow_ranks()
            self._groups.broadcast(layout.running_statistics(self.model))
        modes = [(layer, layer.training) for layer in all_layers(self.model)]
        self.model.eval()
        try:
            with paddle.no_grad():
                yield
        finally:
            if modes[0][1]:
                self.model.train()  # which also sets a global flag that some operators read
            for layer, was_training in modes:
                if layer.training != was_training:
                    layer.training = was_training

    def peak_memory(self) -> int:
        if paddle.get_device().startswith("gpu"):
            return int(paddle.device.cuda.max_memory_allocated())
        return super().peak_memory()

    def random_generators(self) -> Mapping[str, distcore.RandomGenerator]:
        return {**super().random_generators(), **randomness.generators()}

    def learning_rate(self) -> float | None:
        return None if self.optimizer is None else float(self.optimizer.get_lr())
